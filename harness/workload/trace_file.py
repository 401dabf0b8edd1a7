"""A trace's file. It is read no further than its reader asks, since some hold gigabytes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from harness.errors import InputError, Problem
from harness.spec.documents import Document
from harness.spec.json_text import parse_json
from harness.text import StrPath, display_name, read_lines, read_text

_HEAD_LINES = 50


class TraceFile:
    def __init__(self, name: str, text: str | None = None, source_lines: Sequence[int] = ()) -> None:
        """Without `text`, `name` is the path. A text that was rearranged says where each of its lines came from."""
        self.name = name
        self._text = text
        self.source_lines = source_lines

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
        lines = filter(None, map(str.strip, self.lines()))
        return [line for _, line in zip(range(_HEAD_LINES), lines, strict=False)]

    def lines(self) -> Iterator[str]:
        return read_lines(self.name) if self._text is None else iter(self._text.split("\n"))

    def rows(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number."""
        return ((number, line) for number, line in enumerate(self.lines(), 1) if line and not line.isspace())

    def documents(self) -> Iterator[tuple[int, Document]]:
        for number, line in self.rows():
            yield number, self.document(number, line)

    def document(self, number: int, line: str) -> Document:
        return Document(parse_json(line, self.name, number), self.name, {(): number}.copy)  # type: ignore[arg-type]

    def empty(self) -> InputError:
        return InputError(Problem("the trace has no rows", self.name))


def as_saved(problem: Problem, files: Sequence[TraceFile]) -> Problem:
    """The problem with the line that the user will find it on."""
    lines = next((file.source_lines for file in files if file.name == problem.file), ())
    return replace(problem, line=lines[problem.line - 1]) if problem.line and problem.line <= len(lines) else problem


@contextmanager
def lines_as_saved(files: Sequence[TraceFile]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(*(as_saved(problem, files) for problem in error.problems)) from None
