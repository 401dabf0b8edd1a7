"""Comparing two logs on what both observe."""

from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Literal, get_args

from harness.checks.compare.causal import CausalTracks
from harness.checks.compare.round_robin import is_round_robin
from harness.checks.compare.timing import Tolerance, with_timing
from harness.checks.compare.timings import Timings
from harness.checks.compare.tracks import (
    Divergence,
    Track,
    abridged_tracks,
    comparables,
    explain,
    first_difference,
    first_divergence,
    regrouped,
)
from harness.checks.history import HANDOFF_KINDS, History, Pair, history_of, in_pairs, paired_parts, worker_of
from harness.checks.invariants import Checking, check_both
from harness.checks.verdict import MOST_PLACES, Finding, Verdict, rule_sets_of, shown, targets_of
from harness.errors import InputError
from harness.events.log import FIELDS, LIFECYCLE, OF_SERVERS, WITHOUT_REQUEST, Event, EventLog, Header, common
from harness.rule_sets import UNRECORDED_RULES

Level = Literal["exact", "causal", "timing"]
LEVELS: tuple[Level, ...] = get_args(Level)

Standard = Level | Tolerance
"""What two logs are held to. A tolerance stands for the `timing` level with it."""

Names = tuple[str, str]
Log = EventLog | History

_NEVER_COMPARED = ("time_limit", "router_heard", "wrong_kv", *OF_SERVERS)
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
    return _compare(history_of(expected), history_of(actual), level, names, stall_known=stall_known)


def judge(expected: Log, actual: Log, level: Standard, names: Names = ("a", "b")) -> Verdict:
    """Hold both logs to the invariants, and compare them."""
    histories = history_of(expected), history_of(actual)
    checkings = check_both(*histories)
    comparison = _compare(*histories, level, names, stall_known=True, checkings=checkings)
    findings: list[Finding] = []
    passed: list[str] = []
    lacks: dict[str, dict[str, list[str]]] = {}
    alone = [checking.verdict() for checking in checkings]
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


def _compare(
    expected: History,
    actual: History,
    level: Standard,
    names: Names,
    *,
    stall_known: bool,
    checkings: Sequence[Checking] = (),
) -> Verdict:
    """Each log's parts go to its checking too, so that it is read once."""
    if level == "timing":
        level = Tolerance()
    if not isinstance(level, Tolerance):
        _require_known(level)
    comparison = _Comparison(expected, actual, timed=level == "exact", stall_known=stall_known)
    timings = Timings(expected, actual) if isinstance(level, Tolerance) else None
    for pair in paired_parts(expected, actual):
        for checking, part in zip(checkings, pair[1:], strict=False):
            checking.take(part)
        comparison.take(pair)
        if timings:
            timings.take(pair)
    if not timings or not isinstance(level, Tolerance):
        return comparison.verdict(f"{level} level", names)
    return with_timing(comparison.verdict(f"timing level ({level})", names), timings, expected, actual, level, names)


