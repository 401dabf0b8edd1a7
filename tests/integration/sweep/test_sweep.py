import csv
import io
import json
import os
from pathlib import Path

import pytest

import harness
from tests.builders import DYNAMO
from tests.integration.sweep.support import invoke, report, spec_with_files, write_trace

pytestmark = pytest.mark.usefixtures("runs")

EXAMPLES = Path(__file__).parents[3] / "examples"
SIDES = ("--prefill-engine-args", "{}", "--decode-engine-args", "{}")
SHORT_CONTEXT = ("--vary", "max_model_len=1000,50000")


def assert_equals_replay(point, source, **flags):
    summary = harness.replay(source, **flags).summary
    assert point["summary"] == {key: summary[key] for key in point["summary"]}
    figures = [point[f"percentile_{name}_ms"] for name in ("ttft", "tpot", "e2e")]
    assert figures == [summary[f"p99_{name}_ms"] for name in ("ttft", "tpot", "e2e_latency")]


def test_each_point_equals_its_replay_and_a_varied_field_goes_over_a_flag(trace):
    flag = ("--extra-engine-args", '{"max_num_seqs": 7, "speedup_ratio": 2}')
    status, found = report(trace, *flag, "--vary", "num-workers=1,3", "--vary", "max_num_seqs=1,4")
    assert status == 0
    assert [tuple(point["settings"].values()) for point in found["points"]] == [(1, 1), (1, 4), (3, 1), (3, 4)]
    for point in found["points"]:
        workers, seqs = point["settings"].values()
        assert_equals_replay(
            point, trace, num_workers=workers, extra_engine_args={"max_num_seqs": seqs, "speedup_ratio": 2}
        )


def test_a_trace_may_come_through_a_pipe(trace):
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as stream:
        stream.write(trace.read_text())
        stream.close()
        _, found = report(f"/dev/fd/{reading}", "--vary", "num-workers=1,2")
    assert_equals_replay(found["points"][1], trace, num_workers=2)


def test_listed_requests_and_synthetic_ones():
    _, found = report(EXAMPLES / "handoff.yaml", "--vary", "topology.decode.initial_workers=2", "--max-requests", 2)
    assert_equals_replay(found["points"][0], EXAMPLES / "handoff.yaml", num_decode_workers=2, max_requests=2)
    _, found = report("--input-tokens", 90, "--output-tokens", 4, "--request-count", 9, "--vary", "request-rate=50")
    assert_equals_replay(found["points"][0], None, input_tokens=90, output_tokens=4, request_count=9, request_rate=50)


def test_an_engine_field_reaches_both_pools_and_a_pools_field_keeps_the_rest(trace):
    _, found = report(trace, *SIDES, "--vary", "speedup_ratio=3", "--vary", "engine.decode.tensor_parallel_size=4")
    fast = {"speedup_ratio": 3}
    assert_equals_replay(
        found["points"][0], trace, prefill_engine_args=fast, decode_engine_args=fast | {"aic_tp_size": 4}
    )
    assert found["points"][0]["gpus"] == 5


def test_the_cheapest_is_the_fewest_gpus_that_meet_the_bound(trace):
    bound = harness.replay(trace, num_workers=3).summary["p90_ttft_ms"]
    sweep = (trace, "--vary", "num-workers=6,4,3,2,1", "--percentile", 90, "--sla-ttft-ms")
    status, found = report(*sweep, bound)
    assert (status, found["answers"][0]["settings"]) == (0, {"num-workers": 3})
    assert [point["meets_sla"] for point in found["points"]] == [True, True, True, False, False]
    assert report(*sweep, bound * 0.999)[1]["answers"][0]["settings"] == {"num-workers": 4}


def test_when_none_can_it_names_the_closest(trace):
    result = invoke(trace, "--vary", "num-workers=1,4,2", "--sla-ttft-ms", 1)
    best = harness.replay(trace, num_workers=4).summary["p99_ttft_ms"]
    assert result.exit_code == 1
    assert "No configuration has p99 TTFT <= 1 ms. The closest:\n  num-workers=4: 4 GPUs" in result.stdout
    assert result.stdout.endswith(f"p99 TTFT {best:,.1f} ms\n  Not tried: num-workers above 4.\n")


def test_attainment_is_the_share_within_all_bounds(trace):
    bounds = {"sla_ttft_ms": harness.replay(trace, num_workers=2).summary["median_ttft_ms"]}
    share = harness.replay(trace, num_workers=2, **bounds).summary["goodput_completed_requests"] / 24
    sweep = (trace, "--vary", "num-workers=2", "--sla-ttft-ms", bounds["sla_ttft_ms"], "--attainment")
    assert [report(*sweep, wanted)[0] for wanted in (share, share + 0.01)] == [0, 1]


