from math import inf, nan

import pytest

import harness
from tests.builders import aggregated, disaggregated
from tests.unit.scaling.support import Answers, answer

SPEC = aggregated([(0, 4, 1), (3000, 4, 1)])


def ticks(policy, spec=SPEC):
    harness.replay(spec, scaling_policy=policy)
    return [snapshot["now_ms"] for snapshot in policy.seen]


@pytest.mark.parametrize(("first_ms", "expected"), [(-5, [0]), (7, [7]), (inf, []), (nan, []), (3012, [])])
def test_the_first_tick(first_ms, expected):
    assert ticks(Answers(first_ms, answer())) == expected


@pytest.mark.parametrize("next_ms", [None, inf, nan, 5, 4])
def test_ticks_stop_unless_the_next_is_later(next_ms):
    assert ticks(Answers(1, answer(None, 5), answer(None, next_ms))) == [1, 5]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Answers(None), r"initial_tick_ms\(\) must give a number, not None"),
        (Answers(1, None), "must give a mapping with the keys"),
        (Answers(1, {"target_decode": 1, "next_tick_ms": None}), "must give a mapping with the keys"),
        (Answers(1, answer(-1)), "target_decode must give None or an integer from 0 to 10,000, not -1"),
        (Answers(1, answer(2.0)), "not 2.0"),
        (Answers(1, answer(1, "soon")), "next_tick_ms must give a number"),
        (object(), "object has no method initial_tick_ms"),
    ],
)
def test_a_wrong_answer_is_named(policy, message):
    with pytest.raises(harness.InputError, match=message):
        harness.replay(SPEC, scaling_policy=policy)


def test_what_a_policy_raises_reaches_the_caller():
    with pytest.raises(IndexError):
        harness.replay(SPEC, scaling_policy=Answers(1))


def test_other_keys_and_the_prefill_target_of_an_aggregated_run_are_ignored():
    policy = Answers(1, answer() | {"target_prefill": 3, "why": "none"})
    assert harness.replay(SPEC, scaling_policy=policy).lifecycle_operations == []


def test_faults_are_refused():
    spec = disaggregated([(0, 4, 1)]) | {"faults": [{"kind": "full_destination", "request": "r0"}]}
    with pytest.raises(harness.UnsupportedError, match="cannot be combined with scaling"):
        harness.replay(spec, scaling_policy=Answers(inf))


def test_a_rank_that_has_been_silent_for_a_second_reports_zeros():
    policy = Answers(500, answer(None, 900), answer(None, 2500), answer(None, 2900), answer())
    ticks(policy)
    assert [[entry["wall_time"] for entry in s["decode_fpm_snapshots"]] for s in policy.seen] == [[0.012], [], [0], []]


def test_a_policy_that_ticks_for_ever_over_an_empty_pool_is_given_up(monkeypatch):
    monkeypatch.setattr("harness.replayer.loop._MOST_IDLE_TICKS", 3)
    policy = Answers(0, *(answer(0, 1000 * n) for n in range(1, 99)))
    replay = harness.replay(SPEC, scaling_policy=policy)
    assert [row["terminal_status"] for row in replay.rows()] == ["completed", "rejected"]
    assert len(policy.seen) == 6


@pytest.mark.parametrize("backend", ["vllm", "trtllm"])
@pytest.mark.parametrize(("rules", "length"), [("dynamo-1.5", 1.5), ("dynamo-1.6", 1.0)])
def test_a_first_token_beside_a_decode_step_counts_as_accepted_only_in_the_earlier_version(backend, rules, length):
    """r0 decodes twice, once beside the prefill of r1. The third request keeps the run going until the tick."""
    policy = Answers(50, answer())
    harness.replay(aggregated([(0, 4, 3), (1, 4, 1), (99, 4, 1)], backend=backend, rules=rules), scaling_policy=policy)
    assert policy.seen[0]["traffic"]["avg_accept_length"] == length