class _Comparison:
    """The `exact` level or, if it is not timed, the `causal` one."""

    def __init__(self, expected: History, actual: History, *, timed: bool, stall_known: bool) -> None:
        self._sides = expected, actual
        self._shared = common(expected.declared, actual.declared)
        # Whether a fault meets a server's request in time is a race.
        for kind in _NEVER_COMPARED + ("fault", "worker_lost") * bool(expected.server or actual.server):
            self._shared.pop(kind, None)
        self._causal = None if timed else CausalTracks(expected, actual)
        self._ours, self._theirs = comparables(expected, actual, self._shared)
        self._names_agree = self._ours.share_names(self._theirs)
        stalls = (list(expected.of("stalled")), list(actual.of("stalled"))) if stall_known else ([], [])
        self._tally = _Tally(stalls, timed=timed)

    def take(self, pair: Pair) -> None:
        requests, a, b = pair
        differing = [] if self._names_agree and a.events == b.events else self._differing(pair)
        if self._causal:
            self._causal.take(pair, {track.request for track in differing})
            return
        self._tally.take(differing)
        equal = set(requests).difference(track.request for track in differing)
        if "terminal" in self._shared:
            self._tally.ends += len(equal.intersection([end["request"] for end in a.of("terminal")]))
        self._tally.has_requests |= any(event.get("request") in equal for event in self._ours(a.events))

    def _differing(self, pair: Pair) -> list[Track]:
        """Return the tracks of all the requests but those whose comparable events are the same, in the same order."""
        requests, a, b = pair
        tracks, timed = [], self._causal is None
        for request in requests:
            ours, theirs = a.events_of(request), b.events_of(request)
            if self._names_agree and len(ours) == len(theirs) and first_difference(ours, theirs, timed=timed) is None:
                continue
            if timed and self._tally.only_counts(ours, theirs) and self._ends_differ(request, a, b):
                self._tally.divergences += 1
                continue
            track = self._track(request, a, b)
            if first_difference(track.expected, track.actual, timed=timed) is not None:
                tracks.append(track)
        return tracks

    def _ends_differ(self, request: str, a: History, b: History) -> bool:
        """If so, the request diverges in any order of its events."""
        ours, theirs = a.requests[request].first("terminal"), b.requests[request].first("terminal")
        if ours is None or theirs is None:
            return False
        return first_difference(list(self._ours([ours])), list(self._theirs([theirs])), timed=True) is not None

    def _track(self, request: str, a: History, b: History) -> Track:
        return Track(request, list(self._ours(a.events_of(request))), list(self._theirs(b.events_of(request))))

    def _finish(self) -> None:
        expected, actual = self._sides
        if causal := self._causal:
            for requests, a, b in in_pairs(causal.to_compare(), expected, actual):
                tracks = (self._track(request, a, b) for request in requests)
                self._tally.take(*causal.of_requests([t for t in tracks if t.expected or t.actual], requests, (a, b)))
            ours, theirs = self._ours(expected.of(*WITHOUT_REQUEST)), self._theirs(actual.of(*WITHOUT_REQUEST))
            self._tally.take(causal.of_workers(ours, theirs))
        elif not actual.has_events_of(expected):
            # With equal times, each request's events and each worker's KV events fix every order that counts.
            kinds = (*WITHOUT_REQUEST, "kv_stored")
            ours, theirs = regrouped(self._ours(expected.of(*kinds))), regrouped(self._theirs(actual.of(*kinds)))
            self._tally.take(abridged_tracks(ours, theirs, worker_of))

    def verdict(self, title: str, names: Names) -> Verdict:
        self._finish()
        (expected, actual), tally, level = self._sides, self._tally, "causal" if self._causal else "exact"
        not_compared = _unshared(expected, actual, names) + _other_set_up(expected, actual, names)
        if self._causal:
            not_compared += self._causal.not_compared()
        elif expected.cut or actual.cut:
            not_compared.append("time_limit.last_active_ms: some targets can only estimate it")
        verdict = Verdict(
            not_compared=not_compared,
            scope=f"{names[1]} against {names[0]} at the {title}",
            targets=targets_of(expected.header, actual.header),
            rule_sets=rule_sets_of(expected.header, actual.header),
            unseen=[entry for side in self._sides for entry in side.server.get("unseen", ())],
            judged=tally.ends,
            requests=max(max(len(side.requests), side.header.get("request_count", 0)) for side in self._sides),
        )
        if tally.after_stall and not tally.earliest:
            return replace(verdict, not_compared=[*not_compared, "what would have followed the stall"])
        if tally.earliest:
            first, *more = (explain(divergence, level, names) for _, divergence in tally.earliest)
            findings = [replace(first, others=tally.divergences - 1, more=more)]
        elif not tally.has_requests:
            findings = [Finding("nothing-compared", None, "no event of any request can be compared between these logs")]
        else:
            findings = []
        return replace(verdict, findings=findings, passed=[] if findings else [level])


class _Tally:
    """The result of the tracks compared so far. Only the earliest divergences are kept."""

    def __init__(self, stalls: tuple[list[Event], list[Event]], *, timed: bool) -> None:
        self._stalls, self._timed = stalls, timed
        self.has_requests = False
        self.ends = self.divergences = self.after_stall = 0
        self.earliest: list[tuple[float, Divergence]] = []

    def only_counts(self, ours: Sequence[Event], theirs: Sequence[Event]) -> bool:
        """Whether a divergence of these timed events would come too late to be kept, wherever it is."""
        if len(self.earliest) < MOST_PLACES or any(self._stalls) or not (ours and theirs):
            return False
        return bool(min(map(itemgetter("t_ms"), chain(ours, theirs))) >= self.earliest[-1][0])

    def take(self, tracks: Iterable[Track], weights: Mapping[str, int] | None = None) -> None:
        """Compare the tracks. All those of a request must come in one call. Its weight is how many it stands for."""
        ended, timed = set(), self._timed
        for track in tracks:
            if track.request is not None and (track.expected or track.actual):
                self.has_requests = True
                if any(event["kind"] == "terminal" for event in chain(reversed(track.expected), track.actual)):
                    ended.add(track.request)
            if not (divergence := first_divergence(track, timed=timed)):
                continue
            if _follows_from_stall(divergence, self._stalls, timed=timed):
                self.after_stall += 1
                continue
            self.divergences += 1
            insort(self.earliest, (divergence.time_ms(shared_clock=timed), divergence), key=itemgetter(0))
            del self.earliest[MOST_PLACES:]
        self.ends += sum(weights[request] for request in ended) if weights else len(ended)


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
