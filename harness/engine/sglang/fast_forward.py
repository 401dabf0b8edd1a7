"""What can be told in advance of Dynamo's SGLang scheduler."""

from harness.engine.fast_forward import Forecast
from harness.engine.sglang.dynamo import DynamoSglang


class DynamoForecast(Forecast):
    def __init__(self, scheduler: DynamoSglang) -> None:
        self._scheduler = scheduler

    def blocked_passes(self, limit: int) -> int:
        scheduler, waiting = self._scheduler, self._scheduler.waiting
        has_slot = len(scheduler.running) < scheduler.max_num_seqs
        if (scheduler.prebuilt and has_slot) or scheduler.rejects_in_queue():
            return 0
        if scheduler.policy.sorts(waiting):
            # The next pass would begin with this sort, and sorting again changes nothing until something is evicted.
            scheduler.policy.calc_priority(waiting)
            limit = min(limit, scheduler.running.passes_within(scheduler.tree_cache.free) + 1)
        return self._passes_head_waits(limit) if waiting and has_slot and not scheduler.prealloc_queue else limit

    def _passes_head_waits(self, passes: int) -> int:
        """Room cannot rise while requests only decode, and the reserve is least in the last pass."""
        scheduler, ratio = self._scheduler, self._scheduler.new_token_ratio
        cost = scheduler.prefill_cost(scheduler.waiting[0], 0)
        if cost is None or scheduler.rejection(scheduler.waiting[0]) or ratio.after(1) > ratio.value:
            return 0
        head, size = scheduler.waiting[0], scheduler.block_size
        least, chunk = cost[1] + cost[2], scheduler.chunked_prefill_size
        if scheduler.tokens_held(head) > head.num_computed_tokens and scheduler.is_cut(head.num_tokens, chunk):
            # If its hits are evicted it may be cut, and then no output is set aside.
            least = min(least, chunk - chunk % size)
        spare = scheduler.tree_cache.room * size - least
        if spare > len(scheduler.running) * scheduler.clip_max_new_tokens * ratio.value:
            return 0
        while passes and spare > scheduler.reserve_for_running(ratio.after(passes - 1), passes - 1) - 1:
            passes //= 2
        return passes

    def ignores_arrival(self) -> bool:
        scheduler = self._scheduler
        behind_others = len(scheduler.waiting) > 1 or len(scheduler.running) >= scheduler.max_num_seqs
        return behind_others and not (scheduler.policy.sorts(scheduler.waiting) or scheduler.rejects_in_queue())

    def skipped(self, passes: int) -> None:
        self._scheduler.new_token_ratio.decay(passes)
