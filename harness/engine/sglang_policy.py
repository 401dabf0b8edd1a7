"""SGLang's two scheduling heuristics: the order of the queue, and the estimate of output still to come."""

from collections import deque

from harness.engine.radix_cache import RadixCache, chain_at
from harness.engine.sequence import Sequence

_LONGEST_SORTED_QUEUE = 128
_TWIN_TOKENS = 32

_INITIAL_RATIO = 0.7
_FLOOR_SHARE = 0.14
_DECAY_PASSES = 600


def sorts(waiting: deque[Sequence]) -> bool:
    return 1 < len(waiting) <= _LONGEST_SORTED_QUEUE


def longest_prefix_first(waiting: deque[Sequence], cache: RadixCache, page_size: int) -> deque[Sequence]:
    """The `lpm` order. Of uncached requests that begin alike, all but the first go last, to hit what it computes."""
    twin_pages = -(-_TWIN_TOKENS // page_size)
    beginnings = set()

    def rank(sequence: Sequence) -> tuple[bool, int]:
        pages = sequence.length // page_size
        cached = cache.peek(sequence.path, pages)
        demoted = False
        if cached * page_size <= _TWIN_TOKENS and pages >= twin_pages:
            beginning = chain_at(sequence.path, twin_pages - 1)
            demoted = beginning in beginnings
            beginnings.add(beginning)
        return demoted, -cached

    ranks = {sequence: rank(sequence) for sequence in waiting}
    return deque(sorted(waiting, key=ranks.__getitem__))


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
