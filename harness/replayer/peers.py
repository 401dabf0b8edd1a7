"""Offline replay of the real engines' handoffs, which have no coordinator. It plays the proxy and the wire.

The proxy gives a request to the source and, in the rule set's order, to the destination. When the request ends early,
it aborts it on both. The wire carries what the two sides say to each other, and times the transfer. All else is the
schedulers' own doing.

A round of an instant has five parts: the agenda (messages, transfers, timers and faults that are due); the passes that
end, by worker; arrivals; the agenda again; and then each worker turns until it rests or is in a pass that takes time.
What a worker sends goes on the agenda, so no other hears it before the next round.
"""

from functools import partial
from math import inf

from harness.engine.batch import Pass
from harness.engine.core import EngineCore
from harness.engine.polling import Message, PollingCore
from harness.engine.sequence import Sequence, State, Status
from harness.handoff.faults import ENDINGS, Ending, FaultPlan, worker_died
from harness.handoff.links import Links
from harness.handoff.transfer import TransferCost
from harness.replayer.loop import Loop, Progress
from harness.replayer.placer import Placer
from harness.replayer.recorder import Recorder
from harness.replayer.triggers import watch_log
from harness.replayer.worker import Worker
from harness.report.result import HandoffRecord, Record
from harness.routing.policies import Policies
from harness.spec.faults import Fault, Kill, StopFault
from harness.workload.prompts import to_path
from harness.workload.request import Request, Scenario


class Side:
    """A request on one of the two pools."""

    __slots__ = ("early_mail", "handoff", "is_over", "sequence", "worker")

    sequence: Sequence

    def __init__(self, handoff: "PeerHandoff") -> None:
        self.handoff = handoff
        self.worker: Worker | None = None
        self.early_mail: list[Message] = []
        """What came before a worker had the request."""
        self.is_over = False
        """It has no more part in the handoff, though a destination may go on decoding."""


class PeerHandoff:
    __slots__ = ("destination", "is_broken", "is_transferred", "milestones", "record", "source")
    __deletable__ = ("destination", "source")

    def __init__(self, record: Record) -> None:
        self.record = record
        self.milestones = record.handoff = HandoffRecord()
        self.source = Side(self)
        self.destination = Side(self)
        self.is_transferred = False
        self.is_broken = False

    def dissolve(self) -> None:
        """Break its cycles, so that it is freed although the cycle collector is paused."""
        self.source.sequence.owner = self.destination.sequence.owner = None
        del self.source, self.destination


def _handoff_of(sequence: Sequence) -> PeerHandoff:
    side: Side = sequence.owner
    return side.handoff


def _core(worker: Worker) -> PollingCore:
    core = worker.ranks[0]
    assert isinstance(core, PollingCore)
    return core


