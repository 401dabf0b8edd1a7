"""The continuous batching of Hugging Face `transformers`, on a tiny model with random weights.

pytest --conformance --conformance-target=python:examples/transformers_adapter.py --conformance-against=none
"""

from collections import Counter

import torch
import transformers
from transformers import ContinuousBatchingConfig, GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers.generation.continuous_batching import ContinuousBatchingManager

from harness import Run

CAPABILITIES = {
    "system": "transformers",
    "system_version": transformers.__version__,
    "clock": "virtual",
    "features": [
        *("prefix caching", "chunked prefill", "continuous batching", "first come first served", "oversized requests"),
        *("stop tokens", "pass times", "closed loop", "sessions", "growing prompts", "token ids", "aggregated faults"),
    ],
    "faults": ["cancel"],
    "limits": {"block_size": {"min": 4}, "enable_chunked_prefill": True, "async_scheduling": False},
    "events": {
        "admitted": ["reused_input_tokens"],
        "preempted": [],
        "terminal": ["status", "output_length"],
        "worker_final": ["used_blocks", "requests"],
    },
}

EOS = 2
torch.set_num_threads(1)
# One token's KV fills 128 bytes, so that the cache's sectors are single blocks.
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
MODEL = LlamaForCausalLM(LlamaConfig(vocab_size=8, **SHAPE))


def main(run: Run) -> None:
    settings = run.engine
    total = sum(len(request.prompt) + len(request.output) for request in run.requests)
    config = ContinuousBatchingConfig(
        page_size=settings["block_size"],
        num_blocks=settings["num_gpu_blocks"],
        max_batch_tokens=min(settings["max_num_batched_tokens"], 4 * total),  # It allocates masks for a full batch.
        max_requests_per_batch=settings["max_num_seqs"],
        allow_block_sharing=settings["enable_prefix_caching"],
        use_async_batching=False,
    )
    manager = ContinuousBatchingManager(MODEL, GenerationConfig(do_sample=False, eos_token_id=EOS), config)
    # The loop of the manager's thread, a step at a time, with planned tokens in place of the forward pass.
    processor = manager._get_batch_processor()
    scheduler, batches = processor.scheduler, processor.inputs_and_outputs
    planned, running, sent = {}, {}, Counter()

    for arrived, canceled in run.steps():
        for request in arrived:
            limit = request.row.get("max_tokens", len(request.output))
            planned[request.id] = request.output[:-1] + ([EOS] if limit > len(request.output) else request.output[-1:])
            manager.add_request(request.prompt, request.id, limit, streaming=True)
        for name in canceled:
            manager.cancel_request(name)
            running.pop(name, None)

        has_batch = processor.prepare_next_batch()
        # A request that is preempted gets a new state.
        for name in [name for name, state in running.items() if scheduler.active_requests.get(name) is not state]:
            run.preempted(name)
            del running[name]
        if has_batch:
            batch = batches.requests_in_batch
            for state, tokens in ((entry.state, entry.query_length) for entry in batch):
                if running.setdefault(state.request_id, None) is None:
                    running[state.request_id] = state
                    run.admitted(state.request_id, reused_input_tokens=state.position_offset - tokens)
            timing, prefills = settings["timing_model"], any(not entry.state.generated_tokens for entry in batch)
            run.now += timing.get("prefill_ms", 10) if prefills else timing.get("decode_ms", 2)
            sampled = [planned[entry.state.request_id].pop(0) for entry in batch if entry.has_new_token]
            batches.prepare_batch_update = lambda batch=batch, sampled=sampled: (batch, sampled, None)
            processor.update_batch()

        while result := next_result(manager):
            while sent[result.request_id] < len(result.generated_tokens):
                sent[result.request_id] += 1
                run.token(result.request_id)
            if result.is_finished() or result.error:
                began = running.pop(result.request_id, None) is not None
                status = "completed" if not result.error else "failed" if began else "rejected"
                run.end(result.request_id, status, reason=result.error)

    (blocks,) = processor.cache.cache_allocators.values()
    used = {block for table in blocks.block_table.values() for block in table}
    run.event("worker_final", used_blocks=len(used), requests=[*scheduler.active_requests, *scheduler.waiting_requests])


def next_result(manager):
    results = manager.output_router.output_queue
    return None if results.empty() else results.get()
