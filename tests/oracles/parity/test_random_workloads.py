"""Our replay against its two oracles, on small random workloads with tight memory.

Capture stays off wherever results are compared with an oracle, because it turns the engine's fast-forwards off.
"""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from harness.checks.compare.logs import compare_logs
from harness.errors import TargetError
from harness.replayer.run import simulate
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.targets.registry import find_target
from harness.testing.strategies import seeded_spec, specs
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO, DYNAMO_1_6
from tests.oracles import reference
from tests.oracles.parity.support import (
    assert_matches_dynamos_goodput,
    assert_matches_reference,
    assert_same_rows,
    assert_same_summary,
    by_id,
    dead_ends,
    disaggregated,
    every_cell,
    every_version_and_cell,
    needs_dynamo,
    seeded,
    without_time_limit,
)

STARVED = {
    "a handoff joins while another rank works": seeded_spec(50735, "sglang", "disaggregated", rules=DYNAMO_1_6),
    "a request without output finishes": disaggregated(
        [(0, 4, 2), (0, 4, 0)],
        backend="sglang",
        prefill={"kv_transfer_bandwidth": None},
        decode={"num_gpu_blocks": 2},
    ),
}


@every_version_and_cell
@seeded(40)
@given(data=st.data())
def test_ours_equals_the_reference_or_finishes_where_it_cannot(rules, cell, data):
    spec = data.draw(specs(*cell, rules=rules))
    if dead_ends(spec):
        ended = by_id(rows(simulate(load_scenario(without_time_limit(spec)))))
        assert ended.keys() == {request["id"] for request in spec["requests"]}
    else:
        assert_matches_reference(rows(simulate(load_scenario(spec))), reference.replay(spec))


@needs_dynamo
@every_cell
@seeded(30)
@given(data=st.data())
def test_ours_equals_dynamo(dynamo, cell, data):
    spec = data.draw(specs(*cell, rules=DYNAMO_1_6))
    assume(not dead_ends(spec))
    scenario = load_scenario(spec)
    summary, expected = dynamo.report(scenario)
    result = simulate(scenario)
    assert_same_rows(by_id(rows(result)), by_id(expected))
    assert_same_summary(summarize(result), summary)
    assert_matches_dynamos_goodput(summarize(result), summary, expected, scenario.spec.sla)
    verdict = compare_logs(find_target("offline").run(scenario), dynamo.run(scenario), "exact")
    assert verdict.ok, verdict


@needs_dynamo
@every_cell
@seeded(20)
@given(data=st.data())
def test_the_reference_equals_dynamo_dead_ends_included(dynamo, cell, data):
    spec = data.draw(specs(*cell, rules=DYNAMO_1_6))
    try:
        expected = reference.replay(spec)
    except reference.Endless:
        assume(False)  # Dynamo would spin until its time limit.
    except reference.DeadEnd:
        with pytest.raises(TargetError, match="effect-free zero-duration pass"):
            dynamo.report(load_scenario(spec))
    else:
        assert_matches_reference(dynamo.report(load_scenario(spec))[1], expected)


@needs_dynamo
@pytest.mark.parametrize("spec", STARVED.values(), ids=STARVED)
def test_a_lone_sglang_request_without_a_page_waits_if_memory_is_about_to_come(dynamo, spec):
    """Random workloads reach this in only one run of some thousands."""
    scenario = load_scenario(spec)
    result = simulate(scenario)
    assert_same_rows(by_id(rows(result)), by_id(dynamo.report(scenario)[1]))
    assert result.warnings == []


def test_under_1_5_a_lone_sglang_request_waits_for_a_handoff_that_joins_and_is_retracted():
    spec = seeded_spec(1264, "sglang", "disaggregated", rules=DYNAMO)
    assert_matches_reference(rows(simulate(load_scenario(spec))), reference.replay(spec))


@needs_dynamo
def test_a_ratio_that_never_falls_keeps_its_estimate_while_the_worker_waits(dynamo):
    """Random workloads reach this in only one run of some thousands."""
    scenario = load_scenario(seeded_spec(50598, "sglang", "disaggregated", rules=DYNAMO_1_6))
    assert_same_rows(by_id(rows(simulate(scenario))), by_id(dynamo.report(scenario)[1]))


@needs_dynamo
def test_transfers_that_end_together_go_in_order_of_arrival(dynamo):
    """r2 is accepted before r1, and both have their KV at 28 ms. r3 hits the copy of the one that is first."""
    requests = [(0, 1, 1), (1, 8, 4, [1, 2]), (1, 8, 0, [1, 2]), (22, 9, 1, [1, 2, 3])]
    scenario = load_scenario(disaggregated(requests, decode={"num_gpu_blocks": 5}))
    events = simulate(scenario, log=True).log.events
    assert [e["request"] for e in events if e["kind"] == "destination_accepted"][1:3] == ["r2", "r1"]
    assert [e["request"] for e in events if e["kind"] == "destination_activated"][1:3] == ["r1", "r2"]
    assert_same_rows(by_id(rows(simulate(scenario))), by_id(dynamo.report(scenario)[1]))


@needs_dynamo
def test_a_prompt_too_large_for_the_destination_equals_dynamo(dynamo):
    """Random workloads reach this in only one run of some hundreds."""
    scenario = load_scenario(
        {
            "topology": {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 1}},
            "engine": {"decode": {"rank": {"num_gpu_blocks": 1}}},
            "requests": [{"id": "large", "arrival_time_ms": 0, "input_tokens": 65, "output_tokens": 1}],
        },
        rules=DYNAMO_1_6,
    )
    expected = by_id(dynamo.report(scenario)[1])
    assert expected["large"]["terminal_status"] == "failed"
    assert_same_rows(by_id(rows(simulate(scenario))), expected)
