"""Comparing two logs on what both observe."""

from bisect import insort
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, permutations
from typing import Literal, get_args

from harness.checks.compare.causal import CausalTracks
from harness.checks.compare.round_robin import is_round_robin
from harness.checks.compare.timing import Tolerance, with_timing
from harness.checks.compare.tracks import (
    Comparable,
    Divergence,
    Track,
    abridged_tracks,
    explain,
    first_divergence,
    grouped,
    paired,
    regrouped,
)
from harness.checks.history import HANDOFF_KINDS, History, history_of, paired_parts, worker_of
from harness.checks.invariants import check_both
from harness.checks.verdict import MOST_PLACES, Finding, Verdict, rule_sets_of, shown, targets_of
from harness.errors import InputError
from harness.events.log import FIELDS, LIFECYCLE, WITHOUT_REQUEST, Event, EventLog, Header, Observation, common
from harness.rule_sets import UNRECORDED_RULES

Level = Literal["exact", "causal", "timing"]
LEVELS: tuple[Level, ...] = get_args(Level)

Standard = Level | Tolerance
"""What two logs are held to. A tolerance stands for the `timing` level with it."""

Names = tuple[str, str]
Log = EventLog | History

_NEVER_COMPARED = ("time_limit", "router_heard", "wrong_kv")
"""Evidence for the judges: where a run was cut, what a router knew, what a block held. None is a step of the run."""


def standard_of(level: Level | None, relative: float | None, absolute_ms: float | None) -> Standard | None:
    """Return the level and tolerance that the options ask for, if any. A tolerance implies `timing`."""
    _require_known(level or "timing")
    given = {name: value for name, value in (("relative", relative), ("absolute_ms", absolute_ms)) if value is not None}
    if given and level not in (None, "timing"):
        raise InputError(f"a tolerance applies to the timing level only, not to {level}")
    return Tolerance(**given) if given else level


def _require_known(level: Level) -> None:
    if level not in LEVELS:
        raise InputError(f"unknown level {level!r}; the levels are {', '.join(LEVELS)}")


def default_level(a: Log, b: Log) -> Level:
    """`exact` if both clocks are virtual, and otherwise `causal`."""
    return "exact" if a.header.get("clock") == b.header.get("clock") == "virtual" else "causal"


def compare_logs(
    expected: EventLog, actual: EventLog, level: Standard, *, names: Names = ("a", "b"), stall_known: bool = False
) -> Verdict:
    """Find the first divergence. Neither log needs to be normalized, and neither is held to the invariants.

    With `stall_known`, what only follows from a stall is no finding. The level does not pass either.
    """
    return _compare(History(expected), History(actual), level, names, stall_known=stall_known)


def judge(expected: Log, actual: Log, level: Standard, names: Names = ("a", "b")) -> Verdict:
    """Hold both logs to the invariants, and compare them."""
    histories = history_of(expected), history_of(actual)
    comparison = _compare(*histories, level, names, stall_known=True)
    findings: list[Finding] = []
    passed: list[str] = []
    lacks: dict[str, dict[str, list[str]]] = {}
    alone = check_both(*histories)
    for name, verdict in zip(names, alone, strict=True):
        findings += [replace(finding, log=name) for finding in verdict.findings]
        passed += verdict.passed
        for rule, lack in verdict.not_observable.items():
            lacks.setdefault(rule, {}).setdefault(lack, []).append(name)
    # Where both logs show a defect, the one under test speaks.
    defects = {defect.rule: defect for verdict in alone for defect in verdict.known_defects}
    broken = {*defects, *(finding.rule for finding in findings)}
    # A rule has passed only if it held on each log to which it applies.
    held = [rule for rule in dict.fromkeys(passed) if rule not in lacks and rule not in broken]
    not_observable = {
        rule: "; ".join(f"{lack} in {' and '.join(logs)}" for lack, logs in reasons.items())
        for rule, reasons in lacks.items()
    }
    return replace(
        comparison,
        findings=[*findings, *comparison.findings],
        passed=[*held, *comparison.passed],
        not_observable=not_observable,
        known_defects=list(defects.values()),
        undecided=comparison.undecided or next((verdict.undecided for verdict in alone if verdict.undecided), None),
    )


