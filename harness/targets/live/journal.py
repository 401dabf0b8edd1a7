"""One log from the events of many processes.

Every process reads the same monotonic clock, and stamps an event after receiving its cause and before sending its
effect. So sorting by time never puts a cause behind its effect.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from uuid import UUID, uuid4

from harness.events.log import Event
from harness.replayer.header import placement_name
from harness.spec.replay import PoolName, ReplaySpec
from harness.targets.live.control import HALF_CLOSED
from harness.targets.live.fleet import WorkerHandle
from harness.workload.prompts import Route
from harness.workload.request import Request


@dataclass(slots=True, eq=False)
class InFlightRequest:
    """A request, from its arrival until it has ended and its handoff is cleaned up."""

    request: Request
    open_halves: int
    chosen: dict[PoolName, int] = field(default_factory=dict)
    """By pool, the scheduler that was chosen for it. Under round robin, only until that one takes it."""
    route: Route = field(default_factory=list)
    workers: dict[str, WorkerHandle] = field(default_factory=dict)
    handoff_id: UUID = field(default_factory=uuid4)
    closed: set[PoolName] = field(default_factory=set)
    tokens: list[Event] = field(default_factory=list)
    """Its `first_token` and `token` events, in a run with faults."""
    terminal: Event | None = None
    settled: bool = False
    """Its terminal event can no longer change."""
    success: Event | None = None
    """Its `handoff_completed`, once the source has reported one."""
    canceled: bool = False
    closed_ms: float = 0.0


class Journal:
    def __init__(
        self,
        spec: ReplaySpec,
        events: list[Event],
        on_end: Callable[[Request, Event], None],
        on_cleaned_up: Callable[[InFlightRequest], None],
    ) -> None:
        self.flights: dict[str, InFlightRequest] = {}
        self._events = events
        self._counts_tokens, self._keeps_tokens = bool(spec.faults), spec.capture.tokens
        self._is_round_robin = placement_name(spec) == "round_robin"
        """If not, the router has logged each placement as it made it."""
        self._on_end, self._on_cleaned_up = on_end, on_cleaned_up

    def take(self, events: Iterable[Event]) -> None:
        for event in events:
            kind = event["kind"]
            if kind == "terminal":
                self._propose_end(event)
            elif kind == HALF_CLOSED:
                self._close_half(self.flights[event["request"]], event)
            elif self._counts_tokens and kind in ("first_token", "token"):
                self.flights[event["request"]].tokens.append(event)
                if self._keeps_tokens or kind == "first_token":
                    self._events.append(event)
            elif kind != "placed":
                self._events.append(event)
            elif self._is_round_robin:
                self._events.append(event)
                del self.flights[event["request"]].chosen[event["pool"]]

    def refuse(self, flight: InFlightRequest, time_ms: float, reason: str) -> None:
        """End a request that no worker has been sent."""
        event = {"t_ms": time_ms, "kind": "terminal", "request": flight.request.id}
        self._propose_end(event | {"status": "rejected", "output_length": 0, "reason": reason})
        for pool in ("prefill", "decode"):
            self._close_half(flight, event | {"pool": pool, "outcome": "canceled"})

    def record_death(self, worker: WorkerHandle, time_ms: float, reason: str) -> None:
        """Report for a worker that has died what it no longer can."""
        pool = worker.setup.pool.name
        self._events.append({"t_ms": time_ms, "kind": "worker_lost", "pool": pool, "worker": worker.setup.worker_id})
        for flight in self.flights_on(worker):
            event = {"t_ms": time_ms, "request": flight.request.id}
            if pool == "decode":
                self._propose_end(
                    event | {"kind": "terminal", "status": "failed", "output_length": 0, "reason": reason}
                )
            if pool not in flight.closed:
                self._close_half(flight, event | {"pool": pool, "outcome": "lost"})

    def flights_on(self, worker: WorkerHandle) -> list[InFlightRequest]:
        return [flight for flight in self.flights.values() if worker in flight.workers.values()]

    def merged(self) -> list[Event]:
        return in_order(self._events)

    def _propose_end(self, event: Event) -> None:
        """Keep a request's earliest end, which need not be the first to be reported."""
        flight = self.flights[event["request"]]
        if flight.terminal is not None:
            if flight.settled or flight.terminal["t_ms"] <= event["t_ms"]:
                return
            flight.terminal.clear()
        flight.terminal = event
        self._events.append(event)
        self._settle_if_over(flight)

    def _close_half(self, flight: InFlightRequest, event: Event) -> None:
        flight.open_halves -= 1
        flight.closed_ms = max(flight.closed_ms, event["t_ms"])
        flight.closed.add(event["pool"])
        flight.canceled |= event["outcome"] == "canceled"
        if (event["pool"], event["outcome"]) == ("prefill", "success"):
            flight.success = self._complete_handoff(flight, event["t_ms"], "success")
        if not flight.open_halves:
            if flight.canceled and flight.success:
                flight.success.clear()  # The destination never heard of it.
            if not flight.success:
                # After an abort each side cleans up alone, and only we can tell when both have.
                self._complete_handoff(flight, flight.closed_ms, "canceled")
            self._on_cleaned_up(flight)
        self._settle_if_over(flight)

    def _complete_handoff(self, flight: InFlightRequest, time_ms: float, outcome: str) -> Event:
        event = {"t_ms": time_ms, "kind": "handoff_completed", "request": flight.request.id, "outcome": outcome}
        self._events.append(event)
        return event

    def _settle_if_over(self, flight: InFlightRequest) -> None:
        if flight.terminal is None:
            return
        # Any other end waits for the cleanup: an earlier one may be on its way, and a worker may get its turn back.
        if not flight.settled and (flight.terminal["status"] == "completed" or not flight.open_halves):
            flight.settled = True
            if self._counts_tokens:
                _drop_late_tokens(flight.tokens, flight.terminal)
            self._on_end(flight.request, flight.terminal)
        if not flight.open_halves:
            del self.flights[flight.request.id]


def in_order(events: list[Event]) -> list[Event]:
    """Sort by time, and leave out those that have been emptied."""
    return sorted(filter(None, events), key=itemgetter("t_ms"))


def _drop_late_tokens(tokens: list[Event], terminal: Event) -> None:
    """Drop the tokens that came after the request's end, since they reach no client."""
    for event in tokens:
        if event["t_ms"] > terminal["t_ms"]:
            event.clear()
    if terminal["status"] != "completed":
        terminal["output_length"] = sum(event.get("kind") == "token" for event in tokens)
