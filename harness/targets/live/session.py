"""The two ends of a handoff session: the source, which runs the coordinator, and the destination."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Final, Protocol

from harness.engine.core import EngineCore
from harness.engine.sequence import Sequence, State, Status
from harness.handoff import frames
from harness.handoff.coordinator import Coordinator, Issued
from harness.handoff.faults import deadline_passed
from harness.handoff.frames import Frame, Message
from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase, ProtocolError
from harness.handoff.transfer import TransferCost
from harness.handoff.wiretap import ACTION_AND_ANSWER
from harness.targets.live.control import HALF_CLOSED, HalfJob, HandoffSettings
from harness.targets.live.io_loop import Timer
from harness.targets.live.passes import PassRunner

LONE_HALF_MS: Final = 30_000.0
"""How long one half waits for the other."""


class Listener(Protocol):
    def receive(self, frame: Frame) -> None: ...

    def lost(self, reason: str) -> None:
        """Learn that the connection has closed, or carried something that is no frame."""


class Link(Protocol):
    """A connection, as a session sees it. After `close` it sends nothing, and its listener hears nothing."""

    listener: Listener

    def send(self, message: Message) -> None: ...

    def close(self) -> None: ...


class SessionEndpoint(ABC):
    """What the two sides share: the link, the deadline, and giving up."""

    def __init__(self, work: HalfJob, terms: HandoffSettings, runner: PassRunner) -> None:
        self.identity = work.identity
        self._terms, self._runner, self._clock = terms, runner, runner.clock
        self._rank = runner.ranks[work.job.rank]
        self._sequence = runner.sequence_for(work.job, self)
        self._link: Link | None = None
        self._plan = runner.plan_for(work.job)
        self._sent = 0
        self._over = False
        """The session has ended, though its cancel may still be waiting for the end of a pass."""
        self._began_ms: float | None = None
        self._cost: TransferCost | None = None
        """Known once the source holds the request."""
        self._missing_tokens: int | None = None
        """Known once the destination has reserved."""
        self._deadline = self._clock.call_later(LONE_HALF_MS, self._time_out)

    @abstractmethod
    def finished(self, sequence: Sequence) -> None:
        """Learn that the scheduler is done with this side's sequence."""

    @abstractmethod
    def abort(self, reason: str, status: Status = "failed") -> None:
        """Leave the session without the coordinator's cleanup, and cancel this side alone."""

    def lost(self, reason: str) -> None:
        self.abort(reason)

    @property
    def over(self) -> bool:
        return self._over

    def _send(self, message: Message) -> None:
        if self._link is not None:
            self._sent += 1
            self._link.send(message)

    def _transfer(self) -> tuple[int, float] | None:
        """Return the transfer's tokens and duration, as soon as they are known."""
        cost = self._cost
        if cost is None or (cost.mode == "destination_missing" and self._missing_tokens is None):
            return None
        tokens = cost.tokens(self._sequence.prompt_length, self._missing_tokens or 0)
        return tokens, cost.duration_ms(tokens)

    def _set_deadline(self) -> None:
        """Set the session's deadline. The first call begins the session; later ones add the transfer."""
        if self._began_ms is None:
            self._began_ms = self._clock.now()
        _, transfer_ms = self._transfer() or (0, 0.0)
        self._deadline.cancel()
        due = self._began_ms + self._terms.session_timeout_ms + transfer_ms
        self._deadline = self._clock.call_at(due, self._time_out)

    def _time_out(self) -> None:
        if self._began_ms is None:
            self.abort(f"the other half of the handoff did not come within {LONE_HALF_MS / 1000:g} s")
        else:
            self.abort(deadline_passed(self._terms.session_timeout_ms).reason)

    def _leave(self) -> None:
        self._over = True
        self._deadline.cancel()
        if self._link is not None:
            self._link.close()

    def _report_end(self, status: Status, output_length: int, reason: str | None) -> None:
        self._runner.recorder.terminal(self._clock.now(), self._sequence.id, status, output_length, reason)

    def _report_closed(self, success: bool) -> None:
        self._runner.resume(self._sequence)
        self._runner.record(HALF_CLOSED, self._rank, self._sequence, outcome="success" if success else "canceled")


