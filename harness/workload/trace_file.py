"""A trace's file. It is read no further than its reader asks, since some hold gigabytes."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from harness.errors import InputError, Problem
from harness.text import StrPath, display_name, read_lines, read_text

HEAD_LINES = 50
CUT_SHORT = "the file may have been cut short; if so, remove this last line"


class TraceFile:
    def __init__(self, name: str, text: str | None = None) -> None:
        """Without `text`, `name` is the path."""
        self.name = name
        self._text = text

    @classmethod
    def at(cls, path: StrPath) -> "TraceFile":
        # A pipe can be read only once.
        is_plain = os.fspath(path) != "-" and os.path.isfile(path)
        return cls(display_name(path), None if is_plain else read_text(path))

    @property
    def text(self) -> str:
        if self._text is None:
            self._text = read_text(self.name)
        return self._text

    @cached_property
    def head(self) -> list[str]:
        """The first lines that are not blank, stripped: enough to tell the format by."""
        return list(islice(filter(None, map(str.strip, self.lines())), HEAD_LINES))

    def lines(self) -> Iterator[str]:
        return read_lines(self.name) if self._text is None else iter(self._text.split("\n"))

    def ends_at(self, line: int) -> bool:
        return not any(map(str.strip, islice(self.lines(), line, None)))

    def empty(self) -> InputError:
        return InputError(Problem("the trace has no rows", self.name))
