"""Ticking a scaling policy during an offline run, and carrying out what it decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from harness.engine.batch import Pass
from harness.engine.core import EngineCore
from harness.replayer.placer import Placer
from harness.replayer.pool import Pool
from harness.replayer.recorder import Recorder
from harness.replayer.worker import Worker
from harness.report.result import Record, Routing
from harness.scaling.lifecycle import LifecycleOperations, Transition
from harness.scaling.metrics import PassMetrics, Traffic
from harness.scaling.policy import ScalingPolicy, decide, first_tick_ms
from harness.spec.scaling import side_of
from harness.util.integers import cdiv

_SIDES = ("prefill", "decode")


@dataclass(frozen=True, slots=True, eq=False)
class Startup:
    """The end of a start-up. As in Dynamo, it is an event even if the start-up has been canceled."""

    placer: Placer[Any]
    worker: int
    decided_ms: float
    decided_round: int


class Scaler:
    def __init__(
        self,
        policy: ScalingPolicy,
        placers: Sequence[Placer[Any]],
        workers: dict[int, Worker],
        recorder: Recorder | None,
    ) -> None:
        """`workers` is the loop's table of all workers by their order, which this keeps up to date."""
        self.traffic = Traffic(0.0)
        self.operations = LifecycleOperations(placers[0].pool.rules.records_canceled_startups)
        self._policy, self._placers, self._workers, self._recorder = policy, placers, workers, recorder
        self._metrics = {placer.pool.name: PassMetrics(placer.pool.dp_size) for placer in placers}
        self.tick_ms: float | None = None
        """When the next tick is due; None until the policy has been asked."""
        self._startups: dict[float, list[Startup]] = {}
        self._ticks = 0
        self._released: list[str] = []
        for placer in placers:
            placer.on_placed = self._placed
            for worker in placer.pool.workers:
                self._metrics[placer.pool.name].activated(worker, 0.0)

    @property
    def ready_ms(self) -> float:
        """When the next worker finishes starting."""
        return min(self._startups, default=inf)

    def take_startups(self, now: float) -> Sequence[Startup]:
        """Those that end now, in the order in which they were decided."""
        return self._startups.pop(now, ())

    def begin(self) -> float:
        self.tick_ms = first_tick_ms(self._policy)
        return self.tick_ms

    # Watching

    def pass_ended(self, worker: Worker, results: Sequence[tuple[EngineCore, Pass]]) -> None:
        """`results` are of one pass, or of some passes of a fast-forward."""
        loads = {rank.id: result.load for rank, result in results if result.load}
        role = worker.ranks[0].role
        admits = any(result.chosen.admitted for _, result in results)
        self._metrics[role].pass_ended(worker.id, loads, *worker.last_pass, admits)
        for rank, result in results:
            if result.load and role != "prefill":
                self.traffic.decoded(*rank.scheduler.acceptance(result, result.load))

    def only_reserved(self, worker: Worker, now: float) -> None:
        """A pass that did nothing but find memory for a handoff counts as one, of no length."""
        loads = {rank.id: rank.idle_load() for rank in worker.ranks}
        self._metrics[worker.ranks[0].role].pass_ended(worker.id, loads, now, now, True)

    def ended(self, record: Record) -> None:
        if record.status == "completed":
            times = record.arrival_ms, record.first_token_ms, record.last_token_ms
            self.traffic.completed(record.request.input_length, record.output_length, *times)

    def _placed(self, pool: Pool, record: Record, routing: Routing) -> None:
        if routing.queued_ms is not None:
            self._released.append(record.request.uuid)
        blocks = cdiv(record.request.input_length, pool.block_size)
        if routing.overlap_blocks is not None and blocks and pool.name != "decode":
            self.traffic.hit_rates.append(routing.overlap_blocks / blocks)

    def _snapshot(self, now: float) -> dict[str, Any]:
        snapshot: dict[str, Any] = {"tick_ordinal": self._ticks, "now_ms": now}
        pools = {side_of(placer.pool.name): placer.pool for placer in self._placers}
        for side in _SIDES:
            pool = pools.get(side)
            ids = {s: list(getattr(pool.lifecycle, s)) if pool else [] for s in ("active", "starting", "draining")}
            for state, workers in ids.items():
                snapshot[f"{state}_{side}_ids"], snapshot[f"{state}_{side}_count"] = workers, len(workers)
            snapshot[f"non_draining_{side}_count"] = len(ids["active"]) + len(ids["starting"])
            snapshot[f"total_{side}_count"] = sum(map(len, ids.values()))
            snapshot[f"{side}_fpm_snapshots"] = self._metrics[pool.name].read(ids["active"], now) if pool else []
        snapshot["traffic"], self.traffic = self.traffic.read(now), Traffic(now)
        return snapshot

    # Acting

    def tick(self, now: float, round_: int) -> None:
        decision = decide(self._policy, self._snapshot(now))
        targets = [decision.targets[side_of(placer.pool.name)] for placer in self._placers]
        # A target for one pool lets the queues of both drain.
        for placer, target in zip(self._placers, targets, strict=True) if set(targets) != {None} else ():
            lifecycle = placer.pool.lifecycle
            transitions = [] if target is None else lifecycle.scale_to(target, now)
            for worker in (transition.worker for transition in transitions if transition.state == "starting"):
                self._startups.setdefault(now + lifecycle.delay_ms, []).append(Startup(placer, worker, now, round_))
            self._apply(placer, transitions + self.take_drained(placer.pool, now), "planner_scale", now)
        self._ticks += 1
        self.tick_ms = decision.next_tick_ms

    def finish_starting(self, startup: Startup, now: float) -> None:
        lifecycle = startup.placer.pool.lifecycle
        if startup.worker in lifecycle.starting:
            self._apply(startup.placer, [lifecycle.finish_starting(startup.worker)], "worker_ready_event", now)

    def remove_drained(self, now: float) -> None:
        for placer in self._placers:
            if transitions := self.take_drained(placer.pool, now):
                self._apply(placer, transitions, "drain_settlement", now)

    def take_drained(self, pool: Pool, now: float) -> list[Transition]:
        done = [worker for worker in pool.lifecycle.draining if pool.workers[worker].is_drained]
        return [pool.lifecycle.remove(worker, now) for worker in done]

    def _apply(self, placer: Placer[Any], transitions: Sequence[Transition], cause: str, now: float) -> None:
        pool = placer.pool
        for transition in transitions:
            worker = pool.apply(transition)
            if transition.state == "active":
                self._workers[worker.order] = worker
                self._metrics[pool.name].activated(worker.id, now)
            elif transition.state == "removed":
                self._workers.pop(worker.order, None)
            if self._recorder:
                for rank in worker.ranks:
                    self._recorder.transition(now, transition.kind, rank)
        self._released = []
        if cause != "drain_settlement":
            placer.topology_settled(now)
        tick = self._ticks if cause == "planner_scale" else None
        self.operations.record(now, pool.name, cause, tick, transitions, pool.lifecycle, self._released[:])
