import jsonschema
import pytest

import harness
from harness.report.from_log import result_from_log
from harness.report.rows import rows
from harness.report.schema import report_schema
from harness.report.summary import summarize
from harness.version import __version__
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, disaggregated
from tests.oracles.parity.support import assert_same_summary

EXAMPLE = aggregated([(0, 4, 4, [1]), (0, 7, 3, [2, 3]), (13, 8, 2, [2, 5])]) | {"sla": {"ttft_ms": 12, "itl_ms": 6}}
LOSSY = aggregated([(0, 8, 2), (0, 40, 2), (0, 16, 10)], max_model_len=20)
PREEMPTING = aggregated([(0, 4, 10), (0, 4, 10)], num_gpu_blocks=6)
HANDOFFS = disaggregated([(0, 8, 3), (1, 100, 2), (2, 5, 0), (3, 200, 1)], prefill={"num_gpu_blocks": 40})


def test_figures_of_a_run_worked_by_hand():
    expected = {
        "duration_ms": 28,
        "total_throughput_tok_s": 1000,
        "decode_worker_seconds": 0.028,
        "prefix_cache_reused_ratio": 4 / 19,
        "goodput_completed_requests": 1,
        "goodput_output_throughput_tok_s": 142.85714285714286,
        "p75_ttft_ms": 13,
        "median_tpot_ms": 16 / 3,
        "mean_itl_ms": 16 / 3,
        "median_itl_ms": 2,
        "p99_itl_ms": 12,
        "std_itl_ms": 4.714045207910317,
        "median_output_token_throughput_per_user": 500,
    }
    assert_same_summary(harness.replay(EXAMPLE).summary, expected)


def test_losses_are_counted():
    replay = harness.replay(LOSSY)
    assert (replay.summary["rejected_requests"], replay.summary["cut_short_requests"]) == (1, 1)
    assert "2 of 3 completed (1 cut short), 1 rejected, 0 failed" in str(replay)
    assert "r1 rejected: its 40 prompt tokens leave no room under max_model_len 20" in str(replay)


def test_a_time_limit_counts_what_it_cut_off():
    spec = aggregated([(0, 4, 2), (1, 4, 9), (99, 4, 1)]) | {"max_sim_time_ms": 30}
    expected = {"num_requests": 2, "unfinished_requests": 1, "unreleased_requests": 1, "decode_worker_seconds": 0.03}
    assert_same_summary(harness.replay(spec).summary, expected)


def test_a_run_that_completes_nothing_has_no_percentiles():
    replay = harness.replay(aggregated([(0, 41, 2), (1, 50, 2)], num_gpu_blocks=10))
    assert replay.summary["p99_ttft_ms"] is None
    assert "Nothing completed" in str(replay)
    assert "p99" not in str(replay)


def test_reuse_is_shown_at_first_admission_and_the_quirk_is_named():
    text = " ".join(str(harness.replay(PREEMPTING)).split())
    assert "0.0% of prompt tokens reused at first admission" in text
    assert harness.replay(PREEMPTING).summary["prefix_cache_reused_ratio"] == 0
    assert "preemption looks cheaper" in text
    assert "Note" not in str(harness.replay(EXAMPLE))


def test_a_request_id_cannot_steer_the_terminal():
    spec = aggregated([(0, 100, 1)])
    spec["requests"][0]["id"] = "a\x1b[2Jb"
    assert r"a\x1b[2Jb rejected" in str(harness.replay(spec))


@pytest.mark.parametrize("spec", [EXAMPLE, LOSSY, PREEMPTING, HANDOFFS])
def test_the_log_alone_gives_the_same_report_and_it_fits_the_schema(spec):
    spec = spec | {"capture": {"tokens": True}}
    replay = harness.replay(spec)
    rebuilt = result_from_log(load_scenario(spec), replay.log, 1.0)
    assert list(rows(rebuilt)) == list(replay.rows())
    identity = {"target": "offline", "target_version": __version__, "rules": "dynamo-1.5"}
    assert_same_summary(summarize(rebuilt) | identity, replay.summary | {"committed_prefill_tokens": None})
    validator = jsonschema.Draft202012Validator(report_schema())
    for document in (replay.summary, *replay.rows()):
        validator.validate(document)


def report_of(events):
    spec = EXAMPLE | {"capture": {"tokens": True}}
    log = harness.replay(spec).log
    result = result_from_log(load_scenario(spec), harness.EventLog(log.header, events(log.events)), 1.0)
    return result, summarize(result), list(rows(result))


def test_a_placement_in_a_pool_that_the_spec_lacks_is_left_to_the_invariants():
    _, _, found = report_of(lambda events: [e | {"pool": "decode"} if e["kind"] == "placed" else e for e in events])
    assert [row["routing_history"] for row in found] == [[], [], []]


def test_the_gaps_are_null_if_one_request_lacks_its_tokens():
    _, summary, _ = report_of(lambda events: [e for e in events if (e["kind"], e.get("request")) != ("token", "r0")])
    assert (summary["mean_itl_ms"], summary["p75_ttft_ms"]) == (None, 13)


def test_a_deadlock_is_reported_by_a_target_that_does_not_show_its_workers():
    result, _, _ = report_of(lambda events: [{"t_ms": 0.0, "kind": "unblocked", "request": "r0"}, *events])
    assert "deadlocked on r0" in result.warnings[0]
