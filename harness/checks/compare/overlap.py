"""Which batching-dependent facts two runs must agree on although one of them raced.

Requests influence each other only through a worker that they share: by being on it at the same time, or by what they
leave in its cache. So each request's interval on a worker is set against the other intervals there. A fact is compared
if its condition holds in both runs:

- Preemptions and readmissions: the request had its worker to itself.
- Cache hits (reuse at the first admission, missing tokens, the size of a `destination_missing` transfer, stored prompt
  blocks): the cached prefix is certain. That is, finished requests left it on the worker, none of it was evicted, and
  no overlapping request could have extended it. A prompt that shares nothing always qualifies. This needs
  `capture.blocks`.
- All of those, evictions and stored output blocks: the worker has so far served the same requests, one at a time.
- The request's worker: the pool has only one, or the request had the same turn in the round robin while no other was
  being placed, or a router chose alike, as it does in a pinned run.

A run in lockstep has no races, so all of these are compared, however its requests overlap.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf
from operator import attrgetter
from sys import intern

from harness.checks.compare.round_robin import batches, is_round_robin
from harness.checks.history import History, RequestHistory, Worker, worker_of
from harness.events.log import Event

RequestInPool = tuple[str, str | None]
"""A request and a pool."""


@dataclass(slots=True, eq=False)
class _WorkerInterval:
    """A request's time on one worker, from when it can first change anything there until it has left."""

    request: str
    worker: Worker
    from_ms: float
    until_ms: float
    completed: bool
    prompt: Sequence[int]
    stored: Sequence[int] = ()
    """This and the prompt are dropped once `hits` is known."""
    alone: bool = True
    hits: int | None = None
    """The prompt blocks that the cache must have had, however passes were batched; None if a race decides."""

    @property
    def place(self) -> RequestInPool:
        return self.request, self.worker[0]


class RaceFreeFacts:
    """The facts that no race, on either side, could have changed. Each set holds requests with their pool."""

    def __init__(self, a: History, b: History) -> None:
        self.worker = _same_worker(a, b)
        """The choice of worker."""
        self.everything: set[RequestInPool] = set()
        """All facts: the worker has served the same requests on both sides so far, one at a time."""
        self.schedule: set[RequestInPool] = set()
        """Preemptions and readmissions: the request had its worker to itself."""
        self.hits: set[RequestInPool] = set()
        """The first admission's reuse, the missing tokens and the prompt blocks stored."""
        self.workers: dict[Worker, tuple[float, float]] = {}
        """For each worker, the time on each side before which everything on it is race-free."""

        if in_lockstep(a, b):
            self._add_all(a, b)
            return
        intervals_a = _by_worker(a)
        intervals_b = intervals_a if b.has_events_of(a) and b.observes == a.observes else _by_worker(b)
        for worker in intervals_a.keys() | intervals_b.keys():
            self._add_common_start(worker, intervals_a.get(worker, []), intervals_b.get(worker, []))
        in_b = {v.place: v for intervals in intervals_b.values() for v in intervals if v.alone or v.hits is not None}
        for interval in (interval for intervals in intervals_a.values() for interval in intervals):
            other = in_b.get(interval.place)
            if other is None:
                continue
            alone = interval.alone and other.alone
            if alone:
                self.schedule.add(interval.place)
            by_chunk = interval.worker[0] != "decode" and a.quirks(interval.worker[0]).matches_first_chunk_only
            if (
                interval.hits is not None
                and interval.hits == other.hits
                and (alone or not interval.hits or not by_chunk)
            ):
                self.hits.add(interval.place)
        self.hits |= self.everything

    def _add_all(self, *sides: History) -> None:
        for event in chain.from_iterable(side.of("placed") for side in sides):
            self.everything.add(_place(event))
            self.workers[worker_of(event)] = inf, inf
        self.worker = self.schedule = self.hits = self.everything

    def forget(self, requests: set[str], from_ms: tuple[float, float]) -> None:
        """Withdraw these requests' workers and hits, and every worker's facts from this time on each side."""
        for places in (self.worker, self.everything, self.hits):
            places -= {place for place in places if place[0] in requests}
        for worker, (a_ms, b_ms) in self.workers.items():
            self.workers[worker] = min(a_ms, from_ms[0]), min(b_ms, from_ms[1])

    def _add_common_start(self, worker: Worker, ours: list[_WorkerInterval], theirs: list[_WorkerInterval]) -> None:
        count = 0
        for one, other in zip(ours, theirs, strict=False):
            if one.place != other.place or not (one.alone and other.alone):
                break
            self.everything.add(one.place)
            count += 1
        self.workers[worker] = (
            ours[count].from_ms if count < len(ours) else inf,
            theirs[count].from_ms if count < len(theirs) else inf,
        )


def in_lockstep(a: History, b: History) -> bool:
    """Whether a real clock was held to the model's order of steps, so that it batches as a virtual one does."""
    return a.race_free and b.race_free and not (a.virtual and b.virtual)


