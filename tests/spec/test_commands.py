import json

from click.testing import CliRunner

from harness.cli import cli
from harness.schemas import NAMES, file_name, schema_text
from tests.spec.support import spec

CASE = f"description: d\nspec: {json.dumps(spec())}\nexpect:\n  requests: [{{id: a, status: completed}}]\n"


def run(*arguments, stdin=None):
    return CliRunner().invoke(cli, arguments, input=stdin, catch_exceptions=False)


def test_validate_reports_every_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "bad.yaml": "requests: []\ntopology:\n  kind: aggregated\n  workers: {initial_workers: 0}\n",
        "good.case.yaml": CASE,
        "bad.case.yaml": CASE.replace("completed", "done"),
        "good.jsonl": '{"timestamp": 0, "output_length": 1, "hash_ids": [1]}\n',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = run("validate", *files)
    assert result.exit_code == 2
    assert result.stdout.splitlines() == [
        "bad.yaml: invalid",
        "good.case.yaml: ok, 1 cell",
        "bad.case.yaml: invalid",
        "good.jsonl: ok, 1 request",
    ]
    assert "error: bad.yaml:4: topology.workers.initial_workers: must be at least 1, not 0" in result.stderr
    assert "error: bad.case.yaml:4: expect.requests[0].status: must be" in result.stderr


def test_a_warning_is_not_a_failure():
    result = run("validate", "-", stdin=json.dumps(spec(max_inflight=1)))
    assert (result.exit_code, result.stdout) == (0, "<stdin>: ok, 1 request\n")
    assert result.stderr.startswith("warning: <stdin>:1: max_inflight: unknown key")


def test_schema_prints_one_or_writes_all(tmp_path):
    assert run("schema").stdout == schema_text("spec")
    assert run("schema", "case").stdout == schema_text("case")
    assert run("schema", "--output-dir", str(tmp_path)).exit_code == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {file_name(n): schema_text(n) for n in NAMES}