class Source(SessionEndpoint):
    """The prefill side. It runs the coordinator, and carries out or sends on the actions that it issues."""

    def __init__(
        self, work: HalfJob, terms: HandoffSettings, runner: PassRunner, order: Order, on_over: Callable[[], None]
    ) -> None:
        prefill_only = replace(work.job, output_length=min(work.job.output_length, 1))
        super().__init__(replace(work, job=prefill_only), terms, runner)
        self._coordinator = Coordinator(order)
        self._on_over = on_over
        self._transfer_end = Timer()
        self._failure = "the handoff was canceled"

    @property
    def alone(self) -> bool:
        return self._link is None

    def begin(self, link: Link) -> None:
        """Start the handoff, now that the destination has called."""
        self._link = link
        link.listener = self
        self._send(frames.Registered())
        self._set_deadline()
        self._start()

    def _start(self) -> None:
        self._carry_out(self._coordinator.start())

    def receive(self, frame: frames.Frame) -> None:
        try:
            self._take(frame.message)
        except ProtocolError as error:
            self.abort(str(error))

    def _take(self, message: frames.Message) -> None:
        coordinator = self._coordinator
        match message:
            case frames.ActionAck(number, outcome, failure):
                if number < len(coordinator.actions) and coordinator.actions[number] not in ACTION_AND_ANSWER:
                    raise ProtocolError(f"the destination answered {coordinator.actions[number]}, which is not its own")
                self._failure = failure or self._failure
                self._answer(number, outcome, failure)
            case frames.DestinationReserved(self.identity.handoff_id, tokens):
                issued = coordinator.on_fact(Fact.DESTINATION_RESERVED)
                if self._missing_tokens is None:
                    self._missing_tokens = tokens
                    self._set_deadline()
                self._carry_out(issued)
            case _:
                raise ProtocolError(f"the destination may not send {message!r:.200}")

    def finished(self, sequence: Sequence) -> None:
        if self._over or self._coordinator.phase is Phase.CLEANING_UP:
            return
        if sequence.state is State.HELD:
            self._announce_hold()
            self._carry_out(self._coordinator.on_fact(Fact.SOURCE_HELD))
        else:
            self._report_end(sequence.status or "failed", 0, sequence.reason)
            self._failure = sequence.reason or self._failure
            self._carry_out(self._coordinator.on_fact(Fact.FAILED))

    def _announce_hold(self) -> None:
        cost = self._cost = self._terms.cost
        self._set_deadline()
        tokens = self._sequence.prompt_length
        timing = frames.TransferTiming(cost.mode, tokens, cost.bytes_per_token, cost.bandwidth_gb_s)
        self._send(frames.SourceHeld(self.identity.handoff_id, timing))

    def _carry_out(self, issued: Issued) -> None:
        runner = self._runner
        for number, action in issued:
            if action in ACTION_AND_ANSWER:
                self._send(frames.ActionRequest(number, action, self.identity.handoff_id))
            elif action is Action.SUBMIT_PREFILL:
                runner.record("placed", self._rank, self._sequence)
                runner.submit(self._rank, self._sequence)
                self._answer(number, Outcome.SUBMITTED)
            elif action is Action.START_TRANSFER:
                self._start_transfer()
                self._answer(number, Outcome.SCHEDULED)
            elif action is Action.RELEASE_SOURCE:
                runner.between_passes(partial(self._let_go, number, runner.release))
            elif action is Action.CANCEL_SOURCE:
                self._transfer_end.cancel()
                runner.between_passes(partial(self._let_go, number, runner.cancel))
            else:
                success = self._coordinator.phase is Phase.SUCCEEDED
                self._hang_up(frames.Complete() if success else frames.Abort(self._failure))
                self._report_closed(success)

    def _answer(self, number: int, outcome: Outcome, failure: str | None = None) -> None:
        self._carry_out(self._coordinator.on_outcome(number, outcome, failure))

    def _let_go(self, number: int, how: Callable[[EngineCore, Sequence], bool]) -> None:
        if not self._over:
            self._answer(number, Outcome.APPLIED if how(self._rank, self._sequence) else Outcome.NOOP)

    def _start_transfer(self) -> None:
        transfer = self._transfer()
        assert transfer is not None, "the coordinator starts a transfer only after both facts"
        now, (tokens, duration_ms) = self._clock.now(), transfer
        self._runner.recorder.add(now, "transfer_started", self._sequence.id, tokens=tokens, duration_ms=duration_ms)
        self._runner.note_progress(now + duration_ms)
        self._transfer_end = self._clock.call_at(now + duration_ms, self._end_transfer)

    def _end_transfer(self) -> None:
        self._runner.recorder.add(self._clock.now(), "transfer_completed", self._sequence.id)
        self._hear_of_transfer()

    def _hear_of_transfer(self) -> None:
        self._carry_out(self._coordinator.on_fact(Fact.TRANSFER_COMPLETED))

    def abort(self, reason: str, status: Status = "failed") -> None:
        if self._over:
            return
        # Once it may have been activated, only the destination knows how many tokens the client got.
        if Action.ACTIVATE_DESTINATION not in self._coordinator.actions:
            self._report_end(status, 0, reason)
        self._hang_up(frames.Abort(reason))
        self._runner.between_passes(self._cancel_alone)

    def _cancel_alone(self) -> None:
        self._runner.cancel(self._rank, self._sequence)
        self._report_closed(success=False)

    def _hang_up(self, last_message: frames.Message) -> None:
        self._send(last_message)
        self._leave()
        self._transfer_end.cancel()
        self._on_over()


