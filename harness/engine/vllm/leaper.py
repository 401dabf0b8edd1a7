"""When a vLLM-type rank can leap, and how far."""

from harness.engine.leaper import Leaper
from harness.engine.sequence import Sequence
from harness.engine.vllm.scheduler import VllmScheduler


class VllmLeaper(Leaper):
    def __init__(self, rank: VllmScheduler) -> None:
        super().__init__(rank)
        self._vllm = rank
        self._pool = rank.block_pool

    def length(self) -> int:
        rank, members = self._vllm, len(self.batch.members)
        if not 0 < members <= rank.max_num_batched_tokens or rank.running:
            return 0
        if rank.pending and not rank.pending_blocked:
            return 0
        if not rank.waiting or members >= rank.max_num_seqs:
            return self.batch.passes_within(self._pool.available)
        return self.batch.passes_within(self._blocks_behind_blocked_head()) if rank.waiting_blocked else 0

    def _blocks_behind_blocked_head(self) -> int:
        """How many blocks a leap can take with the waiting head sure to stay blocked."""
        return self._pool.available

    def run_decodes(self, passes: int) -> list[Sequence]:
        self._pool.take(self.batch.blocks_needed(passes))
        finished = self.batch.advance(passes)
        for sequence in finished:
            self._vllm.complete(sequence)
        return finished

    def chunk_length(self) -> int:
        rank, batch = self._vllm, self.batch
        chunk = rank.max_num_batched_tokens - len(batch.members)
        if len(rank.running) != 1 or chunk <= 0 or not rank.enable_chunked_prefill:
            return 0
        sequence = rank.running[0]
        passes = (sequence.prompt_length - sequence.num_computed_tokens - 1) // chunk
        if passes < 1 or (rank.waiting and rank.waiting_needs_no_budget()):
            return 0
        if batch.members:
            passes = min(passes, batch.passes_to_next_finish())
        blocks = -(-(sequence.num_computed_tokens + passes * chunk) // rank.block_size) - sequence.blocks
        return passes if blocks + batch.blocks_needed(passes) <= self._pool.available else 0

    def chunk_ms(self) -> float:
        return self._vllm.timing.prefill(self._vllm.max_num_batched_tokens - len(self.batch.members))

    def run_chunks(self, passes: int) -> list[Sequence]:
        rank = self._vllm
        sequence = rank.running[0]
        sequence.num_computed_tokens += passes * (rank.max_num_batched_tokens - len(self.batch.members))
        rank.kv_cache_manager.allocate_slots(sequence, sequence.num_computed_tokens, [])
        rank.kv_cache_manager.cache_blocks(sequence)
        rank.waiting_blocked = False
        return self.run_decodes(passes)


class TrtllmLeaper(VllmLeaper):
    def _blocks_behind_blocked_head(self) -> int:
        # Evicting an idle copy can uncover one in use, and that could admit the head in mid-leap.
        pool, head = self._pool, self.rank.waiting[0]
        hits = pool.find_longest_cache_hit(head, head.num_tokens // self.rank.block_size)
        return pool.free if any(not e.ref_cnt and pool.has_copies(e) for e, _, _ in hits) else pool.available