def _same_worker(a: History, b: History) -> set[RequestInPool]:
    """Find the placements that had the same turn in their pool on both sides, or only one worker to choose from.

    A router has no turns. Where it chose alike, as it does in a pinned run, all that follows must be on that worker.
    """
    only_one = {name for name, pool in a.pools.items() if pool.get("workers") == pool.get("dp_size") == 1}
    only_one -= {event.get("pool") for side in (a, b) for event in side.of("worker_ready")}
    race_free = {_place(event) for event in a.of("placed") if event.get("pool") in only_one} if only_one else set()
    race_free.update(
        _place(ours[0])
        for ours, theirs in batches(a, b)
        if len(ours) == 1 and ours[0]["request"] == theirs[0]["request"]
    )
    if not is_round_robin(a, b):
        chosen = {(*_place(event), event.get("worker")) for event in b.of("placed")}
        race_free.update(_place(e) for e in a.of("placed") if (*_place(e), e.get("worker")) in chosen)
    return race_free


def _place(event: Event) -> RequestInPool:
    return intern(event["request"]), event.get("pool")


def _by_worker(history: History) -> dict[Worker, list[_WorkerInterval]]:
    """Return each worker's intervals, in order of their start."""
    by_worker = defaultdict(list)
    workers: dict[Worker, Worker] = {}
    for interval in (interval for req in history.requests.values() for interval in _intervals_of(history, req)):
        interval.worker = workers.setdefault(interval.worker, interval.worker)
        by_worker[interval.worker].append(interval)
    evictions: dict[Worker, dict[int, float]] = defaultdict(dict)
    for event in reversed(history.of("kv_removed")):
        evictions[worker_of(event)].update(dict.fromkeys(event.get("blocks", ()), event["t_ms"]))
    for worker, intervals in by_worker.items():
        intervals.sort(key=attrgetter("from_ms"))
        _mark_overlaps(intervals)
        if history.sees("arrived.blocks") and worker not in map(worker_of, history.of("worker_lost")):
            _count_hits(
                intervals, evictions[worker] if history.sees("kv_removed.blocks", "kv_removed.worker") else None
            )
        for interval in intervals:
            interval.prompt = interval.stored = ()
    return by_worker


def _intervals_of(history: History, req: RequestHistory) -> list[_WorkerInterval]:
    intervals: dict[str | None, _WorkerInterval] = {}
    stored: dict[str | None, list[int]] = {}
    prompt = req.value("arrived", "blocks") or ()
    for event in req.events:
        kind, pool = event["kind"], event.get("pool")
        if pool not in intervals and (
            kind in ("admitted", "destination_accepted", "destination_reserved")
            or (kind == "placed" and history.quirks(pool).waiting_touches_cache)
        ):
            intervals[pool] = _WorkerInterval(
                intern(req.id), worker_of(event), event["t_ms"], event["t_ms"], req.completed, prompt
            )
        if pool in intervals and ("pool" in event or kind == "admitted"):
            intervals[pool].until_ms = event["t_ms"]
            if kind == "kv_stored":
                intervals[pool].stored = blocks = stored.setdefault(pool, [])
                blocks += event.get("blocks", ())
    end_ms = req.value("terminal", "t_ms")
    for pool, interval in intervals.items():
        if pool != "prefill" or req.positions.keys().isdisjoint(("source_released", "source_canceled")):
            interval.until_ms = max(interval.until_ms, inf if end_ms is None else end_ms)
    return list(intervals.values())


def _mark_overlaps(intervals: list[_WorkerInterval]) -> None:
    """Clear `alone` on overlapping intervals. One may begin as another ends, but two that begin together overlap."""
    longest = previous = None
    for interval in intervals:
        if longest and interval.from_ms < longest.until_ms:
            interval.alone = longest.alone = False
        if previous and interval.from_ms == previous.from_ms:
            interval.alone = previous.alone = False
        if not longest or interval.until_ms > longest.until_ms:
            longest = interval
        previous = interval


def _count_hits(intervals: list[_WorkerInterval], first_evicted_ms: dict[int, float] | None) -> None:
    """Set `hits` where finished requests left a prefix that was not evicted, and no other request could extend it."""
    left_ms: dict[int, float] = {}
    for interval in sorted(intervals, key=attrgetter("until_ms"), reverse=True):
        if interval.completed and interval.from_ms < interval.until_ms:
            left_ms.update(dict.fromkeys(interval.prompt, interval.until_ms))
    frontier = {}
    for interval in intervals:
        absent = (index for index, block in enumerate(interval.prompt) if left_ms.get(block, inf) > interval.from_ms)
        prefix = interval.prompt[: next(absent, None)]
        if prefix and (
            first_evicted_ms is None or min(first_evicted_ms.get(b, inf) for b in prefix) <= interval.until_ms
        ):
            continue
        interval.hits = len(prefix)
        if interval.hits < len(interval.prompt):
            frontier[interval] = interval.prompt[interval.hits]
    wanted = set(frontier.values())
    computed_by = defaultdict(list)
    for interval in intervals:
        for block in wanted.intersection(chain(interval.prompt, interval.stored)):
            computed_by[block].append(interval)
    for interval, block in frontier.items():
        if any(other is not interval and other.from_ms <= interval.until_ms for other in computed_by[block][:2]):
            interval.hits = None
