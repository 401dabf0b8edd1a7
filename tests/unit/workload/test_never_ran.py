"""Requests that a failure stops are counted."""

import harness
from tests.builders import DYNAMO
from tests.unit.workload.support import sample


def test_the_turns_after_a_failed_one_are_counted():
    sides = {"prefill_engine_args": {}, "decode_engine_args": {"num_gpu_blocks": 16}}
    replay = harness.replay(sample("mooncake-sessions"), **sides, rules=DYNAMO)
    counts = [replay.summary[key] for key in ("num_requests", "failed_requests", "unreleased_requests")]
    assert counts == [5, 2, 2]
    assert "A turn that fails ends its session, so 2 never ran" in str(replay)


def test_the_rest_of_a_failed_play_is_counted():
    replay = harness.replay(sample("agentic-mooncake-v2"), extra_engine_args={"max_model_len": 300})
    counts = [replay.summary[key] for key in ("num_requests", "rejected_requests", "unreleased_requests")]
    assert counts == [5, 1, 1]
    assert "ends its play, so 1 never ran" in str(replay)
