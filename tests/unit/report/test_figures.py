"""A figure is a measurement or null, and a request that lacks any of its tokens meets no SLA."""

import jsonschema
import pytest

import harness
from harness.report.distributions import STATISTICS
from harness.report.from_log import result_from_log
from harness.report.schema import report_schema
from harness.report.summary import DISTRIBUTIONS
from harness.workload.scenario import load_scenario
from tests.builders import POLYNOMIAL, aggregated, disaggregated
from tests.integration.view.support import as_a_client_sees, changed, page_summary, without

TWO = aggregated([(0, 8, 3), (50, 8, 3)]) | {"sla": {"ttft_ms": 100}}
CANCEL = {"kind": "cancel", "request": "r1", "state": "transferring"}


def as_reported(edit, spec=TWO):
    """The run of a target whose log is the replayer's, edited."""
    run = harness.Replay(result_from_log(load_scenario(spec), edit(harness.replay(spec).log), 1.0), "other")
    validator = jsonschema.Draft202012Validator(report_schema())
    for document in (run.summary, *run.rows()):
        validator.validate(document)
    assert "None" not in str(run)
    return run


def nulls(summary):
    return {key for key, value in summary.items() if value is None}


def keys_of(*names):
    return {f"{statistic}_{name}" for name in names for statistic in STATISTICS}


@pytest.mark.parametrize("sla", [{"ttft_ms": 1e6}, {"itl_ms": 1e6}, {"e2e_ms": 1e6}])
@pytest.mark.parametrize(
    ("spec", "count"),
    [
        (aggregated([(0, 4, 3), (50, 16, 10)], max_model_len=20), "cut_short"),
        (aggregated([(0, 4, 3), (50, 60, 10)], backend="trtllm"), "cut_short"),
        (aggregated([(0, 4, 3), (50, 100, 2)]), "rejected"),
        (aggregated([(0, 4, 3), (50, 60, 10)]), "failed"),
        (disaggregated([(0, 4, 3), (50, 4, 3)]) | {"faults": [CANCEL]}, "canceled"),
        (aggregated([(0, 4, 3), (50, 4, 30)]) | {"max_sim_time_ms": 70}, "unfinished"),
    ],
)
def test_a_request_without_all_its_tokens_misses_the_sla(spec, count, sla):
    run = harness.replay(spec | {"sla": sla})
    summary = run.summary
    assert (summary[f"{count}_requests"], summary["goodput_completed_requests"]) == (1, 1)
    assert summary["goodput_output_throughput_tok_s"] == pytest.approx(3000 / summary["duration_ms"])
    assert "1 of 2 met the SLA" in str(run)


@pytest.mark.parametrize("length", [0, 2])
def test_so_does_a_reply_that_a_target_ends_early(length):
    run = as_reported(lambda log: changed(log, "r1", "terminal", output_length=length))
    assert [run.summary[key] for key in ("goodput_completed_requests", "num_ttft_samples")] == [1, 1]


@pytest.mark.parametrize(
    "timing", [POLYNOMIAL, *({"type": "fixed", "prefill_ms": 0.1, "decode_ms": ms} for ms in (0.1, 2, 12))]
)
def test_every_statistic_lies_between_the_least_and_the_greatest_sample(timing):
    summary = harness.replay(aggregated([(0, 4, 5)] * 3, timing_model=timing)).summary
    for name in DISTRIBUTIONS:
        ordered = [summary[f"{statistic}_{name}"] for statistic in ("min", "median", "p75", "p90", "p95", "p99", "max")]
        assert ordered == sorted(ordered), name
        assert ordered[0] <= summary[f"mean_{name}"] <= ordered[-1], name


