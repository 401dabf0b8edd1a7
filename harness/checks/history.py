"""A log, indexed once, so that each rule reads only the events that concern it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import inf
from typing import Any, TypeVar

from harness.events.log import FIELDS, Event, EventLog, Header, Observation, carried, declared
from harness.events.quirks import Quirks, quirks_of

TOLERANCE_MS = 1e-6
PART_EVENTS = 2048

Derived = TypeVar("Derived")

Worker = tuple[str | None, int | None]
"""A pool, and a scheduler's number in it. Either is None if the target does not observe it."""

HANDOFF_KINDS = frozenset(k for k in FIELDS if k.startswith(("source_", "destination_", "transfer_", "handoff_")))
ALARMS = frozenset({"stalled", "wrong_kv"})
"""The kinds that count wherever they occur, whatever the header declares."""

_FROM_ARRIVALS = {
    "lengths": ("arrived.input_length", "arrived.requested_output_length"),
    "prefixes": ("arrived.blocks", "pools.block_size"),
}


def worker_of(event: Event) -> Worker:
    return event.get("pool"), event.get("worker")


def close(a_ms: float, b_ms: float) -> bool:
    """Equal to the tolerance. The margin is for rounding: times one nanosecond apart must pass at any magnitude."""
    return abs(a_ms - b_ms) <= TOLERANCE_MS + 4e-16 * max(a_ms, b_ms)


@dataclass(slots=True)
class RequestHistory:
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
        return "terminal" in self.positions and self.events[self.positions["terminal"]].get("status") == "completed"


def by_request(events: Iterable[Event]) -> dict[str, RequestHistory]:
    reqs: dict[str, RequestHistory] = {}
    for event in events:
        request = event.get("request")
        if request is None:
            continue
        req, kind = reqs.get(request), event["kind"]
        if req is None:
            req = reqs[request] = RequestHistory(request, [], {})
        if kind not in req.positions:
            req.positions[kind] = len(req.events)
        if kind in ("admitted", "kv_stored") and "pool" in event:
            req.positions.setdefault(f"{kind} on {event['pool']}", len(req.events))
        req.events.append(event)
    return reqs


