"""What a generated spec gets only under the real engines' rules: their own settings, what clients can ask of them,
requests at their limits, and runs slow enough for a lease to end."""

from typing import Final

from harness.rule_sets import Rules
from harness.testing.editing import Json, changed, fields
from harness.testing.entropy import ByteSource

SPEC_BYTES: Final = 32
REQUEST_BYTES: Final = 4

_SGLANG_PROMPT_MARGIN: Final = 6
"""SGLang refuses a prompt that comes closer than this to its context length or to the size of its cache."""
_SLOWER: Final = 256
"""A power of two, so that times which tied still do."""
_LONGEST_EDGE: Final = 400


def with_client_options(draw: ByteSource, per_request: list[ByteSource], requests: list[Json]) -> list[Json]:
    """Let some requests end on a stop token, some ignore EOS, and some have a priority."""
    stopping, ignoring, ranked = draw.pick(0, 0, 30, 80), draw.pick(0, 0, 50, 100), draw.chance(35)
    rows = []
    for request, own in zip(requests, per_request, strict=True):
        options: Json = {}
        output = request.get("output_token_ids") or [None]
        # A stop token would have ended the request the first time that it came.
        if own.chance(stopping) and request["output_tokens"] and output[-1] not in output[:-1]:
            options["max_tokens"] = request["output_tokens"] + own.pick(1, 2, 5, 16, 40)
        elif own.chance(ignoring):
            options["ignore_eos"] = True
        if ranked:
            options["metadata"] = {"priority": own.pick(0, 0, 1, 2, -1)}
        rows.append(request | options)
    return rows


def engine_options(draw: ByteSource, rules: Rules, block_size: int, requests: list[Json], has_handoff: bool) -> Json:
    """Draw the settings of the section that is named after the engine type. Both pools get them."""
    options: Json = {}
    if any("metadata" in request for request in requests) and draw.chance(85):
        options["vllm.scheduling_policy"] = "priority"
    if has_handoff:
        options["sglang.num_reserved_decode_tokens"] = draw.pick(0, 0, 1, block_size, 5, 16, 16, 512)
        if draw.chance(50):
            options["sglang.disaggregation_decode_enable_radix_cache"] = True
        if draw.chance(50):
            options["vllm.kv_load_failure_policy"] = "recompute"
        if draw.chance(50):
            options["vllm.kv_lease_duration"] = draw.pick(6, 12, 18)
    return {key.partition(".")[2]: value for key, value in options.items() if rules.reads(key)}


def prompt_margin(rules: Rules) -> int:
    """Count the tokens by which a limit must exceed a prompt."""
    return _SGLANG_PROMPT_MARGIN if rules.reads("sglang") else 1


def tokens_to_fit(request: Json, rules: Rules, block_size: int, generates: bool) -> int:
    """Count the tokens of cache in which a request is sure to be admitted and to finish alone."""
    prompt: int = request["input_tokens"]
    if not rules.reads("sglang"):
        return prompt + int(request["output_tokens"] if generates else 1)
    # SGLang sets aside what a request may generate, and a page, and wants room left after that.
    output = int(request.get("max_tokens") or request["output_tokens"]) if generates else 1
    return -(-prompt // block_size) * block_size + block_size + max(output + 2, _SGLANG_PROMPT_MARGIN)


def with_a_request_at_a_limit(draw: ByteSource, spec: Json, rules: Rules) -> Json:
    """Make one request's prompt, or its whole length, end at one of a pool's limits or a token to either side."""
    rank = draw.pick(*(value for path, value in fields(spec["engine"]) if path[-1] == "rank"))
    block = rank["block_size"]
    cache = rank["num_gpu_blocks"] * block
    limits = [cache, *[rank["max_model_len"]] * 2] if "max_model_len" in rank else [cache]
    if rules.reads("sglang"):
        reserved = rank["sglang"].get("num_reserved_decode_tokens", 0)
        limits += [limit - _SGLANG_PROMPT_MARGIN for limit in limits]
        limits += [cache - block - 1, cache - block - 3, cache - reserved]
    elif not rank["enable_chunked_prefill"]:
        limits.append(rank["max_num_batched_tokens"])
    length = max(draw.pick(*limits) + draw.pick(0, -1, 1), 2)
    if length > _LONGEST_EDGE:
        return spec
    index = draw.between(0, len(spec["requests"]) - 1)
    request = {k: v for k, v in spec["requests"][index].items() if not k.endswith("_ids") and k != "max_tokens"}
    output = min(max(request["output_tokens"], 1), length - 1)
    prompt = draw.pick(length, length - output, max((length - output) // block * block, 1))
    request |= {"input_tokens": prompt, "output_tokens": length - prompt or output}
    return changed(spec, [(("requests", index), request)])


def with_servable_context(spec: Json) -> Json:
    """Lower `max_model_len` where a request would outgrow its pool, as vLLM makes its user do before it starts."""
    longest = max(request["input_tokens"] + request["output_tokens"] for request in spec["requests"])
    changes = []
    for path, rank in fields(spec):
        if path[-1] == "rank":
            budget = longest if rank["enable_chunked_prefill"] else rank["max_num_batched_tokens"]
            if (limit := min(rank["num_gpu_blocks"] * rank["block_size"], budget)) < longest:
                changes.append(((*path, "max_model_len"), min(limit, rank.get("max_model_len", limit))))
    return changed(spec, changes)


def slowed(spec: Json) -> Json:
    """Stretch all times, so that passes take seconds and timers run out among them."""
    changes = []
    for path, value in fields(spec):
        if path[-1] == "rank":
            changes.append(((*path, "speedup_ratio"), 1 / _SLOWER))
        elif path[-1] in ("arrival_time_ms", "max_sim_time_ms", "kv_transfer_bytes_per_token"):
            changes.append((path, value * _SLOWER))
    return changed(spec, changes)
