"""Running a spec on two targets, and saying why it fails."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NoReturn

from harness.checks import check
from harness.checks.compare.logs import Standard
from harness.checks.verdict import Finding, Verdict
from harness.comparison import against_replayer, compare_targets
from harness.conformance.places import COMPARISONS, Place, all_places, places_of
from harness.conformance.promises import unkept_promises
from harness.conformance.subject import REFERENCE
from harness.errors import MissingTargetError, TargetError
from harness.events.log import EventLog
from harness.replayer.run import offline_log
from harness.spec.capabilities import Capabilities
from harness.targets.base import Target, TargetOptions
from harness.targets.registry import find_target
from harness.targets.support import as_declared
from harness.testing.editing import Json
from harness.workload.request import Scenario

# Stopping work at a time of day, even in the middle of a run.


_AGAIN_S = 2.0


class OutOfTime(KeyboardInterrupt):
    """A kind of Ctrl-C, since every target already lets that through and ends its processes."""


def require_time(deadline: float) -> None:
    if time.time() >= deadline:
        raise OutOfTime


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Raise OutOfTime in the block at `deadline`. Outside the main thread, only `require_time` can."""
    require_time(deadline)
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> NoReturn:
        raise OutOfTime

    handler = signal.signal(signal.SIGALRM, ring)
    # It rings again, as an exception that lands in a finalizer is lost.
    earlier = signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 1e-3), _AGAIN_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)


CRASH = "target-error"


@dataclass(frozen=True, slots=True)
class Comparison:
    """Who is compared with whom, and how. Plain data, so that another process can set it up."""

    target: str
    against: str = REFERENCE
    standard: Standard | None = None
    options: TargetOptions = field(default_factory=TargetOptions)
    alone: Capabilities | None = None
    """Those of a target with rules of its own, which is held only to them and to the invariants."""
    capabilities_file: str | None = None
    """The source of `options.capabilities`, for the command that reproduces a failure."""


@dataclass(frozen=True, slots=True)
class Failure:
    """A spec, and what went wrong on it."""

    spec: Json
    verdict: Verdict
    finding: Finding
    """The one of the verdict's that this is about."""
    real_clock: bool
    log: EventLog | None = field(default=None, compare=False, repr=False)
    """Of the target under test, if it gave one."""
    unknown: Sequence[Finding] = ()
    """What to report, where the verdict's findings may be known ones."""


class _Watched:
    """A target that keeps its last log."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.log: EventLog | None = None

    def run(self, scenario: Scenario) -> EventLog:
        self.log = None
        self.log = self._target.run(scenario)
        return self.log


class Oracle:
    """The two targets of a comparison, ready for many runs."""

    def __init__(self, comparison: Comparison, against: Target, target: Target) -> None:
        self.comparison, self._targets = comparison, (_Watched(against), _Watched(target))
        self.real_clock = False
        """Whether either side has shown one so far."""

    @property
    def log(self) -> EventLog | None:
        """The last log of the target under test."""
        return self._targets[1].log

    def compare(self, scenario: Scenario) -> Verdict:
        comparison = self.comparison
        self._targets[1].log = None
        if comparison.alone:
            log = as_declared(self._targets[1].run(scenario.capturing(tokens=True, blocks=True)), comparison.alone)
            verdict = check(log)
            unkept = (place.finding() for place in unkept_promises(comparison.alone, log, scenario))
            verdict = replace(verdict, findings=[*verdict.findings, *unkept])
        else:
            verdict = compare_targets(
                scenario, comparison.target, comparison.against, comparison.standard, self._targets
            )
        self.real_clock |= any(side.log and side.log.header.get("clock") != "virtual" for side in self._targets)
        return verdict

    def judge(self, scenario: Scenario) -> Verdict:
        """Compare, and turn a crash into a finding."""
        try:
            return self.compare(scenario)
        except MissingTargetError:
            raise
        except TargetError as error:
            message, *context = str(error).split("\n")
            return Verdict([Finding(CRASH, None, message, context)], scope="the target crashed")

    def failure(self, spec: Json, verdict: Verdict, unknown: Sequence[Finding]) -> Failure:
        """Describe the last run, which gave this verdict."""
        return Failure(spec, verdict, unknown[0], self.real_clock, self.log, unknown)


@contextmanager
def open_oracle(comparison: Comparison) -> Iterator[Oracle]:
    targets = [find_target(name, comparison.options) for name in (comparison.against, comparison.target)]
    with ExitStack() as stack:
        for target in targets:
            if isinstance(target, AbstractContextManager):
                stack.enter_context(target)
        yield Oracle(comparison, *targets)


def findings_in(verdict: Verdict) -> Sequence[Finding]:
    """Return the findings, without those that only say that nothing was observable."""
    return [finding for finding in verdict.findings if not finding.rule.startswith("nothing-")]


def places_in(verdict: Verdict, scenario: Scenario, log: EventLog | None, name: str, *, parted: bool) -> list[Place]:
    """List every place that is wrong in a verdict on `log` and the replayer's log."""
    verdict = replace(verdict, findings=findings_in(verdict))
    if log is None or not any(finding.rule in COMPARISONS for finding in verdict.findings):
        return places_of(verdict.findings)
    places: list[Place] = []

    def compare(reference: EventLog) -> Verdict:
        places.extend(all_places(verdict, reference, log, name, parted=parted))
        return verdict

    against_replayer(scenario.capturing(tokens=True, blocks=True), log, name, compare)
    return places


def abnormal_outcomes(scenario: Scenario) -> frozenset[str]:
    """Name the replayer's deadlocks, by pool, and each status but `completed`. These tell stalls apart."""
    return frozenset(first_abnormal(offline_log(scenario)))


def first_abnormal(log: EventLog) -> dict[str, str]:
    """Map each abnormal outcome to the first request that has it."""
    requests: dict[str, str] = {}
    for event in log.events:
        outcome = f"{event['pool']} deadlock" if event["kind"] == "unblocked" else event.get("status", "completed")
        if outcome != "completed":
            requests.setdefault(outcome, event["request"])
    return requests