def in_batches(requests: Iterable[str], size_of: Callable[[str], int]) -> Iterator[list[str]]:
    """Yield the requests in order, cut wherever they have enough events for a part."""
    batch, size = [], 0
    for request in requests:
        batch.append(request)
        size += size_of(request)
        if size >= PART_EVENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class History:
    """One log, by request and by kind, with what its header says about the set-up.

    It may also be a *part* of a long log: the events of some requests, with the header and the evidence of the whole.
    """

    in_memory = True

    def __init__(self, log: EventLog) -> None:
        self._describe(log.header, carried(log.events))
        self.events: Sequence[Event] = log.events

    def _describe(self, header: Header, occurring: Observation) -> None:
        self.header = header
        self.pools: dict[str, dict[str, Any]] = header.get("pools", {})
        self._quirks: dict[str | None, Quirks] = {name: quirks_of(pool) for name, pool in self.pools.items()}
        self.transfer: dict[str, Any] = header.get("transfer", {})
        if order := self.quirks("prefill").handoff_order:
            self.transfer = {"order": order} | self.transfer
        self.virtual = header.get("clock") == "virtual"
        self.race_free = self.virtual or header.get("lockstep") is True
        self.specified: dict[str, Any] = header.get("specified", {})
        self.asked: dict[str, dict[str, Any]] = {one["request"]: one for one in self.specified.get("requests", ())}
        self.server: dict[str, Any] = self.specified.get("server", {})
        """Empty unless the log is a client's view of a server that the spec only describes."""
        self.faults: dict[str, list[dict[str, Any]]] = {}
        """The faults that the header plans, by request."""
        kinds = ({"request": name, "kind": kind} for name, one in self.asked.items() for kind in one.get("faults", ()))
        for fault in header.get("faults", kinds):
            self.faults.setdefault(fault["request"], []).append(fault)
        self.extending = {wait["request"] for wait in header.get("waits", ()) if "added_tokens" in wait}
        """The turns whose prompts depend on how much output the turn before got."""
        self.carried = occurring
        self.declared = declared(header, occurring)
        # Rules may index any field that they asked for, so a field that some event lacks does not count as observed.
        self.observes = {kind: fields & self.carried.get(kind, fields) for kind, fields in self.declared.items()}
        for alarm in ALARMS & self.carried.keys():
            self.observes.setdefault(alarm, frozenset())
        if "arrived" in self.observes and len({pool.get("block_size") for pool in self.pools.values()}) > 1:
            # An arrival names the first pool's blocks, which say nothing about blocks of another size.
            self.observes["arrived"] -= {"blocks"}
        self._entire: History | None = None
        self._derived: dict[Callable[[History], Any], Any] = {}

    @cached_property
    def requests(self) -> Mapping[str, RequestHistory]:
        return by_request(self.events)

    @cached_property
    def _by_kind(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, event in enumerate(self.events):
            positions[event["kind"]].append(position)
        return positions

    def _part_with(self, events: Sequence[Event]) -> "History":
        part = History.__new__(History)
        own = ("requests", "_by_kind")
        vars(part).update({k: v for k, v in vars(self).items() if k not in own}, events=events, _entire=self.entire)
        return part

    @property
    def entire(self) -> "History":
        """The log of which this is a part, or itself."""
        return self._entire or self

    def parts(self) -> Iterator["History"]:
        """Every event, in parts that fit in memory. No request is split between two."""
        yield self

    def part(self, requests: Sequence[str]) -> "History":
        """The part that has these requests, as far as they occur. Only each one's own order is promised."""
        reqs = (self.requests[request] for request in requests if request in self.requests)
        return self._part_with([event for req in reqs for event in req.events])

    def derived(self, derive: Callable[["History"], Derived]) -> Derived:
        """Return `derive` of the entire log, computed once for all parts."""
        if derive not in self._derived:
            self._derived[derive] = derive(self._entire or self)
        found: Derived = self._derived[derive]
        return found

    def of(self, *kinds: str) -> Sequence[Event]:
        """The events of these kinds, in the log's order."""
        return list(map(self.events.__getitem__, sorted(chain(*(self._by_kind.get(k, ()) for k in kinds)))))

    def times(self) -> Iterable[float]:
        """The time of each event."""
        return (event["t_ms"] for event in self.events)

    def size_of(self, request: str) -> int:
        """How many events the request has."""
        return len(self.requests[request].events) if request in self.requests else 0

    def count_requests(self, *kinds: str) -> int:
        """How many requests have an event of these kinds."""
        return len({event["request"] for event in self.of(*kinds) if "request" in event})

    def has_events_of(self, other: "History") -> bool:
        """True only if both are known to have the same events."""
        return self.events is other.events

    def sees(self, *evidence: str) -> bool:
        """Whether the log shows each of `kind`, `kind.field`, `header.key`, `transfer.key` and `pools.key`.

        `lengths` and `prefixes` are what was asked for and what prompts share, which the header or arrivals can show.
        """
        return all(map(self._sees, evidence))

    def lack(self, evidence: Iterable[str]) -> str | None:
        """Describe the first of these that the log does not show."""
        for need in evidence:
            if need in _FROM_ARRIVALS:
                if not self.specified and (lack := self.lack(_FROM_ARRIVALS[need])):
                    return lack
            elif not self._sees(need):
                kind = need.partition(".")[0]
                return f"no {need if kind in ('header', 'pools', 'transfer') or self._sees(kind) else kind}"
        return None

    def _sees(self, evidence: str) -> bool:
        if evidence in _FROM_ARRIVALS:
            return self.lack([evidence]) is None
        where, _, name = evidence.partition(".")
        if where == "header":
            return name in self.header
        if where == "transfer":
            return name in self.transfer
        if where == "pools":
            return bool(self.pools) and all(name in pool for pool in self.pools.values())
        return where in self.observes and (not name or name in self.observes[where])

    def lengths(self, req: RequestHistory) -> tuple[int | None, int | None]:
        """Return the requested prompt and output lengths, from the spec or else from the log."""
        prompt = req.value("arrived", "input_length")
        if not self.specified:
            return prompt, req.value("arrived", "requested_output_length")
        asked = self.asked.get(req.id, {})
        if req.id not in self.extending:
            prompt = asked.get("input_length")
        return prompt, asked.get("output_length")

    def beyond_context(self, req: RequestHistory) -> bool:
        """Whether a server may refuse the request, or cut its output, for its `max_model_len`. Real ones do either."""
        limit = self.setting(self.last_pool, "max_model_len") if self.server else None
        tokens = sum(length or 0 for length in self.lengths(req))
        return limit is not None and tokens > limit - self.server.get("reserved_tokens", 0)

    def setting(self, pool: str | None, name: str) -> Any:
        """A pool's entry in the header, or None."""
        return self.pools[pool].get(name) if pool in self.pools else None

    def quirks(self, pool: str | None) -> Quirks:
        """Return what a pool's rule set is excused."""
        return self._quirks.get(pool) or quirks_of({})

    def lost(self, event: Event | None, until_ms: float = inf) -> bool:
        """Whether the event's worker died at its time or later, and so lost the request's state."""
        loss = self.loss_of(event)
        return loss is not None and loss["t_ms"] <= until_ms

    def loss_of(self, event: Event | None) -> Event | None:
        """Return the first death of the event's worker at its time or later."""
        for loss in self.derived(_losses):
            if event and worker_of(loss) == worker_of(event) and event["t_ms"] <= loss["t_ms"]:
                return loss
        return None

    def faults_of(self, req: RequestHistory) -> list[dict[str, Any]]:
        """Return the faults that may have hit a request: as the header plans them, or else only their kinds."""
        fired = [event.get("fault") for event in req.events if event["kind"] == "fault"]
        planned = self.faults.get(req.id) or [{"kind": kind} for kind in fired]
        return [fault for fault in planned if fault["kind"] in fired or not self.sees("fault.fault")]

    def delay_of(self, req: RequestHistory, message: str) -> float:
        """Return by how much a fault may delay one of a request's messages. Infinite if it may be dropped."""
        faults = (fault for fault in self.faults_of(req) if fault.get("message", message) == message)
        delays = (fault.get("delay_ms", inf) for fault in faults if fault["kind"] in ("delay", "drop"))
        return float(max(delays, default=0.0))

    def injected_transfer_delay(self, req: RequestHistory) -> float:
        """Return how long a fault holds back the end of the request's transfer."""
        return float(sum(fault.get("delay_ms", 0.0) for fault in self.faults_of(req) if fault.get("message") == "kv"))

    @property
    def shares_links(self) -> bool:
        """Whether transfers slow each other down. Those that take the fallback's time never do."""
        return all(map(self.transfer.get, ("shared_links", "bytes_per_token", "bandwidth_gb_s")))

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


def paired_parts(a: History, b: History) -> Iterator[tuple[History, History]]:
    """Yield every request of either log, in pairs of parts that have the same requests."""
    if a.in_memory and b.in_memory:
        yield a, b
        return
    requests = chain(a.requests, (request for request in b.requests if request not in a.requests))
    for batch in in_batches(requests, lambda request: max(a.size_of(request), b.size_of(request))):
        ours = a.part(batch)
        yield ours, b._part_with(ours.events) if b.has_events_of(a) else b.part(batch)


def history_of(log: EventLog | History) -> History:
    return log if isinstance(log, History) else History(log)


def _losses(history: History) -> list[Event]:
    return list(history.of("worker_lost"))
