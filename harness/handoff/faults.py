"""What injected faults mean, written once for every target.

A target tells a `FaultPlan` how far each request has come: an event of its log, a state of its coordinator, or a
message on its way. The plan says whether a fault fires there, and how the request then ends. At a state it acts through
the target's `Injector`, which knows how to stop a request or kill a worker, and never when. After an event, the target
waits the fault's delay and then fires it. Each fault fires at most once. The plan has no clock and does no I/O.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from math import inf
from typing import Final, Literal, NamedTuple, Protocol, TypeVar

from harness.handoff.coordinator import Coordinator
from harness.handoff.protocol import Phase
from harness.spec.faults import Delay, Fault, FullDestination, Kill, MessageFault, StopFault

_Fault = TypeVar("_Fault", bound=Fault)


class Ending(NamedTuple):
    """How a request ends, unless it has ended already."""

    status: Literal["canceled", "failed", "rejected"]
    reason: str


ENDINGS: Final = {
    "cancel": Ending("canceled", "the client canceled it"),
    "fail": Ending("failed", "a worker reported a failure"),
    "timeout": Ending("failed", "the handoff timed out"),
    "disconnect": Ending("failed", "the connection between the workers was lost"),
}


def worker_died(pool: str, worker: int) -> Ending:
    """Return the ending of every request that a killed worker takes along."""
    return Ending("failed", f"{pool} worker {worker} died")


def deadline_passed(timeout_ms: float) -> Ending:
    """Return the ending of a request whose handoff waited in vain, as for a dropped message."""
    return Ending("failed", f"the handoff outlasted handoff_session_timeout_ms {timeout_ms:g}")


class Injector(Protocol):
    """What a target does when a fault fires. The methods are named as the kinds of fault."""

    def cancel(self, request: str, ending: Ending) -> None:
        """Hang up as the client. The coordinator cancels each side that it has asked."""

    def fail(self, request: str, ending: Ending) -> None:
        """Report a worker's failure to the coordinator, which cleans up in the same way."""

    def timeout(self, request: str, ending: Ending) -> None:
        """Let the session's deadline pass now. Each side cancels its own half."""

    def disconnect(self, request: str, ending: Ending) -> None:
        """Break the connection between the two workers. Each side cancels its own half."""

    def kill(self, request: str, pool: str) -> None:
        """Kill the request's worker in this pool, and put an empty one in its place."""


class Delivery(NamedTuple):
    """How a message of a handoff arrives."""

    copies: int = 1
    delay_ms: float | None = None
    """None: at once, ahead of later messages. Infinite: when the request has ended."""


_INTACT: Final = Delivery()


class FaultPlan:
    def __init__(self, faults: Iterable[Fault], on_fired: Callable[[Fault], None]) -> None:
        """`on_fired` is called before a fault takes effect, so that the log shows the cause first."""
        self._on_fired = on_fired
        self._faults: dict[str, list[Fault]] = {}
        for fault in faults:
            self._faults.setdefault(fault.request, []).append(fault)
        self._fired: dict[Fault, None] = {}
        self._armed: set[Fault] = set()

    def of(self, request: str) -> tuple[Fault, ...]:
        """Return the request's faults, fired or not."""
        return tuple(self._faults.get(request, ()))

    def stop_points(self, request: str) -> list[str]:
        """Return the states at which a fault stops the request or kills its worker, fired or not."""
        return [fault.state for fault in self.of(request) if isinstance(fault, StopFault | Kill) and fault.state]

    def denies_memory(self, request: str) -> bool:
        """Say whether the decode worker must never find memory for the request."""
        return any(isinstance(fault, FullDestination) for fault in self.of(request))

    def warnings(self) -> list[str]:
        """Name the faults that have not fired."""
        faults = (fault for of_one in self._faults.values() for fault in of_one)
        return unfired_warnings(faults, ((fault.request, fault.kind) for fault in self._fired))

    # How far a request has come

    def at_state(self, request: str, state: str, injector: Injector) -> None:
        """Fire the fault of this state of the coordinator. `FIRES_ON_ENTRY` says when to call it."""
        stops = (fault for fault in self.of(request) if isinstance(fault, StopFault | Kill))
        fault = self._fire(fault for fault in stops if fault.state == state)
        if isinstance(fault, Kill):
            injector.kill(request, fault.pool)
        elif fault:
            getattr(injector, fault.kind)(request, ENDINGS[fault.kind])

    def at_message(self, request: str, message: str | None) -> Delivery:
        """Fire the fault of a message that is being sent, and say how the message arrives."""
        if request not in self._faults:
            return _INTACT
        faults = [f for f in self.of(request) if isinstance(f, MessageFault | Delay) and f.message == message]
        fault = self._fire(faults)
        if fault is None:
            # One lost heartbeat changes nothing, so that fault takes all of them.
            return Delivery(copies=0) if faults and message == "heartbeat" else _INTACT
        if isinstance(fault, Delay):
            return Delivery(delay_ms=inf if fault.delay_ms is None else fault.delay_ms)
        return Delivery(copies=2 if fault.kind == "duplicate" else 0)

    def at_acceptance(self, request: str) -> None:
        """Fire `full_destination`, now that the decode worker has queued the request for memory."""
        self._fire(fault for fault in self.of(request) if isinstance(fault, FullDestination))

    # Where there is no coordinator: the events of the log

    def armed_by(self, request: str, kind: str) -> list[StopFault | Kill]:
        """Return the faults that this event sets off, each only once. They are due `delay_ms` later."""
        stops = (fault for fault in self.of(request) if isinstance(fault, StopFault | Kill))
        armed = [fault for fault in stops if fault.milestone == kind and fault not in self._armed]
        self._armed.update(armed)
        return armed

    def disarm(self, request: str) -> tuple[Fault, ...]:
        """Return the faults of a request that has ended. No event sets them off any more."""
        self._armed.update(self.of(request))
        return self.of(request)

    def fire(self, fault: Fault) -> None:
        self._fire([fault])

    def _fire(self, candidates: Iterable[_Fault]) -> _Fault | None:
        fault = next((fault for fault in candidates if fault not in self._fired), None)
        if fault is not None:
            self._fired[fault] = None
            self._on_fired(fault)
        return fault


FIRES_ON_ENTRY: Final = (Phase.PREFILLING, Phase.AWAITING_MEMORY, Phase.TRANSFERRING)
"""The states that wait for a fact. In the others a fault fires at the start, or just before the awaited answer."""


def is_awaited(coordinator: Coordinator, number: int) -> bool:
    """Say whether an answer to this action would end the coordinator's state."""
    if number in coordinator.outcomes:
        return False
    if coordinator.phase is Phase.CLEANING_UP:
        return coordinator.uncleared == tuple(coordinator.actions[number : number + 1])
    return number == len(coordinator.actions) - 1


def unfired_warnings(faults: Iterable[Fault], fired: Iterable[tuple[str, str]]) -> list[str]:
    """Name the faults that never fired, given the request and the kind of each that did, as a log shows them."""
    unfired = Counter[tuple[str, str]]((fault.request, fault.kind) for fault in faults) - Counter(fired)
    return [
        f"the `{kind}` fault of request {request} never fired: the request did not get there"
        for request, kind in unfired.elements()
    ]
