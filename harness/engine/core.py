"""One rank's engine, as every driver sees it.

The core has no clock. A driver calls `step` at the start of a pass, lets the time go by that the result names, and
calls `finish`. In between it may only add requests. The other calls here are a coordinator's: they take effect at
once, and return what they caused, so a driver need not know when a rule set reserves memory. Real engines have no
coordinator, and `polling.py` has their loop.
"""

from pkgutil import resolve_name
from typing import Final, NamedTuple

from harness.engine.batch import Load, Pass, Unblocked
from harness.engine.fast_forward import FastForward, Forecast
from harness.engine.pricing import pricing_for
from harness.engine.running_queue import RunningQueue
from harness.engine.scheduler import Scheduler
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
    def __init__(self, scheduler: Scheduler, pool: PoolSpec, scheduler_id: int, timing: Timing) -> None:
        rules = pool.rank.rule_set
        self.id = scheduler_id
        self.role: str = pool.name
        self.scheduler = scheduler
        self.price = pricing_for(rules, timing)
        self.timing = timing
        self.batches_decodes = not (scheduler.report.per_token or scheduler.speculator)
        self._running: RunningQueue = scheduler.running
        self.fast_forward = self.make_fast_forward(resolve_name(rules.forecast)(scheduler), timing)

    def make_fast_forward(self, forecast: Forecast, timing: Timing) -> FastForward:
        return FastForward(self.scheduler, forecast, timing)

    @property
    def has_work(self) -> bool:
        running = self._running
        return bool(running.steady or running.rest or self.scheduler.has_waiting())

    @property
    def used_blocks(self) -> int:
        """The blocks that cannot be evicted."""
        return self.scheduler.num_blocks - self._running.room

    @property
    def requests(self) -> dict[Sequence, None]:
        """Every sequence that the rank has taken on and not let go."""
        return self.scheduler.requests

    # Passes

    def step(self, tick: int, now: float) -> Pass:
        """Start the worker's pass number `tick`. Nothing can reach into it, so it is run to its end at once."""
        scheduler, running = self.scheduler, self._running
        running.begin_pass(tick)
        batch = scheduler.schedule()
        if scheduler.report.load and batch.load is None:
            batch.load = scheduler.measure_batch(batch)
        running.count_decodes(batch)
        self.price(batch, self.timing, self.role)
        result = scheduler.update_from_output(batch)
        if batch.load:
            result.load = scheduler.with_queues(batch.load)
        if batch.refused:
            result.outputs += batch.refused
        if batch.sampled and self.batches_decodes:
            running.batch_decodes(tick)
        if scheduler.kv_events:
            result.kv = scheduler.take_kv_events()
        return result

    def finish(self, started: Pass, now: float) -> Pass:
        """End the pass, and return its outputs."""
        return started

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
