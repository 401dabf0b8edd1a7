"""Holding one log to the invariants.

An invariant is a function that yields each place where a log breaks it; `rule.invariant` registers it, with the
evidence that it needs. If the log lacks that evidence, the invariant is *not observable*, which is never a pass. Each
module here is one section of the reference, and its docstring is that section's introduction.

A long log is read once, a part at a time. Most invariants look at one request, and run on each part. Those that relate
requests run at the end, on the entire log or on what they gathered from the parts.
"""

from bisect import insort
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import cached_property
from math import inf
from operator import itemgetter
from typing import NamedTuple

from harness.checks.history import Gatherer, History, history_of, worker_of
from harness.checks.invariants import (
    bounds,
    cache,
    causes,
    handoff,
    leases,
    lifecycle,
    links,
    reuse,
    scaling,
    scheduling,
    servers,
    specified,
    tokens,
    transfer,
    waits,
)
from harness.checks.invariants.rule import INVARIANTS, Invariant, Violations
from harness.checks.verdict import MOST_PLACES, Finding, Verdict, excerpt_at, rule_sets_of, targets_of
from harness.events.log import Event, EventLog
from harness.util.formatting import counted

__all__ = ["INVARIANTS", "SECTIONS", "Checking", "Invariant", "check", "check_both", "known_defects"]


class Section(NamedTuple):
    """The invariants of one concern."""

    title: str
    introduction: str
    invariants: list[Invariant]


SECTIONS = tuple(
    Section(title, module.__doc__ or "", [r for r in INVARIANTS.values() if r.checker.__module__ == module.__name__])
    for module, title in (
        (specified, "The spec"),
        (lifecycle, "The log, and each request's beginning and end"),
        (servers, "Running servers"),
        (causes, "Requests that do not complete"),
        (waits, "Turns and dependencies"),
        (tokens, "Tokens"),
        (scheduling, "Placement and scheduling"),
        (scaling, "Scaling"),
        (handoff, "The handoff"),
        (transfer, "The transfer"),
        (links, "Shared links"),
        (leases, "Leases and timeouts"),
        (cache, "The KV cache"),
        (reuse, "Cache hits"),
        (bounds, "Bounds"),
    )
)
"""The most basic concerns come first, since what they find is often the cause of the rest."""


def check(log: EventLog | History) -> Verdict:
    """Hold a log to every invariant. A log that gives them nothing to check does not pass."""
    checking = Checking(history_of(log))
    for part in checking.history.parts():
        checking.take(part)
    return checking.verdict()


def known_defects(log: EventLog) -> list[Finding]:
    """Hold a log only to the invariants that its rule set is known to break."""
    history = history_of(log)
    checking = Checking(history, only=_known(history))
    for part in history.parts():
        checking.take(part)
    return list(checking.verdict().known_defects)


def check_both(a: History, b: History) -> tuple["Checking", "Checking"]:
    """Begin to check two logs. Where a rule would read the same in both, it runs once."""
    # No invariant asks who wrote a log.
    blank = dict.fromkeys(("target", "target_version", "specified"))
    if not b.has_events_of(a) or (a.header | blank, a.faults, a.server) != (b.header | blank, b.faults, b.server):
        return Checking(a), Checking(b)
    if a.specified and not b.specified:
        return (first := Checking(a)), Checking(b, like=first)
    return Checking(a, like=(second := Checking(b))), second


