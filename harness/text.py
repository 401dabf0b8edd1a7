"""Reading text as people save it: UTF-8, UTF-16 or UTF-32, any line ending, gzipped or not. `-` is standard input."""

import gzip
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

StrPath = str | os.PathLike[str]

STDIN = "<stdin>"

_GZIP_MAGIC = b"\x1f\x8b"
_URL_SETTINGS = re.compile("#(model|tokens|seed)=.*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def display_name(path: StrPath) -> str:
    """What messages call the file."""
    return STDIN if os.fspath(path) == "-" else os.fspath(path)


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def target_label(target: str) -> str:
    """What messages and logs call the target: a URL loses its credentials and its query, where secrets may be."""
    scheme, slashes, rest = target.partition("://")
    if not (slashes and scheme.isalpha()):
        return target
    # A model's name may hold an `@`, and a password that was not escaped may hold anything.
    settings = _URL_SETTINGS.search(rest)
    address = rest[: settings.start()] if settings else rest
    address = re.sub(r"^([^/?@]*/[^?@]*)\?.*", r"\1", address, flags=re.DOTALL).rpartition("@")[2].partition("?")[0]
    return f"{scheme}://{address}{settings[0] if settings else ''}"


def read_text(path: StrPath) -> str:
    """The whole file, with `\\n` line ends and no byte order mark."""
    with _open(path) as stream:
        return _checked(stream.read(), path, first_line=1)


def read_lines(path: StrPath) -> Iterator[str]:
    """Each line in turn, blank ones too, without its line end."""
    with _open(path) as stream:
        for number, line in enumerate(stream, 1):
            yield _checked(line, path, number).removesuffix("\n")


@contextmanager
def _open(path: StrPath) -> Iterator[TextIO]:
    try:
        with ExitStack() as stack:
            if os.fspath(path) == "-":
                raw = io.BufferedReader(io.BytesIO(sys.stdin.buffer.read()))
                data: io.BufferedReader | gzip.GzipFile = raw  # type: ignore[assignment]
            else:
                data = stack.enter_context(open(path, "rb"))
            if data.peek(2).startswith(_GZIP_MAGIC):
                data = gzip.GzipFile(fileobj=data)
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
