"""Running one cell on one target, and judging the log."""

from dataclasses import dataclass, field, replace
from functools import partial

from harness.checks import Finding, Verdict, check, compare_logs, default_level
from harness.checks.compare.logs import Standard
from harness.checks.history import History
from harness.comparison import against_replayer
from harness.conformance.cases import Cell
from harness.conformance.expectations import check_expectations
from harness.conformance.golden import changes, difference, golden_text
from harness.conformance.places import Place, all_places, places_of
from harness.conformance.subject import REFERENCE
from harness.errors import UnsupportedError
from harness.events.files import parse_log
from harness.events.log import EventLog
from harness.replayer.run import offline_log, simulate
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.spec.validation.router import has_random_routing
from harness.targets.base import Target
from harness.workload.request import Scenario

_CACHE_SETTINGS = ("block_size", "num_blocks", "prefix_caching")


@dataclass(slots=True)
class CaseResult:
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
    known_defects: list[Finding] = field(default_factory=list)
    """Those of the rule set that the log shows."""
    reference: EventLog | None = None
    """The log with which this one has been compared."""
    reference_name: str = REFERENCE
    unseen: set[str] = field(default_factory=set)
    """The kinds and fields that the expectations need, and the log lacks."""
    level: Standard = "exact"
    """The level of that comparison."""

    def judge(self, standard: Standard | None = None, *, with_replayer: bool = True) -> None:
        """Check all but a golden, which must not be written unless this finds nothing, and another target's log."""
        self._record(check(self.log))
        if self.cell.needs_virtual_clock and not History(self.log).race_free:
            self.not_observable = needs_virtual_clock(self.cell)
            if with_replayer:
                self._compare_lengths(offline_log(self.cell.scenario), REFERENCE)
            return
        outcome = check_expectations(self.log, self.cell.expectations, timed=standard in (None, "exact"))
        self.failures += [f"[expect] {place.message}" for place in outcome.broken]
        if outcome.not_observable:
            self.unseen = outcome.not_observable
            self.not_observable = f"{self.target} does not report {', '.join(sorted(outcome.not_observable))}"
        if with_replayer and self.target != REFERENCE:
            compare = partial(self._compare_with, standard, REFERENCE)
            self._record_comparison(against_replayer(self.cell.scenario, self.log, self.target, compare))
        self.broken += outcome.broken

    def judge_against(self, name: str, other: EventLog, standard: Standard | None) -> None:
        """Compare the log with that of another target than the replayer."""
        scenario = self.cell.scenario
        if findings := check(other).findings:
            self.not_observable = f"the reference is wrong itself: {name} breaks {findings[0].rule}"
        elif self.cell.needs_virtual_clock and not (History(self.log).race_free and History(other).race_free):
            self.not_observable = needs_virtual_clock(self.cell)
            self._compare_lengths(other, name)
        elif self.target == REFERENCE:

            def compare(pinned: EventLog) -> Verdict:
                self.log = pinned
                return self._compare_with(standard, name, other)

            self._record_comparison(against_replayer(scenario, other, name, compare))
        elif has_random_routing(scenario.spec):
            self.not_observable = f"a router breaks ties at random: only {REFERENCE} can follow another's choices"
        else:
            self._record_comparison(self._compare_with(standard, name, other))

    def judge_replayer(self) -> None:
        """Check what the case says of the replayer alone: the fast path, and the axes that change nothing."""
        if mismatch := _fast_path_mismatch(self.cell.scenario):
            self.fail("fast-path", mismatch)
        for other, scenario in self.cell.same_events_as.items():
            ours, theirs = (_events_only(log, self.log) for log in (self.log, offline_log(scenario)))
            if mismatch := difference(f"the log of {other}", theirs, ours, (other, self.cell.id)):
                self.fail("same-events", f"`axes.same_events` does not hold against {mismatch}")

    def fail(self, rule: str, message: str) -> None:
        self.failures.append(f"[{rule}] {message}")
        self.broken.append(Place(rule, message))

    def _compare_lengths(self, reference: EventLog, name: str) -> None:
        """Compare the lengths of completed requests. A race may decide whether one completes, but not its length."""
        expected = _completed(reference)
        for request, length in _completed(self.log).items():
            if length is not None and expected.get(request, length) != length:
                message = f"request {request}: output_length is {expected[request]} in {name} and {length} here"
                self.failures.append(f"[causal] {message}")
                self.broken.append(Place("causal", message, request, "terminal.output_length", value=length))

    def _compare_with(self, standard: Standard | None, name: str, reference: EventLog) -> Verdict:
        level = standard or default_level(reference, self.log)
        if level not in ("exact", "causal") and all(e.get("status") != "completed" for e in reference.events):
            level = "causal"  # The case is about failures, and has no latency.
        self.reference, self.reference_name, self.level = reference, name, level
        return compare_logs(reference, self.log, level, names=(name, self.target), stall_known=True)

    def _record_comparison(self, verdict: Verdict) -> None:
        if verdict.ok or verdict.findings or verdict.undecided or not self.failures:
            self._record(verdict)

    def _record(self, verdict: Verdict) -> None:
        self.known_defects += verdict.known_defects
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


