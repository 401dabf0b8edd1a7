"""Which features a scenario uses, and the refusal of a target whose row lacks one."""

from collections.abc import Iterator

from harness.errors import UnsupportedError
from harness.rule_sets import Rules, find_rules
from harness.spec.replay import Disaggregated
from harness.spec.validation.rules import refused_settings
from harness.targets.table import Feature, TargetInfo
from harness.workload.request import Scenario


def require_support(info: TargetInfo, scenario: Scenario) -> None:
    """Raise UnsupportedError, naming the setting, if the scenario needs more than the target's row lists."""
    for pool in scenario.spec.pools:
        if pool.rank.backend not in info.engine_types:
            raise UnsupportedError(
                f"it has no engine type {pool.rank.backend}, only {', '.join(info.engine_types)}; "
                "set `engine.rank.backend`, or `engine_type` in the engine arguments"
            )
    for fault in scenario.spec.faults:
        if not info.faults:
            raise UnsupportedError("it cannot inject `faults`")
        if fault.kind not in info.faults:
            kinds = ", ".join(f"`{kind}`" for kind in info.faults)
            raise UnsupportedError(f"it injects the faults {kinds}, and not `{fault.kind}`")
    for feature, cause in _features_of(scenario):
        if feature not in info.features:
            raise UnsupportedError(f"it supports no {feature} ({cause})")
    if info.rules:
        own = find_rules(scenario.spec.pools[0].rank.backend, info.rules)
        if setting := next(_foreign_to(own, scenario), None):
            raise UnsupportedError(f"it follows {own.name}, which has no {setting}")


def _foreign_to(rules: Rules, scenario: Scenario) -> Iterator[str]:
    """Yield what a spec of another rule set asks for, and a system with these rules would pass over."""
    spec = scenario.spec
    yield from (f"`{key}`" for pool in spec.pools for key, _ in refused_settings(pool.rank, rules))
    if spec.faults and len(spec.pools) > 1 and rules.polls != spec.pools[0].rank.rule_set.polls:
        yield "such `faults` of a handoff"
    if not rules.polls and any(request.ends_on_stop_token for request in scenario.requests):
        yield "stop tokens (`max_tokens`)"


def _features_of(scenario: Scenario) -> Iterator[tuple[Feature, str]]:
    """Yield each feature in use, with the setting or the request that asks for it."""
    spec, ranks = scenario.spec, [pool.rank for pool in scenario.spec.pools]
    settings: list[tuple[Feature, str, bool]] = [
        ("disaggregation", "`topology.kind`", isinstance(spec.topology, Disaggregated)),
        ("aggregated faults", "`faults`", bool(spec.faults) and len(ranks) == 1),
        ("unequal block sizes", "each pool's `block_size`", len({rank.block_tokens for rank in ranks}) > 1),
        ("data parallelism", "`dp_size`", any(pool.role.dp_size > 1 for pool in spec.pools)),
        ("speculative decoding", "`aic_nextn`", any(rank.aic_nextn for rank in ranks)),
        ("fifo preemption", "`preemption_mode`", any(rank.preemption_mode == "fifo" for rank in ranks)),
        ("KV router", "`adapters.placement`", spec.adapters.placement.provider != "round_robin"),
        ("scaling", "`adapters.scaling`", spec.adapters.scaling.provider != "none"),
        ("time limit", "`max_sim_time_ms`", spec.max_sim_time_ms is not None),
        ("graph workloads", "requests that belong to a play", scenario.is_graph),
    ]
    yield from ((feature, setting) for feature, setting, used in settings if used)
    for request in scenario.requests:
        if request.follows and request.follows.extends_prompt:
            yield "growing prompts", f"request {request.id!r} extends an earlier turn"
        elif not request.input_length:
            yield "empty prompts", f"request {request.id!r}"
        if not request.output_length:
            yield "empty outputs", f"request {request.id!r}"
