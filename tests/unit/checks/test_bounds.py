"""The bounds raise no alarm on sound runs, however little of them a log shows; and grouping is not behaviour."""

from random import Random

import pytest

import harness
from harness.checks import check
from harness.events.log import EventLog, observed
from harness.replayer.header import specified
from harness.replayer.run import offline_log
from harness.testing.generating import FEATURES, SearchSpace, clusters_of, draw
from harness.workload.scenario import load_scenario
from tests.builders import aggregated
from tests.unit.checks.logs import AGG, ASKED, restrict, with_header


def roomy(value):
    if not isinstance(value, dict):
        return value
    return {key: inner * 30 if key == "num_gpu_blocks" else roomy(inner) for key, inner in value.items()}


@pytest.mark.parametrize("resize", [roomy, dict])
def test_the_replayer_stays_within_the_bounds_that_its_spec_sets(resize):
    for number in range(100):
        scenario = load_scenario(resize(draw(0, number, SearchSpace(clusters_of(None), FEATURES)).spec))
        log = with_header(offline_log(scenario), specified=specified(scenario))
        unnamed = observed(log) | {"admitted": {"pool", "reused_input_tokens"}, "time_limit": {"last_active_ms"}}
        for view in (log, restrict(log, unnamed)):
            verdict = check(view)
            assert "false-hit" in verdict.passed or not log.events, verdict.render()
            assert not verdict.findings or not log.events, verdict.render()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_with_a_small_cache_may_lose_a_whole_prompt_at_once(engine):
    for seed in range(200):
        dice, requests = Random(seed), []
        for number in range(dice.randint(3, 6)):
            family, shared, blocks = dice.randrange(3), dice.randint(1, 7), dice.randint(2, 7)
            ids = [100 * family + at if at < shared else 1000 * (number + 1) + at for at in range(blocks)]
            lengths = {"input_tokens": 4 * blocks - 1, "output_tokens": 1}
            requests.append({"id": f"r{number}", "arrival_time_ms": 0, "hash_ids": ids, **lengths})
        rank = {"backend": engine, "block_size": 4, "num_gpu_blocks": dice.randint(10, 14)}
        spec = {"topology": {"kind": "aggregated", "workers": {"initial_workers": 1}}, "engine": {"rank": rank}}
        scenario = load_scenario(spec | {"max_in_flight": 1, "trace_block_size": 4, "requests": requests})
        log = with_header(offline_log(scenario), specified=specified(scenario) | {"server": {"chance_tokens": 0}})
        assert "missed-hit" in check(log).passed, seed


def block_by_block(event):
    if event["kind"] not in ("kv_stored", "kv_removed"):
        return [event]
    singles = [event | {"blocks": [block]} for block in event["blocks"]]
    return [e | {"first_block": e["first_block"] + n} if "first_block" in e else e for n, e in enumerate(singles)]


@pytest.mark.parametrize("level", ["exact", "causal"])
def test_blocks_may_be_announced_together_or_one_by_one(level):
    spec = aggregated([(0, 24, 2), (100, 24, 2)], num_gpu_blocks=8) | {"capture": {"blocks": True}}
    log = harness.replay(spec).log
    split = EventLog(log.header, [single for event in log.events for single in block_by_block(event)])
    assert len(split.events) > len(log.events) + 10
    assert harness.diff(log, split, level=level)
    evictions = [at for at, event in enumerate(split.events) if event["kind"] == "kv_removed"]
    split.events[evictions[0]], split.events[evictions[1]] = split.events[evictions[1]], split.events[evictions[0]]
    assert not harness.diff(log, split, level=level)


def test_a_request_that_was_placed_but_never_admitted_explains_no_hit():
    spec = aggregated([(0, 24, 2), (100, 24, 2)]) | {"trace_block_size": 24, "capture": {"blocks": True}}
    spec["requests"] = [request | {"hash_ids": [1]} for request in spec["requests"]]
    log = harness.replay(spec).log
    first = next(event for event in log.events if event["kind"] == "admitted")
    verdict = check(EventLog(log.header, [event for event in log.events if event is not first]))
    assert "false-hit" in [finding.rule for finding in verdict.findings]


def test_a_hit_on_a_request_that_a_stall_lost_is_no_false_hit():
    stall = {"t_ms": 50.0, "kind": "stalled", "requests": ["a"]}
    log = restrict(
        with_header(AGG, specified={"requests": ASKED, "scaling": False}),
        {"arrived": set(), "admitted": {"reused_input_tokens"}},
    )
    verdict = check(EventLog(log.header, [*(event for event in log.events if event["request"] != "a"), stall]))
    assert [finding.rule for finding in verdict.findings] == ["no-stall"]
