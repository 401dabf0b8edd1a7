"""Bugs in what a target writes down about a run that is itself sound."""

from itertools import chain

from harness.engine.sequence import KvEvent, stretches
from harness.replayer.recorder import Recorder
from tests.oracles.faulty.planting import bug


@bug(Recorder, "placed", "arrives-first", "handoff/lifecycle.*")
def arrives_again_at_each_pool(recorder, original, now, pool, placement):
    story = [event for event in recorder.events if event.get("request") == placement.request_id]
    if len(story) > 1:
        recorder.events.append(story[0] | {"t_ms": now})
    original(recorder, now, pool, placement)


@bug(Recorder, "at", "as-declared", "engine/prefix-reuse.*")
def zero_reuse_left_out(recorder, original, *event, **fields):
    if fields.get("reused_input_tokens") == 0:
        del fields["reused_input_tokens"]
    original(recorder, *event, **fields)


@bug(Recorder, "arrived", "prompt-blocks", "handoff/partial-block.*")
def partial_block_named(recorder, original, *arrival):
    original(recorder, *arrival)
    recorder.events[-1]["blocks"].append(len(recorder.events))


@bug(Recorder, "pass_started", "store-needs-admission", "engine/prefix-reuse.*")
def blocks_announced_while_queued(recorder, original, now, rank, result):
    for sequence, _ in result.batch.admitted:
        if blocks := sequence.prompt_length // rank.scheduler.block_size:
            recorder.kv(now, rank, [KvEvent(sequence, stretches(sequence.path, 0, blocks))])
    original(recorder, now, rank, result)


@bug(Recorder, "terminal", "ends-shown", "engine/single-request.*")
def status_left_out(recorder, original, *end):
    original(recorder, *end)
    del recorder.events[-1]["status"]


@bug(Recorder, "arrived", "request-as-specified", "engine/single-request.*")
def prompt_misreported(recorder, original, *arrival):
    original(recorder, *arrival)
    recorder.events[-1]["input_length"] += 1


@bug(Recorder, "placed", "set-up-as-specified", "handoff/lifecycle.*")
def fault_made_up(recorder, original, now, pool, placement):
    original(recorder, now, pool, placement)
    recorder.add(now, "fault", placement.request_id, fault="delay")


@bug(Recorder, "pass_started", "preemption-needs-pressure", "engine/single-request.*")
def admitted_twice_with_a_preemption_between(recorder, original, now, rank, result):
    original(recorder, now, rank, result)
    for sequence, reused in result.batch.admitted:
        recorder.at(now, "preempted", sequence.id, rank)
        recorder.at(now, "admitted", sequence.id, rank, reused_input_tokens=reused)


@bug(Recorder, "at", "stale-hit", "engine/eviction.*")
def evicted_blocks_count_as_hits(recorder, original, now, kind, request, rank, **fields):
    if kind == "admitted":
        prompts = {event["request"]: event["blocks"] for event in recorder.events if event["kind"] == "arrived"}
        own = prompts.pop(request)
        fields["reused_input_tokens"] = rank.scheduler.block_size * len(set(own).intersection(chain(*prompts.values())))
    original(recorder, now, kind, request, rank, **fields)
