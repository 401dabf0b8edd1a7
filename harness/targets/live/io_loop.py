"""Timers, and the loop that runs them beside sockets on the real clock.

`Clock` keeps timers apart from the source of time, so that everything above it can also run on a clock that a test
moves. `IoLoop` is not asyncio, because asyncio rounds every wait up to a millisecond and a sped-up pass lasts
microseconds. It also leaves alone whatever event loop the caller is running.
"""

import select
import selectors
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from selectors import EVENT_READ, EVENT_WRITE

_SHORTEST_SLEEP_MS = 0.05
"""The kernel oversleeps by about this much, so shorter waits are spent polling."""
_FD_SETSIZE = 1024
_READ_BYTES = 1 << 16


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
        """Return the milliseconds since the run began."""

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
        """Fire the due timers. Those set meanwhile wait, so a chain of very short passes cannot starve the sockets."""
        now, due = self.now(), []
        self.note_lateness(now - self.next_ms)
        while self.next_ms <= now:
            due.append(heappop(self._timers)[2])
        for timer in due:
            callback, timer.callback = timer.callback, None
            if callback is not None:
                callback()


class IoLoop(Clock):
    def __init__(self) -> None:
        super().__init__()
        self.origin_ns = time.monotonic_ns()
        """Time zero. All processes of a host share the monotonic clock, so one origin makes their times comparable."""
        self.selector = selectors.DefaultSelector()
        self.unflushed: dict[Stream, None] = {}

    def now(self) -> float:
        return (time.monotonic_ns() - self.origin_ns) / 1e6

    def skip_to(self, origin_ns: int) -> None:
        """Put the clock forward, if it has not been yet."""
        self.origin_ns = min(self.origin_ns, origin_ns)

    def turn(self, longest_wait_ms: float = 60_000.0) -> None:
        """Send what was written, wait for a socket or a timer, and serve the sockets and then the timers."""
        while self.unflushed:
            streams, self.unflushed = self.unflushed, {}
            for stream in streams:
                stream.flush()
        for key, ready in self._wait(min(self.next_ms - self.now(), longest_wait_ms)):
            key.data(ready)
        self.fire_due()

    def _wait(self, wait_ms: float) -> list[tuple[selectors.SelectorKey, int]]:
        if wait_ms > _SHORTEST_SLEEP_MS:
            descriptor = self.selector.fileno()
            if descriptor >= _FD_SETSIZE:
                return self.selector.select(wait_ms / 1000)
            # select() counts in microseconds but takes few descriptors, so it watches the selector itself.
            select.select([descriptor], [], [], wait_ms / 1000)
        return self.selector.select(0)

    def close(self) -> None:
        for key in self.selector.get_map().values():
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self.selector.close()


class Stream:
    """A socket that never blocks. What is written in one turn of the loop leaves together."""

    def __init__(
        self,
        loop: IoLoop,
        sock: socket.socket,
        on_data: Callable[[bytes], None],
        on_lost: Callable[[str], None],
        connecting: bool = False,
    ) -> None:
        self._loop, self._socket, self._on_data, self._on_lost = loop, sock, on_data, on_lost
        self._unsent = bytearray()
        self._congested = connecting
        self.open = True
        """False from `close` or the loss on. No callback comes after that."""
        sock.setblocking(False)
        loop.selector.register(sock, EVENT_READ | EVENT_WRITE if connecting else EVENT_READ, self._on_ready)

    def write(self, data: bytes) -> None:
        if self.open:
            self._unsent += data
            self._loop.unflushed[self] = None

    def close(self) -> None:
        """Close once everything written has left."""
        self.open = False
        self._loop.unflushed[self] = None

    def flush(self) -> None:
        if self._socket.fileno() < 0 or self._congested:
            return
        try:
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The next read reports the loss, after whatever the peer still sent.
        if self._unsent:
            self._set_congested(True)
        elif not self.open:
            self._discard()

    def _set_congested(self, congested: bool) -> None:
        self._congested = congested
        self._loop.selector.modify(self._socket, EVENT_READ | EVENT_WRITE if congested else EVENT_READ, self._on_ready)

    def _on_ready(self, ready: int) -> None:
        if ready & EVENT_WRITE and self._congested:
            self._set_congested(False)
            self._loop.unflushed[self] = None
        if ready & EVENT_READ:
            self._read()

    def _read(self) -> None:
        try:
            data, reason = self._socket.recv(_READ_BYTES), "the peer closed the connection"
        except BlockingIOError:
            return
        except OSError as error:
            data, reason = b"", f"the connection failed: {error.strerror}"
        if not data:
            self._discard()
            if self.open:
                self.open = False
                self._on_lost(reason)
        elif self.open:
            self._on_data(data)

    def _discard(self) -> None:
        self._loop.selector.unregister(self._socket)
        self._socket.close()