class PeerLoop(Loop):
    def __init__(
        self, scenario: Scenario, policies: Policies, recorder: Recorder | None, progress: Progress | None
    ) -> None:
        super().__init__(scenario, policies, recorder, progress)
        self._sources = Placer(self.pools[0], recorder, self._give, self._refuse, self._place)
        self._destinations = Placer(self.pools[1], recorder, self._give, self._refuse, self._place)
        self._placers += (self._sources, self._destinations)
        self._source_first = scenario.spec.pools[0].rank.rule_set.handoff == "source_first"
        self._cost = TransferCost.of(scenario.spec)
        self._links = Links(self._agenda.add, self._agenda.withdraw)
        self._plan = FaultPlan(scenario.spec.faults, self._record_fault)
        self._has_faults = bool(scenario.spec.faults)
        self._handoffs: dict[str, PeerHandoff] = {}
        """Kept only for faults."""
        self._before_pass_ends = False
        if recorder and self._has_faults:
            watch_log(recorder, self._plan, self._agenda, self._inject)

    def run(self) -> None:
        super().run()
        self.warnings += self._plan.warnings()

    def _before_passes(self) -> None:
        self._before_pass_ends = True
        self._agenda.run_due(self.now)
        self._before_pass_ends = False
        for worker in self._workers_due():
            self._deliver(worker)
        if self.scaler:
            self._finish_starting(self.scaler)
        while self._releaser.next_ms <= self.now:
            self._arrive(self._releaser.pop())
        self._agenda.run_due(self.now)

    # The proxy

    def _arrive(self, request: Request) -> None:
        handoff = PeerHandoff(self._open_record(request))
        if self._has_faults:
            self._handoffs[request.id] = handoff
        route, source, destination = self._prompts.add(request), handoff.source, handoff.destination
        path = to_path(route, self.pools[0].block_size)
        source.sequence = self._sequence_of(request, route, path, source)
        source.sequence.limit = source.sequence.max_length = request.input_length + min(request.output_length, 1)
        if self.pools[1].block_size != self.pools[0].block_size:
            path = to_path(route, self.pools[1].block_size)
        destination.sequence = self._sequence_of(request, route, path, destination)
        if self._recorder:
            self._recorder.arrived(self.now, request, source.sequence.path, self.pools[0].block_size)
        if not self._source_first:
            self._place(destination)
        self._place(source)

    def _placer_of(self, side: Side) -> Placer[Side]:
        return self._sources if side is side.handoff.source else self._destinations

    def _place(self, side: Side) -> None:
        if not side.is_over:
            self._placer_of(side).place(side.handoff.record, side.sequence.path, side, self.now)

    def _refuse(self, side: Side, reason: str) -> None:
        self._stop(side.handoff, Ending("rejected", reason))

    def _give(self, side: Side, worker: Worker, rank: EngineCore) -> None:
        handoff, core = side.handoff, self._reach(worker)
        side.worker = worker
        if side is handoff.source:
            handoff.milestones.prefill_worker = rank.id
            core.add(side.sequence)
        else:
            handoff.milestones.decode_worker = rank.id
            core.accept(side.sequence)
            self._record("destination_accepted", side)
        for message in side.early_mail:
            core.receive(message, side.sequence)

    def _stop(self, handoff: PeerHandoff, ending: Ending, only: str | None = None) -> None:
        """End the request early, and abort it in both pools, or `only` in one."""
        destination = handoff.destination
        for placer in self._placers:
            placer.withdraw(destination.sequence.id)
        self.stop_with_delivered(handoff.record, destination.sequence, destination.worker, ending)
        for side in (handoff.source, destination):
            if side.worker is None:
                self._side_is_over(side)
            elif only in (None, side.worker.ranks[0].role):
                self._hand_to(side, "abort")

    def end_request(self, record: Record, status: Status, reason: str | None) -> None:
        super().end_request(record, status, reason)
        self._destinations.left(record.request.id, self.now)

    # Turns

    def _reach(self, worker: Worker) -> PollingCore:
        """Return the worker's engine, in a state in which it can be given something."""
        if worker.fast_forwarding and self._before_pass_ends:
            self._cut_fast_forward(worker)
        elif worker.fast_forwarding:
            self._interrupt(worker)
        self._wake(worker)
        return _core(worker)

    def _run_worker(self, worker: Worker) -> None:
        super()._run_worker(worker)
        # A worker that turns looks at its timers by itself.
        if worker.results or (due_ms := _core(worker).polling.next_timer_ms()) == inf:
            self._agenda.withdraw(worker)
        else:
            self._agenda.add(due_ms, partial(self._ring, worker), worker)

    def _ring(self, worker: Worker) -> None:
        self._reach(worker).wake()

    def _pass_started(self, rank: EngineCore, result: Pass) -> None:
        self._take_notices(rank)
        super()._pass_started(rank, result)
        if rank.role == "decode":
            for sequence, _ in result.chosen.admitted:
                self._side_is_over(sequence.owner)  # If it is not yet, it computes the prompt itself.

    def _deliver(self, worker: Worker) -> None:
        rank, result = self._finish_pass(worker)[0]
        if self._recorder:
            self._recorder.pass_ended(self.now, rank, result, worker.passes - 1)
        if result.kv:
            self._show_kv(rank, result.kv)
        for sequence in result.outputs:
            if sequence.state == State.HELD:
                self._held(_handoff_of(sequence))
            elif sequence.status is not None:
                self._sequence_ended(sequence, worker)
        self._take_notices(rank)
        self._woken.add(worker.order)

    def _held(self, handoff: PeerHandoff) -> None:
        handoff.milestones.source_held_ms = self.now
        self._sources.prefill_completed(handoff.source.sequence.id, self.now)
        if self._source_first:
            handoff.destination.sequence.lease_ms = handoff.source.sequence.lease_ms
            delay_ms = self._delay_ms(handoff, "reserve")
            self._agenda.add(self.now + delay_ms, partial(self._place, handoff.destination))

    def _sequence_ended(self, sequence: Sequence, worker: Worker) -> None:
        handoff = _handoff_of(sequence)
        if sequence.status in ("failed", "rejected"):
            if handoff.record.status is None:
                self._stop(handoff, Ending(sequence.status, sequence.reason or ""))
        elif sequence.status == "completed" and sequence is handoff.destination.sequence:
            self._end_with_tokens(handoff.record, sequence, worker, "completed")

    def _take_notices(self, rank: EngineCore) -> None:
        assert isinstance(rank, PollingCore)
        for kind, sequence, message in rank.take_notices():
            side: Side = sequence.owner
            handoff = side.handoff
            if message is not None:
                self._send(handoff.destination if side is handoff.source else handoff.source, message)
            elif kind == "reserved":
                handoff.milestones.destination_reserved_ms = self.now
                if self._recorder:
                    self._recorder.reserved(self.now, rank, sequence)
            elif kind == "start_transfer":
                self._start_transfer(handoff)
            elif kind == "activated":
                handoff.milestones.destination_activated_ms = self.now
                self._record("destination_activated", side)
                self._side_is_over(side)
            elif not side.is_over:
                self._freed(side)
            elif not self._has_faults and handoff.record.status == "completed" and side is handoff.destination:
                self._forget(handoff)

    def _forget(self, handoff: PeerHandoff) -> None:
        """Once both sides of a handoff that went well are freed, neither says any more of it."""
        if handoff.milestones.source_released_ms is not None:
            handoff.dissolve()

    def _freed(self, side: Side) -> None:
        handoff = side.handoff
        if side is handoff.destination:
            self._record("destination_canceled", side)
            self._stop_transfer(handoff)
            if handoff.milestones.transfer_started_ms is not None:
                self._refuse_kv(handoff)
        elif handoff.is_transferred:
            handoff.milestones.source_released_ms = self.now
            self._record("source_released", side)
        else:
            self._record("source_canceled", side)
        self._side_is_over(side)

    def _side_is_over(self, side: Side) -> None:
        handoff = side.handoff
        if side.is_over:
            return
        side.is_over = True
        if handoff.source.is_over and handoff.destination.is_over:
            if self._recorder:
                outcome = "canceled" if handoff.milestones.destination_activated_ms is None else "success"
                self._recorder.add(self.now, "handoff_completed", side.sequence.id, outcome=outcome)
            self._sources.left(side.sequence.id, self.now)

    def _record(self, kind: str, side: Side) -> None:
        if self._recorder and side.worker:
            self._recorder.at(self.now, kind, side.sequence.id, side.worker.ranks[0])

    def _record_of(self, sequence: Sequence) -> Record:
        return _handoff_of(sequence).record

    # The wire

    def _delay_ms(self, handoff: PeerHandoff, message: str) -> float:
        return (self._has_faults and self._plan.at_message(handoff.source.sequence.id, message).delay_ms) or 0.0

    def _send(self, to: Side, message: Message) -> None:
        copies, delay_ms = 1, 0.0
        if self._has_faults:
            delivery = self._plan.at_message(to.sequence.id, message)
            copies, delay_ms = delivery.copies, delivery.delay_ms or 0.0
        for _ in range(copies):
            self._agenda.add(self.now + delay_ms, partial(self._hand_to, to, message))

    def _hand_to(self, side: Side, message: Message) -> None:
        if side.worker is None:
            side.early_mail.append(message)
        elif self._workers.get(side.worker.order) is side.worker:
            self._reach(side.worker).receive(message, side.sequence)

    def _start_transfer(self, handoff: PeerHandoff) -> None:
        milestones, sequence = handoff.milestones, handoff.destination.sequence
        tokens = self._cost.tokens(sequence.prompt_length, sequence.missing_tokens)
        duration = self._cost.duration_ms(tokens)
        milestones.transfer_started_ms = self.now
        milestones.transfer_tokens, milestones.transfer_duration_ms = tokens, duration
        if self._recorder:
            self._recorder.add(self.now, "transfer_started", sequence.id, tokens=tokens, duration_ms=duration)
        if not (handoff.is_broken or handoff.destination.is_over):
            delay_ms = self._delay_ms(handoff, "kv")
            source, destination = handoff.source.worker, handoff.destination.worker
            if source and destination and self._cost.loads_links(tokens):
                on_end = partial(self._end_transfer_after, handoff, delay_ms)
                self._links.start(handoff, source.id, destination.id, duration, self.now, on_end)
            else:
                self._agenda.add(self.now + (duration + delay_ms), partial(self._end_transfer, handoff), handoff)
        else:
            self._refuse_kv(handoff)

    def _end_transfer_after(self, handoff: PeerHandoff, delay_ms: float) -> None:
        if delay_ms:
            self._agenda.add(self.now + delay_ms, partial(self._end_transfer, handoff), handoff)
        else:
            self._end_transfer(handoff)

    def _stop_transfer(self, handoff: PeerHandoff) -> None:
        self._links.stop(handoff, self.now)
        self._agenda.withdraw(handoff)

    def _refuse_kv(self, handoff: PeerHandoff) -> None:
        """A source that sends by itself finds that its destination has gone, even if it was never told."""
        if not self._source_first:
            self._break_wire(handoff)

    def _end_transfer(self, handoff: PeerHandoff) -> None:
        handoff.is_transferred = True
        handoff.milestones.end_transfer(self.now)
        if self._recorder:
            self._recorder.add(self.now, "transfer_completed", handoff.source.sequence.id)
        source = handoff.source
        if source.worker and _core(source.worker).polling.sends_kv_of(source.sequence):
            self._hand_to(handoff.destination, "kv")
        self._send(handoff.source, "transfer_completed")

    def _break_wire(self, handoff: PeerHandoff) -> None:
        if not (handoff.is_transferred or handoff.is_broken):
            handoff.is_broken = True
            self._stop_transfer(handoff)
            self._hand_to(handoff.source, "failed")
            self._hand_to(handoff.destination, "failed")

    # Faults

    def _record_fault(self, fault: Fault) -> None:
        if self._recorder:
            self._recorder.fault(self.now, fault)

    def _inject(self, fault: StopFault | Kill) -> None:
        handoff = self._handoffs[fault.request]
        if isinstance(fault, Kill):
            if worker := (handoff.source if fault.pool == "prefill" else handoff.destination).worker:
                self._plan.fire(fault)
                self._kill(self._workers[worker.order])
        elif fault.kind == "cancel":
            self._plan.fire(fault)
            self._stop(handoff, ENDINGS["cancel"], fault.pool)
        elif not handoff.is_transferred:
            self._plan.fire(fault)
            self._break_wire(handoff)

    def _kill(self, worker: Worker) -> None:
        role = worker.ranks[0].role
        sides = [h.source if role == "prefill" else h.destination for h in self._handoffs.values()]
        self.replace_worker(self.pools[role == "decode"], worker)
        self._agenda.withdraw(worker)
        for side in (side for side in sides if side.worker is worker):
            handoff = side.handoff
            # Once the source has answered, only the wire can tell that it is gone.
            if handoff.record.status is None and (role == "decode" or handoff.milestones.source_held_ms is None):
                self._stop(handoff, worker_died(role, worker.id))
            self._break_wire(handoff)
            self._side_is_over(side)
        self._placers[role == "decode"].topology_settled(self.now)
