"""How SGLang-type sequences hold pages: a locked prefix in the radix cache, and private pages after it."""

from heapq import heappop, heappush
from typing import Final

from harness.engine.running_queue import RunningQueue
from harness.engine.sequence import KvEvent, Sequence
from harness.engine.sglang.page_ref_counts import PageRefCounts
from harness.engine.sglang.radix_cache import RadixCache
from harness.spec.engine import RankConfig
from harness.util.integers import cdiv

_SCHEDULING: Final = 0
_DECODING: Final = 1
_SERIAL_BITS: Final = 36


def _stamp(tick: int, stage: int, serial: int) -> int:
    """A place in the LRU order. That of a decode step can be worked out later, from its pass and its sequence."""
    return ((tick * 2 + stage) << _SERIAL_BITS) + serial


class PagedMemory:
    def __init__(self, pages: int, page_size: int, caching: bool, events: list[KvEvent] | None) -> None:
        self._ref_counts = None if events is None else PageRefCounts(events)
        self.tree_cache = RadixCache(pages, self._ref_counts)
        self.enable_caching = caching
        self.tick = 0
        """The pass whose decode step comes next."""
        self._page_size = page_size
        self._serial = 0

    def serial(self) -> int:
        self._serial += 1
        return self._serial

    def now(self) -> int:
        """A new stamp."""
        return _stamp(self.tick, _SCHEDULING, self.serial())

    def match_prefix(self, sequence: Sequence, tokens: int) -> None:
        """Lock what the tree has of the sequence's first tokens."""
        pages = tokens // self._page_size if self.enable_caching else 0
        sequence.last_node = self.tree_cache.match_prefix(sequence.path, pages, self.now())
        sequence.blocks = sequence.published = sequence.announced = sequence.last_node.end

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Take the pages that this many tokens lack."""
        pages = cdiv(tokens, self._page_size)
        self.tree_cache.take(pages - sequence.blocks)
        sequence.blocks = pages

    def announce(self, sequence: Sequence) -> None:
        pages = sequence.num_computed_tokens // self._page_size
        if self._ref_counts and pages > sequence.announced:
            self._ref_counts.add(sequence, sequence.announced, pages)
            sequence.announced = pages

    def cache_req(self, sequence: Sequence, stamp: int) -> bool:
        """Put its complete pages in the tree. True if that freed duplicates."""
        first, pages = sequence.published, sequence.num_computed_tokens // self._page_size
        if pages <= first or not self.enable_caching:
            return False
        self.announce(sequence)
        sequence.last_node, duplicates = self.tree_cache.insert(sequence.last_node, sequence.path, pages, stamp)
        sequence.published = pages
        if self._ref_counts and duplicates:
            self._ref_counts.remove((sequence.path, first, first + duplicates))
        return duplicates > 0

    def cache_decoded(self, sequence: Sequence, tick: int) -> None:
        if sequence.num_computed_tokens // self._page_size > sequence.published:
            self.cache_req(sequence, _stamp(tick, _DECODING, sequence.serial))

    def release(self, sequence: Sequence) -> None:
        """Free its private pages, and unlock the rest."""
        if sequence.last_node is None:
            return
        if self._ref_counts:
            self._ref_counts.remove((sequence.path, sequence.published, sequence.announced))
        self.tree_cache.give_back(sequence.blocks - sequence.published)
        self.tree_cache.dec_lock_ref(sequence.last_node)
        sequence.last_node = None
        sequence.num_computed_tokens = sequence.blocks = sequence.published = sequence.announced = 0

    def catch_up(self, sequence: Sequence) -> None:
        """Publish what a sequence would have while it was steady. A last token publishes nothing."""
        pages = (sequence.num_tokens - (sequence.num_tokens == sequence.limit)) // self._page_size
        if pages > sequence.published and self.enable_caching:
            if self._ref_counts:
                self._ref_counts.add(sequence, sequence.published, pages)
            sequence.last_node.end = sequence.published = sequence.announced = pages
            tick = pages * self._page_size - sequence.offset - 1
            self.tree_cache.touch(sequence.last_node, _stamp(tick, _DECODING, sequence.serial))


class SglangRunningQueue(RunningQueue):
    """A token gets its memory in the pass that samples it, and each page is published as it fills.

    Only a steady sequence's first new page can change the tree's shape, so only that one is published on time. The
    rest are caught up when the sequence leaves.
    """

    __slots__ = ("_first_pages", "_memory")

    def __init__(self, config: RankConfig, memory: PagedMemory) -> None:
        super().__init__(config.block_tokens, token_lag=0, max_steady=config.max_running)
        self._memory = memory
        self._first_pages: list[tuple[int, int, Sequence]] = []
        """A heap of the passes in which steady sequences fill their first page."""

    @property
    def room(self) -> int:
        return self._memory.tree_cache.room

    def _take(self, blocks: int) -> None:
        self._memory.tree_cache.take(blocks)

    def begin_pass(self, tick: int) -> None:
        super().begin_pass(tick)
        self._memory.tick = tick

    def unbatch(self) -> None:
        super().unbatch()
        self._first_pages.clear()

    def decode(self, passes: int) -> list[Sequence]:
        """Stop at each first page, whose place in the tree can depend on evictions."""
        first_pages, end = self._first_pages, self.tick + passes
        while first_pages and first_pages[0][0] < end - 1:
            super().decode(first_pages[0][0] + 1 - self.tick)
        return super().decode(end - self.tick)

    def _advance(self, passes: int) -> list[Sequence]:
        first_pages, last = self._first_pages, self.tick + passes - 1
        while first_pages and first_pages[0][0] == last:
            sequence = heappop(first_pages)[2]
            sequence.num_computed_tokens = last + 1 + sequence.offset
            self._memory.cache_decoded(sequence, last)
        self._memory.tick = last + 1
        return super()._advance(passes)

    def _join(self, sequence: Sequence) -> None:
        super()._join(sequence)
        length = (sequence.num_tokens // self._block_size + 1) * self._block_size
        if self._memory.enable_caching and length < sequence.limit:
            heappush(self._first_pages, (length - sequence.offset - 1, sequence.serial, sequence))

    def _leave(self, sequence: Sequence) -> None:
        super()._leave(sequence)
        self._memory.catch_up(sequence)
