"""The TensorRT-LLM-type scheduler: vLLM's, admitting a request only when its whole output is sure to fit."""

from harness.engine.sequence import Sequence
from harness.engine.vllm.block_pool import Hit
from harness.engine.vllm.kv_cache_manager import blocks_among
from harness.engine.vllm.scheduler import VllmScheduler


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
        hits = self.block_pool.find_longest_cache_hit(sequence, sequence.num_tokens // size)
        needed = self._footprint(sequence) - blocks_among(hits, in_use=True)
        return hits if needed <= self.block_pool.available - promised else None

    def _preempt_request(self) -> Sequence | None:
        return None
