"""Writing files so that an interruption leaves the old content or the new, never half of it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from harness.errors import InputError, Problem


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Open `path` for text; it is replaced only if the block ends without error. `-` is standard output."""
    if os.fspath(path) == "-":
        yield sys.stdout
        sys.stdout.flush()
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device such as /dev/null must be written to, not replaced.
            with open(path, "w", encoding="utf-8", newline="\n") as stream:
                yield stream
            return
        final = Path(os.path.realpath(path))
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f".{final.name}.{os.getpid()}.tmp")
        try:
            with open(draft, "w", encoding="utf-8", newline="\n") as stream:
                yield stream
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(Problem(f"cannot write: {error.strerror or error}", os.fspath(path))) from None
