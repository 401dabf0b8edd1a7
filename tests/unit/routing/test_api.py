"""Policy objects, the router's state, and runs that repeat."""

import json
import os
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import harness
from harness import Placement
from harness.cli.replay import command
from harness.routing.round_robin import RoundRobin
from harness.testing import check_placement_policy
from tests.builders import aggregated, disaggregated
from tests.unit.routing.policies import OneAtATime, changed, placing
from tests.unit.routing.support import events, request, routed

THREE = aggregated([(0, 8, 2), (0, 8, 2), (5, 8, 2)], workers=2)
POOL = harness.PoolInfo("agg", 4, 1, 32)


class Grow:
    def initial_tick_ms(self):
        return 1.0

    def on_tick(self, snapshot):
        return {"target_prefill": None, "target_decode": 2, "next_tick_ms": None}


def test_round_robin_keeps_a_cursor_and_not_a_count():
    policy = RoundRobin(POOL)
    chosen = []
    for worker, requests in ((0, 0), (1, 4), (2, 2)):
        policy.worker_ready(worker)
        chosen += [policy.place(request("a", 4), 0)[0].scheduler_id for _ in range(requests)]
    assert chosen == [0, 1, 0, 1, 2, 0]


def test_a_users_policy_can_hold_requests_back():
    run = harness.replay(THREE, placement=OneAtATime)
    assert [row["routing_history"][0]["queue_wait_ms"] for row in run.rows()] == [0, 0, 9]
    assert run.log.header["placement"] == "custom"
    assert harness.check(run.log)


def test_the_log_is_of_the_same_run_though_the_policy_keeps_state():
    turns = count()
    run = harness.replay(THREE, placement=placing(lambda self, r: [Placement(r.id, np.int64(next(turns) % 2))]))
    logged = [event["worker"] for event in run.log.events if event["kind"] == "placed"]
    assert json.dumps(logged) == json.dumps([row["decode_worker_idx"] for row in run.rows()]) == "[0, 1, 0]"


def test_a_policy_that_may_hold_requests_sees_each_block_when_its_pass_ends():
    seen = []
    watcher = changed(observes_kv=True, observe=lambda self, rank, changes, now_ms: seen.append(now_ms))
    harness.replay(aggregated([(0, 4, 12)]), placement=watcher)
    assert seen == [12, 20, 28]


@pytest.mark.parametrize("build", [aggregated, disaggregated])
def test_any_policy_has_heard_of_evictions_by_its_next_decision(build):
    class Watcher(harness.PlacementPolicy):
        def __init__(self, pool):
            super().__init__(pool)
            self.observes_kv, self.blocks = pool.name != "decode", set()

        def observe(self, scheduler_id, changes, now_ms):
            for stored, blocks in changes:
                (self.blocks.update if stored else self.blocks.difference_update)(blocks)

        def place(self, request, now_ms):
            return [Placement(request.id, 0, sum(block in self.blocks for run in request.blocks for block in run))]

    rows = [(0, 16, 1, [1, 2, 3, 4]), (20, 4, 27), (71, 16, 1, [1, 2, 3, 4])]
    fast_forwarding, stepping = (
        [event["overlap_blocks"] for event in events(build(rows, num_gpu_blocks=8) | more, "placed", placement=Watcher)]
        for more in ({}, {"capture": {"blocks": True}})
    )
    assert fast_forwarding == stepping
    assert max(fast_forwarding) == (2 if build is aggregated else 4)


def test_a_duplicated_message_reaches_the_policy_once():
    spec = disaggregated([(0, 8, 9), (0, 8, 2)], backend="sglang")
    spec["faults"] = [{"kind": "duplicate", "request": "r1", "message": "reserve"}]
    assert [event["status"] for event in events(spec, "terminal", placement=OneAtATime)] == ["completed"] * 2


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (OneAtATime(POOL), "must be a subclass of PlacementPolicy, or a function"),
        ("kv_router", "must be a subclass of PlacementPolicy, or a function"),
        (lambda pool: None, "it gave None"),
        (harness.PlacementPolicy, "abstract"),
        (changed(__init__=lambda self, pool: None), "calls super().__init__(pool)"),
        (placing(lambda self, r: None), "Mine (agg pool, at 0 ms): place() must return a list of Placement"),
        (placing(lambda self, r: Placement(r.id, 0)), "must return a list of Placement"),
        (placing(lambda self, r: iter([])), "write `return`, not `yield`"),
        (placing(lambda self, r: [Placement(r.id, 2)]), "placed r0 on 2; the usable scheduler ids are [0, 1]"),
        (placing(lambda self, r: [Placement(r.id, 1.0)]), "placed r0 on 1.0"),
        (placing(lambda self, r: [Placement(r, 0)]), "is not the id of a request that is waiting"),
        (placing(lambda self, r: [Placement(r.id, 0, 2, 1)]), "overlaps of 2 and 1"),
        (placing(lambda self, r: {}[r.id]), "place() raised KeyError: 'r0'"),
        (changed(worker_ready=lambda self, worker: [worker]), "worker_ready() cannot release requests"),
    ],
)
def test_a_mistake_in_a_policy_is_named(placement, message):
    with pytest.raises(harness.InputError, match=re.escape(message)):
        harness.replay(THREE, placement=placement)


