"""What a scenario needs, and what of that a target's capabilities lack."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from harness.errors import UnsupportedError
from harness.events.log import EventLog
from harness.rule_sets import Rules, find_rules
from harness.spec.base import changed
from harness.spec.capabilities import OWN_RULES, Capabilities, Limits
from harness.spec.engine import RankConfig
from harness.spec.features import Feature
from harness.spec.validation.router import router_config
from harness.spec.validation.rules import refused_settings
from harness.workload.request import Scenario

_PRIORITY_POLICY: Final = "scheduling_policy"


class Lack(NamedTuple):
    """One thing that a scenario needs, and a target does not declare."""

    key: str
    """The key of the capabilities that would have to change."""
    name: str
    """What it would have to list, or the setting that it limits."""
    reason: str

    @property
    def addition(self) -> str:
        return f"{self.key}: {self.name}"


def require_support(capabilities: Capabilities, scenario: Scenario) -> None:
    """Raise UnsupportedError, naming the setting, if the scenario needs more than is declared."""
    if lack := next(lacking(capabilities, scenario), None):
        raise UnsupportedError(lack.reason)


def lacking(capabilities: Capabilities, scenario: Scenario) -> Iterator[Lack]:
    spec = scenario.spec
    for pool in spec.pools:
        if (engine_type := pool.rank.backend) not in capabilities.engine_types:
            has = ", ".join(capabilities.engine_types)
            advice = "set `engine.rank.backend`, or `engine_type` in the engine arguments"
            yield Lack("engine_types", engine_type, f"it has no engine type {engine_type}, only {has}; {advice}")
            return
    for fault in spec.faults:
        if fault.kind not in capabilities.faults:
            kinds = ", ".join(f"`{kind}`" for kind in capabilities.faults)
            some = f"it injects the faults {kinds}, and not `{fault.kind}`"
            yield Lack("faults", fault.kind, some if kinds else "it cannot inject `faults`")
    if (topology := spec.topology.kind) not in capabilities.topologies:
        name = "disaggregation" if len(spec.pools) > 1 else "aggregated workers"
        yield Lack("topologies", topology, f"it supports no {name} (`topology.kind`)")
    for feature, cause in features_of(scenario):
        if feature not in capabilities.features:
            yield Lack("features", feature, f"it supports no {feature} ({cause})")
    yield from _beyond(capabilities.limits, scenario)
    if rules := capabilities.rule_set:
        for setting in _foreign_to(find_rules(spec.pools[0].rank.backend, rules), scenario):
            yield Lack("rules", spec.pools[0].rank.rule_set.name, f"it follows {rules}, which has no {setting}")


def as_declared(log: EventLog, capabilities: Capabilities) -> EventLog:
    """Complete a log's header from the capabilities. A system with its own rules gets no rule set's excuses."""
    stated = ("target_version", capabilities.system_version), ("clock", capabilities.clock)
    header = dict(log.header)
    for key, value in (*stated, ("observes", capabilities.events)):
        if value:
            header.setdefault(key, value)
    if capabilities.rules == OWN_RULES:
        own = {"rules": OWN_RULES, **({} if "slots" in capabilities.features else {"max_num_seqs": None})}
        header["pools"] = {name: pool | own for name, pool in header.get("pools", {}).items()}
    return EventLog(header, log.events)


def settings_of(rank: RankConfig) -> dict[str, int | None]:
    """Return the value, with its default filled in, of each setting that a system may limit."""
    defaults = {"block_size": rank.block_tokens, "max_num_seqs": rank.max_running, "async_scheduling": rank.is_async}
    return {setting: getattr(rank, setting) for setting in Limits.model_fields} | defaults


def features_of(scenario: Scenario) -> Iterator[tuple[Feature, str]]:
    """Yield each feature in use, once, with the setting or the first request that asks for it."""
    spec, ranks = scenario.spec, [pool.rank for pool in scenario.spec.pools]
    options = [key for rank in ranks for key in _engine_options(rank)]
    settings: list[tuple[Feature, str, object]] = [
        ("aggregated faults", "`faults`", spec.faults and len(ranks) == 1),
        ("server faults", "`faults`", scenario.without_server_faults() is not scenario),
        ("unequal block sizes", "each pool's `block_size`", len({rank.block_tokens for rank in ranks}) > 1),
        ("data parallelism", "`dp_size`", any(pool.role.dp_size > 1 for pool in spec.pools)),
        ("ranks in a handoff", "`dp_size`", len(ranks) > 1 and any(pool.role.dp_size > 1 for pool in spec.pools)),
        ("speculative decoding", "`aic_nextn`", any(rank.aic_nextn for rank in ranks)),
        ("fifo preemption", "`preemption_mode`", any(rank.preemption_mode == "fifo" for rank in ranks)),
        ("KV router", "`adapters.placement`", spec.adapters.placement.provider != "round_robin"),
        ("late KV events", "`kv_event_lag_ms`", (router := router_config(spec)) and router.kv_event_lag_ms),
        ("scaling", "`adapters.scaling`", spec.adapters.scaling.provider != "none"),
        ("time limit", "`max_sim_time_ms`", spec.max_sim_time_ms is not None),
        ("graph workloads", "requests that belong to a play", scenario.is_graph),
        ("several workers", "`initial_workers`", any(pool.workers.initial_workers > 1 for pool in spec.pools)),
        ("closed loop", "`max_in_flight`", spec.max_in_flight),
        ("prefix caching", "`enable_prefix_caching`", any(rank.enable_prefix_caching for rank in ranks)),
        ("priorities", f"`vllm.{_PRIORITY_POLICY}`", _PRIORITY_POLICY in options),
        *(("engine options", f"`{key}`", True) for key in options if key != _PRIORITY_POLICY),
    ]
    found: dict[Feature, str] = {feature: setting for feature, setting, used in settings if used}
    for feature, request in _features_of_requests(scenario):
        if feature not in found:
            found[feature] = f"request {request!r}" + " extends an earlier turn" * (feature == "growing prompts")
    yield from found.items()


def _engine_options(rank: RankConfig) -> list[str]:
    section = getattr(rank, rank.backend)
    return changed(section, *type(section).model_fields)


def _features_of_requests(scenario: Scenario) -> Iterator[tuple[Feature, str]]:
    ranks = [pool.rank for pool in scenario.spec.pools]
    memory = min(rank.num_gpu_blocks * rank.block_tokens for rank in ranks)
    context = min((rank.max_model_len for rank in ranks if rank.max_model_len), default=None)
    budget, chunks = ranks[0].max_num_batched_tokens, ranks[0].enable_chunked_prefill
    for request in scenario.requests:
        prompt, length = request.input_length, request.input_length + request.output_length
        if request.follows and request.follows.extends_prompt:
            yield "growing prompts", request.id
        elif not prompt:
            yield "empty prompts", request.id
        if request.follows:
            yield "sessions", request.id
        if not request.output_length:
            yield "empty outputs", request.id
        if request.ends_on_stop_token:
            yield "stop tokens", request.id
        if request.input_token_ids is not None or request.output_token_ids is not None:
            yield "token ids", request.id
        if context and length > context:
            yield "context limit", request.id
        if context and prompt >= context:
            continue
        if prompt > budget:
            yield "chunked prefill" if chunks else "oversized requests", request.id
        if min(length, context or length) > memory:
            yield "oversized requests", request.id


def _beyond(limits: Limits, scenario: Scenario) -> Iterator[Lack]:
    for pool in scenario.spec.pools:
        for setting, value in settings_of(pool.rank).items():
            if getattr(limits, setting) is None:
                continue
            if value is None:
                longest = max((r.input_length + r.output_length for r in scenario.requests), default=0)
                if (has := limits.nearest(setting, longest)) < longest:
                    yield Lack("limits", setting, f"its `{setting}` is {has}, and a request has {longest} tokens")
            elif (has := limits.nearest(setting, value)) != value:
                yield Lack("limits", setting, f"its `{setting}` cannot be {value}; the nearest is {has}".lower())


def _foreign_to(rules: Rules, scenario: Scenario) -> Iterator[str]:
    """Yield what a spec of another rule set asks for, and a system with these rules would pass over."""
    spec = scenario.spec
    yield from (f"`{key}`" for pool in spec.pools for key, _ in refused_settings(pool.rank, rules))
    if len(spec.pools) > 1 and not rules.handoff:
        yield f"handoff for {rules.engine_type}"
    if len(spec.pools) > 1 and not rules.ranks_hand_off and any(pool.role.dp_size > 1 for pool in spec.pools):
        yield "`dp_size` in a disaggregated pool"
    if spec.faults and len(spec.pools) > 1 and rules.polls != spec.pools[0].rank.rule_set.polls:
        yield "such `faults` of a handoff"
    if not rules.polls and any(request.ends_on_stop_token for request in scenario.requests):
        yield "stop tokens (`max_tokens`)"
