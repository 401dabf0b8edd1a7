"""The real engines' rule sets on real processes, and faults in aggregated runs."""

import signal
import socket
from dataclasses import replace
from itertools import product

import pytest

from harness.checks import check, judge
from harness.comparison import compare_on
from harness.targets.base import TargetOptions
from harness.targets.live.control import Mail
from harness.targets.live.fleet import Fleet, WorkerProcess
from harness.targets.live.proxy import Proxy
from harness.targets.live.target import LiveTarget
from harness.targets.offline import OfflineTarget
from harness.testing.faults import seeded_faults
from harness.testing.features import with_features
from harness.testing.strategies import seeded_spec
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, disaggregated
from tests.integration.live.test_against_offline import CAPTURE, conforming, logs, of, sped_up

VLLM = {"backend": "vllm", "rules": "vllm-0.36"}
SGLANG = {"backend": "sglang", "rules": "sglang-1.0", "sglang": {"num_reserved_decode_tokens": 0}}
both_engines = pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=["vllm", "sglang"])
SET_UPS = list(product([("vllm", "vllm-0.36"), ("sglang", "sglang-1.0")], ["aggregated", "disaggregated"]))


def drawn(seed, engine, topology):
    """Each seed has another feature."""
    engine_type, rules = engine
    features = [
        [],
        ["KV router"],
        ["sessions"],
        ["graph workloads" if topology == "aggregated" else "handoff latency"],
    ][seed % 4]
    return with_features(seeded_spec(seed, engine_type, topology, 6, rules=rules), features, seed)


def verdict_on(spec):
    return compare_on(load_scenario(spec), "live", "offline", None, TargetOptions())


def with_fault(spec, **fault):
    return spec | {"faults": [{"request": "r0"} | fault]}


def span_ms(log, first, last):
    return of(log, last)[-1]["t_ms"] - of(log, first)[0]["t_ms"]


@pytest.mark.parametrize(("engine", "topology"), SET_UPS)
def test_random_scenarios_conform(engine, topology):
    for seed in range(4):
        verdict = verdict_on(sped_up(drawn(seed, engine, topology)))
        assert verdict.ok, verdict.render()


@pytest.mark.parametrize(("engine", "topology"), [*SET_UPS, (("vllm", "dynamo-1.5"), "aggregated")])
def test_random_faults_among_overlapping_requests_break_no_invariant_and_leave_no_race(engine, topology):
    for seed in range(4):
        verdict = verdict_on(seeded_faults(seed, sped_up(drawn(seed, engine, topology))))
        assert verdict.ok, verdict.render()
        assert not [note for note in verdict.not_compared if "race" in note or "overlap could" in note]


@both_engines
def test_without_faults_the_workers_write_to_each_other(engine, monkeypatch):
    relayed, take = [], Proxy._take_report

    def spy(proxy, worker, report):
        relayed.extend(notice.message for notice in report.notices if isinstance(notice, Mail))
        take(proxy, worker, report)

    monkeypatch.setattr(Proxy, "_take_report", spy)
    log = conforming(disaggregated([(0, 8, 2)], **engine))
    assert "lockstep" not in log.header
    assert relayed == (["reserve"] if engine is VLLM else [])


@both_engines
def test_transfers_at_once_share_the_link(engine):
    spec = disaggregated([(0, 40, 1)] * 8, num_gpu_blocks=256, **engine)
    log = conforming(spec)
    assert {event["duration_ms"] for event in of(log, "transfer_started")} == {40}
    assert span_ms(log, "transfer_started", "transfer_completed") >= 8 * 40 - 1e-6


def test_a_request_that_the_destination_refuses_leaves_the_queue_for_a_source():
    spec = disaggregated([(0, 8, 1), (0, 40, 1), (0, 8, 1)], decode={"max_model_len": 20}, **SGLANG)
    router = {"provider": "kv_router", "config": {"router_queue_threshold": 0}}
    verdict = verdict_on(spec | {"adapters": {"placement": router}})
    assert verdict.ok, verdict.render()
    assert "router-queue" in verdict.passed


def test_a_lease_shows_in_full_but_is_not_waited_for():
    spec = disaggregated([(0, 8, 2)], vllm={"kv_lease_duration": 86_400}, **VLLM)
    log = conforming(with_fault(spec, kind="drop", message="transfer_completed"))
    assert span_ms(log, "source_held", "source_released") >= 86_400_000


def test_without_faults_heartbeats_keep_the_lease_through_a_transfer_of_minutes():
    log = conforming(disaggregated([(0, 36, 2)], prefill={"kv_transfer_bandwidth": 2e-4}, **VLLM))
    assert [event["status"] for event in of(log, "terminal")] == ["completed"]
    assert span_ms(log, "transfer_started", "source_released") >= 179_999


def test_a_timeout_of_minutes_is_no_stall_even_under_a_short_limit():
    spec = with_fault(disaggregated([(0, 8, 2)], **SGLANG), kind="drop", message="reserved")
    log = LiveTarget(TargetOptions(timeout_s=30)).run(load_scenario(spec))
    assert check(log).ok
    assert span_ms(log, "arrived", "terminal") >= 300_000


