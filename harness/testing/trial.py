"""Running one cell on one target, and judging the log."""

from dataclasses import dataclass, field
from functools import partial

from harness.checks import Verdict, check, compare_logs, default_level
from harness.checks.compare import Standard
from harness.events.log import EventLog
from harness.pinning import against_replayer
from harness.targets.offline import offline_log
from harness.testing.cells import Cell
from harness.testing.expectations import hold_to
from harness.testing.places import Place, all_places, places_of

REFERENCE = "offline"
"""The target that writes the goldens, and with which every other is compared."""


@dataclass(slots=True)
class Trial:
    """The judgements of one log."""

    cell: Cell
    target: str
    log: EventLog
    failures: list[str] = field(default_factory=list)
    """Paragraphs for people."""
    broken: list[Place] = field(default_factory=list)
    """The same for known divergences, causes first."""
    not_observable: str | None = None
    """Why the log cannot pass, even if nothing in it is wrong."""
    undecided: bool = False
    """Whether a verdict was left open, as on a busy host, so that a known fault may have gone unseen."""
    notes: list[str] = field(default_factory=list)
    """The verdicts that passed. They list what was not checked."""
    reference: EventLog | None = None
    """The replayer's log, once this one has been compared with it."""
    level: Standard = "exact"
    """The level of that comparison."""

    def judge(self, standard: Standard | None = None) -> None:
        """Everything but the golden, which must not be written unless this finds nothing."""
        self._record(check(self.log))
        if self.cell.needs_virtual_clock and self.log.header.get("clock") != "virtual":
            self.not_observable = needs_virtual_clock(self.cell)
            self._compare_lengths()
            return
        outcome = hold_to(self.log, self.cell.expectations, timed=standard in (None, "exact"))
        self.failures += [f"[expect] {place.message}" for place in outcome.broken]
        if outcome.not_observable:
            self.not_observable = f"{self.target} does not report {', '.join(sorted(outcome.not_observable))}"
        if self.target != REFERENCE:
            comparison = against_replayer(
                self.cell.scenario, self.log, self.target, partial(self._compare_with, standard)
            )
            if comparison.ok or comparison.findings or comparison.undecided or not self.failures:
                self._record(comparison)
        self.broken += outcome.broken

    def fail(self, rule: str, message: str) -> None:
        self.failures.append(f"[{rule}] {message}")
        self.broken.append(Place(rule, message))

    def _compare_lengths(self) -> None:
        """A race may decide whether a request completes, but not how long it then is."""
        expected = _completed(offline_log(self.cell.scenario))
        for request, length in _completed(self.log).items():
            if length is not None and expected.get(request, length) != length:
                message = f"request {request}: output_length is {expected[request]} in {REFERENCE} and {length} here"
                self.failures.append(f"[causal] {message}")
                self.broken.append(Place("causal", message, request, "terminal.output_length", value=length))

    def _compare_with(self, standard: Standard | None, reference: EventLog) -> Verdict:
        level = standard or default_level(reference, self.log)
        if level not in ("exact", "causal") and all(e.get("status") != "completed" for e in reference.events):
            level = "causal"  # The case is about failures, and has no latency.
        self.reference, self.level = reference, level
        return compare_logs(reference, self.log, level, names=(REFERENCE, self.target), stall_known=True)

    def _record(self, verdict: Verdict) -> None:
        if verdict.undecided:
            self.not_observable, self.undecided = verdict.undecided, True
        failed = bool(verdict.findings) or not (verdict.ok or verdict.undecided)
        (self.failures if failed else self.notes).append(verdict.render())
        if self.reference is None:
            self.broken += places_of(verdict.findings)
        else:
            self.broken += all_places(verdict, self.reference, self.log, self.target)
        if failed and not verdict.findings:
            self.broken.append(Place("nothing-compared", verdict.scope))


def _completed(log: EventLog) -> dict[str, int | None]:
    return {e["request"]: e.get("output_length") for e in log.events if e.get("status") == "completed"}


def needs_virtual_clock(cell: Cell) -> str:
    return f"needs a virtual clock: {cell.needs_virtual_clock}"
