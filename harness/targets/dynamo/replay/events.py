"""Dynamo's per-request rows and lifecycle operations as events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from operator import itemgetter
from typing import Any

from harness.events.log import LIFECYCLE, Event, fleet_changes
from harness.spec.engine import FixedTiming
from harness.spec.replay import Disaggregated, KvRouterPlacement, ReplaySpec
from harness.spec.scaling import ScriptedScaling, side_of
from harness.targets.dynamo.quirks import Quirks
from harness.targets.dynamo.replay.client import Outcome, Row

_AT = ("pool", "worker")
_OF_EVERY_RUN = {
    "arrived": ("input_length", "requested_output_length"),
    "placed": _AT,
    "admitted": (*_AT, "reused_input_tokens"),
    "first_token": _AT,
    "terminal": ("status", "output_length"),
    "stalled": ("requests", "reason"),
}
_OF_A_ROUTER = {"queued": ("pool",), "placed": (*_AT, "overlap_blocks", "best_overlap_blocks")}
_OF_A_HANDOFF = dict.fromkeys(("source_held", "destination_reserved", "destination_activated", "source_released"), _AT)


def observation(spec: ReplaySpec) -> dict[str, tuple[str, ...]]:
    """Declare what the rows show. They say nothing of preemptions, transfers, later tokens or blocks."""
    scaling = {} if spec.adapters.scaling.provider == "none" else dict.fromkeys(LIFECYCLE, _AT)
    routed = _OF_A_ROUTER if isinstance(spec.adapters.placement, KvRouterPlacement) else {}
    return _OF_EVERY_RUN | routed | (_OF_A_HANDOFF if isinstance(spec.topology, Disaggregated) else {}) | scaling


def events_of(rows: Iterable[Row], spec: ReplaySpec, quirks: Quirks) -> list[Event]:
    """Return events by time. Within an instant they keep the order of `rows`, and each request's causal order."""
    destination_first = spec.pools[0].rank.rule_set.handoff == "destination_first"
    pool, timing = spec.pools[-1], spec.pools[-1].rank.timing
    free_prefill = pool.name == "decode" or (isinstance(timing, FixedTiming) and not timing.prefill_ms)
    instant_token = free_prefill and pool.name in quirks.prefill_gives_token
    events = (event for row in rows for event in _RowEvents(row, instant_token).events(destination_first))
    return sorted((event for event in events if event["t_ms"] is not None), key=itemgetter("t_ms"))


class _RowEvents:
    """The events of one row, cause before effect. A step that never happened has no time."""

    def __init__(self, row: Row, instant_token: bool) -> None:
        """`instant_token` says that a first token can come at the instant of an admission."""
        self._row, self._instant_token = row, instant_token
        self._workers = {route["pool"]: route["scheduler_id"] for route in row["routing_history"]}

    def events(self, destination_first: bool) -> Iterator[Event]:
        row = self._row
        yield self._event("arrived", "arrival_time_ms", **{name: row[name] for name in _OF_EVERY_RUN["arrived"]})
        if "agg" in self._workers:
            yield from self._placed("agg", "arrival_time_ms")
            yield from self._generation("agg")
        else:
            yield from self._handoff(destination_first)
            yield from self._generation("decode")
        yield self._event(
            "terminal", "terminal_time_ms", status=row["terminal_status"], output_length=row["output_length"]
        )

    def _handoff(self, destination_first: bool) -> Iterator[Event]:
        if destination_first:
            yield from self._reservation("arrival_time_ms")
            yield from self._prefill("destination_reserved_ms")
        else:
            yield from self._prefill("arrival_time_ms")
            yield from self._reservation("source_held_ms")
        yield self._at("decode", "destination_activated", "destination_activated_ms")
        yield self._at("prefill", "source_released", "source_released_ms")

    def _prefill(self, asked: str) -> Iterator[Event]:
        yield from self._placed("prefill", asked)
        yield from self._admissions("prefill")
        yield self._at("prefill", "source_held", "source_held_ms")

    def _reservation(self, asked: str) -> Iterator[Event]:
        yield from self._placed("decode", asked)
        yield self._at("decode", "destination_reserved", "destination_reserved_ms")

    def _generation(self, pool: str) -> Iterator[Event]:
        # Otherwise a readmission at the instant of the first token belongs to the pass after it.
        admissions = self._admissions(pool)
        before = len(admissions) if self._instant_token else 1
        yield from admissions[:before]
        yield self._at(pool, "first_token", "first_token_ms")
        yield from admissions[before:]

    def _placed(self, pool: str, asked: str) -> Iterator[Event]:
        """Yield a placement. Unless it was queued, it has the time of the step that asked for it."""
        for route in self._row["routing_history"]:
            if route["pool"] != pool:
                continue
            placed = self._at(pool, "placed", asked)
            if route["outcome"] == "queued":
                yield self._event("queued", asked, pool=pool) | {"t_ms": route["queue_entered_at_ms"]}
                placed["t_ms"] = route["released_at_ms"]
            if route["selected_overlap_blocks"] is not None:
                placed["overlap_blocks"] = route["selected_overlap_blocks"]
                placed["best_overlap_blocks"] = route["best_available_overlap_blocks"]
            yield placed

    def _admissions(self, pool: str) -> list[Event]:
        return [
            self._at(pool, "admitted", "first_admit_ms")
            | {"t_ms": admission["at_ms"], "reused_input_tokens": admission["reused_input_tokens"]}
            for admission in self._row["admission_history"]
            if admission["pool"] == pool
        ]

    def _at(self, pool: str, kind: str, time_key: str) -> Event:
        return self._event(kind, time_key, pool=pool, worker=self._workers.get(pool))

    def _event(self, kind: str, time_key: str, **fields: Any) -> Event:
        return {"t_ms": self._row[time_key], "kind": kind, "request": self._row["request_id"], **fields}


@dataclass(slots=True)
class _Outage:
    """A time in which a pool has no active worker."""

    start_ms: float
    first_new_rank: int
    end_ms: float = inf


def with_lifecycle(events: list[Event], outcome: Outcome, spec: ReplaySpec, *, cut: bool) -> list[Event]:
    """Merge the workers' events into the requests', by time. `cut` says that the time limit ended the run."""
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
    """Find the last instant of a run that was cut. Dynamo shows it only by how long it paid for its workers."""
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
            kept = (t for t in operation["transitions"] if (t["prior_state"], t["state"]) != ("starting", "removed"))
            yield from ((t_ms, t["transition"], operation["pool"], t["worker_id"]) for t in kept)


def _canceled(
    outcome: Outcome, spec: ReplaySpec, scaling: ScriptedScaling, end: float
) -> Iterator[tuple[float, str, str, int]]:
    """Infer the canceled start-ups, which Dynamo 1.5 does not record. A wrong guess would break the invariants."""
    for snapshot, step in zip(outcome.snapshots, scaling.config.steps, strict=False):
        for pool in spec.pools if snapshot["now_ms"] < end else ():
            side = side_of(pool.name)
            if (target := getattr(step, f"target_{side}")) is not None:
                kept = max(target - snapshot[f"active_{side}_count"], 0)
                for worker in snapshot[f"starting_{side}_ids"][kept:]:
                    yield snapshot["now_ms"], "startup_canceled", pool.name, worker


def _after_outages(events: list[Event], outcome: Outcome, spec: ReplaySpec) -> Iterator[Event]:
    """Move each placement that was asked for while its pool had no active worker to when the next one is ready."""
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
