"""Timers, apart from the source of time, so that everything above them can also run on a clock that a test moves."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object] | None = None) -> None:
        self.callback = callback
        """None once it has fired or been canceled."""

    @property
    def pending(self) -> bool:
        return self.callback is not None

    def cancel(self) -> None:
        self.callback = None


class Clock(ABC):
    def __init__(self) -> None:
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = count()
        self.lateness_ms = 0.0
        """The longest that anything has waited for this process: a timer, a message or an arrival."""

    def note_lateness(self, late_ms: float) -> None:
        if late_ms > self.lateness_ms:
            self.lateness_ms = late_ms

    @abstractmethod
    def now(self) -> float:
        """Milliseconds since the run began."""

    def call_at(self, time_ms: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        heappush(self._timers, (time_ms, next(self._order), timer))
        return timer

    def call_later(self, delay_ms: float, callback: Callable[[], object]) -> Timer:
        return self.call_at(self.now() + delay_ms, callback)

    @property
    def next_ms(self) -> float:
        timers = self._timers
        while timers and not timers[0][2].pending:
            heappop(timers)
        return timers[0][0] if timers else inf

    def fire_due(self) -> None:
        """Timers set meanwhile wait for the next call, so a chain of very short passes cannot starve the sockets."""
        now, due = self.now(), []
        self.note_lateness(now - self.next_ms)
        while self.next_ms <= now:
            due.append(heappop(self._timers)[2])
        for timer in due:
            callback, timer.callback = timer.callback, None
            if callback is not None:
                callback()
