"""The settings of the KV router, with the names of Dynamo's `KvRouterConfig`."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from harness.spec.base import Count, Duration, Model, Name, NonNegative, Positive, Share, UInt32, UInt64, Version1
from harness.spec.not_modelled import without_idle

QueuePolicy = Literal["fcfs", "lcfs", "wspt"]


class Bucket(Model):
    """Requests with at least this many uncached prompt tokens, up to the next bucket."""

    min_tokens: Count
    bucket: Name = Field(description="The name by which a class's `cache_bucket` refers to it.")


class PolicyClass(Model):
    """One queue. It holds requests back while every rank is over one of its thresholds; with none, it never queues."""

    name: Name
    quantum: Positive = Field(
        description="The class's weight in the deficit round robin, counted in uncached prompt tokens."
    )
    queue_policy: Literal["fcfs", "wspt"] = Field(
        default="fcfs", description="The order within the class, as for `router_queue_policy`."
    )
    prefill_busy_threshold: Count | None = Field(
        default=None, description="A rank is busy above this many prefill tokens."
    )
    prefill_busy_threshold_frac: NonNegative | None = Field(
        default=None, description="The same, as a multiple of `max_num_batched_tokens`."
    )
    policy_family: Name | None = Field(default=None, description="The family that the class belongs to.")
    cache_bucket: Name | None = Field(default=None, description="The bucket that it serves in that family.")
    request_queue_limit_per_worker: Count | None = Field(
        default=None, description="A request is rejected once this many wait, for each usable rank."
    )
    raw_isl_token_queue_limit_per_worker: Count | None = Field(
        default=None, description="The same limit on waiting prompt tokens."
    )
    cached_token_queue_limit_per_worker: Count | None = Field(
        default=None, description="The same limit on their cached tokens."
    )


class PolicyConfig(Model):
    """Several queues, or classes, served by deficit round robin.

    A family is a set of classes, one for each bucket of uncached prompt tokens. A request's `metadata.policy_class`
    names a family, or a class outside any family. Any other request belongs to the default family.

    A policy file may give these keys again under `models`, for each model name. Its `worker_selection` may name only
    `default`.
    """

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

    use_kv_events: bool = Field(default=True, description="False is refused, because it is not modelled.")
    router_track_output_blocks: bool = Field(default=False, description="True is refused, because it is not modelled.")
    host_cache_hit_weight: Share = 0.75
    disk_cache_hit_weight: Share = 0.25
    shared_cache_multiplier: Share | None = 0.0
    shared_cache_type: Literal["none", "hicache"] = "none"
    router_ttl_secs: NonNegative = 120.0
    router_predicted_ttl_secs: NonNegative | None = None
    router_approximate_cache_policy: Literal["ttl", "lru"] = "ttl"
    router_event_threads: Positive = 4
    router_replica_sync: bool = False
    use_remote_indexer: bool = False
    serve_indexer: bool = False
    conditional_disagg_enabled: bool = Field(default=False, description="True is refused in a disaggregated run.")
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
    """The KV router's settings, as in Dynamo's `KvRouterConfig`. `--router-config` overrides only the keys that it
    names.

    Keys with no meaning given change nothing in a replay, and draw a warning.
    """

    overlap_score_credit: NonNegative = Field(default=1.0, description="The worth of one cached block.")
    overlap_score_credit_decay: NonNegative = Field(
        default=0.0,
        description="Divides the credit by 1 + decay * backlog / prompt, both in blocks. The backlog is the rank's "
        "prefill tokens above those of the least loaded rank.",
    )
    prefill_load_scale: NonNegative = Field(default=1.0, description="The weight of the prefill term.")
    overlap_score_weight: NonNegative | None = Field(
        default=None, description="Old name of `prefill_load_scale`, over which it wins. 0 also removes the credit."
    )
    decode_active_request_weight: NonNegative = Field(default=0.0, description="The cost of each request on a rank.")
    router_temperature: NonNegative = Field(
        default=0.0,
        description="Above 0, a rank is drawn with weight exp(-(cost - lowest) / ((highest - lowest) * temperature)).",
    )
    router_track_prefill_tokens: bool = Field(
        default=True, description="False drops the prefill term, so the cache is ignored and nothing queues."
    )
    router_track_active_blocks: bool = Field(default=True, description="False drops the term for active blocks.")
    router_assume_kv_reuse: bool = Field(default=True, description="False counts a shared block once for each request.")
    router_queue_threshold: NonNegative | None = Field(
        default=None, description="Queue while every rank has more than this times `max_num_batched_tokens` to prefill."
    )
    router_queue_policy: QueuePolicy = Field(
        default="fcfs",
        description="The highest `metadata.strict_priority` leaves the queue first, and then the highest score. With p"
        " as `metadata.priority`, or 0 if that is negative, the score is p - arrival in seconds (`fcfs`), "
        "p + arrival (`lcfs`), or (1 + p) / the prompt tokens that no rank has cached (`wspt`).",
    )
    router_policy_config: _PathOrQueues | None = Field(
        default=None, description="Several queues, or the path of a YAML file with them. It replaces the single queue."
    )
    model_name: Name | None = Field(default=None, description="Chooses among the `models` of that file.")
    router_prefill_load_model: Literal["none", "aic", "ais"] = Field(
        default="none", description="`aic` or `ais` needs a `prefill_load_estimator`."
    )
    router_prefill_policy: str | None = Field(default=None, description="A plug-in, which is refused.")
    router_decode_policy: str | None = Field(default=None, description="A plug-in, which is refused.")
    kv_event_lag_ms: Duration = Field(
        default=0.0,
        description="How late the router hears that blocks were stored or removed. It hears of first tokens and ends "
        "at once. In Dynamo this is an argument of the replay.",
    )
    tie_break: Literal["random", "lowest"] = Field(
        default="random", description="How to choose among ranks of equal cost. Dynamo has no such key."
    )
    seed: UInt64 = Field(default=0, description="The seed for ties and for a temperature. Dynamo has no such key.")

    _without_idle = model_validator(mode="before")(without_idle)
