"""Under every rule set, skipping passes gives what running them one by one does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.replayer.run import simulate
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.rule_sets import RULE_SETS
from harness.testing.editing import changed, fields
from harness.testing.strategies import specs
from harness.workload.scenario import load_scenario
from tests.oracles.parity.support import assert_same_rows, assert_same_summary, by_id, seeded

CELLS = [
    pytest.param(rules, topology, is_async, id=f"{rules.name}-{rules.engine_type}-{topology}{'-async' * is_async}")
    for rules in RULE_SETS
    for topology in ("aggregated", "disaggregated")[: 2 if rules.handoff else 1]
    for is_async in (False, True)[: 2 if rules.polls else 1]
]
FEATURES = st.sampled_from([(), (), (), ("KV router",), ("sessions",), ("scaling",)])


def assert_same_as_single_passes(spec):
    # Capturing tokens turns fast-forward off. Without a log, workers that are independent also skip prefill chunks.
    single = simulate(load_scenario(spec | {"capture": {"tokens": True}}), log=True)
    logged, plain = (simulate(load_scenario(spec), log=log) for log in (True, False))
    assert logged.log.events == [event for event in single.log.events if event["kind"] != "token"]
    assert_same_rows(by_id(rows(plain)), by_id(rows(single)))
    assert_same_summary(summarize(plain), summarize(single))


@pytest.mark.parametrize(("rules", "topology", "is_async"), CELLS)
@seeded(20)
@given(data=st.data())
def test_fast_forward_equals_single_passes(rules, topology, is_async, data):
    spec = data.draw(specs(rules.engine_type, topology, rules=rules.name, features=data.draw(FEATURES)))
    ranks = [path for path, _ in fields(spec) if path[-1] == "rank" and rules.polls]
    assert_same_as_single_passes(changed(spec, [((*path, "async_scheduling"), is_async) for path in ranks]))
