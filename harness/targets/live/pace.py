"""How time goes by in a run without a coordinator.

Normally each process goes at its own pace. A fault that is due some milliseconds after an event would then fire at
another step in each run. So a run with faults goes in *lockstep*, as does a case that needs a virtual clock: the
frontend keeps the modelled time, and tells one worker after another when to start and end its passes. Every wait still
has at least its modelled length on the real clock, but however busy the host is, things happen in the same order.

A long wait is skipped if requests are in flight and no worker computes, and in lockstep always: all clocks jump to its
end. So a lease of 30 s shows in the log with its full length, and costs nothing.
"""

from math import inf
from typing import Final

from harness.events.log import Event
from harness.targets.live.control import Proceed
from harness.targets.live.fleet import POLL_MS, Fleet, Watchdog
from harness.targets.live.io_loop import IoLoop

_LONGEST_IDLE_WAIT_MS: Final = 250.0


class Pace:
    def __init__(self, loop: IoLoop, fleet: Fleet, watchdog: Watchdog, limit_ms: float) -> None:
        self._loop, self._fleet, self._watchdog, self._limit_ms = loop, fleet, watchdog, limit_ms

    def time_of(self, logged_ms: float) -> float:
        """Return the time from which to count the effects of an event that has just been logged."""
        return logged_ms

    def now(self) -> float:
        return self.time_of(self._loop.now())

    def date(self, event: Event) -> None:
        """Give an event its time in the log."""

    def settle(self) -> None:
        """Let what has been sent take effect before anything else does."""

    def proceed(self, *, in_pass: bool) -> None:
        """Let the passes that are due end, or else start."""

    def wait(self, due_ms: float, *, in_flight: bool) -> bool:
        """Wait a little, at most until the frontend has something due. False if nothing will ever happen again."""
        workers_ms = self._fleet.resting_until()
        if workers_ms is None:
            self._sleep(due_ms, may_skip=False)
        elif (due_ms := min(due_ms, workers_ms)) == inf:
            return False
        else:
            # A worker's own timer needs no watching.
            self._sleep(due_ms if due_ms > self._loop.now() or due_ms < workers_ms else inf, may_skip=in_flight)
        return True

    def _sleep(self, until_ms: float, *, may_skip: bool) -> None:
        wait_ms = min(until_ms, self._limit_ms) - self._loop.now()
        if may_skip and until_ms < inf and wait_ms > _LONGEST_IDLE_WAIT_MS:
            self._fleet.skip(wait_ms)
            self._watchdog.skip(wait_ms)
            wait_ms = 0.0
        self._loop.turn(min(wait_ms, POLL_MS))


class Lockstep(Pace):
    _now_ms = 0.0
    _began_ms = 0.0
    """When this instant began, on the real clock. All its events have that time."""
    _lag_ms: float | None = None
    """How far the real clock was ahead when all of this instant had been done."""

    def time_of(self, logged_ms: float) -> float:
        return self._now_ms

    def date(self, event: Event) -> None:
        event["t_ms"] = self._began_ms

    def settle(self) -> None:
        self._fleet.wait_for_rest()

    def proceed(self, *, in_pass: bool) -> None:
        self.settle()
        # A start can end a request, and so free a router to place another. That one starts before anything arrives.
        while self._tell_those_due(in_pass) and not in_pass:
            pass

    def _tell_those_due(self, in_pass: bool) -> bool:
        told = False
        for worker in self._fleet.workers:
            if worker.rest and worker.rest.in_pass == in_pass and worker.rest.due_ms <= self._now_ms:
                worker.channel.send(Proceed(self._now_ms))
                self.settle()
                told = True
        return told

    def wait(self, due_ms: float, *, in_flight: bool) -> bool:
        due_ms = min([due_ms, *(worker.rest.due_ms for worker in self._fleet.workers if worker.rest)])
        if due_ms <= self._now_ms or due_ms == inf:
            return due_ms < inf
        if self._lag_ms is None:
            self._lag_ms = self._loop.now() - self._now_ms
            self._loop.note_lateness(self._lag_ms)
        self._sleep(due_ms + self._lag_ms, may_skip=True)
        if self._loop.now() >= due_ms + self._lag_ms:
            self._now_ms, self._began_ms, self._lag_ms = due_ms, self._loop.now(), None
        return True
