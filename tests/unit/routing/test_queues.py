"""Requests that wait in the router."""

import pytest

import harness
from tests.builders import POLYNOMIAL, aggregated, disaggregated
from tests.unit.routing.support import cache, events, ids, policy_classes, request, routed, router


@pytest.mark.parametrize(
    ("policy", "priority", "order"),
    [("fcfs", 0, "XYZ"), ("lcfs", 0, "ZYX"), ("wspt", 0, "YZX"), ("fcfs", 1, "ZXY"), ("wspt", 1, "ZYX")],
)
@pytest.mark.parametrize("set_by", ["router", "engine"])
def test_order_of_release(policy, priority, order, set_by):
    rows = [(0, 12, 4), (0, 16, 4), (1, 20, 4), (2, 10, 4), (3, 14, 4)]
    rank = {"router_queue_policy": policy} if set_by == "engine" else {}
    spec = aggregated(rows, workers=2, max_num_batched_tokens=32, timing_model=POLYNOMIAL, **rank)
    spec["requests"][4]["metadata"] = {"priority": priority}
    spec = routed(spec, router_queue_threshold=0.25, router_queue_policy="lcfs" if rank else policy)
    released = events(spec, "placed")[2:]
    assert "".join("--XYZ"[int(event["request"][1])] for event in released) == order
    assert released[0]["t_ms"] < released[1]["t_ms"] < released[2]["t_ms"]


@pytest.mark.parametrize(("booked", "queued"), [(8, 0), (9, 1)])
def test_busy_means_above_the_threshold(booked, queued):
    policy = router(1, router_queue_threshold=0.25)
    policy.place(request("a", booked), 0)
    policy.place(request("b", 4), 0)
    assert policy.pending_count() == queued


@pytest.mark.parametrize(("later_ms", "first"), [(999, "urgent"), (1001, "early")])
def test_a_unit_of_priority_is_worth_a_second(later_ms, first):
    policy = router(1, router_queue_threshold=0)
    for name, now, priority in (("a", 0, 0), ("early", 0, 0), ("urgent", later_ms, 1)):
        policy.place(request(name, 4, priority=priority), now)
    assert ids(policy.prefill_completed("a", 2000)) == [first]


def test_overlaps_are_those_of_the_arrival():
    policy = router(1, router_queue_threshold=0)
    policy.place(request("a1", 8), 0)
    policy.place(request("a2", 8), 0)
    cache(policy, 0, request("a", 8))
    assert policy.prefill_completed("a1", 1) == [("a2", 0, 0, 0)]


def test_a_dead_workers_cache_earns_no_credit():
    policy = router(1, router_queue_threshold=0)
    cache(policy, 0, request("b", 8))
    policy.place(request("a", 8), 0)
    policy.place(request("b", 8), 0)
    policy.worker_removed(0)
    policy.worker_ready(0)
    assert policy.topology_settled(1) == [("b", 0, 0, 0)]


def test_an_arrival_never_drains_the_queue():
    policy = router(1, estimator=lambda tokens, cached: 1.0, router_queue_threshold=0)
    assert [ids(policy.place(request(name, 8), now)) for name, now in (("a", 0), ("b", 0), ("c", 9))] == [["a"], [], []]
    assert ids(policy.request_terminal("a", 9)) == ["b"]


def test_a_canceled_request_leaves_the_queue():
    policy = router(1, router_queue_threshold=0)
    for name in "abc":
        policy.place(request(name, 8), 0)
    assert [policy.cancel_pending(name) for name in "abb"] == [False, True, False]
    assert (ids(policy.request_terminal("a", 1)), policy.pending_count()) == (["c"], 0)


def two_classes(quanta, **limits):
    classes = [
        {"name": name, "quantum": quantum, "prefill_busy_threshold": 0, **limits}
        for name, quantum in zip("xy", quanta, strict=True)
    ]
    policy = router(1, router_policy_config=policy_classes(*classes))
    policy.place(request("a", 4), 0)
    return policy


