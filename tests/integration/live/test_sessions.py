from math import inf
from types import SimpleNamespace
from uuid import UUID

import pytest

from harness.engine.sequence import ENDLESS
from harness.handoff import frames
from harness.handoff.protocol import Action, Fact, Order, Outcome
from harness.targets.live.control import HALF_CLOSED, Job
from harness.targets.live.fleet import Watchdog
from harness.targets.live.journal import InFlightRequest, Journal
from harness.targets.live.passes import UNBLOCK_AFTER_MS
from tests.integration.live.bench import IDENTITY, Bench, ManualClock, name

ID = IDENTITY.handoff_id
RESERVE = ["ReserveDestination", "Accepted", "DestinationReserved"]
ACTIVATE = ["ActivateDestination", "Applied", "Complete"]
FRAMES = {
    "vllm": ["Register", "Registered", "SourceHeld", *RESERVE, *ACTIVATE],
    "sglang": ["Register", "Registered", *RESERVE, "SourceHeld", *ACTIVATE],
}
both_orders = pytest.mark.parametrize("engine_type", FRAMES)


def times(log):
    return {event["kind"]: event["t_ms"] for event in log}


def swap(which, *replacements):
    return lambda message: replacements if name(message) == which else [message]


@both_orders
@pytest.mark.parametrize("first", ["source", "destination"])
def test_nothing_starts_until_both_halves_have_met(engine_type, first):
    bench = Bench(engine_type)
    getattr(bench, first)()
    bench.clock.run(100)
    assert bench.recorder.events == []
    (bench.destination if first == "source" else bench.source)()
    at = times(bench.finish())
    assert bench.sent == FRAMES[engine_type]
    assert at["destination_reserved"] == (110 if engine_type == "vllm" else 100)
    steps = ("source_held", "destination_activated", "source_released", "first_token", "terminal")
    assert [at[step] for step in steps] == [110, 118, 118, 120, 124]
    assert bench.terminal["status"] == "completed"


@pytest.mark.parametrize("half", ["source", "destination"])
def test_a_lone_half_gives_up_after_30_seconds(half):
    bench = Bench()
    getattr(bench, half)()
    bench.clock.run()
    terminal, closed = bench.recorder.events
    assert (terminal["t_ms"], terminal["status"], closed["kind"]) == (30_000, "failed", HALF_CLOSED)
    assert "did not come" in terminal["reason"]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"order": Order.DESTINATION_FIRST}, "order"),
        ({"engine_type": "sglang"}, "engine type"),
        ({"identity": frames.Identity(ID, 99, IDENTITY.request_id)}, "another identity"),
    ],
)
def test_a_wrong_destination_is_refused_and_the_right_one_still_served(wrong, words):
    bench = Bench()
    bench.source()
    refused, right = bench.destination(**wrong), bench.destination()
    bench.clock.run()
    [refusal] = refused.heard
    assert isinstance(refusal, frames.Refusal)
    assert words in refusal.message
    assert right.heard[-1] == frames.Complete()


def test_an_id_is_refused_while_in_use_and_for_one_timeout_after():
    bench = Bench()
    bench.both()
    second = bench.destination()
    bench.source()
    assert "has a source already" in bench.recorder.events[0]["reason"]
    bench.clock.run(1017)
    late = bench.destination()
    bench.clock.run(1018)
    again = bench.both()
    bench.clock.run()
    assert "has a destination already" in second.heard[0].message
    assert "is retired" in late.heard[0].message
    assert again.heard[-1] == frames.Complete()


@both_orders
@pytest.mark.parametrize("repeated", FRAMES["vllm"][1:])
def test_a_repeated_frame_changes_nothing(engine_type, repeated):
    plain, bench = Bench(engine_type), Bench(engine_type, lambda message: [message] * (1 + (name(message) == repeated)))
    plain.both()
    bench.both()
    assert bench.finish() == plain.finish()
    assert bench.sent.count("Applied") == 1 + (repeated == "ActivateDestination")