def _events_only(log: EventLog, like: EventLog) -> EventLog:
    """Return what a golden would keep of a log's events, under the header of another."""
    return parse_log(golden_text(EventLog(like.header, log.events)).splitlines(), REFERENCE)


def _fast_path_mismatch(scenario: Scenario) -> str | None:
    """Say how a plain replay, which batches decodes and fast-forwards, differs from the run that goldens record."""
    runs = simulate(scenario, log=True), simulate(scenario.capturing(tokens=False, blocks=False))
    # The summary adds the gaps between tokens, which no row has.
    captured, fast = (
        {"rows": {row["request_id"]: row for row in rows(run)}, "summary": summarize(replace(run, wall_time_ms=1.0))}
        for run in runs
    )
    if captured == fast:
        return None
    keys, details = changes(captured, fast, ("captured", "fast"))
    return "\n".join([f"a replay without capture differs in {keys}", *details])


def _completed(log: EventLog) -> dict[str, int | None]:
    return {e["request"]: e.get("output_length") for e in log.events if e.get("status") == "completed"}


def needs_virtual_clock(cell: Cell) -> str:
    return f"needs a virtual clock: {cell.needs_virtual_clock}"


def try_any_server(
    cell: Cell, name: str, target: Target, standard: Standard | None, *, with_replayer: bool = True
) -> CaseResult:
    """Judge a server, which was not started with the case's engine settings, on what holds under any settings.

    Raises UnsupportedError if that is nothing.
    """
    if not cell.scenario.spec.faults and _meets_a_limit(cell.scenario):
        raise UnsupportedError("the case is about a limit of its own engine settings, which a client cannot set")
    log = _with_unknown_cache(target.run(cell.scenario))
    history = History(log)
    if any(map(history.beyond_context, history.requests.values())):
        raise UnsupportedError("a request of the case is longer than the server's max_model_len")
    result = CaseResult(cell, name, _without_reuse(log))
    result.judge(standard, with_replayer=with_replayer)
    result.log = log
    for finding in check(log).findings:
        if finding.rule == "false-hit":
            result.fail(finding.rule, f"request {finding.request}: {finding.message}")
    if result.not_observable and "admitted" in log.header["observes"] and "admitted" in result.not_observable:
        result.not_observable += " (reuse would need the case's own cache)"
    return result


def _meets_a_limit(scenario: Scenario) -> bool:
    """Whether the case's settings keep any request from getting all that it asks for."""
    ends = (event for event in offline_log(scenario).events if event["kind"] == "terminal")
    served = {end["request"]: end["output_length"] for end in ends if end["status"] == "completed"}
    return served != {request.id: request.output_length for request in scenario.requests}


def _without_reuse(log: EventLog) -> EventLog:
    """Drop the admissions: a server's reuse depends on its block size, its memory and its workers."""
    observes = {kind: fields for kind, fields in log.header["observes"].items() if kind != "admitted"}
    return EventLog(log.header | {"observes": observes}, [event for event in log.events if event["kind"] != "admitted"])


def _with_unknown_cache(log: EventLog) -> EventLog:
    pools = log.header["pools"].items()
    unknown = {name: {key: value for key, value in pool.items() if key not in _CACHE_SETTINGS} for name, pool in pools}
    return EventLog(log.header | {"pools": unknown}, log.events)
