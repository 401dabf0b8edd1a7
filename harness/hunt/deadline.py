"""Stopping work at a time of day, even in the middle of a run."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_AGAIN_S = 2.0


class OutOfTime(KeyboardInterrupt):
    """A kind of Ctrl-C, since every target already lets that through and ends its processes."""


def require_time(deadline: float) -> None:
    if time.time() >= deadline:
        raise OutOfTime


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Raise OutOfTime in the block at `deadline`. Outside the main thread, only `require_time` can."""
    require_time(deadline)
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> NoReturn:
        raise OutOfTime

    handler = signal.signal(signal.SIGALRM, ring)
    # It rings again, as an exception that lands in a finalizer is lost.
    earlier = signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 1e-3), _AGAIN_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)