@both_orders
@pytest.mark.parametrize("dropped", FRAMES["vllm"])
def test_whichever_frame_is_dropped_the_request_ends_once_and_nothing_leaks(engine_type, dropped):
    bench = Bench(engine_type, swap(dropped))
    bench.both()
    log = bench.finish()
    assert bench.terminal["status"] == ("completed" if dropped in ("SourceHeld", "Applied") else "failed")
    [done] = (event for event in log if event["kind"] == "handoff_completed")
    assert done["outcome"] == ("success" if dropped == "SourceHeld" else "canceled")


def test_the_deadline_is_the_timeout_plus_the_transfer():
    silent = Bench(timeout_ms=15)
    silent.relay = lambda message: [] if name(message) in ("Accepted", "DestinationReserved") else [message]
    slow = Bench(timeout_ms=15)
    for bench in (silent, slow):
        bench.both()
        bench.finish()
    assert silent.terminal["t_ms"] == 15 + 8
    assert "handoff_session_timeout_ms 15" in silent.terminal["reason"]
    assert slow.terminal["status"] == "completed"


@pytest.mark.parametrize(
    ("engine_type", "cut_ms", "canceled"),
    [
        ("vllm", 5, {"source_canceled": 10}),
        ("sglang", 5, {"source_canceled": 10, "destination_canceled": 5}),
        ("vllm", 14, {"source_canceled": 14, "destination_canceled": 14}),
    ],
)
def test_after_a_lost_connection_each_side_cancels_its_half_between_passes(engine_type, cut_ms, canceled):
    bench = Bench(engine_type)
    link = bench.both()
    bench.clock.run(cut_ms)
    link.lose()
    link.peer.lose()
    log = bench.finish()
    assert {kind: at for kind, at in times(log).items() if kind.endswith("_canceled")} == canceled
    assert (bench.terminal["t_ms"], bench.terminal["status"]) == (cut_ms, "failed")
    assert log[-1]["kind"] == "handoff_completed"
    assert "transfer_completed" not in times(log)


@pytest.mark.parametrize(
    ("instead_of", "message", "words"),
    [
        ("ActivateDestination", frames.Complete(), "may not send Complete"),
        ("ActivateDestination", frames.ActionRequest(1, Action.ACTIVATE_DESTINATION, ID), "number 1"),
        ("ActivateDestination", frames.ActionRequest(3, Action.ACTIVATE_DESTINATION, UUID(int=9)), "source canceled"),
        ("Registered", frames.Overloaded(), "overloaded"),
        ("Accepted", frames.DestinationReserved(ID, 8), "came in state asking"),
        ("Accepted", frames.ActionAck(0, Outcome.SUBMITTED), "not its own"),
        ("DestinationReserved", frames.BareFact(Fact.TRANSFER_COMPLETED, ID), "may not send BareFact"),
        ("DestinationReserved", frames.DestinationReserved(UUID(int=9), 8), "may not send DestinationReserved"),
    ],
)
def test_a_frame_out_of_turn_ends_the_session_without_an_activation(instead_of, message, words):
    bench = Bench(relay=swap(instead_of, message))
    bench.both()
    assert "destination_activated" not in times(bench.finish())
    assert bench.terminal["status"] == "failed"
    assert words in bench.terminal["reason"]


@pytest.mark.parametrize(
    ("engine_type", "small", "status", "cleanup"),
    [
        ("vllm", "prefill", "rejected", []),
        ("vllm", "decode", "failed", ["source_canceled"]),
        ("sglang", "prefill", "rejected", ["destination_canceled"]),
        ("sglang", "decode", "failed", []),
    ],
)
def test_a_refusal_by_either_engine_goes_through_the_coordinators_cleanup(engine_type, small, status, cleanup):
    bench = Bench(engine_type, **{small: {"num_gpu_blocks": 1}})
    bench.both()
    kinds = [event["kind"] for event in bench.finish()]
    assert kinds[kinds.index("terminal") + 1 :] == [*cleanup, "handoff_completed"]
    assert bench.terminal["status"] == status
    assert "needs 2 blocks" in bench.terminal["reason"]
    assert bench.sent[-1] == "Abort"


