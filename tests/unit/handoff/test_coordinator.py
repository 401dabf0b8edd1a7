import pytest

from harness.handoff.coordinator import Coordinator
from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase, ProtocolError

SOURCE = [(0, Outcome.SUBMITTED), Fact.SOURCE_HELD]
DESTINATION = [(0, Outcome.ACCEPTED), Fact.DESTINATION_RESERVED]
TAIL = [(2, Outcome.SCHEDULED), Fact.TRANSFER_COMPLETED, (3, Outcome.APPLIED), (4, Outcome.APPLIED)]
PATHS = {
    Order.SOURCE_FIRST: [*SOURCE, (1, Outcome.ACCEPTED), Fact.DESTINATION_RESERVED, *TAIL],
    Order.DESTINATION_FIRST: [*DESTINATION, (1, Outcome.SUBMITTED), Fact.SOURCE_HELD, *TAIL],
}
BOTH = [Action.CANCEL_SOURCE, Action.CANCEL_DESTINATION]


def give(coordinator, given):
    return coordinator.on_fact(given) if isinstance(given, Fact) else coordinator.on_outcome(*given)


def after(steps, order=Order.SOURCE_FIRST):
    coordinator = Coordinator(order)
    coordinator.start()
    for given in PATHS[order][:steps]:
        give(coordinator, given)
    return coordinator


@pytest.mark.parametrize(
    ("order", "first_two"),
    [
        (Order.SOURCE_FIRST, ["SubmitPrefill", "ReserveDestination"]),
        (Order.DESTINATION_FIRST, ["ReserveDestination", "SubmitPrefill"]),
    ],
)
def test_the_normal_path(order, first_two):
    coordinator = after(8, order)
    assert coordinator.actions == [*first_two, "StartTransfer", "ActivateDestination", "ReleaseSource", "Complete"]
    assert coordinator.phase is Phase.SUCCEEDED


@pytest.mark.parametrize("order", Order)
@pytest.mark.parametrize("stop", [Fact.FAILED, Fact.TIMED_OUT, Fact.CANCELED])
@pytest.mark.parametrize("steps", range(8))
def test_a_stop_cancels_every_side_that_was_asked_and_completes_when_they_answer(order, stop, steps):
    coordinator = after(steps, order)
    cancels = coordinator.on_fact(stop)
    first_side = BOTH[:1] if order is Order.SOURCE_FIRST else BOTH[1:]
    assert [action for _, action in cancels] == (first_side if steps < 2 else BOTH)
    answers = [coordinator.on_outcome(number, Outcome.NOOP) for number, _ in cancels]
    assert [action for issued in answers for _, action in issued] == [Action.COMPLETE]
    assert answers[-1]
    assert coordinator.phase is Phase.CANCELED


def test_a_stop_before_the_start_completes_at_once():
    coordinator = Coordinator(Order.SOURCE_FIRST)
    assert coordinator.on_fact(Fact.CANCELED) == [(0, Action.COMPLETE)]
    assert coordinator.start() == []


def test_a_release_under_way_clears_the_source():
    coordinator = after(7)
    coordinator.on_fact(Fact.CANCELED)
    assert coordinator.on_outcome(4, Outcome.APPLIED) == []
    assert coordinator.on_outcome(6, Outcome.APPLIED) == [(7, Action.COMPLETE)]


def test_a_late_answer_does_not_resume_the_normal_path():
    coordinator = after(6)
    coordinator.on_fact(Fact.TIMED_OUT)
    assert coordinator.on_outcome(3, Outcome.APPLIED) == []
    assert coordinator.phase is Phase.CLEANING_UP


@pytest.mark.parametrize("steps", range(1, 9))
def test_repeats_are_ignored(steps):
    coordinator = after(steps)
    phase = coordinator.phase
    assert [give(coordinator, given) for given in PATHS[Order.SOURCE_FIRST][:steps]] == [[]] * steps
    assert coordinator.phase is phase


@pytest.mark.parametrize(
    ("steps", "given", "words"),
    [
        (0, Fact.SOURCE_HELD, "SourceHeld came in state submitting, which waits for Submitted"),
        (4, Fact.TRANSFER_COMPLETED, "waits for Scheduled"),
        (1, (5, Outcome.APPLIED), "never issued"),
        (1, (0, Outcome.FAILED), "ended as Submitted, and now as Failed"),
        (6, (3, Outcome.NOOP), "ActivateDestination cannot end as Noop"),
    ],
)
def test_an_illegal_input_is_an_error_that_changes_nothing(steps, given, words):
    coordinator = after(steps)
    with pytest.raises(ProtocolError, match=words):
        give(coordinator, given)
    for step in PATHS[Order.SOURCE_FIRST][steps:]:
        give(coordinator, step)
    assert coordinator.phase is Phase.SUCCEEDED


def test_a_cancel_must_not_fail():
    coordinator = after(0)
    ((number, _),) = coordinator.on_outcome(0, Outcome.FAILED, "no room")
    with pytest.raises(ProtocolError, match="CancelSource cannot end as Failed"):
        coordinator.on_outcome(number, Outcome.FAILED)
