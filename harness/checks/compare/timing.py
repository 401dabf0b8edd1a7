"""What the `timing` level adds to `causal`: latencies within a tolerance, if the host let them be measured."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, count, islice
from math import ceil, inf, isnan, nan
from operator import and_, sub
from statistics import median
from typing import NamedTuple

from harness.checks.history import TOLERANCE_MS, History, Pair, RequestHistory, all_requests
from harness.checks.verdict import Finding, Verdict, excerpt
from harness.errors import InputError
from harness.util.formatting import counted

_SPANS = {
    "time to first token": ("arrived", "first_token"),
    "time from first token to end": ("first_token", "terminal"),
    "time from arrival to end": ("arrived", "terminal"),
}
_MOMENTS = ("first", "last", "arrived", "first_token", "terminal")
"""A request's first and last event, and three of its steps."""
_TAILS = {"p75": 0.75, "p90": 0.9, "p95": 0.95, "p99": 0.99, "longest": 1.0}
_MOST_DISTURBED = 0.2
"""The share of the requests that a busy host may spoil before the rest no longer speak for the run."""


@dataclass(frozen=True, slots=True)
class Tolerance:
    """A latency may be off, either way, by `absolute_ms` plus `relative` times the expected one."""

    relative: float = 0.2
    absolute_ms: float = 20.0

    def __post_init__(self) -> None:
        for name, value in (("relative", self.relative), ("absolute", self.absolute_ms)):
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < inf:
                raise InputError(f"the {name} tolerance must be a finite number of at least 0, not {value!r}")

    def __str__(self) -> str:
        return f"{self.absolute_ms:g} ms + {self.relative * 100:g}%"

    def around(self, expected_ms: float) -> float:
        return self.absolute_ms + self.relative * expected_ms


class _Latency(NamedTuple):
    """A latency in both runs: of one request, by its number, or with none a percentile of several."""

    name: str
    request: int | None
    last_step: str
    expected_ms: float
    actual_ms: float


class Timings:
    """What this level needs of each request, by its number. Sets of requests have a byte for each."""

    def __init__(self) -> None:
        self.completed = bytearray()
        """In both logs."""
        self.hits_differ = bytearray()
        self._times = array("d"), array("d")

    def take(self, pair: Pair) -> None:
        requests, a, b = pair
        races = not (a.virtual and b.virtual)
        for request in requests:
            ours, theirs = a.requests.get(request), b.requests.get(request)
            self._times[0].fromlist(_times_of(ours))
            self._times[1].fromlist(_times_of(theirs))
            self.completed.append(bool(ours and theirs and ours.completed and theirs.completed))
            self.hits_differ.append(bool(races and ours and theirs and _hits_differ(ours, theirs)))

    def of(self, side: int, moment: str) -> "array[float]":
        """Return one of `_MOMENTS` of every request. It is NaN where a log lacks it."""
        return self._times[side][_MOMENTS.index(moment) :: len(_MOMENTS)]


def _times_of(req: RequestHistory | None) -> list[float]:
    if req is None:
        return [nan] * len(_MOMENTS)
    events, positions = req.events, req.positions
    steps = [events[positions[step]]["t_ms"] if step in positions else nan for step in _MOMENTS[2:]]
    return [events[0]["t_ms"], events[-1]["t_ms"], *steps]


def _hits_differ(ours: RequestHistory, theirs: RequestHistory) -> bool:
    for step, name in (("admitted", "reused_input_tokens"), ("destination_reserved", "missing_tokens")):
        one, other = ours.value(step, name), theirs.value(step, name)
        if one != other and one is not None and other is not None:
            return True
    return False


class _Measured:
    """The latencies of some requests: each by itself, or by percentile if it raced."""

    def __init__(self, timings: Timings, timed: Iterable[int], raced: bytes, tolerance: Tolerance) -> None:
        self.shortest_ms = inf
        """Of the expected ones. Infinite if there are none."""
        self.has_first_token = False
        self.off = 0
        """How many are out of tolerance."""
        self.first_off: _Latency | None = None
        self._tolerance = tolerance
        numbers = array("q", compress(count(), timed))
        for name, (first, last) in _SPANS.items():
            ours, theirs = (array("d", map(sub, timings.of(side, last), timings.of(side, first))) for side in (0, 1))
            pooled = array("q")
            for number in numbers:
                if isnan(ours[number] + theirs[number]):
                    continue
                if raced[number]:
                    pooled.append(number)
                else:
                    self._add(name, number, last, ours[number], theirs[number])
            group = f"{name} of {counted(len(pooled), 'overlapping request')}"
            for title, one, other in _percentiles(*(sorted(map(side.__getitem__, pooled)) for side in (ours, theirs))):
                self._add(f"{title} {group}", None, last, one, other)

    def _add(self, name: str, request: int | None, last_step: str, expected_ms: float, actual_ms: float) -> None:
        if expected_ms < self.shortest_ms:
            self.shortest_ms = expected_ms
        if last_step == "first_token":
            self.has_first_token = True
        if abs(actual_ms - expected_ms) > self._tolerance.around(expected_ms) + TOLERANCE_MS:
            self.off += 1
            first = self.first_off
            # The earliest request speaks, and a percentile only if no single request is off.
            if first is None or (request is not None and (first.request is None or request < first.request)):
                self.first_off = _Latency(name, request, last_step, expected_ms, actual_ms)


