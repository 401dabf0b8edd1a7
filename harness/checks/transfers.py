"""The transfers of a log, by the links that they share."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import Final

from harness.checks.history import TOLERANCE_MS, History

ROUNDING: Final = 1e-9
"""Of a time, for the sums over a long run."""

_Ends = tuple[int | None, int | None]
"""A source and a destination. With one of them None, it is the other's link."""


@dataclass(slots=True)
class Transfer:
    start_ms: float
    end_ms: float
    """When it had left its links, at the latest."""
    work_ms: float
    source: int
    destination: int
    completed: str | None
    """Its request, if it completed."""


def transfers_of(history: History) -> Iterator[Transfer]:
    for req in history.requests.values():
        start, done = req.first("transfer_started"), req.first("transfer_completed")
        source, destination = req.value("source_held", "worker"), req.value("destination_reserved", "worker")
        if start and source is not None and destination is not None:
            over = req.first("handoff_completed")
            end_ms = done["t_ms"] - history.injected_transfer_delay(req) if done else over["t_ms"] if over else inf
            yield Transfer(start["t_ms"], end_ms, start["duration_ms"], source, destination, req.id if done else None)


def by_ends(transfers: Iterable[Transfer]) -> dict[_Ends, list[Transfer]]:
    """Group transfers by each link and by each route, in the order of their starts."""
    groups: dict[_Ends, list[Transfer]] = defaultdict(list)
    for one in sorted(transfers, key=attrgetter("start_ms")):
        groups[one.source, None].append(one)
        groups[None, one.destination].append(one)
        groups[one.source, one.destination].append(one)
    return groups


def first_miss(transfers: list[Transfer]) -> tuple[Transfer, float] | None:
    """Serve the transfers one at a time, the earliest end first. If that misses an end, so does any sharing."""
    now = 0.0
    waiting: list[tuple[float, int, float]] = []
    for number, one in enumerate(transfers):
        now = max(now, one.start_ms)
        heappush(waiting, (one.end_ms, number, one.work_ms))
        next_ms = transfers[number + 1].start_ms if number + 1 < len(transfers) else inf
        while waiting and now < next_ms:
            end_ms, served, left_ms = heappop(waiting)
            if now + left_ms > next_ms:
                heappush(waiting, (end_ms, served, left_ms - (next_ms - now)))
            elif now + left_ms > end_ms * (1 + ROUNDING) + TOLERANCE_MS:
                return transfers[served], now + left_ms
            now = min(now + left_ms, next_ms)
    return None


class Load:
    """The work of some transfers, summed by their starts and by their ends."""

    def __init__(self, transfers: list[Transfer]) -> None:
        by_end = sorted(transfers, key=attrgetter("end_ms"))
        self._starts, self._ends = [one.start_ms for one in transfers], [one.end_ms for one in by_end]
        self._started, self._ended = ([0.0, *accumulate(one.work_ms for one in some)] for some in (transfers, by_end))

    def during(self, one: Transfer) -> float:
        """Return the work of all that are under way at some time of this one, its own included."""
        started, ended = bisect_right(self._starts, one.end_ms), bisect_left(self._ends, one.start_ms)
        return self._started[started] - self._ended[ended]
