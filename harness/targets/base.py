"""What a target is."""

from dataclasses import dataclass
from numbers import Real
from typing import Protocol

from harness.errors import InputError
from harness.events.log import EventLog
from harness.spec.limits import MAX_TIMEOUT_S
from harness.workload.request import Scenario


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """What the user's command line or pytest settings say about running a target."""

    python: str | None = None
    """The interpreter that has the outside system; ours if None."""
    timeout_s: float | None = None
    """How long to wait for a sign of life before the run counts as stalled; the target's own estimate if None."""

    def __post_init__(self) -> None:
        seconds = self.timeout_s
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds <= MAX_TIMEOUT_S):
            wanted = f"a number of seconds above 0 and at most {MAX_TIMEOUT_S:,}"
            raise InputError(f"`target_timeout` must be {wanted}, not {seconds!r}")


class Target(Protocol):
    """Turns a scenario into an event log."""

    def run(self, scenario: Scenario) -> EventLog:
        """Raises UnsupportedError or TargetError. A hang or an abort of the system is a `stalled` event instead."""
