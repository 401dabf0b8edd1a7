"""The router's part of the second stage of validation, and its warnings.

`objects` holds the names of the policy objects that a Python caller brings, as `harness.replay` spells them.
"""

from collections.abc import Collection, Iterator, Sequence

from harness.spec.base import changed
from harness.spec.messages import FieldErrors
from harness.spec.replay import KvRouterPlacement, ReplaySpec, role_path
from harness.spec.router import IdleRouterSettings, RouterConfig
from harness.spec.workload import RequestSpec

AT = ("adapters", "placement", "config")
NOTHING_TO_ROUTE = "the KV router needs a choice: more than one worker (--num-workers) or rank (`dp_size`), or scaling"

_PREFILL_TERM = ("overlap_score_credit", "overlap_score_credit_decay", "prefill_load_scale", "overlap_score_weight")
_EXCLUSIONS = (
    ("router_track_output_blocks", True, "router_track_active_blocks", False),
    ("router_approximate_cache_policy", "lru", "use_kv_events", True),
    ("router_prefill_load_model", "aic", "router_track_prefill_tokens", False),
    ("router_prefill_load_model", "ais", "router_track_prefill_tokens", False),
    ("serve_indexer", True, "use_remote_indexer", True),
)


def router_config(spec: ReplaySpec, objects: Collection[str] = ()) -> RouterConfig | None:
    """None unless the KV router is what places requests."""
    placement = spec.adapters.placement
    if "placement" in objects or not isinstance(placement, KvRouterPlacement):
        return None
    return placement.config or RouterConfig()


def has_random_routing(spec: ReplaySpec) -> bool:
    """Whether two runs of the spec may place a request differently."""
    return isinstance(spec.adapters.placement, KvRouterPlacement)


def broken_router_rules(spec: ReplaySpec, objects: Collection[str]) -> FieldErrors:
    if (config := router_config(spec, objects)) is None:
        return
    for name, value, other, its_value in _EXCLUSIONS:
        if getattr(config, name) == value and getattr(config, other) == its_value:
            yield (*AT, name), f"needs `{other}` to be {str(not its_value).lower()}"
    if config.router_predicted_ttl_secs is not None and not config.use_kv_events:
        yield (*AT, "router_predicted_ttl_secs"), "needs `use_kv_events` to be true"
    first, *others = spec.pools
    scales = spec.adapters.scaling.provider != "none" or "scaling_policy" in objects
    if not others and not scales and first.workers.initial_workers * first.role.dp_size == 1:
        yield ("adapters", "placement", "provider"), NOTHING_TO_ROUTE


def unsupported_router_settings(spec: ReplaySpec, objects: Collection[str]) -> FieldErrors:
    if (config := router_config(spec, objects)) is None:
        return
    for name in ("router_prefill_policy", "router_decode_policy"):
        if getattr(config, name) not in (None, "default"):
            yield (*AT, name), "Dynamo's plug-ins cannot run in a replay; pass your own as harness.replay(placement=)"
    of_disaggregation = ["conditional_disagg_enabled"] if len(spec.pools) > 1 else []
    for name in changed(config, "use_kv_events", "router_track_output_blocks", *of_disaggregation):
        yield (*AT, name), "changes where a real router sends requests, but no replay models it; leave it out"
    if (model := config.router_prefill_load_model) != "none" and "prefill_load_estimator" not in objects:
        message = f"{model} needs NVIDIA's performance data; pass a function as harness.replay(prefill_load_estimator=)"
        yield (*AT, "router_prefill_load_model"), message


def router_warnings(spec: ReplaySpec, requests: Sequence[RequestSpec], objects: Collection[str]) -> FieldErrors:
    """For a spec whose file of queues has been read."""
    config = router_config(spec, objects)
    if config is None and isinstance(spec.adapters.placement, KvRouterPlacement):
        yield ("adapters", "placement", "provider"), "has no effect: `placement` replaces it"
    if "prefill_load_estimator" in objects and not (config and config.router_track_prefill_tokens):
        yield ("prefill_load_estimator",), "has no effect unless the KV router tracks prefill tokens"
    for pool in spec.pools:
        at = (*role_path(spec, pool), "rank", "router_queue_policy")
        if pool.rank.router_queue_policy is None:
            continue
        if reason := _why_no_single_queue(config) if config else "without the KV router":
            yield at, f"has no effect {reason}"
        elif pool.name == "decode" and pool.rank.router_queue_policy != spec.pools[0].rank.router_queue_policy:
            yield at, "has no effect on decode workers, whose router never queues"
    if config is None:
        return
    for name, reason in dict(_unused_settings(spec, config)).items():
        if getattr(config, name) != RouterConfig.model_fields[name].default:
            yield (*AT, name), f"has no effect {reason}"
    pinned = next((index for index, request in enumerate(requests) if request.dp_rank is not None), None)
    if pinned is not None:
        yield ("requests", pinned, "dp_rank"), "has no effect, here or in any request: the KV router chooses the rank"


def _why_no_single_queue(config: RouterConfig) -> str | None:
    if config.router_policy_config:
        return "with `router_policy_config`, whose classes have their own"
    if not config.router_track_prefill_tokens:
        return "while `router_track_prefill_tokens` is false"
    return "without `router_queue_threshold`" if config.router_queue_threshold is None else None


def _unused_settings(spec: ReplaySpec, config: RouterConfig) -> Iterator[tuple[str, str]]:
    """Each setting that is idle whatever its value, with the reason. A later reason replaces an earlier one."""
    yield from ((name, "in a replay") for name in IdleRouterSettings.model_fields)
    if config.overlap_score_weight is not None:
        yield "prefill_load_scale", "because `overlap_score_weight` replaces it"
    if 0 in (config.overlap_score_weight, config.overlap_score_credit):
        yield "overlap_score_credit_decay", "while cached blocks earn no credit"
    if config.overlap_score_weight == 0:
        yield "overlap_score_credit", "while `overlap_score_weight` is 0"
    if not config.router_track_prefill_tokens:
        yield from ((name, "while `router_track_prefill_tokens` is false") for name in _PREFILL_TERM)
    if not config.router_track_active_blocks:
        yield "router_assume_kv_reuse", "while `router_track_active_blocks` is false"
    if len(spec.pools) > 1:
        yield "router_assume_kv_reuse", "in a disaggregated run"
    if spec.pools[0].rank.router_queue_policy not in (None, config.router_queue_policy):
        yield "router_queue_policy", "because the engine's `router_queue_policy` replaces it"
    if reason := _why_no_single_queue(config):
        yield from ((name, reason) for name in ("router_queue_threshold", "router_queue_policy"))
    if config.tie_break == "lowest" and not config.router_temperature:
        yield "seed", "when ties go to the lowest rank and there is no temperature"
