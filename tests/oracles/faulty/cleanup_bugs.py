"""Bugs that show only when a handoff goes wrong."""

from harness.engine.core import EngineCore
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import State
from harness.handoff.coordinator import Coordinator
from harness.handoff.faults import worker_died
from harness.handoff.protocol import Action, Outcome, Phase
from harness.replayer.disaggregated import DisaggregatedLoop
from harness.replayer.faults import FaultyLoop
from harness.replayer.loop import Loop
from harness.replayer.pool import Pool
from tests.oracles.faulty.planting import EXPECTATION, bug


@bug(Scheduler, "cancel", "workers-drained", "faults/cancel-spares-others.*")
def leak_on_cancel(rank, original, sequence):
    if sequence.state == State.RESERVED:
        rank.free = lambda _: vars(rank).pop("free")
    original(rank, sequence)


@bug(Scheduler, "cancel", "no-stall", "faults/full-destination.*")
def canceled_request_blocks_the_queue(rank, original, sequence):
    if sequence.state != State.PENDING:
        original(rank, sequence)


@bug(Scheduler, "cancel", "nothing-after-let-go", "faults/cancel.*")
def decodes_after_cancel(rank, original, sequence):
    if sequence.state != State.LOADED:
        original(rank, sequence)


@bug(EngineCore, "cancel", "store-needs-activation", "faults/abort-frees-reservation.*")
def cancel_caches_unfilled_blocks(core, original, sequence):
    activation, effects = core.activate(sequence), original(core, sequence)
    return effects._replace(kv=activation.kv + effects.kv) if activation else effects


@bug(DisaggregatedLoop, "cancel_source", "source-let-go", "faults/cancel-spares-others.*")
def cleanup_skips_source(loop, original, handoff, number):
    loop.report_outcome(handoff, number, Outcome.NOOP)


@bug(DisaggregatedLoop, "cancel_destination", "destination-let-go", "faults/cancel-spares-others.*")
def cleanup_skips_destination(loop, original, handoff, number):
    loop.report_outcome(handoff, number, Outcome.NOOP)


@bug(Coordinator, "clean_up", "no-stall", "faults/cancel.*")
def unanswered_reservation_not_canceled(coordinator, original):
    if coordinator.phase is Phase.ASKING:
        coordinator.actions[-1] = Action.COMPLETE
        coordinator.outcomes[len(coordinator.actions) - 1] = (Outcome.ACCEPTED, None)
    return original(coordinator)


@bug(Coordinator, "issue", "handoff-ends", "faults/fail.*")
def cleanup_never_completes(coordinator, original, phase, action):
    return original(coordinator, phase, None if phase is Phase.CANCELED else action)


@bug(Coordinator, "issue", "handoff-ends", "faults/cancel.*")
def cleanup_counts_as_success(coordinator, original, phase, action):
    return original(coordinator, Phase.SUCCEEDED if phase is Phase.CANCELED else phase, action)


@bug(Loop, "end_request", "ends-once", "faults/cancel-after-end.*")
def finish_twice(loop, original, record, *end):
    record.status = None
    original(loop, record, *end)


@bug(FaultyLoop, "carry_out", "handoff-step-once", "faults/duplicate.*")
def repeated_action_carried_out(loop, original, task):
    if not callable(task) and task[0] in loop._sessions:
        loop._sessions[task[0]].answers.clear()
    original(loop, task)


@bug(FaultyLoop, "set_deadline", "no-stall", "faults/drop.*")
def no_deadline(loop, original, handoff, transfer_ms):
    pass


@bug(FaultyLoop, "abort", "destination-let-go", "faults/kill-empties-cache.*")
def destination_misses_an_abort(loop, original, handoff, ending):
    if "decode worker" not in ending.reason:
        handoff.decode = None
    original(loop, handoff, ending)


@bug(FaultyLoop, "timeout", EXPECTATION, "faults/timeout.*")
def failure_reported_as_cancel(loop, original, request, ending):
    original(loop, request, ending._replace(status="canceled"))


@bug(FaultyLoop, "kill", "no-stall", "faults/kill-fails-others.*")
def death_strands_other_requests(loop, original, request, pool):
    everyone, loop._handoffs = loop._handoffs, {request: loop._handoffs[request]}
    original(loop, request, pool)
    loop._handoffs = everyone


@bug(Pool, "replace", "missing-matches-cache", "faults/kill-empties-cache.*")
def cache_survives_death(pool, original, worker):
    for rank in worker.ranks:
        for sequence in list(rank.requests):
            rank.cancel(sequence)
    worker.results.clear()
    return worker


@bug(FaultyLoop, "set_deadline", EXPECTATION, "faults/deadline.*")
def deadline_leaves_out_the_transfer(loop, original, handoff, transfer_ms):
    original(loop, handoff, 0.0)


@bug(FaultyLoop, "set_deadline", EXPECTATION, "faults/deadline.*")
def session_timeout_setting_ignored(loop, original, handoff, transfer_ms):
    loop._timeout_ms = 300_000
    original(loop, handoff, transfer_ms)


@bug(Scheduler, "cancel", "no-stall", "faults/cancel-wakes-waiter.*")
def cancel_wakes_nobody(rank, original, sequence):
    tried = rank.prealloc_blocked and sequence.state == State.RESERVED
    canceled = original(rank, sequence)
    rank.prealloc_blocked = tried
    return canceled


@bug(Scheduler, "cancel", "workers-drained", "faults/cancel-while-decoding.*")
def leak_on_cancel_while_decoding(rank, original, sequence):
    if sequence.state == State.RUNNING and rank.role == "decode":
        sequence.blocks = sequence.published
    return original(rank, sequence)


@bug(Scheduler, "cancel", "workers-drained", "faults/timeout-between-chunks.*")
def leak_on_cancel_between_chunks(rank, original, sequence):
    if 0 < sequence.num_computed_tokens < sequence.prompt_length:
        rank.free = lambda _: vars(rank).pop("free")
    return original(rank, sequence)


@bug(FaultyLoop, "kill", EXPECTATION, "faults/kill-spares-others.*")
def death_fails_the_whole_pool(loop, original, request, pool):
    original(loop, request, pool)
    for handoff in loop._handoffs.values():
        if pool == "decode" and handoff.decode:
            loop.stop_request(handoff, worker_died(pool, handoff.decode.id))
