"""The random workloads are worth running only if hard things happen in them."""

from collections import Counter

import pytest
from hypothesis import given

from harness.testing.strategies import specs
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.oracles import reference
from tests.oracles.parity.support import seeded


# With two pools, tight memory ends in a dead end about as often as in a preemption that passes.
@pytest.mark.parametrize(("topology", "preempting"), [("aggregated", 1 / 4), ("disaggregated", 1 / 8)])
def test_examples_preempt_share_prefixes_and_get_stuck(topology, preempting):
    seen = Counter()

    @seeded(120)
    @given(specs("vllm", topology, rules=DYNAMO))
    def count(spec):
        seen.update(examples=1, requests=len(spec["requests"]))
        try:
            histories = [row["admission_history"] for row in reference.replay(spec).values()]
        except reference.DeadEnd:
            seen.update(stuck=1)
            return
        seen["preempting"] += any(len(history) > len({pool for pool, *_ in history}) for history in histories)
        seen["sharing"] += any(history[0][2] for history in histories if history)

    count()
    assert seen["requests"] >= 10 * seen["examples"]
    assert seen["preempting"] >= seen["examples"] * preempting
    assert seen["sharing"] >= seen["examples"] / 5
    assert 0 < seen["stuck"] <= seen["examples"] / 3


@seeded(20)
@given(specs("sglang", "aggregated", rules=DYNAMO) | specs("sglang", "disaggregated", rules=DYNAMO))
def test_sglang_examples_are_valid_specs(spec):
    assert len(load_scenario(spec).requests) == len(spec["requests"])


def test_a_topology_that_the_engine_lacks_is_refused():
    with pytest.raises(ValueError, match="no 'disaggregated' topology"):
        specs("trtllm", "disaggregated", rules=DYNAMO)
