"""One rank's engine, as every driver sees it. It is written once, for all rule sets.

The core has no clock. `step` runs a whole pass at once, and the driver lets the time go by that the result names
before it shows the outputs to anyone. Until then it may only add requests. The other calls take effect at once, and
return what they caused, so a driver need not know when a rule set reserves memory.
"""

from pkgutil import resolve_name
from typing import Final, NamedTuple

from harness.engine.batch import Batch, Load, Pass, Unblocked
from harness.engine.fast_forward import FastForward
from harness.engine.pricing import Pricing
from harness.engine.running_queue import RunningQueue
from harness.engine.scheduler import ReportOptions, Scheduler
from harness.engine.sequence import KvEvent, Sequence, State
from harness.engine.timing import Timing
from harness.spec.replay import PoolSpec


class Effects(NamedTuple):
    """What a call between passes caused, in this order."""

    kv: list[KvEvent]
    """The call's own changes to the cache."""
    evicted: list[KvEvent]
    """To make room for the reservation."""
    reserved: Sequence | None


_NOTHING: Final = Effects([], [], None)


class EngineCore:
    def __init__(self, pool: PoolSpec, scheduler_id: int, timing: Timing, report: ReportOptions) -> None:
        rules = pool.rank.rule_set
        self.id = scheduler_id
        self.role: str = pool.name
        self.scheduler: Scheduler = resolve_name(rules.scheduler)(pool, scheduler_id, report)
        self.fast_forward = FastForward(self.scheduler, resolve_name(rules.forecast)(self.scheduler), timing)
        self._price: Pricing = resolve_name(rules.pricing)
        self._timing = timing
        self._running: RunningQueue = self.scheduler.running
        self._batches_decodes = not (report.per_token or self.scheduler.speculator or self.scheduler.async_scheduling)
        self._next_batch: Batch | None = None
        """Under asynchronous scheduling: the one that was chosen while the last pass ran."""

    @property
    def has_work(self) -> bool:
        running = self._running
        return bool(running.steady or running.rest or self.scheduler.has_waiting() or self._next_batch)

    @property
    def used_blocks(self) -> int:
        """The blocks that cannot be evicted."""
        return self.scheduler.num_blocks - self._running.room

    @property
    def requests(self) -> dict[Sequence, None]:
        """Every sequence that the rank has taken on and not let go."""
        return self.scheduler.requests

    # Passes

    def step(self, tick: int) -> Pass:
        """Run the worker's pass number `tick`: schedule, price, and update from the output."""
        scheduler, running = self.scheduler, self._running
        running.begin_pass(tick)
        batch = self._next_batch or self._schedule()
        if scheduler.async_scheduling and not batch.is_empty:
            ahead = self._schedule()
            self._next_batch = None if ahead.is_empty else ahead
        result = scheduler.update_from_output(batch)
        if batch.refused:
            result.outputs += batch.refused
        if batch.load:
            result.load = scheduler.with_queues(batch.load)
        if batch.sampled and self._batches_decodes:
            running.batch_decodes(tick)
        if scheduler.kv_events:
            result.kv = scheduler.take_kv_events()
        return result

    def _schedule(self) -> Batch:
        scheduler = self.scheduler
        batch = scheduler.schedule()
        if scheduler.report.load and batch.load is None:
            batch.load = scheduler.measure_batch(batch)
        self._running.count_decodes(batch)
        self._price(batch, self._timing, self.role)
        return batch

    def end_pass(self) -> Effects:
        """Call it once the outputs of a pass have been delivered."""
        return self._effects()

    def idle(self) -> Effects:
        """Call it in place of `end_pass` after an empty batch."""
        effects = self._effects()
        if effects.reserved is None:
            self.scheduler.on_idle()
        return effects

    def idle_load(self) -> Load:
        return self.scheduler.with_queues(Load())

    def break_deadlock(self) -> Unblocked | None:
        return self.scheduler.break_deadlock()

    # At any time

    def add(self, sequence: Sequence) -> None:
        """Queue a request for prefill."""
        self.scheduler.add_request(sequence)

    def add_handoff(self, sequence: Sequence, *, in_pass: bool) -> Effects | None:
        """Queue the decode side of a handoff for memory. None if it is refused; its `reason` then says why."""
        if not self.scheduler.add_handoff(sequence):
            return None
        return _NOTHING if in_pass else self._effects()

    def inject_oom(self, sequence: Sequence) -> None:
        """Let a handoff that is about to be added never find memory."""
        self.scheduler.injected_oom.add(sequence)

    # Between passes. Each returns None if the sequence is not in a state for it.

    def activate(self, sequence: Sequence) -> Effects | None:
        """Let a reserved sequence decode, now that its KV has arrived."""
        if sequence.state != State.RESERVED:
            return None
        sequence.state = State.LOADED
        sequence.num_computed_tokens = sequence.prompt_length
        self.scheduler.load(sequence)
        return self._effects()

    def release(self, sequence: Sequence) -> Effects | None:
        """Let go of a held source. Its blocks stay cached."""
        if sequence.state != State.HELD:
            return None
        self.scheduler.release(sequence)
        return self._effects()

    def cancel(self, sequence: Sequence) -> Effects | None:
        """Take a sequence off the rank, wherever it is."""
        if sequence.state == State.ABSENT or sequence.state == State.HELD:
            return self.release(sequence)
        self.scheduler.cancel(sequence)
        return self._effects()

    def _effects(self) -> Effects:
        scheduler = self.scheduler
        if not (scheduler.kv_events or scheduler.prealloc_queue):
            return _NOTHING
        kv = scheduler.take_kv_events()
        reserved = scheduler.between_passes()
        return Effects(kv, scheduler.take_kv_events(), reserved)


def make_ranks(pool: PoolSpec, worker_id: int, timing: Timing, report: ReportOptions) -> list[EngineCore]:
    """Make the engines of one worker."""
    ranks = pool.role.dp_size
    return [EngineCore(pool, worker_id * ranks + rank, timing, report) for rank in range(ranks)]
