"""Running a spec on two targets, and saying why it fails."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field

from harness.checks.compare import Standard
from harness.checks.verdict import Finding, Verdict
from harness.comparing import compare_targets
from harness.errors import MissingTargetError, TargetError
from harness.events.log import EventLog
from harness.hunt.documents import Json
from harness.spec.known import NO_EVIDENCE
from harness.targets.base import Target, TargetOptions
from harness.targets.offline import offline_log
from harness.targets.registry import find_target
from harness.testing.trial import REFERENCE
from harness.workload.request import Scenario

CRASH = "target-error"


@dataclass(frozen=True, slots=True)
class Match:
    """Who is compared with whom, and how. Plain data, so that another process can set it up."""

    target: str
    against: str = REFERENCE
    standard: Standard | None = None
    options: TargetOptions = field(default_factory=TargetOptions)


@dataclass(frozen=True, slots=True)
class Failure:
    """A spec, and what went wrong on it."""

    spec: Json
    verdict: Verdict
    finding: Finding
    """The one of the verdict's that this is about."""
    real_clock: bool


class _Watched:
    """A target that keeps its last log."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.log: EventLog | None = None

    def run(self, scenario: Scenario) -> EventLog:
        self.log = None
        self.log = self._target.run(scenario)
        return self.log


class Referee:
    """The two targets of a match, ready for many runs."""

    def __init__(self, match: Match, against: Target, target: Target) -> None:
        self._match, self._targets = match, (_Watched(against), _Watched(target))
        self.real_clock = False
        """Whether either side has shown one so far."""

    @property
    def log(self) -> EventLog | None:
        """Of the last run of the target under test."""
        return self._targets[1].log

    def compare(self, scenario: Scenario) -> Verdict:
        match = self._match
        verdict = compare_targets(scenario, match.target, match.against, match.standard, self._targets)
        self.real_clock |= any(side.log and side.log.header.get("clock") != "virtual" for side in self._targets)
        return verdict

    def judge(self, scenario: Scenario) -> Verdict:
        """As `compare`, but a crash is a finding."""
        try:
            return self.compare(scenario)
        except MissingTargetError:
            raise
        except TargetError as error:
            message, *context = str(error).split("\n")
            return Verdict([Finding(CRASH, None, message, context)], scope="the target crashed")


@contextmanager
def refereeing(match: Match) -> Iterator[Referee]:
    targets = [find_target(name, match.options) for name in (match.against, match.target)]
    with ExitStack() as stack:
        for target in targets:
            if isinstance(target, AbstractContextManager):
                stack.enter_context(target)
        yield Referee(match, *targets)


def faults_in(verdict: Verdict) -> Sequence[Finding]:
    """The findings, without those that only say that there was nothing to see."""
    return [finding for finding in verdict.findings if finding.rule not in NO_EVIDENCE]


def troubles(scenario: Scenario) -> frozenset[str]:
    """What the replayer runs into: each pool's deadlock, and each status but `completed`. It tells stalls apart."""
    return frozenset(first_in_trouble(offline_log(scenario)))


def first_in_trouble(log: EventLog) -> dict[str, str]:
    """Each trouble, with the first request that has it."""
    requests: dict[str, str] = {}
    for event in log.events:
        trouble = f"{event['pool']} deadlock" if event["kind"] == "unblocked" else event.get("status", "completed")
        if trouble != "completed":
            requests.setdefault(trouble, event["request"])
    return requests
