"""An hour of production traffic: every request equals Dynamo's, to the last bit, and the live target conforms."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from harness.replayer.run import simulate
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.targets.dynamo.replay.offline import DynamoOfflineTarget
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO_1_6
from tests.external.public_data.support import shared
from tests.oracles.parity.support import assert_same_rows, assert_same_summary, by_id, needs_dynamo

RANK = {"block_size": 64, "num_gpu_blocks": 16384, "kv_transfer_bytes_per_token": 131072, "kv_transfer_bandwidth": 64}
TOPOLOGIES = {
    "8 workers": {"kind": "aggregated", "workers": {"initial_workers": 8}},
    "4 prefill, 4 decode": {
        "kind": "disaggregated",
        "prefill": {"initial_workers": 4},
        "decode": {"initial_workers": 4},
    },
}
RUNS = list(product(("vllm", "sglang", "trtllm"), TOPOLOGIES))


@pytest.fixture
def trace():
    return shared("traces/mooncake-conversation.jsonl")


def test_it_loads_without_a_warning(trace):
    scenario = load_scenario(trace)
    assert (len(scenario.requests), scenario.warnings) == (12_031, ())


@needs_dynamo
@pytest.mark.parametrize(("backend", "topology"), RUNS)
def test_every_request_equals_dynamo(trace, backend, topology):
    engine = {"rank": RANK | {"backend": backend}}
    spec = {"topology": TOPOLOGIES[topology], "engine": engine, "trace": {"path": str(trace)}}
    scenario = load_scenario(spec, rules=DYNAMO_1_6)
    with ThreadPoolExecutor(1) as other_core:
        theirs = other_core.submit(DynamoOfflineTarget().report, scenario)
        result = simulate(scenario)
        summary, expected = theirs.result()
    assert len(expected) == 12_031
    assert_same_rows(by_id(rows(result)), by_id(expected))
    assert_same_summary(summarize(result), summary)


@needs_dynamo
def test_the_kv_router_conforms(trace):
    flags = ["--num-workers", "8", "--router-mode", "kv_router"]
    flags += ["--extra-engine-args", '{"block_size": 64, "num_gpu_blocks": 16384}']
    command = [sys.executable, "-m", "harness", "compare", trace, "--against", "dynamo-offline", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("PASS: judged 12,031 of 12,031 requests")
    assert "exact level, pinned to dynamo-offline's 12,031 placements" in result.stdout


@pytest.mark.parametrize("workers", ["1", "4"])
def test_the_live_target_conforms(trace, workers):
    link = {"kv_transfer_bandwidth": 6400, "kv_bytes_per_token": 131_072}
    command = [sys.executable, "-m", "harness", "compare", trace, "--max-requests", "200"]
    command += ["--against", "live", "--level", "causal", "--arrival-speedup-ratio", "100"]
    for pool in ("prefill", "decode"):
        command += [f"--num-{pool}-workers", workers]
        command += [f"--{pool}-engine-args", json.dumps({"worker_type": pool, "speedup_ratio": 200, **link})]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "judged 200 of 200 requests" in result.stdout