@pytest.mark.parametrize("engine", [VLLM, SGLANG, {"rules": "dynamo-1.5"}], ids=["vllm", "sglang", "dynamo"])
def test_a_killed_aggregated_worker_gets_sigkill_and_loses_all_its_ranks(engine, monkeypatch):
    codes, end = [], WorkerProcess.end
    monkeypatch.setattr(WorkerProcess, "end", lambda process: codes.append(end(process)))
    spec = aggregated([(0, 4, 9), (0, 4, 9), (30, 4, 2)], dp_size=2, **engine)
    log = conforming(with_fault(spec, kind="kill", after="first_token", delay_ms=5))
    ends = [(event["status"], event["output_length"]) for event in of(log, "terminal")]
    assert ends == [("failed", 3), ("failed", 3), ("completed", 2)]
    assert [event["worker"] for event in of(log, "worker_lost")] == [0, 1]
    assert codes[0] == -signal.SIGKILL


def test_a_stranger_is_hung_up_on_and_the_worker_goes_on(monkeypatch):
    start = Fleet.start

    def start_and_call(fleet, *args):
        start(fleet, *args)
        with socket.create_connection(("127.0.0.1", fleet.pools["decode"][0].ready.port), timeout=30) as caller:
            caller.sendall(b"GET / HTTP/1.1\r\n")
            assert caller.recv(1) == b""

    monkeypatch.setattr(Fleet, "start", start_and_call)
    conforming(disaggregated([(0, 8, 2)], **VLLM))


def test_in_lockstep_an_arrival_meets_the_same_pass_as_offline():
    scenario = load_scenario(aggregated([(0, 4, 4), (1e-3, 4, 1), (12.001, 4, 1)], **VLLM) | CAPTURE)
    log = LiveTarget().in_lockstep(scenario).run(scenario)
    offline = OfflineTarget(TargetOptions()).run(scenario)
    assert [(e["request"], e["index"]) for e in of(log, "token")] == [
        (e["request"], e["index"]) for e in of(offline, "token")
    ]


# Planted bugs


def findings(spec):
    return judge(*logs(spec), "causal", ("offline", "live")).findings


def change_mail(monkeypatch, change):
    hand_over = Proxy._hand_over

    def changed(proxy, flight, pool, mail):
        if mail := change(pool, mail):
            hand_over(proxy, flight, pool, mail)

    monkeypatch.setattr(Proxy, "_hand_over", changed)


def test_an_abort_that_never_reaches_the_destination_is_caught(monkeypatch):
    change_mail(monkeypatch, lambda pool, mail: None if (pool, mail.message) == ("decode", "abort") else mail)
    spec = disaggregated([(0, 8, 6), (0, 8, 6)], **VLLM)
    found = findings(with_fault(spec, kind="cancel", after="transfer_started", delay_ms=1))
    assert ("causal", "r0") in {(finding.rule, finding.request) for finding in found}


def test_a_fault_that_strikes_one_pass_late_is_caught_among_other_requests(monkeypatch):
    at = Proxy._at
    monkeypatch.setattr(Proxy, "_at", lambda proxy, time_ms, *step: at(proxy, time_ms + 2, *step))
    spec = aggregated([(0, 8, 9), (0, 8, 9)], **SGLANG)
    found = findings(with_fault(spec, kind="cancel", after="first_token", delay_ms=3))
    assert ("causal", "r0") in {(finding.rule, finding.request) for finding in found}


def test_a_lease_that_the_proxy_does_not_pass_on_is_caught_although_requests_race(monkeypatch):
    change_mail(monkeypatch, lambda pool, mail: replace(mail, lease_ms=0.0))
    assert "causal" in {finding.rule for finding in findings(disaggregated([(0, 8, 2), (0, 8, 2)], **VLLM))}


def test_a_request_that_the_proxy_loses_is_a_stall_as_soon_as_no_timer_is_left(monkeypatch):
    change_mail(monkeypatch, lambda pool, mail: None if mail.message == "reserve" else mail)
    last = LiveTarget().run(load_scenario(disaggregated([(0, 8, 2)], **VLLM) | CAPTURE)).events[-1]
    assert (last["kind"], last["requests"]) == ("stalled", ["r0"])
    assert "every worker rests" in last["reason"]


def test_in_lockstep_a_request_that_a_refusal_lets_out_of_the_queue_starts_before_the_next_arrives():
    spec = disaggregated([(0, 16, 1), (0, 3, 1), (0, 15, 1)], **VLLM, prefill={"max_model_len": 2})
    router = {"placement": {"provider": "kv_router", "config": {"router_queue_threshold": 0.0001}}}
    spec = with_fault(spec | {"adapters": router, "max_in_flight": 2}, kind="fail", after="source_held")
    assert [[event["request"] for event in of(log, "queued")] for log in logs(spec)] == [["r1"], ["r1"]]


def test_a_race_decides_whether_a_request_that_its_destination_refuses_has_reached_a_source():
    def log(threshold):
        spec = disaggregated([(0, 4, 1), (0, 40, 1)], **SGLANG, decode={"num_gpu_blocks": 8})
        router = {"provider": "kv_router", "config": {"router_queue_threshold": threshold}}
        return OfflineTarget(TargetOptions()).run(load_scenario(spec | {"adapters": {"placement": router}}))

    placed, queued = log(100), log(0.0001)
    assert (len(of(placed, "source_canceled")), len(of(queued, "source_canceled"))) == (1, 0)
    verdict = judge(placed, replace(queued, header=queued.header | {"clock": "real"}), "causal", ("placed", "queued"))
    assert verdict.ok, verdict.render()
