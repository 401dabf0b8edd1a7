"""One worker's schedulers on a clock: passes take their modelled time, and some things must wait for their end."""

from collections import deque
from collections.abc import Callable
from typing import Final, Protocol

from harness.engine.scheduler import Scheduler
from harness.engine.sequence import KvEvent, Pass, Sequence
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
        """It has a status: it is held, complete or refused."""


class PassRunner:
    def __init__(self, ranks: list[Scheduler], clock: Clock, recorder: Recorder, shows_cache: bool = False) -> None:
        self.ranks, self.clock, self.recorder = ranks, clock, recorder
        self._shows_cache = shows_cache
        self.busy_until_ms: float | None = None
        """The end of the work begun since the worker last took this value; None if it made no progress."""
        self.notices: list[Notice] = []
        """For the frontend, until the worker takes them."""
        self._paused_for: set[Sequence] = set()
        self._tick = 0
        self._under_way: list[tuple[Scheduler, Pass]] = []
        self._set_aside: deque[Callable[[], None]] = deque()
        self._on_reserved: dict[Sequence, Callable[[], None]] = {}
        self._start = Timer()
        self._unblock = Timer()
        self._fruitless = 0

    @staticmethod
    def sequence_for(job: Job, owner: Owner) -> Sequence:
        return Sequence(job.request, job.prompt_length, job.output_length, job.path, job.output_is_shared, owner)

    def record(self, kind: str, rank: Scheduler, sequence: Sequence, **fields: object) -> None:
        self.recorder.at(self.clock.now(), kind, sequence.id, rank, **fields)

    def note_progress(self, until_ms: float) -> None:
        self.busy_until_ms = max(self.busy_until_ms or 0.0, until_ms)

    # At any time

    def submit(self, rank: Scheduler, sequence: Sequence) -> None:
        self.record("placed", rank, sequence)
        rank.submit(sequence)
        self._wake()

    def request_memory(self, rank: Scheduler, sequence: Sequence, on_reserved: Callable[[], None]) -> bool:
        """Queue a handoff, or refuse it. Call `attempt` next, once the outcome has been passed on."""
        self.record("placed", rank, sequence)
        if not rank.request_memory(sequence):
            return False
        self.record("destination_accepted", rank, sequence)
        self._on_reserved[sequence] = on_reserved
        return True

    def attempt(self, rank: Scheduler) -> None:
        """Try to reserve memory for the pending head. A pass that is under way will do so at its end."""
        sequence = None if self._under_way else rank.attempt()
        if sequence is not None:
            now = self.clock.now()
            self._take_kv_events(now, rank)
            self.recorder.reserved(now, rank, sequence)
            self._on_reserved.pop(sequence)()
            self._wake()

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

    def activate(self, rank: Scheduler, sequence: Sequence) -> bool:
        return rank.activate(sequence) and self._changed("destination_activated", rank, sequence)

    def release(self, rank: Scheduler, sequence: Sequence) -> bool:
        return rank.release(sequence) and self._changed("source_released", rank, sequence)

    def cancel(self, rank: Scheduler, sequence: Sequence) -> bool:
        self._on_reserved.pop(sequence, None)
        kind = "source_canceled" if rank.role == "prefill" else "destination_canceled"
        return rank.cancel(sequence) and self._changed(kind, rank, sequence)

    def _changed(self, kind: str, rank: Scheduler, sequence: Sequence) -> bool:
        now = self.clock.now()
        self.recorder.at(now, kind, sequence.id, rank)
        self._take_kv_events(now, rank)
        self.attempt(rank)
        self._wake()
        return True

    def _take_kv_events(self, now: float, rank: Scheduler) -> None:
        events = rank.take_kv_events()
        self.recorder.kv(now, rank, events)
        self._show(rank, events)

    def _show(self, rank: Scheduler, events: list[KvEvent]) -> None:
        if events and self._shows_cache:
            self.notices.append(CacheChanged(rank.id, kv_changes(events)))

    # Passes

    def _wake(self) -> None:
        # Through the clock, so that everything which came in together joins the same pass.
        if not self._under_way and not self._start.pending:
            self._start = self.clock.call_later(0.0, self._begin_pass)

    def _begin_pass(self) -> None:
        if self._paused_for:
            return
        start = end = self.clock.now()
        self._under_way = [(rank, rank.step(self._tick)) for rank in self.ranks if rank.has_work]
        for rank, result in self._under_way:
            self.recorder.pass_started(start, rank, result)
            end = max(end, (start + result.prefill_ms) + result.decode_ms)
            self._fruitless = 0 if result.tokens or result.outputs else self._fruitless + len(result.preempted)
        if any(result.worked for _, result in self._under_way):
            self._unblock.cancel()
            if self._fruitless < _LIVELOCK_PREEMPTIONS:
                self.note_progress(end)
            self.clock.call_at(end, self._end_pass_and_go_on)
        elif self._under_way:
            self._end_pass()
            for rank in self.ranks:
                if rank.role != "agg" and not self._start.pending:  # A reservation has just woken it otherwise.
                    rank.rest()
            if not self._unblock.pending:
                self._unblock = self.clock.call_later(UNBLOCK_AFTER_MS, self._break_deadlock)

    def _end_pass_and_go_on(self) -> None:
        self._end_pass()
        self._wake()

    def _end_pass(self) -> None:
        now = self.clock.now()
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
            self.attempt(rank)
        while self._set_aside:
            self._set_aside.popleft()()

    def _break_deadlock(self) -> None:
        if self._paused_for or self._start.pending:
            return  # The pass to come shows whether the worker is still blocked.
        for rank in self.ranks:
            if unblocked := rank.unblock():
                if unblocked.is_news:
                    self.recorder.unblocked(self.clock.now(), rank, unblocked)
                self._wake()
