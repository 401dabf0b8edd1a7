"""Reading text as people save it: UTF-8, UTF-16 or UTF-32, any line ending, gzipped or not. `-` is standard input."""

import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

from harness.errors import InputError, Problem
from harness.inputs import note_read
from harness.unpacking import borrowed, unpacked

StrPath = str | os.PathLike[str]

STDIN = "<stdin>"

MAX_TEXT_BYTES = 1_000_000_000
"""Of a file that is read whole. One that is read line by line has no limit."""
MAX_LINE_CHARACTERS = 250_000_000
"""High, because JSON is often saved as one line."""

_PIECE = 1 << 22
_LINES_PIECE = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")
_NARROW = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


def display_name(path: StrPath) -> str:
    """What messages call the file."""
    return STDIN if os.fspath(path) == "-" else os.fspath(path)


def suffix_of(name: str) -> str:
    """What follows the last dot, in lower case, but for a `.gz` after it."""
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def narrowed(text: str) -> str:
    """With ASCII for the full-width digits and signs that East Asian keyboards type."""
    return text if text.isascii() else text.translate(_NARROW)


def read_text(path: StrPath) -> str:
    """The whole file, with `\\n` line ends and no byte order mark."""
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
    """Each line in turn, blank ones too, without its line end."""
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
            data = borrowed(sys.stdin.buffer) if os.fspath(path) == "-" else stack.enter_context(open(path, "rb"))
            if data.peek(2).startswith(_GZIP_MAGIC):
                data = unpacked(data)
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