def test_a_request_that_is_never_released_is_rejected():
    rows = harness.replay(THREE, placement=placing(lambda self, r: [])).rows()
    assert [row["terminal_reason"] for row in rows] == ["placement policy Mine never released it"] * 3


def test_the_estimator_lets_booked_load_melt():
    asked = []

    def estimator(tokens, cached):
        asked.append((tokens, cached))
        return 1

    spec = routed(aggregated([(0, 8, 2, [1, 2]), (0, 8, 2), (5, 8, 2), (50, 9, 1, [1, 2, 3])], workers=2))
    assert len(events(spec, "queued", router_config={"router_queue_threshold": 0})) == 1
    config = {"router_queue_threshold": 0, "router_prefill_load_model": "aic"}
    assert not events(spec, "queued", router_config=config, prefill_load_estimator=estimator)
    assert asked == [(8, 0), (8, 0), (8, 0), (1, 8)]


@pytest.mark.parametrize("answer", [None, -1, float("nan"), float("inf"), "3"])
def test_a_bad_estimate_is_named(answer):
    with pytest.raises(harness.InputError, match=re.escape("prefill_load_estimator(8, 0) must give milliseconds")):
        harness.replay(routed(THREE), prefill_load_estimator=lambda tokens, cached: answer)


def test_a_scaling_policy_counts_as_scaling():
    spec = routed(aggregated([(0, 8, 9), (5, 8, 2)]))
    spec["topology"]["workers"]["startup_delay_ms"] = 2
    run = harness.replay(spec, scaling_policy=Grow())
    assert ([row["decode_worker_idx"] for row in run.rows()], run.warnings) == ([0, 1], [])
    assert harness.check(run.log)
    struck = disaggregated([(0, 8, 1)]) | {"faults": [{"kind": "full_destination", "request": "r0"}]}
    with pytest.raises(harness.UnsupportedError, match="cannot be combined with scaling"):
        harness.replay(struck, scaling_policy=Grow())


@pytest.mark.parametrize(
    ("adapters", "objects"),
    [
        ({}, {"prefill_load_estimator": max}),
        ({"placement": {"provider": "kv_router"}}, {"placement": OneAtATime}),
        ({"scaling": {"provider": "scripted", "config": {"steps": [{"at_ms": 1}]}}}, {"scaling_policy": Grow()}),
    ],
)
def test_what_an_object_leaves_idle_draws_a_warning(adapters, objects):
    (warning,) = harness.replay(THREE | {"adapters": adapters}, **objects).warnings
    assert "has no effect" in warning
    assert next(iter(objects)) in warning


@pytest.mark.parametrize("name", ["placement", "prefill_load_estimator", "scaling_policy"])
def test_other_targets_refuse_objects(name):
    with pytest.raises(harness.UnsupportedError, match=f"`{name}` needs the offline target"):
        harness.replay(THREE, target="live", **{name: OneAtATime})


@pytest.mark.parametrize("capture", [False, True], ids=["fast_forwarding", "stepping"])
def test_the_state_at_the_time_limit(capture):
    spec = routed(aggregated([(0, 8, 40)], workers=2))
    spec["requests"][0] |= {"hash_ids": [1, 2], "output_token_ids": list(range(40))}
    spec |= {"capture": {"blocks": capture}, "max_sim_time_ms": 45}
    result = CliRunner().invoke(command, ["-", "--placement-state", "-", "--events", os.devnull], json.dumps(spec))
    busy, idle = json.loads(result.stdout)["pools"]["agg"]["ranks"]
    assert (busy["indexed_blocks"], busy["active_blocks"], busy["active_requests"], busy["prefill_tokens"]) == (
        6,
        2,
        1,
        0,
    )
    assert (idle["indexed_blocks"], idle["active_requests"]) == (0, 0)


def test_the_state_lists_the_queue_best_first():
    spec = routed(aggregated([(0, 8, 1)] * 2 + [(1, 9, 1), (2, 5, 1)], workers=2), router_queue_threshold=0)
    run = harness.replay(spec, router_config={"router_queue_policy": "wspt"}, max_sim_time_seconds=0.005)
    state = run.placement_state["agg"]
    assert (state["queues"], [rank["prefill_tokens"] for rank in state["ranks"]]) == ({"default": ["r3", "r2"]}, [8, 8])


def test_the_same_bytes_under_every_hash_seed():
    rows = [(number, 9 + number % 4, 3, [number % 3, number % 5, number]) for number in range(40)]
    spec = routed(aggregated(rows, workers=2, dp_size=2), tie_break="random", router_queue_threshold=0)
    arguments = [sys.executable, "-m", "harness", "replay", "-", "--events", "-"]
    first, second = (
        subprocess.run(
            arguments, input=json.dumps(spec).encode(), env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True
        ).stdout
        for seed in ("1", "2")
    )
    assert first == second
    assert first.count(b'"kind":"placed"') == 40


def test_the_policy_in_the_manual_passes_its_contract_test():
    manual = (Path(__file__).parents[3] / "docs" / "routing.md").read_text()
    (code,) = (block for block in re.findall("```python\n(.*?)```", manual, re.DOTALL) if "PlacementPolicy" in block)
    names = {}
    exec(code, names)
    assert check_placement_policy(names["FewestRequests"]) is None
