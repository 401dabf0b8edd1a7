"""Ticking a scaling policy during an offline run, and carrying out what it decides."""

from collections.abc import Sequence
from math import inf
from typing import Any

from harness.cluster.pool import Pool
from harness.cluster.scaling.evidence import Evidence
from harness.cluster.scaling.lifecycle import Transition
from harness.cluster.scaling.metrics import PassMetrics
from harness.cluster.scaling.policy import ScalingPolicy, decide, first_tick_ms
from harness.cluster.scaling.traffic import Traffic
from harness.cluster.worker import Worker
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Pass
from harness.report.result import Record, Routing
from harness.spec.scaling import side_of
from harness.targets.offline.placer import Placer
from harness.targets.recorder import Recorder

_SIDES = ("prefill", "decode")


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
        self.evidence = Evidence()
        self._policy, self._placers, self._workers, self._recorder = policy, placers, workers, recorder
        self._metrics = {placer.pool.name: PassMetrics(placer.pool.dp_size) for placer in placers}
        self._tick_ms: float | None = None
        self._ticks = 0
        self._released: list[str] = []
        for placer in placers:
            placer.on_placed = self._placed
            for worker in placer.pool.workers:
                self._metrics[placer.pool.name].activated(worker, 0.0)

    @property
    def tick_ms(self) -> float:
        """When the next tick is due. The policy is first asked when everything at time 0 has happened."""
        if self._tick_ms is None:
            self._tick_ms = first_tick_ms(self._policy)
        return self._tick_ms

    @property
    def ready_ms(self) -> float:
        """When the next worker finishes starting."""
        return min(placer.pool.lifecycle.next_ready_ms for placer in self._placers)

    def stop_ticking(self) -> None:
        self._tick_ms = inf

    # Watching

    def pass_ended(self, worker: Worker, results: Sequence[tuple[Scheduler, Pass]]) -> None:
        """`results` are of one pass, or of some passes of a leap."""
        loads = {rank.id: result.load for rank, result in results if result.load}
        role = worker.ranks[0].role
        self._metrics[role].pass_ended(worker.id, loads, *worker.last_pass)
        for _, result in results:
            if result.load and role != "prefill":
                self.traffic.decoded(result.emitted, len(result.load.decoding) * result.load.passes)

    def ended(self, record: Record) -> None:
        if record.status == "completed":
            times = record.arrival_ms, record.first_token_ms, record.last_token_ms
            self.traffic.completed(record.request.input_length, record.output_length, *times)

    def _placed(self, pool: Pool, record: Record, routing: Routing) -> None:
        if routing.queued_ms is not None:
            self._released.append(record.request.uuid)
        blocks = -(-record.request.input_length // pool.block_size)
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

    def tick(self, now: float) -> None:
        decision = decide(self._policy, self._snapshot(now))
        for placer in self._placers:
            pool = placer.pool
            if (target := decision.targets[side_of(pool.name)]) is not None:
                transitions = pool.lifecycle.scale_to(target, now) + self._drained(pool, now)
                self._apply(placer, transitions, "planner_scale", now)
        self._ticks += 1
        self._tick_ms = decision.next_tick_ms

    def finish_starting(self, now: float) -> None:
        for placer in self._placers:
            while placer.pool.lifecycle.next_ready_ms <= now:
                self._apply(placer, [placer.pool.lifecycle.finish_starting()], "worker_ready_event", now)

    def remove_drained(self, now: float) -> None:
        for placer in self._placers:
            if transitions := self._drained(placer.pool, now):
                self._apply(placer, transitions, "drain_settlement", now)

    def _drained(self, pool: Pool, now: float) -> list[Transition]:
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
        self.evidence.record(now, pool.name, cause, tick, transitions, pool.lifecycle, self._released[:])
