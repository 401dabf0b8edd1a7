"""Dynamo's model of TensorRT-LLM: its vLLM model, admitting a request only when its whole output is sure to fit."""

from harness.engine.batch import Batch
from harness.engine.sequence import Sequence, State
from harness.engine.vllm.block_pool import Hit
from harness.engine.vllm.dynamo_1_6 import Vllm16
from harness.engine.vllm.kv_cache_manager import blocks_among
from harness.util.integers import cdiv


class DynamoTrtllm(Vllm16):
    """The `guaranteed_no_evict` policy. It serves both versions, since the earlier one hands nothing off."""

    def limit_output(self, sequence: Sequence) -> None:
        super().limit_output(sequence)
        capacity = self.num_blocks * self.block_size
        if sequence.prompt_length < capacity:
            sequence.limit = min(sequence.limit, capacity)

    def rejection(self, sequence: Sequence) -> str | None:
        return self.exceeds_context(sequence) or self._exceeds_memory(sequence) or self.exceeds_budget(sequence)

    def _exceeds_memory(self, sequence: Sequence) -> str | None:
        needed = cdiv(sequence.limit, self.block_size)
        if needed > self.num_blocks:
            return f"prompt and output need {needed} blocks, and the worker has {self.num_blocks}"
        return None

    def hits_if_it_fits(self, sequence: Sequence) -> list[Hit] | None:
        hits = self.block_pool.find_longest_cache_hit(sequence, sequence.num_tokens // self.block_size)
        needed = cdiv(sequence.limit, self.block_size) - blocks_among(hits, in_use=True)
        return hits if needed <= self.block_pool.available - self.running.blocks_left() else None

    def preempt_one(self, batch: Batch, *, computed: bool = False) -> Sequence | None:
        return None

    # On a decode worker

    def refusal_of_handoff(self, sequence: Sequence) -> str | None:
        self.limit_output(sequence)
        return self.exceeds_context(sequence) or self._exceeds_memory(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        """It reuses nothing, and leaves room for the whole output of all who hold blocks."""
        promised = self.running.blocks_needed(1) + self.running.blocks_left()
        for other in self.requests:
            if other.state == State.RESERVED or other.state == State.LOADED:
                promised += cdiv(other.limit, self.block_size) - other.blocks
        if cdiv(sequence.limit, self.block_size) > self.block_pool.available - promised:
            return False
        return self.kv_cache_manager.allocate_slots(sequence, sequence.prompt_length, [])
