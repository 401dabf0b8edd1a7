"""The event log in memory, and what a log observes.

Every target writes a log, and everything that judges or reports a run reads only that. The header and the events are
plain JSON objects, exactly as they stand in a file; `header` and `kinds` define them. A target *observes* some kinds
and fields, and two logs are compared on what both observe.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from harness.events.kinds import EVENT_TYPES

FORMAT: Final = "harness.events"
VERSION: Final = 1

FIELDS: Final[dict[str, tuple[str, ...]]] = {
    kind: tuple(name for name in struct.__struct_fields__ if name not in ("t_ms", "request"))
    for kind, struct in EVENT_TYPES.items()
}
"""Each kind's fields beyond `t_ms`, `kind` and `request`, in the order in which they are written."""

WITHOUT_REQUEST: Final = frozenset(k for k, struct in EVENT_TYPES.items() if "request" not in struct.__struct_fields__)

LIFECYCLE: Final = ("worker_starting", "startup_canceled", "worker_ready", "worker_draining", "worker_removed")
"""The kinds that scaling brings about."""

OF_SERVERS: Final = ("wrong_token", "leak", "resent", "preemptions")
"""The kinds that come only from watching a running server."""

Event = dict[str, Any]
Header = dict[str, Any]


@dataclass(frozen=True, slots=True)
class EventLog:
    """What one target did with one scenario. Events are in order of time, and of cause within one instant."""

    header: Header
    events: Sequence[Event]
    """A list, unless the log is long and stays on disk."""


Observation = dict[str, frozenset[str]]
"""Each observed kind, with its observed fields. Free text (`reason`) is never part of it."""


def _judged(kind: str, fields: Iterable[str]) -> frozenset[str]:
    return frozenset(fields).intersection(FIELDS[kind]) - {"reason"}


def carried(events: Iterable[Event]) -> Observation:
    """List the kinds in the order in which they first occur, each with the fields that all its events have."""
    seen: Observation = {}
    for kind, *keys in dict.fromkeys((event["kind"], *event) for event in events):
        fields = _judged(kind, keys)
        seen[kind] = seen.get(kind, fields) & fields
    return seen


def observed(log: EventLog) -> Observation:
    return declared(log.header, carried(log.events))


def declared(header: Header, occurring: Observation) -> Observation:
    """Return what the header declares. A silent header declares what occurs, and `terminal` in any case."""
    if "observes" not in header:
        return {"terminal": frozenset()} | occurring
    return {kind: _judged(kind, fields) for kind, fields in header["observes"].items()}


def common(a: Observation, b: Observation) -> Observation:
    return {kind: a[kind] & b[kind] for kind in FIELDS if kind in a and kind in b}


def restricted(events: Iterable[Event], observation: Observation) -> Iterator[Event]:
    return without_hidden(events, hidden_fields(observation))


def hidden_fields(observation: Observation) -> dict[str, frozenset[str]]:
    """Return each observed kind with the fields that are not observed."""
    return {kind: frozenset(FIELDS[kind]) - fields for kind, fields in observation.items()}


def without_hidden(events: Iterable[Event], hidden: Mapping[str, frozenset[str]]) -> Iterator[Event]:
    """Yield the events of the kinds in `hidden`, without its fields."""
    for event in events:
        drop = hidden.get(event["kind"])
        if drop is not None:
            yield event if not drop or drop.isdisjoint(event) else {k: v for k, v in event.items() if k not in drop}


def fleet_changes(events: Iterable[Event], dp_sizes: Mapping[str, int]) -> Iterator[tuple[float, str, int]]:
    """Yield the time, the pool and 1 or -1 for each worker that comes or goes. Its first rank stands for it."""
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
