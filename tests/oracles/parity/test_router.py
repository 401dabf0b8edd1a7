"""The KV router against Dynamo's, pinned to its choices. `benchmarks/parity_router.py` runs many more seeds."""

from collections import Counter

import pytest

import harness
from harness.targets.dynamo.replay import trace
from tests.builders import DYNAMO_1_6, column
from tests.oracles.parity.routed import compare_pinned, routed_spec
from tests.oracles.parity.support import aggregated, cells_of, needs_dynamo

pytestmark = needs_dynamo


def routed(rows, config=None, **settings):
    placement = {"provider": "kv_router", "config": config}
    return aggregated(rows, workers=3, **settings) | {"adapters": {"placement": placement}}


@pytest.mark.parametrize("cell", cells_of(DYNAMO_1_6), ids="-".join)
def test_random_runs_equal_dynamo(cell, dynamo):
    seen = sum((compare_pinned(routed_spec(seed, *cell), dynamo) or Counter() for seed in range(20)), Counter())
    assert seen["equal"] >= 10
    assert seen["ties"] > 0
    assert seen["queued"] > 0


def test_a_queue_drains_within_a_burst_that_holds_a_first_token_and_a_last(dynamo):
    # r2 leaves the queue when r0 has its first token and is still booked, so it goes to the other worker.
    config = {"router_queue_threshold": 0, "prefill_load_scale": 0}
    spec = aggregated([(0, 16, 2), (1, 4, 30), (2, 4, 1)], workers=2, aic_nextn=2, aic_nextn_accept_rates="1,1")
    spec["adapters"] = {"placement": {"provider": "kv_router", "config": config}}
    assert compare_pinned(spec, dynamo)["queued"] == 1
    _, second, third = column(spec, "decode_worker_idx")
    assert third == second


def test_a_queue_and_a_late_start_under_a_time_limit():
    # Equal prompts that share nothing: most choices are ties, and the limit meets requests in the queue.
    spec = routed([(5, 8, 3)] * 12, {"router_queue_threshold": 0}) | {"max_sim_time_ms": 30}
    verdict = harness.compare(spec, against="dynamo-offline")
    assert verdict.ok, verdict.render()
    assert "pinned to dynamo-offline's 9 placements" in verdict.scope
    assert not [entry for entry in verdict.not_compared if "queued" in entry or "overlap" in entry]


def test_rows_that_tie_on_arrival_and_lengths_keep_their_own_choices():
    warm = [(0, 8, 1, [n, n]) for n in range(3)]
    verdict = harness.compare(routed(warm + [(50, 8, 1, [n, n]) for n in (2, 0, 1)]), against="dynamo-offline")
    assert verdict.ok, verdict.render()
    assert verdict.scope.endswith("6 placements (2 ties followed)")


def test_two_runs_of_dynamo_agree_through_the_replayer():
    verdict = harness.compare(routed([(0, 8, 2)] * 12), target="dynamo-offline", against="dynamo-offline")
    assert verdict.ok, verdict.render()
    assert verdict.scope.count("pinned") == 2


def test_dynamo_with_another_cost_is_caught(monkeypatch):
    honest = trace.cluster_arguments

    def without_credit(*given):
        arguments, files = honest(*given)
        return arguments | {"router_config": {"overlap_score_credit": 0.0}}, files

    monkeypatch.setattr(trace, "cluster_arguments", without_credit)
    # Each prompt comes back to an idle cluster. Without the credit, all twenty find their worker once in 3**20 runs.
    rows = [(20 * n, 4, 1, [n // 2]) for n in range(40)]
    verdict = harness.compare(routed(rows), against="dynamo-offline")
    assert verdict.findings[0].rule == "router-choice"
