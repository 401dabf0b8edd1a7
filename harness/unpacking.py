"""Streams of bytes beneath `harness.text`: gzip, with a limit on how far it may expand."""

import io
from typing import Any

MAX_EXPANSION = 200
ANY_EXPANSION_BYTES = 32_000_000
"""Up to this size unpacked, a file may expand further."""


class _Counted(io.RawIOBase):
    """Closing it leaves the source open."""

    def __init__(self, source: Any, packed: "_Counted | None" = None) -> None:
        self.count = 0
        self._source, self._packed = source, packed

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._source.readinto(buffer)
        self.count += size
        if self._packed and self.count > max(ANY_EXPANSION_BYTES, MAX_EXPANSION * self._packed.count):
            raise OSError(f"it expands past the limit of {MAX_EXPANSION} times its size; if it is sound, unpack it")
        return size


def borrowed(source: Any) -> io.BufferedReader:
    """A reader that leaves `source` open, and whose `peek` waits for enough bytes, even on a pipe."""
    return io.BufferedReader(_Counted(source))


def unpacked(source: io.BufferedReader) -> io.BufferedReader:
    import gzip

    packed = _Counted(source)
    return io.BufferedReader(_Counted(gzip.GzipFile(fileobj=packed), packed))
