"""Settings that do nothing in this run, whose result is right without them. `lost_settings.py` has the others."""

from collections.abc import Collection, Sequence

from harness.spec.base import changed
from harness.spec.engine import RankConfig, Role
from harness.spec.messages import FieldErrors
from harness.spec.replay import Disaggregated, ReplaySpec, role_path
from harness.spec.validation.router import router_config
from harness.spec.validation.scaling import scaling_warnings
from harness.spec.validation.stray_keys import ignored_keys
from harness.spec.workload import RequestSpec

ONLY_IN_ARTIFACTS = "on a replay; for KV events set `capture.blocks`, or run `harness artifacts`"

_TRANSFER = ("kv_transfer_bytes_per_token", "kv_bytes_per_token", "kv_transfer_bandwidth", "kv_transfer_timing_mode")
_OF_A_HANDOFF = {
    "vllm": ("kv_load_failure_policy", "kv_lease_duration"),
    "sglang": ("num_reserved_decode_tokens", "disaggregation_decode_enable_radix_cache"),
}
_READ_BY = {
    "kv_transfer_timing_mode": "prefill",
    "vllm.kv_load_failure_policy": "decode",
    "sglang.num_reserved_decode_tokens": "decode",
    "sglang.disaggregation_decode_enable_radix_cache": "decode",
}
"""Under the real engines' rules, the only pool of a handoff that reads each of these."""


def spec_warnings(spec: ReplaySpec, requests: Sequence[RequestSpec], objects: Collection[str] = ()) -> FieldErrors:
    yield from ignored_keys(spec, requests)
    for path, reason in (
        *_unused_settings(spec, objects),
        *_unused_engine_settings(spec, objects),
        *_unused_transfer_settings(spec),
        *_settings_in_the_wrong_pool(spec),
    ):
        yield path, f"has no effect {reason}"
    yield from scaling_warnings(spec)


def _unused_settings(spec: ReplaySpec, objects: Collection[str]) -> FieldErrors:
    if spec.max_in_flight and spec.arrival_speedup_ratio != 1:
        reason = "with a concurrency limit, where each request starts as soon as a place is free"
        yield ("arrival_speedup_ratio",), reason
    if spec.adapters.placement.provider == "round_robin" and spec.adapters.placement.config:
        yield ("adapters", "placement", "config"), "without the KV router (--router-mode kv_router)"
    if spec.adapters.scaling.provider != "none" or "scaling_policy" in objects:
        return
    if spec.adapters.scaling.config:
        yield ("adapters", "scaling", "config"), "without scaling"
    for pool in spec.pools:
        if pool.workers.startup_delay_ms:
            key = "workers" if pool.name == "agg" else pool.name
            yield ("topology", key, "startup_delay_ms"), "without scaling: the first workers are ready at time 0"


def _unused_engine_settings(spec: ReplaySpec, objects: Collection[str]) -> FieldErrors:
    if engine := spec.engine:
        if not isinstance(spec.topology, Disaggregated):
            yield from ((("engine", name), "in an aggregated run") for name in changed(engine, "prefill", "decode"))
        elif engine.prefill and engine.decode:
            for name in changed(engine, *Role.model_fields):
                yield ("engine", name), "because `prefill` and `decode` replace it; nothing is merged"
    router = router_config(spec, objects)
    router_queues = router is not None and bool(router.router_queue_threshold or router.router_policy_config)
    for pool in spec.pools:
        rank, at = pool.rank, (*role_path(spec, pool), "rank")
        others = [name for name in RankConfig.model_fields if not rank.rule_set.reads(name)]
        if router_queues and pool.name != "decode":
            # The router's thresholds are multiples of it, whatever the engine.
            others = [name for name in others if name != "max_num_batched_tokens"]
        yield from (((*at, name), f"on {rank.backend}") for name in changed(rank, *others))
        for section, _, name in (key.partition(".") for key in rank.rule_set.ignores):
            if name and changed(getattr(rank, section), name):
                yield (*at, section, name), f"under {rank.rule_set.name}"
        if not rank.aic_nextn and changed(rank, "aic_mtp_seed"):
            yield (*at, "aic_mtp_seed"), "without `aic_nextn`"
        if rank.gpu_memory_utilization and pool.role.model is None and pool.role.gpu is None:
            yield (*at, "gpu_memory_utilization"), "when `num_gpu_blocks` sizes the cache"
        if rank.kv_cache_bytes_per_token:
            yield (*at, "kv_cache_bytes_per_token"), "without offload; a handoff reads `kv_transfer_bytes_per_token`"
        if rank.worker_type not in ("aggregated", pool.name):
            yield (*at, "worker_type"), "on a worker's role, which `topology` decides"
        if pool.role.num_gpu_blocks_is_explicit is False:
            yield (*at[:-1], "num_gpu_blocks_is_explicit"), "without external timing: `num_gpu_blocks` sizes the cache"
        yield from (((*at, name), ONLY_IN_ARTIFACTS) for name in changed(rank, "emit_kv_events", "emit_kv_token_ids"))


def _unused_transfer_settings(spec: ReplaySpec) -> FieldErrors:
    source = spec.pools[0]
    at = (*role_path(spec, source), "rank")
    if not isinstance(spec.topology, Disaggregated):
        yield from (((*at, name), "in an aggregated run") for name in changed(source.rank, *_TRANSFER))
        for section, names in _OF_A_HANDOFF.items():
            idle = changed(getattr(source.rank, section), *names) if source.rank.rule_set.reads(section) else ()
            yield from (((*at, section, name), "in an aggregated run") for name in idle)
    elif _times_transfers(source.rank):
        if spec.topology.handoff_latency_ms:
            yield ("topology", "handoff_latency_ms"), "when the prefill engine has a byte size and a bandwidth"
    else:
        reason = "unless the prefill engine has both `kv_bytes_per_token` and `kv_transfer_bandwidth`"
        for pool in spec.pools:
            if pool.rank.kv_transfer_bandwidth:
                yield (*role_path(spec, pool), "rank", "kv_transfer_bandwidth"), reason
            elif pool.rank.transfer_bytes_per_token and pool.rank.kv_transfer_bandwidth is None:
                yield (*role_path(spec, pool), "rank", changed(pool.rank, *_TRANSFER)[0]), reason


def _settings_in_the_wrong_pool(spec: ReplaySpec) -> FieldErrors:
    """Those that one pool has, while the pool that reads them keeps the default."""
    if len(spec.pools) == 1 or not (rules := spec.pools[0].rank.rule_set).polls:
        return
    for pool, other in (spec.pools, spec.pools[::-1]):
        for key in (key for key, reader in _READ_BY.items() if reader == other.name and rules.reads(key)):
            if _is_changed(pool.rank, key) and not _is_changed(other.rank, key):
                path = (*role_path(spec, pool), "rank", *key.split("."))
                yield path, f"on a {pool.name} worker; set it for the {other.name} workers"


def _is_changed(rank: RankConfig, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return bool(changed(getattr(rank, section) if section else rank, name))


def _times_transfers(rank: RankConfig) -> bool:
    return bool(rank.transfer_bytes_per_token and rank.kv_transfer_bandwidth)
