"""The order of the queue, in Dynamo's model of SGLang."""

from collections import deque

from harness.engine.sequence import Sequence
from harness.engine.sglang.radix_cache import RadixCache
from harness.engine.sglang.radix_tree import chain_at
from harness.util.integers import cdiv

_LONGEST_SORTED_QUEUE = 128
_IN_BATCH_PREFIX_TOKENS = 32
"""SGLang's two thresholds for in-batch prefix caching."""


class SchedulePolicy:
    """`fifo`, or `lpm`: the longest prefix match first."""

    def __init__(self, lpm: bool, tree_cache: RadixCache, page_size: int) -> None:
        self.lpm = lpm
        self._tree_cache = tree_cache
        self._page_size = page_size

    def sorts(self, waiting: deque[Sequence]) -> bool:
        return self.lpm and 1 < len(waiting) <= _LONGEST_SORTED_QUEUE

    def calc_priority(self, waiting: deque[Sequence]) -> None:
        """Sort the queue. Of uncached requests that begin alike, all but the first go last, to hit what it computes."""
        size = self._page_size
        twin_pages = cdiv(_IN_BATCH_PREFIX_TOKENS, size)
        beginnings = set()
        keys = {}
        for sequence in waiting:
            pages = sequence.num_tokens // size
            matched = self._tree_cache.peek(sequence.path, pages)
            deprioritized = False
            if matched * size <= _IN_BATCH_PREFIX_TOKENS and pages >= twin_pages:
                beginning = chain_at(sequence.path, twin_pages - 1)
                deprioritized = beginning in beginnings
                beginnings.add(beginning)
            keys[sequence] = (deprioritized, -matched)
        waiting.clear()
        waiting.extend(sorted(keys, key=keys.__getitem__))
