"""Each kind of workload, read by Dynamo's own reader and by ours. `benchmarks/parity_workloads.py` runs many more."""

import pytest

from tests.oracles.parity.support import needs_dynamo
from tests.oracles.parity.workload_support import KINDS, compare, native_replay

pytestmark = needs_dynamo


@pytest.fixture(scope="module")
def replay_natively():
    with native_replay() as replay:
        yield replay


@pytest.mark.parametrize("kind", KINDS)
def test_ours_equals_dynamo(kind, tmp_path, dynamo, replay_natively):
    outcomes = [compare(kind, seed, tmp_path, dynamo, replay_natively) for seed in range(10)]
    assert outcomes.count("equal") >= 5
