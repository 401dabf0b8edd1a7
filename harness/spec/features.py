"""The names of what a target may support. They need no pydantic, so that the table of targets loads at once."""

from typing import Final, Literal, get_args

Topology = Literal["aggregated", "disaggregated"]

Feature = Literal[
    "prefix caching",
    "chunked prefill",
    "continuous batching",
    "slots",
    "first come first served",
    "LRU eviction",
    "pass times",
    "context limit",
    "oversized requests",
    "stop tokens",
    "priorities",
    "engine options",
    "speculative decoding",
    "fifo preemption",
    "closed loop",
    "sessions",
    "growing prompts",
    "graph workloads",
    "token ids",
    "empty prompts",
    "empty outputs",
    "time limit",
    "several workers",
    "data parallelism",
    "ranks in a handoff",
    "KV router",
    "late KV events",
    "scaling",
    "unequal block sizes",
    "aggregated faults",
    "server faults",
]

MEANINGS: Final[dict[Feature, str]] = {
    "prefix caching": "A prompt reuses the whole blocks that earlier requests left in the cache.",
    "chunked prefill": "A prompt that is longer than `max_num_batched_tokens` is computed over several passes.",
    "continuous batching": "A request joins the running ones as soon as there is room, without waiting for their end.",
    "slots": "`max_num_seqs` limits all admitted requests. Without this, it limits only those in one pass.",
    "first come first served": "Waiting requests start in the order of their arrival.",
    "LRU eviction": "The cache evicts the prefix that was used longest ago.",
    "pass times": "On a virtual clock, a pass with prompt tokens takes at least the `prefill_ms` of a `fixed` model.",
    "context limit": "`max_model_len` cuts an output short, and a prompt that reaches it is rejected.",
    "oversized requests": "A request that can never fit the memory or a pass ends, and the others go on.",
    "stop tokens": "A request may end before its `max_tokens`, which the scheduler cannot foresee.",
    "priorities": "Under `vllm.scheduling_policy: priority`, a higher `metadata.priority` goes first.",
    "engine options": "The other settings under `engine.rank.vllm` and `engine.rank.sglang`.",
    "speculative decoding": "`aic_nextn`.",
    "fifo preemption": "`preemption_mode: fifo`.",
    "closed loop": "`max_in_flight`: a request is sent when another ends.",
    "sessions": "`follows`: a turn is sent after the one before it.",
    "growing prompts": "`extends_prompt`: a turn repeats the prompt and the output of the one before it.",
    "graph workloads": "`play_id` and `dependencies`.",
    "token ids": "`input_token_ids` and `output_token_ids`, in place of `hash_ids`.",
    "empty prompts": "A request with no prompt tokens.",
    "empty outputs": "A request that asks for no tokens.",
    "time limit": "`max_sim_time_ms`.",
    "several workers": "More than one worker in a pool, placed in turn.",
    "data parallelism": "`dp_size` above 1.",
    "ranks in a handoff": "`dp_size` above 1 in a disaggregated pool.",
    "KV router": "`adapters.placement` by cached prefix and load.",
    "late KV events": "`kv_event_lag_ms`: the KV router hears late of changes to a cache.",
    "scaling": "`adapters.scaling`.",
    "unequal block sizes": "Prefill and decode workers whose `block_size` differs.",
    "aggregated faults": "`faults` without a handoff.",
    "server faults": "The `faults` that only a running server can be given.",
}

FEATURES: Final[tuple[Feature, ...]] = get_args(Feature)
PROMISES: Final = ("continuous batching", "slots", "first come first served", "LRU eviction", "pass times")
"""No spec asks for these. Every rule set has them, and another system is held to them only if it declares them."""
