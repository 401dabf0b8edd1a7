"""What the commands share in their output: warnings, progress, and care not to overwrite what they read."""

import os
import sys
import time
from collections.abc import Sequence
from types import TracebackType

import click

from harness.errors import InputError
from harness.util.files import announce_outputs, note_read
from harness.util.formatting import printable

_WARNINGS_SHOWN = 10
_QUIET_S = 2.0
_REDRAW_S = 0.2
_LOG_LINE_S = 10.0


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        click.echo(f"warning: {printable(warning)}", err=True)
    if len(warnings) > _WARNINGS_SHOWN:
        click.echo(f"warning: and {len(warnings) - _WARNINGS_SHOWN:,} more", err=True)


def refuse_clashes(inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Refuse outputs that would overwrite each other or any file that the command reads. Call it before the work."""
    taken = {os.path.realpath(path) for path in inputs if path != "-"}
    for path in outputs:
        place = path if path == "-" else os.path.realpath(path)
        if place in taken and place != os.devnull:
            raise InputError(f"{path} is named twice, so one use would overwrite the other")
        taken.add(place)
    announce_outputs(outputs)
    for path in inputs:
        note_read(path)


class ProgressLine:
    """Progress on standard error, once a run is long. It redraws on a terminal, and elsewhere adds a line at times."""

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
