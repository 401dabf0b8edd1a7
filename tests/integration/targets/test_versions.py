"""A target takes the rules of the version that its interpreter has."""

import venv

import pytest
from click.testing import CliRunner

from harness.api import load
from harness.cli import cli
from harness.errors import UnsupportedError
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target, own_rules
from harness.targets.versions import rules_for
from harness.workload.scenario import load_scenario
from tests.oracles.parity.support import aggregated, disaggregated


def interpreter(folder, version, core=""):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (record := packages / f"ai_dynamo_runtime-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: ai-dynamo-runtime\nVersion: {version}\n")
    (packages / "dynamo").mkdir()
    (packages / "dynamo" / "_core.py").write_text(core)
    return str(folder / "bin" / "python")


@pytest.mark.parametrize(
    ("version", "rules"), [("1.5.1", "1.5"), ("1.6.0rc1", "1.6"), ("1.6.1", "1.6"), ("1.10", "1.6"), ("0.9", "1.5")]
)
def test_the_nearest_rules_are_taken(version, rules):
    assert rules_for("dynamo", version) == f"dynamo-{rules}"


def test_an_earlier_version_has_its_own_rules_and_refuses_what_it_lacks(tmp_path):
    python = interpreter(tmp_path, "1.5.1")
    assert set(own_rules("offline", "dynamo-offline", python=python).values()) == {"dynamo-1.5"}
    (warning,) = load(aggregated([(0, 4, 1)]), {}, "dynamo-offline", options=TargetOptions(python)).warnings
    assert "follows dynamo-1.5, and will differ from dynamo-1.6" in warning
    target, rows = find_target("dynamo-offline", TargetOptions(python)), [(0, 4, 1)]
    late = {"adapters": {"placement": {"provider": "kv_router", "config": {"kv_event_lag_ms": 5}}}}
    for words, spec in {
        "no handoff for trtllm": disaggregated(rows, backend="trtllm"),
        "no `max_model_len`": aggregated(rows, backend="sglang", max_model_len=9),
        "no `kv_event_lag_ms`": aggregated(rows, workers=2) | late,
        "`decode_ms` below 1": aggregated(rows, timing_model={"type": "fixed", "prefill_ms": 1, "decode_ms": 0.5}),
    }.items():
        with pytest.raises(UnsupportedError, match=words):
            target.run(load_scenario(spec))


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("raise Exception('agentic execution requires a model')", 3, "cannot drive Dynamo 9.0"),
        ("open(given['report_jsonl_path'], 'w').write('{}'); return {'num_requests': 1}", 3, "which lack"),
        ("raise Exception('replay invariant violated: stuck')", 1, "Dynamo aborted"),
    ],
)
def test_only_an_abort_of_an_unknown_version_is_a_finding(tmp_path, body, status, words):
    python = interpreter(tmp_path, "9.0", f"def run_mocker_trace_replay(**given):\n    {body}\n")
    workload = ["--input-tokens=4", "--output-tokens=1", "--request-count=1", "--arrival-interval-ms=1"]
    result = CliRunner().invoke(cli, ["compare", *workload, "--against=dynamo-offline", f"--target-python={python}"])
    assert (result.exit_code, words in result.output) == (status, True), result.output
