import pytest

import harness
from harness.routing.policies import Policies, scaling_policy
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, disaggregated
from tests.unit.scaling.support import scripted

ONE = aggregated([(0, 4, 1)], num_gpu_blocks=250)
"""Room for 1,000 tokens."""
TWO = disaggregated([(0, 4, 1)], num_gpu_blocks=250, max_model_len=100)
LOAD = {"optimization_target": "load", "decode_scale_up_kv_rate": 50, "decode_scale_down_kv_rate": 20}
QUEUE = {"prefill_scale_up_queue_tokens": 30, "prefill_scale_down_queue_tokens": 5}
LATENCY = {"optimization_target": "latency"}


def planner(spec, config):
    return scaling_policy(load_scenario(spec, planner_config=config).spec, Policies())


def targets(policy, decode, prefill=(), starting=0):
    """Each worker's tokens, or None if it does not report."""
    snapshot = {"now_ms": 5000.0}
    zeros = dict.fromkeys(("sum_queued_prefill_tokens", "sum_decode_kv_tokens", "sum_queued_decode_kv_tokens"), 0)
    for side, loads in (("decode", decode), ("prefill", prefill)):
        key = "sum_decode_kv_tokens" if side == "decode" else "sum_queued_prefill_tokens"
        reports = [(worker, load) for worker, load in enumerate(loads) if load is not None]
        entries = [zeros | {"worker_id": worker, "dp_rank": 0, key: load} for worker, load in reports]
        snapshot |= {f"active_{side}_ids": range(len(loads)), f"{side}_fpm_snapshots": entries}
        snapshot[f"starting_{side}_count"] = starting
    decision = policy.on_tick(snapshot)
    assert decision["next_tick_ms"] == 10_000
    return decision["target_prefill"], decision["target_decode"]


@pytest.mark.parametrize(
    ("config", "loads", "target"),
    [
        ({}, (1001, 0), 3),
        ({}, (1000, 0), None),
        ({}, (600, 0), None),
        ({}, (599, 0), 1),
        ({}, (0,), None),
        (LATENCY, (401, 0), 3),
        (LATENCY, (400, 0), None),
        (LATENCY, (100, 0), None),
        (LATENCY, (99, 99), 1),
        (LOAD, (500, 0), 3),
        (LOAD, (499, 0), None),
        (LOAD, (200, 200), 1),
        ({}, (1001, None), None),
        ({"max_gpu_budget": 2}, (1001, 0), 2),
        ({"max_gpu_budget": -1}, (1001,) * 8, 9),
        ({"min_endpoint": 2}, (0, 0), 2),
        ({"min_endpoint": 3}, (None,), 3),
    ],
)
def test_an_aggregated_pool(config, loads, target):
    assert targets(planner(ONE, config), loads) == (None, target)


@pytest.mark.parametrize(
    ("config", "queues", "target"),
    [
        ({}, (100, 0), 3),
        ({}, (99, 0), 2),
        ({}, (10, 0), 2),
        ({}, (9, 0), 1),
        (LATENCY, (10, 0), 3),
        (LATENCY, (1, 0), 2),
        (LATENCY, (0, 0), 1),
        (LOAD | QUEUE, (30, 0), 3),
        (LOAD | QUEUE, (6, 0), 2),
        (LOAD | QUEUE, (5, 5), 1),
    ],
)
def test_a_prefill_pool(config, queues, target):
    assert targets(planner(TWO, config), (0,), queues) == (target, 1)


def test_over_the_budget_prefill_shrinks_in_proportion_and_decode_gets_the_rest():
    assert targets(planner(TWO, {}), (700,) * 4, (100,) * 4) == (4, 4)
    assert targets(planner(TWO, {}), (1001,) * 4, (50,) * 4) == (3, 5)


def test_it_waits_for_a_starting_worker_and_remembers_a_silent_one():
    policy = planner(ONE, {})
    assert targets(policy, (1001, 0), starting=1) == (None, None)
    assert targets(policy, (None, 0)) == (None, 3)


@pytest.mark.parametrize(
    ("spec", "config", "error", "message"),
    [
        (ONE, {"optimization_target": "sla"}, harness.UnsupportedError, "`sla` is not built in"),
        (ONE, {"min_gpu_budget": 2}, harness.UnsupportedError, "min_gpu_budget"),
        (ONE, {"mode": "disagg"}, harness.InputError, "must be agg"),
        (TWO, {"max_gpu_budget": 1}, harness.InputError, "need 2 GPUs"),
        (TWO, LOAD, harness.InputError, "needs `prefill_scale_up_queue_tokens` and"),
        (ONE, LOAD | {"decode_scale_up_kv_rate": 20}, harness.InputError, "must be above"),
        (scripted(ONE, (5, 2), (5, 1)), None, harness.InputError, r"steps\[1\].at_ms: must be later"),
        (scripted(aggregated([], dp_size=100), (5, 2000)), None, harness.InputError, "200,000 ranks"),
    ],
)
def test_what_is_refused(spec, config, error, message):
    with pytest.raises(error, match=message):
        load_scenario(spec, planner_config=config)


@pytest.mark.parametrize(
    ("spec", "config", "message"),
    [
        (disaggregated([(0, 4, 1)]), {}, "the prefill pool never scales"),
        (aggregated([(0, 4, 1)], dp_size=2), {}, "understates use"),
        (aggregated([(0, 4, 1)], workers=9), {}, "`max_gpu_budget` cuts them to 8"),
        (
            ONE,
            {"optimization_target": "latency", "decode_scale_up_kv_rate": 50},
            "unless `optimization_target` is `load`",
        ),
        (ONE, {"prefill_min_endpoint": 2}, "no effect in an aggregated run"),
        (ONE, {"throughput_adjustment_interval_seconds": 2}, "unknown key"),
        (scripted(ONE, (5, 1, 2)), None, "follows `target_decode`"),
        (scripted(ONE, (5, 1), delay_ms=5) | {"adapters": {}}, None, "no effect without scaling"),
    ],
)
def test_what_draws_a_warning(spec, config, message):
    (warning,) = load_scenario(spec, planner_config=config).warnings
    assert message in warning
