"""The `vllm-scheduler` target: a spec in vLLM's terms. `vllm_runner.py` holds vLLM's own schedulers."""

from harness.errors import UnsupportedError
from harness.process.rpc import Json
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.targets.schedulers.target import SchedulerTarget
from harness.workload.request import Request

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": None,
    "PYTHONHASHSEED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
    "VLLM_TARGET_DEVICE": "cpu",
}


class VllmSchedulerTarget(SchedulerTarget):
    name = "vllm-scheduler"
    engine = "vLLM"
    script = "vllm_runner.py"
    environment = _ENVIRONMENT

    def settings(self, spec: ReplaySpec, pool: PoolSpec) -> Json:
        rank = pool.rank
        return {
            "pool": pool.name,
            "block_size": rank.block_tokens,
            "num_blocks": rank.num_gpu_blocks,
            "max_model_len": rank.max_model_len,
            "longest_prompt": _longest_prompt(pool),
            # vLLM insists on this, and lowers its default to the same.
            "max_num_seqs": min(rank.max_running, rank.max_num_batched_tokens),
            "max_num_batched_tokens": rank.max_num_batched_tokens,
            "enable_chunked_prefill": rank.enable_chunked_prefill,
            "enable_prefix_caching": rank.enable_prefix_caching,
            "async_scheduling": rank.is_async,
            "kv_events": spec.capture.blocks or spec.adapters.placement.provider != "round_robin",
            **rank.vllm.model_dump(),
        }

    def check_unfinished(self, spec: ReplaySpec, request: Request) -> None:
        """vLLM starts only with a `max_model_len` that it can serve, so it never meets a request that outgrows it."""
        for pool in spec.pools:
            if request.input_length > _longest_prompt(pool):
                return
            rank = pool.rank
            length = request.input_length + (1 if pool.name == "prefill" else request.output_length)
            length = min(length, rank.max_model_len or length)
            # The last token is never computed.
            limits = {"the memory holds": rank.num_gpu_blocks * rank.block_tokens}
            if not rank.enable_chunked_prefill:
                limits["without chunked prefill, max_num_batched_tokens allows"] = rank.max_num_batched_tokens
            for cause, limit in limits.items():
                if length - 1 > limit:
                    raise UnsupportedError(
                        f"request {request.id} computes {length - 1} tokens in the {pool.name} pool, but {cause} "
                        f"{limit}; vLLM would not start with a max_model_len that high"
                    )


def _longest_prompt(pool: PoolSpec) -> int:
    """The front end wants room for one token of output."""
    memory = pool.rank.num_gpu_blocks * pool.rank.block_tokens
    return min(memory, (pool.rank.max_model_len or memory + 1) - 1)
