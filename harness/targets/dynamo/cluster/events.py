"""The observers of Dynamo's processes, and the log that they make with the client's view and the metrics."""

import re
from collections.abc import Iterator, Mapping
from math import inf

from harness.events.log import Event, EventLog
from harness.replayer.header import make_header, placement_name
from harness.spec.faults import Fault
from harness.spec.replay import Disaggregated, ReplaySpec
from harness.targets.dynamo.cluster.relay import Handoff
from harness.targets.dynamo.cluster.stack import Stack
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.http.observers import Observes, client_events, merge

_AT = ["pool", "worker"]
_OF_A_HANDOFF = {
    **dict.fromkeys(("source_held", "destination_accepted", "destination_activated", "source_released"), _AT),
    "destination_reserved": [*_AT, "missing_tokens"],
    "handoff_completed": ["outcome"],
}
_REJECTION = re.compile("rejecting request|request rejected")
_SESSION_LIMIT = (
    "A prefill worker takes only max_num_seqs ({}) handoffs at a time, and fails any more with a server error. "
    "Dynamo's offline replay queues them, as a worker without a handoff does; they should wait for a free session"
)


class RelayObserver:
    """Reports the steps of each handoff, from the frames that passed the relay."""

    def __init__(self, driver: Driver, stack: Stack, handoffs: Mapping[str, Handoff]) -> None:
        self._spec, self._stack = driver.scenario.spec, stack
        self._handoffs = [(handoff, driver.sent[request]) for request, handoff in handoffs.items()]

    def observes(self) -> Observes:
        observes = dict(_OF_A_HANDOFF) if isinstance(self._spec.topology, Disaggregated) else {}
        # A destination that gives a request up once it is active hangs up, maybe before the only sign of the release.
        if any(
            flight.status in ("failed", "rejected") and handoff.time_of("destination_activated") is not None
            for handoff, flight in self._handoffs
        ):
            del observes["source_released"], observes["handoff_completed"]
        return observes

    def events(self) -> Iterator[Event]:
        for handoff, flight in self._handoffs:
            request = flight.request.id
            for t_ms, kind, fields in handoff.steps:
                if kind == "source_held" and handoff.destination_first:
                    t_ms = _held_ms(handoff, t_ms, flight, self._spec)
                event = {"t_ms": t_ms, "kind": kind, "request": request, **fields}
                yield _with_worker(event, _workers_of(flight, self._spec, self._stack))
            if handoff.connection.closed.is_set() and handoff.time_of("handoff_completed") is None and flight.status:
                t_ms = max([flight.ended_ms, *(step[0] for step in handoff.steps)])
                yield {"t_ms": t_ms, "kind": "handoff_completed", "request": request, "outcome": "canceled"}


class PlacementObserver:
    """Reports `placed`, from the workers' logs.

    The logs are not on our clock. A placement in the first pool is dated at the send, and one in the second at the
    first step that the relay saw there.
    """

    def __init__(self, driver: Driver, stack: Stack, relay: RelayObserver) -> None:
        self._driver, self._stack, self._relay = driver, stack, relay

    def observes(self) -> Observes:
        return {"placed": _AT} if placement_name(self._driver.scenario.spec) == "round_robin" else {}

    def events(self) -> Iterator[Event]:
        spec, flights = self._driver.scenario.spec, self._driver.sent
        first_pool = spec.pools[-1 if spec.pools[0].rank.rule_set.handoff == "destination_first" else 0].name
        times: dict[tuple[str, str], float] = {(request, first_pool): e.sent_ms for request, e in flights.items()}
        for step in self._relay.events():
            if "pool" in step:
                key = step["request"], step["pool"]
                times[key] = min(step["t_ms"], times.get(key, inf))
        for (request, pool), t_ms in times.items():
            if (worker := _workers_of(flights[request], spec, self._stack).get(pool)) is not None:
                yield {"t_ms": t_ms, "kind": "placed", "request": request, "pool": pool, "worker": worker}


