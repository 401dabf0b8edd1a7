"""The engine arguments: Dynamo's, in the flat form, and some of the real engines', as the fields of a spec."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue

from harness.errors import InputError, UnsupportedError
from harness.rule_sets import EngineType
from harness.spec.base import Count, Model, Name, NonNegative, Positive, Share, UInt64, Whole
from harness.spec.engine import SglangOptions, TimingMode, VllmOptions
from harness.spec.limits import UNLIMITED
from harness.spec.loading.documents import Document, locate, validate
from harness.spec.messages import FieldErrors, FieldPath
from harness.spec.replay import PoolName
from harness.spec.router import QueuePolicy

_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_DefaultIsUnset = BeforeValidator(lambda value: None if value == {"type": "default"} else value)
_VllmDtype = BeforeValidator(
    lambda value: None if value == "auto" else "fp8" if value in ("fp8_e4m3", "fp8_e5m2") else value
)
_Port = Annotated[int, Field(ge=0, lt=2**16), Whole]


class _SglangArgs(Model):
    """The `sglang` section of the engine arguments. Its keys are those of `SglangOptions`."""

    page_size: Positive | None = Field(default=None, description="Sets `block_size`.")
    schedule_policy: Literal["fifo", "fcfs", "lpm"] | None = Field(
        default=None, description="`fcfs` is another name of `fifo`."
    )
    chunked_prefill_size: Count | None = Field(default=None, description="Must be a multiple of the page size.")
    max_prefill_tokens: Count | None = None
    clip_max_new_tokens: Count | None = None
    schedule_conservativeness: float | None = None
    num_reserved_decode_tokens: Count | None = None
    disaggregation_decode_enable_radix_cache: bool | None = None
    disable_overlap_schedule: bool | None = Field(default=None, description="The opposite of `async_scheduling`.")


class _TrtllmArgs(Model):
    capacity_scheduler_policy: Literal["guaranteed_no_evict"] | None = None


class _RankArgs(Model):
    """Arguments that go into `rank` as they are. The spec's own model checks those typed `Any`."""

    rules: Any = None
    num_gpu_blocks: Any = None
    max_num_seqs: Any = Field(default=None, description="Null means no limit.")
    max_num_batched_tokens: Any = Field(default=None, description="Null means no limit.")
    max_model_len: Any = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    preemption_mode: Annotated[Literal["lifo", "fifo"], _AnyCase] = "lifo"
    router_queue_policy: Annotated[QueuePolicy, _AnyCase] | None = None
    speedup_ratio: NonNegative = 1.0
    decode_speedup_ratio: NonNegative = 1.0
    aic_nextn: Any = None
    aic_nextn_accept_rates: Any = None
    aic_mtp_seed: UInt64 = 42
    kv_transfer_bandwidth: Any = None
    kv_transfer_timing_mode: Annotated[TimingMode, _AnyCase] = "full_prompt"
    timing_model: Annotated[Any, _DefaultIsUnset] = Field(
        default=None, description="Any timing model of a spec. The type `default` leaves it to the rule set."
    )
    native_host_offload: Any = Field(default=None, description="Refused.")
    emit_kv_events: bool = False
    emit_kv_token_ids: bool = False
    kv_cache_bytes_per_token: Any = None
    quantization: Any = None
    kv_cache_dtype: Annotated[Any, _VllmDtype] = Field(default=None, description="`fp8`, or `auto` for 16 bits.")


class _IdleArgs(Model):
    """Arguments that Dynamo accepts, and that change nothing in a replay."""

    gpu_memory_utilization: Share | None = Field(
        default=None, description="Sizes the cache with a model and a GPU, unless `num_gpu_blocks` does."
    )
    mem_fraction_static: Share | None = Field(
        default=None, description="Refused, unless `num_gpu_blocks` sizes the cache."
    )
    free_gpu_memory_fraction: Share | None = Field(
        default=None, description="Refused, unless `num_gpu_blocks` sizes the cache."
    )
    reasoning: dict[str, JsonValue] | None = None
    enable_local_indexer: bool = False
    has_perf_model: JsonValue = None
    num_gpu_blocks_is_explicit: bool | None = None
    bootstrap_port: _Port | None = None
    zmq_kv_events_port: _Port | None = None
    zmq_replay_port: _Port | None = None
    response_replay_trace_path: str | None = None
    aic_system: str | None = Field(default=None, description="Refused, unless the arguments also give a timing model.")
    aic_backend_version: str | None = None
    aic_model_path: str | None = Field(
        default=None, description="Refused, unless the arguments also give a timing model."
    )
    aic_moe_tp_size: Count | None = None
    aic_moe_ep_size: Count | None = None
    aic_gemm_dtype: str | None = None
    aic_moe_dtype: str | None = None
    aic_fmha_dtype: str | None = None
    aic_kv_cache_dtype: str | None = None
    aic_comm_dtype: str | None = None


