"""Which choices of worker two runs must agree on, when workers are taken in turn.

A live system may choose a worker at any moment from the request's arrival to its `placed` event. Placements whose
windows overlap may have been made in any order, so they form one batch: a race changes who gets a turn in it, but not
which workers have their turn.
"""

from array import array
from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, compress, count, pairwise
from math import inf
from operator import and_, lt
from typing import Any, NamedTuple

from harness.checks.compare.tracks import Track
from harness.checks.history import History
from harness.checks.requests import grouped
from harness.events.log import Event


def is_round_robin(*sides: History) -> bool:
    return all(side.header.get("placement", "round_robin") == "round_robin" for side in sides)


class _Placements(NamedTuple):
    """Those of one pool in one log, by column."""

    t_ms: "array[float]"
    arrived_ms: "array[float]"
    """On a real clock, from when the worker may have been chosen."""
    requests: "array[int]"
    """By their numbers."""
    workers: "array[int]"

    def in_order(self) -> "_Placements":
        if not any(map(lt, self.t_ms[1:], self.t_ms)):
            return self
        order = sorted(range(len(self.t_ms)), key=self.t_ms.__getitem__)
        columns: list[Any] = [self.t_ms, self.arrived_ms, self.requests, self.workers]
        return _Placements(*[array(old.typecode, map(old.__getitem__, order)) if old else old for old in columns])

    def chosen(self, pool: str | None, start: int, end: int) -> list[Event]:
        order = sorted(range(start, end), key=self.workers.__getitem__)
        return [{"t_ms": self.t_ms[at], "kind": "placed", "pool": pool, "worker": self.workers[at]} for at in order]


class Turns:
    """The groups of placements that must have gone to the same workers on both sides. A router has none."""

    def __init__(self, a: History, b: History) -> None:
        self._sides = a, b
        self._placements: tuple[dict[str | None, _Placements], ...] = {}, {}
        self._batches: dict[str | None, Sequence[int]] = {}
        """For each pool, where its batches start and end."""

    def take(self, side: int, part: History, numbers: dict[str, int]) -> None:
        for pool, events in grouped(part.of("placed"), lambda event: event.get("pool")).items():
            own = self._placements[side].setdefault(pool, _Placements(array("d"), array("d"), array("I"), array("q")))
            own.t_ms.fromlist([event["t_ms"] for event in events])
            own.requests.fromlist([numbers[event["request"]] for event in events])
            own.workers.fromlist([event.get("worker", 0) for event in events])
            if not part.virtual:
                reqs = part.requests
                own.arrived_ms.fromlist([reqs[event["request"]].value("arrived", "t_ms") or 0.0 for event in events])

    def settle(self) -> None:
        """Call it when all parts have been taken."""
        for pool in (pool for pool in self._placements[0] if pool in self._placements[1]):
            for pools in self._placements:
                pools[pool] = pools[pool].in_order()
            ends = (_boundaries(side, pool, own[pool]) for side, own in zip(self._sides, self._placements, strict=True))
            self._batches[pool] = array("I", [0]) + array("I", compress(count(1), map(and_, *ends)))

    def alone(self) -> Iterator[tuple[str | None, int]]:
        """Yield each pool and request that has a batch to itself, and the same on both sides."""
        for pool, edges in self._batches.items():
            ours, theirs = (pools[pool].requests for pools in self._placements)
            for start, end in pairwise(edges):
                if end == start + 1 and ours[start] == theirs[start]:
                    yield pool, ours[start]

    def other_choices(self, unsettled: Set[int]) -> Iterator[Track]:
        """Yield a track for each batch that went to other workers, and has none of these requests."""
        for pool, edges in self._batches.items():
            ours, theirs = (pools[pool] for pools in self._placements)
            for start, end in pairwise(edges) if ours.workers != theirs.workers else ():
                differs = sorted(ours.workers[start:end]) != sorted(theirs.workers[start:end])
                if differs and unsettled.isdisjoint(ours.requests[start:end] + theirs.requests[start:end]):
                    yield Track(None, ours.chosen(pool, start, end), theirs.chosen(pool, start, end))


def _boundaries(history: History, pool: str | None, placements: _Placements) -> bytes:
    """For each placement, whether those up to it were surely chosen before all the others."""
    unknown_ms = inf
    if not history.virtual and len(set(placements.requests)) < len(history.requests):
        placed = {event["request"] for event in history.of("placed") if event.get("pool") == pool}
        unknown_ms = _first_unknown_turn_ms(history, placed)
    earliest_after = array("d", accumulate((placements.arrived_ms or placements.t_ms)[:0:-1], min, initial=unknown_ms))[
        ::-1
    ]
    return bytes(map(lt, placements.t_ms, earliest_after))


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
