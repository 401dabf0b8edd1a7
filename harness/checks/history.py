"""A log, indexed once, so that each rule reads only the events that concern it."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Any

from harness.events.kinds import FIELDS
from harness.events.log import Event, EventLog
from harness.events.observation import carried, observed

TOLERANCE_MS = 1e-6

Worker = tuple[str | None, int | None]
"""A pool, and a scheduler's number in it. Either is None if the target does not observe it."""

HANDOFF_KINDS = frozenset(k for k in FIELDS if k.startswith(("source_", "destination_", "transfer_", "handoff_")))


def worker_of(event: Event) -> Worker:
    return event.get("pool"), event.get("worker")


def close(a_ms: float, b_ms: float) -> bool:
    """Equal to the tolerance. The margin is for rounding: times one nanosecond apart must pass at any magnitude."""
    return abs(a_ms - b_ms) <= TOLERANCE_MS + 4e-16 * max(a_ms, b_ms)


@dataclass(slots=True)
class Story:
    """The events of one request, in the log's order."""

    id: str
    events: list[Event] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)
    """Where each step first occurs. A step is a kind or, for admissions and stores, also `kind on pool`."""

    def first(self, step: str) -> Event | None:
        return self.events[self.positions[step]] if step in self.positions else None

    def value(self, step: str, name: str) -> Any:
        """A field of the step's first event, or None."""
        return self.events[self.positions[step]].get(name) if step in self.positions else None

    @property
    def completed(self) -> bool:
        return bool(self.value("terminal", "status") == "completed")


class History:
    """One log, by request and by kind, with what its header says about the set-up."""

    def __init__(self, log: EventLog) -> None:
        self.header = log.header
        self.events = log.events
        self.pools: dict[str, dict[str, Any]] = log.header.get("pools", {})
        self.virtual = log.header.get("clock") == "virtual"
        self.stories: dict[str, Story] = {}
        self._by_kind: dict[str, list[int]] = defaultdict(list)
        for position, event in enumerate(log.events):
            self._index(position, event)

        self.carried = carried(log.events)
        self.declared = observed(log)
        # Rules may index any field that they asked for, so a field that some event lacks does not count as observed.
        self.observes = {kind: fields & self.carried.get(kind, fields) for kind, fields in self.declared.items()}
        if "stalled" in self.carried:
            self.observes.setdefault("stalled", frozenset())
        if "arrived" in self.observes and len({pool.get("block_size") for pool in self.pools.values()}) > 1:
            # An arrival names the first pool's blocks, which say nothing about blocks of another size.
            self.observes["arrived"] -= {"blocks"}

    def _index(self, position: int, event: Event) -> None:
        kind, request = event["kind"], event.get("request")
        self._by_kind[kind].append(position)
        if request is None:
            return
        story = self.stories.get(request)
        if story is None:
            story = self.stories[request] = Story(request)
        story.positions.setdefault(kind, len(story.events))
        if kind in ("admitted", "kv_stored") and "pool" in event:
            story.positions.setdefault(f"{kind} on {event['pool']}", len(story.events))
        story.events.append(event)

    def of(self, *kinds: str) -> list[Event]:
        """The events of these kinds, in the log's order."""
        return [self.events[position] for position in sorted(chain(*(self._by_kind.get(k, ()) for k in kinds)))]

    def sees(self, *evidence: str) -> bool:
        """Whether the log shows each of `kind`, `kind.field`, `header.key`, `transfer.key` and `pools.key`."""
        return all(map(self._sees, evidence))

    def _sees(self, evidence: str) -> bool:
        where, _, name = evidence.partition(".")
        if where == "header":
            return name in self.header
        if where == "transfer":
            return name in self.header.get("transfer", ())
        if where == "pools":
            return bool(self.pools) and all(name in pool for pool in self.pools.values())
        return where in self.observes and (not name or name in self.observes[where])

    def setting(self, pool: str | None, name: str) -> Any:
        """A pool's entry in the header, or None."""
        return self.pools.get(pool or "", {}).get(name)

    def lost(self, event: Event | None, until_ms: float = inf) -> bool:
        """Whether the event's worker died at its time or later, and so took whatever it had of the request along."""
        return event is not None and any(
            worker_of(loss) == worker_of(event) and event["t_ms"] <= loss["t_ms"] <= until_ms
            for loss in map(self.events.__getitem__, self._by_kind.get("worker_lost", ()))
        )

    @property
    def first_pool(self) -> str:
        """The pool that computes prompts."""
        return "prefill" if "prefill" in self.pools else "agg"

    @property
    def last_pool(self) -> str:
        """The pool that makes the client's tokens."""
        return "decode" if "decode" in self.pools else "agg"

    @property
    def may_hand_off(self) -> bool:
        return "prefill" in self.pools or not HANDOFF_KINDS.isdisjoint(self.carried)

    @property
    def cut(self) -> bool:
        """Whether the time limit ended the run. The log must say so; one that merely stops has lost its requests."""
        return "time_limit" in self.carried

    @property
    def whole(self) -> bool:
        """Whether the run came to its natural end, so that whatever is due must have happened."""
        return not self.cut and "stalled" not in self.carried
