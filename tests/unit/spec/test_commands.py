import json
import re

from click.testing import CliRunner

from harness.cli import cli
from harness.schemas import NAMES, file_name, schema_text
from tests.unit.spec.support import spec

CASE = f"description: d\nspec: {json.dumps(spec())}\nexpect:\n  requests: [{{id: a, status: completed}}]\n"


def run(*arguments, stdin=None):
    return CliRunner().invoke(cli, arguments, input=stdin, catch_exceptions=False)


def test_validate_reports_every_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "bad.yaml": "requests: []\ntopology:\n  kind: aggregated\n  workers: {initial_workers: 0}\n",
        "good.case.yaml": CASE,
        "LOUD.CASE.YML": CASE.replace("spec", "Spec").replace("status", "STATUS"),
        "KNOWN.YAML": "Version: 1\nDivergences: []",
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
        "LOUD.CASE.YML: ok, 1 cell",
        "KNOWN.YAML: ok, 0 known divergences",
        "bad.case.yaml: invalid",
        "good.jsonl: ok, 1 request; mooncake trace; times in ms; blocks of 512 tokens",
    ]
    assert "error: bad.yaml:4: topology.workers.initial_workers: must be at least 1, not 0" in result.stderr
    assert "error: bad.case.yaml:4: expect.requests[0].status: must be" in result.stderr


def test_a_folder_stands_for_its_cases_and_one_without_any_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("fixtures/deep", "empty"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "fixtures/deep/a.case.yaml").write_text(CASE)
    (tmp_path / "fixtures/users.yaml").write_text("not: ours")
    result = run("validate", "fixtures", "empty")
    assert (result.exit_code, result.stdout) == (2, "fixtures/deep/a.case.yaml: ok, 1 cell\nempty: invalid\n")
    assert "empty: this folder has no case" in result.stderr


def test_a_spec_with_its_keys_in_capitals_is_the_same_spec():
    clean = json.dumps(spec(max_in_flight=1, engine={"rank": {"block_size": 4}}))
    loud = re.sub(r'"\w+":', lambda key: key[0].upper(), clean)
    first, second = (run("replay", "-", "--print-spec", stdin=text) for text in (clean, loud))
    assert (second.exit_code, second.output) == (0, first.output)


def test_a_case_under_another_name_is_recognised():
    assert "ok, 1 request; the case's cell vllm" in run("validate", "-", stdin=CASE).stdout


def test_a_warning_is_not_a_failure():
    result = run("validate", "-", stdin=json.dumps(spec(owner=1)))
    assert (result.exit_code, result.stdout) == (0, "<stdin>: ok, 1 request\n")
    assert result.stderr.startswith("warning: <stdin>:1: owner: unknown key")


def test_schema_prints_one_or_writes_all(tmp_path):
    assert run("schema").stdout == schema_text("spec")
    assert run("schema", "case").stdout == schema_text("case")
    assert run("schema", "--output-dir", str(tmp_path)).exit_code == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {file_name(n): schema_text(n) for n in NAMES}


def test_a_trace_without_start_times_is_valid_but_a_spec_must_limit_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"num_turns": 0, "input_prompt_length": 4, "final_assistant_response_length": 1}
    row |= {"assistant_response_length": [], "tool_call_output_length": [], "tool_call_latency": []}
    (tmp_path / "agents.jsonl").write_text(json.dumps(row))
    (tmp_path / "spec.json").write_text(json.dumps({"topology": spec()["topology"], "trace": {"path": "agents.jsonl"}}))
    result = run("validate", "agents.jsonl")
    assert result.exit_code == 0
    assert result.stdout == "agents.jsonl: ok, 1 request; applied_compute_agentic trace; blocks of 512 tokens\n"
    assert "--replay-concurrency" in result.stderr
    assert run("validate", "spec.json").exit_code == 2


def test_a_hash_id_that_a_float_may_have_rounded_is_refused():
    def validated(hash_id):
        request = {"id": "a", "arrival_time_ms": 0, "input_tokens": 4, "output_tokens": 1, "hash_ids": [hash_id]}
        return run("validate", "-", stdin=json.dumps(spec() | {"requests": [request]}))

    assert [validated(hash_id).exit_code for hash_id in (8.0, 2**60 + 1, 2.0**60)] == [0, 0, 2]
    assert "requests[0].hash_ids[0]: must be written without a point" in validated(2.0**60).stderr


def test_options_that_a_plain_offline_run_ignores_draw_warnings(tmp_path):
    options = {"--report-lifecycle": str(tmp_path / "out.json"), "--target-python": "python", "--target-timeout": "3"}
    result = run("replay", "-", *(word for option in options.items() for word in option), stdin=json.dumps(spec()))
    assert result.exit_code == 0
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == list(options)
