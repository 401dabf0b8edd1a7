"""Where Dynamo aborts or spins, we end the request that cannot be served, or let the holder of the memory go first."""

from itertools import count
from pathlib import Path

import pytest

import harness
from harness.engine.core import EngineCore
from tests.builders import DYNAMO, aggregated, column, disaggregated

NEVER_FITS = {
    "prompt": (aggregated([(0, 100, 2), (1, 8, 2)], num_gpu_blocks=10), "rejected", "25 blocks, and the worker has 10"),
    "output": (aggregated([(0, 32, 20), (1, 8, 2)], num_gpu_blocks=10), "failed", "13 blocks, and the worker has 10"),
    "budget": (
        aggregated(
            [(0, 100, 2), (1, 8, 2)], num_gpu_blocks=99, enable_chunked_prefill=False, max_num_batched_tokens=64
        ),
        "rejected",
        "max_num_batched_tokens 64",
    ),
    "burst": (
        aggregated([(0, 4, 5), (1, 3, 1)], num_gpu_blocks=2, aic_nextn=1, aic_nextn_accept_rates="0"),
        "failed",
        "3 blocks, and the worker has 2",
    ),
    "output on the decode worker": (
        disaggregated([(0, 32, 20), (1, 8, 2)], decode={"num_gpu_blocks": 10}),
        "failed",
        "13 blocks, and the worker has 10",
    ),
    "trtllm prompt": (
        aggregated([(0, 100, 2), (1, 8, 2)], backend="trtllm", num_gpu_blocks=10),
        "rejected",
        "26 blocks, and the worker has 10",
    ),
    "trtllm budget": (
        aggregated(
            [(0, 100, 2), (1, 8, 2)],
            backend="trtllm",
            num_gpu_blocks=99,
            enable_chunked_prefill=False,
            max_num_batched_tokens=64,
        ),
        "rejected",
        "max_num_batched_tokens 64",
    ),
    "sglang prompt": (
        aggregated([(0, 100, 2), (1, 8, 2)], backend="sglang", num_gpu_blocks=10),
        "rejected",
        "26 blocks, output included, and the worker has 10",
    ),
    "sglang output": (
        aggregated([(0, 32, 20), (1, 8, 2)], backend="sglang", num_gpu_blocks=10),
        "rejected",
        "14 blocks, output included, and the worker has 10",
    ),
    "sglang needs a token to spare": (
        aggregated([(0, 8, 4), (1, 8, 3)], backend="sglang", num_gpu_blocks=3),
        "rejected",
        "4 blocks, output included, and the worker has 3",
    ),
    "sglang output beyond the clip": (
        aggregated([(0, 4, 20), (1, 4, 1)], backend="sglang", num_gpu_blocks=3, sglang={"clip_max_new_tokens": 2}),
        "failed",
        "6 blocks, and the worker has 3",
    ),
    "sglang budget": (
        aggregated([(0, 100, 2), (1, 8, 2)], backend="sglang", num_gpu_blocks=99, sglang={"max_prefill_tokens": 64}),
        "rejected",
        "max_prefill_tokens 64",
    ),
    "sglang page that does not divide the chunk": (
        aggregated([(0, 8170, 1), (1, 9000, 1)], backend="sglang", block_size=48, num_gpu_blocks=999),
        "rejected",
        "chunked_prefill_size 8192",
    ),
    "sglang prompt on the prefill worker": (
        disaggregated([(0, 100, 2), (1, 8, 2)], backend="sglang", num_gpu_blocks=99, prefill={"num_gpu_blocks": 10}),
        "rejected",
        "the worker has 10",
    ),
}


@pytest.mark.parametrize("limit", [{}, {"max_sim_time_ms": 1000}], ids=["no limit", "time limit"])
@pytest.mark.parametrize(("spec", "status", "reason"), NEVER_FITS.values(), ids=NEVER_FITS)
def test_a_request_that_cannot_be_served_alone_ends_and_the_rest_go_on(spec, status, reason, limit):
    assert column(spec | limit, "terminal_status") == [status, "completed"]
    assert reason in column(spec | limit, "terminal_reason")[0]
    assert harness.check(harness.replay(spec | limit).log).ok


