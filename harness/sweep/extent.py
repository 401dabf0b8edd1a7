"""What an answer rests on: how the input was read, where the runs stopped, and where the grid does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.sweep.figures import Row
from harness.sweep.grid import Axis, described
from harness.words import printable

_MOST_READINGS = 10
_DEFAULT_TIMES = "a default model, not your GPUs; `harness calibrate` fits one to them"


def basis(rows: Sequence[Row], axes: Sequence[Axis], *, has_default_times: bool) -> Iterator[str]:
    """The lines above the table."""
    finished = [(row.settings, row.figures) for row in rows if row.figures]
    readings = defaultdict(list)
    for settings, figures in finished:
        readings[figures.workload].append({axis.name: settings[axis.name] for axis in axes if axis.is_demand})
    for reading, demands in list(readings.items())[:_MOST_READINGS]:
        shared = {name: value for name, value in demands[0].items() if all(d[name] == value for d in demands)}
        yield f"Workload    {f'{described(shared)}: ' * bool(shared and len(readings) > 1)}{printable(reading)}"
    if len(readings) > _MOST_READINGS:
        yield f"Workload    --report-json has {len(readings) - _MOST_READINGS:,} more"
    if limits := [figures.stopped_at_ms / 1000 for _, figures in finished if figures.stopped_at_ms is not None]:
        at = " to ".join(dict.fromkeys(f"{limit:,.10g}" for limit in (min(limits), max(limits))))
        yield (
            f"Time limit  stopped {len(limits):,} of {len(finished):,} points at {at} s; "
            "their unfinished and unsent requests are lost. --max-requests shortens a run without losses"
        )
    if finished and has_default_times:
        yield f"Timing      {_DEFAULT_TIMES}"


def untried(row: Row, axes: Sequence[Axis], *, is_met: bool) -> Iterator[str]:
    """The numbers of workers that the grid lacks, and that might beat this answer."""
    if not is_met and row.figures and row.figures.stopped_at_ms is not None:
        return  # No fleet serves what is due after the time limit.
    for axis in axes:
        value = row.settings[axis.name]
        if not axis.counts_workers or type(value) is not int:
            continue
        tried = [other for other in axis.values if type(other) is int]
        lowest = max((other for other in tried if other < value), default=0) + 1
        if is_met and lowest < value:
            yield f"{axis.name}={lowest}{f'..{value - 1}' * (lowest < value - 1)}"
        elif not is_met and value == max(tried):
            yield f"{axis.name} above {value}"