@pytest.mark.parametrize("bound", ["--sla-ttft-ms", "--sla-e2e-ms"])
def test_a_request_for_no_token_keeps_every_bound(tmp_path, bound):
    rows = [{"timestamp": 0, "input_length": 8, "output_length": length, "hash_ids": [length]} for length in (0, 2)]
    (trace := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, found = report(trace, "--vary", "num-workers=1", bound, 1e6, "--attainment", 1)
    assert (status, found["points"][0]["attainment"]) == (0, 1)


def test_gpu_hours_can_choose_otherwise_than_gpus(trace):
    small, large = {"speedup_ratio": 0.1}, {"aic_tp_size": 2}
    sweep = (trace, "--vary", f"extra-engine-args={json.dumps([small, large])}", "--sla-e2e-ms", 1e9, "--cost")
    assert [report(*sweep, cost)[1]["answers"][0]["point"] for cost in ("gpus", "gpu-hours")] == [0, 1]


def test_a_fleet_that_scales_costs_its_most_gpus(trace):
    steps = [{"at_ms": 1, "target_decode": 3}, {"at_ms": 100, "target_decode": 1}]
    scaling = {"provider": "scripted", "config": {"steps": steps}}
    _, found = report(trace, "--vary", f"adapters.scaling={json.dumps(scaling)}")
    assert found["points"][0]["gpus"] == 3


def test_each_load_has_its_own_answer(trace):
    _, found = report(
        trace, "--vary", "arrival-speedup-ratio=0.01,1", "--vary", "num-workers=1,24", "--sla-ttft-ms", 200
    )
    assert [(*answer["demand"].values(), answer["settings"]["num-workers"]) for answer in found["answers"]] == [
        (0.01, 1),
        (1, 24),
    ]


@pytest.mark.parametrize("length", [9000, 995], ids=["rejected", "cut-short"])
def test_a_point_that_loses_requests_does_not_win(tmp_path, length):
    sweep = (write_trace(tmp_path / "t.jsonl", [100] * 9 + [length]), *SHORT_CONTEXT, "--sla-ttft-ms", 1e6)
    _, found = report(*sweep, "--percentile", 50)
    assert [(p["lost_requests"], p["attainment"], p["meets_sla"]) for p in found["points"]] == [
        (1, 0.9, False),
        (0, 1, True),
    ]
    assert report(*sweep, "--percentile", 50, "--max-lost", 0.1)[1]["points"][0]["meets_sla"]
    lossy = report(*sweep, "--max-lost", 0.1)[1]["points"][0]
    assert (lossy["percentile_ttft_ms"], lossy["meets_sla"]) == (None, False)


def test_requests_beyond_a_time_limit_are_lost(trace):
    status, found = report(trace, "--max-sim-time-seconds", 0.001, "--sla-ttft-ms", 1e6, "--max-lost", 1)
    assert (status, found["points"][0]["lost_requests"]) == (1, 24)


def test_the_journal_goes_by_content_settings_and_version(tmp_path, runs, monkeypatch):
    spec = spec_with_files(tmp_path / "first")

    def newly_run(*more):
        runs.clear()
        assert report(spec, "--vary", "num-workers=2,3", *more)[0] == 0
        return len(runs)

    _, first = report(spec, "--vary", "num-workers=2")
    assert_equals_replay(first["points"][0], spec, num_workers=2)
    assert [newly_run(), newly_run(), newly_run("--fresh"), newly_run("--max-requests", 3)] == [1, 0, 2, 2]
    assert report(spec, "--vary", "num-workers=2")[1] == first
    spec = spec.parent.rename(tmp_path / "moved") / spec.name
    assert newly_run() == 0
    for name, old, new in (("trace.jsonl", "400", "401"), ("timing.json", "5", "6"), ("queues.yaml", "only", "sole")):
        (spec.parent / name).write_text((spec.parent / name).read_text().replace(old, new))
        assert newly_run() == 2
    for damage in (lambda text: text[:99], lambda text: text.replace('"version": 1', '"version": 2')):
        for entry in (tmp_path / "cache" / "sweeps").iterdir():
            entry.write_text(damage(entry.read_text()))
        assert newly_run() == 2
    monkeypatch.setattr("harness.tools.sweep.running.source_version", lambda: "another")
    assert newly_run() == 2


def test_an_invalid_point_names_its_cause_and_the_rest_run(tmp_path, trace):
    (tmp_path / "broken.jsonl").write_text(trace.read_text() + "{\n")
    status, found = report(trace, "--vary", "trace.path=broken.jsonl,gone.jsonl,trace.jsonl")
    broken, gone, sound = found["points"]
    assert (status, sound["status"]) == (2, "finished")
    assert broken["error"].startswith("broken.jsonl:25:")
    assert gone["error"].startswith("--vary: trace.path: cannot read gone.jsonl")


@pytest.mark.parametrize(
    ("workers", "routers", "ttft_ms", "status"),
    [
        ("1,2", "round_robin,kv_router", 10_000, 0),
        ("1,2", "kv_router", 10_000, 0),
        ("1,2", "kv_router", 1, 1),
        ("1,2", "kv_router,misspelled", 10_000, 2),
        ("1", "kv_router", 10_000, 2),
    ],
)
def test_the_kv_router_on_one_worker_does_not_fail_a_grid(trace, workers, routers, ttft_ms, status):
    axes = "--vary", f"num-workers={workers}", "--vary", f"router-mode={routers}"
    result = invoke(trace, *axes, "--sla-ttft-ms", ttft_ms)
    assert result.exit_code == status
    assert "the KV router needs a choice" in result.output


def test_a_rule_that_a_point_breaks_has_its_file_and_line(tmp_path):
    lines = [
        "topology: {kind: aggregated, workers: {initial_workers: 1}}",
        "engine:",
        "  rank: {async_scheduling: true}",
    ]
    (tmp_path / "spec.yaml").write_text("\n".join([*lines, f"trace: {{path: {EXAMPLES / 'chat.jsonl'}}}"]))
    _, found = report("spec.yaml", "--vary", "backend=trtllm,vllm")
    assert found["points"][0]["error"].startswith("spec.yaml:3: engine.rank.async_scheduling:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary", "topology.workers.initial_worker=1,2"], "did you mean `initial_workers`"),
        (["--vary", "num-workers=[1e999, 2]"], "too large"),
        (["--vary", "engine=3", "--vary", "max_num_seqs=1"], "engine: must be an object"),
        (["--vary", "engine.prefill.dp_size=0", "--vary", "engine.prefill.rank.block_size=4"], "dp_size: must be"),
        (["--vary", "faults[3].kind=cancel"], "no such field"),
        (["--vary", "num-workers=1,2", "--num-workers", "2"], "is given as a flag too"),
        ([f"--rules={DYNAMO}", "--vary", "tensor_parallel_size=1,2"], "only the number of GPUs"),
        ([*SIDES, f"--rules={DYNAMO}", "--vary=engine.decode.tensor_parallel_size=1,2"], "number of GPUs"),
        ([f"--rules={DYNAMO}", "--vary", 'extra-engine-args=[{}, {"aic_tp_size": 2}]'], "only the number of GPUs"),
        (["--attainment", "0.9"], "need an SLA"),
        (["--attainment", "95"], "must be from 0.01 to 1"),
        (["--percentile", "nan"], "must be from 1 to 100"),
        (["--report-csv", "trace.jsonl"], "named twice"),
        (["--journal", "trace.jsonl"], "cannot keep the journal here"),
        (["--cluster", ":8786"], "needs a host and a port"),
        (["--cluster", "127.0.0.1:1", "--jobs", "2"], "--jobs counts local processes"),
    ],
)
def test_bad_input_runs_nothing(trace, runs, arguments, message):
    result = invoke(trace, *arguments)
    assert (result.exit_code, runs) == (2, [])
    assert message in result.stderr


