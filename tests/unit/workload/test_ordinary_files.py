"""LLMServingSim's files, WEKA's traces, cases, and JSON that is none of ours."""

import json

import pytest

import harness
from harness.workload.scenario import load_scenario, self_contained
from tests.unit.spec.support import refusal, spec
from tests.unit.workload.support import written

SMALL_BLOCKS = {"extra_engine_args": {"block_size": 16}}


def rows_of(source, **flags):
    return {row["request_id"]: row for row in harness.replay(source, **SMALL_BLOCKS, **flags).rows()}


def call(ids, output=4, **more):
    return {"input_toks": len(ids), "output_toks": output, "input_tok_ids": list(ids), **more}


def test_llmservingsim_shares_what_token_ids_share(tmp_path):
    prompts = [range(100, 200), [*range(100, 150), *range(500, 550)], range(101, 201)]
    path = written(tmp_path, [call(ids, arrival_time_ns=(5 + n) * 10**9) for n, ids in enumerate(prompts)])
    found = [(row["arrival_time_ms"], row["reused_input_tokens"]) for row in rows_of(path).values()]
    assert found == [(0, 0), (1000, 48), (2000, 0)]
    assert load_scenario(path).origin == "llmservingsim trace; times in ns; prefixes shared by token ids"


def test_llmservingsim_sessions_wait_for_tools_and_reuse_output(tmp_path):
    turns = [call(range(40), 30, output_tok_ids=[*range(40, 70)], tool_duration_ns=250e6), call(range(90))]
    flat = {"input_toks": 9, "output_toks": 2, "arrival_time_ns": 0}
    path = written(tmp_path, [{"session_id": "s", "arrival_time_ns": 2e9, "sub_requests": turns}, flat])
    for flags, start in (({}, 2000), ({"trace_start_seconds": 1}, 0)):
        rows = rows_of(path, **flags)
        first, second = rows["request_1_0"], rows["request_1_1"]
        assert (first["arrival_time_ms"], second["reused_input_tokens"]) == (start, 64)
        assert second["arrival_time_ms"] == pytest.approx(first["last_token_ms"] + 250)


def test_llmservingsim_ids_must_match_the_length(tmp_path):
    path = written(tmp_path, [call(range(5), arrival_time_ns=0) | {"input_toks": 9}])
    assert ":1: input_tok_ids: has 5 ids, but `input_toks` is 9" in str(refusal(path))


@pytest.mark.parametrize("name", [None, "llmservingsim"])
def test_llmservingsim_statistics_are_replayed(tmp_path, name):
    rows = [
        {"request_id": f"b{n}", "input_toks": 9, "output_toks": 3, "queued_ts": 5 + n}
        | {"first_token_ts": 7, "last_token_ts": 8}
        for n in range(2)
    ]
    scenario = load_scenario(written(tmp_path, rows), trace_format=name)
    assert [(r.id, r.arrival_ms) for r in scenario.requests] == [("b0", 0), ("b1", 1000)]


def step(t, ids, **more):
    return {"t": t, "type": "n", "in": len(ids) * 64 + 20, "out": 4, "hash_ids": ids, **more}


def conversation(*steps, name="c", **more):
    return {"id": name, "models": ["m"], "block_size": 64, "requests": list(steps), **more}


def sub_agent(t, *steps, status="completed"):
    return {"t": t, "type": "subagent", "agent_id": "a", "status": status, "requests": list(steps)}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("origin", [0, 12], ids=["from the spawn", "from the start"])
def test_weka_sub_agents_start_after_their_parent_and_hold_it_up(saved, indent, origin):
    slow = sub_agent(12, step(origin, [7], api_time=1), step(origin + 31, [7, 8], think_time=30))
    steps = step(0, [1, 2], api_time=10), slow, sub_agent(12, step(origin, [9])), step(50, [1, 2, 3], think_time=1)
    rows = rows_of(saved(json.dumps(conversation(*steps, hash_id_scope="local"), indent=indent)))
    start, end = ({name: row[key] for name, row in rows.items()} for key in ("arrival_time_ms", "last_token_ms"))
    assert start["c/sub_1/0"] == start["c/sub_2/0"] == pytest.approx(end["c/0"] + 2000)
    assert start["c/sub_1/1"] == pytest.approx(end["c/sub_1/0"] + 30_000)
    assert start["c/1"] == end["c/sub_1/1"]
    # The last 20 tokens have no id, and are shared with nothing.
    assert rows["c/1"]["reused_input_tokens"] == 128


