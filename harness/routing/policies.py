"""The policy objects of a run: those that its spec names, or those that a Python caller brings."""

from dataclasses import dataclass

from harness.errors import UnsupportedError
from harness.routing.guard import Guard
from harness.routing.kv_router import KvRouter, Pins
from harness.routing.load_tracker import PrefillLoadEstimator
from harness.routing.placement import PlacementPolicy, PolicyFactory, PoolInfo
from harness.routing.round_robin import RoundRobin
from harness.scaling.planner import ThresholdPlanner
from harness.scaling.policy import ScalingPolicy, Scripted
from harness.spec.replay import KvRouterPlacement, PoolSpec, ReplaySpec
from harness.spec.scaling import PlannerConfig, PlannerScaling, ScriptedScaling


@dataclass(frozen=True, slots=True)
class Policies:
    """What a run can be given beyond its spec. None of it is data, so only our own targets can use it."""

    placement: PolicyFactory | None = None
    prefill_load_estimator: PrefillLoadEstimator | None = None
    pins: Pins | None = None
    scaling: ScalingPolicy | None = None


def placement_policy(spec: ReplaySpec, pool: PoolSpec, policies: Policies) -> PlacementPolicy:
    """The policy of one pool, already told of its first workers."""
    info = PoolInfo(pool.name, pool.rank.block_tokens, pool.role.dp_size, pool.rank.max_num_batched_tokens)
    named = spec.adapters.placement
    policy: PlacementPolicy
    if policies.placement is not None:
        policy = Guard(info, policies.placement)
    elif isinstance(named, KvRouterPlacement):
        policy = KvRouter(
            info,
            named.config,
            queue_policy=pool.rank.router_queue_policy,
            estimator=policies.prefill_load_estimator,
            pins=policies.pins,
        )
    else:
        policy = RoundRobin(info)
    for worker in range(pool.workers.initial_workers):
        policy.worker_ready(worker)
    return policy


def scaling_policy(spec: ReplaySpec, policies: Policies) -> ScalingPolicy | None:
    named = spec.adapters.scaling
    if policies.scaling is not None:
        if spec.faults:
            raise UnsupportedError("`faults` cannot be combined with scaling")
        return policies.scaling
    if isinstance(named, PlannerScaling):
        return ThresholdPlanner(named.config or PlannerConfig(), spec.pools)
    return Scripted(named.config) if isinstance(named, ScriptedScaling) else None
