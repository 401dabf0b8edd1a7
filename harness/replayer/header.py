"""The header that every target gives its log, with as much of the spec as a checker needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from harness.events.log import FIELDS, FORMAT, LIFECYCLE, OF_SERVERS, VERSION, Event, Header
from harness.routing.policies import Policies
from harness.spec.faults import Fault, Triggered
from harness.spec.replay import Disaggregated, PoolSpec, ReplaySpec
from harness.version import __version__
from harness.workload.prompts import PromptTree
from harness.workload.request import Dependency, Request, Scenario

_ONLY_IN_SOME_TARGETS = ("time_limit", "router_heard", "wrong_kv", *OF_SERVERS)

# The `waits` entry of a log's header, from which a checker knows when each request was due.


def waits_of(scenario: Scenario) -> list[dict[str, Any]]:
    """Every request of a graph, and every turn but the first of a session."""
    requests, waits = scenario.requests, []
    for request in requests:
        follows = request.follows
        if not (follows or request.play_id):
            continue
        wait: dict[str, Any] = {"request": request.id} | ({"play": request.play_id} if request.play_id else {})
        wait["not_before_ms"] = 0.0 if scenario.spec.max_in_flight else request.arrival_ms
        wait["after"] = [
            {"request": requests[other].id, "trigger": trigger, "delay_ms": delay_ms}
            for other, delay_ms, trigger in ([Dependency(*follows[:2])] if follows else request.dependencies)
        ]
        if follows and follows.extends_prompt:
            wait["added_tokens"] = request.input_length
        waits.append(wait)
    return waits


# The `specified` entry of a log's header, from which a checker knows what the spec asked of the target.


def specified(scenario: Scenario) -> dict[str, Any]:
    """Each request's lengths, time, faults and shared prefix, if every turn gets all the output that it asks for."""
    spec, tree = scenario.spec, PromptTree(scenario)
    faults = defaultdict(list)
    for fault in spec.faults:
        faults[fault.request].append(fault.kind)
    planned: list[Request] = []
    entries = []
    for request in scenario.requests:
        if request.follows and request.follows.extends_prompt:
            before = planned[request.follows.turn]
            request = replace(request, input_length=before.input_length + before.output_length + request.input_length)
        planned.append(request)
        entry: dict[str, Any] = {"request": request.id}
        entry |= {"input_length": request.input_length, "output_length": request.output_length}
        if spec.max_in_flight is None and not (request.follows or request.dependencies):
            entry["arrival_ms"] = request.arrival_ms
        # The chain before its own names the whole prefix, since that chain's request has a prefix of its own.
        for chain, end in tree.add(request)[-2:-1]:
            entry |= {"prefix_of": scenario.requests[chain].id, "prefix_length": end}
        if request.id in faults:
            entry["faults"] = faults[request.id]
        entries.append(entry)
    return {"requests": entries, "scaling": spec.adapters.scaling.provider != "none"}


# The entries of the header.


def placement_name(spec: ReplaySpec, policies: Policies | None = None) -> Literal["round_robin", "kv_router", "custom"]:
    if policies and policies.placement is not None:
        return "custom"
    return "round_robin" if spec.adapters.placement.provider == "round_robin" else "kv_router"


def full_observation(spec: ReplaySpec, policies: Policies | None = None) -> dict[str, list[str]]:
    """The `observes` entry of a target that sees everything which the spec can bring about and asks to capture."""
    capture = spec.capture
    observes = {kind: list(fields) for kind, fields in FIELDS.items() if kind not in _ONLY_IN_SOME_TARGETS}
    if not spec.faults:
        del observes["fault"], observes["worker_lost"]
    if placement_name(spec, policies) == "round_robin":
        del observes["queued"]
        observes["placed"] = ["pool", "worker"]
    if spec.adapters.scaling.provider == "none" and (policies is None or policies.scaling is None):
        observes = {kind: fields for kind, fields in observes.items() if kind not in LIFECYCLE}
    if not capture.tokens:
        del observes["token"]
    if not capture.blocks:
        del observes["kv_stored"], observes["kv_removed"]
        observes["arrived"].remove("blocks")
    return observes


