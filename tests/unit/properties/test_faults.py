"""Random faults on requests that overlap, in the offline driver."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from harness.events.normalize import normalize
from harness.rule_sets import COORDINATOR_MESSAGES
from harness.testing import specs, specs_with_faults
from tests.builders import DYNAMO
from tests.oracles.parity.support import seeded, without_time_limit
from tests.unit.properties.support import assert_nothing_is_lost_or_left, by_request, every_engine_and_mode, full_log

AFTER_EVERY_DEADLINE_MS = 1e8


@every_engine_and_mode
@seeded(40)
@given(data=st.data())
def test_after_any_faults_all_ends_once_all_is_freed_and_later_requests_succeed(cell, data):
    spec = data.draw(specs_with_faults(*cell, rules=DYNAMO))
    largest = max(spec["requests"], key=lambda request: request["input_tokens"] + request["output_tokens"])
    # Enough to visit every worker.
    later = [largest | {"id": f"later{n}", "arrival_time_ms": AFTER_EVERY_DEADLINE_MS} for n in range(3)]
    spec = {key: value for key, value in spec.items() if key != "max_in_flight"}
    spec["requests"] = spec["requests"] + later
    log = full_log(spec)
    assert_nothing_is_lost_or_left(spec, log)
    ends = by_request(log, "terminal")
    assert [ends[request["id"]]["status"] for request in later] == ["completed"] * 3
    if not any(fault["kind"] == "kill" for fault in spec["faults"]):
        struck = {fault["request"] for fault in spec["faults"]}
        assert {end["status"] for name, end in ends.items() if name not in struck} == {"completed"}


@every_engine_and_mode
@seeded(10)
@given(data=st.data())
def test_duplicating_every_message_changes_nothing(cell, data):
    engine, mode = cell
    spec = without_time_limit(data.draw(specs(engine, "disaggregated", mode, max_requests=8, rules=DYNAMO)))
    faults = [
        {"kind": "duplicate", "request": request["id"], "message": message}
        for request in spec["requests"]
        for message in COORDINATOR_MESSAGES
    ]
    log = full_log(spec | {"faults": faults})
    # A fault event has a say in the canonical order of its instant.
    rest = normalize(replace(log, events=[event for event in log.events if event["kind"] != "fault"]))
    assert rest.events == full_log(spec).events
