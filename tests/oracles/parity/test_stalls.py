"""A replay that Dynamo cannot finish is a finding, and one that it cannot start is refused."""

import json

import pytest
from click.testing import CliRunner

from harness.cli import cli
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.oracles.parity.support import aggregated, disaggregated, needs_dynamo

ABORT, HANG = "effect-free zero-duration pass", "no result within 1 s of processor time"
FULL_DECODE = [(0, 4, 1), (100, 4, 2), (100, 8, 2)]
STALLS = {
    "vllm handoff": (disaggregated(FULL_DECODE, decode={"num_gpu_blocks": 3}), "r1, r2", ABORT),
    "sglang handoff": (disaggregated(FULL_DECODE, backend="sglang", decode={"num_gpu_blocks": 3}), "r1, r2", HANG),
    "sglang admission": (aggregated([(0, 4, 1), (50, 8, 4)], backend="sglang", num_gpu_blocks=3), "r1", ABORT),
    "sglang output, with a request still to come": (
        aggregated(
            [(0, 4, 1), (50, 4, 20), (900, 4, 1)], backend="sglang", num_gpu_blocks=3, sglang={"clip_max_new_tokens": 2}
        ),
        "r1",
        HANG,
    ),
    "closed loop": (aggregated([(0, 4, 1), (0, 4, 6)], num_gpu_blocks=2) | {"max_in_flight": 1}, "r1", ABORT),
}
REFUSALS = {
    "cannot inject `faults`": disaggregated([(0, 4, 2)])
    | {"faults": [{"kind": "cancel", "request": "r0", "state": "transferring"}]},
    "external timing": aggregated([(0, 4, 2)], timing_model={"type": "external", "provider": "aic"}),
    "native_host_offload": aggregated([(0, 4, 2)], native_host_offload={"num_host_blocks": 4}),
    "trtllm has no handoff": disaggregated([(0, 4, 2)], backend="trtllm", rules=DYNAMO),
}


def replay_on_dynamo(spec):
    arguments = ["replay", "-", "--target", "dynamo-offline"]
    return CliRunner().invoke(cli, arguments, input=json.dumps(spec), catch_exceptions=False)


@needs_dynamo
@pytest.mark.parametrize(("spec", "stuck", "reason"), STALLS.values(), ids=STALLS)
def test_a_stall_is_exit_1_and_names_only_the_stuck_requests(spec, stuck, reason):
    result = replay_on_dynamo(spec)
    assert result.exit_code == 1
    assert f"[no-stall]: the target stalled with [{stuck}] unfinished" in result.stderr
    assert reason in result.stderr
    assert result.stderr.count("  rule: ") == 1


@needs_dynamo
def test_a_stall_at_the_instant_of_an_arrival_names_that_request(dynamo):
    spec = aggregated([(0, 4, 1), (0, 8, 4)], backend="sglang", num_gpu_blocks=3) | {"max_in_flight": 1}
    assert "r1" in dynamo.run(load_scenario(spec)).events[-1]["requests"]


@pytest.mark.parametrize(("reason", "spec"), REFUSALS.items(), ids=REFUSALS)
def test_what_cannot_run_is_exit_2_with_the_reason(reason, spec):
    result = replay_on_dynamo(spec)
    assert (result.exit_code, result.stdout) == (2, "")
    assert reason in result.stderr
