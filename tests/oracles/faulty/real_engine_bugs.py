"""Bugs under the real engines' rules. Most lie just beyond what a quirk of those rules excuses."""

from harness.engine.sequence import State
from harness.engine.sglang.decode_queues import DecodeQueues
from harness.engine.sglang.scheduler import SglangScheduler
from harness.engine.vllm.nixl import NixlConnector
from harness.engine.vllm.scheduler import VllmScheduler
from harness.handoff.links import Links
from harness.replayer.peers import PeerLoop
from harness.replayer.recorder import Recorder
from tests.oracles.faulty.planting import bug

# Leases


@bug(NixlConnector, "hold", "lease-ends", "vllm-faults/abort-held.*")
def hold_outlasts_the_lease(connector, original, sequence):
    original(connector, sequence)
    sequence.lease_ms += 1


@bug(NixlConnector, "_extend", "lease-ends", "defects/vllm-refused-read-renews-lease.*")
def heartbeat_grants_a_whole_lease(connector, original, sequence):
    sequence.lease_ms = connector._scheduler.now + connector._lease_ms


@bug(NixlConnector, "hold", "lease-kept", "vllm-faults/slow-proxy.*")
def lease_in_the_wrong_unit(connector, original, sequence):
    original(connector, sequence)
    sequence.lease_ms = connector._scheduler.now + connector._lease_ms / 1000


@bug(PeerLoop, "_send", "source-hears", "vllm-handoff/lifecycle*")
def read_never_reported(loop, original, to, message):
    if message != "transfer_completed":
        original(loop, to, message)


@bug(NixlConnector, "give_up", "source-hears", "vllm-faults/abort-before-reservation*")
def abort_never_reported(connector, original, sequence, tell_source):
    original(connector, sequence, tell_source=False)


@bug(NixlConnector, "_start_reads", "release-needs-activation", "vllm-handoff/lifecycle.*")
def read_reported_when_it_starts(connector, original):
    for sequence in connector._to_read:
        sequence.owner.handoff.is_transferred = True
        connector._scheduler.send("transfer_completed", sequence)
    original(connector)


@bug(DecodeQueues, "_tell_source", "destination-gives-up", "sglang-1.0/faults/lost-answer.*")
def answer_awaited_too_long(queues, original, sequence, receiver):
    original(queues, sequence, receiver)
    if sequence in queues._deferred_releases:
        receiver.deadline_ms += 1


# Aborts and failed transfers


@bug(VllmScheduler, "_free_now", "workers-drained", "vllm-batching/abort-spares-sharer.*")
def leak_after_abort(scheduler, original, sequence):
    if sequence.status != "canceled":
        original(scheduler, sequence)


@bug(VllmScheduler, "_take_aborts", "nothing-after-end", "vllm-batching/abort-preempted.*")
def abort_misses_a_victim(scheduler, original):
    scheduler.inbox[:] = [(message, sequence) for message, sequence in scheduler.inbox if not sequence.preempted]
    original(scheduler)


@bug(SglangScheduler, "abort", "nothing-after-end", "sglang-1.0/aborts/waiting.*")
def abort_misses_the_queue(scheduler, original, sequence):
    if sequence.state == State.RUNNING:
        original(scheduler, sequence)


@bug(PeerLoop, "_sequence_ended", "ends-once", "vllm-faults/read-fails.*")
def failed_read_ends_twice(loop, original, sequence, worker):
    original(loop, sequence, worker)
    if sequence.status == "failed":
        loop._recorder.terminal(loop.now, sequence.id, "failed", 0, sequence.reason)


@bug(VllmScheduler, "poll", "end-has-cause", "vllm-faults/recompute.*")
def recompute_policy_ignored(scheduler, original):
    scheduler._recomputes_failed_loads = False
    return original(scheduler)


@bug(VllmScheduler, "poll", "decode-needs-activation", "vllm-faults/read-fails.*")
def fail_policy_ignored(scheduler, original):
    scheduler._recomputes_failed_loads = True
    return original(scheduler)


@bug(NixlConnector, "_is_expiring", "decode-needs-activation", "vllm-faults/recompute.*")
def sound_read_recomputed(connector, original, sequence):
    return True


@bug(VllmScheduler, "poll", "activation-needs-transfer", "vllm-faults/recompute.*")
def failed_read_is_used(scheduler, original):
    failed = original(scheduler)
    scheduler._failed_loads.clear()
    return failed


@bug(Recorder, "add", "handoff-ends", "vllm-faults/recompute.*")
def recomputed_handoff_counts_as_success(recorder, original, now, kind, request, **fields):
    original(recorder, now, kind, request, **({"outcome": "success"} if "outcome" in fields else fields))


# Asynchronous scheduling, and limits


@bug(VllmScheduler, "_append_token", "work-needs-admission", "vllm-async/preemption.*")
def victim_gets_two_tokens(scheduler, original, sequence, result):
    original(scheduler, sequence, result)
    if sequence.state == State.WAITING and sequence.status is None:
        original(scheduler, sequence, result)


@bug(SglangScheduler, "update_from_output", "work-needs-admission", "sglang-1.0/aggregated/overlap-retraction.*")
def retracted_request_gets_its_token(scheduler, original, batch):
    victims = [sequence for sequence in batch.sampled if sequence.state == State.WAITING]
    result = original(scheduler, batch)
    for sequence in victims:
        scheduler._emit(sequence, result)
    return result


@bug(VllmScheduler, "_too_long", "end-has-cause", "vllm-batching/max-model-len.*")
def longest_prompt_refused(scheduler, original, sequence):
    return "too long" if sequence.prompt_length + 1 == scheduler.max_model_len else original(scheduler, sequence)


@bug(SglangScheduler, "_cut_output", "output-complete", "sglang-1.0/aggregated/limit-memory.*")
def output_cut_a_token_early(scheduler, original, sequence):
    asked = sequence.limit
    original(scheduler, sequence)
    if sequence.limit < asked:
        sequence.limit = sequence.max_length = sequence.limit - 1


# Shared links


@bug(Links, "start", "link-capacity", "vllm-handoff/shared-link.*")
def link_for_each_transfer(links, original, key, source, destination, *rest):
    original(links, key, links._serial, links._serial, *rest)


@bug(Links, "start", "link-used", "vllm-handoff/lifecycle.*")
def link_at_half_speed(links, original, key, source, destination, work_ms, *rest):
    original(links, key, source, destination, 2 * work_ms, *rest)
