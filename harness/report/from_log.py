"""Rebuilding records from an event log, so that every target gets the same report."""

from array import array
from dataclasses import replace
from typing import Any

from harness.events.fleet import fleet_changes
from harness.events.log import Event, EventLog
from harness.events.observation import observed
from harness.report.result import HandoffRecord, Record, Result, Routing, deadlock_warning, missed_fault_warnings
from harness.spec.engine import Rank
from harness.workload.request import Scenario

_MILESTONES = ("source_held", "destination_reserved", "transfer_started", "destination_activated", "source_released")


def result_from_log(scenario: Scenario, log: EventLog, wall_time_ms: float) -> Result:
    """Events about a request that never arrived, or a request or pool that the scenario lacks, are left out."""
    requests = {request.id: request for request in scenario.requests}
    pools, observes = scenario.spec.pools, observed(log)
    pool_names = [pool.name for pool in pools]
    records: dict[str, Record] = {}
    tokens: dict[str, array[float]] = {}
    warnings = []
    queued: dict[tuple[str, str], float] = {}
    for event in log.events:
        kind, name, pool = event["kind"], event.get("request", ""), event.get("pool", pool_names[0])
        if kind == "arrived" and name in requests:
            request = requests[name]
            if request.follows and request.follows.extends_prompt:
                request = replace(request, input_length=event.get("input_length", request.input_length))
            records[name] = Record(request, event["t_ms"])
            records[name].handoff = HandoffRecord() if len(pools) > 1 else None
        elif kind == "token":
            tokens.setdefault(name, array("d")).append(event["t_ms"])
        elif kind == "unblocked":
            warnings.append(deadlock_warning(pool, event.get("worker", "?"), event["t_ms"], name, event.get("holder")))
        elif kind == "queued":
            queued[name, pool] = event["t_ms"]
        elif name in records and pool in pool_names:
            if kind == "placed" and "worker" in event:
                records[name].placements.append(_routing(event, pool, queued.pop((name, pool), None)))
            _apply(records[name], event, pool)
    for name, record in records.items():
        if name in tokens:
            record.set_tokens(tokens[name], (0, len(tokens[name])))
        elif record.first_token_ms is not None and record.status == "completed":
            record.last_token_ms = record.terminal_ms
    if scenario.spec.faults and "fault" in observes.get("fault", ()):
        struck = ((event["request"], event.get("fault", "")) for event in log.events if event["kind"] == "fault")
        warnings += missed_fault_warnings(scenario.spec.faults, struck)
    end: Any = log.events[-1].get("last_active_ms", log.events[-1]["t_ms"]) if log.events else 0.0
    worker_seconds = {str(pool.name): pool.workers.initial_workers * end / 1000 for pool in pools}
    count = {str(pool.name): pool.workers.initial_workers for pool in pools}
    most = count.copy()
    for t_ms, name, change in fleet_changes(log.events, {pool.name: pool.role.dp_size for pool in pools}):
        worker_seconds[name] += change * (end - t_ms) / 1000
        count[name] += change
        most[name] = max(most[name], count[name])
    result = Result(scenario, list(records.values()), worker_seconds, wall_time_ms, warnings, log)
    result.has_token_times = bool(tokens) and all(r.spans or r.output_length < 2 for r in result.records)
    result.has_preemptions = "preempted" in observes
    result.stopped_early = frozenset(r.request.index for r in result.records if _stopped_early(r, pools[-1].rank))
    result.has_reuse = "reused_input_tokens" in observes.get("admitted", ())
    if "worker_ready" in observes:
        result.fleet = {name: (most[name], count[name]) for name in count}
    return result


def _stopped_early(record: Record, rank: Rank) -> bool:
    longest = rank.num_gpu_blocks * rank.block_tokens if rank.backend == "trtllm" else rank.max_model_len
    due = record.request.output_length
    if longest is not None:
        due = min(due, longest - record.request.input_length)
    return record.status == "completed" and record.output_length < due


def _routing(event: Event, pool: str, queued_ms: float | None) -> Routing:
    overlaps = event.get("overlap_blocks"), event.get("best_overlap_blocks")
    return Routing(pool, event["worker"], *overlaps, queued_ms, None if queued_ms is None else event["t_ms"])


def _apply(record: Record, event: Event, pool: str) -> None:
    kind, now = event["kind"], event["t_ms"]
    if kind == "admitted":
        record.admissions.append((pool, now, event.get("reused_input_tokens", 0)))
    elif kind == "preempted":
        record.preemptions += 1
    elif kind == "first_token":
        record.first_token_ms = now
    elif kind == "terminal" and record.status is None:
        record.status, record.reason, record.terminal_ms = event.get("status"), event.get("reason"), now
        record.output_length = event.get(
            "output_length", record.request.output_length if record.status == "completed" else 0
        )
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