def test_text_stays_text_and_numbers_stay_numbers(trace):
    names = ["=1+1", " @SUM(A1)", "-x", "\t+y", 'a,"b"\n\x1b[2J', -1]
    result = invoke(
        trace,
        "--router-mode",
        "kv_router",
        "--num-workers",
        2,
        "--vary",
        f"model-name={json.dumps(names)}",
        "--report-csv",
        "-",
    )
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["model-name"] for row in rows] == ["'=1+1", "' @SUM(A1)", "'-x", "\\t+y", 'a,"b"\\n\\x1b[2J', "-1"]
    assert (
        float(rows[0]["p99_ttft_ms"])
        == harness.replay(trace, router_mode="kv_router", num_workers=2).summary["p99_ttft_ms"]
    )
    assert rows[-1]["error"].startswith("'--model-name")
    assert "\x1b" not in result.stderr


def test_it_says_when_an_answer_is_not_about_the_users_gpus(trace, tmp_path):
    assert "name yours with --model and --gpu" in invoke(trace, "--vary", "num-workers=2", "--sla-ttft-ms", 9000).stdout
    fitted = invoke(spec_with_files(tmp_path / "fitted"), "--vary", "num-workers=2", "--sla-ttft-ms", 9000)
    assert (fitted.exit_code, "default model" in fitted.output, "warning" in fitted.stderr) == (0, False, False)
