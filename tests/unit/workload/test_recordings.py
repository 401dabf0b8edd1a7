"""A recording is replayed under its own load, and with the counts of its server."""

import json

import pytest

import harness
from harness.workload.scenario import load_scenario
from tests.unit.spec.support import refusal
from tests.unit.workload.recordings import EPOCH_S, Served, aiperf, guidellm, lists, sglang
from tests.unit.workload.support import written

THREE = [Served(0, 20, 50, 100), Served(10, 30, 80, 200), Served(51, 70, 90, 300)]
TWO_AT_A_TIME = sorted(
    Served(n * (ms + 1), n * (ms + 1) + 9, n * (ms + 1) + ms)
    for ms, count in ((100, 13), (130, 10))
    for n in range(count)
)
STEADY = [Served(n * 100, n * 100 + 9, n * 100 + 399) for n in range(30)]
CONSTANT = {"type_": "constant", "rate": 40.0}


def table(scenario):
    return [(round(r.arrival_ms, 2), r.input_length, r.output_length) for r in scenario.requests]


def starts(requests):
    return [r.start / 1000 for r in requests]


def reuse(path):
    return [row["reused_input_tokens"] for row in harness.replay(path, extra_engine_args={"block_size": 16}).rows()]


@pytest.mark.parametrize("session", [None, "chat"])
def test_aiperfs_cached_tokens_are_reused(tmp_path, session):
    shapes = enumerate([(1600, 0), (2000, 1600), (2400, 2000)])
    rows = aiperf([Served(n * 2000, n * 2000 + 90, n * 2000 + 200, p, 5, c, session) for n, (p, c) in shapes])
    replay = harness.replay(written(tmp_path, rows), extra_engine_args={"block_size": 16})
    assert replay.summary["prefix_cache_reused_ratio"] == pytest.approx(0.6)
    assert "as the server counted" in str(replay)


@pytest.mark.parametrize(
    "shapes",
    [
        [(800, 0), (900, 512), (3000, 0), (700, 512), (3200, 2992), (1000, 896)],
        [(320, 0), (480, 352), (600, 496), (400, 336)],
    ],
    ids=["a system prompt and two conversations", "earlier output"],
)
def test_each_request_reuses_what_the_server_counted(tmp_path, shapes):
    requests = [Served(n * 5000, n * 5000 + 90, n * 5000 + 900, p, 40, c) for n, (p, c) in enumerate(shapes)]
    assert reuse(written(tmp_path, aiperf(requests))) == [cached for _, cached in shapes]


def test_a_cache_that_was_warm_before_the_recording_is_named(tmp_path):
    path = written(tmp_path, aiperf([Served(0, 9, 20, 800, 5, 512), Served(5000, 5009, 5020, 800, 5, 512)]))
    assert reuse(path) == [0, 512]
    assert "but for 512 tokens that it had cached before" in load_scenario(path).origin


def test_the_servers_counts_come_first_and_a_row_without_any_is_left_out(tmp_path):
    rows = aiperf(THREE, ("usage_prompt_tokens", "usage_completion_tokens"))
    rows[1]["metrics"] |= {"input_sequence_length": {"value": 190}, "output_sequence_length": {"value": 4}}
    del rows[2]["metrics"]["usage_completion_tokens"]
    scenario = load_scenario(written(tmp_path, rows))
    assert table(scenario) == [(0, 100, 5), (10, 200, 5)]
    assert "1 without token counts" in scenario.origin


def test_a_turn_keeps_its_time_but_waits_for_the_one_before(tmp_path):
    turns = [Served(start, start + 1, start + 2, 4000, 50, 0, "chat") for start in (0, 10, 60_000)]
    first, second, third = harness.replay(written(tmp_path, aiperf(turns))).rows()
    assert (second["arrival_time_ms"], third["arrival_time_ms"]) == (first["last_token_ms"], 60_000)


@pytest.mark.parametrize(
    ("rows", "loop"),
    [
        (aiperf(TWO_AT_A_TIME), 2),
        (aiperf(STEADY), None),
        (aiperf(THREE), None),
        ([lists(THREE, start_times=starts(THREE), request_rate="inf", max_concurrency=2)], 2),
        ([lists(THREE, request_rate="inf", max_concurrency=2)], 2),
        ([lists(STEADY, start_times=starts(STEADY), request_rate=10.0, max_concurrency=64)], None),
        ([lists(TWO_AT_A_TIME, start_times=starts(TWO_AT_A_TIME), request_rate=500, max_concurrency=2)], 2),
        ([sglang(THREE, max_concurrency=2)], 2),
        ([sglang(TWO_AT_A_TIME, request_rate=500.0, max_concurrency=2)], 2),
        ([{"benchmarks": [guidellm(THREE, {"type_": "synchronous"})]}], 1),
        ([{"benchmarks": [guidellm(THREE, {"type_": "concurrent", "streams": 2})]}], 2),
        ([{"benchmarks": [guidellm(THREE, {"type_": "throughput", "max_concurrency": 2})]}], 2),
        ([{"benchmarks": [guidellm(THREE, CONSTANT | {"max_concurrency": 512})]}], None),
    ],
)
def test_the_loop_is_the_recorded_one(tmp_path, rows, loop):
    scenario = load_scenario(written(tmp_path, rows))
    assert (scenario.spec.max_in_flight, scenario.warnings) == (loop, ())
    assert (f"a closed loop of {loop}" in scenario.origin) == bool(loop)


