"""Which points meet the SLA, and which of those is the cheapest."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from harness.tools.sweep.grid import Axis, described
from harness.tools.sweep.measuring import Figures, Row
from harness.util.formatting import printable

# What an answer rests on: how the input was read, where the runs stopped, and where the grid does.


_MOST_READINGS = 10


def basis(rows: Sequence[Row], axes: Sequence[Axis], goal: "Goal") -> Iterator[str]:
    """Yield the lines above the table."""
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
    if finished:
        yield f"Rule set    {', '.join(dict.fromkeys(figures.rules for _, figures in finished))}"
    timings = list(dict.fromkeys(figures.timing for _, figures in finished))
    if len(timings) > 1 and all(figures.by_gpu for _, figures in finished):
        timings = ["that of each point's model and GPUs"]
    yield from (f"Timing      {printable(timing)}" for timing in timings[:_MOST_READINGS])
    if not goal.prices and len({gpu for _, figures in finished for gpu in figures.by_gpu}) > 1:
        yield "Cost        counts all GPUs alike; give each its --price"


def untried(row: Row, axes: Sequence[Axis], *, is_met: bool) -> Iterator[str]:
    """Yield the numbers of workers that the grid lacks, and that might beat this answer."""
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


@dataclass(frozen=True, slots=True)
class Goal:
    """How a spec's bounds are to be kept: each at `percentile`, or all together by a share of the requests."""

    percentile: float = 99.0
    attainment: float | None = None
    max_lost: float = 0.0
    cost: Literal["gpus", "gpu-hours"] = "gpus"
    prices: dict[str, float] = field(default_factory=dict)
    """For an hour of each GPU, by name. If there are any, they weight the cost."""

    @property
    def cost_label(self) -> str:
        if self.prices:
            return "price an hour" if self.cost == "gpus" else "price of the run"
        return "GPUs" if self.cost == "gpus" else "GPU hours"

    def is_met(self, figures: Figures) -> bool | None:
        """Return whether a point meets the SLA; None if it has no bounds."""
        if not figures.bounds:
            return None
        too_many_lost, ratio = self.shortfall(figures)
        return not too_many_lost and ratio <= 1

    def shortfall(self, figures: Figures) -> tuple[float, float]:
        """Return the share lost beyond `max_lost`, and the worst ratio of a figure to its limit."""
        too_many_lost = max(figures.lost_requests / figures.requests - self.max_lost, 0) if figures.requests else 1
        if self.attainment is not None:
            return too_many_lost, self.attainment / figures.attainment if figures.attainment else math.inf
        # A bound on a latency that no request has cannot be broken.
        reached = ((figures.latencies.get(name, 0.0), bound) for name, bound in figures.bounds.items())
        return too_many_lost, max(math.inf if value is None else value / bound for value, bound in reached)

    def price(self, figures: Figures) -> tuple[float, float]:
        """Return the cost, and the other cost to break a tie."""
        fleet, run = float(figures.gpus), figures.gpu_hours
        if self.prices:
            # Rounded, so that 3 x 0.1 ties with 0.3.
            fleet = round(sum(self.prices[gpu] * count for gpu, (count, _) in figures.by_gpu.items()), 9)
            run = sum(self.prices[gpu] * hours for gpu, (_, hours) in figures.by_gpu.items())
        return (fleet, run) if self.cost == "gpus" else (run, fleet)


@dataclass(frozen=True, slots=True)
class Answer:
    """For one workload and one set of bounds."""

    demand: dict[str, Any]
    """The values of the axes that change either."""
    is_met: bool
    index: int
    """Of the cheapest row that meets the SLA, or else of the one that comes closest."""
    failed: int
    """Rows that might have been better, had they run."""
    untried: list[str]
    """Settings beyond or between those of the grid that might be better."""


def by_demand(rows: Sequence[Row], axes: Sequence[Axis]) -> list[tuple[dict[str, Any], list[int]]]:
    """Group the rows' indexes by what is asked of the fleet."""
    groups: dict[str, tuple[dict[str, Any], list[int]]] = {}
    for index, row in enumerate(rows):
        demand = {axis.name: row.settings[axis.name] for axis in axes if axis.is_demand}
        groups.setdefault(repr(demand), (demand, []))[1].append(index)
    return list(groups.values())


def answers(rows: Sequence[Row], axes: Sequence[Axis], goal: Goal) -> list[Answer]:
    found = []
    for demand, group in by_demand(rows, axes):
        judged = {index: figures for index in group if (figures := rows[index].figures) and figures.bounds}
        met = [(goal.price(f), goal.shortfall(f), index) for index, f in judged.items() if goal.is_met(f)]
        if ranked := met or [(goal.shortfall(f), goal.price(f), index) for index, f in judged.items()]:
            failed = sum(rows[index].figures is None and rows[index].fits for index in group)
            best = min(ranked)[-1]
            beyond = list(untried(rows[best], axes, is_met=bool(met)))
            found.append(Answer(demand, bool(met), best, failed, beyond))
    return found
