"""Replay in which one worker serves a request from start to end.

`AggregatedLoop` runs all workers on one event queue. Under round robin with fixed arrival times no worker can affect
another, so `IndependentLoop` needs no common clock: it leaves each worker behind until its next request arrives, and
then lets it catch up. Both give the same results.
"""

from math import inf

from harness.engine.batch import Unblocked
from harness.engine.core import EngineCore
from harness.engine.sequence import Sequence
from harness.replayer.loop import Loop, Progress
from harness.replayer.placer import Placer
from harness.replayer.recorder import Recorder
from harness.replayer.worker import Worker
from harness.report.result import Record
from harness.routing.policies import Policies
from harness.routing.round_robin import RoundRobin
from harness.spec.replay import Aggregated, KvRouterPlacement
from harness.workload.prompts import to_path
from harness.workload.request import Request, Scenario


class AggregatedLoop(Loop):
    def __init__(
        self, scenario: Scenario, policies: Policies, recorder: Recorder | None, progress: Progress | None
    ) -> None:
        super().__init__(scenario, policies, recorder, progress)
        self._placer = Placer(self.pools[0], recorder, self._submit, self._refuse, self._place)
        self._placers.append(self._placer)

    def _before_passes(self) -> None:
        if self._polls:
            for due in self._workers_due():
                self._deliver(due)
        else:
            while worker := self._take_due(Worker):
                self._deliver(worker)
        if self.scaler:
            self._finish_starting(self.scaler)
        first = True
        while self._releaser.next_ms <= self.now:
            self._arrive(self._releaser.pop(), first)
            first = False

    def _arrive(self, request: Request, first_of_round: bool) -> None:
        pool = self.pools[0]
        record, route = self._open_record(request), self._prompts.add(request)
        sequence = self._sequence_of(request, route, to_path(route, pool.block_size), record)
        if self._recorder:
            self._recorder.arrived(self.now, request, sequence.path, pool.block_size)
        if first_of_round and pool.observes_kv:
            for worker in pool.workers.values():
                if worker.fast_forwarding:
                    self._settle(worker)
        self._place(sequence)

    def _place(self, sequence: Sequence) -> None:
        self._placer.place(sequence.owner, sequence.path, sequence, self.now)

    def _refuse(self, sequence: Sequence, reason: str) -> None:
        self.end_request(sequence.owner, "rejected", reason)

    def _submit(self, sequence: Sequence, worker: Worker, rank: EngineCore) -> None:
        rank.add(sequence)
        if not worker.fast_forwarding:
            self._wake(worker)
        elif not rank.fast_forward.survives_arrival():
            self._interrupt(worker)

    def _deliver(self, worker: Worker) -> None:
        for rank, result in self._finish_pass(worker):
            if self._recorder:
                self._recorder.pass_ended(self.now, rank, result, worker.passes - 1)
            if result.kv:
                self._show_kv(rank, result.kv)
            for sequence in result.outputs:
                if sequence.status is None:
                    self._placer.prefill_completed(sequence.id, self.now)
                else:
                    if (
                        rank.scheduler.speculator
                        and sequence.generated > 1
                        and sequence.first_tick == worker.passes - 1
                    ):
                        # One burst held its first token and its last, and a queue can drain between the two.
                        self._placer.prefill_completed(sequence.id, self.now)
                    self._sequence_ended(sequence, worker)
        self._woken.add(worker.order)

    def _sequence_ended(self, sequence: Sequence, worker: Worker) -> None:
        assert sequence.status is not None
        self._end_with_tokens(sequence.owner, sequence, worker, sequence.status)
        self._placer.left(sequence.id, self.now)

    def _on_empty_pass(self, worker: Worker) -> bool:
        # No memory comes back from outside here, so waiting cannot help.
        return self._unblock(worker)

    def _record_of(self, sequence: Sequence) -> Record:
        record: Record = sequence.owner
        return record


def has_independent_workers(scenario: Scenario, policies: Policies) -> bool:
    spec = scenario.spec
    return (
        isinstance(spec.topology, Aggregated)
        and spec.pools[0].workers.initial_workers > 0
        and policies.placement is None
        and not isinstance(spec.adapters.placement, KvRouterPlacement)
        and policies.scaling is None
        and spec.adapters.scaling.provider == "none"
        and spec.max_in_flight is None
        and spec.max_sim_time_ms is None
        and not scenario.is_graph
        and not scenario.has_turns
    )


class IndependentLoop(AggregatedLoop):
    """`now` is the time of the worker at hand. Events would be out of order, so it takes no recorder."""

    def __init__(self, scenario: Scenario, policies: Policies, progress: Progress | None) -> None:
        super().__init__(scenario, policies, None, progress)
        self._warned: list[tuple[float, int]] = []
        """The time and the worker of each warning."""

    def run(self) -> None:
        pool, releaser = self.pools[0], self._releaser
        policy = pool.policy
        assert isinstance(policy, RoundRobin)
        while (arrival_ms := releaser.next_ms) < inf:
            request = releaser.pop()
            scheduler_id = policy.take_turn(request.dp_rank)
            worker = pool.workers[scheduler_id // pool.dp_size]
            if worker.end < arrival_ms:
                self._catch_up(worker, arrival_ms)
                if worker.end < arrival_ms:
                    worker.end = arrival_ms
            self.now = arrival_ms
            record, route = self._open_record(request), self._prompts.add(request)
            record.placements = pool.straight_to(scheduler_id)
            sequence = self._sequence_of(request, route, to_path(route, pool.block_size), record)
            worker.ranks[scheduler_id % pool.dp_size].add(sequence)
        for worker in pool.workers.values():
            self._catch_up(worker, inf)
        self.now = max([worker.end for worker in pool.workers.values()])
        order = sorted(range(len(self.warnings)), key=self._warned.__getitem__)
        self.warnings = [self.warnings[number] for number in order]
        self._finish()

    def _catch_up(self, worker: Worker, until: float) -> None:
        """Run every pass that starts before `until`."""
        while worker.end < until and (busy := worker.busy()):
            self.now = worker.end
            if (completed := worker.fast_forward_until(busy, until)) is not None:
                self._end_all(completed, worker)
            elif worker.step(busy, self.now):
                for rank, result in worker.results:
                    self._pass_started(rank, result)
                for _, result in worker.finish():
                    self._end_all(result.outputs, worker)
            elif not self._unblock(worker):
                return

    def _end_all(self, outputs: list[Sequence], worker: Worker) -> None:
        for sequence in outputs:
            if sequence.status is not None:
                self.now = worker.end
                self._end_with_tokens(sequence.owner, sequence, worker, sequence.status)

    def _warn_of_deadlock(self, rank: EngineCore, unblocked: Unblocked) -> None:
        super()._warn_of_deadlock(rank, unblocked)
        self._warned.append((self.now, rank.id // self.pools[0].dp_size))
