"""By when a worker on a virtual clock must have acted on something that reached it.

A real engine looks at its messages and timers between passes. A log shows no pass as such, but it shows when a worker
had nothing to run, and the end of each pass that gave a token.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from operator import itemgetter
from typing import NamedTuple

from harness.checks.history import History, RequestHistory, Worker, worker_of
from harness.events.log import Event

_PASSES = 3
"""The one that is running, the one that is chosen already, and the one that is chosen with the news."""


class _Run(NamedTuple):
    """From a request's first admission on a worker to its end there."""

    start_ms: float
    end_ms: float
    leaves_passes: bool
    """Whether passes that were chosen for it may run after that. They leave no trace."""


class Turns:
    def __init__(self, history: History) -> None:
        self._pass_ends: dict[Worker, list[float]] = defaultdict(list)
        for event in history.of("source_held", "first_token", "token"):
            ends = self._pass_ends[worker_of(event)]
            if not ends or ends[-1] != event["t_ms"]:
                ends.append(event["t_ms"])
        runs: dict[Worker, list[_Run]] = defaultdict(list)
        for req in history.requests.values():
            for worker, run in _runs(history, req):
                runs[worker].append(run)
        self._busy = {worker: self._busy_spells(worker, sorted(its_runs)) for worker, its_runs in runs.items()}

    def _busy_spells(self, worker: Worker, runs: list[_Run]) -> list[tuple[float, float]]:
        spells: list[tuple[float, float]] = []
        exact = [run for run in runs if not run.leaves_passes]
        for start_ms, end_ms, leaves_passes in runs:
            until_ms = end_ms
            if leaves_passes:
                later = bisect_right(exact, end_ms, key=itemgetter(0))
                until_ms = min(self._after_passes(worker, end_ms), exact[later].end_ms if later < len(exact) else inf)
            if spells and start_ms <= spells[-1][1]:
                spells[-1] = spells[-1][0], max(spells[-1][1], until_ms)
            else:
                spells.append((start_ms, until_ms))
        return spells

    def acted_by(self, on: Event, news_ms: float) -> float:
        """Return the latest time at which the worker of this event acts on news that came at `news_ms`."""
        worker = worker_of(on)
        busy = self._busy.get(worker, [])
        at = bisect_right(busy, news_ms, key=itemgetter(0))
        idle_ms = max(news_ms, busy[at - 1][1]) if at else news_ms
        return min(idle_ms, self._after_passes(worker, news_ms))

    def _after_passes(self, worker: Worker, t_ms: float) -> float:
        ends = self._pass_ends[worker]
        at = bisect_right(ends, t_ms) + _PASSES - 1
        return ends[at] if at < len(ends) else inf


def _runs(history: History, req: RequestHistory) -> Iterator[tuple[Worker, _Run]]:
    if start := req.first("admitted on prefill"):
        hold = req.first("source_held")
        yield worker_of(start), _Run(start["t_ms"], (hold or req.events[-1])["t_ms"], hold is None)
    if start := req.first("admitted on decode"):
        end = req.first("terminal") if req.completed else None
        surplus_step = bool(history.setting("decode", "async_scheduling"))
        yield worker_of(start), _Run(start["t_ms"], (end or req.events[-1])["t_ms"], end is None or surplus_step)
