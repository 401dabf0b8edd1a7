"""A worker on a virtual clock: ranks that pass in lockstep, and the timeline of their passes."""

from array import array
from bisect import bisect_left, bisect_right
from math import inf
from typing import Final

import numpy as np

from harness.engine.batch import Pass
from harness.engine.core import EngineCore
from harness.engine.fast_forward import FastForward
from harness.engine.sequence import Sequence

_LONGEST_LEAP: Final = 4096
"""Bounds the work that an interruption throws away."""

_SHORT_LEAP: Final = 12
"""Up to this many passes, a loop is faster than numpy."""

_CLOCK_RESOLUTION: Final = 2.0**-50
_running_sum: Final = np.add.accumulate


class Worker:
    """Runs single passes, or leaps: a run of decode passes that is planned at its start and applied at its end."""

    __slots__ = (
        "_timeline", "end", "first_pass", "id", "leaping", "order", "passes", "planned", "ranks",
        "results", "start_ms", "times",
    )  # fmt: skip

    def __init__(self, worker_id: int, order: int, ranks: list[EngineCore]) -> None:
        self.id = worker_id
        self.order = order
        """Within one instant, workers start their passes in this order."""
        self.ranks = ranks
        self.times = array("d")
        """The end of every pass. Sequences refer to their tokens by position in it."""
        self._timeline = np.empty(0)
        """The same memory, for numpy."""
        self.passes = 0
        """How many are finished."""
        self.planned = 0
        """During a leap: how many will be when it ends."""
        self.results: list[tuple[EngineCore, Pass]] = []
        """What the single pass under way did."""
        self.leaping: list[EngineCore] = []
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
        return not self.in_pass and not any(rank.requests for rank in self.ranks)

    @property
    def last_pass(self) -> tuple[float, float]:
        """Start and end of the pass that has just been finished or settled."""
        start = self.times[self.passes - 2] if self.passes - 1 > self.first_pass else self.start_ms
        return start, self.times[self.passes - 1]

    def busy(self) -> list[EngineCore]:
        """The ranks that have work."""
        ranks = self.ranks
        if len(ranks) == 1:
            return ranks if ranks[0].has_work else []
        return [rank for rank in ranks if rank.has_work]

    def start(self, busy: list[EngineCore], now: float) -> bool:
        """Start a pass or a leap. False if no rank could do anything."""
        self.start_ms, self.first_pass = now, self.passes
        passes = _leap_length(busy, now)
        if not passes:
            return self.step(busy, now)
        for rank in busy:
            rank.fast_forward.begin()
        self._plan(busy, now, passes, inf)
        self.leaping = busy
        return True

    def step(self, busy: list[EngineCore], now: float) -> bool:
        """Start a single pass."""
        tick, end, worked = self.passes, now, False
        for rank in busy:
            result = rank.step(tick)
            self.results.append((rank, result))
            if not result.batch.is_empty:
                worked = True
            rank_end = (now + result.batch.prefill_ms) + result.batch.decode_ms
            if rank_end > end:
                end = rank_end
        self.end = end
        if not worked:
            self.results.clear()
        return worked

    def leap_until(self, busy: list[EngineCore], until: float) -> list[Sequence] | None:
        """Go on from `end` with a whole leap, none of whose passes starts at or after `until`, if one is possible.

        It is for a driver that knows when it will next disturb the worker. Returns the sequences that completed.
        """
        forward, first = busy[0].fast_forward, self.passes
        if forward.running.rest:
            passes = forward.chunk_length() if len(self.ranks) == 1 else 0
            if not passes:
                return None
            self._plan_one_by_one(forward, self.end, passes, until, forward.chunk_ms())
            self.passes = self.planned
            return forward.run_chunks(self.planned - first)
        passes = _leap_length(busy, self.end)
        if not passes:
            return None
        self._plan(busy, self.end, passes, until)
        self.passes = self.planned
        completed = forward.run_decodes(self.planned - first)
        if len(busy) > 1:
            for other in busy[1:]:
                completed += other.fast_forward.run_decodes(self.planned - first)
        return completed

    def _plan(self, busy: list[EngineCore], now: float, passes: int, until: float) -> None:
        """Enter the ends of decode passes in the timeline."""
        forward, first = busy[0].fast_forward, self.passes
        if passes > _SHORT_LEAP and until < inf:
            # Only a guess, to save work: passes tend to grow longer.
            each_ms = forward.timing.decode(forward.running.context(), len(forward.running.steady))
            if until - now < passes * each_ms:
                passes = int((until - now) / each_ms) + 1
        if passes <= _SHORT_LEAP and len(busy) == 1:
            self._plan_one_by_one(forward, now, passes, until, 0.0)
            return
        ends = forward.durations(passes)
        if len(busy) > 1:
            for other in busy[1:]:
                np.maximum(ends, other.fast_forward.durations(passes), out=ends)
        planned = first + passes
        if planned > len(self.times):
            self._make_room(passes)
        # Dynamo's clock is a float sum, term by term. Any other order of additions drifts away from it.
        ends[0] = now + ends.item(0)
        _running_sum(ends, 0, None, self._timeline[first:planned])
        if self.times[planned - 1] > until:
            planned = bisect_left(self.times, until, first, planned) + 1
        self.planned, self.end = planned, self.times[planned - 1]

    def _plan_one_by_one(self, forward: FastForward, now: float, passes: int, until: float, prefill_ms: float) -> None:
        times, tick, timing = self.times, self.passes, forward.timing
        if tick + passes > len(times):
            self._make_room(passes)
        context, members, last = forward.running.context(), len(forward.running.steady), tick + passes
        while tick < last and now < until:
            now += prefill_ms
            if members:
                now += timing.decode(context, members, prefill_ms)
                context += members
            times[tick] = now
            tick += 1
        self.planned, self.end = tick, now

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

    def settle(self, now: float) -> list[tuple[EngineCore, Pass]]:
        """Apply the passes of the leap that have ended by now, if any. The caller has seen that its last has not."""
        count = bisect_right(self.times, now, self.passes, self.planned) - self.passes
        return self._apply(count) if count else []

    def finish(self) -> list[tuple[EngineCore, Pass]]:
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

    def _apply(self, count: int) -> list[tuple[EngineCore, Pass]]:
        self.passes += count
        results = []
        for rank in self.leaping:
            results.append((rank, rank.fast_forward.apply(count)))
        return results

    def _make_room(self, passes: int) -> None:
        """In large steps, since each one may copy the timeline."""
        self._timeline = np.empty(0)  # An array cannot grow while numpy looks at it.
        self.times.frombytes(bytes(self.times.itemsize * (passes + self.passes // 8 + 64)))
        self._timeline = np.frombuffer(self.times)


def _leap_length(busy: list[EngineCore], now: float) -> int:
    """The decode passes that all these ranks can leap; 0 unless they are several."""
    passes = _LONGEST_LEAP
    for rank in busy:
        length = rank.fast_forward.length()
        if length < passes:
            passes = length
    # Every pass of a leap must move the clock, or its ends could not be told apart.
    return passes if passes > 1 and busy[0].fast_forward.timing.shortest_decode > (now + 1e8) * _CLOCK_RESOLUTION else 0
