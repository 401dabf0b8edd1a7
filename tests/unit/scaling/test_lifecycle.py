import json

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.report.from_log import result_from_log
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, column, disaggregated
from tests.unit.scaling.support import EXAMPLE, Answers, answer, scripted


def test_the_worked_example():
    replay = harness.replay(EXAMPLE)
    story = [
        (
            round(operation["at_ms"], 6),
            operation["cause"],
            operation["origin_operation_ordinal"],
            [(change["worker_id"], change["state"]) for change in operation["transitions"]],
        )
        for operation in replay.lifecycle_operations
    ]
    assert story == [
        (10, "planner_scale", None, [(2, "starting"), (3, "starting")]),
        (35, "worker_ready_event", 0, [(2, "active")]),
        (50, "planner_scale", None, [(2, "draining"), (1, "draining")]),
        (74.149353, "drain_settlement", 2, [(1, "removed")]),
        (84.651204, "drain_settlement", 2, [(2, "removed")]),
    ]
    assert column(EXAMPLE, "decode_worker_idx") == [0, 1, 2, 0]
    assert replay.summary["decode_worker_seconds"] == pytest.approx(0.251218111, abs=1e-12)
    assert replay.summary["gpu_hours"] == pytest.approx(0.251218111 / 3600)
    assert "Scaling     up to 4 workers, 1 at the end; 0.251 worker-seconds" in str(replay)
    assert [(e["t_ms"], e["worker"]) for e in replay.log.events if e["kind"] == "startup_canceled"] == [(20, 3)]


def test_the_snapshot_of_the_worked_example():
    policy = Answers(10, answer(4, 20), answer(3, 50), answer(1))
    harness.replay(EXAMPLE, scaling_policy=policy)
    snapshot = policy.seen[2]
    assert (snapshot["tick_ordinal"], snapshot["active_decode_ids"]) == (2, [0, 1, 2])
    passes = [(e["worker_id"], e["num_decode_requests"]) for e in snapshot["decode_fpm_snapshots"]]
    assert passes == [(0, 1), (1, 1)]
    assert snapshot["decode_fpm_snapshots"][1]["sum_decode_kv_tokens"] == 13
    wanted = {"duration_s": 0.03, "num_req": 1, "shape_count": 1, "avg_isl": 8, "avg_osl": 3, "avg_ttft_ms": 22.369507}
    assert {key: snapshot["traffic"][key] for key in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("dp_size", [1, 2])
@pytest.mark.parametrize("limit", [None, 40.0])
def test_a_log_is_sound_survives_a_file_and_tells_the_cost(tmp_path, dp_size, limit):
    spec = EXAMPLE | {"engine": EXAMPLE["engine"] | {"dp_size": dp_size}, "max_sim_time_ms": limit}
    replay = harness.replay(spec)
    harness.write_log(replay.log, tmp_path / "log.jsonl")
    verdict = harness.check(tmp_path / "log.jsonl")
    assert verdict.ok, verdict.render()
    assert {"legal-transitions", "placed-on-active", "drain-loses-nothing"} <= set(verdict.passed)
    rebuilt = result_from_log(load_scenario(spec), replay.log, 1.0)
    assert rebuilt.worker_seconds["agg"] == pytest.approx(replay.summary["decode_worker_seconds"])
    assert rebuilt.fleet == {"agg": (4, 3 if limit else 1)}


def test_a_worker_that_is_still_starting_is_paid_for_but_does_not_prolong_the_run():
    replay = harness.replay(scripted(aggregated([(0, 4, 1)]), (2, 2), (500, 5), delay_ms=100))
    assert replay.summary["decode_worker_seconds"] == pytest.approx(0.012 + 0.010)
    assert harness.check(replay.log).ok


def test_the_clock_stops_where_a_canceled_worker_would_have_been_ready():
    spec = scripted(aggregated([(0, 4, 1), (900, 4, 1)]), (1, 2), (2, 1), delay_ms=100) | {"max_sim_time_ms": 500}
    assert harness.replay(spec).summary["decode_worker_seconds"] == pytest.approx(0.101 + 0.001)


def test_an_arrival_at_an_empty_pool_waits_for_a_worker():
    spec = scripted(aggregated([(0, 4, 1), (20, 4, 1)]), (1, 0), (30, 1), delay_ms=5)
    assert column(spec, "first_admit_ms") == [0, 35]


@pytest.mark.parametrize("build", [aggregated, disaggregated])
def test_a_request_that_can_never_have_a_worker_is_rejected(build):
    replay = harness.replay(scripted(build([(20, 4, 1)]), (1, 0)))
    (row,) = replay.rows()
    assert row["terminal_status"] == "rejected"
    assert "without a worker" in str(replay)
    assert harness.check(replay.log).ok


def test_capture_options_decide_what_is_kept():
    bare = harness.replay(EXAMPLE | {"record_per_request": False}, capture_planner_details=False)
    assert (list(bare.rows()), bare.lifecycle_operations) == ([], [])
    assert bare.summary["gpu_hours"] == harness.replay(EXAMPLE).summary["gpu_hours"]
    assert len(list(harness.replay(EXAMPLE | {"record_per_request": False}, capture_per_request=True).rows())) == 4


def test_a_report_that_is_asked_for_is_captured(tmp_path):
    spec, rows, operations = (tmp_path / name for name in ("spec.json", "rows.jsonl", "lifecycle.json"))
    spec.write_text(json.dumps(EXAMPLE | {"record_per_request": False, "capture": {"lifecycle": False}}))
    arguments = ["replay", spec, "--report-jsonl", rows, "--report-lifecycle", operations]
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert len(rows.read_text().splitlines()) == 4
    wanted = harness.replay(EXAMPLE).lifecycle_operations
    assert json.loads(operations.read_text()) == {"version": 1, "lifecycle_operations": wanted}


def test_live_refuses_scaling():
    with pytest.raises(harness.UnsupportedError, match="live cannot run this: it supports no scaling"):
        harness.replay(EXAMPLE, target="live")
