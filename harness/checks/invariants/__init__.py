"""Holding one log to the invariants. Each module here registers the rules of one concern."""

from math import inf

from harness.checks.history import History, worker_of
from harness.checks.invariants import cache, handoff, lifecycle, release, reuse, scaling, scheduling, tokens, transfer
from harness.checks.invariants.rule import INVARIANTS, Invariant
from harness.checks.verdict import Finding, Verdict, counted, excerpt, targets_of
from harness.events.log import Event, EventLog

__all__ = ["INVARIANTS", "Invariant", "check", "check_history"]

_CONCERNS = [
    module.__name__ for module in (lifecycle, release, tokens, scheduling, scaling, handoff, transfer, cache, reuse)
]


def check(log: EventLog) -> Verdict:
    """Hold a log to every invariant. A log that gives them nothing to check does not pass."""
    return check_history(History(log))


def check_history(history: History) -> Verdict:
    findings, passed, not_observable = [], [], {}
    # The most basic concerns come first, since what they find is often the cause of the rest.
    for rule in sorted(INVARIANTS.values(), key=lambda rule: _CONCERNS.index(rule.checker.__module__)):
        if not rule.applies(history):
            continue
        if lack := _lack(rule, history):
            not_observable[rule.id] = lack
        elif finding := _first_breach(rule, history):
            findings.append(finding)
        else:
            passed.append(rule.id)
    about_requests = (need.partition(".")[0] for rule in passed for need in INVARIANTS[rule].needs)
    if not findings and not (history.stories and any(kind in history.carried for kind in about_requests)):
        why = "no rule about requests can be checked on this log" if history.events else "the log has no events"
        findings, passed = [Finding("nothing-checked", None, why)], []
    scope = f"{counted(len(history.events), 'event')} of {counted(len(history.stories), 'request')}"
    return Verdict(
        findings, passed, not_observable, scope=f"invariants, on {scope}", targets=targets_of(history.header)
    )


def _lack(rule: Invariant, history: History) -> str | None:
    for need in rule.needs:
        if not history.sees(need):
            kind = need.partition(".")[0]
            return f"no {need if history.sees(kind) or kind in ('header', 'pools', 'transfer') else kind}"
    if rule.whole_run and not history.whole:
        return "the run stalled" if "stalled" in history.carried else "the time limit cut the run"
    return None


def _first_breach(rule: Invariant, history: History) -> Finding | None:
    breaches = list(rule.checker(history))
    if not breaches:
        return None
    event, message = min(breaches, key=lambda breach: breach[0]["t_ms"] if breach[0] else inf)
    if event is None:
        return Finding(rule.id, None, message, [f"rule: {rule.sentence}"], others=len(breaches) - 1)
    context = [f"rule: {rule.sentence}", *_around(event, history)]
    return Finding(rule.id, event.get("request"), message, context, others=len(breaches) - 1, events=[event])


def _around(event: Event, history: History) -> list[str]:
    """The event among those of its request or, if it has none, of its worker."""
    if "request" in event:
        events = history.stories[event["request"]].events
    else:
        events = [other for other in history.events if "pool" not in event or worker_of(other) == worker_of(event)]
    return excerpt(events, next(position for position, other in enumerate(events) if other is event))
