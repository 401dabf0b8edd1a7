"""The KV router on real processes: honest runs conform however they race, and planted bugs do not."""

from itertools import product

import pytest

import harness
from harness.comparison import against_replayer
from harness.events.log import EventLog
from harness.routing.kv_router import KvRouter, _Chooser
from harness.routing.queues import Queue
from harness.targets.live.target import LiveTarget
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO, aggregated, disaggregated
from tests.integration.live.test_against_offline import CAPTURE, QUICK, of, sped_up
from tests.oracles.parity.routed import routed_spec

ONE_BY_ONE = {"max_in_flight": 1}
CELLS = [*product(("vllm", "sglang"), ("aggregated", "disaggregated")), ("trtllm", "aggregated")]


def routed(spec, **config):
    return spec | {"adapters": {"placement": {"provider": "kv_router", "config": {"tie_break": "lowest", **config}}}}


def judged(spec, edit=lambda log: log):
    scenario = load_scenario(spec | CAPTURE)
    log = edit(LiveTarget().run(scenario))
    return log, against_replayer(scenario, log, "live", lambda ours: harness.diff(ours, log))


def conforming(spec):
    log, verdict = judged(spec)
    assert verdict.ok, verdict.render()
    assert {"router-choice", "router-overlap"} <= set(verdict.passed)
    return log


def broken_rules(spec):
    return [finding.rule for finding in harness.compare(spec, target="live", against="offline").findings]


@pytest.mark.parametrize("cell", CELLS, ids="-".join)
def test_random_scenarios_conform(cell):
    for seed in range(4):
        conforming(sped_up(routed_spec(seed, *cell, max_requests=10, rules=DYNAMO)))


@pytest.mark.parametrize("build", [aggregated, disaggregated])
def test_the_index_is_fed_without_block_capture(build):
    rows = [(0, 8, 2, [1, 2]), (0, 12, 2, [1, 2, 3])]
    spec = routed(build(rows, workers=2 if build is aggregated else (2, 2), **QUICK)) | ONE_BY_ONE
    placed = [event for event in of(harness.replay(spec, target="live").log, "placed") if event["pool"] != "decode"]
    assert [event["overlap_blocks"] for event in placed] == [0, 2]


def burst(**config):
    """Two requests make both workers busy before the frontend has listened to either. Three more wait."""
    rows = [(0, length, 2) for length in (12, 16, 20, 10, 14)]
    return routed(aggregated(rows, workers=2, **QUICK), router_queue_threshold=0, **config)


@pytest.mark.parametrize(("policy", "order"), [("fcfs", "234"), ("lcfs", "432"), ("wspt", "342")])
def test_the_queue_releases_by_its_policy(policy, order):
    log = conforming(burst(router_queue_policy=policy))
    assert [event["request"] for event in of(log, "queued")] == ["r2", "r3", "r4"]
    assert [event["request"] for event in of(log, "placed")][2:] == [f"r{number}" for number in order]


@pytest.mark.parametrize("engine_type", ["vllm", "sglang"])
def test_a_full_queue_turns_a_handoff_away(engine_type):
    only = {"name": "all", "quantum": 1, "policy_family": "main", "cache_bucket": "any"}
    only |= {"prefill_busy_threshold": 0, "request_queue_limit_per_worker": 1}
    queues = {"default_policy_family": "main", "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "any"}]}
    spec = disaggregated([(0, 8, 2)] * 3, backend=engine_type, **QUICK)
    log = conforming(routed(spec, router_policy_config=queues | {"policy_classes": [only]}))
    ends = {event["request"]: event["status"] for event in of(log, "terminal")}
    assert ends == {"r0": "completed", "r1": "completed", "r2": "rejected"}


@pytest.mark.parametrize("pool", ["prefill", "decode"])
def test_a_killed_worker_is_forgotten_and_used_again(pool):
    spec = routed(disaggregated([(0, 8, 2, [1, 2])] * 3, workers=(2, 1), **QUICK)) | ONE_BY_ONE
    log = conforming(spec | {"faults": [{"request": "r1", "kind": "kill", "state": "transferring", "pool": pool}]})
    assert [event["status"] for event in of(log, "terminal")] == ["completed", "failed", "completed"]
    overlaps = [event["overlap_blocks"] for event in of(log, "placed") if event["pool"] == "prefill"]
    assert overlaps == [0, 2, 0 if pool == "prefill" else 2]


def test_a_canceled_handoff_frees_both_bookings():
    spec = routed(disaggregated([(0, 8, 2)] * 2, workers=(2, 2), **QUICK), decode_active_request_weight=1)
    log = conforming(spec | ONE_BY_ONE | {"faults": [{"request": "r0", "kind": "cancel", "state": "transferring"}]})
    assert {event["worker"] for event in of(log, "placed")} == {0}


def returning():
    """Prompts that come back, to workers that are idle by then."""
    rows = [(0, 8, 2, [1, 2]), (0, 12, 2, [1, 2, 3]), (0, 4, 2, [1])]
    return routed(aggregated(rows, workers=2, **QUICK)) | ONE_BY_ONE


def test_a_router_that_picks_the_dearest_is_caught(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_Chooser, "choose", lambda self, request, costs, now: max(costs, key=costs.get))
        scenario = load_scenario(returning() | CAPTURE)
        log = LiveTarget().run(scenario)
    [finding] = against_replayer(scenario, log, "live", lambda ours: harness.diff(ours, log)).findings
    assert (finding.rule, finding.request, finding.log) == ("router-choice", "r1", "live")
    assert finding.message.endswith("at a cost of 6, but worker 0 cost 4")


def test_a_stale_index_is_caught(monkeypatch):
    monkeypatch.setattr(KvRouter, "observe", lambda *_: None)
    assert broken_rules(returning()) == ["router-overlap"]


def test_an_index_that_misses_evictions_is_caught(monkeypatch):
    honest = KvRouter.observe
    monkeypatch.setattr(
        KvRouter, "observe", lambda self, rank, changes, now: honest(self, rank, [c for c in changes if c.stored], now)
    )
    rows = [(0, 8, 1, [1, 2]), (0, 12, 1, [3, 4, 5]), (0, 8, 1, [1, 2])]
    assert "router-overlap" in broken_rules(routed(aggregated(rows, workers=2, num_gpu_blocks=3, **QUICK)) | ONE_BY_ONE)


def test_books_that_are_never_freed_are_caught(monkeypatch):
    monkeypatch.setattr(KvRouter, "request_terminal", lambda *_: ())
    rows = [(0, 16, 2, [1, 2, 3, 4]), (0, 8, 2, [1, 5])]
    assert broken_rules(routed(aggregated(rows, workers=2, **QUICK)) | ONE_BY_ONE) == ["router-choice"]


def test_a_queue_in_the_wrong_order_is_caught(monkeypatch):
    honest = Queue.push
    monkeypatch.setattr(Queue, "push", lambda self, ticket, now, ranks: honest(self, ticket, -now, ranks))
    assert broken_rules(burst()) == ["router-queue"]


def test_choices_are_not_guessed_at_when_the_log_does_not_say_what_the_router_heard():
    def deaf(log):
        observes = {kind: fields for kind, fields in log.header["observes"].items() if kind != "router_heard"}
        return EventLog(log.header | {"observes": observes}, [e for e in log.events if e["kind"] != "router_heard"])

    _, verdict = judged(returning(), deaf)
    assert verdict.ok
    assert "router-choice" not in verdict.passed
    assert any(entry.startswith("whether 3 placements were the cheapest") for entry in verdict.not_compared)
