"""The replayer against vLLM's own scheduler. All tests share one child process."""

import pytest
from click.testing import CliRunner

import harness
from harness.checks import check, compare_logs
from harness.cli import cli
from harness.conformance.cases import load_cells
from harness.engine.vllm.dynamo import DynamoVllm
from harness.events.files import log_lines
from harness.targets.environments import built_python
from harness.targets.registry import find_target
from harness.targets.schedulers import vllm as adapter
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario
from tests.external.real.vllm_support import UNEXPLAINED, kind_of_difference, workload

pytestmark = pytest.mark.skipif(not built_python("vllm-scheduler"), reason="needs `harness setup vllm-scheduler`")

SMALLEST = ["handoff/same-prompt"] + [
    f"vllm/{path.name.removesuffix('.case.yaml')}" for path in sorted((built_in("fixtures") / "vllm").iterdir())
]
SEEDS = range(40)


def both(scenario):
    return [find_target(name).run(scenario) for name in ("offline", "vllm-scheduler")]


def agrees(seed):
    return compare_logs(*both(load_scenario(workload(seed, "aggregated"))), "exact")


def of(log, kind):
    return [event for event in log.events if event["kind"] == kind]


def tight_decode_worker(second_ms):
    """Both reservations fill the decode worker, and then the first request needs one more block."""
    source = {"block_size": 64, "kv_transfer_bytes_per_token": 100_000, "kv_transfer_bandwidth": 1}
    one = {"initial_workers": 1}
    return {
        "topology": {"kind": "disaggregated", "prefill": one, "decode": one},
        "engine": {"prefill": {"rank": source}, "decode": {"rank": {"block_size": 64, "num_gpu_blocks": 16}}},
        "capture": {"tokens": True, "blocks": True},
        "requests": [
            {"id": "a", "arrival_time_ms": 0, "input_tokens": 511, "output_tokens": 10},
            {"id": "b", "arrival_time_ms": second_ms, "input_tokens": 500, "output_tokens": 4},
        ],
    }


@pytest.mark.parametrize("second_ms", [40, 60])
def test_the_workload_that_deadlocks_dynamo_finishes(second_ms):
    ours, theirs = both(load_scenario(tight_decode_worker(second_ms)))
    assert of(ours, "unblocked")
    assert [event["request"] for event in of(theirs, "preempted")] == ["a"]
    assert [(event["request"], event["output_length"]) for event in of(theirs, "terminal")] == [("b", 4), ("a", 10)]
    assert check(theirs).ok


def test_vllm_lets_a_running_request_grow_before_it_reserves():
    ours, theirs = both(load_scenario(tight_decode_worker(80)))
    assert of(ours, "unblocked")
    assert not of(theirs, "preempted")
    assert [(event["request"], event["output_length"]) for event in of(theirs, "terminal")] == [("a", 10), ("b", 4)]


def test_aggregated_workloads_are_equal_event_by_event():
    for seed in SEEDS:
        verdict = agrees(seed)
        assert verdict.ok, f"seed {seed}: {verdict.render()}"


def test_handoffs_keep_the_invariants_and_differ_only_in_known_ways():
    # In the last two, a reservation sees what its own pass has stored, and what it has evicted.
    for seed in (*SEEDS, 135, 525):
        ours, theirs = both(load_scenario(workload(seed, "disaggregated")))
        assert check(theirs).ok, seed
        assert compare_logs(ours, theirs, "exact").ok or kind_of_difference(ours, theirs) != UNEXPLAINED, seed


@pytest.mark.parametrize("case", SMALLEST)
def test_each_kind_of_difference_has_its_case(case):
    cell = next(c for c in load_cells(built_in("fixtures") / f"{case}.case.yaml") if c.engine_type == "vllm")
    assert kind_of_difference(*both(cell.scenario)) == case


@pytest.mark.parametrize(
    ("setting", "wrong"),
    [
        ("preempt_first", lambda value: True),
        ("max_num_batched_tokens", lambda value: value + 1),
        ("max_num_seqs", lambda value: value + 1),
        ("enable_caching", lambda value: False),
    ],
)
def test_a_bug_in_our_engine_is_caught(monkeypatch, setting, wrong):
    original = DynamoVllm.__init__

    def planted(rank, *arguments):
        original(rank, *arguments)
        owner = rank if hasattr(rank, setting) else rank.kv_cache_manager
        setattr(owner, setting, wrong(getattr(owner, setting)))

    monkeypatch.setattr(DynamoVllm, "__init__", planted)
    assert not all(agrees(seed).ok for seed in SEEDS)


def with_settings(monkeypatch, **changes):
    original = adapter.pool_settings
    monkeypatch.setattr(adapter, "pool_settings", lambda *arguments: original(*arguments) | changes)


def test_a_scheduler_that_cannot_go_on_is_a_stall(monkeypatch):
    with_settings(monkeypatch, num_blocks=1)
    log = find_target("vllm-scheduler").run(load_scenario(tight_decode_worker(0)))
    assert [event["requests"] for event in of(log, "stalled")] == [["a", "b"]]


def test_settings_that_vllm_refuses_give_its_reason(monkeypatch):
    with_settings(monkeypatch, max_num_seqs=9000)
    with pytest.raises(harness.UnsupportedError, match="must be greater than or equal to max_num_seqs"):
        find_target("vllm-scheduler").run(load_scenario(tight_decode_worker(0)))


def test_a_log_has_the_version_and_does_not_depend_on_earlier_runs():
    scenario = load_scenario(workload(3, "disaggregated"))
    first, second = (find_target("vllm-scheduler").run(scenario) for _ in range(2))
    assert first.header["target_version"] == "0.28.0"
    assert list(log_lines(first)) == list(log_lines(second))


def test_the_handoff_command_shows_every_field_and_names_what_it_left_out():
    result = CliRunner().invoke(cli, ["handoff", "--target", "vllm-scheduler"])
    assert result.exit_code == 0, result.output
    assert "not observable" not in result.output.partition("PASS")[0]
    assert "Not run: sglang" in result.output


def test_the_compare_command_on_a_trace(request):
    trace = request.config.rootpath / "examples" / "chat.jsonl"
    result = CliRunner().invoke(cli, ["compare", str(trace), "--num-workers", "2", "--against", "vllm-scheduler"])
    assert result.exit_code == 0, result.output
    assert "at the exact level, on 24 requests" in result.output
