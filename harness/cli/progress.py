"""Progress on standard error, shown only once a run has proved to be long."""

import sys
import time
from types import TracebackType

_QUIET_S = 2.0
_REDRAW_S = 0.2
_LOG_LINE_S = 10.0


class ProgressLine:
    """Redraws one line on a terminal; elsewhere, such as in a CI log, it adds a line now and then."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._redraws = sys.stderr.isatty()
        self._started = time.monotonic()
        self._due = self._started + _QUIET_S
        self._drawn = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + (_REDRAW_S if self._redraws else _LOG_LINE_S)
        text = f"{done:,} of {total:,} {self._noun} ({done / total:.0%}) after {now - self._started:.0f} s"
        print(f"\r{text}" if self._redraws else f"{text}\n", end="", file=sys.stderr, flush=True)
        self._drawn = self._redraws

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
