import pytest

from harness.conformance.expectations import check_expectations
from harness.events.log import EventLog
from harness.spec.case import EventExpectation, OrderExpectation, RequestExpectation, RunningExpectation

EVENTS = [
    {"t_ms": 0.0, "kind": "admitted", "request": "a", "reused_input_tokens": 4},
    {"t_ms": 2.0, "kind": "token", "request": "a", "index": 0},
    {"t_ms": 2.0, "kind": "kv_stored", "request": "a", "blocks": [7, 8]},
    {"t_ms": 3.0, "kind": "admitted", "request": "a", "reused_input_tokens": 8},
    {"t_ms": 4.0, "kind": "token", "request": "a", "index": 1},
    {"t_ms": 4.0, "kind": "terminal", "request": "a", "status": "failed", "output_length": 2, "reason": "no blocks"},
]
OBSERVES = {
    "admitted": ["reused_input_tokens"],
    "preempted": [],
    "token": ["index"],
    "kv_stored": ["blocks"],
    "terminal": ["status", "output_length", "reason"],
}


def request(id="a", **claims):
    return RequestExpectation(id=id, **claims)


def event(kind, **values):
    return EventExpectation(kind=kind, **values)


def order(*kinds):
    return OrderExpectation(sequence=[{"kind": kind} for kind in kinds])


def result(expectation, clock="virtual", observes=OBSERVES):
    outcome = check_expectations(EventLog({"clock": clock, "observes": observes}, EVENTS), {"here": expectation})
    return "broken" if outcome.broken else "not observable" if outcome.not_observable else "holds"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (request(status="failed"), request(status="completed")),
        (request(status="failed"), request("b", status="failed")),
        (request(output_length=2), request(output_length=0)),
        (request(first_reuse=4), request(first_reuse=8)),
        (request(reason_contains="blocks"), request(reason_contains="tokens")),
        (event("token"), event("preempted")),
        (event("token", index=0), event("token", index=2)),
        (event("token", request="a"), event("token", request="b")),
        (event("token", count=2), event("token", count=1)),
        (event("preempted", count=0), event("token", count=0)),
        (event("kv_stored", blocks=2), event("kv_stored", blocks=7)),
        (event("token", at_ms=[2, 4.000001]), event("token", at_ms=[2, 4.000002])),
        (event("token", at_ms=[2, 4]), event("token", at_ms=[2])),
        (event("token", not_before_ms=2), event("token", not_before_ms=2.1)),
        (order("admitted", "token", "kv_stored"), order("admitted", "kv_stored", "token")),
        (order("admitted", "token"), order("token", "admitted")),
        (order("token", "terminal"), order("token", "token")),
        (order("token", "terminal"), order("token", "preempted")),
    ],
)
def test_each_expectation_can_hold_and_can_break(right, wrong):
    assert (result(right), result(wrong)) == ("holds", "broken")


def test_requests_have_no_order_within_one_instant():
    def broken(t_ms):
        events = [{"t_ms": 1.0, "kind": "arrived", "request": "a"}, {"t_ms": t_ms, "kind": "terminal", "request": "b"}]
        return bool(check_expectations(EventLog({}, events), {"here": order("terminal", "arrived")}).broken)

    assert (broken(1.0), broken(2.0)) == (False, True)


def test_a_real_clock_is_held_to_the_number_of_times_only():
    assert result(event("token", at_ms=[50, 60]), "real") == "holds"
    assert result(event("token", at_ms=[2]), "real") == "broken"


@pytest.mark.parametrize(
    "expectation", [event("kv_removed", count=0), event("token", worker=0, count=0), order("token", "placed")]
)
def test_what_the_target_cannot_see_is_not_a_pass(expectation):
    assert result(expectation) == "not observable"


def test_a_log_that_declares_nothing_cannot_show_that_something_never_happened():
    assert result(event("preempted", count=0), observes=None) == "not observable"
    assert result(event("token", count=2), observes=None) == "holds"


def test_what_is_out_of_sight_does_not_hide_what_is_wrong():
    assert result(request(status="completed", first_reuse=4), observes={"terminal": ["status"]}) == "broken"
    assert result(order("terminal", "placed", "token")) == "broken"


def step(t_ms, kind, request, **fields):
    return {"t_ms": t_ms, "kind": kind, "request": request, **fields}


# `a` and `b` overlap. `c` begins as `b` is preempted, and `b` then only gets the token that was under way.
OVERLAP = [
    *(step(0, "arrived", name, input_length=10) for name in "abc"),
    step(1, "token", "a", index=0),
    step(2, "token", "b", index=0),
    step(3, "token", "a", index=1),
    step(4, "token", "c", index=0),
    step(4, "preempted", "b"),
    step(5, "token", "b", index=1),
    step(6, "terminal", "c"),
    step(7, "admitted", "b"),
    step(8, "token", "b", index=2),
]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ({"at_least": 2}, {"at_least": 3}),
        ({"at_most": 2}, {"at_most": 1}),
        ({"tokens_at_most": 23}, {"tokens_at_most": 22}),
    ],
)
def test_the_running_requests_are_counted_between_preemptions(right, wrong):
    seen = {"arrived": ["input_length"], "first_token": [], "token": ["index"]}

    def outcome(claim, events, observes):
        return check_expectations(EventLog({"observes": observes}, events), {"here": RunningExpectation(**claim)})

    assert not outcome(right, OVERLAP, seen).broken
    assert outcome(wrong, OVERLAP, seen).broken
    if "at_least" not in right:
        unseen = outcome(right, [event for event in OVERLAP if event["kind"] != "preempted"], seen)
        assert (unseen.broken, unseen.not_observable) == ([], {"preempted"})


@pytest.mark.parametrize(
    ("preemptions", "status", "seen"), [(0, "completed", 2), (1, "completed", 1), (0, "failed", 0)]
)
def test_a_server_shows_only_the_first_admission_of_a_whole_answer(preemptions, status, seen):
    events = [
        step(0, "admitted", "a", reused_input_tokens=0),
        step(1, "terminal", "a", status=status),
        {"t_ms": 2, "kind": "preemptions", "count": preemptions},
    ]
    wrong = {"first": request(first_reuse=4), "all": event("admitted", request="a", count=2)}
    assert len(check_expectations(EventLog({"specified": {"server": {}}}, events), wrong).broken) == seen
