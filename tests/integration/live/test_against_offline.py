import json
from itertools import pairwise, product

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import harness
from harness.checks import check, judge
from harness.targets.base import TargetOptions
from harness.targets.live.target import LiveTarget
from harness.targets.offline import OfflineTarget
from harness.testing.strategies import specs
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO, aggregated, disaggregated

CAPTURE = {"capture": {"tokens": True, "blocks": True}}
QUICK = {"speedup_ratio": 100, "kv_transfer_bandwidth": 100}

a_few_examples = settings(
    max_examples=12, derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


def logs(spec):
    scenario = load_scenario(spec | CAPTURE)
    return OfflineTarget(TargetOptions()).run(scenario), LiveTarget().run(scenario)


def conforming(spec):
    offline, live = logs(spec)
    verdict = judge(offline, live, "causal", ("offline", "live"))
    assert verdict.ok, verdict.render()
    return live


def of(log, kind):
    return [event for event in log.events if event["kind"] == kind]


def sped_up(spec):
    """The same work in little time, and without a time limit, which a real clock would race with."""
    spec = json.loads(json.dumps(spec)) | {"arrival_speedup_ratio": 50.0, "max_sim_time_ms": None}
    engine = spec["engine"]
    for role in (engine["prefill"], engine["decode"]) if "prefill" in engine else (engine,):
        role["rank"] |= QUICK if "kv_transfer_bandwidth" in role["rank"] else {"speedup_ratio": QUICK["speedup_ratio"]}
    return spec


@pytest.mark.parametrize(
    ("engine_type", "topology"),
    [*product(["vllm", "sglang"], ["aggregated", "disaggregated"]), ("trtllm", "aggregated")],
)
@a_few_examples
@given(data=st.data())
def test_random_scenarios_conform_and_what_fits_alone_finishes(engine_type, topology, data):
    live = conforming(sped_up(data.draw(specs(engine_type, topology, fits_alone=True, max_requests=8, rules=DYNAMO))))
    assert {event["status"] for event in of(live, "terminal")} == {"completed"}


@pytest.mark.parametrize("topology", ["aggregated", "disaggregated"])
@a_few_examples
@given(data=st.data())
def test_random_scenarios_with_requests_that_are_too_large_conform(topology, data):
    conforming(sped_up(data.draw(specs("vllm", topology, max_requests=8, rules=DYNAMO))))


@pytest.mark.parametrize("engine_type", ["vllm", "sglang"])
def test_reservations_that_fill_the_pool_do_not_stop_the_run(engine_type):
    # The first request needs a block while the second, still in transfer, has reserved the rest.
    settings = {"prefill": {"kv_transfer_bandwidth": 0.04}, "decode": {"num_gpu_blocks": 3}}
    result = harness.replay(disaggregated([(0, 4, 2), (0, 8, 2)], backend=engine_type, **settings), target="live")
    assert check(result.log).ok
    assert [event["status"] for event in of(result.log, "terminal")] == ["completed"] * 2
    steps = [(event["kind"], event.get("request")) for event in result.log.events if event.get("pool") == "decode"]
    steps = [step for step in steps if step[0] in ("destination_reserved", "destination_activated", "preempted")]
    # A host that stands still for 100 ms can let the two miss each other.
    if steps[2:4] == [("destination_activated", "r0"), ("preempted", "r0")]:
        [warning] = result.warnings
        assert all(word in warning for word in ("decode worker 0", "r0", "r1"))


def test_a_worker_that_a_handoff_never_reached_keeps_its_turn():
    rows = [(0, 100, 2), (1, 8, 2, [1, 2]), (2, 8, 2, [3, 4]), (3, 8, 2, [1, 2])]
    live = conforming(disaggregated(rows, workers=(1, 2), **QUICK) | {"max_in_flight": 1})
    reserved = of(live, "destination_reserved")
    assert [(event["worker"], event["missing_tokens"]) for event in reserved] == [(0, 8), (1, 8), (0, 0)]


def test_a_transfer_of_no_length_has_both_events():
    live = conforming(disaggregated([(0, 8, 0)], prefill={"kv_transfer_bandwidth": None}))
    assert [event["duration_ms"] for event in of(live, "transfer_started")] == [0]
    assert len(of(live, "transfer_completed")) == 1


def test_no_pass_is_shorter_than_modelled_and_ranks_end_theirs_together():
    live = conforming(aggregated([(0, 4, 5), (0, 8, 5)], dp_size=2))
    first, second = ([e["t_ms"] for e in of(live, "token") if e["worker"] == rank] for rank in (0, 1))
    assert first[0] - of(live, "admitted")[0]["t_ms"] >= 12 - 1e-6
    assert all(later - earlier >= 2 - 1e-6 for earlier, later in pairwise(first))
    assert set(first) & set(second)


def test_the_time_limit_cuts_the_run():
    spec = aggregated([(0, 4, 2), (9e9, 4, 2)], timing_model={"type": "fixed", "prefill_ms": 9e9, "decode_ms": 1})
    _, live = logs(spec | {"max_sim_time_ms": 300})
    assert not check(live).findings
    *before, last = live.events
    assert (last["kind"], last["t_ms"]) == ("time_limit", 300)
    assert all(event["t_ms"] <= 300 and event["request"] == "r0" for event in before)


def test_each_pool_has_its_own_block_size():
    rows = [(0, 16, 2, [1, 2, 3, 4]), (0, 16, 2, [1, 2, 5, 6])]
    live = conforming(disaggregated(rows, decode={"block_size": 8}, **QUICK) | {"max_in_flight": 1})
    assert [event["missing_tokens"] for event in of(live, "destination_reserved")] == [16, 8]
