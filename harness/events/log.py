"""The event log: its vocabulary, its form in memory, and what a log observes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

# The vocabulary of the event log. `docs/event-log.md` says what each kind and field means.


FORMAT: Final = "harness.events"
VERSION: Final = 1

_AT = ("pool", "worker")

FIELDS: Final[dict[str, tuple[str, ...]]] = {
    "arrived": ("input_length", "requested_output_length", "blocks"),
    "queued": ("pool",),
    "placed": (*_AT, "overlap_blocks", "best_overlap_blocks"),
    "router_heard": (*_AT, "until_ms"),
    "admitted": (*_AT, "reused_input_tokens"),
    "preempted": _AT,
    "first_token": _AT,
    "token": (*_AT, "index"),
    "terminal": ("status", "output_length", "reason"),
    "source_held": (*_AT, "output_length"),
    "destination_accepted": _AT,
    "destination_reserved": (*_AT, "missing_tokens"),
    "transfer_started": ("tokens", "duration_ms"),
    "transfer_completed": (),
    "destination_activated": _AT,
    "source_released": _AT,
    "source_canceled": _AT,
    "destination_canceled": _AT,
    "handoff_completed": ("outcome",),
    "kv_stored": (*_AT, "first_block", "blocks"),
    "kv_removed": (*_AT, "blocks"),
    "unblocked": (*_AT, "holder"),
    "fault": ("fault",),
    "worker_lost": _AT,
    "worker_starting": _AT,
    "startup_canceled": _AT,
    "worker_ready": _AT,
    "worker_draining": _AT,
    "worker_removed": (*_AT, "used_blocks", "requests"),
    "worker_final": (*_AT, "used_blocks", "requests"),
    "time_limit": ("last_active_ms",),
    "stalled": ("requests", "reason"),
}
"""Each kind's fields beyond `t_ms`, `kind` and `request`, in the order in which they are written."""

LIFECYCLE: Final = ("worker_starting", "startup_canceled", "worker_ready", "worker_draining", "worker_removed")
"""The kinds that scaling brings about."""


# An event log in memory. Header and events are plain JSON objects, exactly as they stand in a file.


Event = dict[str, Any]
Header = dict[str, Any]


@dataclass(frozen=True, slots=True)
class EventLog:
    """What one target did with one scenario. Events are in order of time, and of cause within one instant."""

    header: Header
    events: list[Event]


# What a log can show: the kinds, and their fields, that its target observes.


Observation = dict[str, frozenset[str]]
"""Each observed kind, with its observed fields. Free text (`reason`) is never part of it."""


def _judged(kind: str, fields: Iterable[str]) -> frozenset[str]:
    return frozenset(fields).intersection(FIELDS[kind]) - {"reason"}


def carried(events: Iterable[Event]) -> Observation:
    """The kinds in the order in which they first occur, each with the fields that all its events have."""
    seen: Observation = {}
    for kind, *keys in dict.fromkeys((event["kind"], *event) for event in events):
        fields = _judged(kind, keys)
        seen[kind] = seen.get(kind, fields) & fields
    return seen


def observed(log: EventLog) -> Observation:
    return declared(log.header, carried(log.events))


def declared(header: Header, occurring: Observation) -> Observation:
    """What the header declares or, if it is silent, what occurs, and the ends of requests even if none does."""
    if "observes" not in header:
        return {"terminal": frozenset()} | occurring
    return {kind: _judged(kind, fields) for kind, fields in header["observes"].items()}


def common(a: Observation, b: Observation) -> Observation:
    return {kind: a[kind] & b[kind] for kind in FIELDS if kind in a and kind in b}


def restricted(events: Iterable[Event], observation: Observation) -> Iterator[Event]:
    hidden = {kind: frozenset(FIELDS[kind]) - fields for kind, fields in observation.items()}
    for event in events:
        drop = hidden.get(event["kind"])
        if drop is not None:
            yield event if not drop or drop.isdisjoint(event) else {k: v for k, v in event.items() if k not in drop}


# How many workers a log pays for, over time.


def fleet_changes(events: Iterable[Event], dp_sizes: Mapping[str, int]) -> Iterator[tuple[float, str, int]]:
    """Time, pool and 1 or -1, for each worker that comes or goes. Its first rank stands for it."""
    seen: set[tuple[str, int]] = set()
    for event in events:
        kind = event["kind"]
        if kind not in LIFECYCLE or event.get("pool") not in dp_sizes or "worker" not in event:
            continue
        pool, rank = event["pool"], event["worker"]
        if rank % dp_sizes[pool]:
            continue
        if kind in ("startup_canceled", "worker_removed"):
            yield event["t_ms"], pool, -1
        elif kind != "worker_draining" and (pool, rank) not in seen:
            seen.add((pool, rank))
            yield event["t_ms"], pool, 1
