import json
from pathlib import Path

import pytest

from harness.errors import InputError
from harness.tools.calibrate.recording import read_runs
from harness.tools.calibrate.run import calibrate
from tests.unit.calibrate.support import written

SAMPLES = Path(__file__).parent / "samples"
BENCH = json.loads((SAMPLES / "vllm-bench-detailed.json").read_text())
ROW = {"request_id": "a", "input_toks": 9, "output_toks": 3, "queued_ts": 5, "first_token_ts": 6, "last_token_ts": 8}


def table(path):
    recording = read_runs(path)[0]
    return recording.left_out, [
        (r.id, r.input_length, r.output_length, *(round(ms, 6) for ms in (r.arrival_ms, r.ttft_ms, r.e2e_ms)))
        for r in recording.requests
    ]


def test_aiperf():
    assert table(SAMPLES / "aiperf-profile-export.jsonl") == (
        {"warm-up": 1, "canceled": 1},
        [("req-1-0", 550, 5, 0, 44.8, 69.8), ("req-2-0", 300, 1, 20, 31.5, 31.5), ("req-1-1", 640, 4, 400, 27.3, 46)],
    )


@pytest.mark.parametrize("indent", [None, 2])
def test_vllm_bench(tmp_path, indent):
    (tmp_path / "run").write_text(json.dumps(BENCH | {"burstiness": float("inf")}, indent=indent))
    assert table(tmp_path / "run") == (
        {"failed": 1},
        [("0", 512, 5, 0, 45.2, 88.8), ("1", 256, 1, 0.7, 44.9, 44.9), ("3", 382, 5, 49.1, 38.4, 63.2)],
    )


def test_vllm_statistics(tmp_path):
    rows = [ROW, ROW | {"request_id": 7, "queued_ts": 4.5}, ROW | {"request_id": "b", "last_token_ts": None}]
    assert table(written(tmp_path / "run", rows)) == (
        {"unfinished": 1},
        [("7", 9, 3, 0, 1500, 3500), ("a", 9, 3, 500, 1000, 3000)],
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "the file is empty"),
        ([{"timestamp": 0, "input_length": 5, "output_length": 5}], "not a recorded run"),
        ([{"request_latency": {"avg": 3}}], "AIPerf's summary"),
        ([{"num_prompts": 4, "completed": 4}], "--save-detailed"),
        ([BENCH, BENCH], "several runs"),
        ([BENCH | {"ttfts": [0.1]}], "ttfts: has 1 entries"),
        ([ROW, ROW], 'run:2: the request "a" is here twice'),
        ([ROW, ROW | {"input_toks": "many"}], "run:2: input_toks: must be a whole number"),
        ([ROW | {"last_token_ts": 5.5}], "run:1: last_token_ts: is before `first_token_ts`"),
        ([{"metadata": {"request_start_ns": 1}, "metrics": {}}], "0 completed; 1 without token counts"),
        ([ROW], "none can be held out"),
    ],
)
def test_bad_recordings_are_explained(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        calibrate(written(tmp_path / "run", rows))
