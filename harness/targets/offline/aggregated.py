"""Offline replay in which one worker serves a request from start to end."""

from harness.cluster.policies import Policies
from harness.cluster.worker import Worker
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Sequence
from harness.report.result import Record
from harness.targets.offline.loop import Loop, Progress
from harness.targets.offline.placer import Placer
from harness.targets.recorder import Recorder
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
        record = self._open_record(request)
        path = to_path(self._prompts.add(request), pool.block_size)
        if self._recorder:
            self._recorder.arrived(self.now, request, path, pool.block_size)
        if first_of_round and pool.observes_kv:
            for worker in pool.workers.values():
                if worker.leaping:
                    self._settle(worker)
        shared = bool(request.output_token_ids)
        sequence = Sequence(request.id, request.input_length, request.output_length, path, shared, record)
        self._place(sequence)

    def _place(self, sequence: Sequence) -> None:
        self._placer.place(sequence.owner, sequence.path, sequence, self.now)

    def _refuse(self, sequence: Sequence, reason: str) -> None:
        self._end(sequence.owner, "rejected", reason)

    def _submit(self, sequence: Sequence, worker: Worker, rank: Scheduler) -> None:
        rank.submit(sequence)
        if not worker.leaping:
            self._wake(worker)
        elif not worker.leap_survives_submit(rank):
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
                    if rank.speculator and sequence.generated > 1 and sequence.spans[0] == worker.passes - 1:
                        # One burst held its first token and its last, and a queue can drain between the two.
                        self._placer.prefill_completed(sequence.id, self.now)
                    self._end_with_tokens(sequence.owner, sequence, worker, sequence.status)
                    self._placer.left(sequence.id, self.now)
        self._woken.add(worker.order)

    def _on_empty_pass(self, worker: Worker) -> bool:
        # No memory comes back from outside here, so waiting cannot help.
        return self._unblock(worker)

    def _record_of(self, sequence: Sequence) -> Record:
        record: Record = sequence.owner
        return record
