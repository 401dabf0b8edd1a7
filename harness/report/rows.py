"""Per-request rows, with Dynamo's keys. They are structs, which are made and encoded much faster than dicts."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Literal, get_args

from msgspec import UNSET, Meta, Struct, UnsetType, to_builtins
from msgspec.json import Encoder, schema_components
from msgspec.structs import fields

from harness.events.replies import latencies
from harness.events.values import PoolName, Status
from harness.report.result import HandoffRecord, Record, Result, Routing
from harness.report.summary import REPORT_VERSION

Row = dict[str, Any]

_ROWS_A_CHUNK = 64

_Pool = Annotated[str, Meta(extra_json_schema={"enum": list(get_args(PoolName))})]


class _Route(Struct, gc=False):
    """One placement."""

    pool: _Pool
    outcome: Literal["immediate", "queued"]
    queue_entered_at_ms: float | None
    released_at_ms: float | None
    queue_wait_ms: float
    logical_worker_id: int
    scheduler_id: int
    dp_rank: int
    reported_overlap_tokens: int
    selected_overlap_blocks: int | None
    best_available_overlap_blocks: int | None
    overlap_regret_blocks: int | None
    placement_replica_id: None = None


class _Admission(Struct, gc=False):
    """One admission."""

    admission_ordinal: int
    pool_admission_ordinal: int
    pool: _Pool
    at_ms: float
    reused_input_tokens: int
    is_readmission: bool


class _Row(Struct, gc=False):
    """One line of the file of --report-jsonl."""

    request_id: str
    session_id: str | None
    turn_index: int | None
    uuid: str
    arrival_time_ms: float
    dispatched_at_ms: float | None
    first_admit_ms: float | None
    terminal_time_ms: float
    first_token_ms: float | None
    last_token_ms: float | None
    ttft_ms: float | None
    ttst_ms: float | None
    e2e_latency_ms: float | None
    itl_ms: float | None
    input_length: int
    requested_output_length: int
    output_length: int | None
    reused_input_tokens: int | None = 0
    prefill_worker_idx: int | None = None
    decode_worker_idx: int | None = None
    prefill_admit_ms: float | None = None
    source_held_ms: float | None = None
    destination_reserved_ms: float | None = None
    destination_activated_ms: float | None = None
    decode_admit_ms: float | None = None
    source_released_ms: float | None = None
    decode_reused_input_tokens: int | None = None
    prefill_route_overlap_tokens: int | None = None
    decode_route_overlap_tokens: int | None = None
    routing_history: list[_Route] = []
    admission_history: list[_Admission] = []
    admission_count: int | None = 0
    readmission_count: int | None = 0
    pressure_record_ordinals: list[int] = []
    terminal_status: Status = "completed"
    terminal_reason: str | None = None
    transfer_started_ms: float | None = None
    transfer_tokens: int | None = None
    transfer_duration_ms: float | None = None
    report_version: Annotated[int, Meta(extra_json_schema={"const": REPORT_VERSION})] = REPORT_VERSION
    play_id: str | UnsetType = UNSET
    metadata: Mapping[str, Any] | UnsetType = UNSET


def row_definitions() -> dict[str, Any]:
    """Return the JSON Schemas of `Row` and of its parts, by name."""
    structs = (_Row, _Route, _Admission)
    _, schemas = schema_components(structs)
    for struct in structs:
        # To msgspec a key with a default is optional, but a row leaves out only those that are UNSET.
        required = [field.name for field in fields(struct) if field.default is not UNSET]
        schemas[struct.__name__] |= {"required": required, "additionalProperties": False}
        for value in schemas[struct.__name__]["properties"].values():
            value.pop("default", None)
    return {"Row": schemas.pop("_Row") | {"title": "Row"}} | schemas


def rows(result: Result) -> Iterator[Row]:
    """Yield one row for each request that ended, in order of arrival."""
    return map(to_builtins, _rows(result))


def json_lines(result: Result) -> Iterator[str]:
    """Yield the same rows as JSON Lines, several at a time."""
    remaining, encode = _rows(result), Encoder().encode_lines
    while lines := encode(islice(remaining, _ROWS_A_CHUNK)):
        yield lines.decode()


def _rows(result: Result) -> Iterator[_Row]:
    sizes = {str(pool.name): (pool.role.dp_size, pool.rank.block_tokens) for pool in result.scenario.spec.pools}
    shows_most = result.scenario.spec.pools[0].rank.rule_set.rows_show_most_reuse
    for record in result.records:
        if record.status is None:
            continue
        row = _row(record)
        row.terminal_status, row.terminal_reason = record.status, record.reason
        for placement in record.placements:
            row.routing_history.append(_route(placement, sizes[placement.pool]))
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
        if record.request.index in result.uncounted:
            row.output_length = None
        yield row


def _row(record: Record) -> _Row:
    request, arrival, tokens = record.request, record.arrival_ms, record.output_length
    first, second, last = record.first_token_ms, record.second_token_ms, record.last_token_ms
    ttft, tpot, e2e = latencies(arrival, first, last, tokens)
    # By position: this many keywords would go through a dict.
    row = _Row(
        request.id,
        request.session_id,
        request.turn_index,
        request.uuid,
        arrival,
        arrival if request.play_id else None,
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
    if request.play_id:
        row.play_id = request.play_id
    if request.metadata is not None:
        row.metadata = request.metadata
    return row


def _add_admissions(row: _Row, record: Record, shows_most: bool) -> None:
    """Set the admission history, and for each pool the first time and the first or the largest reuse."""
    history = row.admission_history
    most: dict[str, int] = {}
    counts: dict[str, int] = {}
    for pool, at_ms, reused in record.admissions:
        ordinal = counts.get(pool, 0)
        counts[pool] = ordinal + 1
        if not ordinal and pool == "prefill":
            row.prefill_admit_ms = at_ms
        elif not ordinal and pool == "decode":
            row.decode_admit_ms = at_ms
        if not ordinal or (shows_most and reused > most[pool]):
            most[pool] = reused
        history.append(_Admission(len(history), ordinal, pool, at_ms, reused, ordinal > 0))
    row.admission_count, row.readmission_count = len(history), len(history) - len(counts)
    row.reused_input_tokens = most.get("prefill" if record.handoff else "agg", 0)
    row.decode_reused_input_tokens = most.get("decode")


def _add_handoff(row: _Row, handoff: HandoffRecord) -> None:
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


def _route(routing: Routing, sizes: tuple[int, int]) -> _Route:
    dp_size, block_size = sizes
    entered, released = routing.queued_ms, routing.released_ms
    selected, best = routing.overlap_blocks, routing.best_overlap_blocks
    return _Route(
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
