"""Per-request rows."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Final

from msgspec import to_builtins
from msgspec.json import Encoder

from harness.events.latencies import latencies
from harness.report.result import HandoffRecord, Record, Result, Routing
from harness.report.row_types import Admission, Route, RowFields

Row = dict[str, Any]

_ROWS_A_CHUNK: Final = 64


def rows(result: Result) -> Iterator[Row]:
    """Yield one row for each request that ended, in order of arrival."""
    return map(to_builtins, _rows(result))


def json_lines(result: Result) -> Iterator[bytes]:
    """Yield the same rows as JSON Lines in UTF-8, several at a time."""
    remaining, encode = _rows(result), Encoder().encode_lines
    while lines := encode(islice(remaining, _ROWS_A_CHUNK)):
        yield lines


def _rows(result: Result) -> Iterator[RowFields]:
    sizes = {str(pool.name): (pool.role.dp_size, pool.rank.block_tokens) for pool in result.scenario.spec.pools}
    shows_most = result.scenario.spec.pools[0].rank.rule_set.rows_show_most_reuse
    for record in result.records:
        if record.status is None:
            continue
        row = _row(record)
        if record.status != "completed" or record.reason is not None:
            row.terminal_status, row.terminal_reason = record.status, record.reason
        routes = row.routing_history
        for placement in record.placements:
            routes.append(_route(placement, sizes[placement.pool]))
        _add_admissions(row, record, shows_most)
        if record.handoff:
            _add_handoff(row, record.handoff)
        elif record.placements:
            row.decode_worker_idx = record.placements[0].scheduler_id
        if not result.has_reuse:
            row.reused_input_tokens = row.decode_reused_input_tokens = None
        if not result.has_admissions:
            row.first_admit_ms = row.prefill_admit_ms = row.decode_admit_ms = None
            row.admission_history, row.admission_count, row.readmission_count = [], None, None
        if result.uncounted and record.request.index in result.uncounted:
            row.output_length = None
        yield row


def _row(record: Record) -> RowFields:
    request, arrival, tokens = record.request, record.arrival_ms, record.output_length
    first, second, last = record.first_token_ms, record.second_token_ms, record.last_token_ms
    play, metadata = request.play_id, request.metadata
    ttft, tpot, e2e = latencies(arrival, first, last, tokens)
    # By position: this many keywords would go through a dict.
    row = RowFields(
        request.id,
        request.session_id,
        request.turn_index,
        request.uuid,
        arrival,
        arrival if play else None,
        record.admissions[0][1] if record.admissions else None,
        record.terminal_ms,
        first,
        last,
        ttft,
        None if first is None or second is None else second - first,
        e2e,
        tpot,
        request.input_length,
        request.output_length,
        tokens,
    )
    if play:
        row.play_id = play
    if metadata is not None:
        row.metadata = metadata
    return row


def _add_admissions(row: RowFields, record: Record, shows_most: bool) -> None:
    """Set the admission history, and for each pool the first time and the first or the largest reuse."""
    history, admissions = row.admission_history, record.admissions
    pools, serving = 0, "prefill" if record.handoff else "agg"
    for number, (pool, at_ms, reused) in enumerate(admissions):
        ordinal = 0
        for earlier in range(number - 1, -1, -1):
            if admissions[earlier][0] == pool:
                ordinal = history[earlier].pool_admission_ordinal + 1
                break
        history.append(Admission(number, ordinal, pool, at_ms, reused, ordinal > 0))
        if not ordinal:
            pools += 1
            if pool == "prefill":
                row.prefill_admit_ms = at_ms
            elif pool == "decode":
                row.decode_admit_ms = at_ms
        if pool == serving and (not ordinal or (shows_most and reused > (row.reused_input_tokens or 0))):
            row.reused_input_tokens = reused
        elif pool == "decode" and (not ordinal or (shows_most and reused > (row.decode_reused_input_tokens or 0))):
            row.decode_reused_input_tokens = reused
    row.admission_count, row.readmission_count = len(admissions), len(admissions) - pools


def _add_handoff(row: RowFields, handoff: HandoffRecord) -> None:
    row.prefill_worker_idx = handoff.prefill_worker
    row.decode_worker_idx = handoff.decode_worker
    row.source_held_ms = handoff.source_held_ms
    row.destination_reserved_ms = handoff.destination_reserved_ms
    row.destination_activated_ms = handoff.destination_activated_ms
    row.source_released_ms = handoff.source_released_ms
    row.transfer_started_ms = handoff.transfer_started_ms
    row.transfer_tokens = handoff.transfer_tokens
    row.transfer_duration_ms = handoff.transfer_duration_ms
    for route in row.routing_history:
        if route.pool == "prefill":
            row.prefill_route_overlap_tokens = route.reported_overlap_tokens
        elif route.pool == "decode":
            row.decode_route_overlap_tokens = route.reported_overlap_tokens


def _route(routing: Routing, sizes: tuple[int, int]) -> Route:
    dp_size, block_size = sizes
    entered, released = routing.queued_ms, routing.released_ms
    selected, best = routing.overlap_blocks, routing.best_overlap_blocks
    return Route(
        routing.pool,
        "immediate" if entered is None else "queued",
        entered,
        released,
        0.0 if entered is None or released is None else released - entered,
        routing.scheduler_id // dp_size,
        routing.scheduler_id,
        routing.scheduler_id % dp_size,
        (selected or 0) * block_size,
        selected,
        best,
        None if selected is None or best is None else best - selected,
    )
