"""The time window of a trace, and cutting it out of requests that may wait for each other."""

from collections.abc import Sequence
from itertools import compress
from math import inf

from harness.errors import InputError, Problem
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload.reading import OUTSIDE, Format, Reading
from harness.workload.request import Request
from harness.workload.trace_file import TraceFile
from harness.workload.units import NS_IN


def bounds_ns(trace: Trace) -> tuple[int, float]:
    """Counted from the trace's earliest time. The end is not inside."""
    start = round(trace.start_seconds * 1e9)
    return start, start + round(trace.duration_seconds * 1e9) if trace.duration_seconds else inf


def empty_window(file: TraceFile, span_ns: float, whole: bool = True) -> InputError:
    span = f"; the last starts {span_ns / 1e9:,.10g} s after the first" if whole else ""
    return InputError(Problem(f"no request starts in the time window{span}", file.name))


def inside_window(starts: Sequence[float], unit: str, trace: Trace, file: TraceFile) -> list[bool]:
    """Whether each start is."""
    (start, end), origin, ns = bounds_ns(trace), min(starts), NS_IN[unit]
    # Half a nanosecond absorbs the error of a float.
    inside = [start - 0.5 <= (time - origin) * ns < end - 0.5 for time in starts]
    if not any(inside):
        raise empty_window(file, (max(starts) - origin) * ns)
    return inside


def read_window(form: Format, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    """For a format that must be read whole first. A play is kept whole if it starts in the window."""
    trace = trace.model_copy(update={"max_requests": None})
    timed = reading = form.read(files, trace, spec)
    if spec.max_in_flight or spec.arrival_speedup_ratio != 1:
        timed = form.read(files, trace, spec.model_copy(update={"max_in_flight": None, "arrival_speedup_ratio": 1.0}))
    kept = list(compress(reading.requests, inside_window(_starts_ms(timed.requests), "ms", trace, files[0])))
    if len(kept) < len(reading.requests):
        reading.left_out[OUTSIDE] = len(reading.requests) - len(kept)
        reading.requests = _on_their_own(kept)
    return reading


def _starts_ms(requests: Sequence[Request]) -> list[float]:
    """When each request starts or, in a graph, its play."""
    plays: dict[str | None, float] = {}
    for request in requests:
        if request.play_id and not request.dependencies:
            plays[request.play_id] = min(plays.get(request.play_id, inf), request.arrival_ms)
    return [plays.get(request.play_id, request.arrival_ms) for request in requests]


def _on_their_own(requests: list[Request]) -> list[Request]:
    """Numbered afresh, the first at zero."""
    index_of = {request.index: index for index, request in enumerate(requests)}
    first = min(request.arrival_ms for request in requests if not request.dependencies)
    for index, request in enumerate(requests):
        request.index, request.arrival_ms = index, max(request.arrival_ms - first, 0.0)
        request.dependencies = tuple(d._replace(request=index_of[d.request]) for d in request.dependencies)
    return requests
