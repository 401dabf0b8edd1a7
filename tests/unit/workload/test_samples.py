"""One small file of each format. The totals are those of Dynamo 1.5.1, with one default vLLM worker."""

import gzip
import json

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.workload.scenario import load_scenario, self_contained
from tests.builders import DYNAMO
from tests.unit.workload.support import FLAGS_OF, sample

TOTALS = {
    "mooncake": (8, 8097, 132, 4160, 2117.091831),
    "mooncake-sessions": (7, 7600, 116, 3584, 1482.908159),
    "mooncake-delta": (5, 4495, 225, 2880, 1735.633827),
    "agentic-mooncake-v2": (6, 1460, 140, 832, 2064.432207),
    "agentic-mooncake-legacy": (5, 4500, 132, 1536, 1754.151503),
    "applied-compute-agentic": (6, 12260, 195, 5952, 2536.47126),
    "dynamo-request-trace": (4, 654, 78, 320, 533.49724),
    "dynamo-request-trace-agentic": (5, 980, 96, 448, 952.339927),
}


def totals(summary):
    counts = [summary[key] for key in ("completed_requests", "total_input_tokens", "total_output_tokens")]
    reused = round(summary["prefix_cache_reused_ratio"] * summary["total_input_tokens"])
    return (*counts, reused, round(summary["duration_ms"], 6))


@pytest.mark.parametrize("name", TOTALS)
def test_a_sample_is_recognised_and_gives_dynamos_totals_also_as_a_spec(name):
    flags = FLAGS_OF.get(name, {}) | {"rules": DYNAMO}
    replay = harness.replay(sample(name), **flags)
    assert totals(replay.summary) == TOTALS[name]
    assert not replay.warnings
    assert harness.check(replay.log).ok
    spec = json.loads(json.dumps(self_contained(load_scenario(sample(name), **flags))))
    assert list(harness.replay(spec).rows()) == list(replay.rows())


def test_a_request_trace_may_be_several_files_and_gzipped(tmp_path):
    lines = sample("dynamo-request-trace-agentic").read_bytes().splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines[3:]))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[:3])))
    files = [str(tmp_path / name) for name in ("a.jsonl", "b.jsonl.gz")]
    result = CliRunner().invoke(cli, ["replay", *files, "--rules", DYNAMO, "--report-json", "-"])
    assert totals(json.loads(result.stdout)) == TOTALS["dynamo-request-trace-agentic"]
    assert CliRunner().invoke(cli, ["replay", *files, "--report-json", files[1]]).exit_code == 2


def test_the_summary_states_the_reading():
    whole, added = (
        harness.replay(sample("mooncake-delta"), trace_format=name) for name in ("mooncake", "mooncake_delta")
    )
    assert "5 turns in 2 sessions; each turn gives its whole prompt" in str(whole)
    assert "each later turn adds to the prompt and output before" in str(added)


def test_the_plays_of_a_graph_are_summed_up():
    replay = harness.replay(sample("agentic-mooncake-legacy"), rules=DYNAMO)
    assert [replay.summary[f"{state}_trajectories"] for state in ("total", "completed", "incomplete")] == [2, 2, 0]
    assert replay.summary["mean_trajectory_e2e_latency_ms"] == pytest.approx(434.4905795)
    assert {row["play_id"] for row in replay.rows()} == {"legacy-play:plan", "legacy-play:other"}


def test_a_graph_with_no_complete_play_has_no_play_latency():
    summary = harness.replay(
        sample("agentic-mooncake-v2"), max_requests=5, extra_engine_args={"max_model_len": 300}
    ).summary
    assert (summary["incomplete_trajectories"], summary["mean_trajectory_e2e_latency_ms"]) == (1, None)


@pytest.mark.parametrize(
    ("name", "switch", "label"),
    [
        ("mooncake-sessions", None, ("chat-a", 0)),
        ("mooncake-sessions", False, (None, None)),
        ("dynamo-request-trace", None, (None, None)),
        ("dynamo-request-trace", True, ("request_1", 0)),
    ],
)
def test_session_metadata_changes_only_the_labels(name, switch, label):
    replay = harness.replay(sample(name), session_metadata=switch, rules=DYNAMO)
    first = next(replay.rows())
    assert (first["session_id"], first["turn_index"]) == label
    assert totals(replay.summary) == TOTALS[name]
