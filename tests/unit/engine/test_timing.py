import pytest

from harness.engine.chacha import StdRng
from harness.engine.pricing import make_timing
from harness.replayer.run import simulate
from harness.spec.engine import RankConfig
from harness.workload.scenario import load_scenario
from tests.builders import POLYNOMIAL, aggregated, token_times

PROFILE = {
    "type": "profile",
    "prefill_isl": [0, 100],
    "prefill_ttft_ms": [5, 25],
    "decode_active_kv_tokens": [20, 60, 300],
    "decode_context_length": [4, 16, 64],
    "decode_itl": [[0.5, 2, 3], [4, 7, 9], [8, 30, 70.5]],
}


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [
        # The first decode step is 12,089,062.5 ns as a float product, but slightly more in truth.
        ({}, [28.711976999999997, 41.538115, 55.08875999999999]),
        ({"speedup_ratio": 3, "decode_speedup_ratio": 2}, [7.555815, 9.693505, 11.951946]),
    ],
)
def test_polynomial_times_to_the_last_bit(speedups, expected):
    assert token_times(aggregated([(0, 8, 3)], timing_model=POLYNOMIAL, **speedups)) == [expected]


def test_prefill_tokens_come_from_rounded_means():
    assert token_times(aggregated([(0, 8, 1), (0, 7, 1)], timing_model=POLYNOMIAL)) == [[33.698724]] * 2


@pytest.mark.parametrize("model", [POLYNOMIAL, PROFILE], ids=["polynomial", "profile"])
@pytest.mark.parametrize("speedup", [1.0, 0.0, 3.0, 0.002])
@pytest.mark.parametrize("context", [3, 5_000_000], ids=["table", "beyond-the-table"])
def test_a_fast_forward_has_the_durations_of_single_passes(model, speedup, context):
    rank = RankConfig.model_validate(
        {"block_size": 4, "num_gpu_blocks": 128, "speedup_ratio": speedup, "timing_model": model}
    )
    singly = [make_timing(rank).decode(context + 3 * step, 3) for step in range(200)]
    assert make_timing(rank).decodes(context, 3, 200).tolist() == singly


def test_the_generator_is_rusts():
    random = StdRng(42)
    assert [random.u64() for _ in range(3)] == [9713269763989775522, 10011513049433592189, 11740708795755607249]


def test_fast_forward_over_prefill_chunks_pay_the_linear_constant_once():
    terms = {"pass_ms": 10, "prefill_token_ms": 0.5, "decode_request_ms": 1, "context_token_ms": 0.01}
    spec = {
        "version": 1,
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
        "engine": {"rank": {"max_num_batched_tokens": 16, "timing_model": {"type": "linear", **terms}}},
        "requests": [
            {"id": "decoding", "arrival_time_ms": 0, "input_tokens": 4, "output_tokens": 40},
            {"id": "chunked", "arrival_time_ms": 20, "input_tokens": 200, "output_tokens": 2},
        ],
    }
    scenario = load_scenario({**spec, "capture": {"tokens": True}})
    skipped, stepped = simulate(load_scenario(spec)), simulate(scenario, log=True)
    assert [record.terminal_ms for record in skipped.records] == [record.terminal_ms for record in stepped.records]
