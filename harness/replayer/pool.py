"""The workers of one pool, and the policy that chooses among them."""

from collections.abc import Iterable
from dataclasses import replace

from harness.engine.core import EngineCore
from harness.engine.pricing import make_timing
from harness.engine.ranks import make_ranks
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import KvEvent, block_names
from harness.errors import InputError
from harness.replayer.worker import Worker
from harness.report.distributions import TokenGaps
from harness.report.result import Routing
from harness.report.timeline import Timeline
from harness.routing.kv_router import KvRouter
from harness.routing.placement import KvChange, Placement, PlacementPolicy
from harness.routing.round_robin import RoundRobin
from harness.scaling.lifecycle import Lifecycle, Transition
from harness.spec.replay import PoolSpec

_POOL_STRIDE = 1 << 32


def kv_changes(events: Iterable[KvEvent]) -> list[KvChange]:
    return [KvChange(event.stored_by is not None, block_names(*run)) for event in events for run in event.runs]


class Pool:
    def __init__(
        self, spec: PoolSpec, position: int, detail: ReportOptions, policy: PlacementPolicy, gaps: TokenGaps
    ) -> None:
        """Within an instant, pools start their passes in order of `position`."""
        self.name: str = spec.name
        self.rules = spec.rank.rule_set
        self.block_size = spec.rank.block_tokens
        self.policy = policy
        self.observes_kv = bool(policy.observes_kv)
        self.tracks_load = type(policy) is not RoundRobin
        """If not, there is no need to tell the policy how requests fare."""
        self._router = policy if isinstance(policy, KvRouter) and not policy.lag_ms else None
        self._spec, self._position, self._gaps = spec, position, gaps
        self._detail = replace(detail, kv_events=True) if self.observes_kv else detail
        self._timing = make_timing(spec.rank)
        self.dp_size = spec.role.dp_size
        self.workers = {number: self._new_worker(number) for number in range(spec.workers.initial_workers)}
        self.lifecycle = Lifecycle(len(self.workers), spec.workers.startup_delay_ms)
        self._usable = set(self.workers)
        self._straight: dict[int, tuple[Routing, ...]] = {}
        self._prefilled_by_former = 0

    @property
    def prefill_tokens(self) -> int:
        return self._prefilled_by_former + sum([worker.prefill_tokens for worker in self.workers.values()])

    def _new_worker(self, number: int) -> Worker:
        ranks = make_ranks(self._spec, number, self._timing, self._detail)
        return Worker(number, self.order_of(number), ranks, Timeline(self._gaps))

    def order_of(self, number: int) -> int:
        return self._position * _POOL_STRIDE + number

    def show_kv(self, rank: EngineCore, events: list[KvEvent], now: float) -> None:
        """Let the policy see changes to a cache."""
        if self._router is not None:
            self._router.observe_events(rank.id, events)
        else:
            self.policy.observe(rank.id, kv_changes(events), now)

    def straight_to(self, scheduler_id: int) -> tuple[Routing, ...]:
        """The placements of a request that was sent there at once, whatever was cached."""
        if (placements := self._straight.get(scheduler_id)) is None:
            placements = self._straight[scheduler_id] = (Routing(self.name, scheduler_id),)
        return placements

    def target_of(self, placement: Placement) -> tuple[Worker, EngineCore]:
        number, rank = placement.scheduler_id // self.dp_size, placement.scheduler_id % self.dp_size
        if number not in self._usable:
            raise InputError(
                f"{type(self.policy).__name__} placed {placement.request_id} on scheduler {placement.scheduler_id}, "
                f"but the usable {self.name} workers are {sorted(self._usable)}, each of {self.dp_size} rank(s)"
            )
        worker = self.workers[number]
        return worker, worker.ranks[rank]

    def apply(self, transition: Transition) -> Worker:
        """Make, retire or drop the worker, and tell the policy."""
        number = transition.worker
        worker = self.workers[number] = self.workers.get(number) or self._new_worker(number)
        if transition.state == "active":
            self._usable.add(number)
            self.policy.worker_ready(number)
        elif transition.state == "draining":
            self._usable.remove(number)
            self.policy.worker_draining(number)
        elif transition.state == "removed":
            self._retire(self.workers.pop(number))
            if transition.prior == "draining":
                self.policy.worker_removed(number)
        return worker

    def _retire(self, worker: Worker) -> None:
        self._prefilled_by_former += worker.prefill_tokens
        worker.close()

    def next_by_round_robin(self) -> Worker:
        """The lowest worker, under a policy that has no turns."""
        return self.workers[self.policy.next_worker if isinstance(self.policy, RoundRobin) else min(self._usable)]

    def replace(self, worker: Worker) -> Worker:
        """Put an empty worker in the place of one that has died."""
        self._retire(worker)
        self.workers[worker.id] = self._new_worker(worker.id)
        self.policy.worker_removed(worker.id)
        self.policy.worker_ready(worker.id)
        return self.workers[worker.id]
