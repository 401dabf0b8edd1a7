"""Holding a log to what its case says must happen."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from harness.checks.compare.tracks import regrouped
from harness.conformance.places import Place
from harness.events.log import Event, EventLog
from harness.spec.case import (
    EventExpectation,
    Expectation,
    OrderExpectation,
    Pattern,
    RequestExpectation,
    RunningExpectation,
)

_TOLERANCE_MS = 1e-6
_SHOWN = 6
_OF_BLOCKS = ("kv_stored", "kv_removed")

# The event kind and field from which each claim about a request is read.
REQUEST_CLAIMS = {
    "status": ("terminal", "status"),
    "output_length": ("terminal", "output_length"),
    "first_reuse": ("admitted", "reused_input_tokens"),
    "reason_contains": ("terminal", "reason"),
}


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a log made of the expectations."""

    broken: list[Place] = field(default_factory=list)
    """One complaint for each that did not hold, starting with its place."""
    not_observable: set[str] = field(default_factory=set)
    """The kinds and fields that some needed, and the target does not report."""


class _NotObservable(Exception):
    """The log's target cannot see these kinds or fields."""


def check_expectations(log: EventLog, expectations: Mapping[str, Expectation], *, timed: bool = True) -> Outcome:
    """`expectations` are keyed by where they are written. Times count only if `timed`, and on a virtual clock."""
    reader, outcome = _Reader(log, timed), Outcome()
    for place, expectation in expectations.items():
        for claim in _claims(expectation):
            try:
                complaint = reader.complaint(claim)
            except _NotObservable as unseen:
                outcome.not_observable.update(unseen.args)
            else:
                if complaint:
                    outcome.broken.append(Place("expect", f"{place}: {complaint}", *_subject(claim)))
    return outcome


def wanted_values(pattern: Pattern) -> dict[str, Any]:
    return pattern.model_dump(include=set(Pattern.model_fields), exclude_none=True)


def most_running(events: Iterable[Event], *, in_tokens: bool = False) -> tuple[int, float]:
    """Return the most requests, or their tokens, that were decoding after any one instant, and when."""
    prompts: Counter[str] = Counter()
    held: Counter[str] = Counter()
    waiting: set[str] = set()
    totals = []
    for t_ms, instant in groupby(events, itemgetter("t_ms")):
        for event in instant:
            kind, request = event["kind"], event.get("request", "")
            if kind == "arrived":
                prompts[request] = event.get("input_length", 0)
            elif kind == "admitted":
                waiting.discard(request)
            elif kind in ("preempted", "terminal"):
                waiting.add(request)
                del held[request]
            # A victim may still get the token that was under way.
            elif kind in ("first_token", "token") and request not in waiting:
                held[request] = prompts[request] + event.get("index", 0) if in_tokens else 1
        totals.append((held.total(), t_ms))
    return max(totals, key=itemgetter(0), default=(0, 0.0))


def _subject(claim: Expectation) -> tuple[str | None, str]:
    """Return the request that a claim is about, if any, and the field or kind."""
    if isinstance(claim, RequestExpectation):
        (name,) = claim.model_dump(include=set(REQUEST_CLAIMS), exclude_none=True)
        return claim.id, ".".join(REQUEST_CLAIMS[name])
    if isinstance(claim, EventExpectation):
        return claim.request, claim.kind
    return None, "running" if isinstance(claim, RunningExpectation) else "order"


def _claims(expectation: Expectation) -> Iterator[Expectation]:
    """Take a request's claims one by one, so that a field which is out of sight does not hide one that is wrong."""
    if not isinstance(expectation, RequestExpectation):
        yield expectation
        return
    for name, value in expectation.model_dump(include=set(REQUEST_CLAIMS), exclude_none=True).items():
        yield RequestExpectation(id=expectation.id, **{name: value})


