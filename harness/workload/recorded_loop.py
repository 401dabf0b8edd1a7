"""Whether a recorded run was a closed loop, and whose end let each of its requests start."""

from collections.abc import Sequence
from dataclasses import replace
from heapq import heappop, heappush, heapreplace
from itertools import accumulate
from statistics import median

from harness.workload.measured import Measured, Recording
from harness.workload.request import Follows

_FEWEST_REFILLS = 8
"""Fewer starts that meet an end could be chance."""
_MOST = 0.9
_REFILL_MS, _REFILL_SHARE = 2.0, 0.02
"""A client refills a place within the larger of these: a time, and a share of the typical latency."""
_OPENING_SHARE = 0.25
_ROUNDING_MS = 1e-3


def closed_loop_of(recording: Recording) -> int | None:
    """How many sessions the client kept in flight, if it was their ends that started the next."""
    load = recording.load
    if load.limit and not load.paced:
        return load.limit
    if load.paced and not load.limit:
        return None
    if recording.time_unit and not recording.is_sample:
        return _shown_by_times(recording.served, recording.unserved, load.limit)
    # Little's law: a rate that the server cannot keep up with leaves the client at its limit.
    busy_ms = sum(request.e2e_ms for request in recording.requests)
    return load.limit if load.limit and load.duration_ms and busy_ms >= _MOST * load.limit * load.duration_ms else None


def _shown_by_times(requests: Sequence[Measured], unserved: Sequence[Measured], limit: int | None) -> int | None:
    """In a closed loop of N, the first N start together, and the nth start after them meets the nth end."""
    if not requests:
        return None
    spans: dict[str, tuple[float, float]] = {}
    for request in (*requests, *unserved):
        session = request.session_id or request.id
        start, end = spans.get(session, (request.arrival_ms, request.finish_ms))
        spans[session] = min(start, request.arrival_ms), max(end, request.finish_ms)
    starts, ends = (sorted(times) for times in zip(*spans.values(), strict=True))
    size = limit or peak([(start, end - _ROUNDING_MS) for start, end in spans.values()])
    typical_ms = median(request.e2e_ms for request in requests)
    gaps = [start - end for start, end in zip(starts[size:], ends, strict=False)]
    if not size or len(gaps) < _FEWEST_REFILLS:
        return None
    # Arrivals at a steady rate meet ends too, if the latency happens to be a multiple of their interval.
    if not limit and starts[size - 1] - starts[0] > _OPENING_SHARE * typical_ms:
        return None
    refills = sum(abs(gap) <= max(_REFILL_MS, _REFILL_SHARE * typical_ms) for gap in gaps)
    return size if refills >= _MOST * len(gaps) else None


def peak(spans: Sequence[tuple[float, float]]) -> int:
    """The most that overlap."""
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(accumulate(step for _, step in changes), default=0)


def with_start_times(recording: Recording, size: int) -> Recording:
    """A closed loop that recorded only latencies: each request started when the next place came free."""
    free_at, requests = [0.0] * min(size, len(recording.requests)), []
    for request in recording.requests:
        requests.append(replace(request, arrival_ms=free_at[0]))
        heapreplace(free_at, requests[-1].finish_ms)
    return replace(recording, requests=requests)


def turns_of(requests: Sequence[Measured]) -> list[Follows | None]:
    """For each request, in order of arrival: its session's turn before, if that had ended, and the time since."""
    latest: dict[str | None, int] = {}
    turns = []
    for index, request in enumerate(requests):
        before = latest.get(request.session_id) if request.session_id else None
        turns.append(None if before is None else _after(requests, before, request))
        latest[request.session_id] = index
    return turns


def places_of(requests: Sequence[Measured]) -> list[Follows | None]:
    """As `turns_of`, but a session's first turn also follows the request whose place in a closed loop it took."""
    waits = turns_of(requests)
    continued = {wait.turn for wait in waits if wait}
    places: list[int] = []
    ends: list[tuple[float, int, int]] = []
    for index, request in enumerate(requests):
        if not waits[index] and ends and (wait := _after(requests, ends[0][2], request)):
            waits[index] = wait
            heappop(ends)
        places.append(places[before.turn] if (before := waits[index]) else index)
        if index not in continued:
            # A replay refills the places that one pass frees in the order in which they were opened.
            heappush(ends, (round(request.finish_ms / _ROUNDING_MS), places[index], index))
    return waits


def _after(requests: Sequence[Measured], before: int, request: Measured) -> Follows | None:
    gap_ms = request.arrival_ms - requests[before].finish_ms
    return Follows(before, gap_ms if gap_ms > _ROUNDING_MS else 0.0) if gap_ms > -_ROUNDING_MS else None
