"""Offline replay with injected faults.

The plain loop has no wire. Here the messages of a handoff that a fault names pass through one, on which they take no
time unless they are delayed, and the handoff has the session deadline of a live one.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import inf
from typing import Any

from harness.engine.core import EngineCore
from harness.engine.sequence import Status
from harness.handoff.coordinator import Issued
from harness.handoff.faults import ACTION_AND_ANSWER, WAITS_FOR_A_FACT, is_awaited, take_at_message, take_at_state
from harness.handoff.protocol import Action, Fact, Outcome, Phase, ProtocolError
from harness.replayer.disaggregated import DisaggregatedLoop, Handoff
from harness.replayer.loop import Progress
from harness.replayer.recorder import Recorder
from harness.replayer.worker import Worker
from harness.report.result import Record, missed_fault_warnings
from harness.routing.policies import Policies
from harness.spec.faults import Delay, Fault, FullDestination, Kill, MessageName, StopFault
from harness.spec.replay import Disaggregated
from harness.workload.request import Scenario

Step = Callable[[], None]

_FACT_NAMES: dict[Fact, MessageName] = {
    Fact.DESTINATION_RESERVED: "reserved",
    Fact.TRANSFER_COMPLETED: "transfer_completed",
}
_ON_ITS_OWN = -1
"""In place of an action's number, for a cancel that a side makes without the coordinator."""


@dataclass(slots=True)
class _Session:
    """What the wire and the two sides know about a handoff, beyond the coordinator."""

    faults: list[Fault]
    """Those that have not struck yet."""
    answers: dict[int, Outcome] = field(default_factory=dict)
    """From which the destination answers a repeated action."""
    held_back: list[Step] = field(default_factory=list)
    open_halves: int | None = None
    """Once it has been aborted: the sides that have yet to cancel."""