def time_limit(limit_ms: float, last_active_ms: float) -> Event:
    """The last event of a run that `max_sim_time_ms` cut."""
    return {"t_ms": limit_ms, "kind": "time_limit", "last_active_ms": last_active_ms}


def _fault_entry(fault: Fault) -> dict[str, Any]:
    entry = fault.model_dump(exclude_none=True, exclude={"state"})
    return entry | {"after": fault.milestone} if isinstance(fault, Triggered) else entry


def _pool_entry(pool: PoolSpec) -> dict[str, Any]:
    rank, rules = pool.rank, pool.rank.rule_set
    entry: dict[str, Any] = {
        "engine_type": rank.backend,
        "rules": rules.name,
        "workers": pool.workers.initial_workers,
        "dp_size": pool.role.dp_size,
        "gpus_per_worker": pool.gpus_per_worker,
        "block_size": rank.block_tokens,
        "num_blocks": rank.num_gpu_blocks,
        "max_num_seqs": rank.max_running,
        "max_model_len": rank.max_model_len,
        "prefix_caching": rank.enable_prefix_caching,
    }
    if rank.aic_nextn:
        entry["speculative"] = True
    if not rules.polls:
        return entry
    entry["async_scheduling"] = rank.is_async
    if not rank.enable_chunked_prefill:
        entry["max_unchunked_tokens"] = rank.max_num_batched_tokens
    if rules.reads("vllm") and pool.name != "agg":
        entry["lease_ms"] = rank.vllm.kv_lease_duration * 1000.0
        if pool.name == "decode":
            entry["kv_load_failure_policy"] = rank.vllm.kv_load_failure_policy
    if rules.reads("sglang") and pool.name == "decode":
        entry["prefix_caching"] &= rank.sglang.disaggregation_decode_enable_radix_cache
        entry["reserved_decode_tokens"] = rank.sglang.num_reserved_decode_tokens
    return entry


def make_header(
    scenario: Scenario,
    target: str,
    clock: Literal["virtual", "real"],
    observes: Mapping[str, Sequence[str]],
    target_version: str | None = None,
    policies: Policies | None = None,
) -> Header:
    """The header of a log, with as much of the set-up as a checker needs to judge the log alone."""
    spec = scenario.spec
    header: Header = {"format": FORMAT, "version": VERSION, "target": target}
    if target in ("offline", "live"):
        target_version = __version__
    if target_version is not None:
        header["target_version"] = target_version
    header["clock"] = clock
    header["request_count"] = len(scenario.requests)
    if spec.max_sim_time_ms is not None:
        header["max_sim_time_ms"] = spec.max_sim_time_ms
    if spec.max_in_flight is not None:
        header["max_in_flight"] = spec.max_in_flight
    if (placement := placement_name(spec, policies)) != "round_robin":
        header["placement"] = placement
    if waits := waits_of(scenario):
        header["waits"] = waits
    if limits := {request.id: request.max_tokens for request in scenario.requests if request.max_tokens}:
        header["max_tokens"] = limits
    if spec.faults and spec.pools[0].rank.rule_set.polls:
        header["faults"] = [_fault_entry(fault) for fault in spec.faults]
    header["pools"] = {pool.name: _pool_entry(pool) for pool in spec.pools}
    if isinstance(spec.topology, Disaggregated):
        source = spec.pools[0].rank
        header["transfer"] = {
            "order": source.rule_set.handoff,
            "timing_mode": source.kv_transfer_timing_mode,
            "bytes_per_token": source.transfer_bytes_per_token,
            "bandwidth_gb_s": source.kv_transfer_bandwidth,
            "fallback_ms": spec.topology.handoff_latency_ms,
        }
        if source.rule_set.polls:
            header["transfer"]["shared_links"] = True
    # The replayer is the spec's own reading. Its header stays small, as goldens hold it.
    if target != "offline":
        header["specified"] = specified(scenario)
    header["observes"] = {kind: list(fields) for kind, fields in observes.items()}
    return header
