"""A spec in vLLM's terms, and the reasons why some cannot be put that way."""

from collections.abc import Iterator
from typing import Any

from harness.errors import UnsupportedError
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.workload.request import Request


def check_spec(spec: ReplaySpec) -> None:
    if reason := next(_objections(spec), None):
        raise UnsupportedError(reason)


def _objections(spec: ReplaySpec) -> Iterator[str]:
    for pool in spec.pools:
        if pool.rank.backend != "vllm":
            yield f"vLLM's scheduler cannot stand for the engine type {pool.rank.backend}"
        if pool.rank.aic_nextn:
            yield "aic_nextn: vLLM's speculative decoding needs a draft model, and none is run"
        if pool.rank.preemption_mode != "lifo":
            yield "preemption_mode: vLLM has no fifo mode; it preempts the request that it admitted last"
    if spec.faults:
        yield "faults strike a handoff coordinator and its messages, and vLLM's scheduler has neither"
    if spec.adapters.placement.provider != "round_robin":
        yield "vLLM's scheduler has no KV router; use round_robin placement"
    if spec.adapters.scaling.provider != "none":
        yield "vLLM's scheduler does not add or remove workers; turn scaling off"
    if len({pool.rank.block_tokens for pool in spec.pools}) > 1:
        yield "block_size differs between the pools, which only the workers' side of vLLM's connector can bridge"


def check_request(spec: ReplaySpec, request: Request) -> None:
    """vLLM turns these away before its scheduler sees them, so the scheduler has no answer to compare."""
    if not request.input_length:
        raise UnsupportedError(f"request {request.id} has an empty prompt, and vLLM needs at least 1 token")
    if not request.output_length:
        raise UnsupportedError(f"request {request.id} wants no output, and vLLM's max_tokens must be at least 1")
    for pool in spec.pools:
        own_limit = pool.rank.max_model_len
        length = request.input_length + (1 if pool.name == "prefill" else request.output_length)
        if own_limit is not None:
            length = min(length, max(own_limit, request.input_length + 1))
        limit, cause = _longest(pool)
        if length > limit:
            raise UnsupportedError(
                f"request {request.id} needs a max_model_len of {length} in the {pool.name} pool, but {cause}; "
                "vLLM would turn it away before its scheduler"
            )


def _longest(pool: PoolSpec) -> tuple[int, str]:
    """vLLM's `max_model_len`, and what sets it."""
    rank = pool.rank
    # The last token is never computed, and needs no memory.
    limits = [(rank.num_gpu_blocks * rank.block_tokens + 1, "the memory allows only {}")]
    if rank.max_model_len is not None:
        limits.append((rank.max_model_len, "it is {}"))
    if not rank.enable_chunked_prefill:
        limits.append((rank.max_num_batched_tokens, "without chunked prefill it is at most the token budget, {}"))
    limit, cause = min(limits)
    return limit, cause.format(limit)


def pool_settings(spec: ReplaySpec, pool: PoolSpec) -> dict[str, Any]:
    rank = pool.rank
    return {
        "name": pool.name,
        "schedulers": pool.workers.initial_workers * pool.role.dp_size,
        "block_size": rank.block_tokens,
        "num_blocks": rank.num_gpu_blocks,
        "max_model_len": _longest(pool)[0],
        # vLLM insists on this. It changes nothing: every running request takes a token of the budget.
        "max_num_seqs": min(rank.max_num_seqs, rank.max_num_batched_tokens),
        "max_num_batched_tokens": rank.max_num_batched_tokens,
        "enable_chunked_prefill": rank.enable_chunked_prefill,
        "enable_prefix_caching": rank.enable_prefix_caching,
        "kv_events": spec.capture.blocks,
    }