class _Reader:
    def __init__(self, log: EventLog, timed: bool) -> None:
        self._events = log.events
        self._of_server = "server" in log.header.get("specified", {})
        self._hands_off = "prefill" in log.header.get("pools", {})
        self._exact_times = timed and log.header.get("clock") == "virtual"
        # A header need not declare every kind that occurs: `time_limit`, for one.
        self._observes: Mapping[str, Iterable[str]] = _occurring(log.events) | (log.header.get("observes") or {})

    def complaint(self, claim: Expectation) -> str | None:
        if isinstance(claim, RequestExpectation):
            return self._request(claim)
        if isinstance(claim, EventExpectation):
            complaint = self._event(claim)
            # How a target groups the blocks of one instant is not behaviour.
            return self._joined()._event(claim) and complaint if complaint and claim.kind in _OF_BLOCKS else complaint
        if isinstance(claim, RunningExpectation):
            return self._running(claim)
        assert isinstance(claim, OrderExpectation)
        return self._order(claim)

    def _joined(self) -> "_Reader":
        reader = copy(self)
        events = regrouped(event for event in self._events if event["kind"] in _OF_BLOCKS)
        reader._events = sorted(events, key=lambda event: event["t_ms"])
        return reader

    def _request(self, claim: RequestExpectation) -> str | None:
        ((name, wanted),) = claim.model_dump(include=set(REQUEST_CLAIMS), exclude_none=True).items()
        kind, key = REQUEST_CLAIMS[name]
        self._require(kind, [key])
        found = self._find({"kind": kind, "request": claim.id}, only_first=True)
        expected = f"expected {name} {wanted!r} for request {claim.id!r}"
        if not found:
            return f"{expected}, but it has no {kind} event"
        actual = self._events[found[0]].get(key)
        holds = wanted in (actual or "") if name == "reason_contains" else wanted == actual
        reason = self._events[found[0]].get("reason") if name == "status" else None
        return None if holds else f"{expected}, got {actual!r}" + (f": {reason!r}" if reason else "")

    def _event(self, claim: EventExpectation) -> str | None:
        wanted = wanted_values(claim)
        found = self._find(wanted)
        count = len(claim.at_ms) if claim.at_ms else claim.count
        if (not found) if count is None else len(found) != count:
            amount = {None: "at least 1", 0: "no"}.get(count, count)
            return f"expected {amount} {_describe(wanted)}, found {len(found)}{self._nearby(wanted)}"
        times = [self._events[position]["t_ms"] for position in found]
        if claim.at_ms and self._exact_times and not all(map(_close, times, claim.at_ms)):
            return f"expected {_describe(wanted)} at {claim.at_ms} ms, got {times}"
        if claim.not_before_ms and self._exact_times and times and times[0] < claim.not_before_ms - _TOLERANCE_MS:
            return f"expected {_describe(wanted)} no earlier than {claim.not_before_ms:g} ms, got {times[0]:g}"
        return None

    def _running(self, claim: RunningExpectation) -> str | None:
        self._require("first_token", [])
        most, t_ms = most_running(self._events)
        if most < (claim.at_least or 0):
            return f"expected {claim.at_least} requests to decode at once, but at most {most} did"
        if claim.at_most and most > claim.at_most:
            # Some of them may have been preempted unseen.
            self._require("preempted", [])
            return f"expected at most {claim.at_most} to decode at once, but {most} did at {t_ms:g} ms"
        if claim.tokens_at_most:
            self._require("arrived", ["input_length"])
            self._require("token", ["index"])
            most, t_ms = most_running(self._events, in_tokens=True)
            if most > claim.tokens_at_most:
                self._require("preempted", [])
                return f"expected at most {claim.tokens_at_most} tokens in memory, but {most} were at {t_ms:g} ms"
        return None

    def _order(self, claim: OrderExpectation) -> str | None:
        """Check that the observable steps are in order, even if others are not observable."""
        previous: int | None = None
        unseen: list[str] = []
        for wanted in map(wanted_values, claim.sequence):
            if self._of_server and wanted["kind"] in _OF_BLOCKS:  # Its events and its replies race to us.
                unseen.append(f"the time of {wanted['kind']}")
                continue
            try:
                found = self._find(wanted)
            except _NotObservable as error:
                unseen += error.args
                continue
            if not found:
                return f"expected {_describe(wanted)}, found none{self._nearby(wanted)}"
            if previous is not None and not self._in_order(previous, found[0]):
                first, second = (_describe(self._events[position]) for position in (previous, found[0]))
                return f"expected these in this order:\n    {first}\n    {second}"
            previous = found[0]
        if unseen:
            raise _NotObservable(*unseen)
        return None

    def _in_order(self, first: int, second: int) -> bool:
        a, b = self._events[first], self._events[second]
        # Within one instant, a log may list different requests in any order.
        return first < second or (a["t_ms"] == b["t_ms"] and a.get("request") != b.get("request"))

    def _require(self, kind: str, keys: Iterable[str]) -> None:
        if kind not in self._observes:
            raise _NotObservable(kind)
        for key in keys:
            if key not in ("kind", "request", *self._observes[kind]):
                raise _NotObservable(f"{kind}.{key}")

    def _find(self, wanted: Mapping[str, Any], *, only_first: bool = False) -> list[int]:
        if not self._exact_times:
            wanted = {key: value for key, value in wanted.items() if key != "last_active_ms"}
        self._require(wanted["kind"], wanted)
        if self._of_server and wanted["kind"] == "admitted" and not self._shows_admissions(wanted, only_first):
            raise _NotObservable("every admission")
        return [position for position, event in enumerate(self._events) if _matches(event, wanted)]

    def _shows_admissions(self, wanted: Mapping[str, Any], only_first: bool) -> bool:
        """A server tells of one admission, where the prompt was first computed, and only with a whole answer."""
        ends = (e for e in self._events if e["kind"] == "terminal" and wanted.get("request") in (None, e["request"]))
        if any(end.get("status") in ("canceled", "failed") for end in ends):
            return False
        was_preempted = any(event["kind"] == "preemptions" and event["count"] for event in self._events)
        return only_first or not (was_preempted or (self._hands_off and wanted.get("pool") != "prefill"))

    def _nearby(self, wanted: Mapping[str, Any]) -> str:
        """List the events of the same kind and request, which usually show what happened instead."""
        loose = {key: wanted[key] for key in ("kind", "request") if key in wanted}
        events = [event for event in self._events if _matches(event, loose)]
        lines = [f"\n    {_describe(event)}" for event in events[:_SHOWN]]
        if len(events) > _SHOWN:
            lines.append(f"\n    and {len(events) - _SHOWN} more")
        return "; the log has:" + "".join(lines) if lines else ""


def _occurring(events: Sequence[Event]) -> dict[str, set[str]]:
    seen: dict[str, set[str]] = {}
    for event in events:
        seen.setdefault(event["kind"], set()).update(event)
    return seen


def _matches(event: Event, wanted: Mapping[str, Any]) -> bool:
    return all(key in event and _equal(key, event[key], value) for key, value in wanted.items())


def _equal(key: str, actual: Any, wanted: Any) -> bool:
    if key == "blocks":
        return bool(len(actual) == wanted)
    return _close(actual, wanted) if key.endswith("_ms") else bool(actual == wanted)


def _close(a: float, b: float) -> bool:
    # Rounding first keeps float noise from deciding a difference of exactly the tolerance.
    return round(abs(a - b), 9) <= _TOLERANCE_MS


def _describe(values: Mapping[str, Any]) -> str:
    return " ".join([values["kind"], *(f"{key}={value!r}" for key, value in values.items() if key != "kind")])
