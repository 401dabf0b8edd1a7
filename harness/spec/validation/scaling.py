"""What is wrong with, or idle in, the `adapters.scaling` of a spec."""

from itertools import pairwise

from harness.spec.base import changed
from harness.spec.limits import MAX_POOL_RANKS
from harness.spec.messages import FieldErrors
from harness.spec.replay import ReplaySpec
from harness.spec.scaling import PlannerConfig, PlannerScaling, ScriptedScaling, load_keys, side_of

_CONFIG = ("adapters", "scaling", "config")


def _planner(spec: ReplaySpec) -> PlannerConfig | None:
    scaling = spec.adapters.scaling
    return (scaling.config or PlannerConfig()) if isinstance(scaling, PlannerScaling) else None


def unsupported_scaling(spec: ReplaySpec) -> FieldErrors:
    advice = "is not built in; pass Dynamo's own planner as `scaling_policy` (docs/routing.md)"
    if config := _planner(spec):
        if config.optimization_target == "sla":
            yield (*_CONFIG, "optimization_target"), f"the target `sla` {advice}"
        if config.min_gpu_budget >= 0:
            yield (*_CONFIG, "min_gpu_budget"), f"a lower bound on GPUs {advice}"


def broken_scaling_rules(spec: ReplaySpec) -> FieldErrors:
    if isinstance(scaling := spec.adapters.scaling, ScriptedScaling):
        steps = scaling.config.steps
        for index, (before, step) in enumerate(pairwise(steps), 1):
            if step.at_ms <= before.at_ms:
                yield (*_CONFIG, "steps", index, "at_ms"), f"must be later than the step before, at {before.at_ms} ms"
        asked = [index for index, step in enumerate(steps) if step.target_prefill is not None]
        if asked and len(spec.pools) == 1 and all(step.target_decode is None for step in steps):
            yield (
                (*_CONFIG, "steps", asked[0], "target_prefill"),
                "an aggregated pool follows `target_decode`; use that",
            )
        for pool in spec.pools:
            key = f"target_{side_of(pool.name)}"
            for index, step in enumerate(steps):
                if (ranks := (getattr(step, key) or 0) * pool.role.dp_size) > MAX_POOL_RANKS:
                    message = f"gives the pool {ranks:,} ranks; the limit is {MAX_POOL_RANKS:,}"
                    yield (*_CONFIG, "steps", index, key), message
    if config := _planner(spec):
        yield from _broken_planner_rules(spec, config)


def _broken_planner_rules(spec: ReplaySpec, config: PlannerConfig) -> FieldErrors:
    mode = "agg" if len(spec.pools) == 1 else "disagg"
    if config.mode not in (None, mode):
        yield (*_CONFIG, "mode"), f"must be {mode}, as the topology is {spec.topology.kind}"
    if "optimization_target" not in config.model_fields_set:
        for key in changed(config, *load_keys("prefill"), *load_keys("decode")):
            yield (*_CONFIG, key), "needs `optimization_target: load`; the default has thresholds of its own"
    needed = sum(config.fewest_workers(pool.name) * pool.gpus_per_worker for pool in spec.pools)
    if 0 <= config.max_gpu_budget < needed:
        message = f"is {config.max_gpu_budget}, but the fewest workers allowed need {needed} GPUs"
        yield (*_CONFIG, "max_gpu_budget"), message
    for pool in spec.pools if config.optimization_target == "load" else ():
        up, down = load_keys(pool.name)
        if missing := [key for key in (up, down) if getattr(config, key) is None]:
            yield (*_CONFIG, "optimization_target"), f"`load` needs `{'` and `'.join(missing)}`"
        elif getattr(config, up) <= getattr(config, down):
            yield (*_CONFIG, up), f"must be above `{down}`"


def scaling_warnings(spec: ReplaySpec) -> FieldErrors:
    aggregated = len(spec.pools) == 1
    if isinstance(scaling := spec.adapters.scaling, ScriptedScaling) and aggregated:
        idle = [index for index, step in enumerate(scaling.config.steps) if step.target_prefill is not None]
        for index in idle[:1]:
            message = "has no effect in an aggregated run, whose pool follows `target_decode`"
            yield (*_CONFIG, "steps", index, "target_prefill"), message
    if (config := _planner(spec)) is None:
        return
    target = config.optimization_target
    for key in ("prefill_min_endpoint", *load_keys("prefill"), *load_keys("decode")):
        if getattr(config, key) is None:
            continue
        if aggregated and key.startswith("prefill"):
            yield (*_CONFIG, key), "has no effect in an aggregated run"
        elif target != "load" and "_scale_" in key:
            yield (*_CONFIG, key), "has no effect unless `optimization_target` is `load`"
    first, provider = spec.pools[0], ("adapters", "scaling", "provider")
    if not aggregated and target != "load" and first.rank.max_model_len is None:
        yield provider, f"under `{target}` the prefill pool never scales, as its engine has no `max_model_len`"
    if (ranks := first.role.dp_size) > 1:
        yield provider, f"the planner weighs one rank's tokens against all {ranks} ranks' memory, so it understates use"
    gpus = sum(pool.workers.initial_workers * pool.gpus_per_worker for pool in spec.pools)
    if 0 <= config.max_gpu_budget < gpus:
        yield provider, f"the first workers have {gpus} GPUs, and `max_gpu_budget` cuts them to {config.max_gpu_budget}"
