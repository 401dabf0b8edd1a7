"""By when a worker on a virtual clock must have acted on something that reached it.

A real engine looks at its messages and timers between passes. A log shows no pass as such, but it shows when a worker
had nothing to run, and the end of each pass that gave a token.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from operator import itemgetter

from harness.checks.history import History, RequestHistory, Worker, worker_of
from harness.events.log import Event

_PASSES = 3
"""The one that is running, the one that is chosen already, and the one that is chosen with the news."""


class Turns:
    def __init__(self, history: History) -> None:
        self._pass_ends: dict[Worker, list[float]] = defaultdict(list)
        for event in history.of("source_held", "first_token", "token"):
            ends = self._pass_ends[worker_of(event)]
            if not ends or ends[-1] != event["t_ms"]:
                ends.append(event["t_ms"])
        runs = [run for req in history.requests.values() for run in _runs(req)]
        self._busy: dict[Worker, list[tuple[float, float]]] = defaultdict(list)
        for worker, start_ms, end_ms, was_cut_off in sorted(runs, key=itemgetter(1)):
            # The passes that were chosen for a request still run when it has gone, and leave no trace.
            busy, until_ms = self._busy[worker], self._after_passes(worker, end_ms) if was_cut_off else end_ms
            if busy and start_ms <= busy[-1][1]:
                busy[-1] = busy[-1][0], max(busy[-1][1], until_ms)
            else:
                busy.append((start_ms, until_ms))

    def acted_by(self, on: Event, news_ms: float) -> float:
        """Return the latest time at which the worker of this event acts on news that came at `news_ms`."""
        worker = worker_of(on)
        busy = self._busy[worker]
        at = bisect_right(busy, news_ms, key=itemgetter(0))
        idle_ms = max(news_ms, busy[at - 1][1]) if at else news_ms
        return min(idle_ms, self._after_passes(worker, news_ms))

    def _after_passes(self, worker: Worker, t_ms: float) -> float:
        ends = self._pass_ends[worker]
        at = bisect_right(ends, t_ms) + _PASSES - 1
        return ends[at] if at < len(ends) else inf


def _runs(req: RequestHistory) -> Iterator[tuple[Worker, float, float, bool]]:
    """Yield for each worker the times from the request's first admission to its end, and whether it was cut off."""
    for pool, last_step in (("prefill", "source_held"), ("decode", "terminal")):
        if start := req.first(f"admitted on {pool}"):
            end = req.first(last_step) or req.first("terminal") or req.events[-1]
            # A decode worker may take one step more than it gives tokens.
            yield worker_of(start), start["t_ms"], end["t_ms"], end["kind"] != "source_held"
