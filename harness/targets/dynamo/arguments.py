"""A spec as the arguments of Dynamo's `run_mocker_trace_replay`."""

import io
import json
from collections.abc import Callable
from typing import Any

from harness.errors import UnsupportedError
from harness.spec.dynamo_forms import nested
from harness.spec.engine import FixedTiming, PolynomialTiming, ProfileTiming, SglangOptions
from harness.spec.limits import UNLIMITED
from harness.spec.replay import Disaggregated, KvRouterPlacement, PoolSpec, ReplaySpec
from harness.spec.router import RouterConfig
from harness.spec.scaling import ScriptedScaling
from harness.targets.dynamo.quirks import Quirks

Json = dict[str, Any]

_SAME_NAME = {
    "num_gpu_blocks",
    "max_model_len",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "speedup_ratio",
    "decode_speedup_ratio",
    "aic_nextn",
    "aic_nextn_accept_rates",
    "aic_mtp_seed",
    "preemption_mode",
    "router_queue_policy",
    "kv_transfer_bandwidth",
    "kv_transfer_timing_mode",
}


def cluster_arguments(
    spec: ReplaySpec, quirks: Quirks, overrides: Callable[[Json], Json] | None = None
) -> tuple[Json, dict[str, bytes]]:
    """Return the arguments for everything but the workload, and the profile files that they name.

    `overrides` is given each pool's engine arguments, in the flat form.
    """
    _refuse_what_dynamo_lacks(spec)
    arguments: dict[str, Any] = {f"sla_{name}": getattr(spec.sla, name) for name in ("ttft_ms", "itl_ms", "e2e_ms")}
    files = {}
    if isinstance(placement := spec.adapters.placement, KvRouterPlacement):
        config = (placement.config or RouterConfig()).model_dump(exclude_defaults=True, exclude={"seed", "tie_break"})
        if lag_ms := config.pop("kv_event_lag_ms", None):
            if not quirks.lags_kv_events:
                raise UnsupportedError("this version of Dynamo has no `kv_event_lag_ms`")
            arguments["kv_event_lag_ms"] = lag_ms
        if classes := config.get("router_policy_config"):
            config["router_policy_config"] = name = "classes.yaml"
            files[name] = json.dumps(classes).encode()
        arguments |= {"router_mode": "kv_router", "router_config": config}
    if isinstance(scaling := spec.adapters.scaling, ScriptedScaling):
        arguments["scaling_policy"] = scaling.config.model_dump()["steps"]
    for pool in spec.pools:
        engine = _engine_arguments(pool)
        if quirks.nests_arguments and isinstance(pool.rank.timing, FixedTiming):
            engine["timing_model"] = pool.rank.timing.model_dump(include=set(FixedTiming.model_fields))
        elif profile := _profile(pool, quirks):
            engine["planner_profile_data"] = name = f"{pool.name}.npz"
            files[name] = _npz(profile)
        engine |= overrides(engine) if overrides else {}
        engine = nested(engine) if quirks.nests_arguments else engine
        workers = pool.workers.initial_workers
        if pool.name == "agg":
            arguments |= {"extra_engine_args": engine, "num_workers": workers}
        else:
            arguments |= {f"{pool.name}_engine_args": engine, f"num_{pool.name}_workers": workers}
    return arguments, files


def _refuse_what_dynamo_lacks(spec: ReplaySpec) -> None:
    if spec.adapters.scaling.provider == "dynamo_planner":
        raise UnsupportedError("Dynamo's planner is not part of its runtime; docs/routing.md shows how to run it")
    if any(pool.rank.native_host_offload for pool in spec.pools):
        raise UnsupportedError("Dynamo's replay has no `native_host_offload`")
    if isinstance(spec.topology, Disaggregated):
        source = spec.pools[0].rank
        if spec.topology.handoff_latency_ms and not (source.transfer_bytes_per_token and source.kv_transfer_bandwidth):
            raise UnsupportedError(
                "Dynamo has no `handoff_latency_ms`; give `kv_transfer_bytes_per_token` and `kv_transfer_bandwidth`"
            )


def _engine_arguments(pool: PoolSpec) -> dict[str, Any]:
    rank = pool.rank
    engine = rank.model_dump(include=_SAME_NAME, exclude_none=True) | {
        "engine_type": rank.backend,
        "worker_type": "aggregated" if pool.name == "agg" else pool.name,
        "block_size": rank.block_tokens,
        "startup_time": pool.workers.startup_delay_ms / 1000 or None,
        "dp_size": pool.role.dp_size,
        "aic_tp_size": pool.role.tensor_parallel_size,
        "kv_bytes_per_token": rank.transfer_bytes_per_token,
        "max_num_seqs": _limit(rank.max_running),
        "max_num_batched_tokens": _limit(rank.max_num_batched_tokens),
    }
    if rank.backend == "sglang":
        # Defaults stay unsaid: Dynamo holds only an explicit chunk size to be a multiple of the page size.
        defaults = SglangOptions()
        engine["sglang"] = {name: value for name, value in rank.sglang if value != getattr(defaults, name)}
    return engine


def _limit(value: int) -> int | None:
    return None if value >= UNLIMITED else value


def _profile(pool: PoolSpec, quirks: Quirks) -> ProfileTiming | None:
    timing = pool.rank.timing
    if isinstance(timing, PolynomialTiming):
        return None
    if isinstance(timing, ProfileTiming):
        return timing
    if not isinstance(timing, FixedTiming):
        raise UnsupportedError(f"the timing model {timing.type!r} cannot be handed to Dynamo")
    decodes = pool.name != "prefill" or quirks.times_decode_on_prefill
    if decodes and timing.decode_ms < 1:
        raise UnsupportedError("Dynamo raises a `decode_ms` below 1 to 1; use `decode_speedup_ratio` for shorter steps")
    axis = [0.0, 1.0]
    return ProfileTiming(
        type="profile",
        prefill_isl=axis,
        prefill_ttft_ms=[timing.prefill_ms] * 2,
        decode_active_kv_tokens=axis,
        decode_context_length=axis,
        decode_itl=[[timing.decode_ms] * 2] * 2,
    )


def _npz(profile: ProfileTiming) -> bytes:
    import numpy as np

    arrays: dict[str, Any] = {name: np.array(values, np.float64) for name, values in profile if name != "type"}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