class Checking:
    """The invariants on one log, which is given to `take` a part at a time.

    `like` checks a log that differs at most in what it says of the spec. The rules that do not read that are shared.
    """

    def __init__(self, history: History, like: "Checking | None" = None, only: Container[str] = INVARIANTS) -> None:
        self.history = history
        self._not_observable: dict[str, str] = {}
        self._states: dict[str, _RuleState] = {}
        self._own: list[_RuleState] = []
        self._gathered: dict[Gatherer, list[object]] = {}
        self._ended = 0
        rules = (rule for section in SECTIONS for rule in section.invariants if rule.id in only)
        for rule in (rule for rule in rules if rule.applies(history)):
            if lack := _lack(rule, history):
                self._not_observable[rule.id] = lack
            elif like and rule.id in like._states and not _reads_other_spec(rule, history, like.history):
                self._states[rule.id] = like._states[rule.id]
            else:
                self._states[rule.id] = state = _RuleState(rule, history, self._gathered)
                self._own.append(state)

    def take(self, part: History) -> None:
        self._ended += part.count_requests("terminal")
        for gather, items in self._gathered.items():
            items += gather(part)
        for state in self._own:
            if not state.rule.across:
                state.note(state.rule.checker(part))

    def verdict(self) -> Verdict:
        history, known = self.history, _known(self.history)
        broken = [state.finding for state in self._states.values() if state.finding]
        findings = [finding for finding in broken if finding.rule not in known]
        passed = [rule for rule, state in self._states.items() if not state.finding]
        about_requests = (need.partition(".")[0] for rule in passed for need in INVARIANTS[rule].needs)
        if not findings and not (history.requests and any(kind in history.carried for kind in about_requests)):
            why = "no rule about requests can be checked on this log" if history.events else "the log has no events"
            findings, passed = [Finding("nothing-checked", None, why)], []
        return Verdict(
            findings,
            passed,
            self._not_observable,
            scope=f"invariants, on {counted(len(history.events), 'event')}",
            targets=targets_of(history.header),
            rule_sets=rule_sets_of(history.header),
            unseen=history.server.get("unseen", ()),
            undecided=bounds.unproven_cache(history),
            judged=self._ended,
            requests=max(len(history.requests), history.header.get("request_count", 0)),
            known_defects=[replace(finding, log=known[finding.rule]) for finding in broken if finding.rule in known],
        )


def _reads_other_spec(rule: Invariant, history: History, other: History) -> bool:
    reads_spec = "lengths" in rule.needs or rule.checker.__module__ == specified.__name__
    return reads_spec and history.specified != other.specified


def _known(history: History) -> dict[str, str]:
    """Return the invariants that the log's rule set is known to break, each with that rule set's name."""
    return {rule: pool["rules"] for name, pool in history.pools.items() for rule in history.quirks(name).known_defects}


def _lack(rule: Invariant, history: History) -> str | None:
    if lack := history.lack(rule.needs):
        return lack
    # A target that stalls may lose the events of its unfinished requests, which used the cache too.
    if "prefixes" in rule.needs and "stalled" in history.carried:
        return "the run stalled"
    if rule.whole_run and not history.whole:
        return "the run stalled" if "stalled" in history.carried else "the time limit cut the run"
    return None


class _RuleState:
    """One rule on one log. Only its earliest violations are kept."""

    def __init__(self, rule: Invariant, history: History, gathered: dict[Gatherer, list[object]]) -> None:
        self.rule, self._history = rule, history
        self._gathered = gathered.setdefault(rule.gathers, []) if rule.gathers else []
        self._count = 0
        self._earliest: list[tuple[float, Event | None, str]] = []

    @cached_property
    def finding(self) -> Finding | None:
        """Ask only when all parts have been taken."""
        rule, history = self.rule, self._history
        if rule.gathers:
            history.keep(rule.gathers, self._gathered)
            self.note(rule.checker(history, self._gathered))
        elif rule.across:
            self.note(rule.checker(history))
        if not self._earliest:
            return None
        first, *more = (
            Finding(rule.id, event.get("request") if event else None, message, events=[event] if event else ())
            for _, event, message in self._earliest
        )
        event = self._earliest[0][1]
        context = [f"rule: {rule.sentence}", *(_around(event, history) if event else ())]
        return replace(first, context=context, others=self._count - 1, more=more)

    def note(self, violations: Violations) -> None:
        for event, message in violations:
            self._count += 1
            insort(self._earliest, (event["t_ms"] if event else inf, event, message), key=itemgetter(0))
            del self._earliest[MOST_PLACES:]


def _around(event: Event, history: History) -> list[str]:
    """Show the event among those of its request or, if it has none, of its worker."""
    events: Iterable[Event]
    if "request" in event:
        events = history.requests[event["request"]].events
    else:
        events = (e for e in history.entire.events if "pool" not in event or worker_of(e) == worker_of(event))
    return excerpt_at(events, event)
