"""What SGLang 1.0's rules must give in reports and at odd settings. Its cases in `fixtures/` have the rules."""

import pytest

import harness
from tests.builders import aggregated, column, disaggregated

RULES = {"rules": "sglang-1.0", "backend": "sglang"}


@pytest.mark.parametrize("overlap", [False, True])
def test_the_chunks_of_a_cold_prompt_are_not_reuse(overlap):
    spec = aggregated([(0, 40, 2)], **RULES, async_scheduling=overlap, sglang={"chunked_prefill_size": 8})
    assert harness.replay(spec).summary["prefix_cache_reused_ratio"] == 0
    assert column(spec, "first_token_ms") == [50]


@pytest.mark.parametrize(("shared", "twin_ms"), [(31, 20), (32, 30)])
def test_lpm_compares_32_tokens_even_inside_a_page(shared, twin_ms):
    spec = aggregated([(0, 40, 1)] * 3, **RULES, block_size=64, max_num_seqs=1, sglang={"schedule_policy": "lpm"})
    spec["requests"][0]["input_token_ids"] = [*range(40)]
    spec["requests"][1]["input_token_ids"] = [*range(shared), *range(100, 140 - shared)]
    assert column(spec, "first_token_ms")[1] == twin_ms


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (aggregated([(0, 0, 1)], **RULES), "the prompt is empty"),
        (disaggregated([(0, 0, 1)], **RULES, num_gpu_blocks=256), "the prompt is empty"),
        (aggregated([(0, 4, 1)], **RULES, block_size=1, num_gpu_blocks=1), "no request slot"),
        (aggregated([(0, 59, 1)], **RULES), "at most 58: the cache's size less 6"),
        (aggregated([(0, 27, 1)], **RULES, max_model_len=32), "at most 26: max_model_len less 6"),
        (disaggregated([(0, 4, 2)], **RULES), "num_reserved_decode_tokens (512)"),
    ],
)
def test_a_request_that_can_never_run_is_rejected_with_its_limit(spec, words):
    (end,) = (event for event in harness.replay(spec).log.events if event["kind"] == "terminal")
    assert end["status"] == "rejected"
    assert words in end["reason"]
