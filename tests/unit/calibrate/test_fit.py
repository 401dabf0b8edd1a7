import json
import sys

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.errors import InputError
from harness.events.files import write_log
from harness.tools.calibrate.run import calibrate
from tests.unit.calibrate.support import ENGINE, LINEAR, TRUE, as_statistics, needs_scipy, varied, written

pytestmark = needs_scipy

DISAGGREGATED = {
    "kind": "disaggregated",
    "prefill": {"initial_workers": 1},
    "decode": {"initial_workers": 2},
    "handoff_latency_ms": 3,
}


def from_log(tmp_path, spec):
    write_log(harness.replay(spec).log, tmp_path / "events.jsonl")
    return calibrate(tmp_path / "events.jsonl")


def terms(model):
    """A small pass, and what a long prompt's token, a request and a token of context add to a large one."""
    model = dict(model)
    constant, token = (
        model["pass_ms"] + model.get("weights_ms", 0),
        model["prefill_token_ms"] + model.get("token_ms", 0),
    )
    token += model.get("attention_pair_ms", 0) * 2500 / 2
    return constant, token, model["decode_request_ms"], model["context_token_ms"]


def warns(calibration, text):
    return any(text in warning for warning in calibration.warnings)


@pytest.fixture
def statistics():
    return as_statistics(harness.replay(varied()).rows())


@pytest.mark.parametrize(
    "spec",
    [varied(), varied(seed=2, rank={"backend": "sglang"}), varied(topology=DISAGGREGATED)],
    ids=["vllm", "sglang", "disaggregated"],
)
def test_known_terms_are_recovered_from_a_log_alone(tmp_path, spec):
    found = from_log(tmp_path, spec)
    assert terms(found.fit.model) == pytest.approx(terms(TRUE), rel=1e-3)
    assert found.fit.model.model_dump(include=set(TRUE)) == pytest.approx(TRUE, rel=0.01)
    assert found.held_out.latencies["e2e"].per_request < 1e-3
    assert [warning for warning in found.warnings if "attention" not in warning] == []


@pytest.mark.parametrize("rules", ["vllm-0.36", "dynamo-1.5"])
def test_a_linear_server_gets_its_linear_terms(tmp_path, rules):
    found = from_log(tmp_path, varied(rank={"timing_model": LINEAR, "rules": rules}))
    assert found.held_out.latencies["e2e"].per_request < 1e-3
    # A roofline also charges a chunk that emits nothing as a request, so the two cannot agree exactly.
    assert terms(found.fit.model) == pytest.approx(terms(LINEAR), rel=0.02)
    assert found.fit.model.weights_ms < 0.02 * LINEAR["pass_ms"]
    assert found.warnings == []


def test_a_server_that_schedules_ahead_is_told_from_slow_prefill(tmp_path):
    path = written(tmp_path / "run.jsonl", as_statistics(harness.replay(varied(gap_ms=60)).rows()))
    right, wrong = (calibrate(path, extra_engine_args=ENGINE, rules=rules) for rules in ("vllm-0.36", "dynamo-1.5"))
    assert abs(right.held_out.phases["prefill"].error_of_mean) < 0.01
    assert (warns(right, "async_scheduling"), warns(wrong, "async_scheduling")) == (False, True)


@pytest.mark.parametrize("blocks", [True, False], ids=["named-blocks", "only-amounts"])
def test_reused_tokens_are_not_taken_for_fast_prefill(tmp_path, blocks):
    spec = varied(capture={"blocks": blocks}, trace_block_size=512)
    spec["requests"][0]["input_tokens"] = 2500
    for n, request in enumerate(spec["requests"]):
        if request["input_tokens"] >= 2500:
            request["hash_ids"] = [1, 2, 100 + n, 200 + n, 300 + n]
    found = from_log(tmp_path, spec)
    assert terms(found.fit.model) == pytest.approx(terms(TRUE), rel=1e-3)
    assert found.warnings == []


def test_the_fit_does_not_see_the_later_half(tmp_path, statistics):
    for n, row in enumerate(statistics):
        row["last_token_ts"] += n % 3 / 200  # so that no exact answer hides a leak
    before = calibrate(written(tmp_path / "run.jsonl", statistics), extra_engine_args=ENGINE)
    ordered = sorted(statistics, key=lambda row: row["last_token_ts"])
    for row in ordered[20:]:
        late = row["queued_ts"] > ordered[19]["last_token_ts"]
        for key, delay in {"queued": 0.5 * late, "scheduled": 1, "first_token": 3, "last_token": 7}.items():
            row[f"{key}_ts"] += delay
    after = calibrate(written(tmp_path / "run.jsonl", statistics), extra_engine_args=ENGINE)
    assert (after.fitted.requests, after.held_out.requests) == (20, 20)
    assert after.fit == before.fit
    assert after.held_out.latencies["e2e"].per_request > 0.5
    assert warns(after, "on the later half")


