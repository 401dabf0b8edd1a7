"""The client's view, the relay's, the workers' logs and their gauges, as one event log."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf
from operator import itemgetter

from harness.events.log import Event, EventLog
from harness.replayer.header import make_header, placement_name
from harness.spec.replay import Disaggregated, ReplaySpec
from harness.targets.dynamo.cluster.processes import Gauges
from harness.targets.dynamo.cluster.relay import Handoff
from harness.targets.dynamo.cluster.stack import Stack
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.http.target import client_events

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


@dataclass(frozen=True, slots=True)
class Evidence:
    driver: Driver
    stack: Stack
    handoffs: Mapping[str, Handoff]
    injected: list[Event]
    finals: Mapping[tuple[str, int], Gauges]
    end_ms: float


def log_of(evidence: Evidence, version: str) -> EventLog:
    driver, spec = evidence.driver, evidence.driver.scenario.spec
    disaggregated = isinstance(spec.topology, Disaggregated)
    # `cached_tokens` is always 0 after a handoff, and the SGLang type has none.
    tells_reuse = not disaggregated and spec.pools[0].rank.backend != "sglang"
    seen, observes = client_events(driver, reuse_at={"pool": "agg", "worker": 0} if tells_reuse else None)
    last = [seen.pop()] if seen and seen[-1]["kind"] in ("stalled", "time_limit") else []

    stories: dict[str, list[Event]] = {}
    for event in seen:
        stories.setdefault(event["request"], []).append(event)
    events = [e for request, story in stories.items() for e in _story(driver.exchanges[request], story, evidence)]
    events = sorted(events + evidence.injected, key=itemgetter("t_ms"))
    if last:
        events = [event for event in events if event["t_ms"] <= last[0]["t_ms"]]
    else:
        events += _finals(evidence)

    observes |= {"placed": _AT, "worker_final": [*_AT, "used_blocks", "requests"]}
    observes |= _OF_A_HANDOFF if disaggregated else {}
    observes |= {"fault": ["fault"], "worker_lost": _AT} if spec.faults else {}
    if placement_name(spec) != "round_robin":
        # Nothing shows what the router knew, so its choices cannot be judged, nor what depends on them.
        events = [_without(event, "worker") if "request" in event else event for event in events]
        observes = {kind: fields for kind, fields in observes.items() if kind not in ("placed", "admitted")}
    if any(_left_early(handoff, driver.exchanges[request]) for request, handoff in evidence.handoffs.items()):
        del observes["source_released"], observes["handoff_completed"]
    # A reason is pieced together from logs, for people. Dynamo tells its client none.
    observes["terminal"].remove("reason")
    events = [event for event in events if event["kind"] in observes]
    for event in events:
        observes[event["kind"]] = [name for name in observes[event["kind"]] if name in event]
    header = make_header(driver.scenario, "dynamo", "real", observes, version)
    if "admitted" in observes:
        # An admission is dated at the send, which says nothing of how many ran at once.
        del header["pools"]["agg"]["max_num_seqs"]
    return EventLog(header | driver.lateness.header(), events + last)


def _left_early(handoff: Handoff, exchange: InFlightRequest) -> bool:
    """A destination that gives a request up once it is active hangs up, maybe before the only sign of the release."""
    return exchange.status in ("failed", "rejected") and handoff.time_of("destination_activated") is not None


def _without(event: Event, name: str) -> Event:
    return {key: value for key, value in event.items() if key != name}


def _story(exchange: InFlightRequest, seen: list[Event], evidence: Evidence) -> Iterator[Event]:
    """One request's events, each placement just before the first thing that happened in its pool."""
    spec, request = evidence.driver.scenario.spec, exchange.request
    workers = {pool: number for pool, number, process in evidence.stack.everyone if request.uuid in process.received}
    arrival, *rest = seen
    if handoff := evidence.handoffs.get(request.id):
        rest = sorted([*_steps(handoff, exchange, spec), *rest], key=itemgetter("t_ms"))
    yield arrival
    unplaced = dict(workers)

    def placed(pool: str, t_ms: float) -> Iterator[Event]:
        if pool in unplaced:
            yield {"t_ms": t_ms, "kind": "placed", "request": request.id, "pool": pool, "worker": unplaced.pop(pool)}

    yield from placed(spec.pools[-1 if spec.pools[0].rank.backend == "sglang" else 0].name, arrival["t_ms"])
    for event in rest:
        if "pool" in event:
            yield from placed(event["pool"], event["t_ms"])
            known = event["pool"] in workers
            event = event | {"worker": workers[event["pool"]]} if known else _without(event, "worker")
        yield _explained(event, exchange, evidence) if event["kind"] == "terminal" else event


