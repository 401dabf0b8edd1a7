"""Finished points, one file each: an interruption loses none, and sweeps that run at once can share the folder."""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import msgspec

from harness.errors import InputError, Problem
from harness.executors.pool import build
from harness.files import write_atomically
from harness.sweep.figures import Figures
from harness.sweep.measuring import Job


@dataclass(frozen=True, slots=True)
class _Entry:
    format: Literal["harness.sweep-point"]
    version: Literal[1]
    figures: Figures


def key_of(job: Job) -> str:
    return hashlib.sha256(json.dumps([build(), asdict(job)], sort_keys=True).encode()).hexdigest()


class Journal:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            message = f"cannot keep the journal here: {error.strerror}; name another folder with --journal"
            raise InputError(Problem(message, str(folder))) from None

    def get(self, key: str) -> Figures | None:
        """An entry that is damaged, or of another version, counts as none."""
        try:
            return msgspec.convert(json.loads((self.folder / f"{key}.json").read_bytes()), _Entry).figures
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def put(self, key: str, figures: Figures) -> None:
        with write_atomically(self.folder / f"{key}.json") as stream:
            stream.write(json.dumps(asdict(_Entry("harness.sweep-point", 1, figures))) + "\n")
