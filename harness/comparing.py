"""Running one scenario on two targets, and judging their logs."""

from harness.checks import Verdict, default_level, judge
from harness.checks.compare import Standard
from harness.collector import collector_paused
from harness.errors import InputError
from harness.events.log import EventLog
from harness.pinning import against_replayer, both
from harness.spec.router_rules import draws_lots
from harness.target_names import target_labels
from harness.targets.base import Target, TargetOptions
from harness.targets.registry import find_target
from harness.workload.request import Scenario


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
        with collector_paused():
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
    if draws_lots(scenario.spec):
        return both(*(with_replayer(log, label, expected=False) for log, label in zip(logs, labels, strict=True)))
    return judged(*logs, labels)