def test_a_source_given_up_before_the_rendezvous_takes_nothing_and_turns_its_destination_away():
    bench = Bench()
    bench.source()
    bench.rendezvous.give_up(ID, "the client left")
    late = bench.destination()
    assert [event["kind"] for event in bench.finish()] == ["terminal", "handoff_completed"]
    assert bench.terminal["reason"] == "the client left"
    assert "is retired" in late.heard[0].message


def test_a_cancel_that_passes_its_reservation_leaves_the_destination_untouched():
    cancel = frames.ActionRequest(7, Action.CANCEL_DESTINATION, ID)
    bench = Bench("sglang", lambda message: [cancel, message] if name(message) == "ReserveDestination" else [message])
    bench.both()
    assert "placed" not in times(bench.finish())
    assert bench.sent[3:5] == ["Noop", "Failed"]


@both_orders
def test_giving_up_while_both_sides_own_memory_drains_both(engine_type):
    bench = Bench(engine_type)
    bench.both()
    bench.clock.run(14)
    assert all(runner.ranks[0].used_blocks for runner in (bench.prefill, bench.decode))
    bench.rendezvous.give_up(ID, "shutting down")
    at = times(bench.finish())
    assert (at["source_canceled"], at["destination_canceled"]) == (14, 14)


def test_a_silent_connection_holds_up_nobody_and_is_closed_after_30_seconds():
    bench = Bench(relay=swap("Register"))
    silent = bench.destination()
    bench.relay = lambda message: [message]
    served = bench.both()
    bench.clock.run(29_999)
    assert served.heard[-1] == frames.Complete()
    assert silent.peer.open
    bench.clock.run(30_000)
    assert not silent.peer.open


def test_a_deadlocked_worker_lets_the_holder_go_first_after_a_rest():
    bench = Bench(decode={"num_gpu_blocks": 3})
    runner, [rank], ended = bench.decode, bench.decode.ranks, []
    owner = SimpleNamespace(finished=lambda sequence: ended.append((sequence.id, sequence.status)))
    # Their reservations fill the pool, and the first then needs one block more.
    sequences = [runner.sequence_for(Job(f"r{n}", 0, 4 * n, 2, [(n, ENDLESS)], False), owner) for n in (1, 2)]
    for sequence in sequences:
        runner.add_handoff(rank, sequence, lambda: None, lambda: None)
    for sequence, until in zip(sequences, (10, inf), strict=True):
        runner.activate(rank, sequence)
        bench.clock.run(until)
    unblocked = next(event for event in bench.recorder.events if event["kind"] == "unblocked")
    assert (unblocked["t_ms"], unblocked["request"], unblocked["holder"]) == (2 + UNBLOCK_AFTER_MS, "r1", "r2")
    assert sorted(ended) == [("r1", "completed"), ("r2", "completed")]


def test_the_earliest_end_stands_even_if_it_is_heard_of_last():
    ends = []
    journal = Journal(Bench().spec, [], lambda request, terminal: ends.append(terminal["status"]), lambda flight: None)
    journal.flights["r0"] = InFlightRequest(Bench().request, 2)
    for at, pool, status in ((5.0, "decode", "failed"), (3.0, "prefill", "rejected")):
        event = {"t_ms": at, "request": "r0"}
        closed = {"kind": HALF_CLOSED, "pool": pool, "outcome": "canceled"}
        journal.take([event | {"kind": "terminal", "status": status}, event | closed])
    assert [(event["t_ms"], event["kind"]) for event in journal.merged()] == [(3, "terminal"), (5, "handoff_completed")]
    assert ends == ["rejected"]


def test_the_watchdog_excuses_modelled_work_and_its_own_absence():
    clock = ManualClock()
    watchdog = Watchdog(clock, None)
    watchdog.progress(busy_until_ms=100_000)
    while not watchdog.expired():
        clock.time += 100
    assert clock.time == 160_100
    watchdog.progress()
    clock.time += 3_600_000
    assert not watchdog.expired()
