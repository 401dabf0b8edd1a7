"""What faults do to requests that overlap, and to times. The cases in `fixtures/` cover a request that is alone."""

import pytest

import harness
from tests.builders import aggregated, column, disaggregated


def with_faults(spec, *faults, timeout_ms=100):
    spec["topology"]["handoff_session_timeout_ms"] = timeout_ms
    spec |= {"faults": [{"request": "r0"} | fault for fault in faults], "capture": {"tokens": True, "blocks": True}}
    verdict = harness.check(harness.replay(spec).log)
    assert verdict, verdict
    return spec


def test_a_killed_decode_worker_takes_its_other_requests_along_with_the_tokens_that_they_got():
    kill = {"kind": "kill", "request": "r1", "state": "transferring", "pool": "decode"}
    spec = with_faults(disaggregated([(0, 4, 40), (11, 4, 2), (50, 4, 2)]), kill)
    assert column(spec, "terminal_status") == ["failed", "failed", "completed"]
    # r0 decodes from 14. The kill comes at 22, when r1 is reserved at the end of the pass that gave the fourth token.
    assert column(spec, "output_length") == [4, 0, 2]
    assert column(spec, "terminal_time_ms")[:2] == [22, 22]


def test_a_killed_prefill_worker_spares_a_request_that_it_has_released():
    kill = {"kind": "kill", "request": "r1", "state": "prefilling", "pool": "prefill"}
    spec = with_faults(disaggregated([(0, 4, 40), (20, 4, 2)]), kill)
    assert column(spec, "terminal_status") == ["completed", "failed"]


def test_the_deadline_is_the_timeout_plus_the_transfer():
    spec = with_faults(disaggregated([(5, 8, 2)]), {"kind": "drop", "message": "activate"})
    assert column(spec, "terminal_time_ms") == [5 + 100 + 8]


def test_a_delay_shifts_the_handoff():
    spec = with_faults(disaggregated([(0, 8, 1)]), {"kind": "delay", "message": "reserved", "delay_ms": 7})
    assert column(spec, "first_token_ms") == [10 + 7 + 8 + 2]


def test_a_canceled_transfer_does_not_move_the_clock():
    spec = with_faults(disaggregated([(0, 60, 1)]), {"kind": "cancel", "state": "transferring"})
    assert harness.replay(spec).log.events[-1]["t_ms"] == 10


def test_a_pending_deadline_does_not_put_off_the_breaking_of_a_deadlock():
    spec = disaggregated([(0, 4, 2), (0, 8, 2), (40, 4, 1)], workers=(1, 1), decode={"num_gpu_blocks": 3})
    spec = with_faults(spec, {"kind": "drop", "request": "r2", "message": "reserve"}, timeout_ms=5000)
    assert max(column(spec, "terminal_time_ms")[:2]) < 100


CANCEL = {"kind": "cancel", "request": "r0", "state": "new"}


@pytest.mark.parametrize(
    ("spec", "faults", "words"),
    [
        (aggregated([(0, 4, 1)]), [CANCEL], "state: .*disaggregated"),
        (disaggregated([(0, 4, 1)]), [CANCEL | {"request": "r00"}], r"faults\[0\].request: .*did you mean"),
        (disaggregated([(0, 4, 1)]), [CANCEL, CANCEL | {"kind": "fail"}], r"faults\[1\]: .*same point"),
        (disaggregated([(0, 4, 1)]), [CANCEL | {"state": "transfering"}], r"faults\[0\].state"),
    ],
)
def test_a_fault_that_could_not_strike_as_written_is_refused(spec, faults, words):
    with pytest.raises(harness.InputError, match=words):
        harness.replay(spec | {"faults": faults})


@pytest.mark.parametrize("target", ["offline", "live"])
def test_a_fault_that_never_strikes_is_warned_of(target):
    faults = {"kind": "duplicate", "message": "activate"}, {"kind": "drop", "message": "cancel"}
    spec = with_faults(disaggregated([(0, 8, 1)]), *faults, timeout_ms=60_000)
    [warning] = harness.replay(spec, target=target).warnings
    assert warning.startswith("the `drop` fault of request r0 never fired")
