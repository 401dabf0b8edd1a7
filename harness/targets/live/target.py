"""The `live` target."""

import logging
import os
from collections import deque
from contextlib import ExitStack, closing
from math import inf

from harness.engine.core import make_ranks
from harness.engine.scheduler import ReportOptions
from harness.engine.timing import make_timing
from harness.errors import TargetError, UnsupportedError
from harness.events.log import FIELDS, Event, EventLog
from harness.handoff.faults import worker_died
from harness.replayer.header import full_observation, make_header, time_limit
from harness.replayer.recorder import Recorder
from harness.spec.replay import Disaggregated, ReplaySpec
from harness.targets.base import TargetOptions
from harness.targets.live.control import CacheChanged, GiveUp, KillWorker, Report, Waiting
from harness.targets.live.dispatch import Dispatcher
from harness.targets.live.fleet import LOOK_EVERY_MS, Fleet, Member, Watchdog
from harness.targets.live.io_loop import IoLoop
from harness.targets.live.journal import InFlightRequest, Journal
from harness.targets.live.relay import Relays
from harness.workload.prompts import PromptTree, to_path
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario

# One live run, seen from the calling process: requests go out on the real clock, and events come back.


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
        self._doomed: deque[Member] = deque()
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
        """Until everything is done or the time limit has come. False if the run stalls before that."""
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
            loop.turn(min(min(releaser.next_ms, self._limit_ms) - loop.now(), LOOK_EVERY_MS))
            while self._doomed:
                self._kill(self._doomed.popleft())
            self._relays.tend()
            self._dispatcher.tend()

    def _kill(self, worker: Member) -> None:
        if worker.gone:
            return  # Two faults were after it at once.
        self._dispatcher.worker_dying(worker)
        died_ms = self._fleet.replace(worker)
        reason = worker_died(worker.setup.pool.name, worker.setup.worker_id).reason
        for flight in self._journal.flights_on(worker):
            # A source that is still alone has no connection whose loss would tell it.
            self._dispatcher.send_second_half(flight.handoff_id)
            flight.workers["prefill"].channel.send(GiveUp(flight.handoff_id, reason))
        self._journal.write_off(worker, died_ms, reason)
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

    def _take_report(self, worker: Member, report: Report) -> None:
        if report.busy_until_ms is not None:
            self._watchdog.progress(report.busy_until_ms)
        self._dispatcher.hear(worker, report)
        for notice in report.notices:
            if isinstance(notice, Waiting):
                self._dispatcher.send_second_half(notice.handoff_id)
            elif isinstance(notice, KillWorker):
                self._doomed.append(self._journal.flights[notice.request].workers[notice.pool])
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


MAX_PROCESSES = 256
_LONG_RUN_MS = 120_000

_log = logging.getLogger("harness")


class LiveTarget:
    def __init__(self, options: TargetOptions | None = None) -> None:
        self._options = options or TargetOptions()

    def run(self, scenario: Scenario) -> EventLog:
        _refuse_unsupported(scenario.spec)
        _warn_if_long(scenario)
        # Only now, as these modules need a POSIX system.
        from harness.targets.live.fleet import Fleet
        from harness.targets.live.io_loop import IoLoop

        try:
            with closing(IoLoop()) as loop, ExitStack() as cleanup:
                fleet = Fleet(loop, cleanup)
                events = Frontend(scenario, loop, fleet, self._options.timeout_s).run()
        except OSError as error:
            raise TargetError(f"the live target could not run on this host: {error}") from error
        observes = full_observation(scenario.spec)
        if "queued" in observes:
            observes["router_heard"] = list(FIELDS["router_heard"])
        return EventLog(make_header(scenario, "live", "real", observes) | {"lateness_ms": fleet.lateness_ms}, events)


def _refuse_unsupported(spec: ReplaySpec) -> None:
    if not hasattr(os, "fork"):
        raise TargetError("the live target needs Linux or macOS")
    if spec.adapters.scaling.provider != "none":
        raise UnsupportedError("the live target cannot scale: it starts all its workers before the first request")
    workers = sum(pool.workers.initial_workers for pool in spec.pools)
    if workers > MAX_PROCESSES:
        raise UnsupportedError(
            f"the live target starts a process for each worker, at most {MAX_PROCESSES}, and this spec has {workers}"
        )
    for pool in spec.pools:
        # What the engine refuses is bad input here, but would be a crash inside a worker.
        make_ranks(pool, 0, make_timing(pool.rank), ReportOptions())


def _warn_if_long(scenario: Scenario) -> None:
    spec = scenario.spec
    span_ms = max((request.arrival_ms for request in scenario.requests), default=0.0)
    if spec.max_sim_time_ms is not None:
        span_ms = min(span_ms, spec.max_sim_time_ms)
    if spec.max_in_flight is None and span_ms >= _LONG_RUN_MS:
        _log.warning(
            "The live target runs in real time, and these arrivals span %.0f minutes. "
            "--arrival-speedup-ratio shortens that.",
            span_ms / 60_000,
        )
