"""Counting the copies of each page on an SGLang-type rank, to tell when a KV event is due."""

from collections import defaultdict

from harness.engine.sequence import KvEvent, Path, Sequence, stretches

Run = tuple[int, int, int]


class PageRefCounts:
    """A page is announced with its first copy, in the tree or not, and withdrawn with its last."""

    def __init__(self, events: list[KvEvent]) -> None:
        self._events = events
        self._steps: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """For each chain, by how much the number of copies changes at each position."""

    def add(self, sequence: Sequence, first: int, end: int) -> None:
        new = []
        for run in stretches(sequence.path, first, end):
            new += self._absent(*run)
            self._count(*run, 1)
        if new:
            self._events.append(KvEvent(sequence, new))

    def remove(self, *pieces: tuple[Path, int, int]) -> None:
        gone = []
        for piece in pieces:
            for run in stretches(*piece):
                self._count(*run, -1)
                gone += self._absent(*run)
                if not self._steps[run[0]]:
                    del self._steps[run[0]]
        if gone:
            self._events.append(KvEvent(None, gone))

    def _count(self, chain: int, first: int, end: int, change: int) -> None:
        steps = self._steps[chain]
        for position, step in ((first, change), (end, -change)):
            if total := steps.pop(position, 0) + step:
                steps[position] = total

    def _absent(self, chain: int, first: int, end: int) -> list[Run]:
        gaps, copies = [], 0
        for position, step in sorted(self._steps[chain].items()):
            if position >= end:
                break
            if position > first:
                if not copies:
                    gaps.append((chain, first, position))
                first = position
            copies += step
        return gaps if copies else [*gaps, (chain, first, end)]
