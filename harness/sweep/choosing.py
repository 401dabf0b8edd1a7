"""Which points meet the SLA, and which of those is the cheapest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from harness.sweep.extent import untried
from harness.sweep.figures import Figures, Row
from harness.sweep.grid import Axis


@dataclass(frozen=True, slots=True)
class Goal:
    """How a spec's bounds are to be kept: each at `percentile`, or all together by a share of the requests."""

    percentile: float = 99.0
    attainment: float | None = None
    max_lost: float = 0.0
    cost: Literal["gpus", "gpu-hours"] = "gpus"

    def is_met(self, figures: Figures) -> bool | None:
        """None if the point has no bounds."""
        if not figures.bounds:
            return None
        too_many_lost, ratio = self.shortfall(figures)
        return not too_many_lost and ratio <= 1

    def shortfall(self, figures: Figures) -> tuple[float, float]:
        """The share that was lost beyond what may be, and the worst ratio of a figure to its limit."""
        too_many_lost = max(figures.lost_requests / figures.requests - self.max_lost, 0) if figures.requests else 1
        if self.attainment is not None:
            return too_many_lost, self.attainment / figures.attainment if figures.attainment else math.inf
        # A bound on a latency that no request has cannot be broken.
        reached = ((figures.latencies.get(name, 0.0), bound) for name, bound in figures.bounds.items())
        return too_many_lost, max(math.inf if value is None else value / bound for value, bound in reached)

    def price(self, figures: Figures) -> tuple[float, float]:
        return (figures.gpus, figures.gpu_hours) if self.cost == "gpus" else (figures.gpu_hours, figures.gpus)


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


def answers(rows: Sequence[Row], axes: Sequence[Axis], goal: Goal) -> list[Answer]:
    demands = [{axis.name: row.settings[axis.name] for axis in axes if axis.is_demand} for row in rows]
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for index, demand in enumerate(demands):
        groups[repr(demand)].append(index)
    found = []
    for group in groups.values():
        judged = {index: figures for index in group if (figures := rows[index].figures) and figures.bounds}
        met = [(goal.price(f), goal.shortfall(f), index) for index, f in judged.items() if goal.is_met(f)]
        if ranked := met or [(goal.shortfall(f), goal.price(f), index) for index, f in judged.items()]:
            failed = sum(rows[index].figures is None for index in group)
            best = min(ranked)[-1]
            beyond = list(untried(rows[best], axes, is_met=bool(met)))
            found.append(Answer(demands[group[0]], bool(met), best, failed, beyond))
    return found