def judge_stored(expected: Log, actual: Log, level: Standard, names: Names) -> Verdict:
    """As `judge`, for logs that come without their spec, so that neither can be replayed to follow the other."""
    verdict = judge(expected, actual, level, names)
    headers = expected.header, actual.header
    if any(header.get("placement") != "kv_router" for header in headers) or (verdict.ok and level == "exact"):
        return verdict
    other = next((name for header in headers if (name := header.get("target", "offline")) != "offline"), "TARGET")
    note = (
        "whether the router's choices were legal: stored logs cannot be pinned, so a tie that went another way may "
        f"show as a divergence. `harness compare INPUT --target {shown(other)} --against offline`, with the flags of "
        "these runs, follows the ties"
    )
    return replace(verdict, not_compared=[*verdict.not_compared, note])


def _compare(expected: History, actual: History, level: Standard, names: Names, *, stall_known: bool) -> Verdict:
    if level == "timing":
        level = Tolerance()
    if isinstance(level, Tolerance):
        causal = _compare_events(expected, actual, "causal", f"timing level ({level})", names, stall_known)
        return with_timing(causal, expected, actual, level, names)
    _require_known(level)
    return _compare_events(expected, actual, level, f"{level} level", names, stall_known)


def _compare_events(
    expected: History, actual: History, level: Level, title: str, names: Names, stall_known: bool
) -> Verdict:
    shared = common(expected.declared, actual.declared)
    for kind in _NEVER_COMPARED:
        shared.pop(kind, None)
    not_compared = _unshared(expected, actual, names) + _other_set_up(expected, actual, names)
    if level == "exact" and (expected.cut or actual.cut):
        not_compared.append("time_limit.last_active_ms: some targets can only estimate it")
    timed, causal = level == "exact", None if level == "exact" else CausalTracks(expected, actual)
    stalls = (list(expected.of("stalled")), list(actual.of("stalled"))) if stall_known else ([], [])
    tally, ends = _Tally(stalls, timed=timed), shared.keys() & {"terminal"}
    if timed and actual.has_events_of(expected):
        tally.requests, tally.ends = expected.count_requests(*shared), expected.count_requests(*ends)
    else:
        ours, theirs = _comparables(expected, actual, shared)
        for parts in paired_parts(expected, actual):
            tracks = _request_tracks(parts, ours, theirs)
            tally.take(causal.of_requests(tracks, parts) if causal else tracks)
        if causal:
            tally.take(causal.of_workers(ours(expected.of(*WITHOUT_REQUEST)), theirs(actual.of(*WITHOUT_REQUEST))))
            not_compared += causal.not_compared()
        else:
            # With equal times, each request's events and each worker's KV events fix every order that counts.
            kinds = (*WITHOUT_REQUEST, "kv_stored")
            a, b = regrouped(ours(expected.of(*kinds))), regrouped(theirs(actual.of(*kinds)))
            tally.take(abridged_tracks(a, b, worker_of))

    verdict = Verdict(
        not_compared=not_compared,
        scope=f"{names[1]} against {names[0]} at the {title}",
        targets=targets_of(expected.header, actual.header),
        rule_sets=rule_sets_of(expected.header, actual.header),
        judged=tally.ends,
        requests=max(max(len(side.requests), side.header.get("request_count", 0)) for side in (expected, actual)),
    )
    if tally.after_stall and not tally.earliest:
        return replace(verdict, not_compared=[*not_compared, "what would have followed the stall"])
    if tally.earliest:
        first, *more = (explain(divergence, level, names) for divergence in tally.earliest)
        findings = [replace(first, others=tally.divergences - 1, more=more)]
    elif not tally.requests:
        findings = [Finding("nothing-compared", None, "no event of any request can be compared between these logs")]
    else:
        findings = []
    return replace(verdict, findings=findings, passed=[] if findings else [level])


def _comparables(expected: History, actual: History, shared: Observation) -> tuple[Comparable, Comparable]:
    # A turn that only one run sent must not name the blocks that the turn before it generated in both.
    in_both = [request for request in expected.requests if request in actual.requests]
    cohorts = in_both, sorted(r for a, b in permutations((expected, actual)) for r in a.requests if r not in b.requests)
    ours = Comparable(expected, shared, cohorts)
    return ours, ours if actual.has_events_of(expected) else Comparable(actual, shared, cohorts)


