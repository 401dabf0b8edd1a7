"""`harness validate` on what the harness writes."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.cli import cli

V1 = Path(__file__).parents[1] / "compat" / "v1"


def validate(path):
    return CliRunner().invoke(cli, ["validate", str(path)])


@pytest.mark.parametrize(
    ("name", "kind", "old", "new", "message"),
    [
        (
            "report.json",
            "a summary",
            '"num_requests": 2',
            '"num_requests": "2"',
            ':2: num_requests: "2" is not of type',
        ),
        ("report.json", "a summary", '"report_version"', '"other"', "'report_version' is a required property"),
        ("report.json", "a summary", '"report_version": 1', '"report_version": 2', "not version 2; upgrade"),
        ("report.json", "a summary", "}", "", "not valid JSON"),
        ("rows.jsonl", "2 rows of a report", '"second"', "2", ":2: request_id: 2 is not of type 'string'"),
        ("rows.jsonl", "2 rows", '"session_id":null', '"session_id":2', ":1: session_id: 2 is not of type 'string'"),
        ("rows.jsonl", "2 rows", '"terminal_status"', '"other"', "'terminal_status' is a required property"),
        ("rows.jsonl", "2 rows", '"uuid"', '"other":1,"uuid"', "'other' was unexpected"),
        ("rows.jsonl", "2 rows", '"immediate"', '"late"', ":1: routing_history[0].outcome:"),
        ("rows.jsonl", "2 rows", '"report_version":1', '"report_version":2', "not version 2; upgrade"),
        ("events.jsonl", "an event log of", '"arrived",', '"came",', ":2: kind:"),
        ("artifacts.json", "worker artifacts", '"native"', '"late"', "kv_event_visibility:"),
        ("sweep.json", "sweep results", '"finished"', '"done"', "points[0].status:"),
        ("sweep.csv", "sweep results of", ",finished,", ",finished,,", ":2: this row does not have one cell"),
        ("timing.json", "a timing model", "3.94618", "-1", "pass_ms: must be at least 0"),
        ("calibration.json", "a calibration report", "3.94618", "-1", "timing_model.pass_ms:"),
        ("lifecycle.json", "lifecycle operations", '"version"', '"other"', "'version' is a required property"),
        ("placement-state.json", "a placement state", '"version": 1', '"version": 0', "version:"),
    ],
)
def test_a_stored_file_is_ok_and_a_damaged_one_is_not(tmp_path, name, kind, old, new, message):
    result = validate(V1 / name)
    assert (result.exit_code, result.stderr) == (0, "")
    assert f": ok, {kind}" in result.stdout
    (tmp_path / name).write_text((V1 / name).read_text().replace(old, new, 1))
    result = validate(tmp_path / name)
    assert result.exit_code == 2
    assert message in result.stderr


def test_what_a_replay_writes_today_is_ok(tmp_path):
    outputs = [f"--{name}={tmp_path / name}" for name in ("report-json", "report-jsonl", "events", "placement-state")]
    assert CliRunner().invoke(cli, ["replay", str(V1 / "spec.yaml"), *outputs]).exit_code == 0
    assert [validate(path).exit_code for path in tmp_path.iterdir()] == [0] * 4


def test_a_trace_that_mentions_a_key_of_a_report_is_a_trace(tmp_path):
    row = {"timestamp": 0, "input_length": 8, "output_length": 2, "hash_ids": [1], "note": {"report_version": 1}}
    (tmp_path / "t.jsonl").write_text(json.dumps(row) + "\n")
    assert ": ok, 1 request" in validate(tmp_path / "t.jsonl").stdout
