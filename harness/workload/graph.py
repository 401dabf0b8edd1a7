"""Requests that wait for each other: linking them, finding cycles, and cutting a time window out of them."""

from collections.abc import Callable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import compress
from math import inf
from typing import NoReturn

from harness.errors import InputError, Problem
from harness.spec.messages import shown
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace, Trigger
from harness.util.spelling import did_you_mean
from harness.workload.formats.base import OUTSIDE, Format, Reading, TraceFile
from harness.workload.parsing.time_unit import NS_IN
from harness.workload.request import Dependency, Request

# Requests that depend on each other: joining them by id, and finding cycles and plays.


Edge = tuple[str, float, Trigger]
"""A dependency as it is written: the other request's id, the delay and the trigger."""

Fail = Callable[[int, str], NoReturn]
"""Raises the error for what a request, given by its index, depends on."""

_MOST_GUESSES = 1000
_LONGEST_CYCLE_SHOWN = 6


def link(requests: Sequence[Request], edges: Iterable[Iterable[Edge]], speedup: float, fail: Fail) -> None:
    """Give each request its dependencies."""
    by_id = {request.id: request for request in requests}
    for request, written in zip(requests, edges, strict=True):
        dependencies = []
        for name, delay_ms, trigger in written:
            other = by_id.get(name)
            if other is None:
                hint = did_you_mean(name, list(by_id)[:_MOST_GUESSES])
                fail(request.index, f"no request has the id {shown(name)}{hint}")
            if other.play_id != request.play_id:
                fail(request.index, f"{shown(name)} belongs to another play, {shown(other.play_id)}")
            dependencies.append(Dependency(other.index, delay_ms / speedup, trigger))
        request.dependencies = tuple(dependencies)
    try:
        TopologicalSorter({r.index: [d.request for d in r.dependencies] for r in requests}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        names = [shown(requests[index].id) for index in cycle[:_LONGEST_CYCLE_SHOWN]]
        fail(cycle[0], f"a cycle: {' waits for '.join(names)}{' ...' * (len(cycle) > len(names))}")


def name_plays(requests: Sequence[Request], prefix: str) -> None:
    """Make each connected group a play, named after its earliest root."""
    leaders = list(range(len(requests)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for request in requests:
        for dependency in request.dependencies:
            leaders[leader(request.index)] = leader(dependency.request)
    names: dict[int, str] = {}
    for root in sorted((r for r in requests if not r.dependencies), key=lambda r: (r.arrival_ms, r.id)):
        names.setdefault(leader(root.index), prefix + root.id)
    for request in requests:
        request.play_id = names[leader(request.index)]


def first_requests(requests: list[Request], limit: int | None) -> list[Request]:
    """The first `limit`, which then no longer wait for the others."""
    if limit is None or limit >= len(requests):
        return requests
    for request in requests[:limit]:
        request.dependencies = tuple(d for d in request.dependencies if d.request < limit)
    return requests[:limit]


# The time window of a trace, and cutting it out of requests that may wait for each other.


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
    # SessionEndpoint a nanosecond absorbs the error of a float.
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