class FaultObserver:
    """Reports the faults that we inject."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._events: list[Event] = []

    def fired(self, fault: Fault) -> None:
        event = {"t_ms": self._driver.now(), "kind": "fault", "request": fault.request, "fault": fault.kind}
        self._events.append(event)

    def killed(self, pool: str, worker: int) -> None:
        self._events.append({"t_ms": self._driver.now(), "kind": "worker_lost", "pool": pool, "worker": worker})

    def observes(self) -> Observes:
        return {"fault": ["fault"], "worker_lost": _AT} if self._driver.scenario.spec.faults else {}

    def events(self) -> list[Event]:
        return self._events


def make_log(
    driver: Driver, stack: Stack, handoffs: Mapping[str, Handoff], faults: FaultObserver, version: str
) -> EventLog:
    spec = driver.scenario.spec
    # `cached_tokens` is always 0 after a handoff.
    tells_reuse = spec.pools[0].rank.rule_set.signals_reuse and not isinstance(spec.topology, Disaggregated)
    tells_reuse &= placement_name(spec) == "round_robin"
    seen, observes = client_events(driver, reuse_at={"pool": "agg"} if tells_reuse else None)
    for index, event in enumerate(seen):
        if event["kind"] == "admitted":
            seen[index] = _with_worker(event, _workers_of(driver.sent[event["request"]], spec, stack))
        elif event["kind"] == "terminal":
            seen[index] = _with_cause(event, driver, stack)
    # A reason is pieced together from logs, for people. Dynamo tells its client none.
    observes["terminal"].remove("reason")
    if "admitted" in observes:
        observes["admitted"] = [*_AT, "reused_input_tokens"]

    relay = RelayObserver(driver, stack, handoffs)
    events, observes = merge(seen, observes, [PlacementObserver(driver, stack, relay), relay, faults, stack.metrics])
    header = make_header(driver.scenario, "dynamo", "real", observes, version)
    if "admitted" in observes:
        # An admission is dated at the send, which says nothing of how many ran at once.
        del header["pools"]["agg"]["max_num_seqs"]
    return EventLog(header | driver.lateness.header(), events)


def _workers_of(flight: InFlightRequest, spec: ReplaySpec, stack: Stack) -> dict[str, int]:
    """Name no worker under a KV router: nothing shows what it knew, so its choices cannot be judged."""
    return stack.workers_of(flight.request.uuid) if placement_name(spec) == "round_robin" else {}


def _with_worker(event: Event, workers: Mapping[str, int]) -> Event:
    return event | {"worker": workers[event["pool"]]} if event.get("pool") in workers else event


def _held_ms(handoff: Handoff, seen_ms: float, flight: InFlightRequest, spec: ReplaySpec) -> float:
    """Date a hold early enough for its transfer, but never before the reservation, which the relay passed on.

    With the destination first, the transfer starts as the frame is sent, and the relay may see the frame late.
    """
    reserved = next((step for step in handoff.steps if step[1] == "destination_reserved"), None)
    rank = spec.pools[0].rank
    if reserved is None or reserved[0] > seen_ms or not (rank.transfer_bytes_per_token and rank.kv_transfer_bandwidth):
        return seen_ms
    whole = rank.kv_transfer_timing_mode == "full_prompt"
    tokens = flight.request.input_length if whole else reserved[2]["missing_tokens"]
    cost_ms = tokens * rank.transfer_bytes_per_token / rank.kv_transfer_bandwidth / 1e6
    return float(max(reserved[0], min(seen_ms, (handoff.time_of("destination_activated") or inf) - cost_ms)))


def _with_cause(end: Event, driver: Driver, stack: Stack) -> Event:
    """Add a failure's cause from the processes' logs. The client is told only of an internal error."""
    if end["status"] != "failed":
        return end
    flight = driver.sent[end["request"]]
    uuid = flight.request.uuid
    processes = [*(process for *_, process in stack.all_workers), stack.frontend]
    said = {p.name: stack.endpoint.quoted(p.warnings[uuid]) for p in processes if uuid in p.warnings}
    length = flight.request.input_length
    said |= {p.name: p.too_long[length] for p in processes if uuid in p.received and length in p.too_long}
    sentences = [end["reason"], *(f"The {name} logged: {text}" for name, text in said.items())]
    if any("handoff session limit" in text for text in said.values()):
        sentences.append(_SESSION_LIMIT.format(driver.scenario.spec.pools[0].rank.max_running))
    rejected = not flight.reply.pieces and any(_REJECTION.search(text) for text in said.values())
    return end | {"status": "rejected" if rejected else "failed", "reason": ". ".join(sentences)}
