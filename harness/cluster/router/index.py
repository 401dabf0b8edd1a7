"""The blocks that a rank is known to hold."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from harness.cluster.placement import KvChange


class BlockIndex:
    """A set of block names, kept as the edges of its runs: first, end, first, end, ..."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def apply(self, changes: Sequence[KvChange]) -> None:
        edges = self._edges
        for stored, blocks in changes:
            low, high = bisect_left(edges, blocks.start), bisect_right(edges, blocks.stop)
            # An odd position lies inside a run. A new edge is due only where the set's state differs from before.
            kept = [blocks.start] if low % 2 != stored else []
            if high % 2 != stored:
                kept.append(blocks.stop)
            edges[low:high] = kept

    def overlap(self, prompt: Sequence[range]) -> int:
        """How many of a prompt's leading blocks are in the set."""
        edges, found = self._edges, 0
        for blocks in prompt:
            position = bisect_right(edges, blocks.start)
            if not position % 2:
                break
            if edges[position] < blocks.stop:
                return found + edges[position] - blocks.start
            found += len(blocks)
        return found
