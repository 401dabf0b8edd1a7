"""The `engine` section of a spec."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from harness.rule_sets import EngineType, Rules, find_rules
from harness.spec.base import Count, Duration, Model, Name, NonNegative, OpenModel, Positive, UInt64, Version1, Whole
from harness.spec.limits import MAX_BLOCK_SIZE, MAX_BLOCKS, MAX_RANKS
from harness.spec.router import QueuePolicy

TimingMode = Literal["full_prompt", "destination_missing"]

_DEFAULT_ACCEPT_RATES = "0.85,0.3"


class PolynomialTiming(OpenModel):
    """Dynamo's built-in curves."""

    type: Literal["polynomial"]


class FixedTiming(OpenModel):
    """A pass costs `prefill_ms` if it computes prompt tokens, plus `decode_ms` if it emits."""

    type: Literal["fixed"]
    prefill_ms: Duration
    decode_ms: Duration


Axis = Annotated[list[float], Field(min_length=2)]


class ProfileTiming(Model):
    """Measured times, interpolated. The arrays are those of Dynamo's `planner_profile_data`."""

    type: Literal["profile"]
    prefill_isl: Axis
    prefill_ttft_ms: Axis
    decode_active_kv_tokens: Axis
    decode_context_length: Axis
    decode_itl: list[Axis] = Field(min_length=2, description="One row for each entry of `decode_active_kv_tokens`.")


class ProfileFileTiming(Model):
    """A profile in an NPZ file, relative to the spec. Loading turns it into a `profile`."""

    type: Literal["profile_file"]
    path: Name


class LinearTiming(Model):
    """A pass costs a constant, and so much for each thing in it. `harness calibrate` fits the terms."""

    type: Literal["linear"]
    version: Version1 = 1
    pass_ms: Duration = Field(description="Once for each pass, whether it prefills, decodes or does both.")
    prefill_token_ms: Duration = Field(description="For each prompt token that it computes.")
    decode_request_ms: Duration = Field(description="For each request that it gives a token.")
    context_token_ms: Duration = Field(description="For each token that those requests have so far, prompts included.")


class LinearFileTiming(Model):
    """A `linear` model in a JSON or YAML file, relative to the spec. Loading puts the model in its place."""

    type: Literal["linear_file"]
    path: Name


class ExternalTiming(OpenModel):
    """Times from an outside provider such as AIConfigurator. Recognised so that it can be refused by name."""

    type: Literal["external"]
    provider: str
    config: JsonValue = None


TimingModel = Annotated[
    PolynomialTiming
    | FixedTiming
    | ProfileTiming
    | ProfileFileTiming
    | LinearTiming
    | LinearFileTiming
    | ExternalTiming,
    Field(discriminator="type"),
]


class SglangOptions(Model):
    """Scheduler settings that only the SGLang type reads."""

    schedule_policy: Literal["fifo", "lpm"] = "fifo"
    max_prefill_tokens: Count = 16384
    chunked_prefill_size: Count = 8192
    clip_max_new_tokens: Count = 4096
    schedule_conservativeness: float = 1.0


class TrtllmOptions(Model):
    """Scheduler settings that only the TensorRT-LLM type reads."""

    capacity_scheduler_policy: Literal["guaranteed_no_evict"] = "guaranteed_no_evict"


class HostOffload(Model):
    """KV offload to host memory. Recognised so that it can be refused by name."""

    num_host_blocks: Positive
    d2h_bandwidth_gbps: NonNegative = 32.0
    h2d_bandwidth_gbps: NonNegative = 32.0


class RankConfig(Model):
    """One scheduler with its KV cache."""

    backend: EngineType = "vllm"
    rules: Name | None = Field(
        default=None, description="The rule set that schedules, as `--rules` names it. Default: the engine type's."
    )
    num_gpu_blocks: Annotated[int, Field(ge=1, le=MAX_BLOCKS), Whole] = 16384
    block_size: Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE), Whole] | None = Field(
        default=None, description="Tokens in a KV block. Default: 64 for vLLM, 1 for SGLang, 32 for TensorRT-LLM."
    )
    max_model_len: Positive | None = Field(default=None, description="Longest prompt plus output. vLLM only.")
    max_num_seqs: Positive = 256
    max_num_batched_tokens: Positive = 8192
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    speedup_ratio: NonNegative = Field(default=1.0, description="Divides pass times. 0 means unscaled.")
    decode_speedup_ratio: NonNegative = Field(default=1.0, description="Divides decode times further.")
    aic_nextn: Annotated[int, Field(ge=1, le=5), Whole] | None = Field(
        default=None, description="Speculative draft tokens."
    )
    aic_nextn_accept_rates: str | None = Field(
        default=None, description="Comma-separated chances, one for each draft token."
    )
    aic_mtp_seed: UInt64 = 42
    worker_type: Literal["aggregated", "prefill", "decode"] = Field(
        default="aggregated", description="The pool overrides it."
    )
    preemption_mode: Literal["lifo", "fifo"] = "lifo"
    router_queue_policy: QueuePolicy | None = Field(
        default=None, description="Overrides the KV router's, in this pool."
    )
    emit_kv_events: bool = False
    emit_kv_token_ids: bool = False
    kv_transfer_bytes_per_token: Positive | None = None
    kv_bytes_per_token: Positive | None = Field(
        default=None, description="Other name of `kv_transfer_bytes_per_token`."
    )
    kv_cache_bytes_per_token: Positive | None = None
    kv_transfer_bandwidth: NonNegative | None = Field(default=None, description="GB/s.")
    kv_transfer_timing_mode: TimingMode = "full_prompt"
    native_host_offload: HostOffload | None = None
    timing_model: TimingModel = Field(default_factory=lambda: PolynomialTiming(type="polynomial"))
    sglang: SglangOptions = Field(default_factory=SglangOptions)
    trtllm: TrtllmOptions = Field(default_factory=TrtllmOptions)

    @property
    def rule_set(self) -> Rules:
        return find_rules(self.backend, self.rules)

    @property
    def block_tokens(self) -> int:
        """`block_size`, with the engine type's default filled in."""
        return self.block_size or self.rule_set.block_size

    @property
    def transfer_bytes_per_token(self) -> int | None:
        return self.kv_transfer_bytes_per_token or self.kv_bytes_per_token

    @property
    def accept_rates(self) -> list[float]:
        """The rates as written, before they are cut or padded to `aic_nextn`. Raises ValueError on other text."""
        text = (self.aic_nextn_accept_rates or "").strip() or _DEFAULT_ACCEPT_RATES
        return [float(part) for part in text.split(",") if part.strip()]


class Role(Model):
    """The engine of one pool."""

    dp_size: Annotated[int, Field(ge=1, le=MAX_RANKS), Whole] = Field(default=1, description="Ranks in a worker.")
    tensor_parallel_size: Positive = Field(default=1, description="GPUs in a rank. It changes only the cost.")
    num_gpu_blocks_is_explicit: bool | None = None
    rank: RankConfig = Field(default_factory=RankConfig)


class Engine(Role):
    """The engine of every pool. `prefill` and `decode` replace it for one pool; nothing is merged."""

    prefill: Role | None = None
    decode: Role | None = None
