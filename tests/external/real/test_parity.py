"""A share of `benchmarks/against_real.py`: each real engine's rule set against its own scheduler."""

import pytest

from harness.targets.environments import built_python
from harness.targets.registry import find_target
from harness.workload.scenario import load_scenario
from tests.external.real.parity import ACCEPTED, EQUAL, SCHEDULERS, TOPOLOGIES, compare, workload

SEEDS = range(60)


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("target", SCHEDULERS)
def test_seeded_workloads_are_equal_event_by_event(target, topology):
    if not built_python(target):
        pytest.skip(f"needs `harness setup {target}`")
    scenarios = {seed: load_scenario(workload(target, topology, seed)) for seed in SEEDS}
    outcomes = {seed: compare(scenario, find_target(target))[0] for seed, scenario in scenarios.items()}
    assert {seed: result for seed, result in outcomes.items() if result not in ACCEPTED} == {}
    assert list(outcomes.values()).count(EQUAL) > 0.6 * len(SEEDS)
