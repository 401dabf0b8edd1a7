"""Faults inside a worker: the two sides of a handoff that a fault names. `relay` has those on the wire.

The source runs the coordinator, so it is the `Injector`. It carries out `cancel`, `fail` and `timeout` itself. For a
`disconnect` or a `kill` it freezes and asks the frontend, which cuts the connection or sends SIGKILL. A worker starts
no pass while a fault is on its way to it, so that a request which runs alone gets the same tokens as offline.
"""

from math import inf
from typing import Final

from harness.engine.sequence import Sequence, State
from harness.handoff import frames
from harness.handoff.faults import FIRES_ON_ENTRY, Ending, is_awaited
from harness.handoff.protocol import Action, Fact, Outcome, Phase
from harness.handoff.wiretap import ACTION_AND_ANSWER
from harness.targets.live.control import Disconnect, Idle, KillWorker
from harness.targets.live.io_loop import Timer
from harness.targets.live.session import Destination, Source

_RACES_WITH_DECODING: Final = frozenset({"activating", "releasing"})


class FaultySource(Source):
    _heard = 1  # The rendezvous has taken `Register`.
    _frozen = False
    """A kill or a disconnect has been asked for. Nothing moves until it comes."""
    _late_notice = Timer()

    def idle(self) -> Idle | None:
        """Return the notice that this side waits for a frame, if it does."""
        coordinator = self._coordinator
        own_work = coordinator.phase is Phase.PREFILLING or any(
            action not in ACTION_AND_ANSWER and number not in coordinator.outcomes
            for number, action in enumerate(coordinator.actions)
        )
        timed = self._transfer_end.pending or self._late_notice.pending
        if self.alone or self._frozen or own_work or timed:
            return None
        return Idle(self._sequence.id, "prefill", self._heard, self._sent, paused=False)

    # The injector

    def cancel(self, request: str, ending: Ending) -> None:
        self._stop(ending, Fact.CANCELED)

    def fail(self, request: str, ending: Ending) -> None:
        self._stop(ending, Fact.FAILED)

    def timeout(self, request: str, ending: Ending) -> None:
        self.abort(ending.reason, ending.status)

    def disconnect(self, request: str, ending: Ending) -> None:
        self._freeze(Disconnect(request))

    def kill(self, request: str, pool: str) -> None:
        self._freeze(KillWorker(request, pool))

    def _stop(self, ending: Ending, fact: Fact) -> None:
        self._report_end(ending.status, 0, ending.reason)  # The journal knows how many tokens the client has.
        self._failure = ending.reason
        self._carry_out(self._coordinator.on_fact(fact))

    def _freeze(self, notice: Disconnect | KillWorker) -> None:
        self._frozen = True
        self._transfer_end.cancel()
        self._runner.pause(self._sequence)
        self._runner.notices.append(notice)

    # What the plan is told

    @property
    def _in_session(self) -> bool:
        return not (self._over or self._frozen)

    def receive(self, frame: frames.Frame) -> None:
        self._heard += 1
        if not self._frozen:
            super().receive(frame)

    def finished(self, sequence: Sequence) -> None:
        if not self._frozen:
            super().finished(sequence)

    def _start(self) -> None:
        self._at_state()
        if self._in_session:
            super()._start()

    def _answer(self, number: int, outcome: Outcome, failure: str | None = None) -> None:
        coordinator, before = self._coordinator, self._coordinator.phase
        if is_awaited(coordinator, number):
            self._at_state()
        if self._in_session:
            super()._answer(number, outcome, failure)
            if coordinator.phase is not before and coordinator.phase in FIRES_ON_ENTRY:
                self._at_state()

    def _at_state(self) -> None:
        if self._in_session:
            self._plan.at_state(self._sequence.id, self._coordinator.phase, self)

    def _hear_of_transfer(self) -> None:
        """Apply the fault of `transfer_completed` here, as that message never leaves the worker."""
        copies, delay_ms = self._plan.at_message(self._sequence.id, "transfer_completed")
        if delay_ms is None:
            for _ in range(copies):
                self._notice_arrives()
        elif delay_ms < inf:
            # One that waits for the request's end is as good as dropped: by then the session is over.
            self._late_notice = self._clock.call_later(delay_ms, self._notice_arrives)
            self._runner.note_progress(self._clock.now() + delay_ms)

    def _notice_arrives(self) -> None:
        if self._in_session:
            super()._hear_of_transfer()


class FaultyDestination(Destination):
    _heard = 0
    _paused = False

    def idle(self) -> Idle | None:
        """Return the notice that this side waits for a frame, if it does."""
        decoding = self._activated and not self._ended and not self._paused
        reserving = self._sequence.state is State.PENDING and not self._plan.denies_memory(self._sequence.id)
        if self._actions or decoding or reserving:
            return None
        return Idle(self._sequence.id, "decode", self._heard, self._sent, self._paused)

    def receive(self, frame: frames.Frame) -> None:
        self._heard += 1
        super().receive(frame)

    def resume(self) -> None:
        self._paused = False
        self._runner.resume(self._sequence)

    def _reserve(self) -> None:
        if self._plan.denies_memory(self._sequence.id):
            self._rank.inject_oom(self._sequence)
        super()._reserve()

    def _answer(self, outcome: Outcome, failure: str | None = None) -> None:
        action, request = self._actions[0].action, self._sequence.id
        if outcome is Outcome.ACCEPTED:
            self._plan.at_acceptance(request)
        elif action is Action.ACTIVATE_DESTINATION and _RACES_WITH_DECODING & {*self._plan.stop_points(request)}:
            # Or the first pass would race with the fault's way back from the source.
            self._paused = True
            self._runner.pause(self._sequence)
        elif action is Action.CANCEL_DESTINATION:
            self.resume()
        super()._answer(outcome, failure)
