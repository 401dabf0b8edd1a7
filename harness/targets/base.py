"""What a target is, and what the built-in ones share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import ClassVar, Protocol, runtime_checkable

from harness.errors import InputError, UnsupportedError
from harness.events.log import EventLog, Header
from harness.replayer.header import make_header
from harness.spec.capabilities import Capabilities
from harness.spec.limits import MAX_TIMEOUT_S
from harness.targets.support import require_support
from harness.targets.table import TARGETS, TargetInfo
from harness.targets.versions import as_installed
from harness.workload.request import Scenario


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """What the user's command line or pytest settings say about running a target."""

    python: str | None = None
    """The interpreter that has the outside system; ours if None."""
    timeout_s: float | None = None
    """How long to wait for a sign of life before the run counts as stalled; the target's own estimate if None."""
    capabilities: Capabilities | None = None
    """From the user's file. They stand for whatever the target itself declares."""

    def __post_init__(self) -> None:
        seconds = self.timeout_s
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds <= MAX_TIMEOUT_S):
            wanted = f"a number of seconds above 0 and at most {MAX_TIMEOUT_S:,}"
            raise InputError(f"`target_timeout` must be {wanted}, not {seconds!r}")


class Target(Protocol):
    """Turns a scenario into an event log."""

    def run(self, scenario: Scenario) -> EventLog:
        """Run it, or raise UnsupportedError or TargetError. A hang or abort of the system is a `stalled` event."""


@runtime_checkable
class Declares(Protocol):
    """A target that may say what it can do."""

    def capabilities(self) -> Capabilities | None:
        """Return them, or None if it declares none. It may have to ask the system, and raise TargetError."""


def capabilities_of(target: Target, options: TargetOptions | None = None) -> Capabilities | None:
    """Return what the user's file or else the target declares. With None, only trying a spec shows if it runs."""
    if options and options.capabilities:
        return options.capabilities
    return target.capabilities() if isinstance(target, Declares) else None


@runtime_checkable
class HasLockstep(Protocol):
    """A target with a real clock that can also run without races."""

    def in_lockstep(self, scenario: Scenario) -> Target | None:
        """Return the target that takes this scenario's steps in the order of a virtual clock, if there is one."""


@runtime_checkable
class HasSetUp(Protocol):
    """A target that starts a system for each set of settings, and keeps it while they stay the same."""

    def set_up_of(self, scenario: Scenario) -> str:
        """Return a text that is equal for the scenarios which one system can serve."""


@runtime_checkable
class Serves(Protocol):
    """A target that runs as it was started, and may know how that was."""

    def as_served(self, scenario: Scenario) -> Scenario:
        """Return the scenario with all the settings that the target shows, whatever its spec has."""


class ListedTarget(ABC):
    """A target with a row in `table.py`. It refuses whatever the row does not list."""

    name: ClassVar[str]

    def __init__(self, options: TargetOptions | None = None) -> None:
        self.options = options or TargetOptions()

    @cached_property
    def info(self) -> TargetInfo:
        return as_installed(TARGETS[self.name], self.options.python)

    def capabilities(self) -> Capabilities:
        return self.info.capabilities

    def run(self, scenario: Scenario) -> EventLog:
        try:
            require_support(self.capabilities(), scenario)
            return self._run(scenario)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.name} cannot run this: {error}") from None

    @abstractmethod
    def _run(self, scenario: Scenario) -> EventLog:
        """Run the scenario. For a limit that the row cannot express, raise UnsupportedError with only the reason."""

    def header(self, scenario: Scenario, observes: Mapping[str, Sequence[str]], version: str | None) -> Header:
        """Make the header of a log. `observes` has the fields that the target reports of each kind of event."""
        return make_header(scenario, self.name, self.info.clock, observes, version)
