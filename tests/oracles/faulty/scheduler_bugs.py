"""Bugs in whom a scheduler runs, and for how long."""

from harness.engine.scheduler import Scheduler
from harness.engine.sglang.scheduler import SglangScheduler
from harness.engine.vllm.scheduler import VllmScheduler
from harness.engine.vllm.trtllm import TrtllmScheduler
from tests.oracles.faulty.planting import EXPECTATION, bug


@bug(Scheduler, "submit", "output-bounded", "engine/single-request.*")
def one_token_too_many(rank, original, sequence):
    sequence.limit += 1
    original(rank, sequence)


@bug(Scheduler, "submit", "no-stall", "limits/max-num-seqs.*")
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


@bug(VllmScheduler, "_rejection", "prompt-fits", "limits/max-model-len.*")
def max_model_len_off_by_one(rank, original, sequence):
    return None if sequence.prompt_length == rank.max_model_len else original(rank, sequence)


@bug(VllmScheduler, "_rejection", "no-stall", "limits/prompt-never-fits.vllm")
def oversized_prompt_blocks_the_queue(rank, original, sequence):
    reason = original(rank, sequence)
    return reason if reason and "max_model_len" in reason else None


@bug(VllmScheduler, "step", "token-order", "engine/preemption-*")
def token_resent_after_preemption(rank, original, tick):
    made = {sequence: sequence.generated for sequence in rank.waiting}
    result = original(rank, tick)
    result.tokens[:0] = [(sequence, made[sequence] - 1) for sequence, _ in result.admitted if made.get(sequence)]
    return result


@bug(VllmScheduler, "step", "admission-alternates", "engine/preemption-*")
def preemption_not_reported(rank, original, tick):
    result = original(rank, tick)
    result.preempted = []
    return result


@bug(VllmScheduler, "__init__", EXPECTATION, "engine/preemption-*")
def wrong_preemption_victim(rank, original, *settings):
    original(rank, *settings)
    rank.preempt_first = not rank.preempt_first


@bug(VllmScheduler, "__init__", EXPECTATION, "engine/chunked-prefill.*")
def token_budget_ignored(rank, original, *settings):
    original(rank, *settings)
    rank.max_num_batched_tokens = 1 << 30


@bug(VllmScheduler, "unblock", "no-stall", "handoff/deadlock.vllm.*")
def vllm_deadlock_stands(rank, original):
    return None


@bug(TrtllmScheduler, "_hits_if_it_fits", "admission-alternates", "trtllm/reservation.*")
def trtllm_overcommits_and_preempts(rank, original, sequence):
    rank._preempt_request = lambda: VllmScheduler._preempt_request(rank)
    return VllmScheduler._hits_if_it_fits(rank, sequence)


@bug(TrtllmScheduler, "_limit_output", EXPECTATION, "trtllm/output-cut.*")
def trtllm_output_not_cut(rank, original, sequence):
    pass


@bug(SglangScheduler, "_run_decode", "no-stall", "handoff/deadlock.sglang.*")
def sglang_spins_for_a_page(rank, original, *outputs):
    if len(rank.running) != 1 or rank.batch.members or rank._next_token_fits(rank.running[0]):
        original(rank, *outputs)


@bug(SglangScheduler, "_retract_decode", EXPECTATION, "sglang/retraction.*")
def wrong_retraction_victim(rank, original, *arguments, **options):
    rank._dissolve()
    rank.running.reverse()
    growth = original(rank, *arguments, **options)
    rank.running.reverse()
    return growth


@bug(SglangScheduler, "__init__", EXPECTATION, "sglang/[fl][ip][fm]*")
def wrong_schedule_policy(rank, original, *settings):
    original(rank, *settings)
    rank.policy.lpm = not rank.policy.lpm


@bug(SglangScheduler, "__init__", EXPECTATION, "sglang/chunk*")
def chunk_size_ignored(rank, original, *settings):
    original(rank, *settings)
    rank.chunked_prefill_size = 1 << 30