def test_the_error_is_laid_to_the_phase_that_has_it(tmp_path, statistics):
    for row in sorted(statistics, key=lambda row: row["last_token_ts"])[20:]:
        for key, delay in {"scheduled": 0.01, "first_token": 0.03, "last_token": 0.07}.items():
            row[f"{key}_ts"] += delay
    phases = calibrate(written(tmp_path / "run.jsonl", statistics), extra_engine_args=ENGINE).held_out.phases
    errors = {name: error.predicted_ms - error.recorded_ms for name, error in phases.items()}
    assert errors == pytest.approx({"queueing": -10, "prefill": -20, "decode": -40}, abs=0.1)


def test_requests_one_at_a_time_cannot_tell_a_pass_from_a_request(tmp_path):
    found = from_log(tmp_path, varied(gap_ms=50_000))
    assert "decode_request_ms" in found.fit.unidentified
    assert warns(found, "cannot identify decode_request_ms")


@pytest.mark.parametrize(
    ("recorded", "given", "sign"),
    [(2, None, "too high"), (2, {"max_num_seqs": 64}, "too high"), (8, {"max_num_seqs": 2}, "too low")],
)
def test_settings_that_the_recording_contradicts_are_refused(tmp_path, recorded, given, sign):
    rows = as_statistics(harness.replay(varied(gap_ms=20, rank={"max_num_seqs": recorded})).rows())
    with pytest.raises(InputError, match=f"{sign}.*--extra-engine-args"):
        calibrate(written(tmp_path / "run.jsonl", rows), extra_engine_args=given)


def test_settings_that_cannot_serve_the_recording_are_refused(tmp_path, statistics):
    with pytest.raises(InputError, match="these engine settings cannot: the prompt needs"):
        calibrate(written(tmp_path / "run.jsonl", statistics), extra_engine_args={"num_gpu_blocks": 8})


def test_a_missing_scipy_names_the_extra(tmp_path, statistics, monkeypatch):
    monkeypatch.delitem(sys.modules, "harness.tools.calibrate.search", raising=False)
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(InputError, match=r"replay-harness\[calibrate\]"):
        calibrate(written(tmp_path / "run.jsonl", statistics))


def test_the_written_model_replays_to_the_written_rows(tmp_path, statistics):
    model, rows, report = (tmp_path / name for name in ("timing.json", "rows.jsonl", "report.json"))
    arguments = [written(tmp_path / "run.jsonl", statistics), "--extra-engine-args", json.dumps(ENGINE)]
    arguments += ["-o", model, "--report-jsonl", rows, "--report-json", report]
    result = CliRunner().invoke(cli, ["calibrate", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    assert all(f"\n{phase} " in result.stdout for phase in ("queueing", "prefill", "decode"))
    assert json.loads(report.read_text())["timing_model"] == json.loads(model.read_text())
    assert all(CliRunner().invoke(cli, ["validate", str(path)]).exit_code == 0 for path in (model, report))
    again = harness.replay(varied(rank={"timing_model": {"type": "linear_file", "path": str(model)}}))
    predicted = {row["request_id"]: row["e2e_latency_ms"] for row in map(json.loads, rows.read_text().splitlines())}
    assert predicted == pytest.approx({row["request_id"]: row["e2e_latency_ms"] for row in again.rows()})


def test_the_recording_is_never_overwritten(tmp_path, statistics):
    path = str(written(tmp_path / "run.jsonl", statistics))
    result = CliRunner().invoke(cli, ["calibrate", path, "-o", path])
    assert (result.exit_code, "named twice" in result.stderr) == (2, True)


def test_end_to_end_times_alone_are_enough(tmp_path):
    rows = [
        {
            "metadata": {"x_request_id": row["request_id"], "request_start_ns": round(row["arrival_time_ms"] * 1e6)},
            "metrics": {
                "input_sequence_length": {"value": row["input_length"]},
                "output_sequence_length": {"value": row["output_length"]},
                "request_latency": {"value": row["e2e_latency_ms"], "unit": "ms"},
            },
        }
        for row in harness.replay(varied()).rows()
    ]
    found = calibrate(written(tmp_path / "profile_export.jsonl", rows), extra_engine_args=ENGINE)
    assert terms(found.fit.model) == pytest.approx(terms(TRUE), rel=0.01)
    assert (list(found.held_out.latencies), found.held_out.phases) == (["e2e"], {})
