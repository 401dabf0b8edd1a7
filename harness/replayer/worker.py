"""A worker on a virtual clock: ranks that pass in lockstep, and the timeline of their passes."""

from array import array
from bisect import bisect_left, bisect_right
from math import inf
from typing import Final

import numpy as np

from harness.engine.factory import make_leaper
from harness.engine.leaper import Leaper
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Pass, Sequence

_LONGEST_LEAP: Final = 4096
"""Bounds the work that an interruption throws away."""

_SHORT_LEAP: Final = 12
"""Up to this many passes, a loop is faster than numpy."""

_CLOCK_RESOLUTION: Final = 2.0**-50
_running_sum: Final = np.add.accumulate


class Worker:
    """Runs single passes, or leaps: a run of decode passes that is planned at its start and applied at its end."""

    __slots__ = (
        "_leapers", "_timeline", "end", "first_pass", "id", "leaping", "order", "passes", "planned", "ranks",
        "results", "start_ms", "times",
    )  # fmt: skip

    def __init__(self, worker_id: int, order: int, ranks: list[Scheduler]) -> None:
        self.id = worker_id
        self.order = order
        """Within one instant, workers start their passes in this order."""
        self.ranks = ranks
        self._leapers = [make_leaper(rank) for rank in ranks]
        self.times = array("d")
        """The end of every pass. Sequences refer to their tokens by position in it."""
        self._timeline = np.empty(0)
        """The same memory, for numpy."""
        self.passes = 0
        """How many are finished."""
        self.planned = 0
        """During a leap: how many will be when it ends."""
        self.results: list[tuple[Scheduler, Pass]] = []
        """What the single pass under way did."""
        self.leaping: list[Leaper] = []
        """The ranks in the leap under way."""
        self.start_ms = 0.0
        self.first_pass = 0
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
        start = self.times[self.passes - 2] if self.passes - 1 > self.first_pass else self.start_ms
        return start, self.times[self.passes - 1]

    def busy(self) -> list[Leaper]:
        """The ranks that have work, each by its leaper."""
        ranks = self.ranks
        if len(ranks) == 1:
            return self._leapers if ranks[0].has_work else []
        return [leaper for leaper in self._leapers if leaper.rank.has_work]

    def start(self, busy: list[Leaper], now: float) -> bool:
        """Start a pass or a leap. False if no rank could do anything."""
        self.start_ms, self.first_pass = now, self.passes
        passes = _leap_length(busy, now)
        if not passes:
            return self.step(busy, now)
        for leaper in busy:
            leaper.begin()
        self._plan(busy, now, passes, inf)
        self.leaping = busy
        return True

    def step(self, busy: list[Leaper], now: float) -> bool:
        """Start a single pass."""
        tick, end, worked = self.passes, now, False
        for leaper in busy:
            rank = leaper.rank
            result = rank.step(tick)
            self.results.append((rank, result))
            if result.worked:
                worked = True
            rank_end = (now + result.prefill_ms) + result.decode_ms
            if rank_end > end:
                end = rank_end
        self.end = end
        if not worked:
            self.results.clear()
        return worked

    def leap_until(self, busy: list[Leaper], until: float) -> list[Sequence] | None:
        """Go on from `end` with a whole leap, none of whose passes starts at or after `until`, if one is possible.

        It is for a driver that knows when it will next disturb the worker. Returns the sequences that completed.
        """
        leaper, first = busy[0], self.passes
        if leaper.rank.running:
            passes = leaper.chunk_length() if len(self.ranks) == 1 else 0
            if not passes:
                return None
            self._plan_one_by_one(leaper.rank, self.end, passes, until, leaper.chunk_ms())
            self.passes = self.planned
            return leaper.run_chunks(self.planned - first)
        passes = _leap_length(busy, self.end)
        if not passes:
            return None
        self._plan(busy, self.end, passes, until)
        self.passes = self.planned
        completed = leaper.run_decodes(self.planned - first)
        if len(busy) > 1:
            for other in busy[1:]:
                completed += other.run_decodes(self.planned - first)
        return completed

    def _plan(self, busy: list[Leaper], now: float, passes: int, until: float) -> None:
        """Enter the ends of decode passes in the timeline."""
        rank, first = busy[0].rank, self.passes
        if passes > _SHORT_LEAP and until < inf:
            # Only a guess, to save work: passes tend to grow longer.
            each_ms = rank.timing.decode(rank.batch.context(), len(rank.batch.members))
            if until - now < passes * each_ms:
                passes = int((until - now) / each_ms) + 1
        if passes <= _SHORT_LEAP and len(busy) == 1:
            self._plan_one_by_one(rank, now, passes, until, 0.0)
            return
        ends = busy[0].durations(passes)
        if len(busy) > 1:
            for other in busy[1:]:
                np.maximum(ends, other.durations(passes), out=ends)
        planned = first + passes
        if planned > len(self.times):
            self._make_room(passes)
        # Dynamo's clock is a float sum, term by term. Any other order of additions drifts away from it.
        ends[0] = now + ends.item(0)
        _running_sum(ends, 0, None, self._timeline[first:planned])
        if self.times[planned - 1] > until:
            planned = bisect_left(self.times, until, first, planned) + 1
        self.planned, self.end = planned, self.times[planned - 1]

    def _plan_one_by_one(self, rank: Scheduler, now: float, passes: int, until: float, prefill_ms: float) -> None:
        times, tick, timing = self.times, self.passes, rank.timing
        if tick + passes > len(times):
            self._make_room(passes)
        context, members, last = rank.batch.context(), len(rank.batch.members), tick + passes
        while tick < last and now < until:
            now += prefill_ms
            if members:
                now += timing.decode(context, members, prefill_ms)
                context += members
            times[tick] = now
            tick += 1
        self.planned, self.end = tick, now

    def leap_survives_submit(self, rank: Scheduler) -> bool:
        return self._leapers[rank.id % len(self._leapers)].survives_submit()

    def last_leapt_end(self, limit: float) -> float:
        """The latest end of a pass in the leap that is not after `limit`; 0 if there is none."""
        if not self.leaping:
            return 0.0
        ended = bisect_right(self.times, limit, self.passes, self.planned)
        return self.times[ended - 1] if ended > self.passes else 0.0

    def cut(self, now: float, strictly_after: bool) -> bool:
        """End the leap with its first pass that ends at or after now. False if that is its last pass anyway."""
        last: int = (bisect_right if strictly_after else bisect_left)(self.times, now, self.passes, self.planned)
        if last >= self.planned - 1:
            return False
        self.planned, self.end = last + 1, self.times[last]
        return True

    def settle(self, now: float) -> list[tuple[Scheduler, Pass]]:
        """Apply the passes of the leap that have ended by now, if any. The caller has seen that its last has not."""
        count = bisect_right(self.times, now, self.passes, self.planned) - self.passes
        return self._apply(count) if count else []

    def finish(self) -> list[tuple[Scheduler, Pass]]:
        """End the pass or leap under way, and hand over what it did."""
        if self.leaping:
            results = self._apply(self.planned - self.passes)
            self.leaping = []
            return results
        results, self.results = self.results, []
        if self.passes == len(self.times):
            self._make_room(1)
        self.times[self.passes] = self.end
        self.passes += 1
        return results

    def _apply(self, count: int) -> list[tuple[Scheduler, Pass]]:
        self.passes += count
        results = []
        for leaper in self.leaping:
            results.append((leaper.rank, leaper.leap(count)))
        return results

    def _make_room(self, passes: int) -> None:
        """In large steps, since each one may copy the timeline."""
        self._timeline = np.empty(0)  # An array cannot grow while numpy looks at it.
        self.times.frombytes(bytes(self.times.itemsize * (passes + self.passes // 8 + 64)))
        self._timeline = np.frombuffer(self.times)


def _leap_length(busy: list[Leaper], now: float) -> int:
    """The decode passes that all these ranks can leap; 0 unless they are several."""
    passes = _LONGEST_LEAP
    for leaper in busy:
        length = leaper.length()
        if length < passes:
            passes = length
    # Every pass of a leap must move the clock, or its ends could not be told apart.
    return passes if passes > 1 and busy[0].rank.timing.shortest_decode > (now + 1e8) * _CLOCK_RESOLUTION else 0
