"""A worker on a virtual clock: ranks that pass in lockstep, and the timeline of their passes."""

from array import array
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np

from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Pass

_LONGEST_LEAP = 4096
"""Bounds the work that an interruption throws away."""

_CLOCK_RESOLUTION = 2.0**-50
_NO_LEAP = memoryview(b"").cast("d")


class Worker:
    """Runs single passes, or leaps: a run of decode passes that is planned at its start and applied at its end."""

    __slots__ = ("end", "id", "leap_ends", "leaping", "order", "passes", "ranks", "results", "started", "times")

    def __init__(self, worker_id: int, order: int, ranks: list[Scheduler]) -> None:
        self.id = worker_id
        self.order = order
        """Within one instant, workers start their passes in this order."""
        self.ranks = ranks
        self.times = array("d")
        """The end of every finished pass. Sequences refer to their tokens by position in it."""
        self.passes = 0
        """How much of `times` is in use. It grows in large steps, since each one copies it."""
        self.results: list[tuple[Scheduler, Pass]] = []
        """What the single pass under way did."""
        self.leaping: list[Scheduler] = []
        """The ranks in the leap under way."""
        self.leap_ends: memoryview[Any] = _NO_LEAP
        self.started = (0.0, 0)
        """When the latest pass or leap started, and the number of its first pass."""
        self.end = 0.0
        """When the pass or leap under way ends."""

    @property
    def in_pass(self) -> bool:
        return bool(self.results or self.leaping)

    @property
    def is_drained(self) -> bool:
        return not self.in_pass and not any(rank.owned for rank in self.ranks)

    @property
    def last_pass(self) -> tuple[float, float]:
        """Start and end of the pass that has just been finished or settled."""
        start, first = self.started
        return self.times[self.passes - 2] if self.passes - 1 > first else start, self.times[self.passes - 1]

    def start(self, now: float) -> bool:
        """Start a pass or a leap. False if no rank could do anything."""
        ranks = self.ranks
        self.started = (now, self.passes)
        if len(ranks) > 1:
            ranks = [rank for rank in ranks if rank.has_work]
        passes = _LONGEST_LEAP
        for rank in ranks:
            length = rank.leap_length()
            if length < passes:
                passes = length
        # Every pass of a leap must move the clock, or its ends could not be told apart.
        if passes > 1 and ranks and ranks[0].timing.shortest_decode > (now + 1e8) * _CLOCK_RESOLUTION:
            self._plan_leap(now, ranks, passes)
            return True
        tick, end, worked = self.passes, now, False
        for rank in ranks:
            result = rank.step(tick)
            self.results.append((rank, result))
            worked |= result.worked
            rank_end = (now + result.prefill_ms) + result.decode_ms
            if rank_end > end:
                end = rank_end
        self.end = end
        if not worked:
            self.results.clear()
        return worked

    def _plan_leap(self, now: float, ranks: list[Scheduler], passes: int) -> None:
        ends = ranks[0].begin_leap(passes)
        for rank in ranks[1:]:
            np.maximum(ends, rank.begin_leap(passes), out=ends)
        # Dynamo's clock is a float sum, term by term. Any other order of additions drifts away from it.
        ends[0] += now
        np.add.accumulate(ends, 0, None, ends)
        self.leaping = ranks
        self.leap_ends = ends.data
        self.end = self.leap_ends[-1]

    def last_leapt_end(self, limit: float) -> float:
        """The latest end of a pass in the leap that is not after `limit`; 0 if there is none."""
        count = bisect_right(self.leap_ends, limit)
        return self.leap_ends[count - 1] if count else 0.0

    def cut(self, now: float, *, strictly_after: bool) -> bool:
        """End the leap with its first pass that ends at or after now. False if that is its last pass anyway."""
        ends = self.leap_ends
        last = (bisect_right if strictly_after else bisect_left)(ends, now)
        if last >= len(ends) - 1:
            return False
        self.leap_ends, self.end = ends[: last + 1], ends[last]
        return True

    def settle(self, now: float) -> list[tuple[Scheduler, Pass]]:
        """Apply the passes of the leap that have ended by now, if any. The caller has seen that its last has not."""
        count = bisect_right(self.leap_ends, now)
        if not count:
            return []
        done, self.leap_ends = self.leap_ends[:count], self.leap_ends[count:]
        return self._apply(done)

    def finish(self) -> list[tuple[Scheduler, Pass]]:
        """End the pass or leap under way, and hand over what it did."""
        if self.leaping:
            results = self._apply(self.leap_ends)
            self.leaping, self.leap_ends = [], _NO_LEAP
            return results
        results, self.results = self.results, []
        if self.passes == len(self.times):
            self._make_room(1)
        self.times[self.passes] = self.end
        self.passes += 1
        return results

    def _apply(self, ends: "memoryview[Any]") -> list[tuple[Scheduler, Pass]]:
        first, count = self.passes, len(ends)
        if first + count > len(self.times):
            self._make_room(count)
        self.passes += count
        memoryview(self.times)[first : first + count] = ends
        return [(rank, rank.leap(count)) for rank in self.leaping]

    def _make_room(self, passes: int) -> None:
        self.times.frombytes(bytes(self.times.itemsize * (passes + self.passes // 8)))
