"""Taking a time window from a trace.

`--trace-start-seconds S --trace-duration-seconds D` keeps the requests that start at S or later, and before S + D. Both
count from the trace's earliest time, before any speed-up. The first request that is kept arrives at 0. A session of
turns, or a play, is kept whole if it starts inside. `--max-requests` applies afterwards.

How much of a long trace is read and held in memory depends on its format:

- CSV and Qwen-Bailian: only the rows that are kept are held. Reading stops at `--max-requests`, or once 100,000 rows
  lie past the window and all so far were in order of time; the summary gives the line. So sort a file that joins
  several long traces.
- `mooncake` and `mooncake-delta`: reading stops at `--max-requests`. A window reads the file twice, since a session's
  turns may be anywhere in it, and holds the time of every row. With neither, the file is held whole.
- `applied_compute_agentic`: reading stops at `--max-requests`.
- `dynamo` and `aiperf`: read line by line, but every request is held, to be sorted.
- Any other format, standard input, and JSON that does not start with a row on one line: held whole.
"""

from collections.abc import Sequence
from itertools import compress
from math import inf

from harness.errors import InputError, Problem
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload.formats.base import OUTSIDE, Reader, TraceFile, Workload
from harness.workload.parsing.time_unit import NS_IN
from harness.workload.request import Request


def bounds_ns(trace: Trace) -> tuple[int, float]:
    """Return the window's start and its exclusive end, counted from the trace's earliest time."""
    start = round(trace.start_seconds * 1e9)
    return start, start + round(trace.duration_seconds * 1e9) if trace.duration_seconds else inf


def empty_window(file: TraceFile, span_ns: float, whole: bool = True) -> InputError:
    span = f"; the last starts {span_ns / 1e9:,.10g} s after the first" if whole else ""
    return InputError(Problem(f"no request starts in the time window{span}", file.name))


def inside_window(starts: Sequence[float], unit: str, trace: Trace, file: TraceFile) -> list[bool]:
    """Say for each start time whether it lies in the window. Raise InputError if none does."""
    (start, end), origin, ns = bounds_ns(trace), min(starts), NS_IN[unit]
    # Half a nanosecond absorbs the error of a float.
    inside = [start - 0.5 <= (time - origin) * ns < end - 0.5 for time in starts]
    if not any(inside):
        raise empty_window(file, (max(starts) - origin) * ns)
    return inside


def read_window(reader: Reader, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    """Read a whole trace and cut the window out of it, for a reader that does not do so itself."""
    trace = trace.model_copy(update={"max_requests": None})
    timed = workload = reader.read(files, trace, spec)
    if spec.max_in_flight or spec.arrival_speedup_ratio != 1:
        timed = reader.read(files, trace, spec.model_copy(update={"max_in_flight": None, "arrival_speedup_ratio": 1.0}))
    if not workload.requests:
        return workload
    kept = list(compress(workload.requests, inside_window(_starts_ms(timed.requests), "ms", trace, files[0])))
    if len(kept) < len(workload.requests):
        workload.left_out[OUTSIDE] = len(workload.requests) - len(kept)
        workload.requests = _renumbered(kept)
    return workload


def _starts_ms(requests: Sequence[Request]) -> list[float]:
    """Return for each request the start of its session or play."""
    plays: dict[str | None, float] = {}
    for request in requests:
        if request.play_id and not request.dependencies:
            plays[request.play_id] = min(plays.get(request.play_id, inf), request.arrival_ms)
    starts: list[float] = []
    for request in requests:
        turn = request.follows
        starts.append(starts[turn.turn] if turn else plays.get(request.play_id, request.arrival_ms))
    return starts


def _renumbered(requests: list[Request]) -> list[Request]:
    """Index the requests from 0 again, and shift the first arrival to 0."""
    index_of = {request.index: index for index, request in enumerate(requests)}
    first = min(request.arrival_ms for request in requests if not (request.dependencies or request.follows))
    for index, request in enumerate(requests):
        request.index, request.arrival_ms = index, max(request.arrival_ms - first, 0.0)
        request.dependencies = tuple(d._replace(request=index_of[d.request]) for d in request.dependencies)
        if request.follows:
            request.follows = request.follows._replace(turn=index_of[request.follows.turn])
    return requests
