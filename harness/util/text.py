"""Reading text as people save it.

Any input may be UTF-8, UTF-16 or UTF-32, with a byte order mark and any line ends, and may be gzipped. `-` is standard
input.
"""

import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from harness.errors import InputError, Problem
from harness.util.files import note_read

StrPath = str | os.PathLike[str]

STDIN = "<stdin>"

MAX_TEXT_BYTES = 1_000_000_000
"""The limit for a file that is read whole. One that is read line by line has no limit."""
MAX_LINE_CHARACTERS = 250_000_000
"""High, because JSON is often saved as one line."""

MAX_EXPANSION = 200
ANY_EXPANSION_BYTES = 32_000_000
"""Up to this size unpacked, a file may expand further."""

_PACKED_PIECE = 4096
_UNPACKED_PIECE = 65_536
_PIECE = 1 << 22
_LINES_PIECE = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")
_NARROW = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


def display_name(path: StrPath) -> str:
    """Name a file as messages do."""
    return STDIN if os.fspath(path) == "-" else os.fspath(path)


def suffix_of(name: str) -> str:
    """Return a name's extension in lower case, ignoring a final `.gz`."""
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def narrowed(text: str) -> str:
    """Replace the full-width digits and signs that East Asian keyboards type with ASCII."""
    return text if text.isascii() else text.translate(_NARROW)


def read_text(path: StrPath) -> str:
    """Read the whole file, with `\\n` line ends and no byte order mark."""
    pieces: list[str] = []
    with _open(path) as stream:
        stored = os.path.getsize(path) if os.fspath(path) != "-" else 0
        length = 0
        while max(stored, length) <= MAX_TEXT_BYTES:
            if not (piece := stream.read(_PIECE)):
                return _checked("".join(pieces), path, first_line=1)
            pieces.append(piece)
            length += len(piece)
    pieces.clear()
    raise InputError(Problem(f"too large to read whole: the limit is {MAX_TEXT_BYTES:,} bytes", display_name(path)))


def read_lines(path: StrPath) -> Iterator[str]:
    """Yield each line, blank ones too, without its line end."""
    with _open(path) as stream:
        number = 1
        while piece := stream.read(_LINES_PIECE):
            begun = len(piece) - piece.rfind("\n") - 1
            rest = stream.readline(max(MAX_LINE_CHARACTERS + 1 - begun, 0))
            if begun + len(rest) - rest.endswith("\n") > MAX_LINE_CHARACTERS:
                message = f"the line is too long: the limit is {MAX_LINE_CHARACTERS:,} characters"
                raise InputError(Problem(message, display_name(path), number + piece.count("\n")))
            lines = _checked(piece + rest, path, number).removesuffix("\n").split("\n")
            number += len(lines)
            yield from lines


@contextmanager
def _open(path: StrPath) -> Iterator[TextIO]:
    note_read(path)
    try:
        with ExitStack() as stack:
            data: io.BufferedReader
            if os.fspath(path) == "-":
                # This leaves standard input open, and its `peek` waits for enough bytes, even on a pipe.
                data = io.BufferedReader(_Borrowed(sys.stdin.buffer))
            else:
                data = stack.enter_context(open(path, "rb"))
            if data.peek(2).startswith(_GZIP_MAGIC):
                data = io.BufferedReader(_Unpacked(data))
            # Bad bytes are let through here, so that `_checked` can name their line.
            encoding = json.detect_encoding(data.peek(4)[:4])
            yield stack.enter_context(io.TextIOWrapper(data, encoding, errors="surrogateescape"))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(Problem(f"cannot read: {reason}", display_name(path))) from None


def _checked(text: str, path: StrPath, first_line: int) -> str:
    if text.isascii():
        return text
    if bad := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        message = f"byte 0x{ord(bad[0]) - 0xDC00:02x} is not UTF-8; the file must be text, saved as UTF-8"
        raise InputError(Problem(message, display_name(path), line))
    # Files joined with `cat` carry a byte order mark at each seam.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


class _Borrowed(io.RawIOBase):
    """Counts what is read, and leaves the source open."""

    def __init__(self, source: Any, piece: int | None = None) -> None:
        self.count = 0
        self._source, self._piece = source, piece

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._source.readinto(memoryview(buffer)[: self._piece])
        self.count += size
        return size


class _Unpacked(io.RawIOBase):
    """Unpacks gzip, and refuses a stream that expands too far."""

    def __init__(self, source: io.BufferedReader) -> None:
        import gzip

        self._packed = _Borrowed(source, _PACKED_PIECE)
        self._file = gzip.GzipFile(fileobj=self._packed)
        self._ahead = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._ahead.readinto(buffer):
            return size
        pieces = [self._file.read(_UNPACKED_PIECE)]
        # Unpack ahead while the ratio is over the limit: that is quick, and parsing millions of lines is not.
        while pieces[-1] and (count := self._file.tell()) > MAX_EXPANSION * self._packed.count:
            if count > ANY_EXPANSION_BYTES:
                raise OSError(f"it expands past the limit of {MAX_EXPANSION} times its size; if it is sound, unpack it")
            pieces.append(self._file.read(_UNPACKED_PIECE))
        self._ahead = io.BytesIO(b"".join(pieces))
        return self._ahead.readinto(buffer)