class EngineArgs(_RankArgs, _IdleArgs):
    """The JSON object of `--extra-engine-args`, `--prefill-engine-args` and `--decode-engine-args`."""

    engine_type: Annotated[EngineType, _AnyCase] = Field(default="vllm", description="Sets `backend`.")
    block_size: Count = Field(default=0, description="0 means the rule set's default.")
    dp_size: Positive = Field(default=1, description="Sets `dp_size`.")
    aic_attention_dp_size: Positive | None = Field(default=None, description="Sets `dp_size`.")
    model: Any = Field(default=None, description="As `--model`, for this pool alone.")
    gpu: Any = Field(default=None, description="As `--gpu`, for this pool alone.")
    tensor_parallel_size: Any = Field(default=None, description="As `--tensor-parallel-size`, for this pool alone.")
    aic_tp_size: Positive | None = Field(default=None, description="Sets `tensor_parallel_size`.")
    aic_backend: str | None = Field(default=None, description="Refused: timing from AIConfigurator is not supported.")
    planner_profile_data: Name | None = Field(default=None, description="The path of a `profile_file` timing model.")
    worker_type: Literal["aggregated", "prefill", "decode"] | None = Field(
        default=None, description="Optional, but must agree with the pool."
    )
    is_prefill: bool = Field(default=False, description="Optional, but must agree with the pool.")
    is_decode: bool = Field(default=False, description="Optional, but must agree with the pool.")
    startup_time: NonNegative | None = Field(
        default=None, description="Sets the pool's `startup_delay_ms`, in seconds."
    )
    kv_bytes_per_token: Positive | None = None
    handoff_session_timeout_ms: Positive = Field(default=300_000, description="Sets the topology's key of this name.")
    async_scheduling: bool | None = None
    disable_overlap_schedule: bool | None = Field(default=None, description="The opposite of `async_scheduling`.")
    scheduling_policy: Any = Field(default=None, description="Sets `vllm.scheduling_policy`.")
    kv_load_failure_policy: Any = Field(default=None, description="Sets `vllm.kv_load_failure_policy`.")
    kv_lease_duration: Any = Field(default=None, description="Sets `vllm.kv_lease_duration`.")
    sglang: _SglangArgs | None = None
    trtllm: _TrtllmArgs | None = None


Setting = tuple[FieldPath, Any, FieldPath]
"""A field of a role, its value, and the argument that gave it."""

_MEMORY_SHARES = ("mem_fraction_static", "free_gpu_memory_fraction")
_NULL_MEANS = {"max_num_seqs": UNLIMITED, "max_num_batched_tokens": UNLIMITED}


def read_engine_args(document: Document, pool: PoolName, engine_type: EngineType) -> EngineArgs:
    """Check the arguments of one pool. `engine_type` holds unless they name another."""
    args = validate(EngineArgs, document)
    if "engine_type" not in args.model_fields_set and engine_type != args.engine_type:
        args = args.model_copy(update={"engine_type": engine_type})
    if args.aic_backend is not None:
        message = "timing from AIConfigurator is not supported; use `planner_profile_data`"
        raise UnsupportedError(document.problem(("aic_backend",), message))
    if faults := [*_conflicts(args, pool), *_lost(args)]:
        raise InputError(*locate(faults, document))
    return args


def _conflicts(args: EngineArgs, pool: PoolName) -> FieldErrors:
    wanted = "aggregated" if pool == "agg" else pool
    if args.worker_type is not None:
        if args.worker_type != wanted:
            yield ("worker_type",), f"must be {wanted} in this pool, not {args.worker_type}"
    else:
        for role in ("prefill", "decode"):
            if getattr(args, f"is_{role}") and role != wanted:
                yield (f"is_{role}",), f"cannot be true in the {wanted} pool"
    if args.planner_profile_data and "timing_model" in args.model_fields_set:
        yield ("timing_model",), "cannot be combined with `planner_profile_data`, which is a timing model too"
    if args.aic_tp_size and args.tensor_parallel_size not in (None, args.aic_tp_size):
        yield ("aic_tp_size",), "contradicts `tensor_parallel_size`; give only one"
    if args.dp_size > 1 and args.aic_attention_dp_size not in (None, args.dp_size):
        yield ("aic_attention_dp_size",), f"must equal `dp_size`, which is {args.dp_size}"
    for (_, one, first), (_, other, written) in pairwise(_async_settings(args)):
        if one != other:
            yield written, f"contradicts `{first[-1]}`; give only one"
    if args.engine_type == "sglang" and args.sglang:
        page = args.block_size or args.sglang.page_size or 1
        if args.sglang.page_size not in (None, page):
            yield ("sglang", "page_size"), f"must equal `block_size`, which is {page}"
        if (args.sglang.chunked_prefill_size or 0) % page:
            yield ("sglang", "chunked_prefill_size"), f"must be a multiple of the page size, which is {page}"


