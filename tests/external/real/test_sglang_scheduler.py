"""The `sglang-scheduler` target: what it reports of SGLang's own scheduler. `test_parity.py` compares the replayer."""

import json
import shlex

import pytest
from click.testing import CliRunner

import harness
from harness.checks import check, compare_logs
from harness.cli import cli
from harness.events.files import log_lines
from harness.targets.environments import built_python
from harness.targets.registry import find_target
from harness.workload.scenario import load_scenario
from tests.external.real.parity import workload
from tests.external.real.put_back import cells_of

TARGET = "sglang-scheduler"
FIELDS = ("id", "arrival_time_ms", "input_tokens", "output_tokens")
pytestmark = pytest.mark.skipif(not built_python(TARGET), reason=f"needs `harness setup {TARGET}`")


def spec(requests, *, handoff=False, faults=(), **rank):
    """Prefills take 10 ms, decode steps 2 and transfers 5."""
    one = {"initial_workers": 1}
    pools = {"kind": "disaggregated", "prefill": one, "decode": one, "handoff_latency_ms": 5}
    timing = {"type": "fixed", "prefill_ms": 10, "decode_ms": 2}
    usual = {"block_size": 4, "num_gpu_blocks": 512, "async_scheduling": False, "timing_model": timing}
    return {
        "topology": pools if handoff else {"kind": "aggregated", "workers": one},
        "engine": {"rank": {"backend": "sglang", "rules": "sglang-1.0"} | usual | rank},
        "capture": {"tokens": True, "blocks": True},
        "requests": [dict(zip(FIELDS, request, strict=True)) for request in requests],
        "faults": list(faults),
    }


def run(document):
    return find_target(TARGET).run(load_scenario(document))


def of(log, kind, field="t_ms"):
    return [event[field] for event in log.events if event["kind"] == kind]


def defect(name):
    cell = next(cell for id_, cell in cells_of(TARGET).items() if id_.startswith(f"defects/sglang-{name}."))
    return find_target(TARGET).run(cell.scenario)


@pytest.mark.parametrize(("overlap", "admitted_ms", "first_token_ms"), [(False, 10, 20), (True, 10, 22)])
def test_overlap_makes_an_arrival_wait_one_more_pass(overlap, admitted_ms, first_token_ms):
    log = run(spec([("a", 0, 8, 4), ("b", 5, 8, 1)], async_scheduling=overlap))
    assert (of(log, "admitted"), of(log, "first_token")) == ([0, admitted_ms], [10, first_token_ms])
    assert of(log, "worker_final", "used_blocks") == [0]


def test_a_handoff_gives_its_first_two_tokens_together():
    log = run(spec([("a", 0, 10, 3)], handoff=True))
    assert of(log, "destination_reserved", "missing_tokens") == [12]
    assert (of(log, "source_held"), of(log, "source_released"), of(log, "token")) == ([10], [15], [17, 17, 19])


def test_a_source_waits_300_virtual_seconds_for_a_reservation():
    log = run(spec([("a", 0, 8, 3)], handoff=True, faults=[{"kind": "drop", "request": "a", "message": "reserved"}]))
    assert (of(log, "terminal"), of(log, "terminal", "status")) == ([300_000], ["failed"])
    assert check(log).ok


def test_a_destination_keeps_its_pages_for_30_virtual_seconds_without_an_answer():
    cancel = {"kind": "cancel", "request": "a", "after": "admitted", "delay_ms": 1, "pool": "decode"}
    lost = {"kind": "drop", "request": "a", "message": "canceled"}
    log = run(spec([("a", 0, 8, 3)], handoff=True, faults=[cancel, lost]))
    assert of(log, "destination_canceled") == [30_001]
    assert check(log).ok


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ignore-eos-never-admitted", ["WAITING list has stuck (prompt 4, max_new_tokens 10, ignore_eos)", "16 of 16"]),
        ("prompt-never-admitted", ["WAITING list has stuck (prompt 48,", "64 of 64", "pages of 16"]),
        ("prompt-never-reserved", ["PD_PREALLOC list has stuck (prompt 513,", "num_reserved_decode_tokens is 512"]),
    ],
)
def test_a_hang_names_the_queue_the_request_and_the_figures(name, words):
    (reason,) = of(defect(name), "stalled", "reason")
    assert [part for part in words if part not in reason] == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("chunk-starves-decode", ["17 of 20 tokens", "CHUNKED list has chunked (prompt 22,", "holds"]),
        ("reservation-starves-decode", ["5 of 8 tokens", "PD_RECEIVING list has reserved (prompt 24,", "holds 24"]),
    ],
)
def test_a_starved_request_names_what_holds_the_memory(name, words):
    (reason,) = (event["reason"] for event in defect(name).events if event.get("status") == "failed")
    assert [part for part in words if part not in reason] == []


def test_an_abort_spares_the_request_whose_id_is_longer():
    cancel = {"kind": "cancel", "request": "r1", "after": "first_token"}
    log = run(spec([("r1", 0, 8, 5), ("r10", 0, 8, 5)], faults=[cancel]))
    assert of(log, "terminal", "status") == ["canceled", "completed"]


@pytest.mark.parametrize("handoff", [False, True])
def test_requests_without_output_are_as_in_the_replayer(handoff):
    scenario = load_scenario(spec([("a", 0, 8, 0), ("b", 0, 9, 2), ("c", 30, 8, 0)], handoff=handoff))
    verdict = compare_logs(*(find_target(name).run(scenario) for name in ("offline", TARGET)), "exact")
    assert verdict.ok, verdict.render()


def test_settings_that_sglang_refuses_give_its_reason():
    with pytest.raises(harness.UnsupportedError, match="No prompt fits"):
        run(spec([("a", 0, 1, 1)], num_gpu_blocks=1))


def test_a_log_has_the_version_and_does_not_depend_on_earlier_runs():
    first, second = (run(workload(TARGET, "disaggregated", 3)) for _ in range(2))
    assert first.header["target_version"] == "1.0.1"
    assert list(log_lines(first)) == list(log_lines(second))


def test_a_checkout_with_another_interface_is_not_blamed(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "__init__.py").touch()
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(tmp_path))} exec {built_python(TARGET)} "$@"\n')
    python.chmod(0o755)
    (path := tmp_path / "spec.json").write_text(json.dumps(spec([("a", 0, 8, 2)])))
    options = ["--against", TARGET, "--target-python", str(python)]
    result = CliRunner().invoke(cli, ["compare", str(path), *options])
    assert result.exit_code == 3, result.output
    assert "does not know the interface of SGLang" in " ".join(result.output.split())
