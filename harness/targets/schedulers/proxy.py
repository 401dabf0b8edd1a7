"""The driver's record of each request, and the carrying out of a placement policy's decisions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.engine.sequence import Path, Status
from harness.routing.placement import Placement, PlacementRequest
from harness.routing.policies import Policies, placement_policy
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.targets.schedulers.clock import Clock
from harness.targets.schedulers.runner_protocol import NewRequest
from harness.targets.schedulers.workers import Rank, Worker
from harness.workload.request import Request


@dataclass(slots=True, eq=False)
class Visit:
    """A request's stay in one pool."""

    job: "Job"
    pool: str
    path: Path
    body: NewRequest | None
    """Until a worker has it."""
    place: tuple[Worker, Rank] | None = None
    early_mail: list[tuple[str, Any]] = field(default_factory=list)
    is_over: bool = False
    """It has no more part in a handoff, though a destination may go on decoding."""


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    visits: dict[str, Visit] = field(default_factory=dict)
    status: Status | None = None
    tokens: int = 0
    """Those that have reached the client."""
    reached: set[str] = field(default_factory=set)
    """Kinds of event that it has had, and `broken` once its wire is."""
    missing_tokens: int = 0
    receipt: Any = None
    """What its source is told when the transfer ends."""


class Router:
    """One pool's placement policy."""

    def __init__(self, spec: ReplaySpec, pool: PoolSpec, clock: Clock, give: Callable[[Visit, int], None]) -> None:
        self.policy = placement_policy(spec, pool, Policies())
        self._pool, self._clock, self._give = pool, clock, give
        self._held: dict[str, Visit] = {}
        self._placed: set[str] = set()

    def place(self, visit: Visit) -> None:
        request = visit.job.request
        asked = PlacementRequest(request, visit.path, self._pool.rank.block_tokens)
        placements = self.policy.place(asked, self._clock.now)
        self._held[request.id] = visit
        self._carry_out(placements)
        if request.id in self._held:
            self._clock.log("queued", request.id, pool=self._pool.name)

    def withdraw(self, request: str) -> None:
        if self._held.pop(request, None):
            self.policy.cancel_pending(request)

    def prefill_completed(self, request: str) -> None:
        if request in self._placed:
            self._carry_out(self.policy.prefill_completed(request, self._clock.now))

    def left(self, request: str) -> None:
        if request in self._placed:
            self._placed.remove(request)
            self._carry_out(self.policy.request_terminal(request, self._clock.now))

    def topology_settled(self) -> None:
        self._carry_out(self.policy.topology_settled(self._clock.now))

    def _carry_out(self, placements: Sequence[Placement]) -> None:
        for request, number, overlap, best in placements:
            overlaps = {"overlap_blocks": overlap, "best_overlap_blocks": best}
            known = {name: blocks for name, blocks in overlaps.items() if blocks is not None}
            self._clock.log("placed", request, pool=self._pool.name, worker=number, **known)
            self._placed.add(request)
            self._give(self._held.pop(request), number)
