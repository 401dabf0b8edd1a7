"""The frontend of a run whose handoffs have a coordinator."""

from collections import deque
from collections.abc import Collection

from harness.events.log import Event
from harness.handoff.faults import worker_died
from harness.targets.live.control import Disconnect, GiveUp, Idle, KillWorker, Report, Waiting
from harness.targets.live.dispatch import Dispatcher
from harness.targets.live.fleet import POLL_MS, Fleet, WorkerHandle
from harness.targets.live.frontend import Frontend
from harness.targets.live.io_loop import IoLoop
from harness.targets.live.journal import InFlightRequest, Journal
from harness.targets.live.relay import Relays
from harness.workload.prompts import Route
from harness.workload.request import Request, Scenario


class CoordinatedFrontend(Frontend):
    def __init__(self, scenario: Scenario, loop: IoLoop, fleet: Fleet, timeout_s: float | None) -> None:
        super().__init__(scenario, loop, fleet, timeout_s)
        spec = scenario.spec
        self._relays = Relays(loop, spec.faults, self._recorder, self._watchdog.progress)
        self._to_kill: deque[WorkerHandle] = deque()
        """Workers to kill once this turn of the loop is over."""
        self._dispatcher = Dispatcher(spec, fleet, self._relays, loop, self._recorder, self._refuse)
        self._journal = Journal(spec, self._recorder.events, self._ended, self._dispatcher.cleaned_up)

    @property
    def _unfinished(self) -> Collection[str]:
        return self._journal.flights

    def _serve(self) -> str | None:
        loop, releaser, flights = self._loop, self._releaser, self._journal.flights
        while True:
            if not flights:
                self._watchdog.progress()
            self._release_due()
            more_to_come = not releaser.exhausted and releaser.next_ms <= self._limit_ms
            if not (flights or more_to_come) or loop.now() > self._limit_ms:
                return None
            if self._watchdog.expired():
                return self._no_progress()
            loop.turn(min(min(releaser.next_ms, self._limit_ms) - loop.now(), POLL_MS))
            while self._to_kill:
                self._kill(self._to_kill.popleft())
            self._relays.poll()
            self._dispatcher.poll()

    def _kill(self, worker: WorkerHandle) -> None:
        if worker.gone:
            return  # Two faults were after it at once.
        self._dispatcher.worker_dying(worker)
        died_ms = self._fleet.replace(worker)
        reason = worker_died(worker.setup.pool.name, worker.setup.worker_id).reason
        for flight in self._journal.flights_on(worker):
            # A source that is still alone has no connection whose loss would tell it.
            self._dispatcher.send_second_half(flight.handoff_id)
            flight.workers["prefill"].channel.send(GiveUp(flight.handoff_id, reason))
        self._journal.record_death(worker, died_ms, reason)
        self._dispatcher.worker_replaced(worker)
        self._watchdog.progress()

    def _send(self, request: Request, route: Route) -> None:
        flight = self._journal.flights[request.id] = InFlightRequest(request, 2, route=route)
        self._dispatcher.send(flight)

    def _refuse(self, flight: InFlightRequest, reason: str) -> None:
        self._journal.refuse(flight, self._loop.now(), reason)

    def _take_report(self, worker: WorkerHandle, report: Report) -> None:
        if report.busy_until_ms is not None:
            self._watchdog.progress(report.busy_until_ms)
        self._dispatcher.hear(worker, report)
        for notice in report.notices:
            if isinstance(notice, Waiting):
                self._dispatcher.send_second_half(notice.handoff_id)
            elif isinstance(notice, KillWorker):
                self._to_kill.append(self._journal.flights[notice.request].workers[notice.pool])
            elif isinstance(notice, Idle | Disconnect):
                self._relays.hear(notice)
        self._journal.take(report.events)

    def _ended(self, request: Request, terminal: Event) -> None:
        self._watchdog.progress()
        self._dispatcher.ended(request.id)
        self._last_end_ms = terminal["t_ms"]
        self._releaser.ended(request, terminal["t_ms"], terminal["status"], terminal["output_length"])
