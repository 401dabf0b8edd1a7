"""Running one scenario on two targets and judging their logs, with the replayer pinned to a router's choices."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from harness.checks import default_level, judge
from harness.checks.compare.logs import Standard
from harness.checks.history import History, history_of
from harness.checks.router import CHOICE, RouterFindings, bad_choice, judge_choices
from harness.checks.verdict import Verdict
from harness.errors import InputError
from harness.events.log import EventLog
from harness.replayer.run import spooled_log
from harness.routing.kv_router import Pins
from harness.routing.policies import Policies
from harness.spec.replay import KvRouterPlacement
from harness.spec.router import RouterConfig
from harness.spec.validation.router import has_random_routing
from harness.targets.base import Target, TargetOptions
from harness.targets.registry import find_target
from harness.util.formatting import counted
from harness.util.gc_pause import gc_paused
from harness.util.target_names import target_labels
from harness.workload.request import Scenario

# Comparing a log with the replayer. A router breaks ties at random, so the replayer follows the log's choices.


def against_replayer(scenario: Scenario, log: EventLog, name: str, compare: Callable[[EventLog], Verdict]) -> Verdict:
    """Replay the scenario, pinned to `log` if it needs to be. `compare` judges the replay's log against `log`."""
    if "server" in log.header.get("specified", {}):
        scenario = scenario.without_server_faults().ignoring_eos()
    placement = scenario.spec.adapters.placement
    if not isinstance(placement, KvRouterPlacement):
        return compare(spooled_log(scenario, like=log))
    history = history_of(log)
    if not history.sees("placed.pool", "placed.worker"):
        verdict = compare(spooled_log(scenario, like=log))
        note = f"the router's choices: {name} does not report them, so a tie may have gone another way"
        return replace(verdict, not_compared=[*verdict.not_compared, note])

    config = placement.config or RouterConfig()
    pins = Pins({(event["pool"], event["request"]): event["worker"] for event in history.of("placed")})
    pinned = counted(len(pins.choices), "placement")
    if history.race_free:
        verdict = compare(spooled_log(scenario, Policies(pins=pins), log))
        violations = [bad_choice(o.request_id, o.pool, o.at_ms, o.recorded, o.costs) for o in pins.illegal_placements]
        outcome = RouterFindings(violations, {CHOICE} if pins.followed else set(), pins.ties)
        if history.of("stalled"):
            why = "whether {} were the cheapest: a log that stalls may lack those of its unfinished requests"
            outcome = RouterFindings(left_out=Counter({why: len(pins.choices)}))
    else:
        # The replay is never in quite the state of a run on a real clock, so its illegal placements prove nothing.
        verdict = compare(spooled_log(_arriving_as(scenario, history), Policies(pins=pins)))
        metadata = {request.id: request.metadata for request in scenario.requests if request.metadata}
        outcome = judge_choices(History(log), config, list(scenario.spec.pools), metadata)
        pinned = f"arrivals and {pinned}"
    notes, findings = outcome.not_compared(), outcome.findings()
    if config.router_temperature:
        notes.append("the odds of the router's draws: with a temperature, any usable worker is a legal choice")
    ties = f" ({counted(outcome.ties, 'tie')} followed)" if outcome.rules else ""
    return replace(
        verdict,
        scope=f"{verdict.scope}, pinned to {name}'s {pinned}{ties}",
        findings=[*(replace(finding, log=name) for finding in findings), *verdict.findings],
        passed=[*verdict.passed, *sorted(outcome.rules - {f.rule for f in findings})] if verdict.passed else [],
        not_compared=[*verdict.not_compared, *notes],
    )


def merge_verdicts(first: Verdict, second: Verdict) -> Verdict:
    """Merge two verdicts. With random routing, each run is compared with a replay pinned to it."""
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
        list(dict.fromkeys([*first.rule_sets, *second.rule_sets])),
        first.known_defects or second.known_defects,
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


# Running one scenario on two targets, and judging their logs.


def default_target(against: str) -> str:
    if against == "offline":
        raise InputError("--target is missing: name the system to test, as the replayer always agrees with itself")
    return "offline"


def compare_on(
    scenario: Scenario, target: str, against: str, level: Standard | None, options: TargetOptions
) -> Verdict:
    # Both are found first, so that a misspelt name does not cost a whole run.
    found = find_target(against, options), find_target(target, options)
    return compare_targets(scenario, target, against, level, found)


def compare_targets(
    scenario: Scenario, target: str, against: str, level: Standard | None, found: tuple[Target, Target]
) -> Verdict:
    """`found` has the targets of these names, `against` first."""

    def judged(expected: EventLog, actual: EventLog, names: tuple[str, str]) -> Verdict:
        with gc_paused():
            return judge(expected, actual, level or default_level(expected, actual), names)

    def with_replayer(log: EventLog, name: str, expected: bool) -> Verdict:
        # The replayer spares itself the detail that the other side turned out not to show.
        seen: dict[str, list[str]] = log.header.get("observes") or {"token": [], "kv_stored": []}
        blocks = "kv_stored" in seen or "blocks" in seen.get("arrived", ())
        alike = scenario.capturing(tokens="token" in seen, blocks=blocks)
        if expected:
            return against_replayer(alike, log, name, lambda ours: judged(log, ours, (name, "offline")))
        return against_replayer(alike, log, name, lambda ours: judged(ours, log, ("offline", name)))

    first, second = found
    named = target_labels([against, target])
    against, target = names = named[against], named[target]
    labels = names if against != target else (f"{against} (first run)", f"{target} (second run)")
    if names == ("offline", "offline"):
        return judged(first.run(scenario), second.run(scenario), labels)
    scenario = scenario.capturing(tokens=True, blocks=True)
    if target == "offline":
        return with_replayer(first.run(scenario), against, expected=True)
    if against == "offline":
        return with_replayer(second.run(scenario), target, expected=False)
    logs = first.run(scenario), second.run(scenario)
    if has_random_routing(scenario.spec):
        return merge_verdicts(
            *(with_replayer(log, label, expected=False) for log, label in zip(logs, labels, strict=True))
        )
    return judged(*logs, labels)
