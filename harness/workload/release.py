"""When requests arrive.

**Sessions.** A request without turns is a session of one.

- A session starts at its timestamp, counted from the trace's earliest. A later turn arrives when the one before has
  ended and its wait is over. `--arrival-speedup-ratio` divides both.
- With `--replay-concurrency N`, the first N sessions start at 0, and another starts whenever one ends. A session keeps
  its slot between turns. Start times and the speed-up are unused. Latencies count from when a request is sent, so they
  leave out the wait for a slot.
- Requests that are due together go in the order in which their sessions first appear.
- After a rejected turn the session goes on. A failed or canceled one ends it.

**Graphs.** A *play* is one task: a group of requests that may depend on each other.

- A request arrives when its own time has come and all its dependencies are met. A dependency is met `delay_ms` after
  the other request ends (the trigger `completion`) or arrives (`dispatch`). Ties go by request id.
- A request that does not complete ends its play. Those already released finish.

Requests that a failure stops have no row and are not in `num_requests`; `unreleased_requests` counts them.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from heapq import heapify, heappop, heappush
from math import inf
from operator import attrgetter

from harness.engine.sequence import Status
from harness.workload.request import Request, Scenario


class Release:
    """Decides when requests arrive. It has no clock, so offline and live drivers share it."""

    next_ms: float
    """When the next request is due: maybe in the past, and infinity if that depends on an end or none is left."""

    @property
    def exhausted(self) -> bool:
        """Nothing more will be released, whatever ends."""
        raise NotImplementedError

    def pop(self, now: float = 0.0) -> Request:
        """Release the request that is due."""
        raise NotImplementedError

    def ended(self, request: Request, now: float, status: Status, output_length: int) -> None:
        """Record a request's end. Call it once for each request that `pop` gave."""
        raise NotImplementedError


def release_of(scenario: Scenario) -> Release:
    if scenario.is_graph:
        return GraphReleaser(scenario)
    return SessionReleaser(scenario) if scenario.has_turns else Releaser(scenario)


class Releaser(Release):
    """Releases requests at their own times, or, under `max_in_flight`, whenever there is a free slot."""

    def __init__(self, scenario: Scenario) -> None:
        self._unreleased = sorted(scenario.requests, key=attrgetter("arrival_ms"))[::-1]
        self._free_slots = scenario.spec.max_in_flight
        self.next_ms = inf
        self._update_next_ms()

    @property
    def exhausted(self) -> bool:
        return not self._unreleased

    def pop(self, now: float = 0.0) -> Request:
        request = self._unreleased.pop()
        if self._free_slots is not None:
            self._free_slots -= 1
        self._update_next_ms()
        return request

    def ended(self, request: Request, now: float, status: Status, output_length: int) -> None:
        if self._free_slots is not None:
            self._free_slots += 1
            self._update_next_ms()

    def _update_next_ms(self) -> None:
        if not self._unreleased or self._free_slots == 0:
            self.next_ms = inf
        else:
            self.next_ms = self._unreleased[-1].arrival_ms if self._free_slots is None else 0.0


class SessionReleaser(Release):
    """A turn waits for the one before it. Under `max_in_flight` a session keeps its slot through all its waits."""

    def __init__(self, scenario: Scenario) -> None:
        self._next_turn = {request.follows.turn: request for request in scenario.requests if request.follows}
        firsts = [request for request in scenario.requests if not request.follows]
        slots = scenario.spec.max_in_flight
        self._closed_loop = slots is not None
        if self._closed_loop:
            firsts.sort(key=attrgetter("arrival_ms"))
        sessions = list(enumerate(firsts))
        self._due = [(0.0 if slots else first.arrival_ms, number, first) for number, first in sessions[:slots]]
        """A heap. The session's number breaks ties."""
        heapify(self._due)
        self._unstarted = sessions[len(self._due) :][::-1]
        self._session_of: dict[int, int] = {}
        """The session number of each turn in flight."""
        self._update_next_ms()

    @property
    def exhausted(self) -> bool:
        return not (self._due or self._unstarted or any(turn in self._next_turn for turn in self._session_of))

    def pop(self, now: float = 0.0) -> Request:
        _, session, request = heappop(self._due)
        self._session_of[request.index] = session
        self._update_next_ms()
        return request

    def ended(self, request: Request, now: float, status: Status, output_length: int) -> None:
        session, turn = self._session_of.pop(request.index), self._next_turn.get(request.index)
        if turn and turn.follows and status in ("completed", "rejected"):
            due = now + turn.follows.delay_ms
            if turn.follows.extends_prompt:
                turn = replace(turn, input_length=request.input_length + output_length + turn.input_length)
            heappush(self._due, (due if self._closed_loop else max(due, turn.arrival_ms), session, turn))
        elif self._unstarted:
            heappush(self._due, (now, *self._unstarted.pop()))
        self._update_next_ms()

    def _update_next_ms(self) -> None:
        self.next_ms = self._due[0][0] if self._due else inf


class GraphReleaser(Release):
    """A request waits for all its dependencies. One that does not complete ends its play."""

    def __init__(self, scenario: Scenario) -> None:
        requests = scenario.requests
        self._waiters: defaultdict[tuple[int, str], list[tuple[Request, float]]] = defaultdict(list)
        for request in requests:
            for other, delay_ms, trigger in request.dependencies:
                self._waiters[other, trigger].append((request, delay_ms))
        self._unmet = [len(request.dependencies) for request in requests]
        self._earliest = [request.arrival_ms for request in requests]
        self._due = sorted(
            (request.arrival_ms, request.id, request) for request in requests if not request.dependencies
        )
        """A heap. The id breaks ties."""
        self._unreleased = Counter(request.play_id for request in requests)
        """How many requests each unfinished play has left to release."""
        self._update_next_ms()

    @property
    def exhausted(self) -> bool:
        return not self._unreleased

    def pop(self, now: float = 0.0) -> Request:
        due, _, request = heappop(self._due)
        self._unreleased[request.play_id] -= 1
        if not self._unreleased[request.play_id]:
            del self._unreleased[request.play_id]
        self.meet_dependencies(request, "dispatch", max(now, due))
        self._update_next_ms()
        return request

    def ended(self, request: Request, now: float, status: Status, output_length: int) -> None:
        if status == "completed":
            self.meet_dependencies(request, "completion", now)
        else:
            self._unreleased.pop(request.play_id, None)
        self._update_next_ms()

    def meet_dependencies(self, request: Request, trigger: str, now: float) -> None:
        for waiter, delay_ms in self._waiters.pop((request.index, trigger), ()):
            index = waiter.index
            self._earliest[index] = max(self._earliest[index], now + delay_ms)
            self._unmet[index] -= 1
            if not self._unmet[index]:
                heappush(self._due, (self._earliest[index], waiter.id, waiter))

    def _update_next_ms(self) -> None:
        due = self._due
        while due and due[0][2].play_id not in self._unreleased:
            heappop(due)
        self.next_ms = due[0][0] if due else inf
