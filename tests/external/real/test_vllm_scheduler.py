"""The `vllm-scheduler` target on the real vLLM. `test_parity.py` compares it with the replayer."""

import pytest
from click.testing import CliRunner

import harness
from harness.checks import check
from harness.cli import cli
from harness.events.files import log_lines
from harness.targets.environments import built_python
from harness.targets.registry import find_target
from harness.targets.schedulers.vllm import VllmSchedulerTarget
from harness.workload.scenario import load_scenario
from tests.external.real.parity import workload
from tests.external.real.put_back import cells_of

pytestmark = pytest.mark.skipif(not built_python("vllm-scheduler"), reason="needs `harness setup vllm-scheduler`")

RANK = {"rules": "vllm-0.36", "block_size": 4, "timing_model": {"type": "fixed", "prefill_ms": 10, "decode_ms": 2}}
ONE = {"initial_workers": 1}


def run(*requests, rank=None, handoff=False, faults=()):
    """Each request is its id, its arrival and its two lengths."""
    pools = {"kind": "disaggregated", "prefill": ONE, "decode": ONE, "handoff_latency_ms": 4}
    keys = ("id", "arrival_time_ms", "input_tokens", "output_tokens")
    spec = {
        "topology": pools if handoff else {"kind": "aggregated", "workers": ONE},
        "engine": {"rank": RANK | (rank or {})},
        "requests": [dict(zip(keys, request, strict=True)) for request in requests],
        "faults": list(faults),
    }
    return find_target("vllm-scheduler").run(load_scenario(spec))


def of(log, kind):
    return [event for event in log.events if event["kind"] == kind]


def ends(log):
    return [(event["request"], event["status"], event["output_length"]) for event in of(log, "terminal")]


def with_settings(monkeypatch, **changes):
    original = VllmSchedulerTarget.settings
    monkeypatch.setattr(VllmSchedulerTarget, "settings", lambda *arguments: original(*arguments) | changes)


def test_lost_heartbeats_let_a_request_complete_on_the_kv_of_another():
    cell = cells_of("vllm-scheduler")["defects/vllm-lost-heartbeats.vllm.full_prompt"]
    log = find_target("vllm-scheduler").run(cell.scenario)
    assert ends(log) == [("b", "completed", 1), ("a", "completed", 1)]
    (wrong,) = of(log, "wrong_kv")
    assert (wrong["request"], wrong["pool"]) == ("a", "decode")
    assert "holds the KV of b" in wrong["reason"]
    assert "heartbeat" in wrong["reason"]


def test_heartbeats_keep_the_lease_of_a_request_with_any_id():
    slow_read = {"kind": "delay", "request": "a,b:c@d", "message": "kv", "delay_ms": 100_000}
    log = run(("a,b:c@d", 0, 4, 1), handoff=True, faults=[slow_read])
    assert [event["t_ms"] for event in of(log, "source_released")] == [100_014]
    assert check(log).ok


@pytest.mark.parametrize(
    ("prompt", "rank", "end"),
    [
        (8, {"max_model_len": 8}, ("rejected", 0)),
        (7, {"max_model_len": 8}, ("completed", 1)),
        (9, {"num_gpu_blocks": 2}, ("rejected", 0)),
        (6, {"num_gpu_blocks": 2}, ("completed", 3)),
    ],
)
def test_the_front_end_and_the_scheduler_keep_the_length_limits(prompt, rank, end):
    assert ends(run(("a", 0, prompt, 3), rank=rank)) == [("a", *end)]


@pytest.mark.parametrize(
    ("rank", "reason"),
    [
        ({"num_gpu_blocks": 2}, "the memory holds 8"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 6}, "max_num_batched_tokens allows 6"),
    ],
)
def test_a_request_that_no_server_could_be_given_is_no_stall(rank, reason):
    with pytest.raises(harness.UnsupportedError, match=reason):
        run(("a", 0, 7, 3), rank=rank)


def test_nor_is_it_a_difference_if_a_fault_ends_its_wait():
    cancel = {"kind": "cancel", "request": "a", "after": "arrived", "delay_ms": 100}
    with pytest.raises(harness.UnsupportedError, match="the memory holds 8"):
        run(("a", 0, 7, 3), rank={"num_gpu_blocks": 2}, faults=[cancel])


def test_a_scheduler_that_cannot_go_on_is_a_stall(monkeypatch):
    with_settings(monkeypatch, num_blocks=1)
    (stall,) = of(run(("a", 0, 8, 1)), "stalled")
    assert stall["requests"] == ["a"]
    assert "a is WAITING with 0 of 8 computed, and 1 of 1 blocks are free" in stall["reason"]


def test_settings_that_vllm_refuses_give_its_reason(monkeypatch):
    with_settings(monkeypatch, max_num_seqs=90_000)
    with pytest.raises(harness.UnsupportedError, match="must be greater than or equal to max_num_seqs"):
        run(("a", 0, 8, 1))


def test_a_log_has_the_version_and_does_not_depend_on_earlier_runs():
    scenario = load_scenario(workload("vllm-scheduler", "disaggregated", 3))
    first, second = (find_target("vllm-scheduler").run(scenario) for _ in range(2))
    assert first.header["target_version"] == "0.36.0"
    assert list(log_lines(first)) == list(log_lines(second))


def test_the_handoff_command_shows_every_field():
    result = CliRunner().invoke(cli, ["handoff", "--target", "vllm-scheduler"])
    assert result.exit_code == 0, result.output
    assert "not observable" not in result.output.partition("PASS")[0]


def test_the_compare_command_on_a_trace(request):
    trace = request.config.rootpath / "examples" / "chat.jsonl"
    result = CliRunner().invoke(cli, ["compare", str(trace), "--num-workers", "2", "--against", "vllm-scheduler"])
    assert result.exit_code == 0, result.output
    assert "judged 24 of 24 requests" in result.output
    assert "at the exact level" in result.output