def _request_tracks(parts: tuple[History, History], ours: Comparable, theirs: Comparable) -> list[Track]:
    """Each request's comparable events. Sides that are known to be equal are one list."""
    a, b = parts
    if b.has_events_of(a):
        alike = grouped(ours(a.events), lambda event: event.get("request"))
        return [Track(request, events, events) for request, events in alike.items() if request is not None]
    reqs = paired(ours(a.events), theirs(b.events), lambda event: event.get("request"))
    return [Track(request, *sides) for request, sides in reqs.items() if request is not None]


class _Tally:
    """The result of the tracks compared so far. Only the earliest divergences are kept."""

    def __init__(self, stalls: tuple[list[Event], list[Event]], *, timed: bool) -> None:
        self._stalls, self._timed = stalls, timed
        self.requests = self.ends = self.divergences = self.after_stall = 0
        self.earliest: list[Divergence] = []

    def take(self, tracks: Iterable[Track]) -> None:
        """Compare the tracks. All those of a request must come in one call."""
        compared, ended, timed = set(), set(), self._timed
        for track in tracks:
            if track.expected or track.actual:
                compared.add(track.request)
            if any(event["kind"] == "terminal" for event in chain(reversed(track.expected), track.actual)):
                ended.add(track.request)
            if not (divergence := first_divergence(track, timed=timed)):
                continue
            if _follows_from_stall(divergence, self._stalls, timed=timed):
                self.after_stall += 1
                continue
            self.divergences += 1
            insort(self.earliest, divergence, key=lambda found: found.time_ms(shared_clock=timed))
            del self.earliest[MOST_PLACES:]
        self.requests += len(compared - {None})
        self.ends += len(ended)


def _follows_from_stall(divergence: Divergence, stalls: tuple[list[Event], list[Event]], *, timed: bool) -> bool:
    """Whether a side that stalled merely has nothing more, where the other goes on."""
    for event, stall in zip(divergence.events, stalls, strict=True):
        unseen = event is None and divergence.position == 0
        if stall and unseen and divergence.track.request in stall[0].get("requests", ()):
            return True  # It was lost with the run, as Dynamo's unfinished requests are.
        if stall and (event is None or event["kind"] == "stalled"):
            return not timed or divergence.time_ms(shared_clock=True) >= stall[0]["t_ms"]
    return False


def _other_set_up(expected: History, actual: History, names: Names) -> list[str]:
    """Say how the headers differ. Each log is checked against its own, so nothing else would show it."""
    a, b = _set_up(expected.header), _set_up(actual.header)
    return [
        f"the set-up: {key} is {shown(a[key])} in {names[0]} and {shown(b[key])} in {names[1]}"
        for key in a
        if key in b and a[key] != b[key]
    ]


def _set_up(header: Header) -> dict[str, object]:
    pools = {name: {"rules": UNRECORDED_RULES} | pool for name, pool in header.get("pools", {}).items()}
    sections = {"transfer": header.get("transfer", {}), **pools}
    settings = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return settings | {key: header.get(key) for key in ("max_sim_time_ms", "max_in_flight")}


def _unshared(expected: History, actual: History, names: Names) -> list[str]:
    """List the kinds and fields that are not compared, by who fails to observe them."""
    unseen: dict[tuple[bool, bool], list[str]] = {}
    a, b = expected.declared, actual.declared
    for kind, fields in FIELDS.items():
        if kind in ("fault", "worker_lost", "queued", *LIFECYCLE) and kind not in a and kind not in b:
            continue
        if kind in _NEVER_COMPARED or (kind in HANDOFF_KINDS and not (expected.may_hand_off or actual.may_hand_off)):
            continue
        if kind not in a or kind not in b:
            unseen.setdefault((kind in a, kind in b), []).append(kind)
            continue
        for name in fields:
            if name.endswith("overlap_blocks") and is_round_robin(expected, actual):
                continue
            if name != "reason" and not (name in a[kind] and name in b[kind]):
                unseen.setdefault((name in a[kind], name in b[kind]), []).append(f"{kind}.{name}")
    return [
        f"{', '.join(what)}: not observed by {' or '.join(n for n, sees in zip(names, seen, strict=True) if not sees)}"
        for seen, what in unseen.items()
    ]
