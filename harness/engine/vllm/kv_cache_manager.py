"""The blocks of each sequence on a vLLM-type rank: finding its cached prefix, growing it, caching it and freeing it."""

from harness.engine.running_queue import RunningQueue
from harness.engine.sequence import KvEvent, Sequence
from harness.engine.vllm.block_pool import BlockPool, Hit
from harness.spec.engine import RankConfig


def blocks_among(hits: list[Hit], *, in_use: bool) -> int:
    blocks = 0
    for extent, first, end in hits:
        if (extent.ref_cnt > 0) == in_use:
            blocks += end - first
    return blocks


class KvCacheManager:
    __slots__ = ("_block_size", "_drafts", "_per_token", "block_pool", "enable_caching")

    def __init__(self, config: RankConfig, per_token: bool, events: list[KvEvent] | None) -> None:
        self.block_pool = BlockPool(config.num_gpu_blocks, events)
        self.enable_caching = config.enable_prefix_caching
        self._block_size = config.block_tokens
        self._drafts = bool(config.aic_nextn)
        self._per_token = per_token

    def get_computed_blocks(self, sequence: Sequence, must_fit: int) -> list[Hit] | None:
        """The cached prefix that a waiting sequence can reuse. None if there is no room for `must_fit` tokens."""
        pool, size = self.block_pool, self._block_size
        hits = pool.find_longest_cache_hit(sequence, sequence.num_tokens // size)
        in_use = 0
        if hits:
            in_use = blocks_among(hits, in_use=True)
            keep = hits[-1][2]
            if sequence.num_tokens < sequence.limit:
                # The last token must be computed to get the next one, and a draft model needs one block more.
                keep = max(min(keep, (sequence.num_tokens - 1) // size) - self._drafts, 0)
            if keep < hits[-1][2]:
                hits = [(extent, first, min(end, keep)) for extent, first, end in hits if first < keep]
                in_use = min(in_use, keep)
        return hits if -(-must_fit // size) - in_use <= pool.available else None

    def allocate_slots(self, sequence: Sequence, num_tokens: int, hits: list[Hit]) -> bool:
        """Give it blocks for its first `num_tokens`, hits first. False, with no change, if too few are left."""
        pool = self.block_pool
        needed = -(-num_tokens // self._block_size) - sequence.blocks
        if hits:
            needed -= hits[-1][2]
            if needed > pool.available - blocks_among(hits, in_use=False):
                return False
            pool.touch(sequence, hits)
        elif needed > pool.available:
            return False
        if needed > 0:
            pool.take(needed)
            sequence.blocks += needed
        return True

    def cache_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        """Publish the full blocks among its first tokens."""
        blocks = num_tokens // self._block_size
        if blocks > sequence.published and self.enable_caching:
            self.block_pool.cache_full_blocks(sequence, blocks)

    def cache_visible_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        """The same, but generated blocks wait until it is freed, unless someone might see them before."""
        if num_tokens > sequence.prompt_length and not (self._per_token or sequence.output_is_shared):
            num_tokens = sequence.prompt_length
        self.cache_blocks(sequence, num_tokens)

    def free(self, sequence: Sequence, num_tokens: int) -> None:
        """Take back its blocks. The full ones among its first tokens stay cached until they are evicted."""
        self.cache_blocks(sequence, num_tokens)
        self.block_pool.free_blocks(sequence)


class VllmRunningQueue(RunningQueue):
    """A token gets its memory when the next pass is chosen: under asynchronous scheduling, before it is known."""

    __slots__ = ("_pool",)

    def __init__(self, config: RankConfig, pool: BlockPool) -> None:
        lag = 0 if config.is_async else 1
        super().__init__(config.block_tokens, lag, max_steady=config.max_num_batched_tokens)
        self._pool = pool

    @property
    def room(self) -> int:
        return self._pool.available

    def _take(self, blocks: int) -> None:
        self._pool.take(blocks)
