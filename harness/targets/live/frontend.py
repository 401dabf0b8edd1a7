"""One live run, seen from the calling process: requests go out on the real clock, and events come back."""

from collections import deque
from math import inf

from harness.events.log import Event
from harness.handoff.faults import worker_died
from harness.replayer.header import time_limit
from harness.replayer.recorder import Recorder
from harness.spec.replay import Disaggregated
from harness.targets.live.control import CacheChanged, GiveUp, KillWorker, Report, Waiting
from harness.targets.live.dispatch import Dispatcher
from harness.targets.live.fleet import POLL_MS, Fleet, Watchdog, WorkerHandle
from harness.targets.live.io_loop import IoLoop
from harness.targets.live.journal import InFlightRequest, Journal
from harness.targets.live.relay import Relays
from harness.workload.prompts import PromptTree, to_path
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario

_LONGEST_BURST = 256
"""Arrivals in one turn of the loop. Beyond that the workers get their jobs, and are heard, before we go on."""


class Frontend:
    def __init__(self, scenario: Scenario, loop: IoLoop, fleet: Fleet, timeout_s: float | None) -> None:
        spec = self._spec = scenario.spec
        self._loop, self._fleet, self._timeout_s = loop, fleet, timeout_s
        self._limit_ms = inf if spec.max_sim_time_ms is None else spec.max_sim_time_ms
        self._block_size = spec.pools[0].rank.block_tokens
        self._releaser = release_of(scenario)
        self._last_end_ms = 0.0
        self._prompts = PromptTree(scenario)
        self._recorder = Recorder(spec.capture)
        self._watchdog = Watchdog(loop, timeout_s)
        self._relays = Relays(loop, spec.faults, self._recorder, self._watchdog.progress)
        self._to_kill: deque[WorkerHandle] = deque()
        """Workers to kill once this turn of the loop is over."""
        self._dispatcher = Dispatcher(spec, fleet, self._relays, loop, self._recorder, self._refuse)
        self._journal = Journal(spec, self._recorder.events, self._ended, self._dispatcher.cleaned_up)

    def run(self) -> list[Event]:
        self._fleet.start(self._spec, self._take_report)
        self._watchdog.progress()
        if not self._serve():
            return self._stalled(f"no worker made progress for {self._watchdog.limit_s:g} s")
        if silent := self._fleet.stop(self._timeout_s):
            return self._stalled(f"at the end of the run there was no answer from {', '.join(silent)}")
        events = self._journal.merged()
        last_ms = events[-1]["t_ms"] if events else 0.0
        if self._journal.flights or not self._releaser.exhausted or last_ms > self._limit_ms:
            return self._cut(events)
        return events + [{**final, "t_ms": last_ms} for final in self._fleet.finals]

    def _serve(self) -> bool:
        """Run until everything is done or the time limit has come. Return False if the run stalls before that."""
        loop, releaser, flights = self._loop, self._releaser, self._journal.flights
        while True:
            if not flights:
                self._watchdog.progress()
            self._release_due()
            more_to_come = not releaser.exhausted and releaser.next_ms <= self._limit_ms
            if not (flights or more_to_come) or loop.now() > self._limit_ms:
                return True
            if self._watchdog.expired():
                return False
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

    def _release_due(self) -> None:
        halves = 2 if isinstance(self._spec.topology, Disaggregated) else 0
        for _ in range(_LONGEST_BURST):
            now = self._loop.now()
            if not self._releaser.next_ms <= now <= self._limit_ms:
                return
            # One that waited for a place or for another's end is due only since then.
            self._loop.note_lateness(now - max(self._releaser.next_ms, self._last_end_ms))
            request = self._releaser.pop(now)
            route = self._prompts.add(request)
            self._recorder.arrived(now, request, to_path(route, self._block_size), self._block_size)
            flight = self._journal.flights[request.id] = InFlightRequest(request, halves, route=route)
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
            elif not isinstance(notice, CacheChanged):
                self._relays.hear(notice)
        self._journal.take(report.events)

    def _ended(self, request: Request, terminal: Event) -> None:
        self._watchdog.progress()
        self._dispatcher.ended(request.id)
        self._last_end_ms = terminal["t_ms"]
        self._releaser.ended(request, terminal["t_ms"], terminal["status"], terminal["output_length"])

    def _cut(self, events: list[Event]) -> list[Event]:
        kept = self._within_limit(events)
        return [*kept, time_limit(self._limit_ms, kept[-1]["t_ms"] if kept else 0.0)]

    def _stalled(self, reason: str) -> list[Event]:
        now = min(self._loop.now(), self._limit_ms)
        stalled = {"t_ms": now, "kind": "stalled", "requests": list(self._journal.flights), "reason": reason}
        return [*self._within_limit(self._journal.merged()), stalled]

    def _within_limit(self, events: list[Event]) -> list[Event]:
        return [event for event in events if event["t_ms"] <= self._limit_ms]
