"""What a run leaves behind for reports: one compact record for each request that arrived."""

from dataclasses import dataclass, field
from typing import Any

from mypy_extensions import mypyc_attr

from harness.engine.sequence import Status
from harness.events.log import EventLog
from harness.report.distributions import TokenGaps
from harness.workload.request import Request, Scenario


@mypyc_attr(serializable=True, acyclic=True)
class HandoffRecord:
    """The milestones of one handoff. A worker is set once it has taken the request."""

    __slots__ = (
        "decode_worker", "destination_activated_ms", "destination_reserved_ms", "prefill_worker", "source_held_ms",
        "source_released_ms", "transfer_duration_ms", "transfer_started_ms", "transfer_tokens",
    )  # fmt: skip

    def __init__(self) -> None:
        self.prefill_worker: int | None = None
        self.decode_worker: int | None = None
        self.source_held_ms: float | None = None
        self.destination_reserved_ms: float | None = None
        self.transfer_started_ms: float | None = None
        self.transfer_tokens: int | None = None
        self.transfer_duration_ms: float | None = None
        self.destination_activated_ms: float | None = None
        self.source_released_ms: float | None = None

    def end_transfer(self, now: float) -> None:
        """Replace the transfer's planned duration, if other transfers or a fault have made it longer."""
        started = self.transfer_started_ms
        if started is not None and now != started + (self.transfer_duration_ms or 0.0):
            self.transfer_duration_ms = now - started


@mypyc_attr(serializable=True, acyclic=True)
class Routing:
    """How a request came to its rank in one pool. Requests that came in the same way may share one."""

    __slots__ = ("best_overlap_blocks", "overlap_blocks", "pool", "queued_ms", "released_ms", "scheduler_id")

    def __init__(self, pool: str, scheduler_id: int, overlap: int | None = None, best: int | None = None) -> None:
        self.pool = pool
        self.scheduler_id = scheduler_id
        self.overlap_blocks = overlap
        self.best_overlap_blocks = best
        self.queued_ms: float | None = None
        self.released_ms: float | None = None


@mypyc_attr(serializable=True, acyclic=True)
class Record:
    """What happened to one request."""

    __slots__ = (
        "admissions", "arrival_ms", "first_token_ms", "handoff", "last_token_ms", "output_length", "placements",
        "preemptions", "reason", "request", "second_token_ms", "status", "terminal_ms",
    )  # fmt: skip

    def __init__(self, request: Request, arrival_ms: float) -> None:
        self.request = request
        self.arrival_ms = arrival_ms
        self.placements: tuple[Routing, ...] = ()
        self.admissions: tuple[tuple[str, float, int], ...] = ()
        """Pool, time and reused tokens."""
        self.preemptions = 0
        self.handoff: HandoffRecord | None = None
        self.status: Status | None = None
        """None if the run ended first."""
        self.reason: str | None = None
        self.terminal_ms = 0.0
        self.output_length = 0
        self.first_token_ms: float | None = None
        self.second_token_ms: float | None = None
        self.last_token_ms: float | None = None


@dataclass(slots=True)
class Result:
    """One run of one scenario."""

    scenario: Scenario
    records: list[Record]
    """In order of arrival."""
    worker_seconds: dict[str, float]
    """By pool. Empty for a server that the spec did not set up."""
    wall_time_ms: float
    warnings: list[str] = field(default_factory=list)
    log: EventLog | None = None
    was_cut: bool = False
    """Whether the time limit ended it."""
    token_gaps: TokenGaps = field(default_factory=TokenGaps)
    """Of the requests that are timed."""
    has_token_times: bool = True
    """False if the target shows only the first and the last token."""
    stopped_early: frozenset[int] = frozenset()
    """The indexes of requests that completed with fewer tokens than any limit explains. They are not timed."""
    uncounted: frozenset[int] = frozenset()
    """The indexes of requests whose number of tokens the target does not show. Their records have 0."""
    has_admissions: bool = True
    """False if the target does not show when it admits a request."""
    has_reuse: bool = True
    has_preemptions: bool = True
    prefill_tokens: int | None = None
    """What finished passes computed of prompts, recomputation included. None if the target does not show its passes."""
    lifecycle_operations: list[dict[str, Any]] = field(default_factory=list)
    fleet: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Of a run with scaling, by pool: the most workers that it paid for at once, and those at its end."""
    placement_state: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By pool: the snapshot of its policy when the run ended."""
    custom_placement: bool = False
    """Whether a caller's policy took the place of the one that the spec names."""


def deadlock_warning(pool: str, worker: int | str, now: float, blocked: str, holder: str | None) -> str:
    remedy = f"{holder} held the memory and went first" if holder else "it was let through"
    return f"{pool} worker {worker} deadlocked on {blocked} at {now:.3f} ms; {remedy}. Dynamo aborts or hangs here"
