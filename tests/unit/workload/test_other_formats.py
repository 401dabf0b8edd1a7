from pathlib import Path

import pytest

import harness
from harness.workload.formats import streaming
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.unit.spec.support import refusal
from tests.unit.workload.support import SAMPLES, edited, sample, written

RECORDINGS = Path(__file__).parents[1] / "calibrate" / "samples"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
BURST = [(0, 410, 52), (0, 1260, 188), (0, 35, 9), (34_000, 505, 140), (35_000, 2210, 75)]
NO_IDS = "no hash ids, so no prefix reuse"


def table(scenario):
    return [(r.arrival_ms, r.input_length, r.output_length) for r in scenario.requests]


@pytest.mark.parametrize(
    ("path", "origin", "requests"),
    [
        (
            SAMPLES / "azure-llm-2024.csv",
            f"azure trace; times as dates; {NO_IDS}",
            [
                (0, 2571, 131),
                (527.783, 1488, 272),
                (795.883, 138, 239),
                (1435.908, 1040, 27),
                (1808.363, 1710, 44),
                (3295.883, 96, 210),
            ],
        ),
        (SAMPLES / "burstgpt.csv", f"burstgpt trace; times in s; {NO_IDS}; 2 rows left out (2 failed)", BURST),
        (SAMPLES / "burstgpt-sessions.csv", f"burstgpt trace; times in s; {NO_IDS}; 2 rows left out (2 failed)", BURST),
        (
            SAMPLES / "qwen-bailian.jsonl",
            "qwen-bailian trace; times in s; blocks of 16 tokens",
            [(0, 70, 20), (412, 150, 35), (6250, 110, 18), (6250, 48, 5), (19_803, 160, 40), (21_070, 90, 12)],
        ),
        (
            RECORDINGS / "aiperf-profile-export.jsonl",
            f"aiperf trace; times in ns; {NO_IDS}; 2 rows left out (1 warm-up, 1 canceled)",
            [(0, 550, 5), (20, 300, 1), (400, 640, 4)],
        ),
        (
            RECORDINGS / "vllm-bench-detailed.json",
            f"vllm-bench trace; {NO_IDS}; a closed loop of 2, as recorded; 1 row left out (1 failed)",
            [(0, 512, 5), (0, 256, 1), (0, 382, 5)],
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_format_is_known_by_its_content(saved, path, origin, requests):
    for flags in ({}, {"trace_format": origin.split()[0]}):
        scenario = load_scenario(saved(path.read_text()), **flags)
        assert (scenario.origin, table(scenario), scenario.warnings) == (origin, requests, ())


def test_bailian_reuses_whole_prefixes():
    report = harness.replay(sample("qwen-bailian")).summary
    assert round(report["prefix_cache_reused_ratio"] * report["total_input_tokens"]) == 128


def test_sessions_label_requests_that_keep_their_own_times():
    chats = load_scenario(sample("qwen-bailian")).requests
    assert [(r.session_id, r.turn_index) for r in chats[::2]] == [("chat_0", 0), ("chat_0", 1), ("chat_0", 2)]
    assert chats[-1].session_id == "chat_900"
    bursts = load_scenario(SAMPLES / "burstgpt-sessions.csv").requests
    assert [(r.session_id[-1], r.turn_index) for r in bursts] == [("a", 0), ("2", 0), ("3", 0), ("a", 1), ("7", 0)]
    assert not any(r.follows for r in (*chats, *bursts))


def test_vidur_is_exact_unclipped_and_sped_up(saved):
    path = saved(VIDUR + "1.0,5000,9\n6.8926549999999995,91,16\n7,3,0\n")
    scenario = load_scenario(path, arrival_speedup_ratio=2)
    assert table(scenario) == [(0, 5000, 9), (2946.3275, 91, 16)]
    assert scenario.origin.endswith("1 row left out (1 without a prompt or an output)")
    assert table(load_scenario(path, trace_time_unit="ms"))[1][0] == 5.892655


def test_vidur_with_only_lengths_needs_a_concurrency(saved):
    path = saved("num_prefill_tokens,num_decode_tokens,num_total_tokens,pd_ratio\n8,2,10,4.0\n")
    assert "--replay-concurrency" in str(refusal(path))
    assert table(load_scenario(path, replay_concurrency=1)) == [(0, 8, 2)]
    assert "no time window" in str(refusal(path, replay_concurrency=1, trace_start_seconds=1))


def test_vidurs_hash_ids_are_fitted_to_the_prompt(saved):
    header = VIDUR.replace("\n", ",block_hash_ids,block_size\n")
    scenario = load_scenario(saved(header + '0,20,30,"[-7, 8, 9]",16\n1,50,1,"[-7, 8, 9]",16\n2,50,1,"[-7,8,9]",16\n'))
    assert [r.hash_ids for r in scenario.requests] == [[0, 1], [0, 1, 2, 3], [0, 1, 2, 4]]
    assert scenario.spec.trace_block_size == 16
    assert ":2: block_hash_ids: 1 ids do not fit" in str(refusal(saved(header + "0,50,1,[1],16\n")))


@pytest.mark.parametrize(
    ("line", "key", "value", "message"),
    [(2, "chat_id", 0, ":2: chat_id: another row"), (3, "hash_ids", [0], ":3: hash_ids: 110 tokens need 7 ids")],
)
def test_a_bad_bailian_row_has_its_line(tmp_path, line, key, value, message):
    assert message in str(refusal(written(tmp_path, edited("qwen-bailian", line, key, value))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"request_latency": {"avg": 3}\n}', "AIPerf's summary"),
        ('{"num_prompts": 3, "completed": 3, "engine": "x"}', "--save-detailed"),
        ("TIMESTAMP,ContextTokens\n", ":1: GeneratedTokens: this column is required"),
        (VIDUR, "no rows"),
        (VIDUR + "0,0,0\n", "every row is left out: 1 without"),
    ],
)
def test_what_cannot_be_replayed_is_named(saved, text, message):
    assert message in str(refusal(saved(text)))


@pytest.mark.parametrize("order", [range(10), range(9, -1, -1), [4, 0, 9, 3, 8, 1, 2, 7, 5, 6]])
def test_a_window_counts_from_the_earliest_row_in_any_order(saved, order):
    path = saved(VIDUR + "".join(f"{100 + n},{10 + n},1\n" for n in order))
    scenario = load_scenario(path, trace_start_seconds=3, trace_duration_seconds=2, arrival_speedup_ratio=4)
    assert sorted(table(scenario)) == [(0, 13, 1), (250, 14, 1)]
    assert scenario.origin.endswith("8 rows left out (8 outside the time window)")
    assert "the last starts 9 s after the first" in str(refusal(path, trace_start_seconds=10))


def test_a_sorted_file_is_not_read_far_past_what_is_wanted(saved, monkeypatch):
    monkeypatch.setattr(streaming, "LOOK_AHEAD", 3)
    path = saved(VIDUR + "".join(f"{n},8,1\n" for n in range(60)) + "damaged,8,1\n")
    scenario = load_scenario(path, trace_duration_seconds=2)
    assert table(scenario) == [(0, 8, 1), (1000, 8, 1)]
    assert scenario.origin.endswith("the lines after 7 were not used")
    assert [r.id for r in load_scenario(path, trace_start_seconds=5, max_requests=1).requests] == ["request_6"]
    assert ":62: arrived_at" in str(refusal(path))
    monkeypatch.setattr(streaming, "MOST_ROWS", 10)
    assert "over 10 requests; choose a part" in str(refusal(path))
    assert len(load_scenario(path, max_requests=20).requests) == 20


def test_a_window_of_a_recording():
    scenario = load_scenario(RECORDINGS / "aiperf-profile-export.jsonl", trace_start_seconds=0.02, max_requests=1)
    assert table(scenario) == [(0, 300, 1)]
    assert scenario.origin.endswith("(1 warm-up, 1 canceled, 1 outside the time window, 1 past --max-requests)")


def row(time, length, **more):
    return {"timestamp": time, "input_length": length, "output_length": 1, "hash_ids": [1], **more}


@pytest.mark.parametrize(
    ("flags", "arrivals", "wait"),
    [
        ({}, [0, 500, 0], 7800),
        ({"arrival_speedup_ratio": 2}, [0, 250, 0], 3900),
        ({"replay_concurrency": 1}, [0] * 3, 7800),
    ],
)
def test_a_window_keeps_whole_the_sessions_that_start_in_it(tmp_path, flags, arrivals, wait):
    rows = [row(0, 1, session_id="a"), row(1200, 2, session_id="b"), row(1500, 3, session_id="a"), row(1700, 4)]
    path = written(tmp_path, [*rows, row(2000, 5), row(9000, 6, session_id="b")])
    requests = load_scenario(path, trace_start_seconds=1, trace_duration_seconds=1, **flags, rules=DYNAMO).requests
    assert [(r.index, r.input_length) for r in requests] == [(0, 2), (1, 4), (2, 6)]
    assert [r.arrival_ms for r in requests] == arrivals
    assert requests[2].follows == (0, wait, False)


def test_events_that_are_no_requests_are_counted():
    assert load_scenario(sample("dynamo-request-trace")).origin.endswith("(1 of another kind than `request_end`)")


def test_sessions_of_applied_compute_are_cut_by_requests():
    scenario = load_scenario(sample("applied-compute-agentic"), replay_concurrency=1, max_requests=4)
    assert [r.id for r in scenario.requests] == ["request_1_0", "request_1_1", "request_1_2", "request_2_0"]
    assert scenario.origin.endswith("tokens; cut at 4 by --max-requests")


def test_a_window_keeps_whole_plays(tmp_path):
    rows = [row(0, 1, request_id="a"), row(0, 2, request_id="b", wait_for=["a"])]
    rows += [row(5000, 3, request_id="c"), row(0, 4, request_id="d", wait_for=["c"], delay=7)]
    c, d = load_scenario(written(tmp_path, rows), trace_start_seconds=1).requests
    assert (c.id, c.arrival_ms, d.id, d.arrival_ms, d.dependencies) == ("c", 0, "d", 0, ((0, 7, "completion"),))
