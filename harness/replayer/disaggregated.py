"""Offline replay with a handoff: it carries out the coordinators' actions, and reports back outcomes and facts."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Final

from harness.engine.batch import Pass
from harness.engine.core import Effects, EngineCore
from harness.engine.sequence import KvEvent, Sequence, State, Status
from harness.handoff.coordinator import Coordinator, Issued
from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase
from harness.handoff.transfer import TransferCost
from harness.replayer.loop import BEFORE_PASSES, TRANSFERS, Loop, Progress
from harness.replayer.placer import Placer
from harness.replayer.recorder import Recorder
from harness.replayer.worker import Worker
from harness.report.result import HandoffRecord, Record
from harness.routing.policies import Policies
from harness.workload.prompts import to_path
from harness.workload.request import Request, Scenario


class Handoff:
    """One request on its way through both pools."""

    __slots__ = (
        "coordinator", "decode", "decode_rank", "destination", "milestones", "number", "prefill", "prefill_rank",
        "record", "source",
    )  # fmt: skip

    source: Sequence
    destination: Sequence
    prefill_rank: EngineCore
    decode_rank: EngineCore
    """Each is set with its worker."""

    def __init__(self, record: Record, number: int, order: Order) -> None:
        self.record = record
        self.number = number
        """In order of arrival."""
        self.milestones = record.handoff = HandoffRecord()
        self.coordinator = Coordinator(order)
        self.prefill: Worker | None = None
        self.decode: Worker | None = None

    def rank_of(self, side: Sequence) -> EngineCore:
        return self.prefill_rank if side is self.source else self.decode_rank


Task = tuple[Handoff, int, Action]

_ON_SOURCE: Final = frozenset({Action.RELEASE_SOURCE, Action.CANCEL_SOURCE})
_ON_DESTINATION: Final = frozenset({Action.ACTIVATE_DESTINATION, Action.CANCEL_DESTINATION})


class DisaggregatedLoop(Loop):
    __slots__ = (
        "_cost", "_decode_pool", "_destinations", "_handlers", "_order", "_prefill_pool", "_set_aside",
        "_sources", "_transfer_ends",
    )  # fmt: skip

    def __init__(
        self, scenario: Scenario, policies: Policies, recorder: Recorder | None, progress: Progress | None
    ) -> None:
        super().__init__(scenario, policies, recorder, progress)
        self._prefill_pool, self._decode_pool = self.pools
        self._sources = Placer(self._prefill_pool, recorder, self._submit_to, self._refuse, self._retry)
        self._destinations = Placer(self._decode_pool, recorder, self._reserve_on, self._refuse, self._retry)
        self._placers += (self._sources, self._destinations)
        self._order = Order.of(scenario.spec.pools[0].rank.rule_set)
        self._cost = TransferCost.of(scenario.spec)
        self._set_aside: defaultdict[EngineCore, list[Task]] = defaultdict(list)
        """Actions that cannot reach their rank until its worker's pass ends."""
        self._transfer_ends: set[float] = set()
        self._handlers: dict[Action, Callable[[Handoff, int], None]] = {
            Action.SUBMIT_PREFILL: self.submit_prefill,
            Action.RESERVE_DESTINATION: self.reserve_destination,
            Action.START_TRANSFER: self.start_transfer,
            Action.ACTIVATE_DESTINATION: self.activate_destination,
            Action.RELEASE_SOURCE: self.release_source,
            Action.CANCEL_SOURCE: self.cancel_source,
            Action.CANCEL_DESTINATION: self.cancel_destination,
            Action.COMPLETE: self.complete_handoff,
        }

    # A round

    def _before_passes(self) -> None:
        if self.now in self._transfer_ends:
            self._transfer_ends.remove(self.now)
            self._expose_pass_ends()
        # Each kind of event is taken only while it is in front; the rest waits for the next round.
        while worker := self._take_due(Worker):
            self._deliver(worker)
        if self.scaler:
            self._finish_starting(self.scaler)
        while handoff := self._take_due(Handoff):
            self._transfer_completed(handoff)
        if not self._ties_by_kind:
            self._let_arrive()
        while self._tasks:
            self.carry_out(self._tasks.popleft())
        if self._ties_by_kind:
            self._let_arrive()  # Their first actions wait for the next round, and so miss the passes of this one.

    def _let_arrive(self) -> None:
        while self._releaser.next_ms <= self.now:
            self._arrive(self._releaser.pop())

    def _expose_pass_ends(self) -> None:
        """A pass that ends together with a transfer decides which round sees that, so it must stand in the queue."""
        for worker in self._decode_pool.workers.values():
            if worker.fast_forwarding and worker.last_skipped_end(self.now) == self.now:
                self._cut_fast_forward(worker)

    def _arrive(self, request: Request) -> None:
        record = self._open_record(request)
        handoff = Handoff(record, self.arrivals, self._order)
        route, shared = self._prompts.add(request), bool(request.output_token_ids)
        source_path = destination_path = to_path(route, self._prefill_pool.block_size)
        if self._decode_pool.block_size != self._prefill_pool.block_size:
            destination_path = to_path(route, self._decode_pool.block_size)
        prompt, output = request.input_length, request.output_length
        handoff.source = Sequence(request.id, prompt, min(output, 1), source_path, shared, handoff)
        handoff.destination = Sequence(request.id, prompt, output, destination_path, shared, handoff)
        if self._recorder:
            self._recorder.arrived(self.now, request, source_path, self._prefill_pool.block_size)
        self.begin_handoff(handoff)

    def begin_handoff(self, handoff: Handoff) -> None:
        self._enqueue(handoff, handoff.coordinator.start())

    def _deliver(self, worker: Worker) -> None:
        results = self._finish_pass(worker)
        for rank in worker.ranks:
            if rank in self._set_aside:
                self._tasks += self._set_aside.pop(rank)
            for busy, result in results:
                if busy is rank:
                    self._deliver_from(worker, rank, result)
            self.report_reservation(rank, rank.end_pass())
        self._woken.add(worker.order)

    def _deliver_from(self, worker: Worker, rank: EngineCore, result: Pass) -> None:
        if self._recorder:
            self._recorder.pass_ended(self.now, rank, result, worker.passes - 1)
        if result.kv:
            self._show_kv(rank, result.kv)
        for sequence in result.outputs:
            # As in Dynamo, a rejected prompt counts towards the router's load until its handoff is complete.
            if rank.role == "prefill" and sequence.status != "rejected":
                self._sources.prefill_completed(sequence.id, self.now)
            if sequence.status is None or sequence.state == State.HELD:
                continue
            handoff: Handoff = sequence.owner
            if sequence is handoff.destination:
                self._end_with_tokens(handoff.record, sequence, worker, sequence.status)
            else:
                self.end_request(handoff.record, sequence.status, sequence.reason)
                self.report_fact(handoff, Fact.FAILED)
        for sequence in result.outputs:
            if sequence.state == State.HELD:
                handoff = sequence.owner
                handoff.milestones.source_held_ms = self.now
                self.report_fact(handoff, Fact.SOURCE_HELD)

    def _on_empty_pass(self, worker: Worker) -> bool:
        reserved = False
        for rank in worker.ranks:
            effects = rank.idle()
            self.report_reservation(rank, effects)
            reserved = reserved or effects.reserved is not None
        if reserved and self.scaler:
            self.scaler.only_reserved(worker, self.now)
        return reserved or any(rank.scheduler.tries_again() for rank in worker.ranks)

    def report_reservation(self, rank: EngineCore, effects: Effects) -> None:
        if effects.reserved is not None:
            self._show_changes(rank, effects.evicted)
            self._reserved(rank, effects.reserved)

    def _reserved(self, rank: EngineCore, sequence: Sequence) -> None:
        sequence.owner.milestones.destination_reserved_ms = self.now
        if self._recorder:
            self._recorder.reserved(self.now, rank, sequence)
        self.report_fact(sequence.owner, Fact.DESTINATION_RESERVED)

    def _show_changes(self, rank: EngineCore, events: list[KvEvent]) -> None:
        """What an action does to a cache is visible at once."""
        if events:
            self._show_kv(rank, events)
            if self._recorder:
                self._recorder.kv(self.now, rank, events)

    def end_request(self, record: Record, status: Status, reason: str | None) -> None:
        super().end_request(record, status, reason)
        self._destinations.left(record.request.id, self.now)

    def _record_of(self, sequence: Sequence) -> Record:
        record: Record = sequence.owner.record
        return record

    # Talking to a coordinator

    def _enqueue(self, handoff: Handoff, issued: Issued) -> None:
        for number, action in issued:
            self._tasks.append((handoff, number, action))

    def report_fact(self, handoff: Handoff, fact: Fact) -> None:
        self._enqueue(handoff, handoff.coordinator.on_fact(fact))

    def report_outcome(self, handoff: Handoff, number: int, outcome: Outcome) -> None:
        self._enqueue(handoff, handoff.coordinator.on_outcome(number, outcome))

    def carry_out(self, task: Any) -> None:
        """It is a `Task`, unless a subclass has queued other things, which it then carries out itself."""
        ordered: Task = task
        handoff, number, action = ordered
        worker = handoff.prefill if action in _ON_SOURCE else handoff.decode if action in _ON_DESTINATION else None
        if worker is not None and worker.fast_forwarding:
            self._interrupt(worker)
        if worker is not None and worker.in_pass:
            self._set_aside[handoff.prefill_rank if action in _ON_SOURCE else handoff.decode_rank].append(task)
        else:
            self._handlers[action](handoff, number)

    def _changed(self, kind: str, handoff: Handoff, worker: Worker, rank: EngineCore, kv: list[KvEvent]) -> None:
        if self._recorder:
            self._recorder.at(self.now, kind, handoff.source.id, rank)
        self._show_changes(rank, kv)
        self._wake(worker)

    # Actions

    def submit_prefill(self, handoff: Handoff, number: int) -> None:
        self._sources.place(handoff.record, handoff.source.path, (handoff, number), self.now)

    def _retry(self, asked: tuple[Handoff, int]) -> None:
        handoff, number = asked
        self._tasks.append((handoff, number, handoff.coordinator.actions[number]))

    def _refuse(self, asked: tuple[Handoff, int], reason: str) -> None:
        self.end_request(asked[0].record, "rejected", reason)
        self.report_outcome(*asked, Outcome.FAILED)

    def _submit_to(self, asked: tuple[Handoff, int], worker: Worker, rank: EngineCore) -> None:
        handoff, number = asked
        handoff.prefill, handoff.prefill_rank, handoff.milestones.prefill_worker = worker, rank, rank.id
        rank.add(handoff.source)
        self._wake(worker)
        self.report_outcome(handoff, number, Outcome.SUBMITTED)

    def reserve_destination(self, handoff: Handoff, number: int) -> None:
        self._destinations.place(handoff.record, handoff.destination.path, (handoff, number), self.now)

    def _reserve_on(self, asked: tuple[Handoff, int], worker: Worker, rank: EngineCore) -> None:
        handoff, number = asked
        if worker.fast_forwarding:
            self._interrupt(worker)
        if (effects := rank.add_handoff(handoff.destination, in_pass=worker.in_pass)) is None:
            self.end_request(handoff.record, "failed", handoff.destination.reason)
            self.report_outcome(handoff, number, Outcome.FAILED)
            return
        self._accepted(handoff, worker, rank)
        self.report_outcome(handoff, number, Outcome.ACCEPTED)
        self.report_reservation(rank, effects)

    def _accepted(self, handoff: Handoff, worker: Worker, rank: EngineCore) -> None:
        handoff.decode, handoff.decode_rank, handoff.milestones.decode_worker = worker, rank, rank.id
        self._changed("destination_accepted", handoff, worker, rank, [])

    def start_transfer(self, handoff: Handoff, number: int) -> None:
        milestones = handoff.milestones
        tokens = self._cost.tokens(handoff.source.prompt_length, handoff.destination.missing_tokens)
        duration = self._cost.duration_ms(tokens)
        milestones.transfer_started_ms = self.now
        milestones.transfer_tokens, milestones.transfer_duration_ms = tokens, duration
        if self._recorder:
            self._recorder.add(self.now, "transfer_started", handoff.source.id, tokens=tokens, duration_ms=duration)
        if duration and self._ties_by_kind:
            self.schedule_event(handoff, self.now + duration, TRANSFERS, 0, handoff.number)
        elif duration:
            self.schedule_event(handoff, self.now + duration, self.now, self._round, BEFORE_PASSES)
            self._transfer_ends.add(self.now + duration)
        self.report_outcome(handoff, number, Outcome.SCHEDULED)
        if not duration:
            self._transfer_completed(handoff)

    def _transfer_completed(self, handoff: Handoff) -> None:
        if self._recorder:
            self._recorder.add(self.now, "transfer_completed", handoff.source.id)
        self.report_fact(handoff, Fact.TRANSFER_COMPLETED)

    def activate_destination(self, handoff: Handoff, number: int) -> None:
        worker = handoff.decode
        if worker is None or (effects := handoff.decode_rank.activate(handoff.destination)) is None:
            self.report_outcome(handoff, number, Outcome.FAILED)
            return
        handoff.milestones.destination_activated_ms = self.now
        self._changed("destination_activated", handoff, worker, handoff.decode_rank, effects.kv)
        self.report_outcome(handoff, number, Outcome.APPLIED)
        self.report_reservation(handoff.decode_rank, effects)

    def release_source(self, handoff: Handoff, number: int) -> None:
        worker = handoff.prefill
        if worker is None or (effects := handoff.prefill_rank.release(handoff.source)) is None:
            self.report_outcome(handoff, number, Outcome.NOOP)
            return
        handoff.milestones.source_released_ms = self.now
        self._changed("source_released", handoff, worker, handoff.prefill_rank, effects.kv)
        self.report_outcome(handoff, number, Outcome.APPLIED)

    def cancel_source(self, handoff: Handoff, number: int) -> None:
        self._sources.withdraw(handoff.source.id)
        self._cancel(handoff, number, handoff.prefill, handoff.source, "source_canceled")

    def cancel_destination(self, handoff: Handoff, number: int) -> None:
        self._destinations.withdraw(handoff.source.id)
        self._cancel(handoff, number, handoff.decode, handoff.destination, "destination_canceled")

    def _cancel(self, handoff: Handoff, number: int, worker: Worker | None, sequence: Sequence, kind: str) -> None:
        if worker is None or (effects := (rank := handoff.rank_of(sequence)).cancel(sequence)) is None:
            self.report_outcome(handoff, number, Outcome.NOOP)
            return
        self._changed(kind, handoff, worker, rank, effects.kv)
        self.report_outcome(handoff, number, Outcome.APPLIED)
        self.report_reservation(rank, effects)

    def complete_handoff(self, handoff: Handoff, number: int) -> None:
        if self._recorder:
            outcome = "success" if handoff.coordinator.phase is Phase.SUCCEEDED else "canceled"
            self._recorder.add(self.now, "handoff_completed", handoff.source.id, outcome=outcome)
        self._sources.left(handoff.source.id, self.now)
