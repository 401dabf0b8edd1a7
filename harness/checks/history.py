"""A log, indexed once, so that each rule reads only the events that concern it."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property
from itertools import accumulate, islice, repeat
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

from harness.checks.requests import RequestHistory as RequestHistory
from harness.checks.requests import by_kind, by_request
from harness.events.log import FIELDS, WITHOUT_REQUEST, Event, EventLog, Header, Observation, carried, declared
from harness.events.quirks import Quirks, quirks_of

if TYPE_CHECKING:
    from harness.events.spool import Spool

TOLERANCE_MS = 1e-6
PART_BYTES = 300_000
"""Of a part's lines."""
_EVENT_BYTES = 100
_SIZED_AT_ONCE = 4096

Derived = TypeVar("Derived")
Gatherer = Callable[["History"], Iterable[Any]]
"""Takes from a part the little that is needed later."""

Worker = tuple[str | None, int | None]
"""A pool, and a scheduler's number in it. Either is None if the target does not observe it."""

HANDOFF_KINDS = frozenset(k for k in FIELDS if k.startswith(("source_", "destination_", "transfer_", "handoff_")))
ALARMS = frozenset({"stalled", "wrong_kv", "wrong_token", "leak"})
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


class History:
    """One log, by request and by kind, with what its header says about the set-up.

    It may also be a *part* of a long log: the events of some requests, with the header and the evidence of the whole.
    """

    def __init__(self, log: EventLog) -> None:
        """This loads a log that is on disk. `history_of` does not."""
        self.events: Sequence[Event] = log.events if isinstance(log.events, list) else list(log.events)
        self._describe(log.header, carried(self.events))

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
        self._seen: dict[tuple[str, ...], bool] = {}

    @cached_property
    def requests(self) -> Mapping[str, RequestHistory]:
        return by_request(self.events)

    @cached_property
    def _by_kind(self) -> dict[str, list[Event]]:
        return by_kind(self.events, self.carried)

    def _part_with(self, events: Sequence[Event]) -> "History":
        part = History.__new__(History)
        own = ("requests", "_by_kind")
        vars(part).update({k: v for k, v in vars(self).items() if k not in own}, events=events, _entire=self.entire)
        return part

    def _part_like(self, other: "History") -> "History":
        """The part that has the events of another log's part, and so can share its indexes."""
        part = self._part_with(other.events)
        part.requests, part._by_kind = other.requests, other._by_kind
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

    def parts_without_requests(self) -> Iterator["History"]:
        yield self._part_with(self.of(*WITHOUT_REQUEST))

    def events_of(self, request: str) -> list[Event]:
        req = self.requests.get(request)
        return req.events if req else []

    def sizes(self, requests: Sequence[str]) -> list[int]:
        """About how many bytes each request's lines have; 0 if it does not occur."""
        return [len(self.events_of(request)) * _EVENT_BYTES for request in requests]

    def derived(self, derive: Callable[["History"], Derived]) -> Derived:
        """Return `derive` of the entire log, computed once for all parts."""
        if derive not in self._derived:
            self._derived[derive] = derive(self._entire or self)
        found: Derived = self._derived[derive]
        return found

    def gathered(self, gather: Gatherer) -> list[Any]:
        """Return what `gather` takes from all parts. That reads the log again, unless `keep` has been given it."""
        if gather not in self._derived:
            self.keep(gather, [item for part in self.entire.parts() for item in gather(part)])
        found: list[Any] = self._derived[gather]
        return found

    def keep(self, gather: Gatherer, items: list[Any]) -> None:
        self._derived[gather] = items

    def of(self, *kinds: str) -> Sequence[Event]:
        """The events of these kinds, in order."""
        groups = [group for kind in kinds if (group := self._by_kind.get(kind))]
        if len(groups) > 1:
            return [event for event in self.events if event["kind"] in kinds]
        return groups[0] if groups else []

    def times(self) -> Iterable[float]:
        """The time of each event."""
        return [event["t_ms"] for event in self.events]

    def count_requests(self, kind: str) -> int:
        """How many requests have an event of this kind."""
        return len({event["request"] for event in self.of(kind)})

    def has_events_of(self, other: "History") -> bool:
        """True only if both are known to have the same events."""
        return self.events is other.events

    def sees(self, *evidence: str) -> bool:
        """Whether the log shows each of `kind`, `kind.field`, `header.key`, `transfer.key` and `pools.key`.

        `lengths` and `prefixes` are what was asked for and what prompts share, which the header or arrivals can show.
        """
        if evidence not in self._seen:
            self._seen[evidence] = all(map(self._sees, evidence))
        return self._seen[evidence]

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
        if not self.specified:
            arrival = req.first("arrived")
            return (arrival.get("input_length"), arrival.get("requested_output_length")) if arrival else (None, None)
        asked = self.asked.get(req.id, {})
        prompt = req.value("arrived", "input_length") if req.id in self.extending else asked.get("input_length")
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
        if "fault" not in req.positions and req.id not in self.faults:
            return []
        fired = [event.get("fault") for event in req.events if event["kind"] == "fault"]
        planned = self.faults.get(req.id) or [{"kind": kind} for kind in fired]
        return [fault for fault in planned if fault["kind"] in fired or not self.sees("fault.fault")]

    def delay_of(self, req: RequestHistory, message: str) -> float:
        """Return by how much a fault may delay one of a request's messages. Infinite if it may be dropped."""
        longest_ms = 0.0
        for fault in self.faults_of(req):
            if fault["kind"] in ("delay", "drop") and fault.get("message", message) == message:
                longest_ms = max(longest_ms, fault.get("delay_ms", inf))
        return longest_ms

    def injected_transfer_delay(self, req: RequestHistory) -> float:
        """Return how long a fault holds back the end of the request's transfer."""
        faults = self.faults_of(req)
        return sum(fault.get("delay_ms", 0.0) for fault in faults if fault.get("message") == "kv") if faults else 0.0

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


