"""What is known of a point once it has run, or has failed to."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Figures:
    """Of one replay. A request is lost unless it got all its tokens."""

    gpus: int
    """The most that were paid for at once, in each pool."""
    gpu_hours: float
    requests: int
    lost_requests: int
    latencies: dict[str, float | None]
    """At the sweep's percentile. None where that falls on a lost request; absent if no request has one."""
    bounds: dict[str, float]
    """The spec's SLA, by the keys of `latencies`."""
    attainment: float | None
    """The share of all requests that kept every bound."""
    summary: dict[str, int | float | None]
    warnings: list[str]
    workload: str = ""
    """How the input was read, in words."""
    stopped_at_ms: float | None = None
    """The time limit, if it ended the run."""


@dataclass(slots=True)
class Row:
    """One point, with its figures or the reason why it has none."""

    settings: dict[str, Any]
    figures: Figures | None = None
    error: str | None = None
    is_invalid: bool = False
    """Whether the error is in the input."""
    warnings: list[str] = field(default_factory=list)
