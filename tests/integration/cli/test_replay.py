import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.cli import output as progress
from tests.builders import disaggregated

SPEC = disaggregated([(0, 8, 3, [1, 2]), (0, 9, 9, [1, 2, 3]), (4, 30, 2)], workers=(2, 2), num_gpu_blocks=9)
SPEC["capture"] = {"tokens": True, "blocks": True}


@pytest.fixture(autouse=True)
def _spec_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))


def replay(*arguments, **options):
    return CliRunner().invoke(cli, ["replay", *arguments], catch_exceptions=False, **options)


def test_it_prints_the_summary_and_writes_the_files(tmp_path):
    result = replay("spec.json", "--report-json", "s.json", "--report-jsonl", "out/r.jsonl", "--events", "e.jsonl")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "3 of 3 completed" in result.stdout
    assert json.loads((tmp_path / "s.json").read_text())["total_output_tokens"] == 14
    written = [json.loads(line) for line in (tmp_path / "out/r.jsonl").read_text().splitlines()]
    assert written == list(harness.replay(SPEC).rows())
    assert harness.check("e.jsonl").ok


def test_a_printed_spec_replays_from_standard_input_to_the_same_log(tmp_path):
    rows = [{"timestamp": 7 + t / 3, "input_length": 600, "output_length": 5, "hash_ids": [1, t]} for t in range(2, 9)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["trace.jsonl", "--num-workers", "2", "--arrival-speedup-ratio", "0.01"]
    piped = replay("-", "--events", "-", input=replay(*flags, "--print-spec").stdout)
    assert piped.stdout == replay(*flags, "--events", "-").stdout
    assert piped.stdout.count('"terminal"') > 7
    assert "7 of 7 completed" in piped.stderr


def test_the_log_is_the_same_under_every_hash_seed():
    command = [sys.executable, "-m", "harness", "replay", "spec.json", "--events", "-"]
    runs = [subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONHASHSEED": s}) for s in "12"]
    assert b"kv_stored" in runs[0].stdout
    assert runs[0].stdout == runs[1].stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.yaml"], "missing.yaml"),
        (["spec.json", "--events", "spec.json"], "overwrite"),
        (["spec.json", "--report-json", "-", "--events", "-"], "overwrite"),
        (["spec.json", "--report-json", "spec.json/inside"], "cannot write"),
        (["spec.json", "--target", "liv"], "Did you mean 'live'"),
    ],
)
def test_bad_input_is_exit_2_and_loses_nothing(arguments, words, tmp_path):
    result = replay(*arguments)
    assert result.exit_code == 2
    assert words in result.stderr
    assert json.loads((tmp_path / "spec.json").read_text()) == SPEC


def test_an_interrupted_write_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupted(result):
        yield b'{"request_id":"r0"}\n'
        raise KeyboardInterrupt

    (tmp_path / "r.jsonl").write_text("old")
    monkeypatch.setattr("harness.api.json_lines", interrupted)
    assert replay("spec.json", "--report-jsonl", "r.jsonl").exit_code == 130
    assert (tmp_path / "r.jsonl").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.jsonl", "spec.json"]


def test_a_long_run_shows_progress(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    result = replay("-", input=json.dumps(disaggregated([(0, 4, 1)] * 512)))
    assert "256 of 512 requests (50%)" in result.stderr


def test_every_exported_name_exists():
    assert [getattr(harness, name).__name__ for name in harness.__all__] == harness.__all__


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--block-size", "16"], """--extra-engine-args '{"block_size": ...}'"""),
        (["--data-parallel-size=2"], """--extra-engine-args '{"dp_size": ...}'"""),
        (["--decode-engine-args", '{"data_parallel_size": 2}'], "did you mean `dp_size`?"),
        (["--api-key", "secret"], "HARNESS_API_KEY"),
        (["--trace-size", "1"], "--trace-block-size"),
        (["--target", "localhost:8000"], "Did you mean 'http://localhost:8000'?"),
        (["--target", "node spec.json"], "Did you mean 'command:node spec.json'?"),
    ],
)
def test_a_habit_from_another_tool_is_told_the_way_here(arguments, advice):
    result = replay("spec.json", *arguments)
    assert result.exit_code == 2
    assert advice in result.stderr
    assert "--aic" not in result.stderr
