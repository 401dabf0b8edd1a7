"""Holding one log to the invariants. Each module here registers the rules of one concern."""

from collections.abc import Iterable
from math import inf
from typing import Any

from harness.checks.history import History, history_of, worker_of
from harness.checks.invariants import cache, handoff, lifecycle, release, reuse, scaling, scheduling, tokens, transfer
from harness.checks.invariants.rule import INVARIANTS, Breaches, Invariant
from harness.checks.verdict import Finding, Verdict, excerpt_at, targets_of
from harness.events.log import Event, EventLog
from harness.words import counted

__all__ = ["INVARIANTS", "Invariant", "check", "check_both"]

_CONCERNS = [
    module.__name__ for module in (lifecycle, release, tokens, scheduling, scaling, handoff, transfer, cache, reuse)
]


def check(log: EventLog | History) -> Verdict:
    """Hold a log to every invariant. A log that gives them nothing to check does not pass."""
    history = history_of(log)
    trials, not_observable = _trials(history)
    for part in history.parts():
        for trial in trials:
            trial.take(trial.look_at(part), part)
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
                first.take(found, one)
            if other:
                second.take(found if one and _looks_alike(one, other) else second.look_at(other), other)
    return _verdict(a, ours, not_observable), _verdict(b, theirs, not_observable)


def _looks_alike(seen: History, other: History) -> bool:
    """Whether the rule that has just looked at one part would learn just the same from the other."""
    return other.has_events_of(seen) and all(seen.derived(asked) == other.derived(asked) for asked in seen.consulted)


def _trials(history: History) -> tuple[list["_Trial"], dict[str, str]]:
    """The rules that can be tried, and what the others lack."""
    trials, not_observable = [], {}
    # The most basic concerns come first, since what they find is often the cause of the rest.
    for rule in sorted(INVARIANTS.values(), key=lambda rule: _CONCERNS.index(rule.checker.__module__)):
        if not rule.applies(history):
            continue
        if lack := _lack(rule, history):
            not_observable[rule.id] = lack
        else:
            trials.append(_Trial(rule))
    return trials, not_observable


def _verdict(history: History, trials: list["_Trial"], not_observable: dict[str, str]) -> Verdict:
    findings = [finding for trial in trials if (finding := trial.conclude(history))]
    passed = [trial.rule.id for trial in trials if not trial.count]
    about_requests = (need.partition(".")[0] for rule in passed for need in INVARIANTS[rule].needs)
    if not findings and not (history.stories and any(kind in history.carried for kind in about_requests)):
        why = "no rule about requests can be checked on this log" if history.events else "the log has no events"
        findings, passed = [Finding("nothing-checked", None, why)], []
    scope = f"{counted(len(history.events), 'event')} of {counted(len(history.stories), 'request')}"
    return Verdict(
        findings, passed, not_observable, scope=f"invariants, on {scope}", targets=targets_of(history.header)
    )


def _lack(rule: Invariant, history: History) -> str | None:
    if lack := history.lack(rule.needs):
        return lack
    if rule.whole_run and not history.whole:
        return "the run stalled" if "stalled" in history.carried else "the time limit cut the run"
    return None


class _Trial:
    """One rule on one log. Of its breaches only the earliest is kept."""

    def __init__(self, rule: Invariant) -> None:
        self.rule = rule
        self.count = 0
        self._gathered: list[object] = []
        self._first: tuple[float, Event | None, str, History] | None = None

    def look_at(self, part: History) -> list[Any]:
        """What the rule gathers from a part, or its breaches there."""
        part.consulted.clear()
        if self.rule.gathers:
            return list(self.rule.gathers(part))
        return [] if self.rule.across else list(self.rule.checker(part))

    def take(self, found: list[Any], part: History) -> None:
        if self.rule.gathers:
            self._gathered += found
        else:
            self._note(iter(found), part)

    def conclude(self, history: History) -> Finding | None:
        rule = self.rule
        if rule.across:
            self._note(rule.checker(history, self._gathered) if rule.gathers else rule.checker(history), history)
            self._gathered = []
        if self._first is None:
            return None
        _, event, message, found_in = self._first
        if event is None:
            return Finding(rule.id, None, message, [f"rule: {rule.sentence}"], others=self.count - 1)
        context = [f"rule: {rule.sentence}", *_around(event, found_in)]
        return Finding(rule.id, event.get("request"), message, context, others=self.count - 1, events=[event])

    def _note(self, breaches: Breaches, history: History) -> None:
        for event, message in breaches:
            self.count += 1
            t_ms = event["t_ms"] if event else inf
            if self._first is None or t_ms < self._first[0]:
                self._first = t_ms, event, message, history


def _around(event: Event, history: History) -> list[str]:
    """The event among those of its request or, if it has none, of its worker."""
    events: Iterable[Event]
    if "request" in event:
        events = history.stories[event["request"]].events
    else:
        events = (e for e in history.entire.events if "pool" not in event or worker_of(e) == worker_of(event))
    return excerpt_at(events, event)
