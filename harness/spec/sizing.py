"""Laying over a spec what follows from its model and GPU. A setting that is written out always stays."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from harness.errors import InputError
from harness.spec.deployment import Deployment
from harness.spec.engine import RankConfig, RooflineTiming, TableTiming
from harness.spec.flags import Overlay
from harness.spec.hardware import DEFAULT_GPU, DEFAULT_MODEL, GPU_NAMES, Gpu, ModelShape, built_in_gpu, folded_name
from harness.spec.limits import MAX_BLOCKS
from harness.spec.loading.model_config import built_in_model, read_model
from harness.spec.messages import FieldPath, shown
from harness.spec.replay import Disaggregated, PoolSpec, ReplaySpec, role_path
from harness.util.spelling import did_you_mean

_HARDWARE_SETTINGS: Final = ("quantization", "kv_cache_dtype", "gpu_memory_utilization")
_PARALLEL_SIZES: Final = (1, 2, 4, 8, 16, 32, 64)


class DoesNotFitError(InputError):
    """The model cannot be served on these GPUs. A sweep passes over such a point."""


def with_hardware(spec: ReplaySpec, overlay: Overlay) -> ReplaySpec:
    """Return the spec with its models and GPUs as figures, and with the settings that they give."""
    _check_one_model(spec, overlay)
    derived = False
    for pool in spec.pools:
        at = role_path(spec, pool)
        if pool.role.model is None and pool.role.gpu is None:
            settings = dict(_unnamed(pool, at, overlay))
        else:
            settings = dict(_named(spec, pool, at, overlay))
        for path, value in settings.items():
            overlay.derive((*at, *path), value, cause=(*at, "gpu" if pool.role.model is None else "model"))
        derived |= bool(settings)
    return overlay.spec() if derived else spec


def _check_one_model(spec: ReplaySpec, overlay: Overlay) -> None:
    """Refuse to put the default model in one pool of another model's cluster."""
    named = [pool for pool in spec.pools if pool.role.model is not None]
    for pool in spec.pools if named else ():
        if pool.role.model is None and (pool.role.gpu or not pool.rank.timing_model):
            message = f"holds for the {named[0].name} workers alone; name it for the {pool.name} workers too"
            raise InputError(overlay.problem((*role_path(spec, named[0]), "model"), f"{message}, or use --model"))


def _unnamed(pool: PoolSpec, at: FieldPath, overlay: Overlay) -> Iterator[tuple[FieldPath, Any]]:
    """The default model and GPU set no limits, since nobody has said that the workload is theirs."""
    rank = pool.rank
    for name in _HARDWARE_SETTINGS:
        if getattr(rank, name) and not (name == "gpu_memory_utilization" and _is_given(rank, "num_gpu_blocks")):
            instead = "; or give `num_gpu_blocks`" * (name == "gpu_memory_utilization")
            raise InputError(overlay.problem((*at, "rank", name), f"needs --model and --gpu{instead}"))
    if rank.timing_model is None and rank.rule_set.default_timing == "roofline":
        yield ("rank", "timing_model"), default_deployment(pool).roofline().model_dump()
        if not _is_given(rank, "num_gpu_blocks"):
            yield ("rank", "num_gpu_blocks"), _default_blocks(pool)


def _default_blocks(pool: PoolSpec) -> int:
    """The usual number of blocks, unless they are so small that one request could outgrow them all."""
    deployment, blocks = default_deployment(pool), int(RankConfig.model_fields["num_gpu_blocks"].default)
    is_enough = blocks * pool.rank.block_tokens >= deployment.model.context_length
    return blocks if is_enough else _blocks(deployment, pool.rank)


def default_deployment(pool: PoolSpec) -> Deployment:
    return Deployment(built_in_model(DEFAULT_MODEL), built_in_gpu(DEFAULT_GPU), pool.role.tensor_parallel_size)


