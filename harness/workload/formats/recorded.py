"""Replaying a benchmark's recorded run: the requests that completed, under the load that they were sent with.

- **A closed loop is replayed as one.** A run is one if it has a limit on concurrency and no rate; or if nine in ten
  starts, of at least eight, come within 2 ms or 2% of the median latency of the end that frees a slot; or, without
  start times, if the limit was 90% used on average. Any other run arrives at its recorded times.
  `--replay-concurrency` sets another loop, and `--arrival-speedup-ratio`, even 1, asks for the recorded times.
- A run that is no closed loop needs `--replay-concurrency` if it has no start times, or lists only a sample.
- Of several runs in a file, `--trace-run N` chooses one. Without it, the error lists them.
- A turn arrives at its time, or when the one before ends if that is later. In a closed loop it comes after the
  recorded wait.
- **Each prompt shares as many tokens as the server had cached**: with its session's previous turn, or else with the
  earlier request that fits best. The engine then reuses whole blocks of that. The summary counts what was cached before
  the recording began, which a cold replay lacks. What the recorded server had evicted looks unshared.
- Warm-up, failed, canceled and unfinished requests, and those without token counts, are counted and left out.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from heapq import heappop, heappush, heapreplace
from itertools import accumulate, count, islice
from math import gcd
from statistics import median
from typing import Any

from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.util.integers import cdiv
from harness.workload.formats.base import OUTSIDE, Reader, TraceFile, Workload, require_concurrency
from harness.workload.formats.measured import RecordedRequest, Recording, chosen_run
from harness.workload.formats.streaming import TimedRow, select
from harness.workload.request import Follows, Request

_FEWEST_REFILLS = 8
"""Fewer starts that meet an end could be chance."""
_CLOSED_LOOP_SHARE = 0.9
_REFILL_MS, _REFILL_SHARE = 2.0, 0.02
"""A client refills a slot within the larger of these: a time, and a share of the typical latency."""
_OPENING_SHARE = 0.25
_ROUNDING_MS = 1e-3


def closed_loop_size(recording: Recording) -> int | None:
    """Return how many sessions the client kept in flight, or None if the run was an open loop."""
    load = recording.load
    if load.limit and not load.paced:
        return load.limit
    if load.paced and not load.limit:
        return None
    if recording.time_unit and not recording.is_sample:
        return _loop_size_from_times(recording.served, recording.unserved, load.limit)
    # Little's law: a rate that the server cannot keep up with leaves the client at its limit.
    busy_ms = sum(request.e2e_ms for request in recording.requests)
    return (
        load.limit
        if load.limit and load.duration_ms and busy_ms >= _CLOSED_LOOP_SHARE * load.limit * load.duration_ms
        else None
    )


def _loop_size_from_times(
    requests: Sequence[RecordedRequest], unserved: Sequence[RecordedRequest], limit: int | None
) -> int | None:
    """Detect a closed loop of N: the first N start together, and the nth start after them meets the nth end."""
    if not requests:
        return None
    spans: dict[str, tuple[float, float]] = {}
    for request in (*requests, *unserved):
        session = request.session_id or request.id
        start, end = spans.get(session, (request.arrival_ms, request.finish_ms))
        spans[session] = min(start, request.arrival_ms), max(end, request.finish_ms)
    starts, ends = (sorted(times) for times in zip(*spans.values(), strict=True))
    size = limit or peak_overlap([(start, end - _ROUNDING_MS) for start, end in spans.values()])
    typical_ms = median(request.e2e_ms for request in requests)
    gaps = [start - end for start, end in zip(starts[size:], ends, strict=False)]
    if not size or len(gaps) < _FEWEST_REFILLS:
        return None
    # Arrivals at a steady rate meet ends too, if the latency happens to be a multiple of their interval.
    if not limit and starts[size - 1] - starts[0] > _OPENING_SHARE * typical_ms:
        return None
    refills = sum(abs(gap) <= max(_REFILL_MS, _REFILL_SHARE * typical_ms) for gap in gaps)
    return size if refills >= _CLOSED_LOOP_SHARE * len(gaps) else None


def peak_overlap(spans: Sequence[tuple[float, float]]) -> int:
    """Count the most spans that overlap at any time."""
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(accumulate(step for _, step in changes), default=0)


def with_start_times(recording: Recording, size: int) -> Recording:
    """Derive start times for a closed loop that recorded only latencies: each starts when a slot comes free."""
    free_at, requests = [0.0] * min(size, len(recording.requests)), []
    for request in recording.requests:
        requests.append(replace(request, arrival_ms=free_at[0]))
        heapreplace(free_at, requests[-1].finish_ms)
    return replace(recording, requests=requests)


def turn_waits(requests: Sequence[RecordedRequest]) -> list[Follows | None]:
    """Give each request, in order of arrival, its session's previous turn, if that had ended, and the gap."""
    latest: dict[str | None, int] = {}
    turns = []
    for index, request in enumerate(requests):
        before = latest.get(request.session_id) if request.session_id else None
        turns.append(None if before is None else _after(requests, before, request))
        latest[request.session_id] = index
    return turns


