"""What a log can show: the kinds, and their fields, that its target observes."""

from collections.abc import Iterable, Iterator

from harness.events.kinds import FIELDS
from harness.events.log import Event, EventLog, Header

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
