"""Bugs in what Dynamo 1.6 added. Most bring back what the version before did."""

from harness.engine.scheduler import Scheduler
from harness.engine.sglang.dynamo import DynamoSglang
from harness.engine.sglang.dynamo_1_6 import Sglang16
from harness.engine.timing import PhaseTiming
from harness.engine.vllm.dynamo import DynamoVllm
from harness.engine.vllm.dynamo_1_6 import Vllm16
from harness.engine.vllm.dynamo_trtllm import DynamoTrtllm
from harness.replayer.loop import Loop
from harness.routing.kv_router import KvRouter
from tests.oracles.faulty.planting import EXPECTATION, bug


@bug(PhaseTiming, "__init__", EXPECTATION, "dynamo-1.6/first-token.[vt]*")
def first_token_takes_a_step(timing, original, rank):
    original(timing, rank)
    timing.speculates = True


@bug(Sglang16, "tokens_to_match", "false-hit", "dynamo-1.6/one-match.*")
def last_token_matched(rank, original, sequence, end):
    return sequence.num_tokens


@bug(Sglang16, "note_admission", "admission-alternates", "dynamo-1.6/one-match.*")
def later_chunk_admitted_again(rank, original, *arguments):
    DynamoSglang.note_admission(rank, *arguments)


@bug(Sglang16, "is_cut", EXPECTATION, "dynamo-1.6/any-prompt-is-cut.*")
def short_prompt_never_cut(rank, original, *arguments):
    return DynamoSglang.is_cut(rank, *arguments)


@bug(Sglang16, "requeue", EXPECTATION, "dynamo-1.6/victim-goes-last.*")
def victim_goes_first(rank, original, victims):
    DynamoSglang.requeue(rank, victims)


@bug(Scheduler, "limit_output", "output-complete", "dynamo-1.6/max-model-len.*")
def output_passes_max_model_len(rank, original, sequence):
    pass


@bug(Vllm16, "queue_loaded", EXPECTATION, "dynamo-1.6/queue-by-acceptance.*")
def queue_in_order_of_activation(rank, original, sequence):
    DynamoVllm.queue_loaded(rank, sequence)


@bug(DynamoTrtllm, "reserve", EXPECTATION, "dynamo-1.6/trtllm-handoff.*")
def trtllm_reserves_only_the_prompt(rank, original, sequence):
    return rank.kv_cache_manager.allocate_slots(sequence, sequence.prompt_length, [])


@bug(Loop, "__init__", EXPECTATION, "dynamo-1.6/*pass[-.]*")
def ties_in_order_of_creation(loop, original, *arguments):
    original(loop, *arguments)
    loop._ties_by_kind = False


@bug(KvRouter, "observe", EXPECTATION, "dynamo-1.6/late-kv-events.*")
def router_hears_at_once(router, original, scheduler_id, changes, now_ms):
    original(router, scheduler_id, changes, now_ms - router.lag_ms)
