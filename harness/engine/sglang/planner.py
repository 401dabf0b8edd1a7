"""The order in which SGLang offers waiting requests for admission, and what looking at them does to the cache.

Not modelled: with `lpm` and over 128 waiting, SGLang sorts a window of 64 if prefixes of at least 4096 tokens that its
requests share would otherwise be evicted, to the extent of one and a half caches.
"""

from collections import deque
from collections.abc import Collection
from itertools import islice
from typing import Final

from harness.engine.sequence import Sequence
from harness.engine.sglang.radix_tree import chain_at
from harness.engine.sglang.tree_cache import TreeCache

_MOST_MATCHED: Final = 128
_MOST_MATCHED_IN_BOOTSTRAP: Final = 512
_REFRESH_INTERVAL: Final = 32
_IN_BATCH_PREFIX_TOKENS: Final = 32


class SchedulePlanner:
    def __init__(self, lpm: bool, tree_cache: TreeCache) -> None:
        self._lpm = lpm
        self._tree_cache = tree_cache
        self._attempts = 0

    def calc_priority(self, waiting: deque[Sequence], bootstrapping: Collection[Sequence]) -> None:
        """Call it before each attempt at admission."""
        if not self._tree_cache.enabled:
            return
        if self._lpm and len(waiting) <= _MOST_MATCHED:
            self._sort_by_longest_prefix(waiting)
        elif waiting or bootstrapping:
            if self._attempts % _REFRESH_INTERVAL == 0:
                self._refresh([*islice(waiting, _MOST_MATCHED), *islice(bootstrapping, _MOST_MATCHED_IN_BOOTSTRAP)])
            self._attempts += 1

    def _refresh(self, sequences: list[Sequence]) -> None:
        """Mark their prefixes as used, so that the head's is evicted last."""
        for sequence in reversed(sequences):
            self._tree_cache.match_prefix(sequence.path, sequence.num_tokens)

    def _sort_by_longest_prefix(self, waiting: deque[Sequence]) -> None:
        """Of uncached requests that begin alike, all but the first go last, to hit what that one computes."""
        size = self._tree_cache.page_size
        beginnings = set()
        ranks = {}
        for sequence in waiting:
            hit = self._tree_cache.match_prefix(sequence.path, sequence.num_tokens).end * size
            ranks[sequence] = -min(hit, sequence.num_tokens - 1)
            if hit <= _IN_BATCH_PREFIX_TOKENS <= sequence.num_tokens:
                beginning = chain_at(sequence.route, _IN_BATCH_PREFIX_TOKENS - 1)
                if beginning in beginnings:
                    ranks[sequence] = 1
                beginnings.add(beginning)
        waiting.clear()
        waiting.extend(sorted(ranks, key=ranks.__getitem__))
