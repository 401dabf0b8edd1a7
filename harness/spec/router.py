"""The settings of the KV router, with the names of Dynamo's `KvRouterConfig`."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, JsonValue, Tag

from harness.spec.base import Count, Model, Name, NonNegative, Positive, Share, UInt32, UInt64, Version1

QueuePolicy = Literal["fcfs", "lcfs", "wspt"]


class Bucket(Model):
    """Requests with at least this many uncached prompt tokens, up to the next bucket."""

    min_tokens: Count
    bucket: Name


class PolicyClass(Model):
    """One queue. It holds requests back while every rank is over one of its thresholds."""

    name: Name
    quantum: Positive = Field(description="Its share of the released prompt tokens, relative to the other classes.")
    queue_policy: Literal["fcfs", "wspt"] = "fcfs"
    prefill_busy_threshold: Count | None = Field(default=None, description="In tokens.")
    prefill_busy_threshold_frac: NonNegative | None = Field(default=None, description="Of `max_num_batched_tokens`.")
    policy_family: Name | None = None
    cache_bucket: Name | None = None
    request_queue_limit_per_worker: Count | None = None
    raw_isl_token_queue_limit_per_worker: Count | None = None
    cached_token_queue_limit_per_worker: Count | None = None


class PolicyConfig(Model):
    """Several queues, served by deficit round robin."""

    default_policy_family: Name
    uncached_isl_buckets: list[Bucket] = Field(min_length=1)
    policy_classes: list[PolicyClass] = Field(min_length=1)


class WorkerSelection(Model):
    """Dynamo's plug-ins for choosing a worker. A replay runs only `default`."""

    aggregated: Name | None = None
    prefill: Name | None = None
    decode: Name | None = None
    encode: Name | None = None
    instances: list[JsonValue] = Field(default_factory=list)


class PolicyFile(Model):
    """The file that `router_policy_config` names: a `PolicyConfig`, others by model name, or both."""

    version: Version1 = 1
    default_policy_family: Name | None = None
    uncached_isl_buckets: list[Bucket] | None = None
    policy_classes: list[PolicyClass] | None = None
    models: dict[Name, PolicyConfig] = Field(default_factory=dict)
    worker_selection: WorkerSelection | None = None


# With a discriminator, a mistake in the queues is not also reported as a bad path.
_PathOrQueues = Annotated[
    Annotated[Name, Tag("<path>")] | Annotated[PolicyConfig, Tag("<queues>")],
    Discriminator(lambda value: "<path>" if isinstance(value, str) else "<queues>"),
]


class IdleRouterSettings(Model):
    """Settings that Dynamo accepts, and that change nothing in a replay."""

    use_kv_events: bool = True
    router_track_output_blocks: bool = False
    host_cache_hit_weight: Share = 0.75
    disk_cache_hit_weight: Share = 0.25
    shared_cache_multiplier: Share = 0.0
    shared_cache_type: Literal["none", "hicache"] = "none"
    router_ttl_secs: NonNegative = 120.0
    router_predicted_ttl_secs: NonNegative | None = None
    router_approximate_cache_policy: Literal["ttl", "lru"] = "ttl"
    router_event_threads: Positive = 4
    router_replica_sync: bool = False
    use_remote_indexer: bool = False
    serve_indexer: bool = False
    conditional_disagg_enabled: bool = False
    conditional_disagg_policy: Literal["isl_bounding", "prefill_load", "isl_or_load"] = "isl_bounding"
    conditional_disagg_eff_isl_threshold: Count = 2048
    conditional_disagg_eff_isl_ratio_threshold: Share = 0.7
    conditional_disagg_prefill_busy_threshold: NonNegative | None = None
    conditional_disagg_decode_busy_threshold: NonNegative | None = None
    router_tracking_hash: Literal["public-xxh3-v1", "keyed-xxh3-v1"] = "public-xxh3-v1"
    router_tracking_key_file: str | None = None
    router_tracking_key_id: str | None = None
    router_snapshot_threshold: UInt32 | None = 1_000_000
    router_reset_states: bool = False
    skip_initial_worker_wait: bool = False
    durable_kv_events: bool = False


class RouterConfig(IdleRouterSettings):
    """The cost of a rank, the choice among costs, and the queue."""

    overlap_score_credit: NonNegative = Field(default=1.0, description="The worth of one cached block.")
    overlap_score_credit_decay: NonNegative = Field(default=0.0, description="Shrinks it behind a prefill backlog.")
    prefill_load_scale: NonNegative = Field(default=1.0, description="The weight of the prefill term.")
    overlap_score_weight: NonNegative | None = Field(
        default=None, description="Old name of `prefill_load_scale`, over which it wins. 0 also removes the credit."
    )
    decode_active_request_weight: NonNegative = Field(default=0.0, description="The cost of each request on a rank.")
    router_temperature: NonNegative = Field(default=0.0, description="Above 0, dearer ranks are drawn now and then.")
    router_track_prefill_tokens: bool = True
    router_track_active_blocks: bool = True
    router_assume_kv_reuse: bool = True
    router_queue_threshold: NonNegative | None = Field(
        default=None, description="Queue while every rank has more than this times `max_num_batched_tokens` to prefill."
    )
    router_queue_policy: QueuePolicy = "fcfs"
    router_policy_config: _PathOrQueues | None = Field(
        default=None, description="Several queues, or the path of a YAML file with them. It replaces the single queue."
    )
    model_name: Name | None = Field(default=None, description="Chooses among the `models` of that file.")
    router_prefill_load_model: Literal["none", "aic"] = "none"
    router_prefill_policy: str | None = None
    router_decode_policy: str | None = None
    tie_break: Literal["random", "lowest"] = Field(default="random", description="Among ranks of equal cost.")
    seed: UInt64 = Field(default=0, description="Of the draws for ties and for a temperature.")
