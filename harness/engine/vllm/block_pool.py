"""vLLM's block pool: reference counts, a prefix cache and an LRU eviction queue, kept as runs of blocks.

Free and private blocks are only counted. Published blocks form extents, so the cost of an operation follows the
number of branches in a prompt and not its length. As in vLLM, publishing a block twice makes a second copy.
"""

from __future__ import annotations

from typing import Final

from harness.engine.sequence import KvEvent, Sequence, stretches


class Extent:
    """Consecutive published blocks of one chain that have the same holders."""

    __slots__ = ("chain", "end", "first", "newer", "older", "ref_cnt", "siblings", "upper")

    newer: Extent
    older: Extent
    """Neighbours in the eviction queue, while it has no holder."""
    upper: Extent
    """The half that was split off above it. A holder finds its pieces this way, so a split need not find holders."""

    def __init__(self, chain: int, first: int, end: int, ref_cnt: int, siblings: list[Extent]) -> None:
        self.chain = chain
        self.siblings = siblings
        """All the extents of its chain."""
        self.first = first
        self.end = end
        self.ref_cnt = ref_cnt


Pin = tuple[Extent, int]
"""A holder's handle on an extent, and where that ended before any split."""

Hit = tuple[Extent, int, int]
"""Blocks first to end, found in that extent."""

NO_HITS: Final[list[Hit]] = []


