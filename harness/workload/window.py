"""The time window of a trace, and cutting it out of requests that may wait for each other."""

from collections.abc import Sequence
from math import inf

from harness.errors import InputError, Problem
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload.reading import Format, Reading, TraceFile
from harness.workload.request import Request

OUTSIDE = "outside the time window"


def bounds_ns(trace: Trace) -> tuple[int, float]:
    """Counted from the trace's earliest time. The end is not inside."""
    start = round(trace.start_seconds * 1e9)
    return start, start + round(trace.duration_seconds * 1e9) if trace.duration_seconds else inf


def empty_window(file: TraceFile, span_ns: int, whole: bool = True) -> InputError:
    span = f"; the last starts {span_ns / 1e9:,.10g} s after the first" if whole else ""
    return InputError(Problem(f"no request starts in the time window{span}", file.name))


def read_window(form: Format, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    """The sessions and plays that start in the window, each whole."""
    trace = trace.model_copy(update={"max_requests": None})
    timed = reading = form.read(files, trace, spec)
    if spec.max_in_flight or spec.arrival_speedup_ratio != 1:
        timed = form.read(files, trace, spec.model_copy(update={"max_in_flight": None, "arrival_speedup_ratio": 1.0}))
    starts = _starts_ns(timed.requests)
    (start, end), origin = bounds_ns(trace), min(starts)
    kept = [request for request, time in zip(reading.requests, starts, strict=True) if start <= time - origin < end]
    if not kept:
        raise empty_window(files[0], max(starts) - origin)
    if len(kept) < len(reading.requests):
        reading.left_out[OUTSIDE] = len(reading.requests) - len(kept)
        reading.requests = _on_their_own(kept)
    return reading


def _starts_ns(requests: Sequence[Request]) -> list[int]:
    """When the session or the play of each request starts."""
    plays: dict[str | None, float] = {}
    for request in requests:
        if request.play_id and not request.dependencies:
            plays[request.play_id] = min(plays.get(request.play_id, inf), request.arrival_ms)
    starts: list[int] = []
    for request in requests:
        own = plays.get(request.play_id, request.arrival_ms)
        starts.append(starts[request.follows.turn] if request.follows else round(min(own, 1e18) * 1e6))
    return starts


def _on_their_own(requests: list[Request]) -> list[Request]:
    """Numbered afresh, the first at zero."""
    index_of = {request.index: index for index, request in enumerate(requests)}
    first = min(request.arrival_ms for request in requests if not (request.follows or request.dependencies))
    for index, request in enumerate(requests):
        request.index, request.arrival_ms = index, max(request.arrival_ms - first, 0.0)
        if request.follows:
            request.follows = request.follows._replace(turn=index_of[request.follows.turn])
        request.dependencies = tuple(d._replace(request=index_of[d.request]) for d in request.dependencies)
    return requests
