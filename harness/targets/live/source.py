"""The prefill side of a handoff session. It runs the coordinator, and carries out or sends on what that issues."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Sequence, State, Status
from harness.handoff import frames
from harness.handoff.coordinator import Coordinator, Issued
from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase, ProtocolError
from harness.targets.live.clock import Timer
from harness.targets.live.control import HalfJob, HandoffTerms
from harness.targets.live.half import Half, Link
from harness.targets.live.passes import PassRunner

REMOTE_ACTIONS = frozenset({Action.RESERVE_DESTINATION, Action.ACTIVATE_DESTINATION, Action.CANCEL_DESTINATION})


class Source(Half):
    def __init__(
        self, work: HalfJob, terms: HandoffTerms, runner: PassRunner, order: Order, on_over: Callable[[], None]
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
        """The destination is here too."""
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
                if number < len(coordinator.actions) and coordinator.actions[number] not in REMOTE_ACTIONS:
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
            if action in REMOTE_ACTIONS:
                self._send(frames.ActionRequest(number, action, self.identity.handoff_id))
            elif action is Action.SUBMIT_PREFILL:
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

    def _let_go(self, number: int, how: Callable[[Scheduler, Sequence], bool]) -> None:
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

    def _hang_up(self, last_word: frames.Message) -> None:
        self._send(last_word)
        self._leave()
        self._transfer_end.cancel()
        self._on_over()
