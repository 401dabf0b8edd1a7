"""A spec in vLLM's terms, and the requests that are too long for it."""

from typing import Any

from harness.errors import UnsupportedError
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.workload.request import Request


def check_request(spec: ReplaySpec, request: Request) -> None:
    """Refuse a request that vLLM turns away before its scheduler sees it, so that there is no answer to compare."""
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
    """Return vLLM's `max_model_len`, and what sets it."""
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
        "max_num_seqs": min(rank.max_running, rank.max_num_batched_tokens),
        "max_num_batched_tokens": rank.max_num_batched_tokens,
        "enable_chunked_prefill": rank.enable_chunked_prefill,
        "enable_prefix_caching": rank.enable_prefix_caching,
        "kv_events": spec.capture.blocks,
    }
