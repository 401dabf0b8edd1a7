"""A fit to short prompts at one rate predicts long prompts at another."""

import random

import pytest

import harness
from harness.spec.deployment import Deployment
from harness.spec.hardware import built_in_gpu
from harness.spec.loading.model_config import built_in_model
from harness.tools.calibrate.run import calibrate
from tests.unit.calibrate.support import as_statistics, needs_scipy, written

pytestmark = needs_scipy

ENGINE = {"max_num_batched_tokens": 8192, "max_num_seqs": 256, "num_gpu_blocks": 10_000}
# How the server departs from its data sheet.
FACTORS = {"pass_ms": 1.5, "weights_ms": 1.1, "expert_weights_ms": 1.1, "context_token_ms": 1.2}
FACTORS |= {"token_ms": 1.25, "prefill_token_ms": 1.25}


def server(model, gpu, attention):
    terms = Deployment(built_in_model(model), built_in_gpu(gpu)).roofline().model_dump()
    return terms | {term: terms[term] * by for term, by in (FACTORS | {"attention_pair_ms": attention}).items()}


def serve(timing, count, prompts, gap_ms):
    dice, now, requests = random.Random(1), 0.0, []
    for n in range(count):
        lengths = {"input_tokens": dice.randint(*prompts), "output_tokens": dice.randint(20, 120)}
        requests.append({"id": f"r{n}", "arrival_time_ms": now, **lengths})
        now += dice.expovariate(1 / gap_ms)
    spec = {"topology": {"kind": "aggregated", "workers": {"initial_workers": 1}}, "requests": requests}
    return harness.replay(spec, extra_engine_args=ENGINE | {"timing_model": timing})


def fit(tmp_path, true, longest, gap_ms, **flags):
    rows = as_statistics(serve(true, 60, (50, longest), gap_ms).rows())
    return calibrate(written(tmp_path / "run.jsonl", rows), extra_engine_args=ENGINE, **flags)


def on_long_prompts(timing, gap_ms):
    summary = serve(timing, 10, (15_000, 30_000), 50 * gap_ms).summary
    return summary["mean_ttft_ms"], summary["mean_e2e_latency_ms"]


@pytest.mark.parametrize(
    ("model", "gpu", "gap_ms", "named"),
    [("llama-3.1-8b", "l40s", 300, True), ("llama-3.1-8b", "l40s", 300, False), ("qwen3-30b-a3b", "h200", 150, True)],
)
def test_a_fit_to_short_prompts_holds_for_long_ones(tmp_path, model, gpu, gap_ms, named):
    true = server(model, gpu, attention=1.25)
    found = fit(tmp_path, true, 1000, gap_ms, **({"model": model, "gpu": gpu} if named else {}))
    assert on_long_prompts(found.fit.model.model_dump(), gap_ms) == pytest.approx(
        on_long_prompts(true, gap_ms), rel=0.15
    )
    # Few active weights make attention a visible share even of these prompts.
    is_dense = not true["expert_weights_ms"]
    assert any("cannot identify attention_pair_ms" in warning for warning in found.warnings) == is_dense
    source = f"{model} on 1 x {gpu}, fitted to run.jsonl" if named else "the server recorded in run.jsonl"
    assert found.fit.model.source == source


def test_longer_prompts_show_unusual_attention(tmp_path):
    true = server("llama-3.1-8b", "l40s", attention=4)
    found = fit(tmp_path, true, 5000, 1000)
    # The usual ratio would be a quarter of the truth, and the fit is pulled towards it.
    assert found.fit.model.attention_pair_ms == pytest.approx(true["attention_pair_ms"], rel=0.2)
    assert on_long_prompts(found.fit.model.model_dump(), 1000) == pytest.approx(on_long_prompts(true, 1000), rel=0.1)
    assert "attention_pair_ms" not in found.fit.unidentified
