"""SGLang's two scheduling heuristics: the order of the queue, and the estimate of output still to come."""

from collections import deque

from harness.engine.sequence import Sequence
from harness.engine.sglang.radix_cache import RadixCache, chain_at
from harness.util.integers import cdiv

_LONGEST_SORTED_QUEUE = 128
_IN_BATCH_PREFIX_TOKENS = 32
"""SGLang's two thresholds for in-batch prefix caching."""

_INITIAL_RATIO = 0.7
_FLOOR_SHARE = 0.14
_DECAY_PASSES = 600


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


class NewTokenRatio:
    """The share of running requests' remaining output that admission keeps free. It falls until a retraction."""

    def __init__(self, conservativeness: float) -> None:
        self._initial = self.value = _INITIAL_RATIO * conservativeness
        self._floor = self._initial * _FLOOR_SHARE
        self._step = (self._initial - self._floor) / _DECAY_PASSES

    def after_pass(self, retracted: bool) -> None:
        value = (self._initial if retracted else self.value) - self._step
        self.value = value if value > self._floor else self._floor

    def after(self, passes: int) -> float:
        """Subtracted pass by pass, since a product would round differently."""
        value = self.value
        while passes and value > self._floor:
            value -= self._step
            passes -= 1
        return value if value > self._floor else self._floor

    def decay(self, passes: int) -> None:
        self.value = self.after(passes)

    def settle(self) -> None:
        self.value = self._floor