def test_weka_does_not_wait_for_an_agent_in_the_background(tmp_path):
    background = sub_agent(1, step(0, [7]), step(90, [7, 8]), status="async_launched")
    rows = rows_of(written(tmp_path, [conversation(step(0, [1]), background, step(5, [1, 2]))]))
    assert (rows["c/1"]["arrival_time_ms"], rows["c/sub_1/1"]["arrival_time_ms"]) == (5000, 91_000)


@pytest.mark.parametrize(
    ("scope", "reused"), [({}, [0, 0]), ({"hash_id_scope": "local"}, [64, 0]), ({"hash_id_scope": "global"}, [64, 64])]
)
def test_weka_ids_are_shared_within_their_scope(tmp_path, scope, reused):
    first = conversation(step(0, [1]), sub_agent(5, step(0, [1])), **scope)
    second = conversation(step(20, [1]), name="d", **scope)
    rows = rows_of([written(tmp_path, [first], "a.json"), written(tmp_path, [second], "b.json")])
    assert [rows[name]["reused_input_tokens"] for name in ("c/sub_1/0", "d/0")] == reused


def test_weka_without_sub_agents_runs_in_a_closed_loop(tmp_path):
    path = written(tmp_path, [conversation(step(0, [1]), step(9, [1, 2], think_time=2), name=name) for name in "cd"])
    rows = rows_of(path, replay_concurrency=1)
    assert rows["c/1"]["arrival_time_ms"] == pytest.approx(rows["c/0"]["last_token_ms"] + 2000)
    assert rows["d/0"]["arrival_time_ms"] == rows["c/1"]["last_token_ms"]


@pytest.mark.parametrize(
    "row",
    [
        {"arrival_time_ns": 0, "sub_requests": [call(range(40), 2, output_tok_ids=[40, 41]), call(range(90))]},
        conversation(step(0, [1]), sub_agent(1, step(0, [2])), step(3, [1, 3])),
    ],
    ids=["llmservingsim", "weka"],
)
def test_the_printed_spec_runs_alike(tmp_path, row):
    path = written(tmp_path, [row])
    assert rows_of(json.loads(json.dumps(self_contained(load_scenario(path))))) == rows_of(path)


def test_a_bad_weka_request_has_its_place(tmp_path):
    path = written(tmp_path, [conversation(step(0, [1]), sub_agent(1, step(0, [2], out="many")))])
    assert "requests[1].requests[0].out: must be a whole number" in str(refusal(path))


@pytest.mark.parametrize(
    ("axis", "flags", "cell"),
    [
        (["sglang", "vllm"], {}, "vllm"),
        (["sglang", "trtllm"], {}, "sglang"),
        (["vllm", "sglang"], {"extra_engine_args": {"engine_type": "sglang"}}, "sglang"),
    ],
)
def test_a_case_runs_in_the_cell_that_it_names(tmp_path, axis, flags, cell):
    case = {"description": "d", "axes": {"engine_type": axis}, "spec": spec(), "expect": {}}
    replay = harness.replay(written(tmp_path, [case], "a.case.yaml"), **flags)
    assert replay.summary["completed_requests"] == 1
    assert f"the case's cell {cell} (for another, set engine_type in --extra-engine-args)" in str(replay)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "data",
    [
        {"name": "app", "version": "1.0.0", "engine": "node"},
        {"engine": "node"},
        {"name": "app", "engine": {"type": "v8"}},
        {"requests": 12},
        {"requests": [{"url": "/a", "method": "GET"}]},
        {"hidden_size": 4096, "num_hidden_layers": 32},
        {"timestamp": 5, "level": "info"},
        {"benchmarks": [{"name": "sort", "stats": {}}]},
        {"metrics": {"loss": 1}},
        [{"id": "x", "conversations": []}],
        [1, 2],
        {},
    ],
)
def test_other_json_is_told_so(tmp_path, data, indent):
    (tmp_path / "f.json").write_text(json.dumps(data, indent=indent))
    message = str(refusal(tmp_path / "f.json"))
    assert all(part in message for part in ("neither a spec", "mooncake", "guidellm", "weka"))


def test_a_spec_without_its_topology_is_still_a_spec(tmp_path):
    assert "topology: required" in str(refusal(written(tmp_path, [{"requests": spec()["requests"]}], "f.json")))