def test_classes_gain_whole_quanta_until_one_can_pay():
    policy = two_classes((10, 30))
    for name, length in (("x1", 25), ("x2", 25), ("y1", 100)):
        policy.place(request(name, length, policy_class=name[0]), 0)
    assert ids(policy.prefill_completed("a", 1)) == ["x1"]
    assert [queue.balance for queue in policy._queues.all] == [0, 5, 90]
    assert ids(policy.prefill_completed("x1", 2)) == ["y1"]


def test_a_backlog_holds_back_only_its_own_class():
    policy = two_classes((1, 1))
    assert ids(policy.place(request("x1", 8, policy_class="x"), 0)) == []
    assert ids(policy.place(request("b", 8, policy_class="unheard-of"), 0)) == ["b"]


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("request_queue_limit_per_worker", 2),
        ("raw_isl_token_queue_limit_per_worker", 9),
        ("cached_token_queue_limit_per_worker", 5),
    ],
)
def test_a_full_queue_turns_a_request_away(limit, value):
    policy = two_classes((1, 1), **{limit: value})
    cache(policy, 0, request("x", 4))
    for name in ("x1", "x2"):
        policy.place(request(name, 8, policy_class="x"), 0)
    with pytest.raises(harness.PlacementRefusedError, match=limit):
        policy.place(request("x3", 8, policy_class="x"), 0)
    assert policy.pending_count() == 2


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize("pool", ["prefill", "decode"])
@pytest.mark.parametrize("state", ["submitting", "prefilling", "transferring"])
def test_a_worker_dies_while_requests_are_queued(backend, pool, state):
    spec = routed(disaggregated([(0, 8, 2)] * 4 + [(200, 8, 2)], backend=backend), router_queue_threshold=0)
    run = harness.replay(spec | {"faults": [{"kind": "kill", "request": "r1", "state": state, "pool": pool}]})
    statuses = [row["terminal_status"] for row in run.rows()]
    assert (statuses[1], statuses[4]) == ("failed", "completed")
    assert harness.check(run.log)
    for left in run.placement_state.values():
        assert (left["pending"], left["ranks"][0]["active_requests"], left["ranks"][0]["prefill_tokens"]) == (0, 0, 0)


def test_routing_history():
    rows = [(0, 8, 1, [1, 2]), (20, 40, 1), (20, 12, 1), (21, 10, 1, [1, 2, 3])]
    spec = aggregated(rows, dp_size=2)
    (history,) = list(harness.replay(routed(spec, router_queue_threshold=0)).rows())[3]["routing_history"]
    assert history == {
        "pool": "agg",
        "outcome": "queued",
        "queue_entered_at_ms": 21,
        "released_at_ms": 32,
        "queue_wait_ms": 11,
        "logical_worker_id": 0,
        "dp_rank": 0,
        "scheduler_id": 0,
        "selected_overlap_blocks": 2,
        "best_available_overlap_blocks": 2,
        "overlap_regret_blocks": 0,
        "reported_overlap_tokens": 8,
        "placement_replica_id": None,
    }


def test_routing_history_of_a_handoff_that_passes_up_its_cache():
    rows = [(0, 8, 1, [1, 2]), (50, 40, 1), (50, 10, 1, [1, 2, 3]), (99, 10, 1, [1, 2, 4])]
    *_, passes_up, reuses = harness.replay(routed(disaggregated(rows, workers=(2, 1)))).rows()
    keys = ("pool", "outcome", "queue_wait_ms", "scheduler_id", "overlap_regret_blocks")
    assert [[entry[key] for key in keys] for entry in passes_up["routing_history"]] == [
        ["prefill", "immediate", 0, 1, 2],
        ["decode", "immediate", 0, 0, 0],
    ]
    assert (reuses["prefill_route_overlap_tokens"], reuses["decode_route_overlap_tokens"]) == (8, 0)


def test_a_rejected_prompt_makes_room_in_the_router_only_when_its_handoff_is_complete():
    """So r2 starts after r1, though on the lower worker, and is the second to reach the decode worker."""
    spec = disaggregated([(0, 99, 1), (0, 7, 1), (0, 7, 1)], workers=(2, 1), decode={"num_gpu_blocks": 2})
    spec = routed(spec, router_queue_threshold=0.0)
    reserved = {event["request"]: event["t_ms"] for event in events(spec, "destination_reserved")}
    assert reserved["r1"] < reserved["r2"]
