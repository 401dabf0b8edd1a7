"""Graphs of requests: resolving dependencies by id, refusing cycles, and finding plays."""

from collections.abc import Callable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from harness.spec.messages import shown
from harness.spec.workload import Trigger
from harness.util.spelling import did_you_mean
from harness.workload.request import Dependency, Request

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
    """Keep the first `limit` requests, and drop their dependencies on the others."""
    if limit is None or limit >= len(requests):
        return requests
    for request in requests[:limit]:
        request.dependencies = tuple(d for d in request.dependencies if d.request < limit)
    return requests[:limit]
