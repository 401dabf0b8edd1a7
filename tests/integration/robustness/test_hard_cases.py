"""Faults that users of replayers have reported, at the command line and on every engine that has the setting.

Requests that can never fit or be scheduled are cases in fixtures/limits and fixtures/handoff. A wrong block size
or unit is in tests/unit/workload/test_readings.py, and Ctrl-C in test_interruptions.py.
"""

import json

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from tests.builders import aggregated, disaggregated
from tests.integration.http.conftest import serve  # noqa: F401
from tests.integration.http.server import DONE, text, usage

ENGINES = ["vllm", "sglang", "trtllm"]
HANDOFF_ENGINES = ["vllm", "sglang"]


def replay(*rows, flags=()):
    """The rows are one spec, or the lines of a trace."""
    lines = "\n".join(map(json.dumps, rows))
    return CliRunner().invoke(cli, ["replay", "-", *flags], input=lines, catch_exceptions=False)


def events(run, kind, request):
    return [event for event in run.log.events if event["kind"] == kind and event["request"] == request]


def ends(run):
    return {row["request_id"]: row["terminal_status"] for row in run.rows()}


@pytest.mark.parametrize("engine", HANDOFF_ENGINES)
def test_an_output_that_outgrows_the_decode_worker_ends_with_the_reason(engine):
    spec = disaggregated([(0, 32, 20), (1, 8, 2)], backend=engine, decode={"num_gpu_blocks": 10})
    result = replay(spec)
    assert (result.exit_code, ends(harness.replay(spec))["r1"]) == (0, "completed")
    assert "1 of 2 completed" in result.stdout
    assert "13 blocks" in result.stdout


def test_a_prompt_that_the_prefill_worker_can_never_schedule_names_the_limit():
    limits = {"num_gpu_blocks": 4096, "max_num_batched_tokens": 64, "enable_chunked_prefill": False}
    result = replay(disaggregated([(0, 100, 2), (1, 8, 2)], **limits))
    assert "1 of 2 completed (0 cut short), 1 rejected" in result.stdout
    assert "max_num_batched_tokens" in result.stdout


CANCEL = {"kind": "cancel", "state": "transferring"}
ABORTS = {
    "canceled": ([CANCEL], 0),
    "the cancel is lost": ([CANCEL, {"kind": "drop", "message": "cancel"}], 1032),
    "the cancel comes after the deadline": ([CANCEL, {"kind": "delay", "message": "cancel", "delay_ms": 2000}], 1032),
    "its answer is lost": ([CANCEL, {"kind": "drop", "message": "canceled"}], 0),
    "the notice of the transfer is lost": ([{"kind": "drop", "message": "transfer_completed"}], 1032),
    "that notice comes late": ([{"kind": "delay", "message": "transfer_completed", "delay_ms": 2000}], 1032),
}


@pytest.mark.parametrize(("faults", "deadline_ms"), ABORTS.values(), ids=ABORTS)
@pytest.mark.parametrize("engine", HANDOFF_ENGINES)
def test_an_abort_frees_the_reservation_once(engine, faults, deadline_ms):
    """At once, or else at the deadline: the session's 1,000 ms and the transfer's 32."""
    spec = disaggregated([(0, 32, 2), (5000, 32, 2)], backend=engine, decode={"num_gpu_blocks": 10})
    spec["topology"]["handoff_session_timeout_ms"] = 1000
    run = harness.replay(spec | {"faults": [fault | {"request": "r0"} for fault in faults]})
    struck, [freed] = events(run, "fault", "r0"), events(run, "destination_canceled", "r0")
    assert (len(struck), freed["t_ms"]) == (len(faults), deadline_ms or struck[0]["t_ms"])
    assert ends(run) == {"r0": "canceled" if CANCEL in faults else "failed", "r1": "completed"}
    assert harness.check(run.log).ok


@pytest.mark.parametrize("engine", ENGINES)
def test_a_tie_is_broken_the_same_way_each_time(engine):
    spec, flags = aggregated([(0, 8, 2)], workers=2, backend=engine), ("--router-mode", "kv_router", "--events", "-")
    [log] = {replay(spec, flags=flags).stdout for _ in range(20)}
    assert '"placed"' in log


@pytest.mark.parametrize("engine", ENGINES)
def test_nothing_completes_and_it_does_not_look_perfect(engine):
    result = replay(aggregated([(0, 41, 2), (1, 100, 2)], num_gpu_blocks=10, backend=engine), flags=["--report-json=-"])
    assert (result.exit_code, "Nothing completed" in result.stderr, "p99" in result.stderr) == (0, True, False)
    assert {value for key, value in json.loads(result.stdout).items() if key.startswith(("p9", "median"))} == {None}


def test_losses_do_not_hide_behind_percentiles():
    result = replay(aggregated([(0, 8, 2), (0, 40, 2), (0, 16, 10)], num_gpu_blocks=4096, max_model_len=20))
    assert "2 of 3 completed (1 cut short), 1 rejected" in result.stdout


@pytest.mark.parametrize("engine", HANDOFF_ENGINES)
def test_the_turns_after_one_that_fails_at_the_decode_worker_are_counted(engine):
    spec = disaggregated([(0, 20, 1), (0, 4, 1)], backend=engine, decode={"num_gpu_blocks": 4})
    spec["requests"][1]["follows"] = {"request_id": "r0"}
    summary = harness.replay(spec).summary
    assert (summary["failed_requests"], summary["unreleased_requests"]) == (1, 1)


@pytest.mark.parametrize("engine", ENGINES)
def test_what_waits_for_a_rejected_request_is_counted(engine):
    spec = aggregated([(0, 100, 1), (0, 4, 1)], backend=engine)
    spec["requests"] = [request | {"play_id": "p"} for request in spec["requests"]]
    spec["requests"][1]["dependencies"] = [{"request_id": "r0"}]
    summary = harness.replay(spec).summary
    assert (summary["rejected_requests"], summary["unreleased_requests"]) == (1, 1)


@pytest.mark.parametrize("whole", [0, 15])
def test_a_reply_that_stops_early_diverges_and_is_not_timed(serve, whole):  # noqa: F811
    lengths = iter([64] * whole + [1] * (20 - whole))
    server = serve(lambda *_: [text(" w" * (n := next(lengths)), "length" if n == 64 else "stop"), usage(n), DONE])
    spec = aggregated([(0, 8, 64)] * 20, num_gpu_blocks=4096)
    result = replay(spec, flags=["--target", server.url, "--report-json=-"])
    assert (result.exit_code, "output-complete" in result.stderr) == (1, True)
    assert f"ended {20 - whole} of the replies early" in result.stderr
    summary = json.loads(result.stdout)
    assert (summary["num_e2e_latency_samples"], summary["p99_e2e_latency_ms"] is None) == (whole, not whole)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_lenght": 8, "output_length": 2}, "input_lenght: unknown key; did you mean `input_length`?"),
        ({"input_length": 8, "output_length": 10**12}, "output_length: must be a whole number from 0 to 10,000,000"),
    ],
)
def test_a_misspelt_key_or_an_absurd_size_is_refused(row, message):
    result = replay(*({"timestamp": number, "hash_ids": [number]} | row for number in range(3)))
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_an_option_that_does_nothing_draws_a_warning():
    result = replay(aggregated([(0, 8, 2)]), flags=["--arrival-speedup-ratio=2", "--replay-concurrency=1"])
    assert "--arrival-speedup-ratio: has no effect" in result.stderr
