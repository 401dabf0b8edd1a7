import csv
import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.conformance.cases import load_cells
from harness.conformance.golden import golden_text, match_golden
from harness.schemas import schema
from harness.spec.known import load_known
from harness.targets.registry import find_target
from harness.tools.sweep.running import Journal
from tests.builders import DYNAMO, aggregated
from tests.oracles.parity.support import within_range

V1 = Path(__file__).with_name("v1")
RECORDING = V1.parents[2] / "unit/calibrate/samples/aiperf-profile-export.jsonl"


def load(path):
    text = path.read_text()
    if path.suffix == ".csv":
        return list(csv.DictReader(text.splitlines()))
    return list(map(json.loads, text.splitlines())) if path.suffix == ".jsonl" else json.loads(text)


def run(*words):
    return CliRunner().invoke(cli, list(map(str, words)))


def timed_by(kind, path):
    """When the two tokens of a 100-token prompt come."""
    spec = aggregated([(0, 100, 2)], num_gpu_blocks=64, timing_model={"type": kind, "path": str(path)})
    [row] = harness.replay(spec).rows()
    return row["first_token_ms"], row["last_token_ms"]


def test_spec():
    replay = harness.replay(V1 / "spec.yaml", rules=DYNAMO)
    rows = [(r["request_id"], r["ttft_ms"], r["reused_input_tokens"], r["transfer_tokens"]) for r in replay.rows()]
    assert rows == [("first", 22, 0, 8), ("second", 26, 8, 12)]
    assert replay.summary["goodput_completed_requests"] == 2
    assert replay.warnings == []


def test_event_log():
    log = harness.read_log(V1 / "events.jsonl")
    assert [log.header, *log.events] == load(V1 / "events.jsonl")
    assert [(e["request"], e["t_ms"]) for e in log.events if e["kind"] == "terminal"] == [
        ("first", 24),
        ("second", 130),
    ]
    assert harness.check(log)
    assert harness.diff(log, harness.replay(V1 / "spec.yaml", rules=DYNAMO).log, level="exact")


def test_case_and_golden(tmp_path):
    # Stored under other names, so that `--snapshot-update` cannot find them.
    (tmp_path / "golden").mkdir()
    shutil.copy(V1 / "golden.jsonl", tmp_path / "golden/stored.vllm.jsonl")
    [cell] = load_cells(shutil.copy(V1 / "case.yaml", tmp_path / "stored.case.yaml"))
    assert (cell.id, len(cell.expectations)) == ("stored.vllm", 5)
    assert [request.id for request in cell.scenario.requests] == ["cold", "warm"]
    log = find_target("offline").run(cell.scenario)
    assert match_golden(str(V1 / "golden.jsonl"), golden_text(log)).mismatch is None


def test_known_divergences():
    [entry] = load_known(V1 / "known.yaml").values()
    assert entry.is_about("command:./simulator")
    assert entry.lists("engine/eviction.vllm")
    assert (entry.rules, entry.message_contains) == (["exact", "expect"], "kv_removed")
    assert entry.reason == "Our cache evicts the newest block first."


def test_router_policy_file():
    spec = json.loads(run("replay", V1 / "scaled.yaml", "--print-spec").stdout)
    queues = spec["adapters"]["placement"]["config"]["router_policy_config"]
    assert [(bucket["bucket"], bucket["min_tokens"]) for bucket in queues["uncached_isl_buckets"]] == [
        ("short", 0),
        ("long", 64),
    ]
    quick, bulk = queues["policy_classes"]
    assert (quick["name"], quick["quantum"], quick["prefill_busy_threshold"]) == ("quick", 300, 128)
    assert (bulk["name"], bulk["quantum"], bulk["queue_policy"]) == ("bulk", 100, "wspt")


def test_fitted_model():
    # 3.94618 a pass, 0.0451053 a prompt token, 0.797802 a decoding request, 0.00218328 a token of context.
    assert timed_by("linear_file", V1 / "timing.json") == pytest.approx((9.47284, 14.437333), abs=1e-5)


def test_timing_profile():
    assert timed_by("profile_file", V1 / "profile.npz") == pytest.approx((17.3, 19.603), abs=1e-5)


def test_journal_entry():
    figures = Journal(V1).get("journal-entry")
    assert (figures.gpus, figures.requests, figures.latencies["ttft_ms"]) == (3, 2, 26)
    assert figures.summary == load(V1 / "journal-entry.json")["figures"]["summary"]


@pytest.mark.parametrize(
    ("name", "file"),
    [("report", "report.json"), ("report", "rows.jsonl"), ("artifacts", "artifacts.json"), ("sweep", "sweep.json")],
)
def test_stored_results_fit_the_schema(name, file):
    stored = load(V1 / file)
    validator = jsonschema.Draft202012Validator(schema(name))
    for document in stored if file.endswith(".jsonl") else [stored]:
        validator.validate(document)


def leaves(value, path=""):
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {at: leaf for key, item in items for at, leaf in leaves(item, f"{path}/{key}").items()}
    return {path: value}


