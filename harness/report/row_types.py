"""The keys of a per-request row, which are Dynamo's. Structs are made and encoded much faster than dicts."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.json import schema_components
from msgspec.structs import fields

from harness.events.values import PoolName, Status
from harness.report.summary import REPORT_VERSION

_Pool = Annotated[str, Meta(extra_json_schema={"enum": list(get_args(PoolName))})]


class Route(Struct, gc=False):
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


class Admission(Struct, gc=False):
    """One admission."""

    admission_ordinal: int
    pool_admission_ordinal: int
    pool: _Pool
    at_ms: float
    reused_input_tokens: int
    is_readmission: bool


class RowFields(Struct, gc=False):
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
    routing_history: list[Route] = []
    admission_history: list[Admission] = []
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
    structs = (RowFields, Route, Admission)
    _, schemas = schema_components(structs)
    for struct in structs:
        # To msgspec a key with a default is optional, but a row leaves out only those that are UNSET.
        required = [field.name for field in fields(struct) if field.default is not UNSET]
        schemas[struct.__name__] |= {"required": required, "additionalProperties": False}
        for value in schemas[struct.__name__]["properties"].values():
            value.pop("default", None)
    return {"Row": schemas.pop("RowFields") | {"title": "Row"}} | schemas
