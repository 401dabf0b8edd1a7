from copy import deepcopy

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.checks import check, compare_logs
from harness.events.log import EventLog
from harness.events.normalize import normalize
from tests.unit.checks.logs import AGG, SOUND, SOURCE_FIRST, log_of, moved


@st.composite
def damaged_logs(draw):
    """A sound log on a coarse clock, which makes many ties, with some events swapped, lost or repeated."""
    log = draw(st.sampled_from(list(SOUND.values())))
    tick = draw(st.sampled_from([1, 15, 1000]))
    events = list(log.events)
    times = [event["t_ms"] // tick * tick for event in events]
    positions = st.integers(0, len(events) - 1)
    for here, there, swap in draw(st.lists(st.tuples(positions, positions, st.booleans()), max_size=3)):
        events[here], events[there] = events[there], events[here if swap else there]
    return EventLog(log.header, [event | {"t_ms": time} for event, time in zip(events, times, strict=True)])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(damaged_logs())
def test_normalizing_is_idempotent_and_changes_no_verdict(log):
    original = deepcopy(log)
    normal = normalize(log)
    assert log == original
    assert normalize(normal) == normal
    before, after = check(log), check(normal)
    assert (before.passed, before.not_observable) == (after.passed, after.not_observable)
    assert compare_logs(log, normal, "exact").ok


def test_block_names_and_the_order_of_requests_in_an_instant_do_not_show():
    renamed = [e | {"blocks": [99 - block for block in e["blocks"]]} if "blocks" in e else e for e in AGG.events]
    b_first = sorted(renamed[:6], key=lambda event: event["request"] != "b") + renamed[6:]
    assert b_first != renamed
    assert normalize(EventLog(AGG.header, b_first)) == normalize(AGG)
    assert [event["blocks"] for event in normalize(AGG).events if event["kind"] == "arrived"][:2] == [[0, 1], [0, 2]]


def test_the_tail_and_the_cleanups_have_one_order():
    log = moved(SOURCE_FIRST, "source_released", "b", before="terminal")
    log = moved(log, "destination_canceled", "c", before="source_canceled")
    assert log != SOURCE_FIRST
    assert normalize(log) == normalize(SOURCE_FIRST)


def test_the_kv_events_of_one_worker_keep_their_order():
    log = log_of("0 kv_stored b agg/0 0 [0]\n0 kv_removed - agg/0 [0]\n0 kv_stored a agg/0 0 [0]")
    assert normalize(log) == log


def test_nothing_moves_across_instants():
    log = log_of("0 placed b agg/0\n0.000000001 placed a agg/0")
    assert normalize(log) == log


def test_a_worker_is_unblocked_after_the_activation_of_the_holder():
    log = log_of("0 destination_activated b decode/0\n0 unblocked a decode/0 b")
    assert normalize(log) == log
