"""The decode side of a handoff session. It decides nothing: it carries out the source's actions, one at a time."""

from collections import deque
from collections.abc import Callable
from functools import partial

from harness.engine.sequence import Sequence, Status
from harness.handoff import frames
from harness.handoff.protocol import Action, Outcome
from harness.handoff.transfer import TransferCost
from harness.targets.live.control import HalfJob, HandoffTerms
from harness.targets.live.half import Half, Link, Listener
from harness.targets.live.passes import PassRunner


class Destination(Half):
    def __init__(
        self,
        work: HalfJob,
        terms: HandoffTerms,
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
        if self._runner.request_memory(self._rank, self._sequence, self._announce_reservation):
            self._answer(Outcome.ACCEPTED)
            self._runner.attempt(self._rank)
        else:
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
