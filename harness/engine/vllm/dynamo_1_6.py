"""What Dynamo 1.6 changed in its model of vLLM. That a first token comes with its prefill is a matter of pricing."""

from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import Sequence
from harness.engine.vllm.dynamo_deadlocks import DeadlockFreeVllm
from harness.spec.replay import PoolSpec


class Vllm16(DeadlockFreeVllm):
    __slots__ = ("_accepted",)

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        self._accepted = 0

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
