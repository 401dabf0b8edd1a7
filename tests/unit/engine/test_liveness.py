"""Where each request fits alone, all complete, also where Dynamo's rules reach a dead end."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.events.log import EventLog
from harness.testing.strategies import seeded_spec, specs
from tests.builders import DYNAMO, DYNAMO_1_6, POLYNOMIAL, aggregated, disaggregated
from tests.oracles.parity.support import dead_ends, every_version_and_cell, seeded, without_time_limit

CAPTURE = {"capture": {"tokens": True, "blocks": True}}


def assert_all_complete(spec):
    replay = harness.replay(spec)
    statuses = {row["request_id"]: row["terminal_status"] for row in replay.rows()}
    assert statuses == {request["id"]: "completed" for request in spec["requests"]}
    return replay


def deadlocked(replay):
    return any("deadlocked" in warning for warning in replay.warnings)


@every_version_and_cell
@seeded(15)
@given(data=st.data())
def test_all_complete(rules, cell, data):
    assert_all_complete(without_time_limit(data.draw(specs(*cell, fits_alone=True, rules=rules))))


# On aggregated vLLM and TensorRT-LLM a waiting request holds no memory, so these seeds reach no dead end there.
@pytest.mark.parametrize("cell", [("vllm", "disaggregated"), ("sglang", "aggregated"), ("sglang", "disaggregated")])
@pytest.mark.parametrize("rules", [DYNAMO_1_6, DYNAMO])
def test_all_complete_beyond_dead_ends(rules, cell):
    reached = 0
    for seed in range(400):
        spec = without_time_limit(seeded_spec(seed, *cell, fits_alone=True, rules=rules))
        if deadlocked(assert_all_complete(spec)):
            assert dead_ends(spec), f"seed {seed}: the reference finishes"
            verdict = harness.check(assert_all_complete(spec | CAPTURE).log)
            assert verdict.ok, f"seed {seed}: {verdict.render()}"
            reached += 1
            if reached == 5:
                return
    pytest.fail(f"only {reached} dead ends were reached")


def test_of_two_part_prefilled_holders_the_one_that_is_named_goes_first():
    sglang = {"schedule_policy": "lpm", "chunked_prefill_size": 4, "clip_max_new_tokens": 2}
    rank = {"backend": "sglang", "block_size": 2, "num_gpu_blocks": 13, "timing_model": POLYNOMIAL, "sglang": sglang}
    events = assert_all_complete(aggregated([(40, 2, 6), (20, 8, 10), (40, 11, 2)], **rank)).log.events
    [at] = [position for position, event in enumerate(events) if event["kind"] == "unblocked"]
    assert (events[at]["request"], events[at]["holder"]) == ("r1", "r0")
    assert next(event["request"] for event in events[at:] if event["kind"] == "admitted") == "r0"


def stalled_before(kind, spec):
    """The message for a target that gets no further than the first event of this kind."""
    log = harness.replay(spec).log
    cut = next(position for position, event in enumerate(log.events) if event["kind"] == kind)
    stalled = {"t_ms": log.events[cut]["t_ms"], "kind": "stalled", "requests": ["r0"], "reason": "stuck"}
    (finding,) = harness.check(EventLog(log.header, [*log.events[:cut], stalled])).findings
    return finding.message


@pytest.mark.parametrize(
    ("kind", "holders"),
    [
        ("admitted", ""),
        ("source_held", "; memory on prefill worker 0 is held by [r0, r1]"),
        ("preempted", "; memory on decode worker 0 is held by [r0, r1]; memory on prefill worker 0 is held by [r1]"),
        ("unblocked", "; memory on prefill worker 0 is held by [r1]; memory on decode worker 0 is held by [r1]"),
        ("terminal", "; memory on decode worker 0 is held by [r0, r1]"),
        ("worker_final", ""),
    ],
)
def test_a_stall_names_who_holds_the_memory(kind, holders):
    spec = disaggregated([(0, 4, 2), (0, 8, 2)], decode={"num_gpu_blocks": 3})
    assert stalled_before(kind, spec) == f"the target stalled with [r0] unfinished: stuck{holders}"
