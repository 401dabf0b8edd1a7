"""Streams of bytes beneath `harness.text`: gzip, with a limit on how far it may expand."""

import io
from typing import Any

MAX_EXPANSION = 200
ANY_EXPANSION_BYTES = 32_000_000
"""Up to this size unpacked, a file may expand further."""

_PACKED_PIECE = 4096
_UNPACKED_PIECE = 65_536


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
        # While in doubt, unpack ahead: that takes a moment, and a reader would take long over millions of lines.
        while pieces[-1] and (count := self._file.tell()) > MAX_EXPANSION * self._packed.count:
            if count > ANY_EXPANSION_BYTES:
                raise OSError(f"it expands past the limit of {MAX_EXPANSION} times its size; if it is sound, unpack it")
            pieces.append(self._file.read(_UNPACKED_PIECE))
        self._ahead = io.BytesIO(b"".join(pieces))
        return self._ahead.readinto(buffer)


def borrowed(source: Any) -> io.BufferedReader:
    """A reader that leaves `source` open, and whose `peek` waits for enough bytes, even on a pipe."""
    return io.BufferedReader(_Borrowed(source))


def unpacked(source: io.BufferedReader) -> io.BufferedReader:
    return io.BufferedReader(_Unpacked(source))
