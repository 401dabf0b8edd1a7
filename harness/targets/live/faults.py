"""The two sides of a handoff that a fault names: what must happen inside a worker. `injector` does the rest."""

from typing import Final

from harness.engine.sequence import Sequence, State, Status
from harness.handoff import frames
from harness.handoff.faults import WAITS_FOR_A_FACT, is_awaited, take_at_message, take_at_state
from harness.handoff.protocol import Action, Fact, Outcome, Phase
from harness.spec.faults import Delay, Fault, FullDestination, Kill, StopFault
from harness.targets.live.control import FaultFired, Idle
from harness.targets.live.io_loop import Timer
from harness.targets.live.session import REMOTE_ACTIONS, Destination, Source

_AFTER_ACTIVATION: Final = ("activating", "releasing")


class FaultySource(Source):
    _heard = 1  # The rendezvous has taken `Register`.
    _frozen = False
    """A kill or a cut has been asked for. Nothing moves until it comes."""
    _late_notice = Timer()

    def resting(self) -> Idle | None:
        coordinator = self._coordinator
        answered = coordinator.outcomes
        own_work = coordinator.phase is Phase.PREFILLING or any(
            action not in REMOTE_ACTIONS and number not in answered for number, action in enumerate(coordinator.actions)
        )
        timed = self._transfer_end.pending or self._late_notice.pending
        if self.alone or self._frozen or own_work or timed:
            return None
        return Idle(self._sequence.id, "prefill", self._heard, self._sent, paused=False)

    def receive(self, frame: frames.Frame) -> None:
        self._heard += 1
        if not self._frozen:
            super().receive(frame)

    def finished(self, sequence: Sequence) -> None:
        if not self._frozen:
            super().finished(sequence)

    def _start(self) -> None:
        self._strike()
        if self._in_session:
            super()._start()

    def _answer(self, number: int, outcome: Outcome, failure: str | None = None) -> None:
        coordinator, before = self._coordinator, self._coordinator.phase
        if is_awaited(coordinator, number):
            self._strike()
        if self._in_session:
            super()._answer(number, outcome, failure)
            if coordinator.phase is not before and coordinator.phase in WAITS_FOR_A_FACT:
                self._strike()

    def _hear_of_transfer(self) -> None:
        fault = take_at_message(self._faults, "transfer_completed")
        if fault is None:
            self._notice_arrives()
            return
        self._record(fault)
        if fault.kind == "duplicate":
            self._notice_arrives()
            self._notice_arrives()
        elif isinstance(fault, Delay) and fault.delay_ms is not None:
            # One that waits for the request's end is as good as dropped: by then the session is over.
            self._late_notice = self._clock.call_later(fault.delay_ms, self._notice_arrives)
            self._runner.note_progress(self._clock.now() + fault.delay_ms)

    def _notice_arrives(self) -> None:
        if self._in_session:
            super()._hear_of_transfer()

    @property
    def _in_session(self) -> bool:
        return not (self._over or self._frozen)

    def _strike(self) -> None:
        fault = take_at_state(self._faults, self._coordinator.phase) if self._in_session else None
        if fault is None:
            return
        self._record(fault)
        if fault.kind == "cancel":
            self._stop("canceled", "the client canceled it", Fact.CANCELED)
        elif fault.kind == "fail":
            self._stop("failed", "a worker reported a failure", Fact.FAILED)
        elif fault.kind == "timeout":
            self.abort("the handoff timed out")
        else:
            self._frozen = True
            self._transfer_end.cancel()
            self._runner.pause(self._sequence)
            self._runner.notices.append(FaultFired(fault))

    def _stop(self, status: Status, reason: str, fact: Fact) -> None:
        self._report_end(status, 0, reason)  # The journal knows how many tokens the client has.
        self._failure = reason
        self._carry_out(self._coordinator.on_fact(fact))

    def _record(self, fault: Fault) -> None:
        self._runner.recorder.add(self._clock.now(), "fault", fault.request, fault=fault.kind)


class FaultyDestination(Destination):
    _heard = 0
    _paused = False

    def resting(self) -> Idle | None:
        decoding = self._activated and not self._ended and not self._paused
        starved = self._finds_no_memory()
        if self._actions or decoding or (self._sequence.state is State.PENDING and not starved):
            return None
        return Idle(self._sequence.id, "decode", self._heard, self._sent, self._paused)

    def receive(self, frame: frames.Frame) -> None:
        self._heard += 1
        super().receive(frame)

    def resume(self) -> None:
        self._paused = False
        self._runner.resume(self._sequence)

    def _finds_no_memory(self) -> bool:
        return any(isinstance(fault, FullDestination) for fault in self._faults)

    def _reserve(self) -> None:
        if self._finds_no_memory():
            self._rank.inject_oom(self._sequence)
        super()._reserve()

    def _answer(self, outcome: Outcome, failure: str | None = None) -> None:
        action = self._actions[0].action
        if outcome is Outcome.ACCEPTED and self._finds_no_memory():
            self._runner.recorder.add(self._clock.now(), "fault", self._sequence.id, fault="full_destination")
        elif action is Action.ACTIVATE_DESTINATION and any(map(_strikes_after_activation, self._faults)):
            # Or the first pass would race with the fault's way back from the source.
            self._paused = True
            self._runner.pause(self._sequence)
        elif action is Action.CANCEL_DESTINATION:
            self.resume()
        super()._answer(outcome, failure)


def _strikes_after_activation(fault: Fault) -> bool:
    return isinstance(fault, StopFault | Kill) and fault.state in _AFTER_ACTIVATION