ONE_REQUEST = ("--input-tokens=8", "--output-tokens=2", "--request-count=1", "--arrival-interval-ms=1")
WRITERS = {
    "report": (["replay", V1 / "spec.yaml"], {"--report-json": "report.json", "--report-jsonl": "rows.jsonl"}),
    "scaling": (
        ["replay", V1 / "scaled.yaml"],
        {"--report-lifecycle": "lifecycle.json", "--placement-state": "placement-state.json"},
    ),
    "artifacts": (["artifacts", *ONE_REQUEST, '--extra-engine-args={"block_size": 4}'], {"-o": "artifacts.json"}),
    "sweep": (
        ["sweep", V1 / "spec.yaml", "--vary=num-decode-workers=1,2", "--jobs=1", "--journal=journal"],
        {"--report-json": "sweep.json", "--report-csv": "sweep.csv"},
    ),
    "calibration": (["calibrate", RECORDING], {"--report-json": "calibration.json", "-o": "timing.json"}),
}
# These follow the release, the host, or the fitting method and its wording.
FREE = ("target_version", "harness_version", "wall_time", "processed_tokens_per_s", "processed_output_tokens_per_s")


def mended(stored):
    """The release let a percentile lie outside its samples."""
    if isinstance(stored, list):
        return list(map(mended, stored))
    return within_range({key: mended(item) for key, item in stored.items()}) if isinstance(stored, dict) else stored


@pytest.mark.parametrize("writer", WRITERS)
def test_what_we_write_still_has_all_that_was_stored(writer, tmp_path, monkeypatch):
    """Users' programs read these files, so each key must stay where it was, and mean what it did."""
    monkeypatch.chdir(tmp_path)
    command, outputs = WRITERS[writer]
    result = run(*command, "--rules", DYNAMO, *(word for option in outputs.items() for word in option))
    assert result.exit_code == 0, result.output
    for file in outputs.values():
        stored, fresh = leaves(mended(load(V1 / file))), leaves(load(tmp_path / file))
        if writer == "calibration":
            # A better fit may give other figures and advice.
            stored = {at: type(leaf) for at, leaf in stored.items() if not at.startswith(("/warn", "/unidentified"))}
            fresh = {at: type(leaf) for at, leaf in fresh.items()}
        kept = {at: leaf for at, leaf in stored.items() if not any(word in at for word in FREE)}
        assert {at: fresh.get(at, "(absent)") for at in kept} == kept


def test_a_program_is_still_given_all_that_it_was(tmp_path):
    """A `command:` or entry-point target has no defaults of ours to fall back on."""
    run("replay", V1 / "spec.yaml", "--rules", DYNAMO, f"--target=command:dd of={tmp_path / 'given.json'}")
    assert leaves(load(V1 / "command-input.json")).items() <= leaves(load(tmp_path / "given.json")).items()


def test_a_scaling_policy_is_still_shown_all_that_it_was():
    shown = []

    class Policy:
        def initial_tick_ms(self):
            return 115.0

        def on_tick(self, snapshot):
            shown.append(snapshot)
            return {"target_prefill": None, "target_decode": 3, "next_tick_ms": None}

    assert harness.replay(V1 / "spec.yaml", scaling_policy=Policy(), rules=DYNAMO).lifecycle_operations
    assert leaves(load(V1 / "scaling-snapshot.json")).items() <= leaves(shown[0]).items()


def test_a_log_made_in_python_is_held_to_the_same_shape():
    log = harness.read_log(V1 / "events.jsonl")
    log.events[3]["t_ms"] = float("nan")
    with pytest.raises(harness.InputError, match=r"events\[3\]\.t_ms: expected a number"):
        harness.check(log)
    with pytest.raises(harness.InputError, match="header: not an event log"):
        harness.diff(V1 / "events.jsonl", harness.EventLog({}, []))


def test_handoff_summary():
    assert (
        leaves(load(V1 / "handoff.json")).items()
        <= leaves(harness.handoff_summary("vllm", "full_prompt").summary).items()
    )


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("spec.yaml", harness.replay),
        ("case.yaml", load_cells),
        ("known.yaml", load_known),
        ("router-policy.yaml", lambda path: harness.replay(V1 / "scaled.yaml", router_policy_config=str(path))),
        ("timing.json", lambda path: timed_by("linear_file", path)),
        ("events.jsonl", harness.read_log),
        ("golden.jsonl", harness.check),
    ],
)
def test_a_later_version_is_refused_for_its_version_alone(file, read, tmp_path):
    text = (V1 / file).read_text()
    later = (
        text.replace("version: 1", "version: 2\nnovelty: 1", 1)
        if file.endswith(".yaml")
        else re.sub('"version": ?1', '"version": 2, "novelty": 1', text, count=1)
    )
    (tmp_path / file).write_text(later)
    with pytest.raises(harness.InputError) as refusal:
        read(tmp_path / file)
    [problem] = refusal.value.problems
    assert re.search(rf"{file}:\d+: version: this release reads version 1.* not version 2", str(problem))