def _named(spec: ReplaySpec, pool: PoolSpec, at: FieldPath, overlay: Overlay) -> Iterator[tuple[FieldPath, Any]]:
    rank, rules = pool.rank, pool.rank.rule_set
    deployment = deployment_of(pool, _model(pool, (*at, "model"), overlay), _gpu(pool, (*at, "gpu"), overlay))
    _check_fit(deployment, rank, at, overlay)
    yield ("model",), deployment.model.model_dump()
    yield ("gpu",), deployment.gpu.model_dump()
    if rank.timing_model is None:
        yield ("rank", "timing_model"), deployment.roofline().model_dump()
    elif source := _other_hardware(rank, deployment):
        message = f"is that of {source}; for the times of {deployment.label}, leave it out, and the cache's size too"
        overlay.warnings.append(overlay.problem((*at, "rank", "timing_model"), message))
    if deployment.model.kv_in_8bit:
        yield ("rank", "kv_cache_dtype"), "fp8"

    blocks = rank.num_gpu_blocks if _is_given(rank, "num_gpu_blocks") else _blocks(deployment, rank)
    settings: dict[str, Any] = {
        "num_gpu_blocks": blocks,
        **rules.defaults_on(deployment.gpu.name, deployment.gpu.memory_gb),
    }
    if rules.reads("max_model_len"):
        settings["max_model_len"] = _context_limit(deployment, blocks * rank.block_tokens)
    if isinstance(spec.topology, Disaggregated) and pool.name == "prefill" and not spec.topology.handoff_latency_ms:
        settings["kv_transfer_bandwidth"] = min(
            _gpu(side, (*role_path(spec, side), "gpu"), overlay).network_gb_s * side.role.tensor_parallel_size
            for side in spec.pools
        )
        if rank.kv_bytes_per_token is None:
            settings["kv_transfer_bytes_per_token"] = deployment.kv_bytes_per_token
    yield from ((("rank", *key.split(".")), value) for key, value in settings.items() if not _is_given(rank, key))


