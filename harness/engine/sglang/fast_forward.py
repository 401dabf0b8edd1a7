"""What can be told in advance of Dynamo's SGLang scheduler."""

from harness.engine.fast_forward import Forecast
from harness.engine.sglang.dynamo import DynamoSglang


class DynamoForecast(Forecast):
    def __init__(self, scheduler: DynamoSglang) -> None:
        self._scheduler = scheduler

    def blocked_passes(self, limit: int) -> int:
        scheduler, waiting = self._scheduler, self._scheduler.waiting
        has_slot = len(scheduler.running) < scheduler.max_num_seqs
        if scheduler.prebuilt and has_slot:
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
        if cost is None or scheduler.rejection(scheduler.waiting[0]):
            return 0
        _, input_tokens, max_new_tokens = cost
        spare = scheduler.tree_cache.room * scheduler.block_size - input_tokens - max_new_tokens
        if spare > len(scheduler.running) * scheduler.clip_max_new_tokens * ratio.value:
            return 0
        while passes > 1 and spare > scheduler.reserve_for_running(ratio.after(passes - 1), passes - 1) - 1:
            passes //= 2
        return passes

    def ignores_arrival(self) -> bool:
        scheduler = self._scheduler
        behind_others = len(scheduler.waiting) > 1 or len(scheduler.running) >= scheduler.max_num_seqs
        return behind_others and not scheduler.policy.sorts(scheduler.waiting)

    def skipped(self, passes: int) -> None:
        self._scheduler.new_token_ratio.decay(passes)
