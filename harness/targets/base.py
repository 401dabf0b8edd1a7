"""What a target is, and the log header that all of them write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, Protocol

from harness.cluster.policies import Policies
from harness.errors import InputError
from harness.events.kinds import FIELDS, FORMAT, LIFECYCLE, VERSION
from harness.events.log import Event, EventLog, Header
from harness.spec.limits import MAX_TIMEOUT_S
from harness.spec.replay import Disaggregated, ReplaySpec
from harness.version import __version__
from harness.workload.request import Scenario
from harness.workload.specified import specified
from harness.workload.waits import waits_of


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """What the user's command line or pytest settings say about running a target."""

    python: str | None = None
    """The interpreter that has the outside system; ours if None."""
    timeout_s: float | None = None
    """How long to wait for a sign of life before the run counts as stalled; the target's own estimate if None."""

    def __post_init__(self) -> None:
        seconds = self.timeout_s
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds <= MAX_TIMEOUT_S):
            wanted = f"a number of seconds above 0 and at most {MAX_TIMEOUT_S:,}"
            raise InputError(f"`target_timeout` must be {wanted}, not {seconds!r}")


class Target(Protocol):
    """Turns a scenario into an event log."""

    def run(self, scenario: Scenario) -> EventLog:
        """Raises UnsupportedError or TargetError. A hang or an abort of the system is a `stalled` event instead."""


def placement_name(spec: ReplaySpec, policies: Policies | None = None) -> Literal["round_robin", "kv_router", "custom"]:
    if policies and policies.placement is not None:
        return "custom"
    return "round_robin" if spec.adapters.placement.provider == "round_robin" else "kv_router"


def full_observation(spec: ReplaySpec, policies: Policies | None = None) -> dict[str, list[str]]:
    """The `observes` entry of a target that sees everything which the spec can bring about and asks to capture."""
    capture = spec.capture
    observes = {kind: list(fields) for kind, fields in FIELDS.items() if kind not in ("time_limit", "router_heard")}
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
    header["pools"] = {
        pool.name: {
            "engine_type": pool.rank.backend,
            "workers": pool.workers.initial_workers,
            "dp_size": pool.role.dp_size,
            "gpus_per_worker": pool.gpus_per_worker,
            "block_size": pool.rank.block_tokens,
            "num_blocks": pool.rank.num_gpu_blocks,
            "max_num_seqs": pool.rank.max_num_seqs,
            "max_model_len": pool.rank.max_model_len,
            "prefix_caching": pool.rank.enable_prefix_caching,
            **({"speculative": True} if pool.rank.aic_nextn else {}),
        }
        for pool in spec.pools
    }
    if isinstance(spec.topology, Disaggregated):
        source = spec.pools[0].rank
        header["transfer"] = {
            "timing_mode": source.kv_transfer_timing_mode,
            "bytes_per_token": source.transfer_bytes_per_token,
            "bandwidth_gb_s": source.kv_transfer_bandwidth,
            "fallback_ms": spec.topology.handoff_latency_ms,
        }
    # The replayer is the spec's own reading. Its header stays small, as goldens hold it.
    if target != "offline":
        header["specified"] = specified(scenario)
    header["observes"] = {kind: list(fields) for kind, fields in observes.items()}
    return header
