"""The races that a fault or a failure causes when one of two runs has a real clock, and what `causal` drops for each.

A *stop* is a fault that ends the handoff. It takes time to reach the workers, which go on meanwhile.

- A `kill` while other requests are in flight catches each at an arbitrary step. Of a request that it failed in either
  run, and of the turns that wait for it, only the arrival is compared. For the rest, workers, reuse, stores and
  evictions are dropped from then on. A request known to be on another worker must still end the same way.
- A stop before the transfer, while other requests are in flight, may come before or after the reservation, so
  `destination_reserved` is dropped.
- A stop after activation, with a `delay` or while other requests are in flight, lets the request decode for an unknown
  time, so its decoding, token count and `destination_canceled` are dropped. If it completed before the stop in just one
  run, only its arrival is compared.
- On a running server, a fault meets its request at a step that nobody sees. Of a request that fails or is canceled in
  either run only the arrival is compared, and `end-has-cause` needs a reason. Cache hits are dropped from then on.
- A request of a graph that does not complete ends its play. Which of the others had been sent by then is not compared.

Real engines also stop requests by themselves, and that races too:

- One that is at work can fail for want of memory, or be preempted and never fit again. If it shared its worker, its
  decoding is dropped. If the runs also differ in how it ends, only its arrival is compared, and that of the turns that
  wait for it. `end-has-cause` still needs a reason for the failure.
- Where both sides get a request at once, the destination may reserve before it hears that the source has refused it.
  `destination_reserved` is dropped, and if the runs differ in it, so is what the caches decide from then on.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from harness.checks.due_times import Waits
from harness.checks.history import History, RequestHistory, Worker, worker_of
from harness.checks.invariants.causes import starved_by
from harness.events.log import Event

_STOPS = ("cancel", "fail", "timeout", "disconnect", "kill")


class _Kill(NamedTuple):
    request: str
    fired_ms: float
    loss: Event


class FaultRaces:
    """Each set holds requests, and is empty unless a race was possible."""

    def __init__(self, a: History, b: History) -> None:
        self.outcome_raced: set[str] = set()
        """Failed by another request's `kill`, or ahead of their own stop on one side; and all that wait for them."""
        self.unsettled: set[str] = set()
        """Unfinished at a race after which placements and caches may differ, as a `kill` among others' requests."""
        self.from_ms = (inf, inf)
        """The time of the first such race on each side."""
        self.decoding_raced: set[str] = set()
        """Stopped on both sides after activation, by a fault that a delay or other requests could hold up."""
        self.reservation_raced: set[str] = set()
        """Stopped on both sides before the transfer, when other requests could have held up the reservation."""
        if a.race_free and b.race_free:
            return
        if server := next((side for side in (a, b) if side.server and side.faults), None):
            self._find_on_server(server, a, b)
        elif a.of("fault") and b.of("fault"):
            self._find_stops(a, b)
            self._find_kills(a, b)
        if any(side.quirks(side.last_pool).has_no_coordinator for side in (a, b)):
            self._find_own_stops(a, b)
        self.outcome_raced |= _dropped_with_play(a, b) | _dropped_with_play(b, a)
        self.outcome_raced = _with_waiters(self.outcome_raced, (a, b))

    def _find_on_server(self, server: History, a: History, b: History) -> None:
        for side in a, b:
            ends = side.of("terminal")
            self.outcome_raced |= {end["request"] for end in ends if end.get("status") in ("failed", "canceled")}
        arrivals = ((e["t_ms"] for e in side.of("arrived") if e["request"] in server.faults) for side in (a, b))
        self._unsettle(a, b, *(min(times, default=inf) for times in arrivals))

    def _find_stops(self, a: History, b: History) -> None:
        ours, theirs = _stops(a), _stops(b)
        for request in ours.keys() & theirs.keys():
            stops = (a, ours[request]), (b, theirs[request])
            steps = [side.requests[request].positions for side in (a, b)]
            if not any("transfer_started" in seen for seen in steps):
                if any(_overlapped(*stop, since="arrived") for stop in stops):
                    self.reservation_raced.add(request)
            elif all("destination_activated" in seen for seen in steps) and any(_may_be_late(*stop) for stop in stops):
                outran = [_completed_first(*stop) for stop in stops]
                if not all(outran):
                    (self.outcome_raced if any(outran) else self.decoding_raced).add(request)

    def _find_kills(self, a: History, b: History) -> None:
        kills = _kills(a), _kills(b)
        met = [
            (req, kill)
            for side, own_kills in zip((a, b), kills, strict=True)
            for kill in own_kills
            for req in side.requests.values()
            if req.id != kill.request and _in_flight(req, kill.fired_ms, kill.loss["t_ms"])
        ]
        if not met:
            return
        self.outcome_raced |= {req.id for req, kill in met if _failed_by(req, kill)}
        self._unsettle(a, b, *(min((kill.fired_ms for kill in own_kills), default=inf) for own_kills in kills))

    def _find_own_stops(self, a: History, b: History) -> None:
        reserved_in_one = []
        for side, other in (a, b), (b, a):
            for end in side.of("terminal"):
                request = end["request"]
                if end.get("status") not in ("failed", "rejected") or request not in other.requests:
                    continue
                steps, other_steps = side.requests[request].positions, other.requests[request].positions
                if side.server and starved_by(side, side.requests[request], end):
                    self.outcome_raced.add(request)
                # No invariant asks a server for the cause of a failure, so excusing any other would let it pass.
                if "fault" in steps or side.server:
                    continue
                if f"admitted on {side.last_pool}" in steps or "destination_activated" in steps:
                    if _shared_worker(side, request):
                        fails_in_both = end["status"] == other.requests[request].value("terminal", "status") == "failed"
                        (self.decoding_raced if fails_in_both else self.outcome_raced).add(request)
                elif side.transfer.get("order") == "destination_first" and "admitted" not in steps:
                    self.reservation_raced.add(request)
                    if ("destination_reserved" in steps) != ("destination_reserved" in other_steps):
                        reserved_in_one.append(request)
        if reserved_in_one and a.setting("decode", "prefix_caching") is not False:
            starts = ((side.requests[request].events[0]["t_ms"] for request in reserved_in_one) for side in (a, b))
            self._unsettle(a, b, *map(min, starts))

    def _unsettle(self, a: History, b: History, a_ms: float, b_ms: float) -> None:
        self.from_ms = min(self.from_ms[0], a_ms), min(self.from_ms[1], b_ms)
        for side, from_ms in zip((a, b), self.from_ms, strict=True):
            self.unsettled |= {name for name, req in side.requests.items() if req.events[-1]["t_ms"] >= from_ms}