def _lost(args: EngineArgs) -> FieldErrors:
    """Arguments that would be passed over, while a default stood in for what they are there to decide."""
    given = args.model_fields_set
    for name in () if args.num_gpu_blocks else _MEMORY_SHARES:
        if getattr(args, name):
            yield (name,), "cannot size the cache; give `num_gpu_blocks`, or a model and `gpu_memory_utilization`"
    for name in () if args.planner_profile_data or "timing_model" in given else ("aic_system", "aic_model_path"):
        if getattr(args, name):
            yield (name,), "sets no times here; give --model and --gpu, `timing_model` or `planner_profile_data`"
    if "engine_type" not in given and args.sglang and args.sglang.model_dump(exclude_none=True):
        yield ("sglang",), f"needs `engine_type` to be sglang; without it the engine is {args.engine_type}"


def role_settings(args: EngineArgs) -> Iterator[Setting]:
    """The fields of a role that the arguments set. What they leave out stays as it is."""
    given = args.model_fields_set
    for name in _RankArgs.model_fields:
        value = getattr(args, name)
        if name in given and (name, value) != ("num_gpu_blocks", None):
            yield ("rank", name), _NULL_MEANS.get(name) if value is None else value, (name,)
    if "engine_type" in given:
        yield ("rank", "backend"), args.engine_type, ("engine_type",)
    if "block_size" in given:
        yield ("rank", "block_size"), args.block_size or None, ("block_size",)
    if "kv_bytes_per_token" in given:
        yield ("rank", "kv_bytes_per_token"), None, ("kv_bytes_per_token",)
        yield ("rank", "kv_transfer_bytes_per_token"), args.kv_bytes_per_token, ("kv_bytes_per_token",)
    if "dp_size" in given:
        yield ("dp_size",), args.dp_size, ("dp_size",)
    if (args.aic_attention_dp_size or 1) > 1:
        yield ("dp_size",), args.aic_attention_dp_size, ("aic_attention_dp_size",)
    if args.gpu_memory_utilization and not args.num_gpu_blocks:
        yield ("rank", "gpu_memory_utilization"), args.gpu_memory_utilization, ("gpu_memory_utilization",)
    for name in ("model", "gpu", "tensor_parallel_size"):
        if (value := getattr(args, name)) is not None:
            yield (name,), value, (name,)
    if args.aic_tp_size:
        yield ("tensor_parallel_size",), args.aic_tp_size, ("aic_tp_size",)
    if args.planner_profile_data:
        timing = {"type": "profile_file", "path": args.planner_profile_data}
        yield ("rank", "timing_model"), timing, ("planner_profile_data",)
    yield from _async_settings(args)
    for name in VllmOptions.model_fields:
        if (value := getattr(args, name)) is not None:
            yield ("rank", "vllm", name), value, (name,)
    if args.sglang and args.engine_type == "sglang":
        yield from _sglang_settings(args.sglang)


def _async_settings(args: EngineArgs) -> Iterator[Setting]:
    """vLLM's name for the setting, and SGLang's, which may also stand in its section."""
    at, name = ("rank", "async_scheduling"), "disable_overlap_schedule"
    if args.async_scheduling is not None:
        yield at, args.async_scheduling, ("async_scheduling",)
    if args.disable_overlap_schedule is not None:
        yield at, not args.disable_overlap_schedule, (name,)
    if args.engine_type == "sglang" and args.sglang and args.sglang.disable_overlap_schedule is not None:
        yield at, not args.sglang.disable_overlap_schedule, ("sglang", name)


def _sglang_settings(args: _SglangArgs) -> Iterator[Setting]:
    if args.page_size:
        yield ("rank", "block_size"), args.page_size, ("sglang", "page_size")
    for name in SglangOptions.model_fields:
        if (value := getattr(args, name)) is not None:
            is_fifo = name == "schedule_policy" and value != "lpm"
            yield ("rank", "sglang", name), "fifo" if is_fifo else value, ("sglang", name)


def unused_arguments(args: EngineArgs) -> FieldErrors:
    """Arguments that reach no field of the spec."""
    for name in _IdleArgs.model_fields:
        if getattr(args, name) and (name != "gpu_memory_utilization" or args.num_gpu_blocks):
            yield (name,), "has no effect on a replay"
    for name in ("sglang", "trtllm"):
        section = getattr(args, name)
        if section and section.model_fields_set and args.engine_type != name:
            yield (name,), f"has no effect on {args.engine_type}"
