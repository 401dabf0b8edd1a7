"""Bugs on the normal path of a handoff."""

from dataclasses import replace

from harness.engine.core import EngineCore
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import State
from harness.engine.vllm.dynamo import DynamoVllm
from harness.handoff.coordinator import Coordinator
from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase
from harness.handoff.transfer import TransferCost
from harness.replayer.disaggregated import DisaggregatedLoop, Handoff
from harness.replayer.loop import Loop
from tests.oracles.faulty.planting import EXPECTATION, bug


@bug(Coordinator, "__init__", "release-needs-activation", "handoff/lifecycle.*")
def release_before_activation(coordinator, original, order):
    original(coordinator, order)
    coordinator._table = coordinator._table | {
        (Phase.TRANSFERRING, Fact.TRANSFER_COMPLETED): (Phase.ACTIVATING, Action.RELEASE_SOURCE),
        (Phase.ACTIVATING, Outcome.APPLIED): (Phase.RELEASING, Action.ACTIVATE_DESTINATION),
    }


@bug(Coordinator, "__init__", "source-let-go", "handoff/lifecycle.*")
def never_releases(coordinator, original, order):
    original(coordinator, order)
    shortcut = {(Phase.ACTIVATING, Outcome.APPLIED): (Phase.SUCCEEDED, Action.COMPLETE)}
    coordinator._table = coordinator._table | shortcut


@bug(Coordinator, "__init__", "handoff-order", "handoff/lifecycle.*")
def wrong_order(coordinator, original, order):
    original(coordinator, next(other for other in Order if other is not order))


@bug(DisaggregatedLoop, "start_transfer", "activation-needs-transfer", "handoff/lifecycle.*")
def activation_before_transfer_ends(loop, original, handoff, number):
    original(loop, handoff, number)
    loop.report_fact(handoff, Fact.TRANSFER_COMPLETED)


@bug(DisaggregatedLoop, "report_outcome", "transfer-needs-both", "handoff/waits-for-memory.*")
def accepted_taken_for_reserved(loop, original, handoff, number, outcome):
    original(loop, handoff, number, outcome)
    if outcome is Outcome.ACCEPTED:
        loop.report_fact(handoff, Fact.DESTINATION_RESERVED)


@bug(EngineCore, "add_handoff", "decode-needs-activation", "handoff/lifecycle.*")
def decode_before_activation(core, original, sequence, **when):
    effects = original(core, sequence, **when)
    if effects and effects.reserved:
        activation = EngineCore.activate(core, sequence)
        core.activate = lambda _: activation
    return effects


@bug(DisaggregatedLoop, "begin_handoff", "source-one-token", "handoff/lifecycle.*")
def source_decodes_everything(loop, original, handoff):
    handoff.source.limit = handoff.destination.limit
    original(loop, handoff)


@bug(DisaggregatedLoop, "begin_handoff", "output-complete", "handoff/lifecycle.*")
def source_token_deducted(loop, original, handoff):
    handoff.destination.limit = max(handoff.destination.limit - 1, handoff.destination.prompt_length)
    original(loop, handoff)


@bug(TransferCost, "tokens", "transfer-size", "handoff/shared-prefix.*.destination_missing")
def always_full_prompt(cost, original, *sizes):
    return original(replace(cost, mode="full_prompt"), *sizes)


@bug(TransferCost, "tokens", "transfer-size", "handoff/shared-prefix.*.full_prompt")
def always_destination_missing(cost, original, *sizes):
    return original(replace(cost, mode="destination_missing"), *sizes)


@bug(TransferCost, "duration_ms", "transfer-cost", "handoff/lifecycle.*")
def bandwidth_in_gibibytes(cost, original, tokens):
    return original(replace(cost, bandwidth_gb_s=(cost.bandwidth_gb_s or 0) * 2**30 / 1e9), tokens)


@bug(TransferCost, "duration_ms", "transfer-cost", "handoff/fixed-latency.*")
def fallback_latency_ignored(cost, original, tokens):
    return original(replace(cost, fallback_ms=0.0), tokens)


@bug(Loop, "schedule_event", "transfer-duration", "handoff/lifecycle.*")
def transfer_waited_for_twice(loop, original, subject, end, start, *place):
    original(loop, subject, end + (end - start) * isinstance(subject, Handoff), start, *place)


