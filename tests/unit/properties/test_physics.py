"""What no timing from a model and a GPU may do."""

from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.engine.batch import Batch
from harness.engine.pricing import make_timing, price_whole_pass
from harness.engine.sequence import Sequence
from harness.spec.deployment import Deployment
from harness.spec.engine import RankConfig
from harness.spec.hardware import GPU_NAMES, built_in_gpu
from harness.spec.loading.model_config import BUILT_IN_MODELS, built_in_model
from tests.builders import aggregated
from tests.oracles.parity.support import seeded

DEPLOYMENTS = st.builds(
    Deployment,
    st.sampled_from(sorted(BUILT_IN_MODELS)).map(built_in_model),
    st.sampled_from(GPU_NAMES).map(built_in_gpu),
    st.sampled_from([1, 2, 4, 8]),
    st.just(1),
    st.sampled_from([1, 2]),
)
# What one request has in a pass: tokens before it, and new ones.
WORK = st.tuples(st.integers(0, 100_000), st.one_of(st.just(1), st.integers(1, 8192)))
PASSES = st.lists(WORK, min_size=1, max_size=40)


def duration_ms(deployment, work, *, as_decodes=False):
    batch = Batch()
    for earlier, new in work:
        sequence = Sequence("r", earlier + new, 1, [])
        batch.sampled.append(sequence)
        batch.num_decodes += 1
        batch.context += earlier + new
        if new > 1 or not as_decodes:
            batch.scheduled[sequence] = (earlier, earlier + new)
    price_whole_pass(batch, make_timing(RankConfig(timing_model=deployment.roofline())), "agg")
    return batch.prefill_ms + batch.decode_ms


@seeded(300)
@given(DEPLOYMENTS, PASSES)
def test_no_pass_beats_the_data_sheet(deployment, work):
    model, gpu, gpus = deployment.model, deployment.gpu, deployment.tensor_parallel_size
    head = model.vocab_size * model.hidden_size
    active = model.dense_weights + model.expert_weights * model.experts_per_token / model.experts
    kv = sum(earlier + new for earlier, new in work) * deployment.kv_bytes_per_token
    reading_ms = (active * model.weight_bytes + 2 * head + kv) / (gpus * gpu.bandwidth_gb_s * 1e6)
    pairs = sum(earlier * new + new * (new + 1) // 2 for earlier, new in work)
    flops = 2 * active * sum(new for _, new in work) * (gpu.tflops / gpu.tflops_8bit if model.computes_in_8bit else 1)
    flops += 2 * head * len(work) + 4 * model.layers * model.attention_heads * model.head_size * pairs
    assert duration_ms(deployment, work) >= max(reading_ms, flops / (gpus * gpu.tflops * 1e9))


@seeded(300)
@given(DEPLOYMENTS, PASSES, WORK, st.sampled_from(["request", "context", "tokens"]))
def test_more_work_never_takes_less_time(deployment, work, more, how):
    (earlier, new), *others = work
    grown = {
        "request": [(earlier, new), more],
        "context": [(earlier + more[1], new)],
        "tokens": [(earlier, new + more[1])],
    }
    assert duration_ms(deployment, grown[how] + others) > duration_ms(deployment, work)


@seeded(50)
@given(DEPLOYMENTS, PASSES)
def test_to_recompute_a_token_costs_what_a_decode_step_does(deployment, work):
    assert duration_ms(deployment, work) == duration_ms(deployment, work, as_decodes=True)


@seeded(40)
@given(
    st.sampled_from(["vllm", "sglang"]),
    st.lists(st.tuples(st.integers(0, 200), st.integers(1, 300), st.integers(1, 40)), min_size=1, max_size=8),
    st.integers(1, 100_000),
)
def test_spare_cache_changes_no_time(engine, rows, spare):
    rules = {"vllm": "vllm-0.36", "sglang": "sglang-1.0"}[engine]
    small, large = (
        harness.replay(aggregated(rows, backend=engine, rules=rules, timing_model=None, num_gpu_blocks=blocks))
        for blocks in (2048, 2048 + spare)
    )
    assert small.summary["completed_requests"] == len(rows)
    assert list(small.rows()) == list(large.rows())
