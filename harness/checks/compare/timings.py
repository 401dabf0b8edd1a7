"""Each request's times in two logs, by column, and the latencies that follow from them."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import compress, count
from math import ceil, inf, isnan, nan
from operator import sub
from statistics import median
from typing import Final, NamedTuple

from harness.checks.history import TOLERANCE_MS, History, Pair, RequestHistory
from harness.util.formatting import counted

_SPANS: Final = {
    "time to first token": ("arrived", "first_token"),
    "time from first token to end": ("first_token", "terminal"),
    "time from arrival to end": ("arrived", "terminal"),
}
_STEPS: Final = ["arrived", "first_token", "terminal"]
_TAILS: Final = {"p75": 0.75, "p90": 0.9, "p95": 0.95, "p99": 0.99, "longest": 1.0}


class Latency(NamedTuple):
    """A latency in both runs: of one request, by its number, or with none a percentile of several."""

    name: str
    request: int | None
    last_step: str
    expected_ms: float
    actual_ms: float


class Timings:
    """What this level needs of each request, by its number. Sets of requests have a byte for each."""

    def __init__(self, a: History, b: History) -> None:
        self.completed = bytearray()
        """In both logs."""
        self.hits_differ = bytearray()
        self._races = not (a.virtual and b.virtual)
        needs_span = self._races or any("lateness_ms" in side.header for side in (a, b))
        moments = _STEPS + ["first", "last"] * needs_span
        self.times = [{moment: array("d") for moment in moments} for _ in (a, b)]
        """For each log, when the requests took some steps, and had their first and last event. NaN if it lacks that."""

    def take(self, pair: Pair) -> None:
        requests, a, b = pair
        ours, theirs = list(map(a.requests.get, requests)), list(map(b.requests.get, requests))
        for times, reqs in zip(self.times, [ours, theirs], strict=True):
            for moment, column in times.items():
                column.fromlist([nan if req is None else _time_of(req, moment) for req in reqs])
        pairs = list(zip(ours, theirs, strict=True))
        self.completed += bytes([bool(one and other and one.completed and other.completed) for one, other in pairs])
        self.hits_differ += bytes(
            [bool(self._races and one and other and _hits_differ(one, other)) for one, other in pairs]
        )


def _time_of(req: RequestHistory, moment: str) -> float:
    event = req.events[0] if moment == "first" else req.events[-1] if moment == "last" else req.first(moment)
    t_ms: float = nan if event is None else event["t_ms"]
    return t_ms


def _hits_differ(ours: RequestHistory, theirs: RequestHistory) -> bool:
    for step, name in (("admitted", "reused_input_tokens"), ("destination_reserved", "missing_tokens")):
        one, other = ours.value(step, name), theirs.value(step, name)
        if one != other and one is not None and other is not None:
            return True
    return False


class Measured:
    """The latencies of some requests: each by itself, or by percentile if it raced."""

    def __init__(
        self, timings: Timings, timed: Iterable[int], raced: bytes, absolute_ms: float, relative: float
    ) -> None:
        self.shortest_ms = inf
        """Of the expected ones. Infinite if there are none."""
        self.has_first_token = False
        self.off = 0
        """How many are out of tolerance."""
        self.first_off: Latency | None = None
        self._absolute_ms, self._relative = absolute_ms, relative
        numbers = array("q", compress(count(), timed))
        for name, (first, last) in _SPANS.items():
            ours, theirs = (array("d", map(sub, times[last], times[first])) for times in timings.times)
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
        if abs(actual_ms - expected_ms) > self._absolute_ms + self._relative * expected_ms + TOLERANCE_MS:
            self.off += 1
            first = self.first_off
            # The earliest request speaks, and a percentile only if no single request is off.
            if first is None or (request is not None and (first.request is None or request < first.request)):
                self.first_off = Latency(name, request, last_step, expected_ms, actual_ms)


def raced_in(timings: Timings) -> bytes:
    """Find the requests whose own latency a race may have decided: by sharing passes, or by what it left in a cache."""
    raced = timings.hits_differ.copy()
    for times in timings.times:
        starts, ends = times["first"], array("d", [inf if isnan(t_ms) else t_ms for t_ms in times["terminal"]])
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
