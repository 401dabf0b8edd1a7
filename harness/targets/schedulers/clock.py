"""A run's virtual time, its log, and the steps that are due later."""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any, NamedTuple

from harness.events.log import Event


class _Entry(NamedTuple):
    time_ms: float
    serial: int
    key: Hashable
    step: Callable[[], None]
    is_routine: bool


class Clock:
    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self.now = 0.0
        self.events: list[Event] = []
        self._on_event = on_event
        self._heap: list[_Entry] = []
        self._pending: dict[Hashable, _Entry] = {}
        self._serials = count()

    def log(self, kind: str, request: str | None = None, **fields: Any) -> None:
        event = {"t_ms": self.now, "kind": kind, **({} if request is None else {"request": request}), **fields}
        self.events.append(event)
        self._on_event(event)

    def after(self, delay_ms: float, step: Callable[[], None], key: Hashable = None) -> None:
        self.at(self.now + delay_ms, step, key)

    def at(self, time_ms: float, step: Callable[[], None], key: Hashable = None, is_routine: bool = False) -> None:
        """Steps of one time keep their order. One replaces an earlier one with its key."""
        serial = next(self._serials)
        entry = _Entry(time_ms, serial, serial if key is None else key, step, is_routine)
        self._pending[entry.key] = entry
        heappush(self._heap, entry)

    def cancel(self, key: Hashable) -> None:
        self._pending.pop(key, None)

    @property
    def next_ms(self) -> float:
        heap = self._heap
        while heap and self._pending.get(heap[0].key) is not heap[0]:
            heappop(heap)
        return heap[0].time_ms if heap else inf

    @property
    def has_only_routine(self) -> bool:
        return all(entry.is_routine for entry in self._pending.values())

    def run_due(self) -> None:
        while self.next_ms <= self.now:
            self._pending.pop(heappop(self._heap).key).step()
