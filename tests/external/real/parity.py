"""Seeded workloads on a real engine's rule set and on its own scheduler, and what comes of comparing the two logs."""

import json
from collections import Counter

from harness.checks import check, compare_logs
from harness.errors import UnsupportedError
from harness.replayer.run import offline_log
from harness.rule_sets import rows_of
from harness.targets.table import TARGETS
from harness.testing.features import with_features
from harness.testing.strategies import parity_spec

TOPOLOGIES = ("aggregated", "disaggregated")
SCHEDULERS = {
    info.name: info.rules
    for info in TARGETS.values()
    if info.rules and info.clock == "virtual" and rows_of(info.rules)[0].polls
}
"""The targets that run a real engine's scheduler, each with the rule set that describes it."""

EQUAL = "equal"
HANGS = "equal until the engine hangs, where we end a request with its limit"
REFUSED = "the engine would not start with room for a request, which we end with its limit"
DIFFERS = "DIFFERS"
ACCEPTED = (EQUAL, HANGS, REFUSED)


def workload(target, topology, seed):
    """Every second one schedules ahead, every third has faults, and every fifth has sessions or a router."""
    spec = parity_spec(seed, SCHEDULERS[target], topology, is_async=seed % 2 == 1, faults=seed % 3 == 0)
    if seed % 5:
        return spec
    features = ["sessions", *["KV router"] * ("KV router" in TARGETS[target].capabilities.features)]
    return with_features(spec, [features[seed // 5 % len(features)]], seed)


def compare(scenario, target):
    """Return the outcome, and the engine's log if it has one."""
    try:
        theirs = target.run(scenario)
    except UnsupportedError:
        theirs = None
    return outcome(offline_log(scenario), theirs), theirs


def outcome(ours, theirs):
    if broken := check(ours).findings:
        return f"OURS BREAKS {broken[0].rule}"
    if theirs is None:
        # The time limit may come before we meet the request.
        return REFUSED if any(_is_refusal(e) or e["kind"] == "time_limit" for e in ours.events) else DIFFERS
    has_stalled = any(event["kind"] == "stalled" for event in theirs.events)
    if not has_stalled and compare_logs(ours, theirs, "exact").ok:
        return EQUAL
    parting_ms, refused = _parting(ours, theirs)
    # A fault or the time limit can cut a hang short. The request must still have got nowhere.
    later = [e["kind"] for e in theirs.events if e["t_ms"] > parting_ms and e.get("request") in refused]
    return HANGS if refused and (has_stalled or not {"admitted", "token"}.intersection(later)) else DIFFERS


def _is_refusal(event):
    return event.get("status") in ("rejected", "failed")


def _parting(ours, theirs):
    """When the logs first differ, and the requests that we then end and the engine does not."""
    a, b = (Counter(_essence(log)) for log in (ours, theirs))
    parting_ms = min([t_ms for t_ms, _ in (a - b) + (b - a)], default=0.0)
    only_ours = [json.loads(event) for t_ms, event in a - b if t_ms == parting_ms]
    return parting_ms, {event["request"] for event in only_ours if _is_refusal(event)}


def _essence(log):
    """Each event without its wording, and one for each block, since grouping is not behaviour."""
    for event in log.events:
        if event["kind"] not in ("stalled", "wrong_kv"):
            kept = {key: value for key, value in event.items() if key not in ("reason", "blocks", "first_block")}
            for block in event.get("blocks") or [None]:
                yield event["t_ms"], json.dumps(kept | {"block": block}, sort_keys=True)
