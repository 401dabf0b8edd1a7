"""No output replaces a file that the run read."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli

V1 = Path(__file__).parents[1] / "compat" / "v1"
ROW = {"timestamp": 0, "input_length": 8, "output_length": 2, "hash_ids": [1]}
TOPOLOGY = {"kind": "aggregated", "workers": {"initial_workers": 1}}
ROUTED = "--num-workers 2 --router-mode kv_router"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("timing.json", "profile.npz", "router-policy.yaml", "events.jsonl"):
        shutil.copy(V1 / name, name)
    documents = {
        "t.jsonl": ROW,
        "spec.yaml": {"topology": TOPOLOGY, "trace": {"path": "t.jsonl"}},
        "args.json": {"max_num_seqs": 4},
        "timed.json": {"timing_model": {"type": "linear_file", "path": "timing.json"}},
        "profiled.json": {"planner_profile_data": "profile.npz"},
        "router.json": {"router_temperature": 0.5},
        "planner.json": {"min_endpoint": 1},
    }
    for name, document in documents.items():
        Path(name).write_text(json.dumps(document) + "\n")
    Path("sim").write_text("#!/bin/sh\ntouch ran\n")
    Path("sim").chmod(0o755)
    os.symlink("t.jsonl", "soft")
    os.link("t.jsonl", "hard")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        *(f"replay spec.yaml --{output} t.jsonl" for output in ("events", "report-json", "report-jsonl")),
        "replay spec.yaml --events soft",
        "replay spec.yaml --events hard",
        "replay hard --events t.jsonl",
        "replay spec.yaml --report-json new.json --report-jsonl t.jsonl",
        "replay t.jsonl --extra-engine-args args.json --report-json args.json",
        "replay t.jsonl --extra-engine-args timed.json --report-json timing.json",
        "replay t.jsonl --extra-engine-args profiled.json --report-json profile.npz",
        "replay t.jsonl --planner-config planner.json --report-lifecycle planner.json",
        f"replay t.jsonl {ROUTED} --router-config router.json --placement-state router.json",
        f"replay t.jsonl {ROUTED} --router-policy-config router-policy.yaml --events router-policy.yaml",
        "replay t.jsonl --target command:./sim --events sim",
        "replay t.jsonl --target 'command:sh sim' --events sim",
        "replay t.jsonl --target 'command:./sim --config=args.json' --events args.json",
        "replay t.jsonl --target \"command:sh -c './sim; cat events.jsonl'\" --events events.jsonl",
        "artifacts spec.yaml -o t.jsonl",
        "artifacts t.jsonl --extra-engine-args args.json -o args.json",
        "sweep spec.yaml --vary num-workers=1,2 --journal . --report-csv hard",
        "sweep t.jsonl --vary num-workers=1,2 --journal . --extra-engine-args args.json --report-json args.json",
        "calibrate events.jsonl --extra-engine-args args.json -o args.json",
    ],
)
def test_an_output_that_is_an_input_is_refused_before_any_work(line):
    before = contents()
    result = CliRunner().invoke(cli, line)
    assert result.exit_code == 2
    assert "overwrite" in result.stderr
    assert contents() == before


@pytest.mark.parametrize("redirected", ["- --events t.jsonl < t.jsonl", "spec.yaml --events - >> t.jsonl"])
def test_a_redirected_stream_is_the_file_too(redirected):
    before = contents()
    result = subprocess.run(f"{sys.executable} -m harness replay {redirected}", shell=True, capture_output=True)
    assert (result.returncode, contents()) == (2, before)
    assert b"overwrite" in result.stderr


def test_one_command_may_replace_what_another_read():
    for line in ("check events.jsonl", "replay spec.yaml --events events.jsonl") * 2:
        assert CliRunner().invoke(cli, line).exit_code == 0


def test_the_api_keeps_the_inputs_of_a_run():
    before = contents()
    artifacts = harness.worker_artifacts("spec.yaml")
    log = harness.replay("t.jsonl", extra_engine_args="args.json").log
    with pytest.raises(harness.InputError, match="overwrite"):
        artifacts.write("spec.yaml")
    with pytest.raises(harness.InputError, match="overwrite"):
        harness.write_log(log, "args.json")
    assert contents() == before


def test_a_long_lived_process_may_replace_what_its_latest_run_did_not_read():
    harness.replay("t.jsonl", extra_engine_args="args.json")
    log = harness.replay("t.jsonl").log
    harness.read_log("events.jsonl")
    for path in ("args.json", "events.jsonl"):
        harness.write_log(log, path)
        assert harness.read_log(path).events == log.events
