"""What a line of an event log may hold. The reader and the published JSON Schema both come from here."""

from copy import deepcopy
from typing import Any

from harness.events.log import FIELDS, FORMAT, LIFECYCLE, VERSION, Event, Header
from harness.events.shapes import (
    BOOLEAN,
    TEXT,
    Shape,
    ShapeError,
    integer,
    list_of,
    non_negative_number,
    nullable,
    one_of,
    record,
)

POOLS = ("agg", "prefill", "decode")
WITHOUT_REQUEST = frozenset(
    {"router_heard", "kv_removed", "worker_lost", "worker_final", "time_limit", "stalled", *LIFECYCLE}
)

_COUNT, _POSITIVE, _AMOUNT = integer(0), integer(1), non_negative_number()

_FIELD_SHAPES = {
    "input_length": _COUNT,
    "requested_output_length": _COUNT,
    "blocks": list_of(integer()),
    "pool": one_of(*POOLS),
    "worker": _COUNT,
    "reused_input_tokens": _COUNT,
    "index": _COUNT,
    "status": one_of("completed", "rejected", "failed", "canceled"),
    "output_length": _COUNT,
    "reason": TEXT,
    "overlap_blocks": _COUNT,
    "best_overlap_blocks": _COUNT,
    "missing_tokens": _COUNT,
    "tokens": _COUNT,
    "duration_ms": _AMOUNT,
    "outcome": one_of("success", "canceled"),
    "first_block": _COUNT,
    "holder": nullable(TEXT),
    "last_active_ms": _AMOUNT,
    "until_ms": _AMOUNT,
    "fault": one_of(
        "cancel", "timeout", "fail", "disconnect", "kill", "duplicate", "drop", "delay", "full_destination"
    ),
    "used_blocks": _COUNT,
    "requests": list_of(TEXT),
}


def fields_of(kind: str) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The required fields, and the kind's own. Those are optional, because a target may be unable to observe them."""
    always = {"t_ms": _AMOUNT, "kind": one_of(kind)} | ({} if kind in WITHOUT_REQUEST else {"request": TEXT})
    return always, {name: _FIELD_SHAPES[name] for name in FIELDS[kind]}


def _event_shape(kind: str) -> Shape:
    always, own = fields_of(kind)
    return record(always | own, required=tuple(always))


def _read_version(value: Any) -> int:
    if _COUNT.read(value) != VERSION:
        raise ShapeError(f"this release reads version {VERSION} of the event log, not version {value}")
    return VERSION


_EVENTS = {kind: _event_shape(kind) for kind in FIELDS}
_ANY_EVENT = record({"kind": one_of(*FIELDS)}, required=("kind",), closed=False)

_POOL = record(
    {
        "engine_type": one_of("vllm", "sglang", "trtllm"),
        "rules": TEXT,
        "workers": _POSITIVE,
        "dp_size": _POSITIVE,
        "gpus_per_worker": _POSITIVE,
        "block_size": _POSITIVE,
        "num_blocks": _POSITIVE,
        "max_num_seqs": nullable(_POSITIVE),
        "max_model_len": nullable(_POSITIVE),
        "prefix_caching": BOOLEAN,
        "speculative": BOOLEAN,
    }
)
_TRANSFER = record(
    {
        "timing_mode": one_of("full_prompt", "destination_missing"),
        "bytes_per_token": nullable(_POSITIVE),
        "bandwidth_gb_s": nullable(_AMOUNT),
        "fallback_ms": _AMOUNT,
    }
)
_AFTER = record(
    {"request": TEXT, "trigger": one_of("completion", "dispatch"), "delay_ms": _AMOUNT},
    required=("request", "trigger", "delay_ms"),
)
_WAIT = record(
    {"request": TEXT, "play": TEXT, "not_before_ms": _AMOUNT, "after": list_of(_AFTER), "added_tokens": _COUNT},
    required=("request", "not_before_ms", "after"),
)
_ASKED = record(
    {
        "request": TEXT,
        "input_length": _COUNT,
        "output_length": _COUNT,
        "arrival_ms": _AMOUNT,
        "prefix_of": TEXT,
        "prefix_length": _COUNT,
        "faults": list_of(_FIELD_SHAPES["fault"]),
    },
    required=("request", "input_length", "output_length"),
)
_SPECIFIED = record(
    {
        "requests": list_of(_ASKED),
        "scaling": BOOLEAN,
        "contradicted": list_of(record(dict.fromkeys(("key", "spec", "log"), TEXT), required=("key", "spec", "log"))),
        "server": record({"chance_tokens": nullable(_COUNT), "reserved_tokens": _COUNT}, required=("chance_tokens",)),
    },
    required=("requests", "scaling"),
)
_OBSERVES = record({kind: list_of(one_of(*fields)) for kind, fields in FIELDS.items()})
_IDENTITY = {"format": one_of(FORMAT), "version": Shape({"const": VERSION}, _read_version)}
_HEADER = record(
    _IDENTITY
    | {
        "target": TEXT,
        "target_version": TEXT,
        "clock": one_of("virtual", "real"),
        "lateness_ms": _AMOUNT,
        "late_spells": list_of(record({"t_ms": _AMOUNT, "late_ms": _AMOUNT}, required=("t_ms", "late_ms"))),
        "request_count": _COUNT,
        "max_sim_time_ms": _AMOUNT,
        "max_in_flight": _POSITIVE,
        "placement": one_of("round_robin", "kv_router", "custom"),
        "waits": list_of(_WAIT),
        "pools": record(dict.fromkeys(POOLS, _POOL)),
        "transfer": _TRANSFER,
        "specified": _SPECIFIED,
        "observes": _OBSERVES,
    },
    required=tuple(_IDENTITY),
    closed=False,
)


def read_header(value: Any) -> Header:
    """Raises ShapeError."""
    if not isinstance(value, dict) or "format" not in value:
        raise ShapeError(f'not an event log: it must begin with {{"format": "{FORMAT}", "version": {VERSION}}}')
    # Format and version come first: the rest of another version's header means nothing to us.
    record(_IDENTITY, required=tuple(_IDENTITY)).read({name: value[name] for name in _IDENTITY if name in value})
    header: Header = _HEADER.read(value)
    return header


def read_event(value: Any) -> Event:
    """Raises ShapeError."""
    try:
        shape = _EVENTS[value["kind"]]
    except (KeyError, TypeError):
        shape = _ANY_EVENT  # It cannot accept this value, and says why.
    event: Event = shape.read(value)
    return event


def line_schema() -> dict[str, Any]:
    """The JSON Schema of one line: the header or an event."""
    shapes = {"header": _HEADER} | _EVENTS
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Event log line",
        "description": "One line of an event log: the header on the first line, an event on each of the others.",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in shapes],
        "$defs": {name: deepcopy(shape.schema) for name, shape in shapes.items()},
    }
