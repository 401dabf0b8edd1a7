"""Steps that are due at a time and are no passes: messages, transfers, timers and faults."""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from math import inf

Step = Callable[[], None]


class _Entry:
    __slots__ = ("is_withdrawn", "key", "serial", "step", "time_ms")

    def __init__(self, time_ms: float, serial: int, step: Step, key: Hashable) -> None:
        self.time_ms, self.serial, self.step, self.key = time_ms, serial, step, key
        self.is_withdrawn = False

    def __lt__(self, other: "_Entry") -> bool:
        return self.time_ms < other.time_ms or (self.time_ms == other.time_ms and self.serial < other.serial)


class Agenda:
    """Steps of one time are taken in the order in which they were entered."""

    def __init__(self) -> None:
        self.next_ms = inf
        self._queue: list[_Entry] = []
        self._by_key: dict[Hashable, _Entry] = {}
        self._serial = 0

    def add(self, time_ms: float, step: Step, key: Hashable = None) -> None:
        """A step replaces an earlier one with the same key."""
        self._serial += 1
        entry = _Entry(time_ms, self._serial, step, key)
        if key is not None:
            self.withdraw(key)
            self._by_key[key] = entry
        heappush(self._queue, entry)
        self.next_ms = min(self.next_ms, time_ms)

    def withdraw(self, key: Hashable) -> None:
        if key in self._by_key:
            self._by_key[key].is_withdrawn = True
            del self._by_key[key]
            self._find_next()

    def run_due(self, now: float) -> None:
        while self.next_ms <= now:
            entry = heappop(self._queue)
            if entry.key is not None:
                del self._by_key[entry.key]
            self._find_next()
            entry.step()

    def _find_next(self) -> None:
        queue = self._queue
        while queue and queue[0].is_withdrawn:
            heappop(queue)
        self.next_ms = queue[0].time_ms if queue else inf
