"""What a log can show: the kinds, and their fields, that its target observes."""

from collections.abc import Iterable

from harness.events.kinds import FIELDS
from harness.events.log import Event, EventLog

Observation = dict[str, frozenset[str]]
"""Each observed kind, with its observed fields. Free text (`reason`) is never part of it."""


def _judged(kind: str, fields: Iterable[str]) -> frozenset[str]:
    return frozenset(fields).intersection(FIELDS[kind]) - {"reason"}


def carried(events: Iterable[Event]) -> Observation:
    """The kinds that occur, each with the fields that all its events have."""
    seen: Observation = {}
    for kind, *keys in {(event["kind"], *event) for event in events}:
        fields = _judged(kind, keys)
        seen[kind] = seen.get(kind, fields) & fields
    return seen


def observed(log: EventLog) -> Observation:
    """What the header declares or, if it is silent, what occurs, and the ends of requests even if none does."""
    if "observes" not in log.header:
        return {"terminal": frozenset()} | carried(log.events)
    return {kind: _judged(kind, fields) for kind, fields in log.header["observes"].items()}


def common(a: Observation, b: Observation) -> Observation:
    return {kind: a[kind] & b[kind] for kind in FIELDS if kind in a and kind in b}


def restrict(log: EventLog, observation: Observation) -> EventLog:
    """The log that a target with only this observation would have written. Unchanged events are shared."""
    hidden = {kind: frozenset(FIELDS[kind]) - fields for kind, fields in observation.items()}
    events = []
    for event in log.events:
        drop = hidden.get(event["kind"])
        if drop is not None:
            events.append(event if drop.isdisjoint(event) else {k: v for k, v in event.items() if k not in drop})
    observes = {kind: [name for name in FIELDS[kind] if name in fields] for kind, fields in observation.items()}
    return EventLog(log.header | {"observes": observes}, events)
