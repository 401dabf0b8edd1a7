"""The `sglang-scheduler` target: a spec in SGLang's terms, for `sglang_runner.py`."""

from harness.process.rpc import Json
from harness.routing.policies import Policies, placement_policy
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.targets.schedulers.target import SchedulerTarget

_CONTEXT_MARGIN = 64
"""Without a `max_model_len` the context is this much longer than the memory, so that only the memory limits."""


class SglangSchedulerTarget(SchedulerTarget):
    name = "sglang-scheduler"
    engine = "SGLang"
    script = "sglang_runner.py"
    environment = {  # noqa: RUF012
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": None,
        # SGLang's own CI runs these checks. Its check for leaked memory is always on.
        "SGLANG_ENABLE_RUNNING_REQS_CHECK": "1",
        "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
    }

    def settings(self, spec: ReplaySpec, pool: PoolSpec) -> Json:
        rank, options = pool.rank, pool.rank.sglang
        capacity = rank.num_gpu_blocks * rank.block_tokens
        arguments = {
            "page_size": rank.block_tokens,
            "max_total_tokens": capacity,
            "context_length": rank.max_model_len or capacity + _CONTEXT_MARGIN,
            "max_running_requests": rank.max_running,
            "chunked_prefill_size": options.chunked_prefill_size,
            "max_prefill_tokens": options.max_prefill_tokens,
            "schedule_policy": "lpm" if options.schedule_policy == "lpm" else "fcfs",
            "schedule_conservativeness": options.schedule_conservativeness,
            "disable_overlap_schedule": not rank.is_async,
            "disable_radix_cache": not rank.enable_prefix_caching,
        }
        if pool.name == "decode":
            caches = options.disaggregation_decode_enable_radix_cache and rank.enable_prefix_caching
            arguments["disaggregation_decode_enable_radix_cache"] = caches
            arguments["num_reserved_decode_tokens"] = options.num_reserved_decode_tokens
        return {
            "role": pool.name,
            "arguments": arguments,
            "clip_max_new_tokens": options.clip_max_new_tokens,
            "kv_events": spec.capture.blocks or placement_policy(spec, pool, Policies()).observes_kv,
        }
