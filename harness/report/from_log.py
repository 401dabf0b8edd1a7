"""Rebuilding records from an event log, so that every target gets the same report."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.events.log import Event, EventLog, Header, fleet_changes, observed
from harness.events.replies import reply_of
from harness.handoff.faults import unfired_warnings
from harness.report.result import HandoffRecord, Record, Result, Routing, deadlock_warning
from harness.report.timeline import Timeline
from harness.util.target_names import is_url
from harness.workload.request import Scenario

_MILESTONES = ("source_held", "destination_reserved", "transfer_started", "destination_activated", "source_released")


def result_from_log(scenario: Scenario, log: EventLog, wall_time_ms: float) -> Result:
    """Events about a request that never arrived, or a request or pool that the scenario lacks, are left out."""
    requests = {request.id: request for request in scenario.requests}
    pools, observes = scenario.spec.pools, observed(log)
    pool_names = [pool.name for pool in pools]
    records: dict[str, Record] = {}
    by_request: defaultdict[str, list[Event]] = defaultdict(list)
    warnings = []
    shares_links = log.header.get("transfer", {}).get("shared_links")
    queued: dict[tuple[str, str], float] = {}
    for event in log.events:
        kind, name, pool = event["kind"], event.get("request", ""), event.get("pool", pool_names[0])
        by_request[name].append(event)
        if kind == "arrived" and name in requests:
            request = requests[name]
            if request.follows and request.follows.extends_prompt:
                request = replace(request, input_length=event.get("input_length", request.input_length))
            records[name] = Record(request, event["t_ms"])
            records[name].handoff = HandoffRecord() if len(pools) > 1 else None
        elif kind == "unblocked":
            warnings.append(deadlock_warning(pool, event.get("worker", "?"), event["t_ms"], name, event.get("holder")))
        elif kind == "queued":
            queued[name, pool] = event["t_ms"]
        elif name in records and pool in pool_names:
            if kind == "placed" and "worker" in event:
                records[name].placements += (_routing(event, pool, queued.pop((name, pool), None)),)
            _apply(records[name], event, pool)
            if kind == "transfer_completed" and shares_links and (handoff := records[name].handoff):
                handoff.end_transfer(event["t_ms"])
    if scenario.spec.faults and "fault" in observes.get("fault", ()):
        fired = ((event["request"], event.get("fault", "")) for event in log.events if event["kind"] == "fault")
        warnings += unfired_warnings(scenario.spec.faults, fired)
    end: Any = log.events[-1].get("last_active_ms", log.events[-1]["t_ms"]) if log.events else 0.0
    worker_seconds = {str(pool.name): pool.workers.initial_workers * end / 1000 for pool in pools}
    count = {str(pool.name): pool.workers.initial_workers for pool in pools}
    most = count.copy()
    for t_ms, name, change in fleet_changes(log.events, {pool.name: pool.role.dp_size for pool in pools}):
        worker_seconds[name] += change * (end - t_ms) / 1000
        count[name] += change
        most[name] = max(most[name], count[name])
    if is_url(log.header.get("target", "")):
        worker_seconds = {}
    result = Result(scenario, list(records.values()), worker_seconds, wall_time_ms, warnings, log)
    _add_replies(result, by_request, log.header)
    result.was_cut = any(event["kind"] == "time_limit" for event in log.events)
    result.has_preemptions = "preempted" in observes
    result.has_reuse = "reused_input_tokens" in observes.get("admitted", ())
    # A client learns of an admission only from the reply, and dates it at the arrival.
    dated = [at_ms == record.arrival_ms for record in result.records for _, at_ms, _ in record.admissions[:1]]
    result.has_admissions = "admitted" in observes and (log.header.get("clock") == "virtual" or not all(dated))
    if "worker_ready" in observes:
        result.fleet = {name: (most[name], count[name]) for name in count}
    return result


def _add_replies(result: Result, by_request: Mapping[str, list[Event]], header: Header) -> None:
    early, uncounted = set(), set()
    timeline, tick = Timeline(result.token_gaps), 0
    for record in result.records:
        events = by_request[record.request.id]
        reply = reply_of(events, header)
        times = [event["t_ms"] for event in events if event["kind"] == "token"]
        if times and len(times) == reply.length:
            spans = [tick, tick + len(times)]
            for time_ms in times:
                timeline.enter(tick, time_ms)
                tick += 1
            timeline.give_tokens(record, spans)
            if record.status == "completed" and not reply.stopped_early:
                timeline.count_gaps(spans)
        elif reply.completed and reply.length not in (0, 1):
            result.has_token_times = False
        record.first_token_ms, record.last_token_ms = reply.first_ms, reply.last_ms
        record.output_length = reply.length or 0
        if reply.stopped_early:
            early.add(record.request.index)
        if reply.length is None and record.status is not None:
            uncounted.add(record.request.index)
    timeline.close(tick)
    result.stopped_early, result.uncounted = frozenset(early), frozenset(uncounted)


def _routing(event: Event, pool: str, queued_ms: float | None) -> Routing:
    routing = Routing(pool, event["worker"], event.get("overlap_blocks"), event.get("best_overlap_blocks"))
    if queued_ms is not None:
        routing.queued_ms, routing.released_ms = queued_ms, event["t_ms"]
    return routing


def _apply(record: Record, event: Event, pool: str) -> None:
    kind, now = event["kind"], event["t_ms"]
    if kind == "admitted":
        record.admissions += ((pool, now, event.get("reused_input_tokens", 0)),)
    elif kind == "preempted":
        record.preemptions += 1
    elif kind == "terminal" and record.status is None:
        record.status, record.reason, record.terminal_ms = event.get("status"), event.get("reason"), now
    if record.handoff:
        _apply_to_handoff(record.handoff, event)


def _apply_to_handoff(handoff: HandoffRecord, event: Event) -> None:
    kind = event["kind"]
    if kind in _MILESTONES:
        setattr(handoff, f"{kind}_ms", event["t_ms"])
    if kind == "transfer_started":
        handoff.transfer_tokens, handoff.transfer_duration_ms = event.get("tokens"), event.get("duration_ms")
    elif kind == "placed" and event.get("pool") == "prefill":
        handoff.prefill_worker = event.get("worker")
    elif kind in ("destination_accepted", "destination_reserved"):
        handoff.decode_worker = event.get("worker")
