"""Faults that fire after an event of the log, and the aggregated replay that has them."""

from collections.abc import Callable
from functools import partial

from harness.engine.core import EngineCore
from harness.engine.polling import PollingCore
from harness.engine.sequence import Sequence
from harness.events.log import Event
from harness.handoff.faults import ENDINGS, FaultPlan, worker_died
from harness.replayer.agenda import Agenda
from harness.replayer.aggregated import AggregatedLoop
from harness.replayer.loop import Progress
from harness.replayer.recorder import Recorder
from harness.replayer.worker import Worker
from harness.report.result import Record
from harness.routing.policies import Policies
from harness.spec.faults import Kill, StopFault
from harness.workload.request import Scenario


def watch_log(recorder: Recorder, plan: FaultPlan, agenda: Agenda, inject: Callable[[StopFault | Kill], None]) -> None:
    """Put each fault on the agenda when its event is recorded, and take it off if its request ends first."""

    def on_event(event: Event) -> None:
        request = event.get("request", "")
        for fault in plan.armed_by(request, event["kind"]):
            agenda.add(event["t_ms"] + fault.delay_ms, partial(inject, fault), fault)
        if event["kind"] == "terminal":
            for pending in plan.disarm(request):
                agenda.withdraw(pending)

    recorder.on_event = on_event


class FaultyAggregatedLoop(AggregatedLoop):
    def __init__(self, scenario: Scenario, policies: Policies, recorder: Recorder, progress: Progress | None) -> None:
        super().__init__(scenario, policies, recorder, progress)
        self._log = recorder
        self._plan = FaultPlan(scenario.spec.faults, lambda fault: recorder.fault(self.now, fault))
        self._unfinished: dict[str, Record] = {}
        self._places: dict[str, tuple[Sequence, Worker, EngineCore]] = {}
        self._late_cancels: list[tuple[Sequence, Worker, EngineCore]] = []
        """Those that must wait for the end of a pass."""
        watch_log(recorder, self._plan, self._agenda, self._inject)

    def run(self) -> None:
        super().run()
        self.warnings += self._plan.warnings()

    def _before_passes(self) -> None:
        self._agenda.run_due(self.now)
        super()._before_passes()
        self._agenda.run_due(self.now)

    def _place(self, sequence: Sequence) -> None:
        self._unfinished[sequence.id] = sequence.owner
        super()._place(sequence)

    def _submit(self, sequence: Sequence, worker: Worker, rank: EngineCore) -> None:
        self._places[sequence.id] = (sequence, worker, rank)
        super()._submit(sequence, worker, rank)

    def _deliver(self, worker: Worker) -> None:
        super()._deliver(worker)
        late, self._late_cancels = self._late_cancels, []
        for place in late:
            self._abort(*place)

    def _inject(self, fault: StopFault | Kill) -> None:
        place = self._places.get(fault.request)
        if isinstance(fault, StopFault):
            self._plan.fire(fault)
            self._cancel(fault.request)
        elif place:
            self._plan.fire(fault)
            self._kill(place[1])

    def _cancel(self, request: str) -> None:
        record, ending = self._unfinished[request], ENDINGS["cancel"]
        if place := self._places.get(request):
            self.stop_with_delivered(record, place[0], place[1], ending)
            self._abort(*place)
            self._placer.left(request, self.now)
        else:
            self._placer.withdraw(request)
            self.end_request(record, ending.status, ending.reason)

    def _abort(self, sequence: Sequence, worker: Worker, rank: EngineCore) -> None:
        if isinstance(rank, PollingCore):
            rank.receive("abort", sequence)
        elif worker.in_pass:
            self._late_cancels.append((sequence, worker, rank))
        elif (effects := rank.cancel(sequence)) is not None:
            self._show_kv(rank, effects.kv)
            self._log.kv(self.now, rank, effects.kv)
        self._wake(worker)

    def _kill(self, worker: Worker) -> None:
        victims = [sequence for sequence, place, _ in self._places.values() if place is worker]
        self._late_cancels = [place for place in self._late_cancels if place[1] is not worker]
        self.replace_worker(self.pools[0], worker)
        for sequence in victims:
            self.stop_with_delivered(sequence.owner, sequence, worker, worker_died("agg", worker.id))
            self._placer.left(sequence.id, self.now)
        self._placer.topology_settled(self.now)