def _kills(history: History) -> list[_Kill]:
    faults = (event for event in history.of("fault") if event.get("fault") == "kill")
    pairs = zip(faults, history.of("worker_lost"), strict=False)
    return [_Kill(fault["request"], fault["t_ms"], loss) for fault, loss in pairs]


def _in_flight(req: RequestHistory, from_ms: float, until_ms: float) -> bool:
    return bool(req.events[0]["t_ms"] <= until_ms and req.events[-1]["t_ms"] >= from_ms)


def _failed_by(req: RequestHistory, kill: _Kill) -> bool:
    """Whether it failed or its handoff was canceled, and the dead worker had it or may have been chosen for it."""
    pool = kill.loss.get("pool")
    if any(event.get("pool") == pool and worker_of(event) != worker_of(kill.loss) for event in _placements(req)):
        return False
    released_ms = req.value("source_released", "t_ms")
    if pool == "prefill" and released_ms is not None and released_ms < kill.fired_ms:
        return False
    return bool(req.value("terminal", "status") == "failed" or req.value("handoff_completed", "outcome") == "canceled")


def _placements(req: RequestHistory) -> Iterable[Event]:
    return (event for event in req.events if event["kind"] == "placed")


def _dropped_with_play(side: History, other: History) -> set[str]:
    """Find the requests that only the other run sent before a failure ended their play."""
    if not side.header.get("waits"):
        return set()
    waits = side.derived(Waits)
    unsent = (name for name in waits.of if name not in side.requests and name in other.requests)
    return {
        name for name in unsent if waits.play_failed_ms(waits.of[name]) < inf and not waits.stopped_by(waits.of[name])
    }


def _with_waiters(requests: set[str], sides: Iterable[History]) -> set[str]:
    waiters = defaultdict(set)
    for wait in (wait for side in sides for wait in side.header.get("waits", ())):
        for after in wait["after"]:
            waiters[after["request"]].add(wait["request"])
    found, fresh = set[str](), requests
    while fresh:
        found |= fresh
        fresh = {waiter for request in fresh for waiter in waiters[request]} - found
    return found


def _stops(history: History) -> dict[str, Event]:
    """Return the first fault that stops each request."""
    return {event["request"]: event for event in reversed(history.of("fault")) if event.get("fault") in _STOPS}


def _overlapped(history: History, stop: Event, since: str) -> bool:
    """Whether another request was in flight between this step and the stop."""
    req = history.requests[stop["request"]]
    from_ms = req.value(since, "t_ms") or 0.0
    return any(other.id != req.id and _in_flight(other, from_ms, stop["t_ms"]) for other in history.requests.values())


def _shared_worker(history: History, request: str) -> bool:
    """Whether another request in flight may have been on the worker that makes this one's tokens."""

    def workers(req: RequestHistory) -> set[Worker]:
        return {worker_of(event) for event in _placements(req) if event.get("pool") == history.last_pool}

    req = history.requests[request]
    span = req.events[0]["t_ms"], req.value("terminal", "t_ms")
    others = (other for other in history.requests.values() if other.id != request and _in_flight(other, *span))
    return any(workers(other) == workers(req) for other in others)


def _may_be_late(history: History, stop: Event) -> bool:
    """Whether the decode worker may have had a head start."""
    delayed = any(event.get("fault") == "delay" for event in history.requests[stop["request"]].events)
    return delayed or _overlapped(history, stop, since="destination_activated")


def _completed_first(history: History, stop: Event) -> bool:
    req = history.requests[stop["request"]]
    return bool(req.completed and req.value("terminal", "t_ms") <= stop["t_ms"])
