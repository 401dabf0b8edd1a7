"""A sweep says what its answer rests on."""

import json

import pytest

import harness
from tests.integration.sweep.support import invoke, report

pytestmark = pytest.mark.usefixtures("runs")


def test_it_says_how_it_read_the_trace_also_from_the_journal(trace):
    how = str(harness.replay(trace, max_requests=11)).partition("Workload    ")[2].splitlines()[0]
    for _ in range(2):
        first = invoke(trace, "--vary", "num-workers=1,2", "--max-requests", 11).stdout.splitlines()[0]
        assert first == f"Workload    11 requests that arrive over 0.100 s; {how}"
    assert "times in ms" in how
    assert "--max-requests" in how


def test_each_load_is_described(trace):
    lines = invoke(trace, "--vary", "arrival-speedup-ratio=1,10", "--vary", "num-workers=1,2").stdout.splitlines()
    assert [line.partition(";")[0] for line in lines if line.startswith("Workload")] == [
        "Workload    arrival-speedup-ratio=1: 24 requests that arrive over 0.230 s",
        "Workload    arrival-speedup-ratio=10: 24 requests that arrive over 0.023 s",
    ]
    assert "24 requests, at most 3 in flight" in report(trace, "--replay-concurrency", 3)[1]["points"][0]["workload"]


def test_it_says_where_a_time_limit_stopped_it(trace):
    sweep = (trace, "--vary", "max-sim-time-seconds=0.1,1000")
    assert "Time limit  stopped 1 of 2 points at 0.1 s" in invoke(*sweep).stdout
    assert [point["stopped_at_ms"] for point in report(*sweep)[1]["points"]] == [100, None]
    cut = invoke(trace, "--max-sim-time-seconds", 0.1, "--vary", "num-workers=24", "--sla-ttft-ms", 1e6)
    assert (cut.exit_code, "Not tried" in cut.stdout) == (1, False)


@pytest.mark.parametrize(
    ("workers", "untried"),
    [
        ("1..4", []),
        ("8,16", ["num-workers=1..7"]),
        ("1,2,8", ["num-workers=3..7"]),
        ("2,4", ["num-workers=3"]),
        ("1,2", ["num-workers above 2"]),
    ],
)
def test_it_says_where_the_grid_stops(trace, workers, untried):
    bound = harness.replay(trace, num_workers=3).summary["p99_ttft_ms"]
    sweep = (trace, "--vary", f"num-workers={workers}", "--vary", "max_num_seqs=256", "--sla-ttft-ms", bound)
    assert report(*sweep)[1]["answers"][0]["untried"] == untried
    assert invoke(*sweep).stdout.partition("Not tried: ")[2] == "".join(f"{text}.\n" for text in untried)


def test_a_latency_without_samples_is_null_and_breaks_no_bound(tmp_path):
    rows = [{"timestamp": 0, "input_length": n, "output_length": 1, "hash_ids": [n]} for n in (8, 9, 10, 500)]
    (trace := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sweep = (trace, "--vary", "max_model_len=100,1000", "--sla-itl-ms", 5, "--max-lost", 0.5)
    points = report(*sweep)[1]["points"]
    assert [(p["lost_requests"], p["percentile_tpot_ms"], p["meets_sla"]) for p in points] == [
        (1, None, True),
        (0, None, True),
    ]
    assert "p99 TPOT has no samples" in invoke(*sweep).stdout
