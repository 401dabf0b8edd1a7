"""Holding one log to the invariants.

An invariant is a function that yields each place where a log breaks it; `rule.invariant` registers it, with the
evidence that it needs. If the log lacks that evidence, the invariant is *not observable*, which is never a pass. Each
module here is one section of the reference, and its docstring is that section's introduction.

A long log is read once, a part at a time. Most invariants look at one request, and run on each part. Those that relate
requests run at the end, on the entire log or on what they gathered from the parts.
"""

from bisect import insort
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from operator import itemgetter
from typing import NamedTuple

from harness.checks.history import History, history_of, worker_of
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
    specified,
    tokens,
    transfer,
    waits,
)
from harness.checks.invariants.rule import INVARIANTS, Invariant, Violations
from harness.checks.verdict import MOST_PLACES, Finding, Verdict, excerpt_at, rule_sets_of, targets_of
from harness.events.log import Event, EventLog
from harness.util.formatting import counted

__all__ = ["INVARIANTS", "SECTIONS", "Invariant", "check", "check_both", "known_defects"]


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
    history = history_of(log)
    states, not_observable = [], {}
    for rule in (rule for section in SECTIONS for rule in section.invariants if rule.applies(history)):
        if lack := _lack(rule, history):
            not_observable[rule.id] = lack
        else:
            states.append(_RuleState(rule))
    for part in history.parts():
        for state in states:
            state.take(part)
    return _verdict(history, states, not_observable)


def known_defects(log: EventLog) -> list[Finding]:
    """Hold a log only to the invariants that its rule set is known to break."""
    history = History(log)
    known = _known(history)
    rules = (rule for rule in INVARIANTS.values() if rule.id in known and rule.applies(history))
    states = [_RuleState(rule) for rule in rules if not _lack(rule, history)]
    for state in states:
        state.take(history)
    return [replace(finding, log=known[finding.rule]) for state in states if (finding := state.conclude(history))]


def check_both(a: History, b: History) -> tuple[Verdict, Verdict]:
    """Check two logs, and do it once if they have the same events and set-up."""
    # No invariant asks who wrote a log.
    anonymous = dict.fromkeys(("target", "target_version"))
    verdict = check(a)
    return verdict, verdict if b.has_events_of(a) and a.header | anonymous == b.header | anonymous else check(b)


def _verdict(history: History, states: list["_RuleState"], not_observable: dict[str, str]) -> Verdict:
    broken, known = [finding for state in states if (finding := state.conclude(history))], _known(history)
    findings = [finding for finding in broken if finding.rule not in known]
    passed = [state.rule.id for state in states if not state.count]
    about_requests = (need.partition(".")[0] for rule in passed for need in INVARIANTS[rule].needs)
    if not findings and not (history.requests and any(kind in history.carried for kind in about_requests)):
        why = "no rule about requests can be checked on this log" if history.events else "the log has no events"
        findings, passed = [Finding("nothing-checked", None, why)], []
    return Verdict(
        findings,
        passed,
        not_observable,
        scope=f"invariants, on {counted(len(history.events), 'event')}",
        targets=targets_of(history.header),
        rule_sets=rule_sets_of(history.header),
        undecided=bounds.unproven_cache(history),
        judged=history.count_requests("terminal"),
        requests=max(len(history.requests), history.header.get("request_count", 0)),
        known_defects=[replace(finding, log=known[finding.rule]) for finding in broken if finding.rule in known],
    )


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

    def __init__(self, rule: Invariant) -> None:
        self.rule = rule
        self.count = 0
        self._gathered: list[object] = []
        self._earliest: list[tuple[float, Event | None, str]] = []

    def take(self, part: History) -> None:
        if self.rule.gathers:
            self._gathered += self.rule.gathers(part)
        elif not self.rule.across:
            self._note(self.rule.checker(part))

    def conclude(self, history: History) -> Finding | None:
        rule = self.rule
        if rule.across:
            self._note(rule.checker(history, self._gathered) if rule.gathers else rule.checker(history))
            self._gathered = []
        if not self._earliest:
            return None
        first, *more = (
            Finding(rule.id, event.get("request") if event else None, message, events=[event] if event else ())
            for _, event, message in self._earliest
        )
        event = self._earliest[0][1]
        context = [f"rule: {rule.sentence}", *(_around(event, history) if event else ())]
        return replace(first, context=context, others=self.count - 1, more=more)

    def _note(self, violations: Violations) -> None:
        for event, message in violations:
            self.count += 1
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
