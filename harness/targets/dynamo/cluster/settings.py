"""A spec in the terms of Dynamo's processes, and what they cannot be made to do."""

from dataclasses import dataclass
from typing import Any

from harness.errors import UnsupportedError
from harness.spec.faults import Fault, Kill, StopFault
from harness.spec.replay import Disaggregated, PoolSpec, ReplaySpec
from harness.targets.dynamo.arguments import cluster_arguments
from harness.targets.dynamo.quirks import Quirks
from harness.workload.request import Scenario

_STATES = ("prefilling", "asking", "awaiting_memory", "transferring")
"""Those in which a relay can keep a handoff. The others pass inside one worker, or let the decoding start."""

_MAX_WORKERS = 32


@dataclass(frozen=True, slots=True)
class Settings:
    engines: dict[str, dict[str, Any]]
    """Each pool's `--extra-engine-args`."""
    pools: dict[str, PoolSpec]
    files: dict[str, bytes]
    kv_router: bool

    @property
    def workers(self) -> dict[str, int]:
        return {name: pool.workers.initial_workers for name, pool in self.pools.items()}


def settings_of(scenario: Scenario, quirks: Quirks) -> Settings:
    """Translate the spec. Raises UnsupportedError."""
    spec = scenario.spec
    _refuse_cluster(spec, quirks)
    _refuse_workload(scenario)
    for fault in spec.faults:
        _refuse_fault(fault, spec)
    arguments, files = cluster_arguments(spec, quirks, _for_a_process)
    if arguments.get("router_config"):
        raise UnsupportedError("its KV router runs only with the default settings")
    pools: dict[str, PoolSpec] = {pool.name: pool for pool in spec.pools}
    engines = {name: arguments["extra_engine_args" if name == "agg" else f"{name}_engine_args"] for name in pools}
    return Settings(engines, pools, files, kv_router="router_mode" in arguments)


def _for_a_process(engine: dict[str, Any]) -> dict[str, Any]:
    # A worker with no size of its own would work one out from the model.
    free = {} if engine["kv_bytes_per_token"] else {"kv_bytes_per_token": 1, "kv_transfer_bandwidth": None}
    return free | {"startup_time": None}


def _refuse_cluster(spec: ReplaySpec, quirks: Quirks) -> None:
    if sum(pool.workers.initial_workers for pool in spec.pools) > _MAX_WORKERS:
        raise UnsupportedError(f"each worker is a process, and it starts at most {_MAX_WORKERS}")
    if isinstance(spec.topology, Disaggregated):
        if not quirks.serves_handoffs:
            raise UnsupportedError(f"its processes have no handoff for {spec.pools[0].rank.backend}")
        if spec.topology.rendezvous_first == "destination":
            raise UnsupportedError(
                "Dynamo's frontend calls the prefill worker first, so the destination cannot be early"
            )
        if "handoff_session_timeout_ms" in spec.topology.model_dump(exclude_defaults=True):
            raise UnsupportedError("it cannot set `handoff_session_timeout_ms`")


def _refuse_workload(scenario: Scenario) -> None:
    for request in scenario.requests:
        if request.output_token_ids is not None and len(scenario.requests) > 1:
            raise UnsupportedError(f"request {request.id!r} has `output_token_ids`, and the mocker's output is random")


def _refuse_fault(fault: Fault, spec: ReplaySpec) -> None:
    assert isinstance(fault, StopFault | Kill), "the table of targets lists no other kind"
    if fault.state not in _STATES:
        raise UnsupportedError(f"a fault can fire in {', '.join(_STATES)}, and not in `{fault.state}`")
    if sum(other.request == fault.request for other in spec.faults) > 1:
        raise UnsupportedError(f"request {fault.request!r} has more than one fault")
    if fault.kind == "kill" and any(pool.workers.initial_workers > 1 for pool in spec.pools):
        raise UnsupportedError("a replaced worker takes a random place in the turns, so `kill` needs one worker a pool")