def _steps(handoff: Handoff, exchange: InFlightRequest, spec: ReplaySpec) -> Iterator[Event]:
    request = exchange.request.id
    for t_ms, kind, fields in handoff.steps:
        if kind == "source_held" and handoff.destination_first:
            t_ms = _held_ms(handoff, t_ms, exchange, spec)
        yield {"t_ms": t_ms, "kind": kind, "request": request, **fields}
    if handoff.connection.closed.is_set() and handoff.time_of("handoff_completed") is None and exchange.status:
        t_ms = max([exchange.ended_ms, *(step[0] for step in handoff.steps)])
        yield {"t_ms": t_ms, "kind": "handoff_completed", "request": request, "outcome": "canceled"}


def _held_ms(handoff: Handoff, seen_ms: float, exchange: InFlightRequest, spec: ReplaySpec) -> float:
    """Here the transfer starts as the frame is sent, and the frame may be seen late.

    So the hold is dated early enough for the transfer, but never before the reservation, which the relay passed on.
    """
    reserved = next((step for step in handoff.steps if step[1] == "destination_reserved"), None)
    rank = spec.pools[0].rank
    if reserved is None or reserved[0] > seen_ms or not (rank.transfer_bytes_per_token and rank.kv_transfer_bandwidth):
        return seen_ms
    whole = rank.kv_transfer_timing_mode == "full_prompt"
    tokens = exchange.request.input_length if whole else reserved[2]["missing_tokens"]
    cost_ms = tokens * rank.transfer_bytes_per_token / rank.kv_transfer_bandwidth / 1e6
    return float(max(reserved[0], min(seen_ms, (handoff.time_of("destination_activated") or inf) - cost_ms)))


def _explained(end: Event, exchange: InFlightRequest, evidence: Evidence) -> Event:
    """A client is told only of an internal error. The logs have the cause."""
    if end["status"] != "failed":
        return end
    uuid, stack = exchange.request.uuid, evidence.stack
    processes = [*(process for *_, process in stack.everyone), stack.frontend]
    said = {p.name: stack.endpoint.quoted(p.complaints[uuid]) for p in processes if uuid in p.complaints}
    length = exchange.request.input_length
    said |= {p.name: p.too_long[length] for p in processes if uuid in p.received and length in p.too_long}
    sentences = [end["reason"], *(f"The {name} logged: {text}" for name, text in said.items())]
    if any("handoff session limit" in text for text in said.values()):
        sentences.append(_SESSION_LIMIT.format(evidence.driver.scenario.spec.pools[0].rank.max_num_seqs))
    rejected = not exchange.reply.pieces and any(_REJECTION.search(text) for text in said.values())
    return end | {"status": "rejected" if rejected else "failed", "reason": ". ".join(sentences)}


def _finals(evidence: Evidence) -> Iterator[Event]:
    """Gauges name no requests, so a worker that is not idle is reported as a stall instead."""
    for (pool, worker), gauges in evidence.finals.items():
        blocks = {} if gauges.used_blocks is None else {"used_blocks": gauges.used_blocks}
        yield {
            "t_ms": evidence.end_ms,
            "kind": "worker_final",
            "pool": pool,
            "worker": worker,
            **blocks,
            "requests": [],
        }
