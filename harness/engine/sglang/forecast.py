"""What can be told in advance of SGLang's scheduler."""

from harness.engine.fast_forward import Forecast
from harness.engine.sglang.decode_queues import DecodeQueues
from harness.engine.sglang.scheduler import SglangScheduler


class SglangForecast(Forecast):
    def __init__(self, scheduler: SglangScheduler) -> None:
        self._scheduler = scheduler

    def blocked_passes(self, limit: int) -> int:
        scheduler = self._scheduler
        if scheduler.decode is not None:
            return self._passes_handoffs_wait(scheduler.decode, limit)
        return limit if self._is_latched() else 0

    def ignores_arrival(self) -> bool:
        return self._is_latched()

    def evicts_ahead(self) -> bool:
        return self._scheduler.tree_cache.free < len(self._scheduler.running)

    def skipped(self, passes: int) -> None:
        self._scheduler.new_token_ratio.decay(passes)

    def _is_latched(self) -> bool:
        return self._scheduler.batch_is_full and self._scheduler.chunked_req is None

    def _passes_handoffs_wait(self, queues: DecodeQueues, passes: int) -> int:
        """While requests only decode, room cannot rise, and a reservation gains only by their growing lengths."""
        scheduler, running = self._scheduler, self._scheduler.running
        if queues.arrivals or queues.departed or queues.unannounced:
            return 0
        if scheduler.waiting and len(running) < scheduler.slots:
            return 0
        if queues.retracted_queue:
            return 0 if queues.can_resume() else passes
        if queues.has_failures:
            return 0
        if not (scheduler.prealloc_queue and queues.has_place_to_reserve()):
            return passes
        head, longest, tree_cache = (
            scheduler.prealloc_queue[0],
            queues.longest(running.steady),
            scheduler.tree_cache,
        )
        if tree_cache.peek(head.path, head.prompt_length // scheduler.block_size):
            # Each pass matches the head again. Once does the same, and the next pass would, until something is evicted.
            spare = tree_cache.free - len(running)
            passes = min(passes, running.passes_within(spare)) if spare >= 0 else 0
        while passes and queues.lock_if_it_fits(head, running.context() + (passes - 1) * len(running), longest):
            scheduler.free(head)
            passes //= 2
        return passes
