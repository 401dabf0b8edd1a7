"""Holding one log to the invariants. Each module here registers the rules of one concern."""

from bisect import insort
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from operator import itemgetter
from typing import Any

from harness.checks.history import History, history_of, worker_of
from harness.checks.invariants import bounds, cache, handoff, lifecycle, reuse, scheduling, tokens, waits
from harness.checks.invariants.rule import INVARIANTS, Breaches, Invariant
from harness.checks.verdict import MOST_PLACES, Finding, Verdict, excerpt_at, targets_of
from harness.events.log import Event, EventLog
from harness.util.formatting import counted

__all__ = ["INVARIANTS", "Invariant", "check", "check_both"]

_CONCERNS = [module.__name__ for module in (lifecycle, waits, tokens, scheduling, handoff, cache, reuse, bounds)]


def check(log: EventLog | History) -> Verdict:
    """Hold a log to every invariant. A log that gives them nothing to check does not pass."""
    history = history_of(log)
    trials, not_observable = _trials(history)
    for part in history.parts():
        for trial in trials:
            trial.take(trial.look_at(part))
    return _verdict(history, trials, not_observable)


def check_both(a: History, b: History) -> tuple[Verdict, Verdict]:
    """What `check` says of each. What the logs are known to share is looked at once."""
    # No invariant asks who wrote a log.
    anonymous = dict.fromkeys(("target", "target_version"))
    one_set_up = a.header | anonymous == b.header | anonymous and a.carried == b.carried
    if one_set_up and b.has_events_of(a):
        verdict = check(a)
        return verdict, verdict
    if not (one_set_up and b.resembles(a)):
        return check(a), check(b)
    (ours, not_observable), (theirs, _) = _trials(a), _trials(b)
    for one, other in b.parts_beside(a):
        for first, second in zip(ours, theirs, strict=True):
            found = first.look_at(one) if one else []
            if one:
                first.take(found)
            if other:
                second.take(found if one and _looks_alike(one, other) else second.look_at(other))
    return _verdict(a, ours, not_observable), _verdict(b, theirs, not_observable)


def _looks_alike(seen: History, other: History) -> bool:
    """Whether the rule that has just looked at one part would learn just the same from the other."""
    return other.has_events_of(seen) and all(seen.derived(asked) == other.derived(asked) for asked in seen.consulted)


def _trials(history: History) -> tuple[list["_RuleState"], dict[str, str]]:
    """The rules that can be tried, and what the others lack."""
    trials, not_observable = [], {}
    # The most basic concerns come first, since what they find is often the cause of the rest.
    for rule in sorted(INVARIANTS.values(), key=lambda rule: _CONCERNS.index(rule.checker.__module__)):
        if not rule.applies(history):
            continue
        if lack := _lack(rule, history):
            not_observable[rule.id] = lack
        else:
            trials.append(_RuleState(rule))
    return trials, not_observable


def _verdict(history: History, trials: list["_RuleState"], not_observable: dict[str, str]) -> Verdict:
    findings = [finding for trial in trials if (finding := trial.conclude(history))]
    passed = [trial.rule.id for trial in trials if not trial.count]
    about_requests = (need.partition(".")[0] for rule in passed for need in INVARIANTS[rule].needs)
    if not findings and not (history.stories and any(kind in history.carried for kind in about_requests)):
        why = "no rule about requests can be checked on this log" if history.events else "the log has no events"
        findings, passed = [Finding("nothing-checked", None, why)], []
    return Verdict(
        findings,
        passed,
        not_observable,
        scope=f"invariants, on {counted(len(history.events), 'event')}",
        targets=targets_of(history.header),
        undecided=bounds.unproven_cache(history),
        judged=history.count_requests("terminal"),
        requests=max(len(history.stories), history.header.get("request_count", 0)),
    )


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
    """One rule on one log. Of its breaches only the earliest are kept."""

    def __init__(self, rule: Invariant) -> None:
        self.rule = rule
        self.count = 0
        self._gathered: list[object] = []
        self._earliest: list[tuple[float, Event | None, str]] = []

    def look_at(self, part: History) -> list[Any]:
        """What the rule gathers from a part, or its breaches there."""
        part.consulted.clear()
        if self.rule.gathers:
            return list(self.rule.gathers(part))
        return [] if self.rule.across else list(self.rule.checker(part))

    def take(self, found: list[Any]) -> None:
        if self.rule.gathers:
            self._gathered += found
        else:
            self._note(iter(found))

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

    def _note(self, breaches: Breaches) -> None:
        for event, message in breaches:
            self.count += 1
            insort(self._earliest, (event["t_ms"] if event else inf, event, message), key=itemgetter(0))
            del self._earliest[MOST_PLACES:]


def _around(event: Event, history: History) -> list[str]:
    """The event among those of its request or, if it has none, of its worker."""
    events: Iterable[Event]
    if "request" in event:
        events = history.stories[event["request"]].events
    else:
        events = (e for e in history.entire.events if "pool" not in event or worker_of(e) == worker_of(event))
    return excerpt_at(events, event)
