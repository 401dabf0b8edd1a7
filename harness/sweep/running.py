"""Running the points that the journal does not have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace

from harness.errors import InputError
from harness.executors.pool import CallFailedError, Files, Pool
from harness.sweep.figures import Figures, Row
from harness.sweep.grid import Axis, Point, points
from harness.sweep.jobs import Planner
from harness.sweep.journal import Journal, key_of
from harness.sweep.measuring import Job, measure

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
                row.error, row.is_invalid = str(error), True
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
        row.figures = replace(figures, workload=self._planner.at_home(figures.workload))
        row.warnings += map(self._planner.at_home, figures.warnings)
