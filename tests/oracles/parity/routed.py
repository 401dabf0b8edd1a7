"""Seeded random runs with the KV router, and their pinned comparison with Dynamo."""

from collections import Counter
from random import Random

from harness.errors import TargetError
from harness.replayer.run import simulate
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.routing.kv_router import Pins
from harness.routing.policies import Policies
from harness.testing.strategies import seeded_spec
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO_1_6
from tests.oracles.parity.support import assert_same_rows, assert_same_summary, by_id, without_time_limit

_DRAWS = 2000
_SETTINGS = {
    "overlap_score_credit": (0.0, 0.5, 2.0),
    "overlap_score_credit_decay": (0.3, 1.0, 4.0),
    "prefill_load_scale": (0.0, 0.7, 3.0),
    "overlap_score_weight": (0.0, 1.5),
    "decode_active_request_weight": (0.5, 2.0),
    "router_temperature": (0.3, 1.0),
    "router_track_prefill_tokens": (False,),
    "router_track_active_blocks": (False,),
    "router_assume_kv_reuse": (False,),
}


def routed_spec(seed, engine_type, topology, max_requests=24, rules=DYNAMO_1_6):
    """Every request fits alone, and the router always has a choice."""
    spec, dice = seeded_spec(seed, engine_type, topology, max_requests, fits_alone=True, rules=rules), Random(seed)
    for pool in ("workers",) if topology == "aggregated" else ("prefill", "decode"):
        fewest = 2 if topology == "aggregated" and spec["engine"]["dp_size"] == 1 else 1
        spec["topology"][pool]["initial_workers"] = dice.randint(fewest, 3)
    config = {name: dice.choice(values) for name, values in _SETTINGS.items() if dice.random() < 0.15}
    queues = dice.choice((0, 1, 1, 2))
    if queues == 1:
        config["router_queue_threshold"] = dice.choice((0.0, 0.0, 0.001, 0.25, 1.0))
        config["router_queue_policy"] = dice.choice(("fcfs", "lcfs", "wspt"))
    elif queues:
        config["router_policy_config"] = _several_queues(dice)
    for request in spec["requests"] if queues else ():
        hints = {"priority": dice.randint(-1, 2), "strict_priority": dice.randint(0, 1)}
        hints["policy_class"] = dice.choice(("apart", "main", "unknown"))
        request["metadata"] = {key: value for key, value in hints.items() if dice.random() < 0.3}
    if rules == DYNAMO_1_6 and dice.random() < 0.3:
        config["kv_event_lag_ms"] = dice.choice((0.5, 2.0, 10.0, 40.0))
    return spec | {"adapters": {"placement": {"provider": "kv_router", "config": config}}}


def _several_queues(dice):
    def queue(name, **more):
        busy = dice.choice(({"prefill_busy_threshold": dice.choice((0, 8, 30))}, {"prefill_busy_threshold_frac": 0.0}))
        policy = dice.choice(("fcfs", "wspt"))
        return {"name": name, "quantum": dice.choice((1, 10, 40)), "queue_policy": policy, **busy, **more}

    buckets = {"short": 0, "long": dice.choice((4, 12))}
    return {
        "default_policy_family": "main",
        "uncached_isl_buckets": [{"bucket": name, "min_tokens": least} for name, least in buckets.items()],
        "policy_classes": [*(queue(name, policy_family="main", cache_bucket=name) for name in buckets), queue("apart")],
    }


def meets_dead_end(spec):
    """Whether our own draws lead into a deadlock. Dynamo's may, or may not."""
    return bool(simulate(load_scenario(without_time_limit(spec))).warnings)


def _can_meet_dead_end(spec):
    """Dynamo loses its choices with its run, so look for draws of our own that end as badly."""
    placement = spec["adapters"]["placement"]
    for seed in range(_DRAWS):
        reseeded = placement | {"config": placement["config"] | {"seed": seed}}
        if meets_dead_end(spec | {"adapters": {"placement": reseeded}}):
            return True
    return False


def compare_pinned(spec, dynamo):
    """Counts of what was compared, or None at a dead end. Raises AssertionError or TargetError on a difference."""
    if meets_dead_end(spec):
        return None
    # A row that the limit cuts is missing, and its placement with it.
    scenario = load_scenario(without_time_limit(spec))
    try:
        summary, expected = dynamo.report(scenario)
    except TargetError:
        if _can_meet_dead_end(spec):
            return None
        raise
    return assert_same_when_pinned(scenario, summary, expected)


def assert_same_when_pinned(scenario, summary, expected):
    """`summary` and the rows `expected` are Dynamo's. Returns counts of what was compared."""
    routes = [(row["request_id"], route) for row in expected for route in row["routing_history"]]
    pins = Pins({(route["pool"], request): route["scheduler_id"] for request, route in routes})
    result = simulate(scenario, Policies(pins=pins))
    assert not pins.illegal_placements, pins.illegal_placements[0]
    assert_same_rows(by_id(rows(result)), by_id(expected))
    assert_same_summary(summarize(result), summary)
    queued = sum(route["outcome"] == "queued" for _, route in routes)
    return Counter(equal=1, placements=pins.followed, ties=pins.ties, queued=queued)
