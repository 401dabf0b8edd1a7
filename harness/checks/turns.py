"""Which choices of worker two runs must agree on, when workers are taken in turn.

A live system may choose a worker at any moment from the request's arrival to its `placed` event. Placements whose
windows overlap may have been made in any order, so they form one batch: a race changes who gets a turn in it, but not
which workers have their turn.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import inf

from harness.checks.history import History
from harness.events.log import Event

Batch = tuple[list[Event], list[Event]]


def in_turn(*sides: History) -> bool:
    return all(side.header.get("placement", "round_robin") == "round_robin" for side in sides)


def batches(a: History, b: History) -> Iterator[Batch]:
    """Placements that must have gone to the same workers on both sides, in some order. A router has no such."""
    if not in_turn(a, b):
        return
    for pool in dict.fromkeys(event.get("pool") for event in a.of("placed")):
        ours, theirs = ([event for event in side.of("placed") if event.get("pool") == pool] for side in (a, b))
        for start, end in pairwise([0, *sorted(_boundaries(a, ours) & _boundaries(b, theirs))]):
            yield ours[start:end], theirs[start:end]


def _boundaries(history: History, placements: list[Event]) -> set[int]:
    """Each count k for which the first k placements were surely chosen before all the others."""
    ends = [event["t_ms"] for event in placements]
    starts, doubt_ms = ends, inf
    if not history.virtual:
        starts = [history.stories[event["request"]].value("arrived", "t_ms") or 0.0 for event in placements]
        doubt_ms = _first_doubt(history, placements)
    earliest_after = [*list(accumulate(reversed(starts), min))[::-1], inf]
    return {k for k, end_ms in enumerate(ends, 1) if end_ms < min(earliest_after[k], doubt_ms)}


def _first_doubt(history: History, placements: list[Event]) -> float:
    """A request that never reached the pool may have held a turn. If another arrived meanwhile, turns have shifted."""
    placed = {event["request"] for event in placements}
    for earlier, later in pairwise(history.of("arrived")):
        story = history.stories[earlier["request"]]
        until_ms = story.events[-1]["t_ms"] if "terminal" in story.positions else inf
        if story.id not in placed and later["t_ms"] < until_ms:
            return float(earlier["t_ms"])
    return inf