class FaultyLoop(DisaggregatedLoop):
    def __init__(
        self, scenario: Scenario, policies: Policies, recorder: Recorder | None, progress: Progress | None
    ) -> None:
        super().__init__(scenario, policies, recorder, progress)
        assert isinstance(scenario.spec.topology, Disaggregated)
        self._timeout_ms = scenario.spec.topology.handoff_session_timeout_ms
        self._faults: defaultdict[str, list[Fault]] = defaultdict(list)
        for fault in scenario.spec.faults:
            self._faults[fault.request].append(fault)
        self._pinned = policies.pins.choices if policies.pins else {}
        self._sessions: dict[Handoff, _Session] = {}
        self._handoffs: dict[Record, Handoff] = {}
        self._alarms: dict[object, tuple[float, Step]] = {}
        self._struck: list[tuple[str, str]] = []

    def run(self) -> None:
        super().run()
        self.warnings += missed_fault_warnings(chain(*self._faults.values()), self._struck)

    # Time

    def _set_alarm(self, key: object, time_ms: float, step: Step | None) -> None:
        self._alarms.pop(key, None)
        if step is not None:
            self._alarms[key] = (time_ms, step)
        self._alarm_ms = min((due for due, _ in self._alarms.values()), default=inf)

    def _set_deadline(self, handoff: Handoff, transfer_ms: float) -> None:
        if handoff.source.id in self._faults:
            reason = f"the handoff outlasted handoff_session_timeout_ms {self._timeout_ms:g}"
            due = handoff.record.arrival_ms + self._timeout_ms + transfer_ms
            self._set_alarm(handoff, due, partial(self._abort, handoff, reason))

    def _before_passes(self) -> None:
        super()._before_passes()
        while self._alarm_ms <= self.now:
            key, (_, step) = min(self._alarms.items(), key=lambda alarm: alarm[1][0])
            self._set_alarm(key, inf, None)
            step()

    # A handoff's beginning and end

    def begin_handoff(self, handoff: Handoff) -> None:
        self._sessions[handoff] = _Session(list(self._faults.get(handoff.source.id, ())))
        self._handoffs[handoff.record] = handoff
        self._set_deadline(handoff, 0.0)
        self._strike(handoff)
        if self._in_session(handoff):
            super().begin_handoff(handoff)

    def _in_session(self, handoff: Handoff) -> bool:
        return handoff in self._sessions and self._sessions[handoff].open_halves is None

    def complete_handoff(self, handoff: Handoff, number: int) -> None:
        del self._sessions[handoff]
        self._set_alarm(handoff, inf, None)
        super().complete_handoff(handoff, number)

    def end_request(self, record: Record, status: Status, reason: str | None) -> None:
        # At once: the end of another victim could release it before its own cancels are carried out.
        for placer in self._placers:
            placer.withdraw(record.request.id)
        super().end_request(record, status, reason)
        if session := self._sessions.get(self._handoffs[record]):
            for step in session.held_back:
                self._set_alarm(step, self.now, step)
            session.held_back.clear()

    def _stop_request(self, handoff: Handoff, status: Status, reason: str) -> None:
        """End it with the tokens that have reached the client; those of a pass under way never will."""
        record, spans, worker = handoff.record, handoff.destination.spans, handoff.decode
        if record.status is None and worker is not None:
            pairs = ((first, min(end, worker.passes)) for first, end in zip(spans[::2], spans[1::2], strict=True))
            delivered = [(first, end) for first, end in pairs if first < end]
            if delivered:
                record.output_length = sum(end - first for first, end in delivered)
                record.set_tokens(worker.times, [edge for span in delivered for edge in span])
        self.end_request(record, status, reason)

    def _abort(self, handoff: Handoff, reason: str) -> None:
        """Leave the coordinator out: each side cancels its own half."""
        if not self._in_session(handoff) or handoff.coordinator.done:
            return
        self._stop_request(handoff, "failed", reason)
        self._sessions[handoff].open_halves = 2
        self._scheduled.pop(handoff, None)
        self._set_alarm(handoff, inf, None)
        self._tasks += [(handoff, _ON_ITS_OWN, Action.CANCEL_SOURCE), (handoff, _ON_ITS_OWN, Action.CANCEL_DESTINATION)]

    # Faults at a state

    def _pending(self, handoff: Handoff) -> list[Fault]:
        return self._sessions[handoff].faults if self._in_session(handoff) else []

    def _record(self, fault: Fault | None) -> None:
        if fault:
            self._struck.append((fault.request, fault.kind))
        if fault and self._recorder:
            self._recorder.add(self.now, "fault", fault.request, fault=fault.kind)

    def _strike(self, handoff: Handoff) -> None:
        fault = take_at_state(self._pending(handoff), handoff.coordinator.phase)
        self._record(fault)
        if isinstance(fault, Kill):
            self._kill(handoff, fault.pool)
        elif fault and fault.kind == "timeout":
            self._abort(handoff, "the handoff timed out")
        elif fault and fault.kind == "disconnect":
            self._abort(handoff, "the connection between the workers was lost")
        elif fault and fault.kind == "cancel":
            self._stop_request(handoff, "canceled", "the client canceled it")
            super().report_fact(handoff, Fact.CANCELED)
        elif fault:
            self._stop_request(handoff, "failed", "a worker reported a failure")
            super().report_fact(handoff, Fact.FAILED)

    def _kill(self, struck: Handoff, side: str) -> None:
        pool = self._prefill_pool if side == "prefill" else self._decode_pool
        # A run that is followed may have chosen the worker before the handoff reached it.
        pinned = pool.workers.get(self._pinned.get((side, struck.source.id), -1))
        worker: Worker = getattr(struck, side) or pinned or pool.next_in_turn()
        if self._recorder:
            self._recorder.worker_lost(self.now, worker.ranks[0])
        reason = f"{side} worker {worker.id} died"
        victims = [handoff for handoff in self._handoffs.values() if getattr(handoff, side) is worker]
        # First, since a victim's end may make the policy release another request to this place.
        self._workers[worker.order] = pool.replace(worker)
        for handoff in dict.fromkeys([struck, *victims]):
            if side == "decode":
                self._stop_request(handoff, "failed", reason)
            self._abort(handoff, reason)
            setattr(handoff, side, None)
        self._scheduled.pop(worker, None)
        self._tasks += self._set_aside.pop(worker, ())
        self._tasks.append(partial(self._placers[side == "decode"].topology_settled, self.now))

    # The wire

    def _transmit(self, handoff: Handoff, message: MessageName | None, arrive: Step) -> None:
        fault = take_at_message(self._pending(handoff), message)
        self._record(fault)
        if fault is None:
            arrive()
        elif fault.kind == "duplicate":
            arrive()
            arrive()
        elif isinstance(fault, Delay) and fault.delay_ms is not None:
            self._set_alarm(arrive, self.now + fault.delay_ms, arrive)
        elif isinstance(fault, Delay) and handoff.record.status is None:
            self._sessions[handoff].held_back.append(arrive)
        elif isinstance(fault, Delay):
            arrive()

    def _enqueue(self, handoff: Handoff, issued: Issued) -> None:
        if handoff.coordinator.phase is Phase.CLEANING_UP:
            self._scheduled.pop(handoff, None)
        for number, action in issued:
            message = ACTION_AND_ANSWER.get(action, (None, None))[0]
            self._transmit(handoff, message, partial(self._tasks.append, (handoff, number, action)))

    def carry_out(self, task: Any) -> None:
        """A `Task` or a `Step`."""
        if callable(task):
            task()
            return
        handoff, number, action = task
        if number != _ON_ITS_OWN and not self._in_session(handoff):
            return
        session = self._sessions[handoff]
        if number in session.answers:
            self.report_outcome(handoff, number, session.answers[number])
        elif action is Action.RESERVE_DESTINATION and Action.CANCEL_DESTINATION in self._answered(handoff):
            # It was late, and its cancel has passed it.
            self.report_outcome(handoff, number, Outcome.FAILED)
        else:
            super().carry_out(task)

    def _answered(self, handoff: Handoff) -> list[Action]:
        return [handoff.coordinator.actions[number] for number in self._sessions[handoff].answers]

    def _full_destination(self, handoff: Handoff) -> Fault | None:
        return next((fault for fault in self._pending(handoff) if isinstance(fault, FullDestination)), None)

    def _reserve_on(self, asked: tuple[Handoff, int], worker: Worker, rank: EngineCore) -> None:
        if self._full_destination(asked[0]):
            rank.inject_oom(asked[0].destination)
        super()._reserve_on(asked, worker, rank)

    def _accepted(self, handoff: Handoff, worker: Worker) -> None:
        super()._accepted(handoff, worker)
        self._record(self._full_destination(handoff))

    def start_transfer(self, handoff: Handoff, number: int) -> None:
        tokens = self._cost.tokens(handoff.source.prompt_length, handoff.destination.missing_tokens)
        self._set_deadline(handoff, self._cost.duration_ms(tokens))
        super().start_transfer(handoff, number)

    def _transfer_completed(self, handoff: Handoff) -> None:
        if self._in_session(handoff) and handoff.coordinator.phase is Phase.TRANSFERRING:
            super()._transfer_completed(handoff)

    def report_fact(self, handoff: Handoff, fact: Fact) -> None:
        hear = partial(self._hear, handoff, partial(super().report_fact, handoff, fact))
        if fact is Fact.DESTINATION_RESERVED:
            hear = partial(self._from_destination, handoff, hear)
        self._transmit(handoff, _FACT_NAMES.get(fact), hear)

    def report_outcome(self, handoff: Handoff, number: int, outcome: Outcome) -> None:
        session = self._sessions[handoff]
        if session.open_halves is not None:
            session.open_halves -= 1
            if not session.open_halves:
                self.complete_handoff(handoff, number)
            return
        hear: Step = partial(self._hear_outcome, handoff, number, outcome)
        if names := ACTION_AND_ANSWER.get(handoff.coordinator.actions[number]):
            session.answers[number] = outcome
            self._transmit(handoff, names[1], partial(self._from_destination, handoff, hear))
        else:
            hear()

    def _from_destination(self, handoff: Handoff, hear: Step) -> None:
        """A destination finishes what it is doing before a fault can strike the source that hears of it."""
        if any(isinstance(fault, StopFault | Kill) for fault in self._faults.get(handoff.source.id, ())):
            self._tasks.append(hear)
        else:
            hear()

    def _hear_outcome(self, handoff: Handoff, number: int, outcome: Outcome) -> None:
        coordinator = handoff.coordinator
        before = coordinator.phase
        if is_awaited(coordinator, number):
            self._strike(handoff)
        self._hear(handoff, partial(super().report_outcome, handoff, number, outcome))
        if coordinator.phase is not before and coordinator.phase in WAITS_FOR_A_FACT:
            self._strike(handoff)

    def _hear(self, handoff: Handoff, tell_coordinator: Step) -> None:
        if self._in_session(handoff):
            try:
                tell_coordinator()
            except ProtocolError as error:
                self._abort(handoff, str(error))
