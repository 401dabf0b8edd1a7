"""Bugs in releasing requests, placing them and reporting their ends."""

from copy import copy
from math import inf

from harness.replayer.loop import Loop
from harness.replayer.recorder import Recorder
from harness.routing.round_robin import RoundRobin
from harness.workload.release import Releaser
from tests.oracles.faulty.planting import EXPECTATION, bug


@bug(Releaser, "pop", "all-arrive", "cluster/round-robin.*")
def last_request_never_sent(releaser, original):
    if len(releaser._unreleased) == 2:
        del releaser._unreleased[0]
    return original(releaser)


@bug(Releaser, "__init__", "max-in-flight", "cluster/concurrency-limit.*")
def one_too_many_in_flight(releaser, original, scenario):
    original(releaser, scenario)
    if releaser._free_slots is not None:
        releaser._free_slots += 1


@bug(Releaser, "ended", "all-arrive", "faults/cancel.*")
def stopped_request_keeps_its_place(releaser, original, request, now, status, output_length):
    if status == "completed":
        original(releaser, request, now, status, output_length)


@bug(Recorder, "terminal", "all-end", "limits/prompt-never-fits.*")
def rejection_never_reported(recorder, original, now, request, status, *rest):
    if status != "rejected":
        original(recorder, now, request, status, *rest)


@bug(Loop, "end_request", "output-complete", "limits/output-never-fits.vllm")
def failure_reported_as_completion(loop, original, record, status, reason):
    original(loop, record, "completed" if status == "failed" else status, reason)


@bug(Loop, "end_request", "full-output-completes", "engine/single-request.*")
def completion_reported_as_failure(loop, original, record, status, reason):
    original(loop, record, "failed", reason)


@bug(Loop, "end_request", "token-count", "handoff/lifecycle.*")
def source_token_counted(loop, original, record, status, reason):
    record.output_length += bool(record.handoff and record.output_length)
    original(loop, record, status, reason)


@bug(Loop, "run", "time-limit", "limits/time-limit.*")
def time_limit_ignored(loop, original):
    loop._limit = inf
    original(loop)


@bug(Loop, "run", "arrives-before-cut", "limits/time-limit.*")
def unfinished_requests_left_out(loop, original):
    original(loop)
    events = loop._recorder.events
    kept = {None, *(event["request"] for event in events if event["kind"] == "terminal")}
    events[:] = [event for event in events if event.get("request") in kept]


@bug(RoundRobin, "place", EXPECTATION, "cluster/round-robin.*")
def always_the_first_worker(placement, original, *request):
    placement._cursor = 0
    return original(placement, *request)


@bug(RoundRobin, "place", EXPECTATION, "cluster/ranks-take-turns.*")
def always_the_first_rank(placement, original, *request):
    placement._rank_turns.clear()
    return original(placement, *request)


@bug(Recorder, "at", "worker-exists", "cluster/round-robin.*")
def workers_counted_from_one(recorder, original, *event, **fields):
    original(recorder, *event, **fields)
    recorder.events[-1]["worker"] += 1


@bug(Recorder, "placed", "stays-where-placed", "cluster/round-robin.*")
def first_choice_reported_as_a_placement(recorder, original, now, pool, placement):
    original(recorder, now, pool, placement)
    original(recorder, now, pool, placement._replace(scheduler_id=0))


@bug(Recorder, "pass_ended", "first-token-once", "engine/preemption-*")
def first_token_again_after_preemption(recorder, original, now, rank, result, tick):
    for sequence, _ in result.batch.admitted:
        if sequence.spans and sequence.spans[0] < tick:
            recorder.at(now, "first_token", sequence.id, rank)
    original(recorder, now, rank, result, tick)


@bug(Recorder, "terminal", "nothing-after-end", "faults/cancel-while-decoding.vllm.*")
def token_reaches_a_client_that_has_gone(recorder, original, *end):
    original(recorder, *end)
    recorder._stopped.clear()


@bug(Recorder, "pass_started", "work-needs-admission", "engine/preemption-*")
def readmission_not_reported(recorder, original, now, rank, result):
    result = copy(result)
    result.chosen = copy(result.chosen)
    result.chosen.admitted = [
        (sequence, reused) for sequence, reused in result.chosen.admitted if sequence.generated <= 1
    ]
    original(recorder, now, rank, result)


@bug(Recorder, "arrived", "time-order", "cluster/concurrency-limit.*")
def arrival_stamped_with_its_trace_time(recorder, original, now, request, *prompt):
    original(recorder, request.arrival_ms, request, *prompt)
