"""How SGLang-type sequences hold pages: a locked prefix in the radix cache, and private pages after it.

A member of the decode batch would publish a page of its own output every few passes. Only the first of those can
change the tree's shape, so only that one is done on time; the rest are caught up when it leaves the batch.
"""

from heapq import heappop, heappush
from typing import Final

from harness.engine.batch import DecodeBatch
from harness.engine.sequence import KvEvent, Sequence
from harness.engine.sglang.census import Census
from harness.engine.sglang.radix_cache import RadixCache

# The stages of a pass, which order its stamps. What is done between passes counts to the first stage of the next.
SCHEDULING: Final = 0
DECODING: Final = 1
CLOSING: Final = 2

_STAGE_BITS: Final = 36


def _stamp(tick: int, stage: int, serial: int) -> int:
    return ((tick * 3 + stage) << _STAGE_BITS) + serial


class PagedMemory:
    def __init__(
        self, pages: int, page_size: int, caching: bool, batch: DecodeBatch, events: list[KvEvent] | None
    ) -> None:
        self._census = None if events is None else Census(events)
        self.tree_cache = RadixCache(pages, self._census)
        self._page_size = page_size
        self.enable_caching = caching
        self._batch = batch
        self._serial = 0
        self._first_pages: list[tuple[int, int, Sequence]] = []
        """The pass in which each member completes its first page since it joined."""

    def serial(self) -> int:
        self._serial += 1
        return self._serial

    def now(self, stage: int = SCHEDULING) -> int:
        """A new stamp. The batch's counter has moved on by the time that a pass closes."""
        return _stamp(self._batch.tick - (stage == CLOSING), stage, self.serial())

    def match_prefix(self, sequence: Sequence, tokens: int) -> None:
        """Lock what the tree has of the sequence's first tokens."""
        pages = tokens // self._page_size if self.enable_caching else 0
        sequence.last_node = self.tree_cache.match_prefix(sequence.path, pages, self.now())
        sequence.blocks = sequence.published = sequence.announced = sequence.last_node.end

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Take the pages that this many tokens lack."""
        pages = -(-tokens // self._page_size)
        self.tree_cache.take(pages - sequence.blocks)
        sequence.blocks = pages

    def announce(self, sequence: Sequence) -> None:
        pages = sequence.num_computed_tokens // self._page_size
        if self._census and pages > sequence.announced:
            self._census.add(sequence, sequence.announced, pages)
            sequence.announced = pages

    def cache_req(self, sequence: Sequence, stamp: int) -> bool:
        """Put its complete pages in the tree. True if that freed duplicates."""
        first, pages = sequence.published, sequence.num_computed_tokens // self._page_size
        if pages <= first or not self.enable_caching:
            return False
        self.announce(sequence)
        sequence.last_node, duplicates = self.tree_cache.insert(sequence.last_node, sequence.path, pages, stamp)
        sequence.published = pages
        if self._census and duplicates:
            self._census.remove((sequence.path, first, first + duplicates))
        return duplicates > 0

    def cache_decoded(self, sequence: Sequence, tick: int) -> None:
        if sequence.num_computed_tokens // self._page_size > sequence.published:
            self.cache_req(sequence, _stamp(tick, DECODING, sequence.serial))

    def release(self, sequence: Sequence) -> None:
        """Free its private pages, and unlock the rest."""
        if sequence.last_node is None:
            return
        if self._census:
            self._census.remove((sequence.path, sequence.published, sequence.announced))
        self.tree_cache.give_back(sequence.blocks - sequence.published)
        self.tree_cache.dec_lock_ref(sequence.last_node)
        sequence.last_node = None
        sequence.num_computed_tokens = sequence.blocks = sequence.published = sequence.announced = 0

    # The decode batch

    def joined(self, sequence: Sequence) -> None:
        length = (sequence.num_tokens // self._page_size + 1) * self._page_size
        if self.enable_caching and length < sequence.limit:
            heappush(self._first_pages, (length - sequence.offset - 1, sequence.serial, sequence))

    def decode(self, passes: int) -> list[Sequence]:
        """Take the batch's pages and advance it, stopping at each first page, whose place can depend on evictions."""
        batch, first_pages = self._batch, self._first_pages
        end = batch.tick + passes
        while first_pages and first_pages[0][0] < end - 1:
            self._advance(first_pages[0][0] + 1 - batch.tick)
        return self._advance(end - batch.tick)

    def _advance(self, passes: int) -> list[Sequence]:
        self.tree_cache.take(self._batch.blocks_needed(passes))
        return self.emit(passes)

    def emit(self, passes: int) -> list[Sequence]:
        """Advance the batch, whose pages have been taken. Those that finish still need `catch_up`."""
        first_pages = self._first_pages
        last = self._batch.tick + passes - 1
        while first_pages and first_pages[0][0] == last:
            sequence = heappop(first_pages)[2]
            sequence.num_computed_tokens = last + 1 + sequence.offset
            self.cache_decoded(sequence, last)
        return self._batch.advance(passes)

    def catch_up(self, sequence: Sequence) -> None:
        """Publish what a sequence that has left the batch would have in it. A last token publishes nothing."""
        pages = (sequence.num_tokens - (sequence.num_tokens == sequence.limit)) // self._page_size
        if pages > sequence.published and self.enable_caching:
            if self._census:
                self._census.add(sequence, sequence.published, pages)
            sequence.last_node.end = sequence.published = sequence.announced = pages
            tick = pages * self._page_size - sequence.offset - 1
            self.tree_cache.touch(sequence.last_node, _stamp(tick, DECODING, sequence.serial))

    def dissolve(self) -> list[Sequence]:
        members = self._batch.dissolve()
        self._first_pages.clear()
        for sequence in members:
            self.catch_up(sequence)
        return members
