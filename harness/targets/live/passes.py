"""One worker's schedulers on a clock: passes take their modelled time, and some things must wait for their end."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Final, Protocol

from harness.engine.batch import Pass
from harness.engine.core import Effects, EngineCore
from harness.engine.polling import Message
from harness.engine.sequence import KvEvent, Sequence
from harness.handoff.faults import FaultPlan
from harness.replayer.pool import kv_changes
from harness.replayer.recorder import Recorder
from harness.targets.live.control import CacheChanged, Job, Notice
from harness.targets.live.io_loop import Clock, Timer

UNBLOCK_AFTER_MS: Final = 50.0
"""How long a worker rests with work in its queue before it looks for a deadlock."""

_LIVELOCK_PREEMPTIONS: Final = 10_000
"""After this many preemptions with no token between them, passes no longer count as progress."""


class Owner(Protocol):
    """Whoever put a sequence on the worker."""

    def finished(self, sequence: Sequence) -> None:
        """Learn that the sequence is held, complete or refused."""


class PassRunner:
    def __init__(
        self,
        ranks: list[EngineCore],
        clock: Clock,
        recorder: Recorder,
        shows_cache: bool = False,
        lockstep: bool = False,
    ) -> None:
        self.ranks, self.clock, self.recorder = ranks, clock, recorder
        self._shows_cache = shows_cache
        self.busy_until_ms: float | None = None
        """The end of the work begun since the worker last took this value; None if it made no progress."""
        self.notices: list[Notice] = []
        """For the frontend, until the worker takes them."""
        self._paused_for: set[Sequence] = set()
        self._tick = 0
        self._under_way: list[tuple[EngineCore, Pass]] = []
        self._set_aside: deque[Callable[[], None]] = deque()
        self._on_reserved: dict[Sequence, Callable[[], None]] = {}
        self._start = Timer()
        self._unblock = Timer()
        self._preemptions_without_token = 0
        self.lockstep = lockstep
        self.instant_ms = 0.0
        """The time of the latest end of a pass, or of the latest turn."""
        self._lockstep_ms = 0.0
        self._due_ms = inf
        """When the pass under way ends or, with none, when there may be work."""

    @staticmethod
    def sequence_for(job: Job, owner: Owner) -> Sequence:
        sequence = Sequence(job.request, job.prompt_length, job.output_length, job.path, job.output_is_shared, owner)
        sequence.max_length = job.prompt_length + (job.max_tokens or job.output_length)
        sequence.ignore_eos, sequence.priority, sequence.lease_ms = job.ignore_eos, job.priority, job.lease_ms
        sequence.route = job.route or job.path
        return sequence

    def plan_for(self, job: Job) -> FaultPlan:
        return FaultPlan(job.faults, lambda fault: self.recorder.fault(self.clock.now(), fault))

    def record(self, kind: str, rank: EngineCore, sequence: Sequence, **fields: object) -> None:
        self.recorder.at(self.clock.now(), kind, sequence.id, rank, **fields)

    def note_progress(self, until_ms: float) -> None:
        self.busy_until_ms = max(self.busy_until_ms or 0.0, until_ms)

    def resting_until(self) -> tuple[float, bool] | None:
        """Return when the worker next has something to do, and whether that ends a pass. None if it is at work."""
        if self._start.pending or self._unblock.pending or (self._under_way and not self.lockstep):
            return None
        return self._due_ms, bool(self._under_way)

    # At any time

    def submit(self, rank: EngineCore, sequence: Sequence) -> None:
        rank.add(sequence)
        self._wake()

    def receive(self, rank: EngineCore, message: Message, sequence: Sequence) -> None:
        """Take in a message from outside a coordinator's session. To these engines, that is always an abort."""
        self.between_passes(partial(self._abort, rank, sequence))

    def _abort(self, rank: EngineCore, sequence: Sequence) -> None:
        if (effects := rank.cancel(sequence)) is not None:
            self._record_kv(rank, effects.kv)
        self._wake()

    def add_handoff(
        self, rank: EngineCore, sequence: Sequence, on_accepted: Callable[[], None], on_reserved: Callable[[], None]
    ) -> bool:
        """Queue a handoff for memory. False if it is refused."""
        self.record("placed", rank, sequence)
        if (effects := rank.add_handoff(sequence, in_pass=bool(self._under_way))) is None:
            return False
        self.record("destination_accepted", rank, sequence)
        self._on_reserved[sequence] = on_reserved
        self._record_reservation(rank, effects)
        on_accepted()
        self._announce(effects.reserved)
        self._wake()
        return True

    def _record_reservation(self, rank: EngineCore, effects: Effects) -> None:
        if effects.reserved is not None:
            self._record_kv(rank, effects.evicted)
            self.recorder.reserved(self.clock.now(), rank, effects.reserved)

    def _announce(self, reserved: Sequence | None) -> None:
        if reserved in self._on_reserved:
            self._on_reserved.pop(reserved)()
            self._wake()

    def _report_reservation(self, rank: EngineCore, effects: Effects) -> None:
        self._record_reservation(rank, effects)
        self._announce(effects.reserved)

    def between_passes(self, action: Callable[[], None]) -> None:
        if self._under_way or self._set_aside:
            self._set_aside.append(action)
        else:
            action()

    def pause(self, sequence: Sequence) -> None:
        """Start no pass, while a fault is on its way to this sequence."""
        self._paused_for.add(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence in self._paused_for:
            self._paused_for.remove(sequence)
            self._wake()

    # Only between passes

    def activate(self, rank: EngineCore, sequence: Sequence) -> bool:
        return self._changed("destination_activated", rank, sequence, rank.activate(sequence))

    def release(self, rank: EngineCore, sequence: Sequence) -> bool:
        return self._changed("source_released", rank, sequence, rank.release(sequence))

    def cancel(self, rank: EngineCore, sequence: Sequence) -> bool:
        self._on_reserved.pop(sequence, None)
        kind = "source_canceled" if rank.role == "prefill" else "destination_canceled"
        return self._changed(kind, rank, sequence, rank.cancel(sequence))

    def _changed(self, kind: str, rank: EngineCore, sequence: Sequence, effects: Effects | None) -> bool:
        if effects is None:
            return False
        self.record(kind, rank, sequence)
        self._record_kv(rank, effects.kv)
        self._report_reservation(rank, effects)
        self._wake()
        return True

    def _record_kv(self, rank: EngineCore, events: list[KvEvent]) -> None:
        self.recorder.kv(self.clock.now(), rank, events)
        self._show(rank, events)

    def _show(self, rank: EngineCore, events: list[KvEvent]) -> None:
        if events and self._shows_cache:
            self.notices.append(CacheChanged(rank.id, kv_changes(events)))

    # Passes

    def proceed(self, now_ms: float) -> None:
        """In lockstep: end the pass under way, or else go on until the worker rests or a pass takes time."""
        self._lockstep_ms = now_ms
        if self._under_way:
            self._end_pass_and_go_on()
            return
        while self._due_ms <= now_ms:
            self._due_ms = inf
            if self._under_way:
                self._end_pass_and_go_on()
            else:
                self._begin_pass()

    def _engine_ms(self, now: float) -> float:
        """The time as the schedulers know it."""
        return self._lockstep_ms if self.lockstep else now

    def _wake(self) -> None:
        if self._under_way or self._start.pending:
            return
        if self.lockstep:
            self._due_ms = self._lockstep_ms
        else:
            # Through the clock, so that everything which came in together joins the same pass.
            self._start = self.clock.call_later(0.0, self._begin_pass)

    def _begin_pass(self) -> None:
        if self._paused_for:
            return
        start = self.clock.now()
        self._step(start)
        for rank, result in self._under_way:
            self.recorder.pass_started(start, rank, result)
            self._preemptions_without_token += len(result.batch.preempted)
            if result.tokens or result.outputs:
                self._preemptions_without_token = 0
        if not all(result.batch.is_empty for _, result in self._under_way):
            self._unblock.cancel()
            if self._preemptions_without_token < _LIVELOCK_PREEMPTIONS:
                self.note_progress(self._end_of_pass(start))
            self._await_end(start)
        elif self._under_way:
            self._end_pass(empty=True)
            if not self._unblock.pending:
                self._unblock = self.clock.call_later(UNBLOCK_AFTER_MS, self._break_deadlock)

    def _step(self, start: float) -> None:
        now = self._engine_ms(start)
        self._under_way = [(rank, rank.step(self._tick, now)) for rank in self.ranks if rank.has_work]

    def _end_of_pass(self, start: float) -> float:
        return max((start + result.batch.prefill_ms) + result.batch.decode_ms for _, result in self._under_way)

    def _await_end(self, start: float) -> None:
        if self.lockstep:
            self._due_ms = self._end_of_pass(self._lockstep_ms)
        else:
            self.clock.call_at(self._end_of_pass(start), self._end_pass_and_go_on)

    def _end_pass_and_go_on(self) -> None:
        self._end_pass()
        self._wake()

    def _end_pass(self, *, empty: bool = False) -> None:
        now = self.instant_ms = self.clock.now()
        for rank, result in self._under_way:
            self.recorder.pass_ended(now, rank, result, self._tick)
            self._show(rank, result.kv)
        for _, result in self._under_way:
            for sequence in result.outputs:
                if sequence.status is not None:
                    sequence.owner.finished(sequence)
        self._tick += 1
        self._under_way = []
        for rank in self.ranks:
            self._report_reservation(rank, rank.idle() if empty and rank.role != "agg" else rank.end_pass())
        while self._set_aside:
            self._set_aside.popleft()()

    def _break_deadlock(self) -> None:
        if self._paused_for or self._start.pending:
            return  # The pass to come shows whether the worker is still blocked.
        for rank in self.ranks:
            if unblocked := rank.break_deadlock():
                if unblocked.is_news:
                    self.recorder.unblocked(self.clock.now(), rank, unblocked)
                self._wake()
