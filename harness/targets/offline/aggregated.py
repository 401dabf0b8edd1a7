"""Offline replay in which one worker serves a request from start to end."""

from harness.cluster.worker import Worker
from harness.engine.sequence import Sequence
from harness.report.result import Record
from harness.targets.offline.loop import Loop
from harness.workload.prompts import to_path
from harness.workload.request import Request


class AggregatedLoop(Loop):
    def _before_passes(self) -> None:
        while worker := self._take_due(Worker):
            self._deliver(worker)
        while self._releaser.next_ms <= self.now:
            self._arrive(self._releaser.pop())

    def _arrive(self, request: Request) -> None:
        pool = self.pools[0]
        record = Record(request, self.now)
        self.records.append(record)
        path = to_path(self._prompts.add(request), pool.block_size)
        worker, rank = self._place(pool, record)
        if self._recorder:
            self._recorder.arrived(self.now, request, path, pool.block_size)
            self._recorder.at(self.now, "placed", request.id, rank)
        shared = bool(request.output_token_ids)
        rank.submit(Sequence(request.id, request.input_length, request.output_length, path, shared, record))
        if not worker.leaping:
            self._wake(worker)
        elif not rank.leap_survives_submit():
            self._interrupt(worker)

    def _deliver(self, worker: Worker) -> None:
        for rank, result in worker.finish():
            if self._recorder:
                self._recorder.pass_ended(self.now, rank, result, worker.passes - 1)
            for sequence in result.outputs:
                if sequence.status is not None:
                    self._end_with_tokens(sequence.owner, sequence, worker, sequence.status)
        self._woken.add(worker.order)

    def _on_empty_pass(self, worker: Worker) -> bool:
        # No memory comes back from outside here, so waiting cannot help.
        return self._unblock(worker)

    def _record_of(self, sequence: Sequence) -> Record:
        record: Record = sequence.owner
        return record