class _StoredHistory(History):
    """A log on disk. It answers as any history does, but decodes events anew for each use: work on its `parts`."""

    def __init__(self, header: Header, spool: "Spool") -> None:
        self._describe(header, spool.carried)
        self.events = self.spool = spool
        self.requests = _StoredRequests(self, spool)

    def parts(self) -> Iterator[History]:
        yield from map(self.part, _in_batches(self.requests, self))
        yield from self.parts_without_requests()

    def part(self, requests: Sequence[str]) -> History:
        return self._part_with(self.spool.events_of(requests))

    def parts_without_requests(self) -> Iterator[History]:
        return map(self._part_with, self.spool.of_kinds(WITHOUT_REQUEST).pieces())

    def sizes(self, requests: Sequence[str]) -> list[int]:
        return self.spool.sizes(requests)

    def of(self, *kinds: str) -> Sequence[Event]:
        return self.spool.of_kinds(kinds)

    def times(self) -> Iterable[float]:
        return self.spool.times()


class _StoredRequests(Mapping[str, RequestHistory]):
    def __init__(self, history: History, spool: "Spool") -> None:
        self.history, self._spool = history, spool

    def __len__(self) -> int:
        return self._spool.request_count

    def __iter__(self) -> Iterator[str]:
        return self._spool.requests()

    def __contains__(self, request: object) -> bool:
        return isinstance(request, str) and self._spool.sizes([request]) != [0]

    def __getitem__(self, request: str) -> RequestHistory:
        return by_request(self._spool.events_of([request]))[request]

    def values(self) -> ValuesView[RequestHistory]:
        return _PartByPart(self)


class _PartByPart(ValuesView[RequestHistory]):
    _mapping: _StoredRequests

    def __iter__(self) -> Iterator[RequestHistory]:
        return (req for part in self._mapping.history.parts() for req in part.requests.values())


def history_of(log: EventLog | History) -> History:
    if isinstance(log, History):
        return log
    if not isinstance(log.events, list):
        from harness.events.spool import Spool

        if isinstance(log.events, Spool):
            return _StoredHistory(log.header, log.events)
    return History(log)


Pair = tuple[list[str], History, History]
"""Some requests, and the part of each of two logs that has them."""


def paired_parts(a: History, b: History) -> Iterator[Pair]:
    """Yield every event of both logs. The requests come in the order of `all_requests`."""
    yield from in_pairs(all_requests(a, b), a, b)
    if _on_disk(a, b):
        yield from (([], part, b._part_with([])) for part in a.parts_without_requests())
        yield from (([], a._part_with([]), part) for part in b.parts_without_requests())


def in_pairs(requests: Iterable[str], a: History, b: History) -> Iterator[Pair]:
    """Yield parts that have at least these requests."""
    if not _on_disk(a, b):
        yield list(requests), a, b
        return
    for batch in _in_batches(requests, a, b):
        ours = a.part(batch)
        yield batch, ours, b._part_like(ours) if b.has_events_of(a) else b.part(batch)


def all_requests(a: History, b: History) -> Iterator[str]:
    """Yield the requests of the first log in their order, and then those that only the second has."""
    yield from a.requests
    if not (isinstance(a, _StoredHistory) and isinstance(b, _StoredHistory) and a.spool.has_requests_of(b.spool)):
        yield from (request for request, size in _with_sizes(b.requests, a) if not size)


def common_requests(a: History, b: History) -> Iterator[str]:
    return (request for request, size in _with_sizes(a.requests, b) if size)


def _on_disk(*sides: History) -> bool:
    return any(isinstance(side, _StoredHistory) for side in sides)


def _with_sizes(requests: Iterable[str], history: History) -> Iterator[tuple[str, int]]:
    requests = iter(requests)
    while some := list(islice(requests, _SIZED_AT_ONCE)):
        yield from zip(some, history.sizes(some), strict=True)


def _in_batches(requests: Iterable[str], a: History, b: History | None = None) -> Iterator[list[str]]:
    """Yield the requests in order, cut wherever they have enough events for a part."""
    requests = iter(requests)
    while some := list(islice(requests, _SIZED_AT_ONCE)):
        sizes = zip(a.sizes(some), repeat(0) if b is None else b.sizes(some), strict=False)
        larger = [one if one > other else other for one, other in sizes]
        sums, start = [0, *accumulate(larger)], 0
        while start < len(some):
            end = bisect_left(sums, sums[start] + PART_BYTES, start)
            yield some[start:end]
            start = end


def _losses(history: History) -> list[Event]:
    return list(history.of("worker_lost"))
