"""Small runs whose times were taken from Dynamo 1.5.1, so that they hold where Dynamo is not installed."""

import pytest

from tests.builders import aggregated, column, token_times

TWO_GROWING = [(0, 4, 7), (0, 4, 7)]
THREE_PROMPTS = [(0, 4, 4), (0, 7, 1), (0, 2, 1)]

RUNS = {
    "an arrival at a pass end joins the next pass": (aggregated([(0, 4, 4), (14, 4, 1)]), [[12, 14, 26, 28], [26]]),
    "an arrival just after it waits": (aggregated([(0, 4, 4), (14.5, 4, 1)]), [[12, 14, 16, 28], [28]]),
    "ranks pass in lockstep": (aggregated([(0, 4, 3), (13, 4, 1)], dp_size=2), [[12, 14, 26], [26]]),
    "a freed place is refilled at once": (
        aggregated([(0, 4, 3), (5, 4, 1), (9, 4, 1)], workers=2) | {"max_in_flight": 2},
        [[12, 24, 26], [12], [24]],
    ),
    "chunks fill the budget": (aggregated(THREE_PROMPTS, max_num_batched_tokens=8), [[12, 24, 26, 28], [24], [24]]),
    "whole prompts wait for it": (
        aggregated(THREE_PROMPTS, max_num_batched_tokens=8, enable_chunked_prefill=False),
        [[12, 24, 36, 38], [24], [36]],
    ),
    "lifo preempts the newest": (
        aggregated(TWO_GROWING, num_gpu_blocks=4),
        [[12, 14, 16, 18, 20, 22, 24], [12, 14, 16, 18, 20, 26, 28]],
    ),
    "fifo makes the cursor skip a request": (
        aggregated([(0, 3, 4), (0, 4, 4), (0, 2, 4)], num_gpu_blocks=3, preemption_mode="fifo"),
        [[12, 30, 32, 34], [12, 14, 16, 18], [12, 16, 18, 30]],
    ),
    "trtllm admits only what is sure to fit": (
        aggregated(TWO_GROWING, num_gpu_blocks=4, backend="trtllm"),
        [[12, 14, 16, 18, 20, 22, 24], [36, 38, 40, 42, 44, 46, 48]],
    ),
    "speculation emits bursts": (
        aggregated([(0, 4, 12)], aic_nextn=2),
        [[12, 12, 14, 14, 16, 16, 18, 18, 20, 20, 20, 22]],
    ),
}


@pytest.mark.parametrize(("spec", "times"), RUNS.values(), ids=RUNS)
def test_token_times_with_and_without_fast_forward(spec, times):
    assert token_times(spec) == times
    assert column(spec, "first_token_ms") == [tokens[0] for tokens in times]
    assert column(spec, "last_token_ms") == [tokens[-1] for tokens in times]


def test_a_fully_cached_prompt_recomputes_its_last_block_unless_it_wants_no_output():
    rows = [(0, 8, 2, [1, 2]), (0, 10, 2, [1, 2, 3]), (100, 8, 1, [1, 2]), (200, 8, 0, [1, 2])]
    assert column(aggregated(rows), "reused_input_tokens") == [0, 8, 4, 8]


def test_tails_are_evicted_before_heads():
    rows = [(0, 12, 1, [1, 2, 3]), (100, 8, 1, [4, 5]), (200, 13, 1, [1, 2, 3, 6])]
    assert column(aggregated(rows, num_gpu_blocks=4), "reused_input_tokens") == [0, 0, 8]


@pytest.mark.parametrize(("ids", "blocks"), [([5, 6], 10), ([5, 7], 8)])
def test_engine_blocks_need_not_match_trace_blocks(ids, blocks):
    spec = aggregated([(0, 700, 1, [5, 6]), (99, 1000, 1, ids)], block_size=64, num_gpu_blocks=99)
    assert column(spec | {"trace_block_size": 512}, "reused_input_tokens") == [0, blocks * 64]
