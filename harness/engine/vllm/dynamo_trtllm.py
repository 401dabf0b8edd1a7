"""Dynamo's model of TensorRT-LLM: its vLLM model, admitting a request only when its whole output is sure to fit."""

from harness.engine.batch import Batch
from harness.engine.sequence import Sequence
from harness.engine.vllm.block_pool import Hit
from harness.engine.vllm.dynamo_deadlocks import DeadlockFreeVllm
from harness.engine.vllm.kv_cache_manager import blocks_among
from harness.util.integers import cdiv


class DynamoTrtllm(DeadlockFreeVllm):
    """The `guaranteed_no_evict` policy."""

    def limit_output(self, sequence: Sequence) -> None:
        capacity = self.num_blocks * self.block_size
        if sequence.prompt_length < capacity:
            sequence.limit = min(sequence.limit, capacity)

    def rejection(self, sequence: Sequence) -> str | None:
        needed = cdiv(sequence.limit, self.block_size)
        if needed > self.num_blocks:
            return f"prompt and output need {needed} blocks, and the worker has {self.num_blocks}"
        return self.exceeds_budget(sequence)

    def hits_if_it_fits(self, sequence: Sequence) -> list[Hit] | None:
        hits = self.block_pool.find_longest_cache_hit(sequence, sequence.num_tokens // self.block_size)
        needed = cdiv(sequence.limit, self.block_size) - blocks_among(hits, in_use=True)
        return hits if needed <= self.block_pool.available - self.running.blocks_left() else None

    def preempt_one(self, batch: Batch, *, computed: bool = False) -> Sequence | None:
        return None
