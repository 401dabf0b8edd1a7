"""Dynamo's lifecycle operations as events."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from operator import itemgetter

from harness.events.fleet import fleet_changes
from harness.events.log import Event
from harness.spec.replay import ReplaySpec
from harness.spec.scaling import ScriptedScaling, side_of
from harness.targets.dynamo_offline.child import Outcome


@dataclass(slots=True)
class _Outage:
    """A time in which a pool has no active worker."""

    start_ms: float
    first_new_rank: int
    end_ms: float = inf


def with_lifecycle(events: list[Event], outcome: Outcome, spec: ReplaySpec, *, cut: bool) -> list[Event]:
    """The requests' events and the workers', in order of time. `cut` says that the time limit ended the run."""
    if not isinstance(spec.adapters.scaling, ScriptedScaling):
        return events
    # The rows that never fall due keep Dynamo ticking when the last real request has gone.
    end = inf if cut or not events else events[-1]["t_ms"]
    ranks = {str(pool.name): pool.role.dp_size for pool in spec.pools}
    changes = [*_canceled(outcome, spec, spec.adapters.scaling, end), *_recorded(outcome, end)]
    lifecycle = [
        {"t_ms": t_ms, "kind": kind, "pool": pool, "worker": worker * ranks[pool] + rank}
        for t_ms, kind, pool, worker in changes
        for rank in range(ranks[pool])
    ]
    # A routed outcome is of a replay that ignored the time limit.
    limit = inf if spec.max_sim_time_ms is None else spec.max_sim_time_ms
    merged = (event for event in (*lifecycle, *_after_outages(events, outcome, spec)) if event["t_ms"] <= limit)
    return sorted(merged, key=itemgetter("t_ms"))


def last_active_ms(events: Sequence[Event], outcome: Outcome, spec: ReplaySpec) -> float:
    """The last instant of a run that was cut. Dynamo shows it only by how long it paid for its workers."""
    unexplained_ms = 1000 * (outcome.summary["prefill_worker_seconds"] + outcome.summary["decode_worker_seconds"])
    workers, now = sum(pool.workers.initial_workers for pool in spec.pools), 0.0
    for t_ms, _, change in fleet_changes(events, {pool.name: pool.role.dp_size for pool in spec.pools}):
        unexplained_ms -= workers * (t_ms - now)
        workers, now = workers + change, t_ms
    return now + max(unexplained_ms, 0.0) / workers if workers else now


def _recorded(outcome: Outcome, end: float) -> Iterator[tuple[float, str, str, int]]:
    for operation in outcome.operations:
        t_ms = operation["at_ms"]
        if t_ms < end or (t_ms == end and operation["cause"] != "planner_scale"):
            yield from ((t_ms, t["transition"], operation["pool"], t["worker_id"]) for t in operation["transitions"])


def _canceled(
    outcome: Outcome, spec: ReplaySpec, scaling: ScriptedScaling, end: float
) -> Iterator[tuple[float, str, str, int]]:
    """Dynamo records none. Had it given up other workers than these, the log would break the invariants."""
    for snapshot, step in zip(outcome.snapshots, scaling.config.steps, strict=False):
        for pool in spec.pools if snapshot["now_ms"] < end else ():
            side = side_of(pool.name)
            if (target := getattr(step, f"target_{side}")) is not None:
                kept = max(target - snapshot[f"active_{side}_count"], 0)
                for worker in snapshot[f"starting_{side}_ids"][kept:]:
                    yield snapshot["now_ms"], "startup_canceled", pool.name, worker


def _after_outages(events: list[Event], outcome: Outcome, spec: ReplaySpec) -> Iterator[Event]:
    """A request that asks while its pool has no active worker is placed when the next one is ready."""
    ranks = {pool.name: pool.role.dp_size for pool in spec.pools}
    newest = {pool.name: pool.workers.initial_workers - 1 for pool in spec.pools}
    outages: dict[str, list[_Outage]] = defaultdict(list)
    for operation in outcome.operations:
        pool, active = operation["pool"], operation["state_after_batch"]["active"]
        ongoing = bool(outages[pool]) and outages[pool][-1].end_ms == inf
        if active and ongoing:
            outages[pool][-1].end_ms = operation["at_ms"]
        elif not active and not ongoing:
            outages[pool].append(_Outage(operation["at_ms"], (newest[pool] + 1) * ranks[pool]))
        newest[pool] = max([newest[pool], *active])
    for event in events:
        t_ms = event["t_ms"]
        for outage in outages[event["pool"]] if event["kind"] == "placed" else ():
            if outage.start_ms <= event["t_ms"] < outage.end_ms and event["worker"] >= outage.first_new_rank:
                t_ms = outage.end_ms
        if t_ms < inf:
            yield event | {"t_ms": t_ms}