def with_timing(
    causal: Verdict, timings: Timings, expected: History, actual: History, tolerance: Tolerance, names: tuple[str, str]
) -> Verdict:
    """The verdict of the `timing` level, given that of `causal`. Runs that did different things are not timed."""
    if not causal.ok:
        return causal
    sides, completed = (expected, actual), timings.completed
    raced = bytes(len(completed)) if expected.virtual and actual.virtual else _raced(timings)
    measured = _Measured(timings, completed, raced, tolerance)
    verdict = replace(causal, passed=[], not_compared=[note for note in causal.not_compared if note != "times"])
    if measured.shortest_ms == inf:
        why = "no request has a latency in both logs: that takes its arrival, and its first token or its completion"
        return replace(verdict, findings=[Finding("nothing-compared", None, why)])

    # Lateness can lengthen a latency at one end and shorten it at the other, so it gets half the allowance.
    allowed_ms = tolerance.around(measured.shortest_ms) / 2
    timed = bytes(completed)
    for number, (name, side) in enumerate(zip(names, sides, strict=True)):
        if (late_ms := side.header.get("lateness_ms", 0.0)) <= allowed_ms:
            continue
        timed = bytes(map(and_, timed, _undisturbed(side, timings, number, allowed_ms)))
        if sum(completed) - sum(timed) > _MOST_DISTURBED * sum(completed):
            why = (
                f"the host was too busy to time {name}: a send or timer came {late_ms:.1f} ms late, and this "
                f"tolerance bears {allowed_ms:.1f} ms. The causal level holds. Run it on a quieter host"
            )
            return replace(causal, passed=["causal"], undecided=why)

    notes = _left_out(sides, names, measured, sum(completed), sum(map(and_, raced, timed)))
    if disturbed := sum(completed) - sum(timed):
        measured = _Measured(timings, timed, raced, tolerance)
        notes.append(f"latencies of {counted(disturbed, 'request')}: the host was busy while they ran")
    verdict = replace(verdict, not_compared=[*notes, *verdict.not_compared])
    if not measured.first_off:
        return replace(verdict, passed=["timing"])
    return replace(verdict, findings=[_explain(measured.first_off, measured.off - 1, sides, tolerance, names)])


def _undisturbed(side: History, timings: Timings, number: int, allowed_ms: float) -> bytes:
    """Find the requests not in flight while the host was late: none of them, unless the log lists every such time."""
    listed = side.header.get("late_spells", [])
    spells = [(spell["t_ms"], spell["t_ms"] + spell["late_ms"]) for spell in listed if spell["late_ms"] > allowed_ms]
    # The list has the longest, so it is complete only if it reaches down to a bearable one.
    if len(spells) in (0, len(listed)):
        return bytes(len(timings.completed))
    return bytes(
        not any(first_ms <= end_ms and start_ms <= last_ms for start_ms, end_ms in spells)
        for first_ms, last_ms in zip(timings.of(number, "first"), timings.of(number, "last"), strict=True)
    )


def _raced(timings: Timings) -> bytes:
    """Find the requests whose own latency a race may have decided: by sharing passes, or by what it left in a cache."""
    raced = timings.hits_differ.copy()
    for side in (0, 1):
        starts, ends = timings.of(side, "first"), timings.of(side, "terminal")
        ends = array("d", (inf if isnan(end_ms) else end_ms for end_ms in ends))
        by_end = sorted((number for number, t_ms in enumerate(starts) if not isnan(t_ms)), key=ends.__getitem__)
        busy_until_ms, longest = -inf, 0
        for number in sorted(by_end, key=starts.__getitem__):
            if starts[number] < busy_until_ms:
                raced[number] = raced[longest] = True
            if ends[number] > busy_until_ms:
                busy_until_ms, longest = ends[number], number
    return bytes(raced)


def _percentiles(ours: list[float], theirs: list[float]) -> Iterator[tuple[str, float, float]]:
    """Compare by percentile: a race changes who gets which latency, but not how they are distributed."""
    if ours:
        yield "median", median(ours), median(theirs)
        # In a small group, several of these are the same request.
        for rank, title in {ceil(share * len(ours)) - 1: title for title, share in _TAILS.items()}.items():
            yield title, ours[rank], theirs[rank]


def _left_out(
    sides: tuple[History, History], names: tuple[str, str], measured: _Measured, completed: int, raced: int
) -> list[str]:
    notes = ["the times of single steps and tokens"]
    if not measured.has_first_token:
        notes.append("time to first token: no request has one in both logs")
    if raced:
        notes.append(f"single latencies of {counted(raced, 'request')}: they overlap, so their percentiles count")
    if unfinished := len(sides[0].requests) - completed:
        notes.append(f"latencies of {counted(unfinished, 'request')}: not completed")
    return notes + [
        f"whether the host of {name} was busy: its log has no lateness_ms"
        for name, side in zip(names, sides, strict=True)
        if not side.virtual and "lateness_ms" not in side.header
    ]


def _explain(
    off: _Latency, others: int, sides: tuple[History, History], tolerance: Tolerance, names: tuple[str, str]
) -> Finding:
    name, number, last_step, expected_ms, actual_ms = off
    request = None if number is None else next(islice(all_requests(*sides), number, None))
    message = (
        f"{name} is {expected_ms:.3f} ms in {names[0]} and {actual_ms:.3f} ms in {names[1]}: "
        f"off by {actual_ms - expected_ms:+.3f} ms, where {tolerance} allows {tolerance.around(expected_ms):.3f} ms"
    )
    context = []
    if request is not None:
        for label, side in zip(names, sides, strict=True):
            steps = [e for e in side.requests[request].events if e["kind"] in ("arrived", "first_token", "terminal")]
            context += [f"{label}:", *excerpt(steps, [event["kind"] for event in steps].index(last_step))]
    events = [] if request is None else [side.requests[request].first(last_step) for side in sides]
    return Finding("timing", request, message, context, others=others, events=events)
