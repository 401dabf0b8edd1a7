"""A worker on a virtual clock: ranks that pass in lockstep, and the timeline of their passes."""

from math import inf
from typing import Final

import numpy as np

from harness.engine.batch import Pass
from harness.engine.core import EngineCore
from harness.engine.fast_forward import FastForward
from harness.engine.polling import PollingCore
from harness.engine.sequence import Sequence
from harness.report.timeline import Timeline

_MOST_SKIPPED_PASSES: Final = 4096
"""Bounds the work that an interruption throws away."""

_FEW_PASSES: Final = 20
"""Up to this many passes, a loop is faster than numpy."""

_CLOCK_RESOLUTION: Final = 2.0**-50
_NO_RANKS: Final[list[EngineCore]] = []


class Worker:
    """Runs single passes, or a fast-forward: many decode passes, planned at its start and applied at its end."""

    __slots__ = (
        "_polls", "end", "fast_forwarding", "first_pass", "id", "order", "passes", "planned", "prefill_tokens", "ranks",
        "results", "start_ms", "timeline",
    )  # fmt: skip

    def __init__(self, worker_id: int, order: int, ranks: list[EngineCore], timeline: Timeline) -> None:
        self.id = worker_id
        self.order = order
        """Within one instant, workers start their passes in this order."""
        self.ranks = ranks
        self._polls = isinstance(ranks[0], PollingCore)
        """If so, even an empty pass is delivered."""
        self.timeline = timeline
        """The end of every pass. Sequences refer to their tokens by position in it."""
        self.passes = 0
        """How many are finished."""
        self.planned = 0
        """During a fast-forward: how many will be when it ends."""
        self.prefill_tokens = 0
        """What the finished passes have computed of prompts."""
        self.results: list[tuple[EngineCore, Pass]] = []
        """What the single pass under way did."""
        self.fast_forwarding = _NO_RANKS
        """The ranks in the fast-forward under way."""
        self.start_ms = 0.0
        self.first_pass = 0
        """When the latest pass or fast-forward started, and the number of its first pass."""
        self.end = 0.0
        """When the pass or fast-forward under way ends."""

    @property
    def in_pass(self) -> bool:
        return bool(self.results or self.fast_forwarding)

    @property
    def is_drained(self) -> bool:
        return not self.in_pass and not any(rank.requests for rank in self.ranks)

    @property
    def last_pass(self) -> tuple[float, float]:
        """Start and end of the pass that has just been finished or settled."""
        start = self.timeline.at(self.passes - 2) if self.passes - 1 > self.first_pass else self.start_ms
        return start, self.timeline.at(self.passes - 1)

    def busy(self) -> list[EngineCore]:
        """The ranks that have work."""
        ranks = self.ranks
        if len(ranks) == 1:
            return ranks if ranks[0].has_work else _NO_RANKS
        return [rank for rank in ranks if rank.has_work]

    def start(self, busy: list[EngineCore], now: float, quietly: bool) -> bool:
        """Start a pass or a fast-forward, `quietly` only of quiet passes. False if no rank could do anything."""
        self.start_ms, self.first_pass = now, self.passes
        most = _MOST_SKIPPED_PASSES
        if quietly:
            for rank in busy:
                most = min(most, rank.fast_forward.batch_if_quiet(self.passes))
        passes = _skippable_passes(busy, now, most) if most else 0
        if passes < 2 or (len(busy) < len(self.ranks) and any(rank.scheduler.may_reserve for rank in self.ranks)):
            if quietly:
                for rank in busy:
                    rank.fast_forward.running.unbatch()
            return self.step(busy, now)
        for rank in busy:
            rank.fast_forward.begin()
        self._plan(busy, now, passes, inf)
        self.fast_forwarding = busy
        return True

    def step(self, busy: list[EngineCore], now: float) -> bool:
        """Start a single pass."""
        tick, end, worked = self.passes, now, self._polls
        for rank in busy:
            result = rank.step(tick, now)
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

    def fast_forward_until(self, busy: list[EngineCore], until: float) -> list[Sequence] | None:
        """Fast-forward from `end`, if that is possible, through the passes that start before `until`.

        It is for a driver that knows when it will next disturb the worker. Returns the sequences that completed.
        """
        forward, first = busy[0].fast_forward, self.passes
        if forward.running.rest:
            passes = forward.chunk_length() if len(self.ranks) == 1 else 0
            if not passes:
                return None
            self._plan_one_by_one(forward, self.end, passes, until, forward.forecast.chunk_size())
            self.passes = self.planned
            self.prefill_tokens += (self.planned - first) * forward.forecast.chunk_size()
            return forward.run_chunks(self.planned - first)
        passes = _skippable_passes(busy, self.end, _MOST_SKIPPED_PASSES)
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
        if passes > _FEW_PASSES and until < inf:
            # Only a guess, to save work: passes tend to grow longer.
            each_ms = forward.timing.decode(forward.running.context(), len(forward.running.steady))
            if until - now < passes * each_ms:
                passes = int((until - now) / each_ms) + 1
        if passes <= _FEW_PASSES and len(busy) == 1:
            self._plan_one_by_one(forward, now, passes, until, 0)
            return
        durations, timeline = forward.durations(passes), self.timeline
        if len(busy) > 1:
            for other in busy[1:]:
                np.maximum(durations, other.fast_forward.durations(passes), out=durations)
        timeline.enter_all(first, now, durations)
        self.planned = first + passes
        self.end = timeline.at(self.planned - 1)
        if self.end > until:
            self.planned = timeline.first_at_or_after(until, first, self.planned) + 1
            self.end = timeline.at(self.planned - 1)

    def _plan_one_by_one(self, forward: FastForward, now: float, passes: int, until: float, chunk: int) -> None:
        """`chunk` is what the one prompt that is being prefilled gets in each pass, if there is one."""
        timeline, tick, timing = self.timeline, self.passes, forward.timing
        context, members, last = forward.running.context(), len(forward.running.steady), tick + passes
        first = forward.chunk_start() if chunk else 0
        while tick < last and now < until:
            if chunk:
                now = timing.after_chunk(now, first, chunk, context, members)
                first += chunk
            else:
                now += timing.decode(context, members)
            context += members
            timeline.enter(tick, now)
            tick += 1
        self.planned, self.end = tick, now

    def last_skipped_end(self, limit: float) -> float:
        """The latest end of a pass in the fast-forward that is not after `limit`; 0 if there is none."""
        if not self.fast_forwarding:
            return 0.0
        ended = self.timeline.first_after(limit, self.passes, self.planned)
        return self.timeline.at(ended - 1) if ended > self.passes else 0.0

    def cut(self, now: float, strictly_after: bool) -> bool:
        """End the fast-forward with its first pass that ends at or after now. False if that is its last pass anyway."""
        if strictly_after:
            last = self.timeline.first_after(now, self.passes, self.planned)
        else:
            last = self.timeline.first_at_or_after(now, self.passes, self.planned)
        if last >= self.planned - 1:
            return False
        self.planned, self.end = last + 1, self.timeline.at(last)
        return True

    def settle(self, now: float) -> list[tuple[EngineCore, Pass]]:
        """Apply the skipped passes that have ended by now. The caller has checked that the last one has not."""
        count = self.timeline.first_after(now, self.passes, self.planned) - self.passes
        return self._apply(count) if count else []

    def finish(self) -> list[tuple[EngineCore, Pass]]:
        """End the pass or fast-forward under way, and hand over what it did."""
        if self.fast_forwarding:
            results = self._apply(self.planned - self.passes)
            for rank, result in results:
                rank.fast_forward.finish(result, self.end)
            self.fast_forwarding = _NO_RANKS
            return results
        results, self.results = self.results, []
        if self._polls:
            for number, (rank, started) in enumerate(results):
                if (result := rank.finish(started, self.end)) is not started:
                    results[number] = (rank, result)
        for rank, result in results:
            if result.batch.scheduled:
                self.prefill_tokens += rank.scheduler.prefill_tokens(result.batch)
        self.timeline.enter(self.passes, self.end)
        self.passes += 1
        return results

    def close(self) -> None:
        """Call it once, when no more requests can complete on it."""
        self.timeline.close(self.passes)

    def _apply(self, count: int) -> list[tuple[EngineCore, Pass]]:
        self.passes += count
        results = []
        for rank in self.fast_forwarding:
            results.append((rank, rank.fast_forward.apply(count)))
        return results


def _skippable_passes(busy: list[EngineCore], now: float, most: int) -> int:
    """The decode passes that all these ranks can skip."""
    passes = most
    for rank in busy:
        length = rank.fast_forward.length()
        if length < passes:
            passes = length
    # Every pass of a fast-forward must move the clock, or its ends could not be told apart.
    return passes if passes and busy[0].fast_forward.timing.shortest_decode > (now + 1e8) * _CLOCK_RESOLUTION else 0
