"""The TensorRT-LLM-type scheduler: vLLM's, admitting a request only when its whole output is sure to fit."""

from harness.engine.block_pool import Hit
from harness.engine.sequence import Sequence
from harness.engine.vllm import VllmScheduler


class TrtllmScheduler(VllmScheduler):
    """The `guaranteed_no_evict` policy."""

    def _footprint(self, sequence: Sequence) -> int:
        return -(-sequence.limit // self.block_size)

    def _limit_output(self, sequence: Sequence) -> None:
        capacity = self.num_blocks * self.block_size
        if sequence.prompt_length < capacity:
            sequence.limit = min(sequence.limit, capacity)

    def _rejection(self, sequence: Sequence) -> str | None:
        needed = self._footprint(sequence)
        if needed > self.num_blocks:
            return f"prompt and output need {needed} blocks, and the worker has {self.num_blocks}"
        return None

    def _hits_if_it_fits(self, sequence: Sequence) -> list[Hit] | None:
        size, tick = self.block_size, self.batch.tick
        promised = sum(self._footprint(other) - other.blocks for other in self.running)
        promised += sum(self._footprint(other) + -(tick + other.offset) // size for other in self.batch.members)
        hits = self.pool.lookup(sequence, sequence.length // size)
        active = sum(end - first for extent, first, end in hits if extent.holders)
        return hits if self._footprint(sequence) - active <= self.pool.available - promised else None

    def _preempt(self) -> Sequence | None:
        return None

    def _blocks_behind_blocked_head(self) -> int:
        # Evicting an idle copy can uncover an active one, and that could admit the head in mid-leap.
        pool, head = self.pool, self.waiting[0]
        hits = pool.lookup(head, head.length // self.block_size)
        return pool.free if any(not e.holders and pool.has_copies(e) for e, _, _ in hits) else pool.available
