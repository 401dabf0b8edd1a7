"""Faults and rendezvous order on real processes. The cases in `fixtures/` cover each single fault."""

import signal
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.checks import check
from harness.checks.handoff_summary import fixture
from harness.targets.base import TargetOptions
from harness.targets.live.control import Channel, HalfJob, Report, Waiting
from harness.targets.live.fleet import WorkerHandle, WorkerProcess
from harness.targets.live.target import LiveTarget
from harness.testing.strategies import specs_with_faults
from harness.workload.scenario import in_every_pool, load_scenario
from tests.builders import DYNAMO, disaggregated
from tests.integration.live.test_against_offline import CAPTURE, QUICK, a_few_examples, conforming, of, sped_up

both_orders = pytest.mark.parametrize("engine_type", ["vllm", "sglang"])
CANCEL = {"kind": "cancel", "state": "activating"}


def with_faults(spec, *faults):
    return spec | {"faults": [{"request": "r0"} | fault for fault in faults]}


def sound(spec):
    log = LiveTarget(TargetOptions(timeout_s=20)).run(load_scenario(spec))
    verdict = check(log)
    assert verdict.ok, verdict.render()
    return log


def ends(log):
    return {event["request"]: (event["status"], event["output_length"]) for event in of(log, "terminal")}


@both_orders
@a_few_examples
@given(data=st.data())
def test_random_faults_among_overlapping_requests_break_no_invariant(engine_type, data):
    spec = sped_up(data.draw(specs_with_faults(engine_type, rules=DYNAMO)))
    spec["faults"] = list({(f["request"], f.get("state"), f.get("message")): f for f in spec["faults"]}.values())
    spec["topology"]["rendezvous_first"] = data.draw(st.sampled_from([None, "source", "destination"]))
    sound(spec | CAPTURE)


@both_orders
@pytest.mark.parametrize(
    ("mishap", "end", "decodes"),
    [
        ({"kind": "duplicate", "message": "activate"}, ("canceled", 0), False),
        ({"kind": "delay", "message": "cancel"}, ("canceled", 0), False),
        ({"kind": "drop", "message": "cancel"}, ("canceled", 0), True),
        ({"kind": "drop", "message": "activated"}, ("completed", 3), True),
    ],
)
def test_a_cancel_just_after_the_activation_meets_a_mishap(engine_type, mishap, end, decodes):
    spec = with_faults(disaggregated([(0, 8, 3)], backend=engine_type, **QUICK), CANCEL, mishap)
    log = conforming(spec)
    assert ends(log) == {"r0": end}
    assert any(event["pool"] == "decode" for event in of(log, "admitted")) == decodes


@pytest.mark.parametrize("capture", [{}, CAPTURE])
def test_a_killed_decode_worker_gets_sigkill_and_its_requests_keep_their_tokens(capture, monkeypatch):
    codes, end = [], WorkerProcess.end
    monkeypatch.setattr(WorkerProcess, "end", lambda process: codes.append(end(process)))
    # The second request ends while the first decodes, and lets the third arrive.
    rows = [(0, 4, 100_000), (0, 8, 2), (0, 4, 1), (0, 4, 2)]
    spec = disaggregated(rows, num_gpu_blocks=30_000) | {"max_in_flight": 2} | capture
    spec = with_faults(spec, {"kind": "kill", "request": "r2", "state": "transferring", "pool": "decode"})
    log = sound(spec)
    status, tokens = ends(log)["r0"]
    assert status == "failed"
    assert tokens >= 2
    assert ends(log)["r3"] == ("completed", 2)
    assert bool(of(log, "token")) == bool(capture)
    killed, *at_the_end = (code for code in codes if code is not None)
    assert (killed, len(at_the_end)) == (-signal.SIGKILL, 2)


@pytest.mark.parametrize(
    ("engine_type", "mode", "first"),
    list(product(["vllm", "sglang"], ["full_prompt", "destination_missing"], ["source", "destination"])),
)
def test_the_second_half_leaves_when_the_first_is_at_the_rendezvous(engine_type, mode, first, monkeypatch):
    steps, send, hear = [], Channel.send, WorkerHandle._hear

    def spy_on_send(channel, message):
        if isinstance(message, HalfJob):
            steps.append(channel._on_message.__self__.setup.pool.name)
        send(channel, message)

    def spy_on_hear(worker, message):
        if isinstance(message, Report):
            steps.extend("there" for notice in message.notices if isinstance(notice, Waiting))
        hear(worker, message)

    monkeypatch.setattr(Channel, "send", spy_on_send)
    monkeypatch.setattr(WorkerHandle, "_hear", spy_on_hear)
    conforming(in_every_pool(fixture(engine_type, mode, first), {"rules": DYNAMO}, has_handoff=True))
    assert steps == ["prefill", "there", "decode"][:: 1 if first == "source" else -1]
