"""The file of `harness sweep --report-json`."""

from typing import Any, Final, Literal, NotRequired, TypedDict

from msgspec import json

FORMAT: Final = "harness.sweep"
VERSION: Final = 1


class GoalEntry(TypedDict):
    """The options that say how the bounds are to be kept, and what cheapest means."""

    percentile: float
    attainment: float | None
    max_lost: float
    cost: Literal["gpus", "gpu-hours"]


class AnswerEntry(TypedDict):
    """For one demand, the cheapest point that meets the SLA, or else the closest. `point` is its index."""

    demand: dict[str, Any]
    meets_sla: bool
    point: int
    settings: dict[str, Any]
    untried: NotRequired[list[str]]


class PointEntry(TypedDict):
    """A point that failed has an `error`. One that finished has every other key."""

    settings: dict[str, Any]
    status: Literal["finished", "failed"]
    warnings: list[str]
    error: NotRequired[str]
    meets_sla: NotRequired[bool | None]
    gpus: NotRequired[int]
    gpu_hours: NotRequired[float]
    requests: NotRequired[int]
    lost_requests: NotRequired[int]
    percentile_ttft_ms: NotRequired[float | None]
    percentile_tpot_ms: NotRequired[float | None]
    percentile_e2e_ms: NotRequired[float | None]
    attainment: NotRequired[float | None]
    workload: NotRequired[str]
    stopped_at_ms: NotRequired[float | None]
    bounds: NotRequired[dict[str, float]]
    summary: NotRequired[dict[str, float | None]]


class SweepReport(TypedDict):
    """Every point of a grid, in its order, and the answers."""

    format: Literal["harness.sweep"]
    version: Literal[1]
    harness_version: str
    goal: GoalEntry
    answers: list[AnswerEntry]
    points: list[PointEntry]


def sweep_schema() -> dict[str, Any]:
    return json.schema(SweepReport)
