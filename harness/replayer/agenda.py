"""Steps that are due at a time and are no passes: messages, transfers, timers and faults."""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from math import inf

Step = Callable[[], None]


class Agenda:
    """Steps of one time are taken in the order in which they were entered."""

    def __init__(self) -> None:
        self.next_ms = inf
        self._queue: list[tuple[float, int, Hashable]] = []
        self._steps: dict[Hashable, tuple[int, Step]] = {}
        self._serial = 0

    def add(self, time_ms: float, step: Step, key: Hashable = None) -> None:
        """A step replaces an earlier one with the same key."""
        self._serial += 1
        key = self._serial if key is None else key
        self._steps[key] = (self._serial, step)
        heappush(self._queue, (time_ms, self._serial, key))
        self._find_next()

    def withdraw(self, key: Hashable) -> None:
        if self._steps.pop(key, None):
            self._find_next()

    def run_due(self, now: float) -> None:
        while self.next_ms <= now:
            step = self._steps.pop(heappop(self._queue)[2])[1]
            self._find_next()
            step()

    def _find_next(self) -> None:
        queue, steps = self._queue, self._steps
        while queue and (queue[0][2] not in steps or steps[queue[0][2]][0] != queue[0][1]):
            heappop(queue)
        self.next_ms = queue[0][0] if queue else inf
