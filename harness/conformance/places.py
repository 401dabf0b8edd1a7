"""Everything that is wrong with a log, one place at a time, as known divergences are matched against it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from hashlib import sha256
from math import inf
from typing import Any

from harness.checks import compare_logs
from harness.checks.compare.logs import Level
from harness.checks.history import close
from harness.checks.verdict import Finding, Verdict
from harness.events.log import EventLog, observed
from harness.events.normalize import normalize

COMPARISONS: tuple[Level, ...] = ("exact", "causal")
"""The rules that two logs break where they part."""

_NEVER_SET_ASIDE = ("arrived", "terminal", "stalled")


@dataclass(frozen=True, slots=True)
class Place:
    """One rule, broken once."""

    rule: str
    message: str
    request: str | None = None
    field: str | None = None
    """`kind.field`, or the kind of the event if no single field is to blame."""
    pool: str | None = None
    value: Any = None
    """What the target has there, if that is the same on every clock."""
    after_parting: bool = False
    """Whether the two runs were out of step by then, which may be the whole cause."""
    source: Finding | None = None

    @property
    def is_a_value(self) -> bool:
        """Whether a field's value differs, rather than a time or the presence of an event."""
        return "." in (self.field or "") and not (self.field or "").endswith(".t_ms")

    def finding(self) -> Finding:
        """Return this place as a finding of its own."""
        source = self.source or Finding(self.rule, self.request, self.message)
        return replace(source, rule=self.rule, others=0, more=())


def places_of(findings: Iterable[Finding]) -> list[Place]:
    return [_place(replace(place, log=finding.log)) for finding in findings for place in (finding, *finding.more)]


def _place(finding: Finding) -> Place:
    event = next(filter(None, finding.events), None)
    # The events around a place stay out of its text, or any word of theirs would pass for a description of it.
    text = "\n".join([finding.message, *(() if event else finding.context)])
    place = Place(finding.rule, f"request {finding.request}: {text}" if finding.request else text, finding.request)
    if event is None:
        return replace(place, field=finding.field, source=finding)
    name = (finding.field.partition(".")[2] or "kind") if finding.field else "requests"
    value = None if name == "t_ms" else (finding.events[-1] or {}).get(name)
    return replace(place, field=finding.field or event["kind"], pool=event.get("pool"), value=value, source=finding)


def all_places(verdict: Verdict, reference: EventLog, log: EventLog, name: str, *, parted: bool = False) -> list[Place]:
    """List the places of a verdict on these logs. `parted` says that the runs are known to be out of step."""
    places = places_of(finding for finding in verdict.findings if finding.rule not in COMPARISONS)
    for rule in COMPARISONS:
        if any(finding.rule == rule for finding in verdict.findings):
            found = _differences(reference, log, "causal" if parted else rule, name)
            places += [replace(place, rule=rule) for place in found]
    return places


def _differences(reference: EventLog, log: EventLog, level: Level, name: str) -> Iterator[Place]:
    """Yield every difference between two logs, the earliest first.

    A comparison stops where a request's events part. So each field that differs is set aside, and the logs compared
    again. Once times or batches have parted, what is left to compare is what no batching can change.
    """
    seen = {kind: sorted(fields) for kind, fields in observed(log).items()}
    while True:
        rest = EventLog(log.header | {"observes": seen}, log.events)
        verdict = compare_logs(reference, rest, level, names=("offline", name), stall_known=True)
        findings = [finding for finding in verdict.findings if finding.rule == level]
        if not findings:
            return
        places = places_of(findings)
        parting, places = _split_at_parting(places) if level == "exact" else (None, places)
        first = next((place for place in places if not place.after_parting), None)
        if first is None:
            yield from filter(None, (parting, *places))
            level = "causal"
            continue
        kind, _, key = str(first.field).partition(".")
        if key:
            left = {other: [f for f in fields if (other, f) != (kind, key)] for other, fields in seen.items()}
        else:
            left = {k: fields for k, fields in seen.items() if k in _NEVER_SET_ASIDE or k not in (kind, first.value)}
        if left == seen:
            yield from places
            return
        yield from (place for place in places if place.field == first.field)
        seen = left


def _split_at_parting(places: list[Place]) -> tuple[Place | None, list[Place]]:
    """Return the first difference in times or batches, and the differing values. It may have caused the later ones."""
    parting, parted_ms, values = None, inf, []
    for place in places:
        times = [event["t_ms"] for event in place.finding().events if event]
        moved = not close(min(times), max(times))
        if parting is None and (moved or not place.is_a_value):
            field = f"{str(place.field).partition('.')[0]}.t_ms"
            parting, parted_ms = replace(place, field=field, value=None) if place.is_a_value else place, min(times)
        if place.is_a_value:
            values.append(replace(place, after_parting=moved or min(times) > parted_ms))
    return parting, values


def digest_of(log: EventLog) -> str | None:
    """Hash a run's events, without the wording of reasons. None on a real clock, where no run repeats."""
    if log.header.get("clock") != "virtual":
        return None
    events = [
        {key: round(float(value), 6) if key.endswith("_ms") else value for key, value in e.items() if key != "reason"}
        for e in normalize(log).events
    ]
    return f"log-{sha256(json.dumps(events, sort_keys=True).encode()).hexdigest()[:12]}"
