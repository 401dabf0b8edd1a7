"""Carrying out the decisions of one pool's placement policy."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from harness.engine.core import EngineCore
from harness.engine.sequence import Path
from harness.replayer.pool import Pool
from harness.replayer.recorder import Recorder
from harness.replayer.worker import Worker
from harness.report.result import Record, Routing
from harness.routing.placement import Placement, PlacementRefusedError, PlacementRequest
from harness.routing.round_robin import RoundRobin

Subject = TypeVar("Subject")


class Placer(Generic[Subject]):
    """Keeps each request's subject until the policy has chosen a rank, then hands both to `dispatch`."""

    def __init__(
        self,
        pool: Pool,
        recorder: Recorder | None,
        dispatch: Callable[[Subject, Worker, EngineCore], None],
        refuse: Callable[[Subject, str], None],
        retry: Callable[[Subject], None],
    ) -> None:
        """`retry` must lead to another `place`. It is for requests that came while the pool had no usable worker."""
        self.pool = pool
        self.on_placed: Callable[[Pool, Record, Routing], None] | None = None
        self._policy, self._recorder = pool.policy, recorder
        self._turns = pool.policy if isinstance(pool.policy, RoundRobin) and recorder is None else None
        self._dispatch, self._refuse, self._retry = dispatch, refuse, retry
        self._unplaced: dict[str, tuple[Record, Subject]] = {}
        self._outside: dict[str, Subject] = {}
        self._queued_ms: dict[str, float] = {}
        self._placed: set[str] = set()
        """Those whose end the policy has yet to hear of."""

    def place(self, record: Record, path: Path, subject: Subject, now: float) -> None:
        request = record.request
        if request.id in self._unplaced:
            return  # A duplicated message asks again.
        if not self.pool.lifecycle.active and not self._policy.holds_without_workers:
            self._outside[request.id] = subject
            return
        if self._turns is not None and self.on_placed is None:
            self._take_turn(self._turns, record, subject)
            return
        try:
            placements = self._policy.place(PlacementRequest(request, path, self.pool.block_size), now)
        except PlacementRefusedError as refusal:
            self._refuse(subject, str(refusal))
            return
        self._unplaced[request.id] = (record, subject)
        self.carry_out(placements, now)
        if request.id in self._unplaced:
            self._queued_ms[request.id] = now
            if self._recorder:
                self._recorder.add(now, "queued", request.id, pool=self.pool.name)

    def _take_turn(self, turns: RoundRobin, record: Record, subject: Subject) -> None:
        """The short way, for a policy that never holds a request back, when nobody is watching."""
        pool, scheduler_id = self.pool, turns.take_turn(record.request.dp_rank)
        worker = pool.workers[scheduler_id // pool.dp_size]
        record.placements += pool.straight_to(scheduler_id)
        self._dispatch(subject, worker, worker.ranks[scheduler_id % pool.dp_size])

    def prefill_completed(self, request_id: str, now: float) -> None:
        if request_id in self._placed:
            self.carry_out(self._policy.prefill_completed(request_id, now), now)

    def left(self, request_id: str, now: float) -> None:
        """The request has no more business with this pool, whether it was ever placed or not."""
        if request_id in self._placed:
            self._placed.remove(request_id)
            self.carry_out(self._policy.request_terminal(request_id, now), now)

    def topology_settled(self, now: float) -> None:
        self.carry_out(self._policy.topology_settled(now), now)
        if self.pool.lifecycle.active:
            outside, self._outside = self._outside, {}
            for subject in outside.values():
                self._retry(subject)

    def withdraw(self, request_id: str) -> Subject | None:
        """Take back a request that the policy is holding, if it is."""
        if request_id in self._outside:
            return self._outside.pop(request_id)
        if request_id not in self._unplaced:
            return None
        self._policy.cancel_pending(request_id)
        del self._queued_ms[request_id]
        return self._unplaced.pop(request_id)[1]

    def refuse_the_rest(self) -> bool:
        """Nothing more will happen, so whatever is still held would wait for ever. False if nothing is."""
        held = [*self._unplaced, *self._outside]
        cause = f"placement policy {self._policy} never released it"
        reason = cause if self.pool.lifecycle.active else f"scaling left the {self.pool.name} pool without a worker"
        for request_id in held:
            if (subject := self.withdraw(request_id)) is not None:
                self._refuse(subject, reason)
        return bool(held)

    def carry_out(self, placements: Sequence[Placement], now: float) -> None:
        pool = self.pool
        for placement in placements:
            request_id, scheduler_id, overlap, best_overlap = placement
            record, subject = self._unplaced.pop(request_id)
            worker, rank = pool.target_of(placement)
            if overlap is None and best_overlap is None and request_id not in self._queued_ms:
                record.placements += pool.straight_to(scheduler_id)
            else:
                routing = Routing(pool.name, scheduler_id, overlap, best_overlap)
                if request_id in self._queued_ms:
                    routing.queued_ms, routing.released_ms = self._queued_ms.pop(request_id), now
                record.placements += (routing,)
            if self.on_placed:
                self.on_placed(pool, record, record.placements[-1])
            if pool.tracks_load:
                self._placed.add(request_id)
            if self._recorder:
                self._recorder.placed(now, pool.name, placement)
            self._dispatch(subject, worker, rank)
