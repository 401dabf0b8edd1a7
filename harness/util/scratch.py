"""Room on disk for what is too large for memory."""

import os
import tempfile
import weakref

from harness.errors import InputError, Problem

Place = tuple[int, int]
"""An offset in the file, and a size."""


class Scratch:
    """A temporary file that only grows. `name` says in errors what it holds."""

    def __init__(self, name: str) -> None:
        self._name, self._size = name, 0
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(Problem(f"cannot keep a working copy: {error.strerror}; set TMPDIR", name)) from None
        weakref.finalize(self, self._file.close)

    def put(self, data: bytes) -> Place:
        place, rest = (self._size, len(data)), memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            why = f"cannot keep a working copy in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            raise InputError(Problem(why, self._name)) from None
        self._size += len(data)
        return place

    def get(self, place: Place) -> bytes:
        return os.pread(self._file.fileno(), place[1], place[0])
