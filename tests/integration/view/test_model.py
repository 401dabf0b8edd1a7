"""What is drawn, against times worked out by hand and against the replayer's own summary."""

import pytest

import harness
from harness.checks.history import History
from harness.events.files import read_log
from harness.events.log import EventLog
from harness.events.replies import reply_of
from harness.util.package_data import built_in
from harness.view import memory
from harness.view.phases import Phases
from tests.builders import aggregated
from tests.integration.view.support import as_a_client_sees, handoffs, log_of, page_summary, queueing, spans, without


def golden(name):
    return read_log(built_in("golden") / f"{name}.jsonl")


def test_a_handoff_has_all_five_phases():
    assert spans(handoffs(), "r1") == [
        ("queue", 1, 10),
        ("prefill", 10, 20),
        ("wait for memory", 20, 24),
        ("transfer", 24, 32),
        ("decode", 32, 38),
    ]


def test_sglang_waits_for_memory_before_its_prefill():
    phases = [span.phase for span in spans(handoffs(backend="sglang"), "r1")]
    assert phases == ["wait for memory", "prefill", "transfer", "decode"]


def test_a_preempted_request_waits_for_memory():
    log = golden("handoff/deadlock.vllm.full_prompt")
    assert spans(log, "small")[2:] == [("decode", 14, 16), ("wait for memory", 16, 22), ("decode", 22, 24)]
    assert spans(without(log, "preempted"), "small")[3:] == [("not observed", 16, 22), ("decode", 22, 24)]


def test_an_unseen_transfer_is_not_called_one():
    log = without(handoffs(), "transfer_started", "transfer_completed", "destination_accepted")
    assert spans(log, "r1")[2:4] == [("wait for memory", 20, 24), ("transfer or queue", 24, 32)]


def test_a_client_cannot_tell_queue_from_prefill():
    log = queueing()
    assert spans(log, "r1") == [("queue", 1, 16), ("prefill", 16, 28), ("decode", 28, 32)]
    for poorer in (as_a_client_sees(log), without(log, "admitted")):
        assert spans(poorer, "r1") == [("not observed", 1, 28), ("decode", 28, 32)]


def test_phases_cover_each_request_of_the_goldens():
    paths = sorted(built_in("golden").rglob("*.jsonl"))[::3]
    assert paths
    for path in paths:
        history = History(read_log(path))
        phases = Phases(history)
        for story in history.requests.values():
            own, end = phases.of(story), story.value("terminal", "t_ms")
            starts = [*(span.start_ms for span in own), phases.end_ms if end is None else end]
            assert starts == [story.value("arrived", "t_ms"), *(span.end_ms for span in own)], path
            assert {"not observed", "transfer or queue"}.isdisjoint(span.phase for span in own), path


@pytest.mark.parametrize("tokens", [False, True])
def test_latencies_are_those_of_the_report(tokens):
    run = harness.replay(aggregated([(0, 8, 3), (1, 20, 5), (2, 4, 1), (3, 4, 0)]) | {"capture": {"tokens": tokens}})
    stories = History(run.log).requests
    for row in run.rows():
        assert reply_of(stories[row["request_id"]].events, run.log.header).latencies == (
            row["ttft_ms"],
            row["itl_ms"],
            row["e2e_latency_ms"],
        )


def test_memory_is_held_from_admission_or_reservation():
    story = History(handoffs()).requests["r1"]
    assert list(memory.holds(story, 99)) == [("prefill", 10, 32, 8, 0), ("decode", 24, 38, 8, 3)]


def test_cache_and_workers_follow_scaling():
    history = History(golden("scaling/start-and-drain.vllm"))
    assert memory.ranks(history, "agg") == [(0, 1), (21, 2), (41, 1)]
    # Five requests store a block each, and the drained worker takes one along.
    assert [tokens for _, tokens in memory.cached_tokens(history, "agg")] == [0, 4, 8, 12, 8, 12, 16]
    assert memory.cached_tokens(History(queueing()), "agg") == []


def test_requests_lost_in_a_stall_are_not_called_unsent():
    header = log_of(aggregated([(0, 8, 3)] * 3)).header
    log = EventLog(header, [{"t_ms": 0, "kind": "stalled", "requests": ["r0", "r1"]}])
    assert page_summary(log)["Requests"] == "0 of 3 completed, 2 unfinished, 1 not in the log"
