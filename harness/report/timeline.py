"""When a worker's passes ended, and how many requests got a token in each."""

from bisect import bisect_left, bisect_right
from typing import Any, Final

import numpy as np

from harness.report.distributions import Floats, TokenGaps
from harness.report.result import Record

_SLICE: Final = 16_384
"""The passes that are counted at a time: few enough to stay in the processor's cache."""

_running_sum: Final = np.add.accumulate


class Timeline:
    """Passes are known by their numbers. Those that no open request can refer to are counted and dropped."""

    __slots__ = ("_array", "_between_spans", "_changes", "_ends", "_first", "_gaps", "_room", "_spanning")

    def __init__(self, gaps: TokenGaps) -> None:
        self._gaps = gaps
        self._first = self._room = 0
        """The numbers of the first pass that is held, and of the first that there is no room for."""
        self._array: Floats = np.empty(0)
        self._ends: Any = self._array.data
        """The same memory, in a form that gives single entries faster."""
        self._changes: Any = np.zeros(0, np.int32).data
        """By how many the requests that span the gap after a pass exceed those that span the one before it."""
        self._spanning = 0
        """The requests that span the gap before the first pass."""
        self._between_spans: list[float] = []

    def at(self, tick: int) -> float:
        end: float = self._ends[tick - self._first]
        return end

    def first_at_or_after(self, time_ms: float, low: int, high: int) -> int:
        """The first of these passes that ends then or later, or `high`."""
        found: int = bisect_left(self._ends, time_ms, low - self._first, high - self._first)
        return found + self._first

    def first_after(self, time_ms: float, low: int, high: int) -> int:
        found: int = bisect_right(self._ends, time_ms, low - self._first, high - self._first)
        return found + self._first

    def enter(self, tick: int, end: float) -> None:
        if tick >= self._room:
            self._make_room(tick + 1)
        self._ends[tick - self._first] = end

    def enter_all(self, tick: int, start: float, durations: Floats) -> None:
        """Enter passes that follow each other from `start`. The durations are used up."""
        end = tick + len(durations)
        if end > self._room:
            self._make_room(end)
        # Dynamo's clock is a float sum, term by term. Any other order of additions drifts away from it.
        durations[0] = start + durations.item(0)
        _running_sum(durations, 0, None, self._array[tick - self._first : end - self._first])

    def _make_room(self, end: int) -> None:
        """In large steps, since each one copies all that is held."""
        held, size = self._room - self._first, (end - self._first) * 3 // 2 + 64
        array, changes = np.empty(size), np.zeros(size, np.int32)
        array[:held], changes[:held] = self._array, self._changes
        self._array, self._ends, self._changes, self._room = array, array.data, changes.data, self._first + size

    # Tokens

    def give_tokens(self, record: Record, spans: list[int]) -> None:
        """Set the token times of a request whose tokens came with these passes: first, end, first, end, ..."""
        first = spans[0]
        record.first_token_ms, record.last_token_ms = self.at(first), self.at(spans[-1] - 1)
        if spans[1] > first + 1:
            record.second_token_ms = self.at(first + 1)
        elif len(spans) > 2:
            record.second_token_ms = self.at(spans[2])

    def count_gaps(self, spans: list[int]) -> None:
        """Let the gaps between such tokens count in the summary."""
        changes = self._changes
        for at in range(0, len(spans), 2):
            first, last = spans[at] - self._first, spans[at + 1] - 1 - self._first
            if first < last:
                changes[first] += 1
                changes[last] -= 1
            if at:
                self._between_spans.append(self.at(spans[at]) - self.at(spans[at - 1] - 1))

    def is_long(self, passes: int) -> bool:
        """Whether `drop_before` can do anything, when so many passes have ended."""
        return passes - self._first > _SLICE + 2

    def drop_before(self, time_ms: float, passes: int) -> None:
        """No token is still to be counted that came before this time."""
        while self.is_long(passes) and self.at(self._first + _SLICE) < time_ms:
            self._first, self._spanning = self._first + _SLICE, self._count(0, _SLICE, self._spanning)
            self._array, self._ends, self._changes = self._array[_SLICE:], self._ends[_SLICE:], self._changes[_SLICE:]

    def close(self, passes: int) -> None:
        """Count the rest. The slices do not depend on when they were dropped, and so neither does the last bit."""
        spanning = self._spanning
        for start in range(0, passes - self._first - 1, _SLICE):
            spanning = self._count(start, min(start + _SLICE, passes - self._first - 1), spanning)
        self._gaps.add_singly(self._between_spans)

    def _count(self, start: int, end: int, before: int) -> int:
        """Count the gaps after these passes. Takes the weight of the gap before, and returns that of the last."""
        weights = np.asarray(self._changes[start:end]).cumsum(dtype=np.int32) + float(before)
        self._gaps.add(self._array[start + 1 : end + 1] - self._array[start:end], weights)
        return int(weights[-1])
