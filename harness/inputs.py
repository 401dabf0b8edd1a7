"""The files that a run has read, so that none of its outputs replaces one.

A file is known by what it is, not by its name: links and redirected standard streams lead to the same one.
"""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TextIO

from harness.errors import InputError

_Path = str | os.PathLike[str]
_File = tuple[int, int, int, int]


@dataclass(slots=True)
class Inputs:
    """Those of one run."""

    is_open: bool = True
    """Whether what is read now belongs to the run. A golden that is read after it does not."""
    read: dict[_File, str] = field(default_factory=dict)
    outputs: dict[_File, str] = field(default_factory=dict)
    """Files that exist, and that the run is going to replace."""

    def add(self, path: _Path) -> None:
        if file := _file_at(path, sys.stdin):
            self.read.setdefault(file, "standard input" if path == "-" else os.fspath(path))
            if file in self.outputs:
                self.protect(self.outputs[file])

    def protect(self, output: _Path) -> None:
        """Raises InputError if `output` is one of them."""
        if (file := _file_at(output, sys.stdout)) in self.read:
            name = "standard output" if output == "-" else os.fspath(output)
            alias = "" if self.read[file] == name else f" (as {self.read[file]})"
            raise InputError(f"writing {name} would overwrite a file that this run reads{alias}; name another output")


_CURRENT: ContextVar[Inputs | None] = ContextVar("inputs", default=None)


def current_inputs() -> Inputs:
    """Those of the command or, under the Python API, of the latest run."""
    return _CURRENT.get() or Inputs(is_open=False)


@contextmanager
def one_command() -> Iterator[None]:
    """All that is read within is the input of one run."""
    token = _CURRENT.set(Inputs())
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def loading() -> Iterator[None]:
    """Outside a command this begins a run, whose inputs stay protected until the next begins."""
    if current_inputs().is_open:
        yield
        return
    _CURRENT.set(inputs := Inputs())
    try:
        yield
    finally:
        inputs.is_open = False


def note_read(path: _Path) -> None:
    """Raises InputError if the file was announced as an output."""
    if (inputs := current_inputs()).is_open:
        inputs.add(path)


def announce_outputs(paths: Iterable[_Path]) -> None:
    """From now on a clash is refused as the file is read, and not only once the work is done."""
    inputs = current_inputs()
    for path in paths:
        inputs.protect(path)
        if file := _file_at(path, sys.stdout):
            inputs.outputs[file] = os.fspath(path)


def _file_at(path: _Path, standard: TextIO | None) -> _File | None:
    """None for what cannot be lost, such as a pipe. Size and time tell a file from a later one with its number."""
    with suppress(OSError, ValueError):
        found = os.stat(standard.fileno() if path == "-" and standard else path)
        if stat.S_ISREG(found.st_mode):
            return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns
    return None
