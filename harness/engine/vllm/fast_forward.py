"""What can be told in advance of Dynamo's vLLM and TensorRT-LLM schedulers."""

from harness.engine.fast_forward import Forecast
from harness.engine.sequence import Sequence, State
from harness.engine.vllm.dynamo import DynamoVllm


class DynamoForecast(Forecast):
    def __init__(self, scheduler: DynamoVllm) -> None:
        self._scheduler = scheduler

    def blocked_passes(self, limit: int) -> int:
        """Decoding frees nothing, so a head that does not fit now will not fit until a request finishes."""
        scheduler, pool = self._scheduler, self._scheduler.block_pool
        if len(scheduler.running) >= scheduler.max_num_seqs or (head := scheduler.next_waiting()) is None:
            return limit
        if head.state == State.LOADED or scheduler.rejection(head) or scheduler.hits_if_it_fits(head) is not None:
            return 0
        # Evicting an idle copy of a block can uncover one in use, which costs the head no memory.
        for extent, _, _ in pool.find_longest_cache_hit(head, head.num_tokens // scheduler.block_size):
            if not extent.ref_cnt and pool.has_copies(extent):
                return scheduler.running.passes_within(pool.free)
        return limit

    def ignores_arrival(self) -> bool:
        scheduler = self._scheduler
        return len(scheduler.waiting) > 1 or len(scheduler.running) >= scheduler.max_num_seqs

    def chunk_size(self) -> int:
        scheduler = self._scheduler
        if not scheduler.enable_chunked_prefill or scheduler.role == "decode":
            return 0
        if scheduler.waiting:
            # With the budget spent, the queue can still move by a rejection, or by a head that is all cached.
            head = scheduler.waiting[0]
            if head.num_tokens % scheduler.block_size == 0 or scheduler.rejection(head):
                return 0
        return scheduler.max_num_batched_tokens - len(scheduler.running.steady)

    def skip_chunks(self, sequence: Sequence, tokens: int) -> None:
        sequence.num_computed_tokens += tokens
        self._scheduler.kv_cache_manager.allocate_slots(sequence, sequence.num_computed_tokens, [])
        self._scheduler.kv_cache_manager.cache_visible_blocks(sequence, sequence.num_computed_tokens)
