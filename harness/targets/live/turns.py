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

    def proceed(self, now_ms: float) -> None:
        self._lockstep_ms = now_ms
        if self._under_way:
            self.instant_ms = self.clock.now()
            self._deliver()
            self._wake()
        else:
            self._begin_pass()

    def _end_pass_and_go_on(self) -> None:
        self._begin_pass()

    def _begin_pass(self) -> None:
        """Turn until the worker rests or a pass takes time. All of that is one instant."""
        self.instant_ms = self.clock.now()
        now = self._engine_ms(self.instant_ms)
        self._alarm.cancel()
        while True:
            self._deliver()
            if not any(rank.has_work for rank in self.ranks) and not self._ring_timers(now):
                return
            self._choose()
            if self._end_of_pass(now) > now:
                self._await_end(self.instant_ms)
                return

    def _choose(self) -> None:
        self._step(self.instant_ms)
        for rank, result in self._under_way:
            self._pass_on_notices(rank)
            self.recorder.pass_started(self.instant_ms, rank, result)
            for sequence in result.chosen.finished + result.chosen.refused:
                if sequence.status == "completed" and sequence.generated:
                    self.recorder.only_token(self.instant_ms, rank, sequence)
                sequence.owner.finished(sequence)
            if result.batch.computes:
                self.note_progress(self._end_of_pass(self.instant_ms))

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

    def _deliver(self) -> None:
        if not self._under_way:
            return
        now = self.instant_ms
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
            owner: HandoffOwner = notice[1].owner
            owner.noticed(rank, notice)
