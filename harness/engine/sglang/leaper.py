"""When an SGLang-type rank can leap, and how far."""

from harness.engine.leaper import Leaper
from harness.engine.sequence import Sequence
from harness.engine.sglang.scheduler import SglangScheduler


class SglangLeaper(Leaper):
    def __init__(self, rank: SglangScheduler) -> None:
        super().__init__(rank)
        self._sglang = rank

    def length(self) -> int:
        rank, batch = self._sglang, self.batch
        if not batch.members or rank.running or (rank.pending and not rank.pending_blocked):
            return 0
        slots = rank.max_num_seqs - len(batch.members)
        if rank.prebuilt and slots:
            return 0
        passes = batch.passes_within(rank.tree_cache.room)
        if not rank.waiting:
            return passes
        if rank.policy.sorts(rank.waiting):
            # The next pass would begin with this sort, and sorting again changes nothing until something is evicted.
            rank.policy.calc_priority(rank.waiting)
            passes = min(passes, batch.passes_within(rank.tree_cache.free) + 1)
        return self._passes_head_waits(passes) if slots and not rank.pending else passes

    def _passes_head_waits(self, passes: int) -> int:
        """Room cannot rise in a leap, and the reserve is least in its last pass."""
        rank = self._sglang
        cost = rank.prefill_cost(rank.waiting[0], 0)
        if cost is None or rank.rejection(rank.waiting[0]):
            return 0
        _, input_tokens, max_new_tokens = cost
        spare = rank.tree_cache.room * rank.block_size - input_tokens - max_new_tokens
        if spare > len(self.batch.members) * rank.clip_max_new_tokens * rank.new_token_ratio.value:
            return 0
        while passes > 1 and spare > rank.reserve_for_running(passes - 1) - 1:
            passes //= 2
        return passes

    def survives_submit(self) -> bool:
        return super().survives_submit() and not self._sglang.policy.sorts(self.rank.waiting)

    def run_decodes(self, passes: int) -> list[Sequence]:
        rank = self._sglang
        finished = rank.memory.decode(passes)
        if finished:
            for sequence in finished:
                rank.memory.catch_up(sequence)
            rank.finish(finished)
        rank.new_token_ratio.decay(passes)
        return finished
