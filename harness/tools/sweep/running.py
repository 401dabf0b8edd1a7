"""Running the points that the journal does not have."""

import hashlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from harness.errors import InputError, Problem
from harness.process.pool import CallFailedError, Files, Pool, source_version
from harness.spec.sizing import DoesNotFitError
from harness.tools.sweep.grid import Axis, Point, points
from harness.tools.sweep.jobs import Planner
from harness.tools.sweep.measuring import Figures, Job, Row, measure
from harness.util.files import write_atomically

# Finished points, one file each: an interruption loses none, and sweeps that run at once can share the folder.


@dataclass(frozen=True, slots=True)
class _Entry:
    format: Literal["harness.sweep-point"]
    version: Literal[1]
    figures: Figures


def key_of(job: Job) -> str:
    return hashlib.sha256(json.dumps([source_version(), asdict(job)], sort_keys=True).encode()).hexdigest()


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
        """Return a point's figures; None if its entry is missing, damaged or of another version."""
        try:
            return msgspec.convert(json.loads((self.folder / f"{key}.json").read_bytes()), _Entry).figures
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def put(self, key: str, figures: Figures) -> None:
        with write_atomically(self.folder / f"{key}.json") as stream:
            stream.write(json.dumps(asdict(_Entry("harness.sweep-point", 1, figures))) + "\n")


_TICK_S = 1.0
_QUEUED_PER_SLOT = 4


class Sweep:
    """The rows of a grid, in its order. Points that come to the same job share one run."""

    def __init__(self, planner: Planner, axes: Sequence[Axis], journal: Journal, *, fresh: bool = False) -> None:
        self._planner, self._journal = planner, journal
        self.rows: list[Row] = []
        self._jobs: dict[str, Job] = {}
        self._waiting: defaultdict[str, list[tuple[Point, Row]]] = defaultdict(list)
        for point in points(axes):
            row = Row({axis.name: value for axis, value in zip(axes, point, strict=True)})
            self.rows.append(row)
            try:
                job, row.warnings = planner.job(point)
            except InputError as error:
                row.error, row.is_invalid, row.fits = str(error), True, not isinstance(error, DoesNotFitError)
                continue
            key = key_of(job)
            if not fresh and (figures := journal.get(key)):
                self._fill(row, figures)
            else:
                self._jobs[key] = job
                self._waiting[key].append((point, row))
        self.recalled = sum(row.figures is not None for row in self.rows)

    def run(self, open_pool: Callable[[Files], Pool], progress: Callable[[int, int], None]) -> None:
        if not self._jobs:
            return
        running: dict[Future[Figures], str] = {}
        keys = list(reversed(self._jobs))
        with open_pool(self._planner.files) as pool:
            while keys or running:
                while keys and len(running) < pool.slots * _QUEUED_PER_SLOT:
                    key = keys.pop()
                    running[pool.submit(measure, self._jobs[key])] = key
                done = wait(running, _TICK_S, FIRST_COMPLETED).done
                # Results first: an error may end the sweep.
                for future in sorted(done, key=lambda future: future.exception() is not None):
                    self._settle(running.pop(future), future)
                progress(len(self.rows) - sum(map(len, self._waiting.values())), len(self.rows))

    def _settle(self, key: str, future: Future[Figures]) -> None:
        waiting = self._waiting.pop(key)
        try:
            figures = future.result()
        except InputError as error:
            for point, row in waiting:
                row.error = "\n".join(self._planner.located(point, problem) for problem in error.problems)
                row.is_invalid = True
        except CallFailedError as error:
            for _, row in waiting:
                row.error = str(error)
        else:
            self._journal.put(key, figures)
            for _, row in waiting:
                self._fill(row, figures)

    def _fill(self, row: Row, figures: Figures) -> None:
        row.figures = replace(figures, workload=self._planner.with_local_paths(figures.workload))
        row.warnings += map(self._planner.with_local_paths, figures.warnings)