def test_a_distribution_without_samples_is_null():
    gaps = keys_of("ttst_ms", "tpot_ms", "itl_ms", "output_token_throughput_per_user")
    assert nulls(harness.replay(aggregated([(0, 4, 1)])).summary) == gaps
    assert nulls(harness.replay(aggregated([(0, 4, 0)])).summary) == keys_of(*DISTRIBUTIONS)
    assert harness.replay(aggregated([(0, 400, 1)])).summary["first_admission_prefix_cache_reused_ratio"] is None


def test_a_run_that_takes_no_time_has_no_rates():
    run = harness.replay(aggregated([(0, 4, 3)], timing_model={"type": "fixed", "prefill_ms": 0, "decode_ms": 0}))
    assert (run.summary["request_throughput_rps"], run.summary["max_itl_ms"]) == (None, 0)
    assert "Throughput  unknown" in str(run)


def test_without_first_tokens_there_is_no_ttft_and_no_goodput_by_it():
    summary = as_reported(lambda log: without(log, "first_token")).summary
    assert (summary["mean_ttft_ms"], summary["goodput_completed_requests"]) == (None, None)
    assert summary["max_e2e_latency_ms"] == 16
    by_the_end = as_reported(lambda log: without(log, "first_token"), TWO | {"sla": {"e2e_ms": 16}})
    assert by_the_end.summary["goodput_completed_requests"] == 2


def test_lengths_that_a_target_does_not_count_are_not_taken_from_the_spec():
    run = as_reported(as_a_client_sees)
    unknown = {"total_output_tokens", "output_throughput_tok_s", "mean_tpot_ms", "cut_short_requests"}
    assert unknown | {"goodput_completed_requests"} <= nulls(run.summary)
    assert [row["output_length"] for row in run.rows()] == [None, None]
    assert "out: not shown by this target" in str(run)


def test_a_server_has_no_cost_and_no_time_of_admission():
    def at_a_url(log):
        return harness.EventLog(log.header | {"target": "http://server.test", "clock": "real"}, log.events)

    run = as_reported(lambda log: at_a_url(as_a_client_sees(log)))
    assert {"gpu_hours", "decode_worker_seconds", "decode_gpus_per_worker"} <= nulls(run.summary)
    assert "GPU" not in str(run)
    assert [(row["first_admit_ms"], row["reused_input_tokens"]) for row in run.rows()] == [(None, 0)] * 2


@pytest.mark.parametrize("target", ["offline", "live"])
def test_a_time_limit_applies_to_a_graph(target):
    spec = aggregated([(0, 4, 2)] * 3) | {"max_sim_time_ms": 1500}
    first, second, third = spec["requests"]
    for request in spec["requests"]:
        request["play_id"] = "play"
    second["dependencies"] = [{"request_id": first["id"], "delay_ms": 60_000}]
    third["dependencies"] = [{"request_id": second["id"]}]
    run = harness.replay(spec, target=target)
    counts = [run.summary[key] for key in ("completed_requests", "unreleased_requests", "completed_trajectories")]
    assert (counts, run.warnings) == ([1, 2, 0], [])
    assert "stopped the run at 1.5 s" in str(run)
    assert "ends its play" not in str(run)
    assert harness.check(run.log).ok


@pytest.mark.parametrize(
    "spec",
    [
        aggregated([(0, 8, 3), (0, 8, 5000)], num_gpu_blocks=4096) | {"max_sim_time_ms": 2000},
        aggregated([(0, 8, 3), (2000, 800, 3)], max_model_len=100),
    ],
)
def test_rates_are_shown_over_the_whole_run_and_not_up_to_its_last_completion(spec):
    run = harness.replay(spec | {"sla": {"ttft_ms": 1000}})
    assert run.summary["elapsed_ms"] == 2000
    assert run.summary["request_throughput_rps"] == pytest.approx(1000 / run.summary["duration_ms"])
    rates = "0.50 requests/s, 1.5 output tokens/s"
    assert f"Throughput  {rates}" in str(run)
    assert f"Goodput     {rates}" in str(run)
    assert page_summary(run.log)["Throughput"] == rates
