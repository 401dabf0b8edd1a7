"""An hour of production traffic: every request equals Dynamo's, to the last bit."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

from harness.report.rows import rows
from harness.report.summary import summarize
from harness.targets.dynamo_offline import DynamoOfflineTarget
from harness.targets.offline import simulate
from harness.workload.scenario import load_scenario
from tests.parity.support import assert_same_rows, assert_same_summary, by_id, needs_dynamo

TRACE = Path(__file__).parents[3] / "shared" / "traces" / "mooncake-conversation.jsonl"
RANK = {"block_size": 64, "num_gpu_blocks": 16384, "kv_transfer_bytes_per_token": 131072, "kv_transfer_bandwidth": 64}
TOPOLOGIES = {
    "8 workers": {"kind": "aggregated", "workers": {"initial_workers": 8}},
    "4 prefill, 4 decode": {
        "kind": "disaggregated",
        "prefill": {"initial_workers": 4},
        "decode": {"initial_workers": 4},
    },
}
RUNS = [*product(("vllm", "sglang"), TOPOLOGIES), ("trtllm", "8 workers")]


@needs_dynamo
@pytest.mark.skipif(not TRACE.exists(), reason=f"needs the Mooncake conversation trace at {TRACE}")
@pytest.mark.parametrize(("backend", "topology"), RUNS)
def test_every_request_equals_dynamo(backend, topology):
    engine = {"rank": RANK | {"backend": backend}}
    spec = {"topology": TOPOLOGIES[topology], "engine": engine, "trace": {"path": str(TRACE)}}
    scenario = load_scenario(spec)
    with ThreadPoolExecutor(1) as other_core:
        theirs = other_core.submit(DynamoOfflineTarget().report, scenario)
        result = simulate(scenario)
        summary, expected = theirs.result()
    assert len(expected) == 12_031
    assert_same_rows(by_id(rows(result)), by_id(expected))
    assert_same_summary(summarize(result), summary)
