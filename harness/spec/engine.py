"""The `engine` section of a spec."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from harness.rule_sets import RULE_SETS, EngineType, Rules, find_rules
from harness.spec.base import (
    Count,
    Duration,
    Model,
    Name,
    NonNegative,
    OpenModel,
    Positive,
    Share,
    UInt64,
    Version1,
    Whole,
)
from harness.spec.hardware import GPU_NAMES, Gpu, ModelShape
from harness.spec.limits import MAX_BLOCK_SIZE, MAX_BLOCKS, MAX_RANKS, MAX_TOKENS
from harness.spec.not_modelled import without_idle
from harness.spec.router import QueuePolicy

TimingMode = Literal["full_prompt", "destination_missing"]

_DEFAULT_ACCEPT_RATES = "0.85,0.3"


class PolynomialTiming(OpenModel):
    """Dynamo's built-in curves, for no named hardware. This is the default under Dynamo's rule sets."""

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
    prefill_isl: Axis = Field(description="Prompt lengths, increasing.")
    prefill_ttft_ms: Axis = Field(description="The prefill time at each of those lengths.")
    decode_active_kv_tokens: Axis = Field(description="The rows of `decode_itl`: KV tokens in use, increasing.")
    decode_context_length: Axis = Field(description="The columns of `decode_itl`: context lengths, increasing.")
    decode_itl: list[Axis] = Field(
        min_length=2, description="The time of a decode pass in ms, for each row and column."
    )


class ProfileFileTiming(Model):
    """The five arrays of a `profile` in an NPZ file, whose path is relative to the spec."""

    type: Literal["profile_file"]
    path: Name


class _LinearTerms(Model):
    version: Version1 = 1
    pass_ms: Duration = Field(description="Once for each pass, whether it prefills, decodes or does both.")
    prefill_token_ms: Duration = Field(description="For each prompt token that it computes.")
    decode_request_ms: Duration = Field(description="For each request that it gives a token.")
    context_token_ms: Duration = Field(description="For each token that those requests have so far, prompts included.")


class LinearTiming(_LinearTerms):
    """A pass costs a constant plus a term for each kind of work in it."""

    type: Literal["linear"]


class RooflineTiming(_LinearTerms):
    """A pass is priced as a whole: the linear terms, attention, and the slower of reading and using the weights.

    A model and a GPU give these terms, and `harness calibrate` fits them.
    """

    type: Literal["roofline"]
    source: str = Field(default="", description="Where the terms come from, for the summary.")
    attention_pair_ms: Duration = Field(description="For each pair of a new prompt token and an earlier token.")
    weights_ms: Duration = Field(description="To read the weights that every token uses.")
    token_ms: Duration = Field(description="To compute one token with them.")
    expert_weights_ms: Duration = Field(
        default=0.0, description="To read all routed experts. A pass reads those it uses."
    )
    expert_share: Share = Field(default=1.0, description="The share of the experts that one token touches.")


Counts = Annotated[list[Annotated[int, Field(ge=0, le=MAX_TOKENS), Whole]], Field(min_length=2)]


class TableTiming(Model):
    """A pass is priced as a whole, from two tables of times, as `harness aiconfigurator` writes them.

    Axes increase, and no time is less than the one before it in its row or its column. Times are interpolated, and
    extrapolated past the last point. A mixed pass costs a prefill of all its tokens, plus what the context of its
    decoding requests adds to a decode step.
    """

    type: Literal["table"]
    version: Version1 = 1
    source: str = Field(default="", description="Where the times come from, for the summary.")
    prefill_tokens: Counts = Field(description="The rows of `prefill_ms`: the tokens that a pass computes.")
    prefill_context: Counts = Field(description="Its columns: the tokens of the prompt before those.")
    prefill_ms: list[list[Duration]] = Field(description="The time of a pass with one such chunk.")
    decode_requests: Counts = Field(description="The rows of `decode_ms`: the requests in a decode step.")
    decode_context: Counts = Field(description="Its columns: their mean length. Begin near 0.")
    decode_ms: list[list[Duration]] = Field(description="The time of such a step.")


class FileTiming(Model):
    """A `linear`, `roofline` or `table` model in a JSON or YAML file, whose path is relative to the spec."""

    type: Literal["file", "linear_file"]
    path: Name


class ExternalTiming(OpenModel):
    """Times from an outside provider. A spec that has it is refused; `harness aiconfigurator` writes a `table`."""

    type: Literal["external"]
    provider: str
    config: JsonValue = None


TimingModel = Annotated[
    PolynomialTiming
    | FixedTiming
    | ProfileTiming
    | ProfileFileTiming
    | LinearTiming
    | RooflineTiming
    | TableTiming
    | FileTiming
    | ExternalTiming,
    Field(discriminator="type"),
]


class SglangOptions(Model):
    """Scheduler settings that only the SGLang type reads."""

    schedule_policy: Literal["fifo", "lpm"] = Field(
        default="fifo",
        description="The queue's order: by arrival, or `lpm` for the longest cached prefix first while at most 128 "
        "wait.",
    )
    max_prefill_tokens: Count = Field(
        default=16384,
        description="A pass admits no more requests once it has this many prompt tokens. It never shortens a chunk.",
    )
    chunked_prefill_size: Count = Field(
        default=8192, description="The most prompt tokens in a pass; a longer prompt is cut into chunks."
    )
    clip_max_new_tokens: Count = Field(
        default=4096,
        description="The most output that admission sets aside for a request. It does not limit the output.",
    )
    schedule_conservativeness: float = Field(
        default=1.0, description="Scales the memory kept for the output of running requests."
    )
    num_reserved_decode_tokens: Count = Field(
        default=512, description="What a decode worker keeps free for each of its requests."
    )
    disaggregation_decode_enable_radix_cache: bool = Field(
        default=False, description="Whether a decode worker has a prefix cache."
    )


class VllmOptions(Model):
    """Scheduler settings that only the vLLM type reads."""

    scheduling_policy: Literal["fcfs", "priority"] = Field(
        default="fcfs", description="The queue's order: by arrival, or by `metadata.priority`, highest first."
    )
    kv_load_failure_policy: Literal["fail", "recompute"] = Field(
        default="fail", description="What a decode worker does with a request whose transfer has failed."
    )
    kv_lease_duration: Annotated[int, Field(ge=6, le=86400), Whole] = Field(
        default=30,
        description="The seconds for which a prefill worker holds KV that nobody reads or asks it to keep.",
    )


class TrtllmOptions(Model):
    """Scheduler settings that only the TensorRT-LLM type reads."""

    capacity_scheduler_policy: Literal["guaranteed_no_evict"] = "guaranteed_no_evict"


class HostOffload(Model):
    """KV offload to host memory. Unsupported: a spec that has it is refused."""

    num_host_blocks: Positive
    d2h_bandwidth_gbps: NonNegative = 32.0
    h2d_bandwidth_gbps: NonNegative = 32.0


class RankConfig(Model):
    """One scheduler with its KV cache."""

    backend: EngineType = Field(default="vllm", description="The engine type. `rules` may imply another.")
    rules: Name | None = Field(
        default=None, description="The rule set that schedules, as `--rules` names it. Default: the engine type's."
    )
    num_gpu_blocks: Annotated[int, Field(ge=1, le=MAX_BLOCKS), Whole] = Field(
        default=16384, description="The size of each rank's KV cache. With `model` or `gpu`, the default is what fits."
    )
    block_size: Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE), Whole] | None = Field(
        default=None, description="Tokens in a KV block. Default: the rule set's."
    )
    max_model_len: Positive | None = Field(default=None, description="The longest prompt plus output.")
    max_num_seqs: Positive | None = Field(
        default=None, description="The most requests that run at once. Default: the rule set's."
    )
    async_scheduling: bool | None = Field(
        default=None,
        description="Whether a batch is chosen while the one before it runs. SGLang calls this overlap. Default: on "
        "under the real engines' rules.",
    )
    max_num_batched_tokens: Positive = Field(default=8192, description="The token budget of a pass.")
    enable_prefix_caching: bool = Field(default=True, description="Whether a prompt can reuse cached blocks.")
    enable_chunked_prefill: bool = Field(default=True, description="Whether a prompt can be split over several passes.")
    speedup_ratio: NonNegative = Field(default=1.0, description="Divides pass times. 0 means unscaled.")
    decode_speedup_ratio: NonNegative = Field(default=1.0, description="Divides decode times further.")
    aic_nextn: Annotated[int, Field(ge=1, le=5), Whole] | None = Field(
        default=None,
        description="Speculative draft tokens. A pass emits one token and the accepted drafts, all at one time. Needs "
        "a `decode_speedup_ratio` of 1.",
    )
    aic_nextn_accept_rates: str | None = Field(
        default=None,
        description="The chance that each draft token is accepted, separated by commas. Default: `0.85,0.3`.",
    )
    aic_mtp_seed: UInt64 = Field(default=42, description="The seed for accepting drafts.")
    worker_type: Literal["aggregated", "prefill", "decode"] = Field(
        default="aggregated", description="The pool overrides it."
    )
    preemption_mode: Literal["lifo", "fifo"] = Field(
        default="lifo", description="Which running request is preempted: the newest (`lifo`) or the oldest (`fifo`)."
    )
    router_queue_policy: QueuePolicy | None = Field(
        default=None, description="Overrides the KV router's, in this pool."
    )
    emit_kv_events: bool = False
    emit_kv_token_ids: bool = Field(
        default=False, description="In worker artifacts, list each stored block's `token_ids`."
    )
    kv_transfer_bytes_per_token: Positive | None = Field(
        default=None,
        description="The size of a token's KV. With a bandwidth, on the prefill engine, it gives the time of a "
        "transfer.",
    )
    kv_bytes_per_token: Positive | None = Field(
        default=None, description="Other name of `kv_transfer_bytes_per_token`."
    )
    kv_cache_bytes_per_token: Positive | None = None
    kv_transfer_bandwidth: NonNegative | None = Field(default=None, description="In GB/s.")
    kv_transfer_timing_mode: TimingMode = Field(
        default="full_prompt",
        description="Whether a transfer is charged the whole prompt, or only the tokens that the decode worker lacks.",
    )
    native_host_offload: HostOffload | None = None
    timing_model: TimingModel | None = Field(
        default=None,
        description="What gives the length of a pass. Default: the roofline of `model` and `gpu`. Dynamo's rule sets "
        "use `polynomial` unless one of those is named.",
    )
    quantization: Literal["fp8"] | None = Field(default=None, description="Serve a 16-bit `model` with 8-bit weights.")
    kv_cache_dtype: Literal["fp8"] | None = Field(default=None, description="Keep KV in 8 bits, and not in 16.")
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="The share of each `gpu` that the engine may use. Default: 0.9."
    )
    vllm: VllmOptions = Field(default_factory=VllmOptions)
    sglang: SglangOptions = Field(default_factory=SglangOptions)
    trtllm: TrtllmOptions = Field(default_factory=TrtllmOptions)

    _without_idle = model_validator(mode="before")(without_idle)

    @model_validator(mode="before")
    @classmethod
    def _follow_the_rules(cls, data: object) -> object:
        """Take the engine type from a rule set that has no engine of the default type."""
        if isinstance(data, dict) and "backend" not in data:
            types = [rules.engine_type for rules in RULE_SETS if rules.name == data.get("rules")]
            if types and cls.model_fields["backend"].default not in types:
                return data | {"backend": types[0]}
        return data

    @property
    def rule_set(self) -> Rules:
        return find_rules(self.backend, self.rules)

    @property
    def block_tokens(self) -> int:
        """`block_size`, with the engine type's default filled in."""
        return self.block_size or self.rule_set.block_size

    @property
    def timing(self) -> TimingModel:
        """`timing_model`. Loading has filled it in, unless it is to be the polynomial."""
        return self.timing_model or PolynomialTiming(type="polynomial")

    @property
    def max_running(self) -> int:
        """`max_num_seqs`, with the rule set's default filled in."""
        return self.max_num_seqs or self.rule_set.max_num_seqs

    @property
    def is_async(self) -> bool:
        return self.rule_set.polls if self.async_scheduling is None else self.async_scheduling

    @property
    def transfer_bytes_per_token(self) -> int | None:
        return self.kv_transfer_bytes_per_token or self.kv_bytes_per_token

    @property
    def accept_rates(self) -> list[float]:
        """The rates as written, before they are cut or padded to `aic_nextn`. Raises ValueError on other text."""
        text = (self.aic_nextn_accept_rates or "").strip() or _DEFAULT_ACCEPT_RATES
        return [float(part) for part in text.split(",") if part.strip()]


