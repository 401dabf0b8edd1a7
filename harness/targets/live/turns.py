"""The real engines' loop on a clock: what reaches a worker waits for its next turn, and all comes out of turns."""

from math import inf
from typing import Protocol, cast

from harness.engine.core import EngineCore
from harness.engine.polling import Message, Notice, PollingCore
from harness.engine.sequence import Sequence, State
from harness.targets.live.io_loop import Timer
from harness.targets.live.passes import Owner, PassRunner


class HandoffOwner(Owner, Protocol):
    def noticed(self, rank: EngineCore, notice: Notice) -> None:
        """Learn of a step of a handoff."""


class TurnRunner(PassRunner):
    _alarm = Timer()

    def submit(self, rank: EngineCore, sequence: Sequence) -> None:
        if rank.role == "decode":
            cast(PollingCore, rank).accept(sequence)
        else:
            rank.add(sequence)
        self._wake()

    def receive(self, rank: EngineCore, message: Message, sequence: Sequence) -> None:
        cast(PollingCore, rank).receive(message, sequence)
        self._wake()

    def _begin_pass(self) -> None:
        start = self.clock.now()
        self._alarm.cancel()
        if not any(rank.has_work for rank in self.ranks) and not self._ring_timers(self._engine_ms(start)):
            return
        self._step(start)
        for rank, result in self._under_way:
            self._pass_on_notices(rank)
            now = self.clock.now()
            self.recorder.pass_started(now, rank, result)
            for sequence in result.chosen.finished + result.chosen.refused:
                if sequence.status == "completed" and sequence.generated:
                    self.recorder.only_token(now, rank, sequence)
                sequence.owner.finished(sequence)
        start = self.clock.now()
        if any(result.batch.computes for _, result in self._under_way):
            self.note_progress(self._end_of_pass(start))
        self._await_end(start)

    def _ring_timers(self, now: float) -> bool:
        """Wake the ranks whose leases, heartbeats or timeouts are due. If there are none, rest until the first is."""
        self._due_ms = inf
        for rank in cast(list[PollingCore], self.ranks):
            due_ms = rank.polling.next_timer_ms()
            self._due_ms = min(self._due_ms, due_ms)
            if due_ms <= now:
                rank.wake()
        if now < self._due_ms < inf and not self.lockstep:
            self._alarm = self.clock.call_at(self._due_ms, self._wake)
        return self._due_ms <= now

    def _end_pass(self, *, empty: bool = False) -> None:
        now = self.clock.now()
        results = [(rank, rank.finish(started, self._engine_ms(now))) for rank, started in self._under_way]
        self._under_way = []
        for rank, result in results:
            self.recorder.pass_ended(now, rank, result, self._tick)
            self._show(rank, result.kv)
        for rank, result in results:
            for sequence in result.outputs:
                if sequence.status is not None or sequence.state == State.HELD:
                    sequence.owner.finished(sequence)
            self._pass_on_notices(rank)
        self._tick += 1

    def _pass_on_notices(self, rank: EngineCore) -> None:
        for notice in cast(PollingCore, rank).take_notices():
            owner: HandoffOwner = notice.sequence.owner
            owner.noticed(rank, notice)
