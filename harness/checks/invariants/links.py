"""Under a real engine's rules each worker has one link, which its transfers share. A transfer's planned time is then
its work: what it would take alone. These need a virtual clock.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import NamedTuple

from harness.checks.history import TOLERANCE_MS, History
from harness.checks.invariants.rule import Violations, invariant
from harness.events.log import Event

_NEEDS = "transfer_started.duration_ms transfer_completed source_held.worker destination_reserved.worker"
_ROUNDING = 1e-9
"""Of a time, for the sums over a long run."""

_Ends = tuple[int | None, int | None]
"""A source and a destination. With one of them None, it is the other's link."""


class _Transfer(NamedTuple):
    start_ms: float
    end_ms: float
    """When it had left its links, at the latest."""
    work_ms: float
    source: int
    destination: int
    completed: str | None
    """Its request, if it completed."""


def _applies(history: History) -> bool:
    return history.shares_links and history.virtual


def _transfers(history: History) -> Iterator[_Transfer]:
    for req in history.requests.values():
        start, done = req.first("transfer_started"), req.first("transfer_completed")
        source, destination = req.value("source_held", "worker"), req.value("destination_reserved", "worker")
        if start and source is not None and destination is not None:
            over = req.first("handoff_completed")
            end_ms = done["t_ms"] - history.injected_transfer_delay(req) if done else over["t_ms"] if over else inf
            yield _Transfer(start["t_ms"], end_ms, start["duration_ms"], source, destination, req.id if done else None)


def _completion(history: History, one: _Transfer) -> Event | None:
    return None if one.completed is None else history.requests[one.completed].first("transfer_completed")


def _grouped(transfers: Iterable[_Transfer]) -> dict[_Ends, list[_Transfer]]:
    """Group transfers by each link and by each route, in the order of their starts."""
    groups: dict[_Ends, list[_Transfer]] = defaultdict(list)
    for one in sorted(transfers, key=attrgetter("start_ms")):
        for ends in ((one.source, None), (None, one.destination), (one.source, one.destination)):
            groups[ends].append(one)
    return groups


def _first_miss(transfers: list[_Transfer]) -> tuple[_Transfer, float] | None:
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
            elif now + left_ms > end_ms * (1 + _ROUNDING) + TOLERANCE_MS:
                return transfers[served], now + left_ms
            now = min(now + left_ms, next_ms)
    return None


@invariant(_NEEDS, applies=_applies, gathers=_transfers)
def link_capacity(history: History, transfers: list[_Transfer]) -> Violations:
    """No link carries more than its bandwidth."""
    for (source, destination), its_own in _grouped(one for one in transfers if one.completed is not None).items():
        if None in (source, destination) and (miss := _first_miss(its_own)):
            link = f"prefill worker {source}" if destination is None else f"decode worker {destination}"
            why = f"the link of {link} needs until {miss[1]:.6f} ms for this and other transfers"
            yield _completion(history, miss[0]), why


class _Load:
    """The work of some transfers, summed by their starts and by their ends."""

    def __init__(self, transfers: list[_Transfer]) -> None:
        by_end = sorted(transfers, key=attrgetter("end_ms"))
        self._starts, self._ends = [one.start_ms for one in transfers], [one.end_ms for one in by_end]
        self._started, self._ended = ([0.0, *accumulate(one.work_ms for one in some)] for some in (transfers, by_end))

    def during(self, one: _Transfer) -> float:
        """Return the work of all that are under way at some time of this one, its own included."""
        started, ended = bisect_right(self._starts, one.end_ms), bisect_left(self._ends, one.start_ms)
        return self._started[started] - self._ended[ended]


@invariant(_NEEDS, applies=_applies, gathers=_transfers)
def link_used(history: History, transfers: list[_Transfer]) -> Violations:
    """A transfer takes no longer than its own work and that of the others which it meets on its two links."""
    loads = {ends: _Load(its_own) for ends, its_own in _grouped(transfers).items()}
    for one in transfers:
        if one.completed is not None:
            out, into, both = (one.source, None), (None, one.destination), (one.source, one.destination)
            most_ms = loads[out].during(one) + loads[into].during(one) - loads[both].during(one)
            if one.end_ms > (one.start_ms + max(most_ms, one.work_ms)) * (1 + _ROUNDING) + TOLERANCE_MS:
                why = f"it took {one.end_ms - one.start_ms:.6f} ms, but its links had work for only {most_ms:.6f} ms"
                yield _completion(history, one), why
