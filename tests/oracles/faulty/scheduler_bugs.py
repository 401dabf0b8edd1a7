"""Bugs in whom a scheduler runs, and for how long."""

from functools import partial

from harness.engine.core import EngineCore
from harness.engine.scheduler import Scheduler
from harness.engine.sglang.dynamo import DynamoSglang
from harness.engine.vllm.dynamo import DynamoVllm
from harness.engine.vllm.dynamo_trtllm import DynamoTrtllm
from tests.oracles.faulty.planting import EXPECTATION, bug


@bug(Scheduler, "add_request", "output-bounded", "engine/single-request.*")
def one_token_too_many(rank, original, sequence):
    sequence.limit += 1
    original(rank, sequence)


@bug(Scheduler, "add_request", "no-stall", "limits/max-num-seqs.*")
def request_lost_behind_another(rank, original, sequence):
    if not rank.waiting:
        original(rank, sequence)


@bug(Scheduler, "__init__", "max-num-seqs", "limits/max-num-seqs.*")
def one_slot_too_many(rank, original, *settings):
    original(rank, *settings)
    rank.max_num_seqs += 1


@bug(Scheduler, "__init__", EXPECTATION, "engine/speculation.*")
def speculation_ignored(rank, original, *settings):
    original(rank, *settings)
    rank.speculator = None


@bug(DynamoVllm, "rejection", "prompt-fits", "limits/max-model-len.*")
def max_model_len_off_by_one(rank, original, sequence):
    return None if sequence.prompt_length == rank.max_model_len else original(rank, sequence)


@bug(DynamoVllm, "rejection", "no-stall", "limits/prompt-never-fits.vllm")
def oversized_prompt_blocks_the_queue(rank, original, sequence):
    reason = original(rank, sequence)
    return reason if reason and "max_model_len" in reason else None


@bug(EngineCore, "step", "token-order", "engine/preemption-*")
def token_resent_after_preemption(core, original, tick, now):
    made = {sequence: sequence.generated for sequence in core.scheduler.waiting}
    result = original(core, tick, now)
    result.tokens[:0] = [(sequence, made[sequence] - 1) for sequence, _ in result.batch.admitted if made.get(sequence)]
    return result


@bug(DynamoVllm, "schedule", "admission-alternates", "engine/preemption-*")
def preemption_not_reported(rank, original):
    batch = original(rank)
    batch.preempted = []
    return batch


@bug(DynamoVllm, "__init__", EXPECTATION, "engine/preemption-*")
def wrong_preemption_victim(rank, original, *settings):
    original(rank, *settings)
    rank.preempt_first = not rank.preempt_first


@bug(DynamoVllm, "__init__", EXPECTATION, "engine/chunked-prefill.*")
def token_budget_ignored(rank, original, *settings):
    original(rank, *settings)
    rank.max_num_batched_tokens = 1 << 30


@bug(EngineCore, "break_deadlock", "no-stall", "handoff/deadlock.vllm.*")
def vllm_deadlock_stands(rank, original):
    return None


@bug(DynamoTrtllm, "hits_if_it_fits", "admission-alternates", "trtllm/reservation.*")
def trtllm_overcommits_and_preempts(rank, original, sequence):
    rank.preempt_one = partial(DynamoVllm.preempt_one, rank)
    return DynamoVllm.hits_if_it_fits(rank, sequence)


@bug(DynamoTrtllm, "limit_output", EXPECTATION, "trtllm/output-cut.*")
def trtllm_output_not_cut(rank, original, sequence):
    pass


@bug(DynamoSglang, "update_running_batch", "no-stall", "handoff/deadlock.sglang.*")
def sglang_spins_for_a_page(rank, original, batch):
    alone, *others = rank.running
    if others or rank.new_pages_next_decode(alone) <= rank.tree_cache.room:
        return original(rank, batch)
    batch.scheduled[alone] = (0, 0)
    return False


@bug(DynamoSglang, "choose_victim", EXPECTATION, "sglang/retraction.*")
def wrong_retraction_victim(rank, original):
    return min(reversed(list(rank.running)), key=lambda sequence: sequence.generated)


@bug(DynamoSglang, "__init__", EXPECTATION, "sglang/[fl][ip][fm]*")
def wrong_schedule_policy(rank, original, *settings):
    original(rank, *settings)
    rank.policy.lpm = not rank.policy.lpm


@bug(DynamoSglang, "__init__", EXPECTATION, "sglang/chunk*")
def chunk_size_ignored(rank, original, *settings):
    original(rank, *settings)
    rank.chunked_prefill_size = 1 << 30
