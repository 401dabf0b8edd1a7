"""Scaled runs against Dynamo. `benchmarks/parity_scaling.py` runs many more."""

from contextlib import closing

import pytest

import harness
from harness.targets.dynamo.replay.client import ReplayRunner
from tests.builders import DYNAMO_1_6
from tests.oracles.parity.scaling_support import ROUTERS, compare, scaled_spec
from tests.oracles.parity.support import aggregated, cells_of, disaggregated, needs_dynamo
from tests.unit.scaling.support import EXAMPLE, scripted

pytestmark = needs_dynamo

RARE = {
    "a recomputation counts its output as prefill": (27, "vllm", "aggregated", "round_robin"),
    "idle ranks report a pass of no length": (74, "trtllm", "aggregated", "kv_router"),
    "but not if it admits nobody": (1003, "trtllm", "aggregated", "round_robin"),
    "the first tick waits for all of time 0": (150, "vllm", "disaggregated", "round_robin"),
    "a start-up ends together with a pass": (119, "sglang", "disaggregated", "round_robin"),
    "a handoff asks an empty pool": (45, "sglang", "disaggregated", "round_robin"),
}


@pytest.fixture(scope="module")
def child():
    with closing(ReplayRunner(None)) as running:
        yield running


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("cell", cells_of(DYNAMO_1_6), ids="-".join)
def test_random_scripts(child, dynamo, cell, router):
    results = [compare(scaled_spec(seed, *cell, router), child, dynamo) for seed in (2, 3, 5)]
    # Whether Dynamo's router runs into a dead end depends on its lots.
    assert router == "kv_router" or any(result and result.lifecycle_operations for result in results)


@pytest.mark.parametrize("drawn", RARE.values(), ids=RARE)
def test_what_few_scripts_reach(child, dynamo, drawn):
    assert compare(scaled_spec(*drawn), child, dynamo)


def test_a_pass_that_only_reserves_memory_is_reported(child):
    spec = scripted(scaled_spec(2, "vllm", "disaggregated", "round_robin"), (101.251, None))
    spec["adapters"]["placement"] = {"provider": "round_robin"}
    assert compare(spec, child)


def test_a_limit_after_a_canceled_start_up(child, dynamo):
    spec = scripted(aggregated([(0, 4, 1), (900, 5, 1)]), (1, 2), (2, 1), delay_ms=125) | {"max_sim_time_ms": 500}
    spec["adapters"]["placement"] = {"provider": "round_robin"}
    assert compare(spec, child, dynamo).worker_seconds == {"agg": pytest.approx(0.127)}


def test_the_logs_are_compared_on_their_lifecycle():
    verdict = harness.compare(EXAMPLE, against="dynamo-offline", rules=DYNAMO_1_6)
    assert verdict.ok, verdict.render()
    assert {"exact", "placed-on-active", "drain-loses-nothing"} <= set(verdict.passed)


def test_an_arrival_at_an_empty_aggregated_pool_ends_dynamos_run():
    verdict = harness.compare(scripted(aggregated([(0, 4, 1), (20, 4, 1)]), (1, 0), (30, 1)), against="dynamo-offline")
    assert ("no-stall", "dynamo-offline") in [(finding.rule, finding.log) for finding in verdict.findings]


def test_a_run_that_is_lost_to_a_stall_keeps_the_scaling_before_it():
    spec = scripted(aggregated([(0, 4, 1), (25, 4, 1), (90, 8, 4)], backend="sglang", num_gpu_blocks=3), (1, 2))
    assert [finding.rule for finding in harness.compare(spec, against="dynamo-offline").findings] == ["no-stall"]


def test_an_arrival_as_the_last_prefill_worker_goes_ends_dynamos_run():
    spec = scripted(disaggregated([(0, 4, 9), (20, 99, 1)]), (20, None, 0))
    (finding, *_) = harness.compare(spec, against="dynamo-offline").findings
    assert "reached a dead end" in finding.message
    assert [row["terminal_status"] for row in harness.replay(spec).rows()] == ["completed", "rejected"]


def test_what_dynamo_offline_cannot_scale():
    with pytest.raises(harness.UnsupportedError, match="first request arrive at 0"):
        harness.replay(scripted(aggregated([(5, 4, 1)]), (1, 2)), target="dynamo-offline")
    with pytest.raises(harness.UnsupportedError, match="planner is not part of its runtime"):
        harness.replay(aggregated([(0, 4, 1)]), target="dynamo-offline", planner_config={})


@pytest.mark.parametrize("waits", [{"follows": {"request_id": "a", "extends_prompt": True}}, {"play_id": "p"}])
def test_we_scale_workloads_that_dynamo_does_not(waits):
    first = {"id": "a", "arrival_time_ms": 0, "input_tokens": 4, "output_tokens": 1}
    first |= {key: waits[key] for key in waits.keys() & {"play_id"}}
    spec = scripted(aggregated([]), (1, 2)) | {"requests": [first, first | {"id": "b"} | waits]}
    assert harness.replay(spec).summary["completed_requests"] == 2
    with pytest.raises(harness.UnsupportedError, match="cannot scale a workload"):
        harness.compare(spec, against="dynamo-offline")


def test_a_time_limit_cuts_the_script_of_a_routed_run():
    spec = scripted(aggregated([(0, 4, 30), (1, 5, 30)], workers=2), (5, 3), (20, 4), (21, 1)) | {"max_sim_time_ms": 20}
    verdict = harness.compare(spec, against="dynamo-offline", router_mode="kv_router")
    assert verdict.ok, verdict.render()