class Destination(SessionEndpoint):
    """The decode side. It decides nothing: it carries out the source's actions, one at a time."""

    def __init__(
        self,
        work: HalfJob,
        terms: HandoffSettings,
        runner: PassRunner,
        registration: frames.Register,
        connect: Callable[[Listener], Link],
    ) -> None:
        super().__init__(work, terms, runner)
        self._actions: deque[frames.ActionRequest] = deque()
        """The first is being carried out."""
        self._answers: dict[int, tuple[frames.ActionRequest, frames.ActionAck]] = {}
        self._asked_for_memory = self._activated = self._ended = False
        self._link = connect(self)
        self._send(registration)

    def receive(self, frame: frames.Frame) -> None:
        began = self._began_ms is not None
        match frame.message:
            case frames.Abort(reason) | frames.Refusal(reason):
                self.abort(reason)
            case frames.Overloaded():
                self.abort("the prefill worker is overloaded")
            case frames.Registered():
                self._set_deadline()
            case frames.SourceHeld(self.identity.handoff_id, timing) if began:
                fallback_ms = self._terms.cost.fallback_ms
                cost = TransferCost(timing.mode, timing.kv_bytes_per_token, timing.bandwidth_gb_s, fallback_ms)
                self._cost = self._cost or cost
                self._set_deadline()
            case frames.ActionRequest() as request if began:
                self._actions.append(request)
                if len(self._actions) == 1:
                    self._take_next()
            case frames.Complete() if self._activated:
                self._leave()
                self._report_closed(success=True)
            case message:
                self.abort(f"the source may not send {message!r:.200} now")

    def _take_next(self) -> None:
        """Work off the queue, until an action has to wait for the end of a pass."""
        while self._actions and not self._over:
            request = self._actions[0]
            if request.id in self._answers:
                self._repeat_answer(request)
            elif request.handoff_id != self.identity.handoff_id:
                self._answer(Outcome.FAILED, f"{request.action} is meant for handoff {request.handoff_id}")
            elif request.action is Action.RESERVE_DESTINATION and not (self._asked_for_memory or self._ended):
                self._reserve()
            elif request.action in (Action.ACTIVATE_DESTINATION, Action.CANCEL_DESTINATION):
                self._runner.between_passes(partial(self._change_engine, request.action))
                return
            else:
                self._answer(Outcome.FAILED, f"the destination cannot carry out {request.action}")

    def _answer(self, outcome: Outcome, failure: str | None = None) -> None:
        request = self._actions.popleft()
        ack = frames.ActionAck(request.id, outcome, failure)
        self._answers[request.id] = (request, ack)
        self._send(ack)

    def _repeat_answer(self, request: frames.ActionRequest) -> None:
        original, ack = self._answers[request.id]
        if request == original:
            self._actions.popleft()
            self._send(ack)
        else:
            self.abort(f"action number {request.id} was {original.action}, and is now used for another")

    def _reserve(self) -> None:
        self._asked_for_memory = True
        accept = partial(self._answer, Outcome.ACCEPTED)
        if not self._runner.add_handoff(self._rank, self._sequence, accept, self._announce_reservation):
            self._end("failed", self._sequence.reason)
            self._answer(Outcome.FAILED, self._sequence.reason)

    def _announce_reservation(self) -> None:
        if not self._over:
            self._missing_tokens = self._sequence.missing_tokens
            self._set_deadline()
            self._send(frames.DestinationReserved(self.identity.handoff_id, self._missing_tokens))

    def _change_engine(self, action: Action) -> None:
        if self._over:
            return
        if action is Action.CANCEL_DESTINATION:
            applied = self._cancel("failed", "the source canceled the handoff")
            self._answer(Outcome.APPLIED if applied else Outcome.NOOP)
        elif self._runner.activate(self._rank, self._sequence):
            self._activated = True
            self._answer(Outcome.APPLIED)
        else:
            self._answer(Outcome.FAILED, "the destination has no reservation to activate")
        self._take_next()

    def finished(self, sequence: Sequence) -> None:
        self._end(sequence.status or "failed", sequence.reason)

    def abort(self, reason: str, status: Status = "failed") -> None:
        if not self._over:
            self._leave()
            self._runner.between_passes(partial(self._cancel_alone, status, reason))

    def _cancel_alone(self, status: Status, reason: str) -> None:
        self._cancel(status, reason)
        self._report_closed(success=False)

    def _cancel(self, status: Status, reason: str) -> bool:
        self._end(status, reason)
        return self._runner.cancel(self._rank, self._sequence)

    def _end(self, status: Status, reason: str | None) -> None:
        if not self._ended:
            self._ended = True
            self._report_end(status, self._sequence.generated, reason)