def closed_loop_waits(requests: Sequence[RecordedRequest]) -> list[Follows | None]:
    """Extend `turn_waits`: a session's first turn follows the request whose slot it took."""
    waits = turn_waits(requests)
    continued = {wait.turn for wait in waits if wait}
    slots: list[int] = []
    ends: list[tuple[float, int, int]] = []
    for index, request in enumerate(requests):
        if not waits[index] and ends and (wait := _after(requests, ends[0][2], request)):
            waits[index] = wait
            heappop(ends)
        slots.append(slots[before.turn] if (before := waits[index]) else index)
        if index not in continued:
            # A replay refills the slots that one pass frees in the order in which they were opened.
            heappush(ends, (round(request.finish_ms / _ROUNDING_MS), slots[index], index))
    return waits


def _after(requests: Sequence[RecordedRequest], before: int, request: RecordedRequest) -> Follows | None:
    gap_ms = request.arrival_ms - requests[before].finish_ms
    return Follows(before, gap_ms if gap_ms > _ROUNDING_MS else 0.0) if gap_ms > -_ROUNDING_MS else None


_MOST_IDS = 500_000
_COARSE_BLOCK = 16
"""Where exact counts would take more ids than that, they are rounded down to this."""


def share_prefixes(requests: Sequence[Request], recorded: Sequence[RecordedRequest]) -> tuple[int, int]:
    """Give hash ids to requests that are in order of arrival.

    Returns the tokens that an id stands for, and the cached tokens that no earlier request can have left.
    """
    size = gcd(*(measured.reused_tokens for measured in recorded))
    if sum(request.input_length for request in requests) > _MOST_IDS * size:
        size = max(size, _COARSE_BLOCK)
    fresh, unexplained = count(), 0
    sources = _PrefixSources(recorded)
    continued: dict[int, Sequence[int]] = {}
    for index, (request, measured) in enumerate(zip(requests, recorded, strict=True)):
        wanted = min(measured.reused_tokens, request.input_length)
        source = sources.best(index, wanted)
        ids: list[int] = []
        if source is not None:
            prompt = continued.get(source) or requests[source].hash_ids or ()
            ids += prompt[: wanted // size]
        ids += islice(fresh, cdiv(request.input_length, size) - len(ids))
        request.hash_ids = ids
        if source is not None and wanted > requests[source].input_length:
            continued[source] = _continue(requests[source], ids, wanted // size, size)
        unexplained += max(wanted - (0 if source is None else _whole_length(recorded[source])), 0)
    return size, unexplained


def _whole_length(request: RecordedRequest) -> int:
    return request.input_length + request.output_length


def _continue(source: Request, ids: Sequence[int], shared: int, size: int) -> Sequence[int]:
    """Let a request's output be what a later prompt goes on with. Ids count up from 0, so each is its own token."""
    positions = range(source.input_length, source.input_length + source.output_length)
    source.output_token_ids = [ids[at // size] if at // size < shared else 2**31 - 1 for at in positions]
    return max(ids[:shared], source.hash_ids or (), key=len)


class _PrefixSources:
    """Which earlier request a cached prefix most likely came from."""

    def __init__(self, recorded: Sequence[RecordedRequest]) -> None:
        self._recorded = recorded
        self._sessions: dict[str | None, int] = {}
        self._prefilling: list[tuple[float, int]] = []
        self._holders: dict[int, int] = {}
        """By length: the last request with a prompt, or a cached prefix, of that many tokens."""
        self._lengths: list[int] = []
        self._longest: int | None = None

    def best(self, index: int, wanted: int) -> int | None:
        """Pick the source of a prefix of `wanted` tokens. Call it once for each request, in order."""
        request = self._recorded[index]
        while self._prefilling and self._prefilling[0][0] <= request.arrival_ms:
            self._hold(heappop(self._prefilling)[1])
        # The turn before; or the closest fit among computed prompts; or whatever has the most to give.
        found = self._sessions.get(request.session_id) if request.session_id else None
        if found is None or _whole_length(self._recorded[found]) < wanted:
            at = bisect_left(self._lengths, wanted)
            found = self._holders[self._lengths[at]] if at < len(self._lengths) else self._longest
        self._sessions[request.session_id] = index
        heappush(self._prefilling, (request.arrival_ms + (request.ttft_ms or request.e2e_ms), index))
        if self._longest is None or _whole_length(request) > _whole_length(self._recorded[self._longest]):
            self._longest = index
        return found if wanted else None

    def _hold(self, index: int) -> None:
        request = self._recorded[index]
        for length in (request.reused_tokens, request.input_length):
            if length not in self._holders:
                insort(self._lengths, length)
            self._holders[length] = index


def describe_reuse(unexplained: int) -> str:
    warm = f", but for {unexplained:,} tokens that it had cached before the recording" if unexplained else ""
    return f"prefixes shared as the server counted{warm}"


_ReadRuns = Callable[[TraceFile], list[Recording]]


def recorded_reader(runs: _ReadRuns, recognises: Callable[[Mapping[str, Any]], bool]) -> Reader:
    """Make the reader of a benchmark tool's results from the function that parses its runs."""
    return Reader(partial(read_recorded, runs), lambda row, _file: recognises(row), applies_window=True, runs=runs)


def read_recorded(read: _ReadRuns, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    file = files[0]
    runs = read(file)
    recording = chosen_run(runs, trace.run)
    # A given speed-up, even of 1, asks for the recorded times.
    load_is_given = spec.max_in_flight or "arrival_speedup_ratio" in spec.model_fields_set
    if closed_loop := None if load_is_given else closed_loop_size(recording):
        spec = spec.model_copy(update={"max_in_flight": closed_loop})
    if recording.is_sample or not recording.time_unit:
        lack = "lists only a sample of its requests" if recording.is_sample else "has no start times"
        require_concurrency(f"this run, sent {recording.load},", file, trace, spec, lack)
    rows = [
        TimedRow(n, r.id, round(r.arrival_ms * 1e6), r.input_length, r.output_length, session_id=r.session_id)
        for n, r in enumerate(recording.requests)
    ]
    # All of it has been read, so `max_requests` is left to the caller, which counts what it drops.
    selection = select(lambda: rows, file, trace.model_copy(update={"max_requests": len(rows)}))
    if selection.last_line is not None:
        selection.left_out[OUTSIDE], selection.last_line = len(rows) - len(selection.rows), None
    selection.left_out = recording.left_out + selection.left_out
    workload = selection.workload(file, spec, f"in {recording.time_unit}")
    kept = [recording.requests[row.line] for row in selection.rows]
    for request, turn in zip(workload.requests, turn_waits(kept), strict=True):
        # In an open loop its own time holds a turn back, in place of the recorded wait.
        request.follows = turn._replace(delay_ms=0.0) if turn and not spec.max_in_flight else turn
    if any(request.reused_tokens for request in kept):
        workload.block_size, unexplained = share_prefixes(workload.requests, kept)
        workload.sharing = describe_reuse(unexplained)
    if len(runs) > 1:
        workload.notes.append(f"run {trace.run} of {len(runs)}")
    if closed_loop:
        workload.max_in_flight = closed_loop
        workload.notes.append(f"a closed loop of {closed_loop:,}, as recorded")
    elif recording.load.paced and not spec.max_in_flight:
        workload.notes.append(f"sent {recording.load}")
    return workload
