"""Where the rows settle how a trace is read, it is read so and says so. Where they do not, it is refused."""

import json
from itertools import accumulate
from random import Random

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.workload.scenario import load_scenario, self_contained
from tests.builders import DYNAMO
from tests.unit.spec.support import refusal, spec
from tests.unit.workload.support import edited, sample, written

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
BURSTGPT = "Timestamp,Request tokens,Response tokens\n"
UNIX_S = 1_731_234_567
IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def row(length=600, size=512, first=0, **keys):
    ids = list(range(first, first + -(-length // size)))
    return {"timestamp": 0, "input_length": length, "output_length": 20, "hash_ids": ids} | keys


def stamped(times, length=600):
    return [row(length, timestamp=time) for time in times]


def poisson(rate, count=200):
    """In seconds, to the millisecond."""
    dice = Random(1)
    return [0, *(round(time, 3) for time in accumulate(dice.expovariate(rate) for _ in range(count - 1)))]


def arrivals(scenario):
    return [request.arrival_ms for request in scenario.requests]


def table(header, times):
    return header + "".join(f"{time},600,20\n" for time in times)


def as_bailian(rows):
    return [each | {"chat_id": number, "parent_chat_id": -1} for number, each in enumerate(rows)]


def as_older_graph(rows):
    return [each | {"request_id": f"r{number}", "wait_for": []} for number, each in enumerate(rows)]


@pytest.mark.parametrize(
    ("unit", "times"),
    [
        ("s", poisson(3)),
        ("s", poisson(0.3)),
        ("s", poisson(2, count=12)),
        ("s", [int(time) for time in poisson(20)]),
        ("s", [int(time) for time in poisson(0.5, count=30)]),
        ("s", range(0, 200, 2)),
        ("us", [round(time * 1e6) for time in poisson(2, count=8)]),
        ("us", [round(time * 1e3) * 1000 + number for number, time in enumerate(poisson(40))]),
        ("ns", [round(time * 1e9) for time in poisson(500)]),
        ("ns", [0, 10**9]),
    ],
)
@pytest.mark.parametrize("flags", [{}, {"max_requests": 2}, {"trace_duration_seconds": 1e6}])
def test_times_in_another_unit_are_refused_until_it_is_given(tmp_path, unit, times, flags):
    path = written(tmp_path, stamped(times))
    assert f"--trace-time-unit {unit} " in str(refusal(path, **flags))
    expected = [time * 1000 / IN_A_SECOND[unit] for time in times][: flags.get("max_requests")]
    assert arrivals(load_scenario(path, trace_time_unit=unit, **flags)) == pytest.approx(expected)
    assert arrivals(load_scenario(path, trace_time_unit="ms")) == list(times)


def test_long_prompts_give_away_seconds_at_a_low_rate(tmp_path):
    rows = stamped([int(time) for time in poisson(0.1)], length=10_000)
    assert "--trace-time-unit s " in str(refusal(written(tmp_path, rows)))


@pytest.mark.parametrize(
    "rows",
    [
        stamped([0, 0.5, 1.25, 3]),
        stamped(poisson(2, count=8)),
        stamped(poisson(20), length=8),
        stamped(poisson(0.1), length=2000),
        stamped([int(time) for time in poisson(0.03)], length=12_000),
    ],
)
def test_short_and_quiet_traces_in_seconds_are_refused_too(tmp_path, rows):
    assert "--trace-time-unit s " in str(refusal(written(tmp_path, rows)))


@pytest.mark.parametrize("command", ["replay", "validate"])
def test_a_trace_in_seconds_is_bad_input(tmp_path, command):
    result = CliRunner().invoke(cli, [command, str(written(tmp_path, stamped(range(101))))])
    assert result.exit_code == 2
    assert "1,000 requests/s in milliseconds, 1 requests/s in seconds" in " ".join(result.output.split())


@pytest.mark.parametrize(
    "rows",
    [
        stamped([0, 0.5, 1.25]),
        stamped([number / 3 for number in range(8)]),
        stamped([0, 12.5, 100.25]),
        stamped([0, 1, 2, 10, 100, 1000], length=30_000),
        stamped(range(40)),
        stamped(range(0, 1000, 5)),
        stamped(range(200), length=8),
        stamped([0] * 200, length=8000),
        stamped([0] * 200 + [3], length=8000),
        stamped([1000 * (number // 300) for number in range(900)], length=8000),
        stamped([500 * (number // 100) + number % 100 for number in range(300)]),
        stamped([time * 1000 for time in poisson(100)]),
        stamped([int(time) * 1000 for time in poisson(0.05)]),
        stamped([round(time * 1000) for time in poisson(0.04)], length=12_000),
        stamped(range(0, 6_000_000, 60_000)),
        stamped([day * 86_400_000 + 100 * number for day in (0, 1) for number in range(10)]),
    ],
)
def test_small_bursty_and_quiet_traces_in_milliseconds_need_no_flag(tmp_path, rows):
    scenario = load_scenario(written(tmp_path, rows))
    assert (arrivals(scenario), scenario.warnings) == ([each["timestamp"] for each in rows], ())
    assert "times in ms;" in scenario.origin


@pytest.mark.parametrize("unit", IN_A_SECOND)
@pytest.mark.parametrize("form", ["mooncake", "graph", "bailian", "vidur", "burstgpt", "azure"])
def test_unix_times_show_their_unit(tmp_path, saved, form, unit):
    times = [(UNIX_S + second) * IN_A_SECOND[unit] for second in (0, 2, 7)]
    if header := {"vidur": VIDUR, "burstgpt": BURSTGPT, "azure": AZURE}.get(form):
        path = saved(table(header, times))
    else:
        path = written(tmp_path, {"graph": as_older_graph, "bailian": as_bailian}.get(form, list)(stamped(times, 16)))
    scenario = load_scenario(path, trace_start_seconds=1)
    assert (arrivals(scenario), scenario.warnings) == (pytest.approx([0, 5000]), ())
    assert f"times in {unit}" in scenario.origin


def test_a_graph_stamped_with_unix_times_starts_at_zero(tmp_path):
    first, second, third = as_older_graph(stamped([UNIX_S, UNIX_S + 1, UNIX_S + 2]))
    assert arrivals(load_scenario(written(tmp_path, [first, second | {"wait_for": ["r0"]}, third]))) == [0, 0, 2000]


def test_milliseconds_since_a_machine_started_are_not_taken_for_unix_seconds(tmp_path):
    assert "--trace-time-unit ms" in str(refusal(written(tmp_path, stamped(range(UNIX_S, UNIX_S + 3000, 300)))))


def test_milliseconds_where_a_format_has_seconds_are_refused(tmp_path, saved):
    times = [round(time * 1000) for time in poisson(10)]
    assert "--trace-time-unit ms" in str(refusal(written(tmp_path, as_bailian(stamped(times)))))
    assert "--trace-time-unit ms" in str(refusal(saved(table(VIDUR, times)), trace_duration_seconds=5))
    assert arrivals(load_scenario(saved(table(VIDUR.replace("_at", "_at (ms)"), times)))) == times
    # BurstGPT's own files are as quiet as this.
    assert arrivals(load_scenario(saved(table(BURSTGPT, times)))) == [1000 * time for time in times]


def test_in_a_closed_loop_the_unit_matters_only_for_waits(tmp_path):
    rows = stamped(poisson(1))
    assert len(load_scenario(written(tmp_path, rows), replay_concurrency=2).requests) == len(rows)
    turns = written(tmp_path, [each | {"session_id": "s"} for each in rows])
    assert "--trace-time-unit s" in str(refusal(turns, replay_concurrency=2, rules=DYNAMO))
    assert len(load_scenario(turns, replay_concurrency=2).requests) == len(rows)


def turns_with(key, wait, count=1):
    return [row(session_id="s"), *[row(session_id="s", timestamp=None, **{key: wait})] * count]


@pytest.mark.parametrize(
    ("rows", "flags", "unit", "wait_ms"),
    [
        (turns_with("delay", 2), {"trace_time_unit": "s"}, "s", 2000),
        (turns_with("delay", 250_000), {"trace_time_unit": "us"}, "us", 250),
        (turns_with("delay", 1.5, count=20), {}, "s", 1500),
    ],
)
def test_delays_that_may_be_in_another_unit_are_refused_until_it_is_given(tmp_path, rows, flags, unit, wait_ms):
    path = written(tmp_path, rows)
    assert f"--trace-delay-unit {unit} or --trace-delay-unit ms" in str(refusal(path, **flags))
    scenario = load_scenario(path, trace_delay_unit=unit, **flags)
    assert (scenario.requests[1].follows.delay_ms, scenario.warnings) == (wait_ms, ())
    assert f"delays in {unit}" in scenario.origin
    assert load_scenario(path, trace_delay_unit="ms", **flags).requests[1].follows.delay_ms == rows[1]["delay"]


@pytest.mark.parametrize(("key", "wait", "unit"), [("delay_ms", 2, None), ("delay_ms", 2, "s"), ("delay", 250, None)])
def test_delays_that_are_plainly_milliseconds_stay_so(tmp_path, key, wait, unit):
    scenario = load_scenario(written(tmp_path, turns_with(key, wait)), trace_time_unit="s", trace_delay_unit=unit)
    assert scenario.requests[1].follows.delay_ms == wait


def test_tool_latencies_in_milliseconds_are_refused_until_that_is_said(tmp_path):
    path = written(tmp_path, edited("applied-compute-agentic", 1, "tool_call_latency", [1500, 800])[:1])
    assert "--trace-delay-unit ms" in str(refusal(path, replay_concurrency=1))
    assert load_scenario(path, replay_concurrency=1, trace_delay_unit="ms").requests[1].follows.delay_ms == 1500


def as_inline(rows):
    requests = [
        {"id": f"r{number}", "arrival_time_ms": each["timestamp"], "hash_ids": each["hash_ids"]}
        | {"input_tokens": each["input_length"], "output_tokens": 1}
        for number, each in enumerate(rows)
    ]
    return spec(requests=requests)


def prompts(size):
    dice = Random(size)
    return [row(dice.randrange(size, 9 * size), size, timestamp=100 * number) for number in range(300)]


@pytest.mark.parametrize("size", [1, 48, 64, 256, 1024])
@pytest.mark.parametrize("form", ["mooncake", "graph", "bailian", "inline"])
def test_the_block_size_is_the_one_that_the_rows_imply(tmp_path, form, size):
    rows = {"graph": as_older_graph, "bailian": as_bailian}.get(form, list)(prompts(size))
    source = as_inline(rows) if form == "inline" else written(tmp_path, rows)
    scenario = load_scenario(source, trace_time_unit="ms" if form == "bailian" else None)
    assert (scenario.spec.trace_block_size, scenario.warnings) == (size, ())
    assert f"imply a block size of {size:,}" in scenario.origin
    assert load_scenario(self_contained(scenario)).spec.trace_block_size == size


def test_prompts_that_share_one_small_block_reuse_only_that(tmp_path):
    rows = [row(512, 64, first=100 * number, timestamp=1000 * number) for number in range(1, 5)]
    for each in rows:
        each["hash_ids"][0] = 0
    assert harness.replay(written(tmp_path, rows)).summary["prefix_cache_reused_ratio"] == 3 * 64 / (4 * 512)


def test_a_row_without_a_length_has_blocks_of_the_implied_size(tmp_path):
    rows = [row(512, 64), row(192, 64, input_length=None)]
    assert [request.input_length for request in load_scenario(written(tmp_path, rows)).requests] == [512, 192]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row(1000, 100)], "imply a block size of 100 to 111"),
        ([row(1100, 1024)], "imply a block size of 550 to 1099"),
        ([row(700, 64), row(700, 16)], "no block size fits every request"),
        ([row(10)] * 30 + [row(700, 64), row(700, 16)] * 5, "no block size fits every request"),
    ],
)
def test_a_block_size_that_the_rows_leave_open_is_refused(tmp_path, rows, message):
    for source in (written(tmp_path, rows), as_inline(rows)):
        assert message in str(refusal(source))
        assert "--trace-block-size" in str(refusal(source))
        assert load_scenario(source, trace_block_size=2048).spec.trace_block_size == 2048


@pytest.mark.parametrize(("size", "lengths"), [(512, (600, 1030, 1530)), (1024, (1500, 2050, 2900)), (64, (700, 999))])
def test_ids_of_only_the_full_blocks_imply_no_larger_size(tmp_path, size, lengths):
    rows = [row(length, hash_ids=list(range(length // size))) for length in lengths]
    assert f"only the full blocks of {size:,} tokens" in str(refusal(written(tmp_path, rows)))


def test_a_stored_spec_keeps_the_block_size_that_it_names():
    scenario = load_scenario(as_inline(prompts(64)) | {"trace_block_size": 512})
    assert scenario.spec.trace_block_size == 512
    assert "as given" in scenario.warnings[0]


def session(*turns):
    return [row(length, hash_ids=ids, session_id="s") for length, ids in turns]


@pytest.mark.parametrize(
    "rows",
    [
        session((512, [1]), (512, [2]), (512, [3])),
        session((512, [1]), (1024, [2, 3])),
        session((700, [1, 2]), (40, [3]), (90, [4])),
        session((100, [1]), (100, [2])),
        session((512, [1]), (512, [1]), (512, [2]), (512, [3])),
    ],
)
def test_turns_that_may_be_additions_are_refused_until_the_format_is_given(tmp_path, rows):
    path = written(tmp_path, rows)
    assert "--trace-format mooncake for whole prompts, or --trace-format mooncake-delta" in str(refusal(path))
    for name, adds in (("mooncake", False), ("mooncake-delta", True)):
        scenario = load_scenario(path, trace_format=name)
        assert (scenario.requests[1].follows.extends_prompt, scenario.warnings) == (adds, ())


@pytest.mark.parametrize(
    "rows",
    [
        session((512, [1]), (1024, [1, 2]), (1536, [1, 2, 3])),
        session((100, [1]), (200, [2]), (300, [3])),
        session((600, [1, 2]), (1100, [1, 3, 4]), (1600, [1, 3, 5, 6]), (300, [7])),
    ],
    ids=["whole blocks", "within a block", "compacted once"],
)
def test_turns_that_extend_each_other_are_whole_prompts(tmp_path, rows):
    scenario = load_scenario(written(tmp_path, rows))
    assert (scenario.requests[1].follows.extends_prompt, scenario.warnings) == (False, ())


@pytest.mark.parametrize(
    "text",
    [
        table(AZURE, ["11/16/2023 18:15", "11/16/2023 18:15", "11/16/2023 18:16"]),
        table(AZURE, ["2023-11-16 18:15+05:30"] * 2),
        table(AZURE, ["2023-11-16"] * 2),
        table(AZURE, ["1.70016E+12"] * 2),
        table(VIDUR, ["1.7E+09"] * 2),
        table(AZURE, ["2023-11-16 18:15:00", "2023-11-16 18:16:00"] * 5),
        "".join(json.dumps(each) + "\n" for each in stamped([1.70016e12, 1.70017e12] * 5)),
    ],
)
def test_times_that_a_spreadsheet_cut_are_refused_unless_they_are_unused(saved, text):
    message = str(refusal(saved(text)))
    assert ("spreadsheet" in message, "--replay-concurrency" in message) == (True, True), message
    assert not load_scenario(saved(text), replay_concurrency=1).warnings


@pytest.mark.parametrize("time", ["15:46.7", "46:40.7", "18:15:46"])
def test_a_time_without_its_date_is_blamed_on_the_spreadsheet(saved, time):
    assert "a spreadsheet may have cut it" in str(refusal(saved(table(AZURE, [time]))))


@pytest.mark.parametrize(
    ("times", "unit", "last_ms"),
    [
        (["2023-11-16T18:15", "2023-11-16T18:15:02"], None, 2000),
        (["1.7e+12", "1700000000250"], None, 250),
        (["2023-11-16 18:15:00", "2023-11-16 18:16:00"] * 5, "s", 60_000),
    ],
)
def test_round_times_that_were_not_cut_are_read(saved, times, unit, last_ms):
    scenario = load_scenario(saved(table(AZURE, times)), trace_time_unit=unit)
    assert (arrivals(scenario)[-1], scenario.warnings) == (last_ms, ())


def test_hash_ids_that_a_spreadsheet_rounded_are_refused(saved):
    text = json.dumps(row(hash_ids=[7, 77])).replace("77", "1.23457E+11")
    assert "1.23457E+11 has lost digits" in str(refusal(saved(text)))


@pytest.mark.parametrize(
    ("key", "meant"), [("sesion_id", "session_id"), ("delay_seconds", "delay"), ("priorty", "priority")]
)
def test_a_key_that_is_nearly_one_that_matters_is_refused(tmp_path, key, meant):
    rows = [row(**{f"other_{letter}": 1 for letter in "abcdefghijkl"}), row(**{key: 1})]
    assert f":2: {key}: unknown key; did you mean `{meant}`?" in str(refusal(written(tmp_path, rows)))


def test_a_delay_that_a_graph_would_lose_is_refused(tmp_path):
    assert ":2: delay: would be lost" in str(refusal(written(tmp_path, edited("agentic-mooncake-v2", 2, "delay", 5))))


SYNTHETIC = {"input_tokens": 8, "output_tokens": 1, "request_count": 2, "request_rate": 1.0}


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (sample("mooncake"), {"request_rate": 5.0}, "to change the pace there is --arrival-speedup-ratio"),
        (sample("mooncake"), {"turns_per_session": 2}, "--turns-per-session: applies only to a synthetic workload"),
        (spec(), {"trace_duration_seconds": 1.0}, "--trace-duration-seconds: applies only to a trace"),
        (spec(), {"trace_time_unit": "s"}, "--trace-time-unit: applies only to a trace"),
        (spec(), {"router_config": {"router_temperature": 1}}, "needs --router-mode kv_router"),
        (None, SYNTHETIC | {"shared_prefix_ratio": 0.5}, "give --num-prefix-groups too"),
        (
            sample("applied-compute-agentic"),
            {"replay_concurrency": 1, "trace_num_prefix_groups": 2},
            "give --trace-shared-prefix-ratio too",
        ),
    ],
)
def test_a_flag_that_asks_for_another_load_is_not_passed_over(source, flags, message):
    assert message in str(refusal(source, **flags))


def test_blank_lines_change_prefix_groups_only_when_the_format_is_named(saved):
    path = saved(sample("applied-compute-agentic").read_text().replace("\n", "\n\n", 1))
    flags = {"replay_concurrency": 1, "trace_shared_prefix_ratio": 0.5, "trace_num_prefix_groups": 2}
    assert ":3: the blank lines above change" in str(refusal(path, **flags))
    requests = load_scenario(path, trace_format="applied_compute_agentic", **flags).requests
    assert requests[3].hash_ids[0] == requests[0].hash_ids[0]
