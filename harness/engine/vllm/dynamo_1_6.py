"""What Dynamo 1.6 changed in its model of vLLM. That a first token comes with its prefill is a matter of pricing."""

from itertools import compress

from harness.engine.batch import Load, Pass
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import Sequence
from harness.engine.vllm.dynamo_deadlocks import DeadlockFreeVllm
from harness.spec.replay import PoolSpec


class Vllm16(DeadlockFreeVllm):
    __slots__ = ("_accepted", "_counts_decode_steps")

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        self._accepted = 0
        self._counts_decode_steps = pool.rank.rule_set.counts_decode_steps

    def acceptance(self, result: Pass, load: Load) -> tuple[int, int]:
        if not self._counts_decode_steps:
            return super().acceptance(result, load)
        spans, sampled = result.batch.scheduled, result.batch.sampled
        decoded = [sequence not in spans or spans[sequence][0] >= sequence.prompt_length for sequence in sampled]
        if self.speculator:
            return sum(compress(self.speculator.latest(len(sampled)), decoded)), decoded.count(True)
        steps = result.emitted - decoded.count(False)
        return steps, steps

    def add_handoff(self, sequence: Sequence) -> bool:
        self._accepted += 1
        sequence.serial, sequence.reason = self._accepted, self.refusal_of_handoff(sequence)
        return sequence.reason is None and super().add_handoff(sequence)

    def refusal_of_handoff(self, sequence: Sequence) -> str | None:
        return self.exceeds_context(sequence)

    def queue_loaded(self, sequence: Sequence) -> None:
        """It goes before the first that was accepted later, even if that one was preempted."""
        for place, other in enumerate(self.waiting):
            if other.serial > sequence.serial:
                self.waiting.insert(place, sequence)
                return
        self.waiting.append(sequence)