_BY_FORM = Discriminator(lambda value: "figures" if isinstance(value, dict | Model) else "name")
"""Without it, an error in the figures would be reported as "must be text"."""


class Role(Model):
    """The engine of one pool."""

    dp_size: Annotated[int, Field(ge=1, le=MAX_RANKS), Whole] = Field(
        default=1,
        description="Ranks in a worker, each with its own cache and queue. They start each pass together, and it ends "
        "with the slowest. Only some rule sets allow several in a disaggregated pool.",
    )
    model: Annotated[Annotated[Name, Tag("name")] | Annotated[ModelShape, Tag("figures")], _BY_FORM] | None = Field(
        default=None,
        description="A built-in model, a `config.json`, its folder, a hub name, or figures. With `gpu` it gives pass "
        "times, the cache's size, KV bytes, the context limit and the engine's defaults, unless they are set.",
    )
    gpu: Annotated[Annotated[Name, Tag("name")] | Annotated[Gpu, Tag("figures")], _BY_FORM] | None = Field(
        default=None, description=f"One of {', '.join(GPU_NAMES)}, or a data sheet's figures."
    )
    tensor_parallel_size: Positive = Field(default=1, description="GPUs in a rank.")
    num_gpu_blocks_is_explicit: bool | None = None
    rank: RankConfig = Field(default_factory=RankConfig)

    _without_idle = model_validator(mode="before")(without_idle)


class Engine(Role):
    """The engine of every pool. `prefill` and `decode` replace it for one pool; nothing is merged.

    Both pools of a disaggregated run need the same engine type.
    """

    prefill: Role | None = None
    decode: Role | None = None
