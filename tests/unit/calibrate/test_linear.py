import json

import pytest

import harness
from harness.engine.pricing import make_timing
from harness.errors import InputError, UnsupportedError
from harness.spec.engine import RankConfig
from tests.builders import aggregated, token_times
from tests.oracles.parity.support import needs_dynamo
from tests.unit.calibrate.support import LINEAR, varied

ROUND = {"type": "linear", "pass_ms": 100, "prefill_token_ms": 1, "decode_request_ms": 10, "context_token_ms": 0.5}


@pytest.mark.parametrize("backend", ["vllm", "sglang", "trtllm"])
def test_a_pass_pays_the_constant_once(backend):
    first = 100 + 8 + 10 + 4
    assert token_times(aggregated([(0, 8, 2)], timing_model=ROUND, backend=backend)) == [
        pytest.approx([first, first + 100 + 10 + 4.5])
    ]


def test_a_chunk_that_emits_nothing_pays_it_too():
    times = token_times(aggregated([(0, 8, 1)], timing_model=ROUND, max_num_batched_tokens=4))
    assert times == [pytest.approx([104 + 104 + 10 + 4])]


def test_recomputed_output_is_paid_for():
    per_token = ROUND | {"decode_request_ms": 0, "context_token_ms": 0}
    rank = {"block_size": 4, "num_gpu_blocks": 4, "enable_prefix_caching": False, "timing_model": per_token}
    first, second = token_times(aggregated([(0, 4, 8), (0, 4, 6)], **rank))
    # The second is preempted with 5 tokens. It resumes from its prompt and 4 of them, and decodes the fifth.
    assert second[4] < first[-1]
    assert second[5] - first[-1] == pytest.approx(100 + 4 + 4)


@pytest.mark.parametrize("speedup", [1.0, 3.0])
def test_a_fast_forward_has_the_durations_of_single_passes(speedup):
    timing = make_timing(RankConfig.model_validate({"speedup_ratio": speedup, "timing_model": LINEAR}))
    assert timing.decodes(7, 3, 200).tolist() == [timing.decode(7 + 3 * step, 3) for step in range(200)]


def test_a_live_worker_takes_the_time():
    (row,) = harness.replay(aggregated([(0, 8, 2)], timing_model=ROUND), target="live").rows()
    assert row["e2e_latency_ms"] > 230


@needs_dynamo
def test_dynamo_refuses_it():
    with pytest.raises(UnsupportedError, match="'linear' cannot be handed to Dynamo"):
        harness.replay(varied(2, rank={"timing_model": LINEAR}), target="dynamo-offline")


def test_engine_arguments_can_name_a_file(tmp_path):
    path = tmp_path / "timing.json"
    arguments = {"timing_model": {"type": "linear_file", "path": str(path)}}
    path.write_text(json.dumps(ROUND))
    (row,) = harness.replay(aggregated([(0, 8, 1)]), extra_engine_args=arguments).rows()
    assert row["ttft_ms"] == pytest.approx(122)
    path.write_text(json.dumps(ROUND | {"version": 2}))
    with pytest.raises(InputError, match=r"timing\.json:1: version"):
        harness.replay(aggregated([(0, 8, 1)]), extra_engine_args=arguments)


def test_dynamos_default_timing_model_is_the_polynomial():
    def ttft(kind):
        replay = harness.replay(aggregated([(0, 8, 1)]), extra_engine_args={"timing_model": {"type": kind}})
        return next(replay.rows())["ttft_ms"]

    assert ttft("default") == ttft("polynomial")
