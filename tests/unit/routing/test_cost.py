"""The router's index, books, costs and choice."""

from collections import Counter
from random import Random

import pytest

import harness
from harness.routing.kv_router import KvRouter
from harness.routing.load_tracker import BlockIndex, PrefillLoad
from tests.builders import POLYNOMIAL, aggregated, column, disaggregated
from tests.unit.routing.support import cache, events, request, routed, router


@pytest.fixture
def costs(monkeypatch):
    """The costs of each decision, by scheduler id."""
    seen, compute = [], KvRouter._costs

    def spy(*arguments):
        found = compute(*arguments)
        seen.append(list(found.values()))
        return found

    monkeypatch.setattr(KvRouter, "_costs", spy)
    return seen


def test_costs_follow_the_passes_that_have_ended(costs):
    rows = [(0, 14, 9, [1, 2, 3, 4]), (5, 10, 9, [1, 2, 5]), (30, 18, 1, [1, 2, 3, 6, 7])]
    spec = routed(aggregated(rows, workers=2, num_gpu_blocks=1000, timing_model=POLYNOMIAL))
    assert column(spec, "decode_worker_idx") == [0, 1, 0]
    assert costs == [[6.5, 6.5], [9, 4.5], [5.5, 6.5]]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [(6 - 2) + 4, 2 + 2]),
        ({"overlap_score_credit": 0.5}, [(6 - 1) + 4, 4]),
        ({"overlap_score_credit": 9}, [0 + 4, 4]),
        ({"overlap_score_credit_decay": 1}, [(6 - 2 / 3) + 4, 4]),
        ({"prefill_load_scale": 3}, [12 + 4, 6 + 2]),
        ({"prefill_load_scale": 3, "overlap_score_weight": 2}, [8 + 4, 4 + 2]),
        ({"overlap_score_weight": 0}, [4, 2]),
        ({"decode_active_request_weight": 10}, [18, 4]),
        ({"router_track_prefill_tokens": False}, [4, 2]),
        ({"router_track_active_blocks": False}, [4, 2]),
        ({"router_assume_kv_reuse": False}, [4 + 6, 4]),
    ],
)
def test_each_setting_changes_its_term(costs, config, expected):
    """Worker 0 has 16 tokens booked, of which the next prompt is the first half, and has that half cached."""
    policy = router(**config)
    policy.place(request("a1", 16), 0)
    cache(policy, 0, request("a", 8))
    policy.place(request("a2", 8), 0)
    assert costs[1] == pytest.approx(expected)


def test_the_decode_router_counts_only_blocks_and_shares_none(costs):
    policy = router(pool="decode")
    for name in ("a1", "a2", "a3"):
        policy.place(request(name, 10), 0)
    assert costs == [[2, 2], [4, 2], [4, 4]]


def test_the_prefill_router_counts_no_blocks(costs):
    harness.replay(routed(disaggregated([(0, 10, 1), (1, 6, 1)], workers=(2, 1))))
    assert costs[:2] == [[2.5, 2.5], [4, 1.5]]


def test_the_overlap_may_cover_the_block_that_the_engine_recomputes():
    _, again = harness.replay(routed(aggregated([(0, 8, 1, [1, 2]), (50, 8, 1, [1, 2])], workers=2))).rows()
    assert (again["routing_history"][0]["reported_overlap_tokens"], again["reused_input_tokens"]) == (8, 4)


@pytest.mark.parametrize(("backend", "overlap"), [("vllm", 0), ("sglang", 2)])
def test_without_prefix_caching_only_sglang_earns_credit(backend, overlap):
    rows = [(0, 9, 20, [1, 2, 3]), (20, 9, 1, [1, 2, 3])]
    spec = routed(aggregated(rows, workers=2, backend=backend, enable_prefix_caching=False))
    assert events(spec, "placed")[1]["best_overlap_blocks"] == overlap


def test_the_index_equals_a_set():
    random, index, blocks = Random(0), BlockIndex(), set()
    for _ in range(500):
        run, stored = range(*sorted(random.sample(range(30), 2))), random.random() < 0.5
        index.apply([harness.KvChange(stored, run)])
        blocks = blocks | set(run) if stored else blocks - set(run)
        prompt = [range(*sorted(random.sample(range(30), 2))) for _ in range(2)]
        found = [block in blocks for run in prompt for block in run]
        runs = [(run.start, run.stop) for run in prompt]
        assert (len(index), index.overlap(runs)) == (len(blocks), [*found, False].index(False))


def test_estimated_load_melts_at_the_rate_of_the_oldest_request():
    load = PrefillLoad()
    load.book("a", 100, 10, 0)
    load.book("b", 60, 3, 0)
    assert [load.at(now) for now in (5, 12, 16, 99)] == [110, 40, 0, 0]
    load.drop("a", 12)
    assert [load.at(now) for now in (12, 13)] == [60, 40]


@pytest.mark.parametrize(("now", "left"), [(5, 80), (2, 100)])
def test_dropping_a_later_request_moves_the_start_but_not_past_now(now, left):
    load = PrefillLoad()
    load.book("a", 100, 10, 0)
    load.book("b", 60, 3, 0)
    load.drop("b", now)
    assert load.at(now) == left


def shares(config, draws):
    """How often each of three workers with costs of 4, 6 and 8 (or, with no credit, equal ones) is chosen."""
    policy, chosen = router(3, tie_break="random", **config), Counter()
    cache(policy, 0, request("a", 16))
    cache(policy, 1, request("a", 8))
    for _ in range(draws):
        chosen[policy.place(request("a", 16), 0)[0].scheduler_id] += 1
        policy.request_terminal("a", 0)
    return [chosen[worker] / draws for worker in range(3)]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [1, 0, 0]),
        ({"router_temperature": 0.5}, [0.665, 0.245, 0.090]),
        ({"overlap_score_credit": 0}, [1 / 3] * 3),
        ({"overlap_score_credit": 0, "router_temperature": 0.5}, [1 / 3] * 3),
    ],
)
def test_draws_have_the_right_odds(config, expected):
    # Three standard errors of 4,000 draws are at most 0.024.
    assert shares(config, 4000) == pytest.approx(expected, abs=0.024)


def test_the_seed_decides_the_draws():
    first, again, other = (shares({"overlap_score_credit": 0, "seed": seed}, 100) for seed in (1, 1, 2))
    assert first == again != other
