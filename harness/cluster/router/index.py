"""The blocks that a rank is known to hold."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from harness.cluster.placement import KvChange
from harness.engine.sequence import KvEvent, block_name

Prompt = list[tuple[int, int]]
"""The names of a prompt's full blocks, as runs: first and end."""


class BlockIndex:
    """A set of block names, kept as the edges of its runs: first, end, first, end, ..."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def apply(self, changes: Sequence[KvChange]) -> None:
        for stored, blocks in changes:
            self._change(stored, blocks.start, blocks.stop)

    def apply_events(self, events: list[KvEvent]) -> None:
        for stored_by, runs, _ in events:
            for chain, first, end in runs:
                start = block_name(chain, first)
                self._change(stored_by is not None, start, start + end - first)

    def _change(self, stored: bool, start: int, stop: int) -> None:
        edges = self._edges
        low: int = bisect_left(edges, start)
        high = low
        while high < len(edges) and edges[high] <= stop:
            high += 1
        # An odd position lies inside a run. A new edge is due only where the set's state differs from before.
        kept = [start] if low % 2 != stored else []
        if high % 2 != stored:
            kept.append(stop)
        edges[low:high] = kept

    def overlap(self, prompt: Prompt) -> int:
        """How many of a prompt's leading blocks are in the set."""
        edges, found = self._edges, 0
        for start, stop in prompt:
            position: int = bisect_right(edges, start)
            if not position % 2:
                break
            if edges[position] < stop:
                return found + edges[position] - start
            found += stop - start
        return found
