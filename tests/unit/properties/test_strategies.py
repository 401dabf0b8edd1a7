"""The public strategies: what narrows them, what they reach, and how they shrink."""

import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings

import harness
from harness.conformance.scaffold import write_adapter
from harness.replayer.run import offline_log
from harness.spec.capabilities import declare
from harness.targets.support import features_of, lacking
from harness.testing import specs
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.oracles.faulty import FAULTY
from tests.oracles.parity.support import seeded

DOCS = Path(__file__).parents[3] / "docs/properties.md"


def examples(strategy, count):
    scenarios = []
    seeded(count)(given(strategy)(lambda spec: scenarios.append(load_scenario(spec))))()
    return scenarios


def seen_in(scenarios):
    seen = Counter()
    for scenario in scenarios:
        spec = scenario.spec
        seen.update({*dict(features_of(scenario)), spec.topology.kind, spec.pools[0].rank.backend})
        seen.update({f"{fault.kind} fault" for fault in spec.faults})
    return seen


def shrunk(strategy, is_wrong):
    failing = []

    @settings(seeded(200), phases=[Phase.generate, Phase.shrink])
    @given(strategy)
    def holds(spec):
        if is_wrong(spec):
            failing.append(spec)
            raise AssertionError

    with pytest.raises(AssertionError):
        holds()
    return failing[-1]


def test_a_target_that_can_do_all_gets_all_that_hunt_generates():
    scenarios = examples(specs(target="offline", max_requests=8), 150)
    wanted = {"vllm", "sglang", "trtllm", "aggregated", "disaggregated", "KV router", "scaling", "sessions"}
    wanted |= {"growing prompts", "graph workloads", "aggregated faults", "cancel fault", "kill fault", "delay fault"}
    assert wanted - seen_in(scenarios).keys() == set()
    assert len({repr(scenario) for scenario in scenarios}) > 120


def test_with_no_argument_they_are_plain_workloads_that_name_no_rules():
    scenarios = examples(specs(max_requests=8), 30)
    assert seen_in(scenarios).keys().isdisjoint({"sglang", "disaggregated", "KV router", "sessions", "cancel fault"})
    assert {scenario.spec.pools[0].rank.rules for scenario in scenarios} == {None}


def test_keywords_narrow():
    strategy = specs(
        features=["KV router", "faults"],
        faults=["cancel"],
        without=["prefix caching", "closed loop"],
        limits={"block_size": 32, "max_num_seqs": {"max": 4}},
        max_requests=8,
    )
    scenarios = examples(strategy, 25)
    seen, ranks = seen_in(scenarios), [scenario.spec.pools[0].rank for scenario in scenarios]
    assert seen["KV router"] == seen["cancel fault"] == len(scenarios) == 25
    assert seen.keys().isdisjoint({"kill fault", "prefix caching", "closed loop"})
    assert ({rank.block_size for rank in ranks}, max(rank.max_num_seqs for rank in ranks)) == ({32}, 4)


@pytest.mark.parametrize("engine_type", ["vllm", "sglang"])
def test_large_blocks_still_meet_reuse_and_tight_memory(engine_type):
    has = {"engine_types": [engine_type], "features": ["prefix caching"], "limits": {"block_size": 256}}
    scenarios = examples(specs(capabilities=has, max_requests=8), 25)
    assert not [lack for scenario in scenarios for lack in lacking(declare(has), scenario)]
    logs = [offline_log(scenario.capturing(blocks=True)) for scenario in scenarios]
    assert sum(any(event.get("reused_input_tokens") for event in log.events) for log in logs) >= 3
    assert sum(any(event["kind"] == "kv_removed" for event in log.events) for log in logs) >= 3


def test_the_example_in_the_docs_holds_for_the_adapter_that_init_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_adapter(tmp_path)
    names = {}
    exec(re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[0], names)
    holds = names["test_no_workload_breaks_an_invariant"].hypothesis.inner_test
    seeded(25)(given(specs(target=names["TARGET"], max_requests=8))(holds))()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"features": ["KV ruoter"]}, "KV router"),
        ({"features": "sessions"}, "as a list"),
        ({"features": ["sessions", "graph workloads"]}, "cannot be combined"),
        ({"features": ["sessions"], "without": ["sessions"]}, "rule it out"),
        ({"features": ["KV router"], "capabilities": {}}, "rule it out"),
        ({"features": ["handoff latency"]}, "no aggregated spec"),
        ({"faults": ["crash"]}, "`faults` takes"),
        ({"target": "command:true"}, "declares no capabilities"),
    ],
)
def test_impossible_arguments_are_refused(arguments, said):
    with pytest.raises(ValueError, match=said):
        specs(**arguments)


def test_a_planted_bug_shrinks_to_the_requests_that_show_it():
    bug = FAULTY["request-lost-behind-another"]
    strategy = specs(rules=DYNAMO, fits_alone=True, max_requests=12)
    spec = shrunk(strategy, lambda spec: not harness.check(bug.run(load_scenario(spec))))
    assert [(row["input_tokens"], row["output_tokens"]) for row in spec["requests"]] == [(1, 1), (1, 1)]


def test_routers_sessions_and_faults_shrink_away_unless_they_matter():
    def has_both(spec):
        turns = {row["id"] for row in spec["requests"] if "follows" in row}
        return any(fault["request"] in turns for fault in spec.get("faults", ()))

    spec = shrunk(specs("vllm", "aggregated", target="offline", max_requests=8), has_both)
    assert (len(spec["requests"]), len(spec["faults"]), spec.get("adapters") or None) == (2, 1, None)
