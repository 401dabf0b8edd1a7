"""Offline replay with injected faults.

The plain loop has no wire. Here the messages of a handoff that a fault names pass through one, on which they take no
time unless they are delayed, and the handoff has the session deadline of a live one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

from harness.engine.core import EngineCore
from harness.engine.sequence import Status
from harness.handoff.coordinator import Issued
from harness.handoff.faults import FIRES_ON_ENTRY, Ending, FaultPlan, deadline_passed, is_awaited, worker_died
from harness.handoff.protocol import Action, Fact, Outcome, Phase, ProtocolError
from harness.handoff.wiretap import ACTION_AND_ANSWER
from harness.replayer.disaggregated import DisaggregatedLoop, Handoff
from harness.replayer.loop import Progress
from harness.replayer.recorder import Recorder
from harness.replayer.worker import Worker
from harness.report.result import Record
from harness.routing.policies import Policies
from harness.spec.faults import Fault, MessageName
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
        self._plan = FaultPlan(scenario.spec.faults, self._record)
        self._pinned = policies.pins.choices if policies.pins else {}
        self._sessions: dict[Handoff, _Session] = {}
        self._handoffs: dict[str, Handoff] = {}
        self._alarms: dict[object, tuple[float, Step]] = {}

    def run(self) -> None:
        super().run()
        self.warnings += self._plan.warnings()

    def _record(self, fault: Fault) -> None:
        if self._recorder:
            self._recorder.fault(self.now, fault)

    # Time

    def _set_alarm(self, key: object, time_ms: float, step: Step | None) -> None:
        self._alarms.pop(key, None)
        if step is not None:
            self._alarms[key] = (time_ms, step)
        self._alarm_ms = min((due for due, _ in self._alarms.values()), default=inf)

    def set_deadline(self, handoff: Handoff, transfer_ms: float) -> None:
        if self._plan.of(handoff.source.id):
            due = handoff.record.arrival_ms + self._timeout_ms + transfer_ms
            self._set_alarm(handoff, due, partial(self.abort, handoff, deadline_passed(self._timeout_ms)))

    def _before_passes(self) -> None:
        super()._before_passes()
        while self._alarm_ms <= self.now:
            key, (_, step) = min(self._alarms.items(), key=lambda alarm: alarm[1][0])
            self._set_alarm(key, inf, None)
            step()

    # A handoff's beginning and end

    def begin_handoff(self, handoff: Handoff) -> None:
        self._sessions[handoff] = _Session()
        self._handoffs[handoff.source.id] = handoff
        self.set_deadline(handoff, 0.0)
        self._at_state(handoff)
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
        if session := self._sessions.get(self._handoffs[record.request.id]):
            for step in session.held_back:
                self._set_alarm(step, self.now, step)
            session.held_back.clear()

    def stop_request(self, handoff: Handoff, ending: Ending) -> None:
        self.stop_with_delivered(handoff.record, handoff.destination, handoff.decode, ending)

    def abort(self, handoff: Handoff, ending: Ending) -> None:
        """Leave the coordinator out: each side cancels its own half."""
        if not self._in_session(handoff) or handoff.coordinator.done:
            return
        self.stop_request(handoff, ending)
        self._sessions[handoff].open_halves = 2
        self._scheduled.pop(handoff, None)
        self._set_alarm(handoff, inf, None)
        self._tasks += [(handoff, _ON_ITS_OWN, Action.CANCEL_SOURCE), (handoff, _ON_ITS_OWN, Action.CANCEL_DESTINATION)]

    # The injector

    def cancel(self, request: str, ending: Ending) -> None:
        self.stop_request(self._handoffs[request], ending)
        super().report_fact(self._handoffs[request], Fact.CANCELED)

    def fail(self, request: str, ending: Ending) -> None:
        self.stop_request(self._handoffs[request], ending)
        super().report_fact(self._handoffs[request], Fact.FAILED)

    def timeout(self, request: str, ending: Ending) -> None:
        self.abort(self._handoffs[request], ending)

    def disconnect(self, request: str, ending: Ending) -> None:
        self.abort(self._handoffs[request], ending)

    def kill(self, request: str, pool: str) -> None:
        named, workers = self._handoffs[request], self._prefill_pool if pool == "prefill" else self._decode_pool
        # A pinned run may have chosen the worker before the handoff reached it.
        pinned = workers.workers.get(self._pinned.get((pool, request), -1))
        worker: Worker = getattr(named, pool) or pinned or workers.next_by_round_robin()
        ending = worker_died(pool, worker.id)
        victims = [handoff for handoff in self._handoffs.values() if getattr(handoff, pool) is worker]
        # First, since a victim's end may make the policy release another request to this place.
        self.replace_worker(workers, worker)
        for handoff in dict.fromkeys([named, *victims]):
            if pool == "decode":
                self.stop_request(handoff, ending)
            self.abort(handoff, ending)
            setattr(handoff, pool, None)
        self._tasks += self._set_aside.pop(worker.ranks[0], ())
        self._tasks.append(partial(self._placers[pool == "decode"].topology_settled, self.now))

    # The wire

    def _at_state(self, handoff: Handoff) -> None:
        if self._in_session(handoff):
            self._plan.at_state(handoff.source.id, handoff.coordinator.phase, self)

    def _transmit(self, handoff: Handoff, message: MessageName | None, arrive: Step) -> None:
        copies, delay_ms = self._plan.at_message(handoff.source.id, message if self._in_session(handoff) else None)
        if delay_ms is None or (delay_ms == inf and handoff.record.status is not None):
            for _ in range(copies):
                arrive()
        elif delay_ms == inf:
            self._sessions[handoff].held_back.append(arrive)
        else:
            self._set_alarm(arrive, self.now + delay_ms, arrive)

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

    def _reserve_on(self, asked: tuple[Handoff, int], worker: Worker, rank: EngineCore) -> None:
        if self._plan.denies_memory(asked[0].source.id):
            rank.inject_oom(asked[0].destination)
        super()._reserve_on(asked, worker, rank)

    def _accepted(self, handoff: Handoff, worker: Worker, rank: EngineCore) -> None:
        super()._accepted(handoff, worker, rank)
        if self._in_session(handoff):
            self._plan.at_acceptance(handoff.source.id)

    def start_transfer(self, handoff: Handoff, number: int) -> None:
        tokens = self._cost.tokens(handoff.source.prompt_length, handoff.destination.missing_tokens)
        self.set_deadline(handoff, self._cost.duration_ms(tokens))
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
        """Let a destination finish what it is doing before a fault can fire at the source that hears of it."""
        if self._plan.stop_points(handoff.source.id):
            self._tasks.append(hear)
        else:
            hear()

    def _hear_outcome(self, handoff: Handoff, number: int, outcome: Outcome) -> None:
        coordinator = handoff.coordinator
        before = coordinator.phase
        if is_awaited(coordinator, number):
            self._at_state(handoff)
        self._hear(handoff, partial(super().report_outcome, handoff, number, outcome))
        if coordinator.phase is not before and coordinator.phase in FIRES_ON_ENTRY:
            self._at_state(handoff)

    def _hear(self, handoff: Handoff, tell_coordinator: Step) -> None:
        if self._in_session(handoff):
            try:
                tell_coordinator()
            except ProtocolError as error:
                self.abort(handoff, Ending("failed", str(error)))
