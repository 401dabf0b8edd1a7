"""Per-request rows, with Dynamo's keys."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.report.result import HandoffRecord, Record, Result, Routing
from harness.report.summary import REPORT_VERSION

Row = dict[str, Any]

_NO_HANDOFF = HandoffRecord()


def rows(result: Result) -> Iterator[Row]:
    """One row for each request that ended, in order of arrival."""
    sizes = {str(pool.name): (pool.role.dp_size, pool.rank.block_tokens) for pool in result.scenario.spec.pools}
    ended = (_row(record, sizes) for record in result.records if record.status is not None)
    return ended if result.has_reuse else (row | {"reused_input_tokens": None} for row in ended)


def _row(record: Record, sizes: Mapping[str, tuple[int, int]]) -> Row:
    request, arrival, tokens = record.request, record.arrival_ms, record.output_length
    first, second, last = record.first_token_ms, record.second_token_ms, record.last_token_ms
    handoff = record.handoff or _NO_HANDOFF
    history, first_admit, most_reuse = _admissions(record)
    routes = [_routing(placement, *sizes[placement.pool]) for placement in record.placements]
    decode_worker = handoff.decode_worker if record.handoff or not routes else routes[0]["scheduler_id"]
    overlaps = {route["pool"]: route["reported_overlap_tokens"] for route in routes} if record.handoff else {}
    row: Row = {
        "request_id": request.id,
        "session_id": request.session_id,
        "turn_index": request.turn_index,
        "uuid": request.uuid,
        "arrival_time_ms": arrival,
        "dispatched_at_ms": arrival if request.play_id else None,
        "first_admit_ms": record.admissions[0][1] if record.admissions else None,
        "terminal_time_ms": record.terminal_ms,
        "first_token_ms": first,
        "last_token_ms": last,
        "ttft_ms": None if first is None else first - arrival,
        "ttst_ms": None if first is None or second is None else second - first,
        "e2e_latency_ms": None if last is None else last - arrival,
        "itl_ms": None if first is None or last is None or tokens < 2 else (last - first) / (tokens - 1),
        "input_length": request.input_length,
        "requested_output_length": request.output_length,
        "output_length": tokens,
        "reused_input_tokens": most_reuse.get("prefill" if record.handoff else "agg", 0),
        "prefill_worker_idx": handoff.prefill_worker,
        "decode_worker_idx": decode_worker,
        "prefill_admit_ms": first_admit.get("prefill"),
        "source_held_ms": handoff.source_held_ms,
        "destination_reserved_ms": handoff.destination_reserved_ms,
        "destination_activated_ms": handoff.destination_activated_ms,
        "decode_admit_ms": first_admit.get("decode"),
        "source_released_ms": handoff.source_released_ms,
        "decode_reused_input_tokens": most_reuse.get("decode"),
        "prefill_route_overlap_tokens": overlaps.get("prefill"),
        "decode_route_overlap_tokens": overlaps.get("decode"),
        "routing_history": routes,
        "admission_history": history,
        "admission_count": len(history),
        "readmission_count": len(history) - len(first_admit),
        "pressure_record_ordinals": [],
        "terminal_status": record.status,
        "terminal_reason": record.reason,
        "transfer_started_ms": handoff.transfer_started_ms,
        "transfer_tokens": handoff.transfer_tokens,
        "transfer_duration_ms": handoff.transfer_duration_ms,
        "report_version": REPORT_VERSION,
    }
    if request.play_id:
        row["play_id"] = request.play_id
    if request.metadata is not None:
        row["metadata"] = request.metadata
    return row


def _admissions(record: Record) -> tuple[list[Row], dict[str, float], dict[str, int]]:
    """The history, and for each pool the first time and the largest reuse."""
    history: list[Row] = []
    first: dict[str, float] = {}
    most: dict[str, int] = {}
    counts: dict[str, int] = {}
    for pool, at_ms, reused in record.admissions:
        ordinal = counts.get(pool, 0)
        counts[pool] = ordinal + 1
        if not ordinal:
            first[pool] = at_ms
        if not ordinal or reused > most[pool]:
            most[pool] = reused
        history.append(
            {
                "admission_ordinal": len(history),
                "pool_admission_ordinal": ordinal,
                "pool": pool,
                "at_ms": at_ms,
                "reused_input_tokens": reused,
                "is_readmission": ordinal > 0,
            }
        )
    return history, first, most


def _routing(routing: Routing, dp_size: int, block_size: int) -> Row:
    entered, released = routing.queued_ms, routing.released_ms
    selected, best = routing.overlap_blocks, routing.best_overlap_blocks
    return {
        "pool": routing.pool,
        "outcome": "immediate" if entered is None else "queued",
        "queue_entered_at_ms": entered,
        "released_at_ms": released,
        "queue_wait_ms": 0.0 if entered is None or released is None else released - entered,
        "logical_worker_id": routing.scheduler_id // dp_size,
        "scheduler_id": routing.scheduler_id,
        "dp_rank": routing.scheduler_id % dp_size,
        "reported_overlap_tokens": (selected or 0) * block_size,
        "selected_overlap_blocks": selected,
        "best_available_overlap_blocks": best,
        "overlap_regret_blocks": None if selected is None or best is None else best - selected,
        "placement_replica_id": None,
    }
