import json
from statistics import fmean

import pytest

import harness
from harness.tools.calibrate.run import calibrate
from tests.external.public_data.support import shared
from tests.unit.calibrate.support import needs_scipy


@pytest.mark.parametrize(("gpu", "max_num_seqs"), [("rtx-4090", 256), ("rtx-pro-6000", 128)])
def test_the_roofline_is_near_real_gpus_without_fitting(gpu, max_num_seqs):
    path = shared(f"gpu-runs/{gpu.replace('-', '')}-llama-3.1-8b.jsonl")
    recorded_s = fmean(
        row["last_token_ts"] - row["queued_ts"] for row in map(json.loads, path.read_text().splitlines())
    )
    engine = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": 2048, "block_size": 16}
    replay = harness.replay(path, model="llama-3.1-8b", gpu=gpu, rules="vllm-0.36", extra_engine_args=engine)
    assert replay.summary["mean_e2e_latency_ms"] == pytest.approx(1000 * recorded_s, rel=0.15)


@needs_scipy
@pytest.mark.parametrize("named", [False, True], ids=["unnamed", "named"])
@pytest.mark.parametrize(
    ("gpu", "max_num_seqs", "blocks", "caching"),
    [("rtx-4090", 256, 2588, True), ("rtx-4090", 256, 2588, False), ("rtx-pro-6000", 128, 100_000, True)],
)
def test_held_out_errors_on_real_gpus(gpu, max_num_seqs, blocks, caching, named):
    engine = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": 2048, "block_size": 16, "num_gpu_blocks": blocks}
    engine["enable_prefix_caching"] = caching
    flags = {"model": "llama-3.1-8b", "gpu": gpu} if named else {}
    found = calibrate(shared(f"gpu-runs/{gpu.replace('-', '')}-llama-3.1-8b.jsonl"), extra_engine_args=engine, **flags)
    errors = found.held_out.latencies
    assert found.held_out.requests == 150
    assert errors["e2e"].per_request <= 0.02
    assert abs(errors["ttft"].error_of_mean) <= 0.03
    assert abs(errors["tpot"].error_of_mean) <= 0.03
    assert abs(found.held_out.phases["prefill"].error_of_mean) <= 0.1
    assert not any("looks too" in warning for warning in found.warnings)
