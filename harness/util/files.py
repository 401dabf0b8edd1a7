"""Writing files: atomically, and never over one that the run has read.

An interrupted write leaves the old content or the new, never half of it. Every read is noted in the current `Inputs`,
and every write is checked against them. Files are compared by inode and not by name, since links and redirected
standard streams lead to the same file.
"""

import io
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from harness.errors import InputError, Problem

_OWN_DESCRIPTORS = "/proc/self/fd"

_Path = str | os.PathLike[str]
_File = tuple[int, int, int, int]


@dataclass(slots=True)
class Inputs:
    """The files that one run has read, and those that it is going to replace."""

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
        """Raise InputError if writing `output` would overwrite a file that was read."""
        if (file := _file_at(output, sys.stdout)) in self.read:
            name = "standard output" if output == "-" else os.fspath(output)
            alias = "" if self.read[file] == name else f" (as {self.read[file]})"
            raise InputError(f"writing {name} would overwrite a file that this run reads{alias}; name another output")


_CURRENT: ContextVar[Inputs | None] = ContextVar("inputs", default=None)


def current_inputs() -> Inputs:
    """Return the inputs of the command or, under the Python API, of the latest run."""
    return _CURRENT.get() or Inputs(is_open=False)


@contextmanager
def one_command() -> Iterator[None]:
    """Count all that is read within the block as the input of one run."""
    token = _CURRENT.set(Inputs())
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def loading() -> Iterator[None]:
    """Begin a run, unless within a command. Its inputs stay protected until the next run begins."""
    if current_inputs().is_open:
        yield
        return
    _CURRENT.set(inputs := Inputs())
    try:
        yield
    finally:
        inputs.is_open = False


def note_read(path: _Path) -> None:
    """Record a file as read. Raise InputError if it was announced as an output."""
    if (inputs := current_inputs()).is_open:
        inputs.add(path)


def announce_outputs(paths: Iterable[_Path]) -> None:
    """Register outputs, so that a clash is refused when the file is read and not only once the work is done."""
    inputs = current_inputs()
    for path in paths:
        inputs.protect(path)
        if file := _file_at(path, sys.stdout):
            inputs.outputs[file] = os.fspath(path)


def _file_at(path: _Path, standard: TextIO | None) -> _File | None:
    """Identify a regular file; None for a pipe or a device. Size and time tell it from a later one with its inode."""
    with suppress(OSError, ValueError):
        found = os.stat(standard.fileno() if path == "-" and standard else path)
        if stat.S_ISREG(found.st_mode):
            return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns
    return None


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Open `path` for text; it is replaced only if the block ends without error. `-` is standard output.

    A file that the run has read is refused.
    """
    name = os.fspath(path)
    current_inputs().protect(name)
    try:
        if name == "-" and not is_unbuffered(sys.stdout):
            with _in_utf_8(sys.stdout) as stream:
                yield stream
        elif (descriptor := sys.stdout.fileno() if name == "-" else _descriptor(name)) is not None:
            # The shell may have sent it to a file, as with `>> log`, which must be neither replaced nor emptied.
            sys.stdout.flush()
            with _open(os.dup(descriptor)) as stream:
                yield stream
        elif os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device such as /dev/null must be written to, not replaced.
            with _open(path) as stream:
                yield stream
        else:
            with _replacing(Path(os.path.realpath(path))) as stream:
                yield stream
    except OSError as error:
        if name == "-":
            raise
        raise InputError(Problem(f"cannot write: {error.strerror or error}", name)) from None


def write_encoded(path: str | os.PathLike[str], pieces: Iterable[bytes]) -> None:
    """Write text that is in UTF-8 already."""
    with write_atomically(path) as stream:
        if isinstance(stream, io.TextIOWrapper):
            stream.flush()
            stream.buffer.writelines(pieces)
        else:
            stream.writelines(piece.decode() for piece in pieces)


def write_json(path: str | os.PathLike[str], document: object) -> None:
    with write_atomically(path) as stream:
        stream.write(json.dumps(document, indent=2) + "\n")


def is_unbuffered(stream: TextIO) -> bool:
    """As under PYTHONUNBUFFERED. Such a stream drops the rest of a write that a signal cuts short, as Ctrl-Z does."""
    return isinstance(getattr(stream, "buffer", None), io.RawIOBase)


@contextmanager
def _in_utf_8(stream: TextIO) -> Iterator[TextIO]:
    """Switch a stream to UTF-8 for the block, so that data does not depend on the terminal's encoding."""
    if not isinstance(stream, io.TextIOWrapper):
        yield stream
        return
    encoding, errors = stream.encoding, stream.errors
    stream.reconfigure(encoding="utf-8", errors=errors)
    try:
        yield stream
    finally:
        stream.reconfigure(encoding=encoding, errors=errors)  # This flushes too.


def _descriptor(name: str) -> int | None:
    numbered = re.fullmatch(rf"(?:/dev/fd|{_OWN_DESCRIPTORS})/([0-9]{{1,9}})", name)
    return int(numbered[1]) if numbered else {"/dev/stdout": 1, "/dev/stderr": 2}.get(name)


@contextmanager
def _replacing(final: Path) -> Iterator[TextIO]:
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{final.name[:50]}.{os.urandom(6).hex()}.tmp")
    try:
        nameless = _nameless_file(final.parent)
        with _open(draft if nameless is None else nameless) as stream:
            yield stream
            if nameless is not None:
                stream.flush()
                # With a descriptor given, Python calls linkat, which follows the link. The path makes no use of it.
                os.link(f"{_OWN_DESCRIPTORS}/{nameless}", draft, src_dir_fd=nameless)
        with suppress(OSError):
            draft.chmod(final.stat().st_mode & 0o777)
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> int | None:
    """Open a file that vanishes with the process, even on SIGKILL. Only Linux has them, on some file systems."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_DESCRIPTORS):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _open(file: str | os.PathLike[str] | int) -> TextIO:
    return open(file, "w", encoding="utf-8", newline="\n")
