"""Dynamo's per-request rows as events."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from harness.events.kinds import LIFECYCLE
from harness.events.log import Event
from harness.spec.replay import Disaggregated, KvRouterPlacement, ReplaySpec
from harness.targets.dynamo_offline.child import Row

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
    """What the rows show. They say nothing of preemptions, transfers, later tokens or blocks."""
    scaling = {} if spec.adapters.scaling.provider == "none" else dict.fromkeys(LIFECYCLE, _AT)
    routed = _OF_A_ROUTER if isinstance(spec.adapters.placement, KvRouterPlacement) else {}
    return _OF_EVERY_RUN | routed | (_OF_A_HANDOFF if isinstance(spec.topology, Disaggregated) else {}) | scaling


def events_of(rows: Iterable[Row], spec: ReplaySpec) -> list[Event]:
    """In order of time. Within an instant they keep the order of `rows`, and each request's causal order."""
    destination_first = spec.pools[0].rank.backend == "sglang"
    events = (event for row in rows for event in _Story(row).tell(destination_first))
    return sorted((event for event in events if event["t_ms"] is not None), key=itemgetter("t_ms"))


class _Story:
    """The events of one row, cause before effect. A step that never happened has no time."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self._workers = {route["pool"]: route["scheduler_id"] for route in row["routing_history"]}

    def tell(self, destination_first: bool) -> Iterator[Event]:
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
        # A readmission at the instant of the first token belongs to the pass after it.
        admissions = self._admissions(pool)
        yield from admissions[:1]
        yield self._at(pool, "first_token", "first_token_ms")
        yield from admissions[1:]

    def _placed(self, pool: str, asked: str) -> Iterator[Event]:
        """Unless it is queued, a placement has the time of the step that asks for it."""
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
