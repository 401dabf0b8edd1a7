"""One live run, seen from the calling process: requests go out on the real clock, and events come back."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from math import inf

from harness.events.log import Event
from harness.replayer.header import time_limit
from harness.replayer.recorder import Recorder
from harness.targets.live.control import Report
from harness.targets.live.fleet import Fleet, Watchdog, WorkerHandle
from harness.targets.live.io_loop import IoLoop
from harness.targets.live.journal import in_order
from harness.workload.prompts import PromptTree, Route, to_path
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario

_LONGEST_BURST = 256
"""Arrivals in one turn of the loop. Beyond that the workers get their jobs, and are heard, before we go on."""


class Frontend(ABC):
    def __init__(self, scenario: Scenario, loop: IoLoop, fleet: Fleet, timeout_s: float | None) -> None:
        spec = self._spec = scenario.spec
        self._loop, self._fleet, self._timeout_s = loop, fleet, timeout_s
        self._limit_ms = inf if spec.max_sim_time_ms is None else spec.max_sim_time_ms
        self._block_size = spec.pools[0].rank.block_tokens
        self._releaser = release_of(scenario)
        self._last_end_ms, self._lockstep = 0.0, fleet.lockstep
        self._prompts = PromptTree(scenario)
        self._recorder = Recorder(spec.capture)
        self._watchdog = Watchdog(loop, timeout_s)

    @property
    @abstractmethod
    def _unfinished(self) -> Collection[str]:
        """The requests that have arrived, and have not both ended and been cleaned up."""

    @abstractmethod
    def _serve(self) -> str | None:
        """Run until everything is done or the time limit has come. If the run stalls before that, say how."""

    @abstractmethod
    def _send(self, request: Request, route: Route) -> None:
        """Take on a request that has just arrived."""

    @abstractmethod
    def _take_report(self, worker: WorkerHandle, report: Report) -> None: ...

    def run(self) -> list[Event]:
        self._fleet.start(self._spec, self._take_report)
        self._watchdog.progress()
        if reason := self._serve():
            return self._stalled(reason)
        if silent := self._fleet.stop(self._timeout_s):
            return self._stalled(f"at the end of the run there was no answer from {', '.join(silent)}")
        events = in_order(self._recorder.events)
        last_ms = events[-1]["t_ms"] if events else 0.0
        if self._unfinished or not self._releaser.exhausted or last_ms > self._limit_ms:
            return self._cut(events)
        return events + [{**final, "t_ms": last_ms} for final in self._fleet.finals]

    def _release(self, due_by_ms: float) -> bool:
        """Let the next request arrive, if it is due."""
        now = self._loop.now()
        if self._releaser.next_ms > due_by_ms or now > self._limit_ms:
            return False
        # One that waited for a place or for another's end is due only since then.
        self._loop.note_lateness(now - max(self._releaser.next_ms, self._last_end_ms))
        request = self._releaser.pop(due_by_ms if self._lockstep else now)
        route = self._prompts.add(request)
        self._recorder.arrived(now, request, to_path(route, self._block_size), self._block_size)
        self._send(request, route)
        return True

    def _release_due(self) -> None:
        for _ in range(_LONGEST_BURST):
            if not self._release(self._loop.now()):
                return

    def _no_progress(self) -> str:
        return f"no worker made progress for {self._watchdog.limit_s:g} s"

    def _cut(self, events: list[Event]) -> list[Event]:
        kept = self._within_limit(events)
        return [*kept, time_limit(self._limit_ms, kept[-1]["t_ms"] if kept else 0.0)]

    def _stalled(self, reason: str) -> list[Event]:
        now = min(self._loop.now(), self._limit_ms)
        stalled = {"t_ms": now, "kind": "stalled", "requests": list(self._unfinished), "reason": reason}
        return [*self._within_limit(in_order(self._recorder.events)), stalled]

    def _within_limit(self, events: list[Event]) -> list[Event]:
        return [event for event in events if event["t_ms"] <= self._limit_ms]
