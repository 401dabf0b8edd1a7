"""What can be told in advance of the vLLM-type schedulers: vLLM's own, and Dynamo's models."""

from harness.engine.fast_forward import Forecast
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Sequence, State
from harness.engine.vllm.block_pool import NO_HITS, BlockPool
from harness.engine.vllm.dynamo import DynamoVllm
from harness.engine.vllm.kv_cache_manager import KvCacheManager
from harness.engine.vllm.scheduler import VllmScheduler


def _passes_without_room(scheduler: Scheduler, pool: BlockPool, head: Sequence, limit: int) -> int:
    """Decoding frees nothing, so a head that does not fit now will not fit until a request finishes."""
    # But evicting an idle copy of a block can uncover one in use, which costs the head no memory.
    if pool.has_idle_hit_with_copies(head, head.num_tokens // scheduler.block_size):
        return min(limit, scheduler.running.passes_within(pool.free))
    return limit


class VllmForecast(Forecast):
    def __init__(self, scheduler: VllmScheduler) -> None:
        self._scheduler = scheduler

    def blocked_passes(self, limit: int) -> int:
        scheduler = self._scheduler
        if scheduler.inadmissible:
            return 0
        if len(scheduler.running) >= scheduler.max_num_seqs:
            return limit
        if scheduler.parked and scheduler.parked_and_ready():
            return 0
        if not scheduler.waiting:
            return limit
        head = scheduler.waiting[0]
        fits_without_hits = head.num_tokens <= scheduler.block_pool.available * scheduler.block_size
        if fits_without_hits or scheduler.hits_if_it_fits(head) is not None:
            return 0
        return _passes_without_room(scheduler, scheduler.block_pool, head, limit)

    def ignores_arrival(self) -> bool:
        scheduler = self._scheduler
        behind_others = len(scheduler.waiting) > 1 and not scheduler.by_priority
        return not scheduler.inadmissible and (behind_others or len(scheduler.running) >= scheduler.max_num_seqs)

    def completes_plainly(self, sequence: Sequence) -> bool:
        """Not if it gets a surplus step, nor if the running queue would give it a block for one."""
        scheduler = self._scheduler
        if not scheduler.async_scheduling:
            return True
        return sequence.limit == sequence.max_length and (sequence.limit - 1) % scheduler.block_size > 0

    def carries_steady(self) -> bool:
        return True

    def chunk_size(self) -> int:
        scheduler = self._scheduler
        if scheduler.inadmissible or not scheduler.enable_chunked_prefill:
            return 0
        return scheduler.max_num_batched_tokens - len(scheduler.running.steady)

    def skip_chunks(self, sequence: Sequence, tokens: int) -> None:
        _skip_chunks(self._scheduler.kv_cache_manager, sequence, tokens)


def _skip_chunks(manager: KvCacheManager, sequence: Sequence, tokens: int) -> None:
    sequence.num_computed_tokens += tokens
    manager.allocate_slots(sequence, sequence.num_computed_tokens, NO_HITS)
    manager.cache_blocks(sequence, sequence.num_computed_tokens)


class DynamoForecast(Forecast):
    def __init__(self, scheduler: DynamoVllm) -> None:
        self._scheduler = scheduler

    def blocked_passes(self, limit: int) -> int:
        scheduler = self._scheduler
        if len(scheduler.running) >= scheduler.max_num_seqs or (head := scheduler.next_waiting()) is None:
            return limit
        if head.state == State.LOADED or scheduler.rejection(head) or scheduler.hits_if_it_fits(head) is not None:
            return 0
        return _passes_without_room(scheduler, scheduler.block_pool, head, limit)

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
        _skip_chunks(self._scheduler.kv_cache_manager, sequence, tokens)
