"""One canonical form for logs that differ only in what the protocol leaves open.

Each event lies in a few *lanes*. Two events that share a lane keep their order; any others are unordered. Of all the
orders that respect the lanes, the canonical one always takes the smallest event that may come next.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import count
from operator import itemgetter

from harness.events.log import FIELDS, LIFECYCLE, Event, EventLog

_SOURCE, _DESTINATION, _CLIENT, _CLEANUP = "source", "destination", "client", "cleanup"
_WHOLE_REQUEST = (_SOURCE, _DESTINATION, _CLIENT)
_DECODE_RUN = (_DESTINATION, _CLIENT)

_LANES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("admitted", "preempted", "first_token", "token", "kv_stored", "unblocked"), _DECODE_RUN),
    "terminal": (_CLIENT,),
    "wrong_kv": (),
    "wrong_token": (),
    "source_released": (_SOURCE,),
    "source_canceled": (_SOURCE,),
    "destination_canceled": (_DESTINATION, _CLEANUP),
    "handoff_completed": (_SOURCE, _CLEANUP),
}
_WORKER_KINDS = frozenset({"router_heard", "kv_stored", "kv_removed", "worker_lost", "worker_final", *LIFECYCLE})
_IN_CLIENT_LANE_ONLY = frozenset(
    kind
    for kind in FIELDS
    if _CLIENT in _LANES.get(kind, _WHOLE_REQUEST)
    and kind not in {*_WORKER_KINDS, "unblocked", "time_limit", "stalled"}
)

# Among unordered events any fixed order would do. This one follows a request's usual life.
_EARLY = ("kv_stored", "source_released", "handoff_completed")
_LATE = ("terminal", "source_canceled", "destination_canceled")
_RANK = {kind: rank for rank, kind in enumerate((*_EARLY, *(k for k in FIELDS if k not in _EARLY + _LATE), *_LATE))}
_SECTION = {"kv_removed": 0, "worker_lost": 0, "worker_final": 2, "time_limit": 3, "stalled": 4}
_SECTION |= {"worker_ready": 0, "worker_starting": 2, "startup_canceled": 2, "worker_draining": 2, "worker_removed": 2}


def normalize(log: EventLog) -> EventLog:
    """Order each instant canonically, and number the blocks by first appearance. `log` is left as it is."""
    return EventLog(log.header, Normalizer().of(log.events))


class Normalizer:
    """Normalizes one log, some whole instants at a time."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = defaultdict(count().__next__)

    def of(self, instants: Iterable[Event]) -> list[Event]:
        events = list(instants)
        start, is_canonical = 0, True
        for end in range(1, len(events) + 1):
            if end < len(events) and events[end]["t_ms"] == events[start]["t_ms"]:
                is_canonical = is_canonical and _is_usual(events[end - 1], events[end])
                continue
            if not is_canonical:
                events[start:end] = canonical_order(events[start:end])
            start, is_canonical = end, True
        numbers = self._numbers
        return [e | {"blocks": [numbers[block] for block in e["blocks"]]} if "blocks" in e else e for e in events]


def _is_usual(first: Event, second: Event) -> bool:
    """In most instants each request's events are one chain, no lane joins two requests, and these come in order."""
    if first["kind"] not in _IN_CLIENT_LANE_ONLY or second["kind"] not in _IN_CLIENT_LANE_ONLY:
        return False
    one: str = first["request"]
    other: str = second["request"]
    return len(one) < len(other) or (len(one) == len(other) and one <= other)


def canonical_order(events: Sequence[Event]) -> Sequence[Event]:
    """The canonical order of these events, whatever their times."""
    if len(events) < 2:
        return events
    if _IN_CLIENT_LANE_ONLY.issuperset(map(itemgetter("kind"), events)):
        return sorted(events, key=lambda event: (len(event["request"]), event["request"]))
    followers: list[list[int]] = [[] for _ in events]
    waits_for = [0] * len(events)
    last_in: dict[Hashable, int] = {}
    for position, event in enumerate(events):
        for lane in _lanes(event):
            if lane in last_in:
                followers[last_in[lane]].append(position)
                waits_for[position] += 1
            last_in[lane] = position
    ready = [(_size(event), position) for position, event in enumerate(events) if not waits_for[position]]
    heapify(ready)
    ordered = []
    while ready:
        _, position = heappop(ready)
        ordered.append(events[position])
        for follower in followers[position]:
            waits_for[follower] -= 1
            if not waits_for[follower]:
                heappush(ready, (_size(events[follower]), follower))
    return ordered


def _lanes(event: Event) -> list[Hashable]:
    kind, pool = event["kind"], event.get("pool")
    lanes: list[Hashable] = [("worker", pool, event.get("worker"))] if kind in _WORKER_KINDS else []
    if "request" in event:
        own = _LANES.get(kind, _WHOLE_REQUEST)
        if pool == "prefill" and own == _DECODE_RUN:
            # An SGLang source stores its last blocks on release, so its stores belong to the source's tail.
            own = (_SOURCE,) if kind == "kv_stored" else _WHOLE_REQUEST
        lanes += [(lane, event["request"]) for lane in own]
    if event.get("holder") is not None:
        # A worker lets the holder go first only once it can run there.
        lanes.append((_DESTINATION, event["holder"]))
    return lanes


def _size(event: Event) -> tuple[int, int, str, int, str, int]:
    """Independent of block names and of the order in which the target happened to write. `r9` comes before `r10`."""
    kind, request = event["kind"], event.get("request", "")
    return _SECTION.get(kind, 1), len(request), request, _RANK[kind], event.get("pool", ""), event.get("worker", 0)
