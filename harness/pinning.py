"""Comparing a log with the replayer. A router draws lots, so the replayer follows the choices that the log records."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from harness.checks.choices import CHOICE, Judgement, bad_choice, judge_choices
from harness.checks.history import History
from harness.checks.verdict import Verdict
from harness.cluster.policies import Policies
from harness.cluster.router.choice import Pins
from harness.events.log import EventLog
from harness.spec.replay import KvRouterPlacement
from harness.spec.router import RouterConfig
from harness.targets.offline import offline_log
from harness.words import counted
from harness.workload.request import Scenario


def against_replayer(scenario: Scenario, log: EventLog, name: str, compare: Callable[[EventLog], Verdict]) -> Verdict:
    """Replay the scenario, pinned to `log` if it needs to be. `compare` judges the replay's log against `log`."""
    placement = scenario.spec.adapters.placement
    if not isinstance(placement, KvRouterPlacement):
        return compare(offline_log(scenario))
    history = History(log)
    if not history.sees("placed.pool", "placed.worker"):
        verdict = compare(offline_log(scenario))
        note = f"the router's choices: {name} does not report them, so a tie may have gone another way"
        return replace(verdict, not_compared=[*verdict.not_compared, note])

    config = placement.config or RouterConfig()
    pins = Pins({(event["pool"], event["request"]): event["worker"] for event in history.of("placed")})
    pinned = counted(len(pins.choices), "placement")
    if history.virtual:
        verdict = compare(offline_log(scenario, Policies(pins=pins)))
        breaches = [bad_choice(o.request_id, o.pool, o.at_ms, o.recorded, o.costs) for o in pins.objections]
        judgement = Judgement(breaches, {CHOICE} if pins.followed else set(), pins.ties)
        if history.of("stalled"):
            why = "whether {} were the cheapest: a log that stalls may lack those of its unfinished requests"
            judgement = Judgement(left_out=Counter({why: len(pins.choices)}))
    else:
        # The replay is never in quite the state of a run on a real clock, so its objections prove nothing.
        verdict = compare(offline_log(_arriving_as(scenario, history), Policies(pins=pins)))
        metadata = {request.id: request.metadata for request in scenario.requests if request.metadata}
        judgement = judge_choices(history, config, list(scenario.spec.pools), metadata)
        pinned = f"arrivals and {pinned}"
    notes, findings = judgement.not_compared(), judgement.findings()
    if config.router_temperature:
        notes.append("the odds of the router's draws: with a temperature, any usable worker is a legal choice")
    ties = f" ({counted(judgement.ties, 'tie')} followed)" if judgement.rules else ""
    return replace(
        verdict,
        scope=f"{verdict.scope}, pinned to {name}'s {pinned}{ties}",
        findings=[*(replace(finding, log=name) for finding in findings), *verdict.findings],
        passed=[*verdict.passed, *sorted(judgement.rules - {f.rule for f in findings})] if verdict.passed else [],
        not_compared=[*verdict.not_compared, *notes],
    )


def both(first: Verdict, second: Verdict) -> Verdict:
    """Two runs that each drew their own lots agree if each agrees with the replayer."""
    return Verdict(
        [*first.findings, *second.findings],
        [rule for rule in first.passed if rule in second.passed],
        {**first.not_observable, **second.not_observable},
        list(dict.fromkeys([*first.not_compared, *second.not_compared])),
        f"{first.scope};\n  and {second.scope}",
        list(dict.fromkeys([*first.targets, *second.targets])),
        first.undecided or second.undecided,
        min(first.judged, second.judged),
        first.requests,
    )


def _arriving_as(scenario: Scenario, history: History) -> Scenario:
    """The scenario with the recorded arrival times. A request that waits for others still does."""
    recorded = {event["request"]: event["t_ms"] for event in history.of("arrived")}
    last_ms = max(recorded.values(), default=0.0)
    requests = [
        replace(request, arrival_ms=recorded.get(request.id, max(request.arrival_ms, last_ms)))
        for request in scenario.requests
    ]
    return replace(scenario, requests=requests)