def _blocks(deployment: Deployment, rank: RankConfig) -> int:
    return min(deployment.cache_tokens // rank.block_tokens, MAX_BLOCKS)


def _context_limit(deployment: Deployment, cache_tokens: int) -> int:
    # An engine does not start with a limit that its cache cannot hold.
    return min(deployment.model.context_length, cache_tokens)


def unstated_limits(pool: PoolSpec) -> tuple[int, int | None]:
    """Return the `num_gpu_blocks` and the `max_model_len` that a loaded pool has if its spec states neither."""
    rank, model, gpu = pool.rank, pool.role.model, pool.role.gpu
    if not (isinstance(model, ModelShape) and isinstance(gpu, Gpu)):
        has_default_times = rank.timing_model == default_deployment(pool).roofline()
        return _default_blocks(pool) if has_default_times else RankConfig().num_gpu_blocks, None
    deployment = deployment_of(pool, model, gpu)
    return _blocks(deployment, rank), _context_limit(deployment, rank.num_gpu_blocks * rank.block_tokens)


def _other_hardware(rank: RankConfig, deployment: Deployment) -> str | None:
    """Return the source of stated times if it names another deployment, as that of a printed spec can."""
    source = rank.timing_model.source if isinstance(rank.timing_model, RooflineTiming | TableTiming) else None
    is_same = re.search(re.escape(deployment.label) + r"(?!\w)", source or "")
    return source if source and re.search(r" on \d+ x ", source) and not is_same else None


def deployment_of(pool: PoolSpec, model: ModelShape, gpu: Gpu) -> Deployment:
    rank, role = pool.rank, pool.role
    if rank.quantization and model.weight_bytes > 1:
        model = model.model_copy(update={"name": f"{model.name} (FP8)", "weight_bytes": 1.0, "computes_in_8bit": True})
    kv_bytes = 1 if rank.kv_cache_dtype or model.kv_in_8bit else 2
    deployment = Deployment(model, gpu, role.tensor_parallel_size, role.dp_size, kv_bytes)
    return replace(deployment, memory_share=rank.gpu_memory_utilization or deployment.memory_share)


def _is_given(rank: RankConfig, key: str) -> bool:
    *sections, name = key.split(".")
    owner = getattr(rank, sections[0]) if sections else rank
    return name in owner.model_fields_set and getattr(owner, name) is not None


def _model(pool: PoolSpec, field: FieldPath, overlay: Overlay) -> ModelShape:
    model = pool.role.model
    if not isinstance(model, str):
        return model or built_in_model(DEFAULT_MODEL)
    try:
        return read_model(model, overlay.folder_of(field) / Path(model).expanduser())
    except InputError as error:
        if error.problems[0].file:
            raise
        raise InputError(overlay.problem(field, str(error))) from None


def _gpu(pool: PoolSpec, field: FieldPath, overlay: Overlay) -> Gpu:
    gpu = pool.role.gpu or DEFAULT_GPU
    if not isinstance(gpu, str):
        return gpu
    if name := {folded_name(name): name for name in GPU_NAMES}.get(folded_name(gpu)):
        return built_in_gpu(name)
    figures = '{"memory_gb": 32, "bandwidth_gb_s": 1792, "tflops": 210}'
    message = f"must be one of {', '.join(GPU_NAMES)}, or a data sheet's figures such as {figures}, not {shown(gpu)}"
    raise InputError(overlay.problem(field, message + did_you_mean(gpu.lower(), GPU_NAMES)))


def _check_fit(deployment: Deployment, rank: RankConfig, at: FieldPath, overlay: Overlay) -> None:
    model, size = deployment.model, deployment.tensor_parallel_size
    if model.experts_per_token > model.experts:
        raise InputError(overlay.problem((*at, "model", "experts_per_token"), "cannot be more than `experts`"))
    if not _splits(model, size):
        sizes = ", ".join(str(n) for n in range(1, 65) if _splits(model, n))
        message = f"the {model.attention_heads} attention heads and {model.kv_heads} KV heads of {model.name}"
        message += f" cannot be split over {size} GPUs; sizes that work are {sizes}"
        raise DoesNotFitError(overlay.problem((*at, "tensor_parallel_size"), message))
    if deployment.cache_tokens < rank.block_tokens:
        message = (
            f"{deployment.label} does not fit: the weights take {deployment.weight_bytes / 1e9:,.1f} GB of each GPU, "
            f"which has {max(deployment.usable_bytes, 0) / 1e9:,.1f} GB for weights and KV. "
        ) + _remedies(deployment, rank)
        raise DoesNotFitError(overlay.problem((*at, "model"), message))


def _splits(model: ModelShape, size: int) -> bool:
    return not model.attention_heads % size and not (model.kv_heads % size and size % model.kv_heads)


def _remedies(deployment: Deployment, rank: RankConfig) -> str:
    model = deployment.model

    def works(**changes: Any) -> bool:
        # A cache of a few blocks would fit, and serve nobody.
        return replace(deployment, **changes).cache_tokens >= max(min(model.context_length, 8192), rank.block_tokens)

    sizes = [size for size in _PARALLEL_SIZES if _splits(model, size) and works(tensor_parallel_size=size)]
    remedies = [f"--tensor-parallel-size {size}" for size in sizes[:1]]
    if gpus := [name for name in GPU_NAMES if works(gpu=built_in_gpu(name))]:
        remedies.append(f"--gpu {' or '.join(gpus)}")
    if works(model=model.model_copy(update={"weight_bytes": min(model.weight_bytes, 1.0)})):
        remedies.append('8-bit weights (the engine argument "quantization": "fp8")')
    return f"It would fit with {', or with '.join(remedies)}" if remedies else "It needs larger GPUs, and more of them"