@bug(Scheduler, "try_reserve", "missing-whole-blocks", "handoff/partial-block.*")
def missing_tokens_not_rounded(rank, original):
    if sequence := original(rank):
        sequence.missing_tokens = sequence.prompt_length - sequence.published * rank.block_size
    return sequence


@bug(Scheduler, "try_reserve", "missing-matches-cache", "handoff/shared-prefix.*")
def destination_hits_ignored(rank, original):
    if sequence := original(rank):
        sequence.missing_tokens = sequence.blocks * rank.block_size
    return sequence


@bug(Scheduler, "try_reserve", "missing-matches-cache", "wire/handoff.*")
def one_cached_block_is_sent_again(rank, original):
    if sequence := original(rank):
        sequence.missing_tokens = min(sequence.missing_tokens + rank.block_size, sequence.blocks * rank.block_size)
    return sequence


@bug(Scheduler, "try_reserve", "missing-matches-cache", "wire/handoff.*")
def one_missing_block_is_not_sent(rank, original):
    if (sequence := original(rank)) and sequence.missing_tokens > rank.block_size:
        sequence.missing_tokens -= rank.block_size
    return sequence


# On vLLM the invariant excuses this, since the real one does it.
@bug(Scheduler, "try_reserve", EXPECTATION, "handoff/same-prompt.vllm.*")
def last_block_is_always_sent(rank, original):
    if sequence := original(rank):
        sequence.missing_tokens = max(sequence.missing_tokens, rank.block_size)
    return sequence


@bug(Scheduler, "try_reserve", EXPECTATION, "handoff/waits-for-memory.*")
def reservation_overtakes(rank, original):
    for _ in range(len(rank.prealloc_queue)):
        rank.prealloc_blocked = False
        if sequence := original(rank):
            return sequence
        rank.prealloc_queue.rotate(-1)
    return None


@bug(DynamoVllm, "between_passes", EXPECTATION, "handoff/waits-for-slot.*")
def reserves_without_a_slot(rank, original):
    return rank.try_reserve()


@bug(Scheduler, "complete", EXPECTATION, "handoff/held-memory.*")
def hold_keeps_no_memory(rank, original, sequence):
    original(rank, sequence)
    if sequence.state == State.HELD:
        rank.free(sequence)
        sequence.num_computed_tokens = 0


@bug(DisaggregatedLoop, "carry_out", EXPECTATION, "handoff/activation-waits-for-pass.*")
def activation_inside_a_pass(loop, original, task):
    handoff, number, action = task
    if action is Action.ACTIVATE_DESTINATION:
        loop.activate_destination(handoff, number)
    else:
        original(loop, task)


@bug(DisaggregatedLoop, "__init__", "transfer-cost", "handoff/prefill-sets-cost.*")
def cost_taken_from_the_decode_pool(loop, original, scenario, *rest):
    original(loop, scenario, *rest)
    loop._cost = replace(loop._cost, bandwidth_gb_s=scenario.spec.pools[1].rank.kv_transfer_bandwidth)


@bug(DisaggregatedLoop, "reserve_destination", EXPECTATION, "handoff/placement.vllm.*")
def decode_worker_follows_prefill_worker(loop, original, handoff, number):
    if handoff.prefill:
        loop._destinations.pool.policy._cursor = handoff.prefill.id
    original(loop, handoff, number)


@bug(DisaggregatedLoop, "report_reservation", EXPECTATION, "handoff/waits-for-memory.*")
def many_reservations_in_one_attempt(loop, original, rank, effects):
    while effects.reserved:
        original(loop, rank, effects)
        effects = rank.end_pass()


@bug(DisaggregatedLoop, "start_transfer", "activation-waits", "handoff/lifecycle.*")
def transfer_takes_no_time(loop, original, handoff, number):
    cost, loop._cost = loop._cost, replace(loop._cost, bandwidth_gb_s=None, fallback_ms=0.0)
    original(loop, handoff, number)
    loop._cost = cost


@bug(Coordinator, "issue", "handoff-ends", "handoff/lifecycle.*")
def success_reported_as_canceled(coordinator, original, phase, action):
    return original(coordinator, Phase.CANCELED if phase is Phase.SUCCEEDED else phase, action)