def test_the_last_token_needs_no_block():
    assert column(aggregated([(0, 4, 5)], num_gpu_blocks=2), "terminal_status") == ["completed"]


def test_trtllm_cuts_an_output_that_does_not_fit():
    spec = aggregated([(0, 32, 20), (1, 8, 2)], backend="trtllm", num_gpu_blocks=10)
    assert column(spec, "terminal_status") == ["completed", "completed"]
    assert column(spec, "output_length") == [8, 2]
    assert harness.replay(spec).summary["cut_short_requests"] == 1


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_decode_deadlock_is_broken_and_named(backend):
    spec = disaggregated([(0, 4, 2), (0, 8, 2)], backend=backend, decode={"num_gpu_blocks": 3})
    replay = harness.replay(spec)
    assert column(spec, "terminal_status") == ["completed", "completed"]
    (warning,) = replay.warnings
    assert "decode worker 0 deadlocked on r0" in warning
    assert "r1 held the memory and went first" in warning
    assert harness.check(replay.log).ok


def test_a_part_prefilled_request_that_lpm_has_passed_over_goes_first():
    rows = [(0, 12, 1, [1, 2, 3]), (100, 16, 1, [4, 5, 6, 7]), (101, 20, 1, [1, 2, 3, 8, 9])]
    options = {"schedule_policy": "lpm", "chunked_prefill_size": 8}
    spec = aggregated(rows, backend="sglang", num_gpu_blocks=6, sglang=options)
    replay = harness.replay(spec)
    assert column(spec, "terminal_status") == ["completed"] * 3
    (warning,) = replay.warnings
    assert "deadlocked on r2 at 110.000 ms; r1 held the memory and went first" in warning
    assert harness.check(replay.log).ok


UNCHUNKED = {"enable_chunked_prefill": False, "max_num_batched_tokens": 4, "enable_prefix_caching": False}
SPECULATING = {"aic_nextn": 3, "preemption_mode": "fifo", "max_num_batched_tokens": 8, "enable_prefix_caching": False}
OTHER_DEAD_ENDS = {
    "bursts preempt each other": (
        aggregated([(0, 6, 8), (0, 2, 10)], num_gpu_blocks=4, **SPECULATING),
        "deadlocked on r1 at 238.000 ms; r0 held the memory and went first",
    ),
    "a preempted prompt is too long unchunked": (
        disaggregated([(0, 1, 8), (0, 6, 2)], decode={"num_gpu_blocks": 3} | UNCHUNKED),
        "deadlocked on r1 at 27.000 ms; it was let through",
    ),
    "a retracted request fails the admission test": (
        disaggregated([(0, 5, 5), (0, 3, 2)], backend="sglang", decode={"num_gpu_blocks": 3}),
        "deadlocked on r0 at 19.000 ms; it was let through",
    ),
}


@pytest.mark.parametrize(("spec", "message"), OTHER_DEAD_ENDS.values(), ids=OTHER_DEAD_ENDS)
def test_a_request_that_was_sent_back_gets_to_its_end(spec, message):
    replay = harness.replay(spec)
    assert [row["terminal_status"] for row in replay.rows()] == ["completed", "completed"]
    (warning,) = replay.warnings
    assert message in warning
    assert harness.check(replay.log).ok


def test_a_deadlock_that_a_later_arrival_resolves_is_left_to_it_as_in_dynamo():
    spec = disaggregated([(0, 4, 2), (0, 12, 1), (500, 5, 1)], decode={"num_gpu_blocks": 4})
    assert column(spec, "first_token_ms")[1] == 512
    assert harness.replay(spec).warnings == []


def test_a_request_admitted_alone_has_room_for_its_burst_even_if_its_last_hits_are_dropped(monkeypatch):
    """Dynamo's test for admission counts blocks in use among the hits that it drops, so it can admit in vain."""
    passes, step = count(), EngineCore.step
    monkeypatch.setattr(
        EngineCore, "step", lambda *call: step(*call) if next(passes) < 5000 else pytest.fail("livelock")
    )
    spec = Path(__file__).with_name("livelock.spec.json")
    assert harness.replay(spec, rules=DYNAMO).summary["completed_requests"] == 12