@pytest.mark.parametrize("loss", [{"error": {"code": 500}}, {"metrics": {}}])
def test_requests_that_are_left_out_do_not_hide_a_closed_loop(tmp_path, loss):
    lanes = [Served(n * ms, n * ms + 10, (n + 1) * ms) for ms in (310, 470, 730) for n in range(9000 // ms)]
    rows = aiperf(lanes)
    for row, request in list(zip(rows, lanes, strict=True))[::4]:
        row["metadata"]["request_end_ns"] = row["metadata"]["request_start_ns"] + (request.end - request.start) * 10**6
        row |= loss
    assert load_scenario(written(tmp_path, rows)).spec.max_in_flight == 3


def test_flags_overrule_the_recorded_loop(tmp_path):
    path = written(tmp_path, [lists(THREE, start_times=starts(THREE), request_rate="inf", max_concurrency=2)])
    assert load_scenario(path, replay_concurrency=3).spec.max_in_flight == 3
    timed = load_scenario(path, arrival_speedup_ratio=1)
    assert (timed.spec.max_in_flight, [r.arrival_ms for r in timed.requests]) == (None, [0, 10, 51])


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (lists(THREE, request_rate="inf"), "vllm-bench"),
        (sglang(THREE), "sglang-bench"),
        (sglang(STEADY[:3], request_rate=10.0, max_concurrency=64), "sglang-bench"),
    ],
)
def test_without_start_times_or_a_loop_the_flag_is_named(tmp_path, row, name):
    path = written(tmp_path, [row])
    assert "no start times, so it needs --replay-concurrency" in str(refusal(path))
    scenario = load_scenario(path, replay_concurrency=2)
    assert (len(scenario.requests), scenario.origin.split()[0]) == (3, name)


def test_sglangs_cache_report_is_reused(tmp_path):
    requests = [Served(0, 9, 20, 800), Served(20, 29, 40, 900)]
    assert reuse(written(tmp_path, [sglang(requests, max_concurrency=1, cached_tokens=[0, 768])])) == [0, 768]


@pytest.mark.parametrize("indent", [None, 2])
def test_one_of_guidellms_benchmarks_is_chosen(saved, indent):
    benchmarks = [guidellm(THREE[:1], {"type_": "synchronous"}), guidellm(THREE, CONSTANT, EPOCH_S + 60)]
    path = saved(json.dumps({"metadata": {"version": 2}, "benchmarks": benchmarks}, indent=indent))
    message = str(refusal(path))
    assert all(part in message for part in ("--trace-run", "1: 1 completed, sent 1 at a time", "sent 40 a second"))
    assert table(load_scenario(path, trace_run=2)) == [(0, 100, 5), (10, 200, 5), (51, 300, 5)]
    assert "there is no run 3" in str(refusal(path, trace_run=3))


def test_guidellms_older_layout(tmp_path):
    stats = [
        {"request_id": None, "start_time": 9 + n, "end_time": 9.5 + n, "prompt_tokens": 70, "output_tokens": 3 + n}
        for n in range(2)
    ]
    benchmark = {"args": {"strategy": CONSTANT}, "requests": {"successful": stats, "errored": [{}], "incomplete": [{}]}}
    scenario = load_scenario(written(tmp_path, [{"benchmarks": [benchmark]}]))
    assert table(scenario) == [(0, 70, 3), (1000, 70, 4)]
    assert scenario.origin.endswith("(1 unfinished, 1 failed)")


def test_guidellms_warm_up_is_left_out(tmp_path):
    benchmark = guidellm(THREE, CONSTANT, start_time=EPOCH_S + 0.06, warmup_duration=0.06)
    assert table(load_scenario(written(tmp_path, [{"benchmarks": [benchmark]}]))) == [(0, 200, 5), (41, 300, 5)]


def test_a_sample_of_an_open_loop_is_not_taken_for_its_load(tmp_path):
    benchmark = guidellm(THREE, CONSTANT, metrics={"request_totals": {"successful": 400}})
    assert "only a sample of its requests" in str(refusal(written(tmp_path, [{"benchmarks": [benchmark]}])))
