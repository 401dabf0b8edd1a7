"""Which choices of worker two runs must agree on, when workers are taken in turn.

A live system may choose a worker at any moment from the request's arrival to its `placed` event. Placements whose
windows overlap may have been made in any order, so they form one batch: a race changes who gets a turn in it, but not
which workers have their turn.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise
from math import inf

from harness.checks.history import History
from harness.events.log import Event

Batch = tuple[list[Event], list[Event]]


def is_round_robin(*sides: History) -> bool:
    return all(side.header.get("placement", "round_robin") == "round_robin" for side in sides)


def batches(a: History, b: History) -> Iterator[Batch]:
    """Yield groups of placements that must have gone to the same workers on both sides. A router has none."""
    if not is_round_robin(a, b):
        return
    ours, theirs = a.derived(_boundaries), b.derived(_boundaries)
    for pool, ends in ours.items():
        placed = _placements(a, pool), _placements(b, pool)
        start = 0
        for end, (one, other) in enumerate(zip(ends, theirs.get(pool, ()), strict=False), 1):
            if one and other:
                yield list(islice(placed[0], end - start)), list(islice(placed[1], end - start))
                start = end


def _placements(history: History, pool: str | None) -> Iterator[Event]:
    return (event for event in history.of("placed") if event.get("pool") == pool)


def _boundaries(history: History) -> dict[str | None, bytes]:
    """For each pool and each of its placements, whether those up to it were surely chosen before all the others."""
    times = defaultdict(list)
    for event in history.of("placed"):
        times[event.get("pool")].append(event["t_ms"])
    return {pool: _boundaries_in(history, pool, ends) for pool, ends in times.items()}


def _boundaries_in(history: History, pool: str | None, ends: list[float]) -> bytes:
    starts, unknown_ms = ends, inf
    if not history.virtual:
        arrived_ms = {event["request"]: event["t_ms"] for event in reversed(history.of("arrived"))}
        requests = [event["request"] for event in _placements(history, pool)]
        starts = [arrived_ms.get(request, 0.0) for request in requests]
        unknown_ms = _first_unknown_turn_ms(history, set(requests))
    earliest_after = [*list(accumulate(reversed(starts), min))[::-1], inf]
    return bytes(end_ms < min(earliest_after[k], unknown_ms) for k, end_ms in enumerate(ends, 1))


def _first_unknown_turn_ms(history: History, placed: set[str]) -> float:
    """Return when turns may have shifted: a request that never reached the pool held one while another arrived."""
    for earlier, later in pairwise(history.of("arrived")):
        if earlier["request"] in placed:
            continue
        req = history.requests[earlier["request"]]
        until_ms = req.events[-1]["t_ms"] if "terminal" in req.positions else inf
        if later["t_ms"] < until_ms:
            return float(earlier["t_ms"])
    return inf