class BlockPool:
    """The KV blocks of one rank."""

    __slots__ = ("_chains", "_free_block_queue", "available", "events", "free")

    def __init__(self, blocks: int, events: list[KvEvent] | None) -> None:
        self.free = blocks
        self.available = blocks
        """Free blocks plus idle ones, which can be evicted."""
        self.events = events
        self._chains: dict[int, list[Extent]] = {}
        """Each chain's extents in order of publishing, so that a lookup meets the oldest copy first."""
        queue = self._free_block_queue = Extent(-1, 0, 0, 0, [])
        """The head of a ring of the extents that nobody holds, least recently used first."""
        queue.newer = queue.older = queue

    def find_longest_cache_hit(self, sequence: Sequence, blocks: int) -> list[Hit]:
        """The longest cached prefix among the sequence's first blocks. Changes nothing."""
        hits: list[Hit] = []
        position = 0
        for chain, stop in sequence.path:
            if stop > blocks:
                stop = blocks
            extents = self._chains.get(chain)
            if extents is None:
                break
            while position < stop:
                end = stop
                for extent in extents:
                    if extent.first > position:
                        # An older copy takes over where it begins.
                        if extent.first < end:
                            end = extent.first
                    elif position < extent.end:
                        break
                else:
                    return hits
                if extent.end < end:
                    end = extent.end
                hits.append((extent, position, end))
                position = end
        return hits

    def has_idle_hit_with_copies(self, sequence: Sequence, blocks: int) -> bool:
        return any(
            other is not extent and other.first < extent.end and extent.first < other.end
            for extent, _, _ in self.find_longest_cache_hit(sequence, blocks)
            if not extent.ref_cnt
            for other in extent.siblings
        )

    def touch(self, sequence: Sequence, hits: list[Hit]) -> None:
        """Give the hits to a sequence that has no blocks yet."""
        for extent, first, end in hits:
            while extent.end <= first:
                extent = extent.upper
            if extent.first < first:
                extent = self._split(extent, first)
            if extent.end > end:
                self._split(extent, end)
            if not extent.ref_cnt:
                extent.older.newer = extent.newer
                extent.newer.older = extent.older
                self.available -= end - first
            extent.ref_cnt += 1
            sequence.pins.append((extent, end))
        sequence.blocks = sequence.published = hits[-1][2]

    def take(self, blocks: int) -> None:
        """Take free blocks first, then evict. The caller has checked `available`."""
        self.available -= blocks
        self.free -= blocks
        if self.free < 0:
            self.evict(-self.free)
            self.free = 0

    def give_back(self, blocks: int) -> None:
        self.available += blocks
        self.free += blocks

    def cache_full_blocks(self, sequence: Sequence, blocks: int) -> None:
        """Make the sequence's private blocks findable, up to this many from its start."""
        pins: list[Pin] = sequence.pins
        first = sequence.published
        if self.events is not None:
            self._announce(sequence, stretches(sequence.path, first, blocks), self.events)
        for chain, stop in sequence.path:
            end = min(stop, blocks)
            if end <= first:
                continue
            last = pins[-1][0] if pins else self._free_block_queue
            if last.chain == chain and last.end == first and last.ref_cnt == 1 and last is last.siblings[-1]:
                last.end = end
                pins[-1] = (last, end)
            else:
                extents = self._chains.setdefault(chain, [])
                extent = Extent(chain, first, end, 1, extents)
                extents.append(extent)
                pins.append((extent, end))
            first = end
        sequence.published = blocks

    def free_blocks(self, sequence: Sequence) -> None:
        """Let go of all its blocks, last first, so that tails are evicted before heads."""
        private = sequence.blocks - sequence.published
        self.available += private
        self.free += private
        pins: list[Pin] = sequence.pins
        for extent, end in reversed(pins):
            if extent.end < end:
                self._unpin_pieces(extent, end)
            else:
                self._unpin(extent)
        pins.clear()
        sequence.blocks = sequence.published = 0

    def _unpin_pieces(self, extent: Extent, end: int) -> None:
        pieces = [extent]
        while pieces[-1].end < end:
            pieces.append(pieces[-1].upper)
        for piece in reversed(pieces):
            self._unpin(piece)

    def _unpin(self, extent: Extent) -> None:
        extent.ref_cnt -= 1
        if not extent.ref_cnt:
            queue = self._free_block_queue
            extent.older, extent.newer = queue.older, queue
            queue.older.newer = queue.older = extent
            self.available += extent.end - extent.first

    def _split(self, extent: Extent, at: int) -> Extent:
        upper = Extent(extent.chain, at, extent.end, extent.ref_cnt, extent.siblings)
        upper.upper = getattr(extent, "upper", self._free_block_queue)
        extent.upper, extent.end = upper, at
        extent.siblings.insert(extent.siblings.index(extent) + 1, upper)
        if not extent.ref_cnt:
            upper.older, upper.newer = extent.older, extent
            extent.older.newer = extent.older = upper
        return upper

    def evict(self, blocks: int) -> None:
        queue, events = self._free_block_queue, self.events
        removed: list[tuple[int, int, int]] = []
        while blocks:
            extent = queue.newer
            chain, end = extent.chain, extent.end
            first = extent.end = end - blocks if end - blocks > extent.first else extent.first
            blocks -= end - first
            if first == extent.first:
                queue.newer = extent.newer
                extent.newer.older = queue
                # Without its links it is freed at once, although the cycle collector is paused.
                extent.newer = extent.older = queue
                if len(extent.siblings) > 1:
                    extent.siblings.remove(extent)
                else:
                    extent.siblings.clear()
                    del self._chains[chain]
            if events is not None:
                gone = _absent(extent.siblings, chain, first, end)
                gone.reverse()
                removed += gone
        if events is not None and removed:
            events.append(KvEvent(None, removed, tail_first=True))

    def _announce(self, sequence: Sequence, runs: list[tuple[int, int, int]], events: list[KvEvent]) -> None:
        unbroken: list[tuple[int, int, int]] = []
        for chain, first, end in runs:
            for new in _absent(self._chains.get(chain), chain, first, end):
                if not unbroken or unbroken[-1][2] != new[1]:
                    unbroken = []
                    events.append(KvEvent(sequence, unbroken))
                unbroken.append(new)


def _absent(extents: list[Extent] | None, chain: int, first: int, end: int) -> list[tuple[int, int, int]]:
    """The parts of a run of which its chain's extents have no copy."""
    if not extents:
        return [(chain, first, end)]
    copies = [(extent.first, extent.end) for extent in extents if extent.first < end and first < extent.end]
    if len(copies) > 1:
        copies.sort()
    gaps = []
    for low, high in copies:
        if low > first:
            gaps.append((chain, first, low))
        first = max(first, high)
    if first < end:
        gaps.append((chain, first, end))
    return gaps
