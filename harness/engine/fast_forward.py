"""Fast-forward: many passes of a rank at once, where it is certain what each of them would do.

While all running requests are steady and none waits, any rules do the same until the next request finishes or the
last free block is taken. If requests wait, the rule set's `Forecast` says for how long they surely go on waiting.
`EngineCore.step`, called pass by pass, gives the same results, and a live worker does that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from harness.engine.batch import Batch, Load, Pass
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Sequence
from harness.engine.timing import Timing
from harness.util.integers import cdiv

if TYPE_CHECKING:
    from harness.engine.timing import Floats

_FEWEST_QUIET_PASSES: Final = 3
_NO_DECISIONS: Final = Batch()


class Forecast:
    """What can be told of a scheduler's coming passes. These answers are right for any, and promise nothing."""

    def __init__(self, scheduler: Scheduler) -> None:
        pass

    def blocked_passes(self, limit: int) -> int:
        """In how many of the next `limit` passes no waiting request can be admitted or refused."""
        return 0

    def ignores_arrival(self) -> bool:
        """Whether the request just added changes nothing in the passes that are being skipped."""
        return False

    def completes_plainly(self, sequence: Sequence) -> bool:
        """For a polling scheduler: whether `complete` is all that it does for this steady sequence's last token.

        The sequence must then take no part in a batch that is chosen ahead, and no memory for one.
        """
        return False

    def carries_steady(self) -> bool:
        """For a polling scheduler: whether it calls `carry_steady`, and so needs no steady sequence up to date."""
        return False

    def evicts_ahead(self) -> bool:
        """Whether the next decode pass may evict although no sequence needs a block."""
        return False

    def skipped(self, passes: int) -> None:
        """Bring up to date whatever else the scheduler changes in each pass."""

    def chunk_size(self) -> int:
        """The tokens that the one running prefill gets in each coming pass, if no waiting request can be admitted."""
        return 0

    def skip_chunks(self, sequence: Sequence, tokens: int) -> None:
        """Compute so many more tokens of that prefill."""
        raise NotImplementedError


class FastForward:
    def __init__(self, scheduler: Scheduler, forecast: Forecast, timing: Timing) -> None:
        self.running = scheduler.running
        self.timing = timing
        self._scheduler, self.forecast = scheduler, forecast
        self._load: Load | None = None

    def length(self) -> int:
        """How many passes can be skipped from here. The last may complete sequences."""
        running, scheduler = self.running, self._scheduler
        if running.rest or not running.steady or (scheduler.prealloc_queue and not scheduler.prealloc_blocked):
            return 0
        passes = running.passes_within(running.room)
        return self.forecast.blocked_passes(passes) if scheduler.has_waiting() else passes

    def batch_if_quiet(self, tick: int) -> int:
        """For a driver that reports every token and block: make the sequences steady, if several passes are *quiet*.

        In those, from `tick` on, no sequence ends or comes near a block's edge. Returns their number. The driver must
        call `running.unbatch` before the next single pass.
        """
        running, scheduler = self.running, self._scheduler
        passes = size = scheduler.block_size
        for sequence in running.rest:
            filled = sequence.num_tokens % size
            passes = min(passes, min(size - 1 - filled, sequence.limit - 1 - sequence.num_tokens))
            if passes < _FEWEST_QUIET_PASSES or filled < 2:
                return 0
        if scheduler.kv_events or scheduler.speculator or self.forecast.evicts_ahead():
            return 0
        running.batch_decodes(tick - 1)
        return passes

    def durations(self, passes: int) -> Floats:
        return self.timing.decodes(self.running.context(), len(self.running.steady), passes)

    def begin(self) -> None:
        scheduler = self._scheduler
        if scheduler.report.load:
            self._load = scheduler.with_queues(scheduler.measure((), ()))._replace(passes_since=-1)

    def survives_arrival(self) -> bool:
        # A measured load needs the same queue in all its passes.
        return not self._scheduler.report.load and self.forecast.ignores_arrival()

    def apply(self, passes: int) -> Pass:
        """Skip up to `length` passes. It may be called several times after one `begin`."""
        result = Pass(_NO_DECISIONS)
        if load := self._load:
            result.load = self._load = load._replace(passes_since=load.passes_since + passes, passes=passes)
            result.emitted = len(load.decoding) * passes
        result.outputs = self.run_decodes(passes)
        if self._scheduler.kv_events:
            result.kv = self._scheduler.take_kv_events()
        return result

    def finish(self, result: Pass, now: float) -> None:
        """Do what else is done at the end of the last skipped pass."""

    def run_decodes(self, passes: int) -> list[Sequence]:
        """As `apply`, for a driver that asked for no reports. Returns the sequences that completed."""
        finished = self.running.decode(passes)
        self.complete(finished, passes)
        return finished

    def complete(self, finished: list[Sequence], passes: int) -> None:
        for sequence in finished:
            self._scheduler.complete(sequence)
        self.forecast.skipped(passes)

    # For the same driver: passes in which the steady sequences decode, and one prompt takes the rest of the budget.

    def chunk_length(self) -> int:
        running = self.running
        if len(running.rest) != 1 or (chunk := self.forecast.chunk_size()) <= 0:
            return 0
        sequence = running.rest[0]
        passes = (sequence.prompt_length - sequence.num_computed_tokens - 1) // chunk
        if passes < 1:
            return 0
        if running.steady:
            passes = min(passes, running.passes_to_next_finish())
        blocks = cdiv(sequence.num_computed_tokens + passes * chunk, self._scheduler.block_size) - sequence.blocks
        return passes if blocks + running.blocks_needed(passes) <= running.room else 0

    def chunk_start(self) -> int:
        """The tokens of the prompt that come before the next pass's chunk."""
        return self.running.rest[0].num_computed_tokens

    def run_chunks(self, passes: int) -> list[Sequence]:
        """Skip up to `chunk_length` passes. Returns the sequences that completed."""
        self.forecast.skip_chunks(self.running.rest[0], passes * self.forecast.chunk_size())
        return self.run_decodes(passes)
