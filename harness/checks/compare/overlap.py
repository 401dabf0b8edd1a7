"""Which batching-dependent facts two runs must agree on although one of them raced.

Requests influence each other only through a worker that they share: by being on it at the same time, or by what they
leave in its cache. So each request's *visit* to a worker is judged on both sides, by its neighbours there.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf
from operator import attrgetter
from sys import intern

from harness.checks.compare.round_robin import batches, in_turn
from harness.checks.history import History, RequestHistory, Worker, worker_of
from harness.events.log import Event

Place = tuple[str, str | None]
"""A request and a pool."""


@dataclass(slots=True, eq=False)
class _WorkerInterval:
    """A request's time on one worker, from its first admission or acceptance until it has left."""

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
    """The prompt blocks that the cache must have had, however passes were batched; None if that is open."""

    @property
    def place(self) -> Place:
        return self.request, self.worker[0]


class RaceFreeFacts:
    """The facts that no race, on either side, could have changed. Each set holds places."""

    def __init__(self, a: History, b: History) -> None:
        self.worker = _same_turn(a, b)
        """The choice of worker."""
        self.everything: set[Place] = set()
        """All facts: the worker has served the same requests on both sides so far, one at a time."""
        self.schedule: set[Place] = set()
        """Preemptions and readmissions: the request had its worker to itself."""
        self.hits: set[Place] = set()
        """The first admission's reuse, the missing tokens and the prompt blocks stored."""
        self.workers: dict[Worker, tuple[float, float]] = {}
        """For each worker, the time on each side before which everything on it is settled."""

        visits_a = _by_worker(a)
        visits_b = visits_a if b.has_events_of(a) and b.observes == a.observes else _by_worker(b)
        for worker in visits_a.keys() | visits_b.keys():
            self._follow(worker, visits_a.get(worker, []), visits_b.get(worker, []))
        twins = {v.place: v for visits in visits_b.values() for v in visits if v.alone or v.hits is not None}
        for visit in (visit for visits in visits_a.values() for visit in visits):
            twin = twins.get(visit.place)
            if twin is None:
                continue
            alone = visit.alone and twin.alone
            if alone:
                self.schedule.add(visit.place)
            by_chunk = visit.worker[0] != "decode" and a.quirks(visit.worker[0]).matches_first_chunk_only
            if visit.hits is not None and visit.hits == twin.hits and (alone or not visit.hits or not by_chunk):
                self.hits.add(visit.place)
        self.hits |= self.everything

    def forget(self, requests: set[str], from_ms: tuple[float, float]) -> None:
        """Some other race, from this time on each side, leaves open where these requests ran and what they found."""
        for places in (self.worker, self.everything, self.hits):
            places -= {place for place in places if place[0] in requests}
        for worker, (a_ms, b_ms) in self.workers.items():
            self.workers[worker] = min(a_ms, from_ms[0]), min(b_ms, from_ms[1])

    def _follow(self, worker: Worker, ours: list[_WorkerInterval], theirs: list[_WorkerInterval]) -> None:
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


def _same_turn(a: History, b: History) -> set[Place]:
    """Placements that had the same turn in their pool on both sides, or only one worker to choose from.

    A router has no turns. Where it chose alike, as it does in a pinned run, all that follows must be on that worker.
    """
    only_one = {name for name, pool in a.pools.items() if pool.get("workers") == pool.get("dp_size") == 1}
    only_one -= {event.get("pool") for side in (a, b) for event in side.of("worker_ready")}
    settled = {_place(event) for event in a.of("placed") if event.get("pool") in only_one} if only_one else set()
    settled.update(
        _place(ours[0])
        for ours, theirs in batches(a, b)
        if len(ours) == 1 and ours[0]["request"] == theirs[0]["request"]
    )
    if not in_turn(a, b):
        chosen = {(*_place(event), event.get("worker")) for event in b.of("placed")}
        settled.update(_place(e) for e in a.of("placed") if (*_place(e), e.get("worker")) in chosen)
    return settled


def _place(event: Event) -> Place:
    return intern(event["request"]), event.get("pool")


def _by_worker(history: History) -> dict[Worker, list[_WorkerInterval]]:
    """Each worker's visits, in order of their start."""
    by_worker = defaultdict(list)
    workers: dict[Worker, Worker] = {}
    for visit in chain.from_iterable(map(_visits_of, history.stories.values())):
        visit.worker = workers.setdefault(visit.worker, visit.worker)
        by_worker[visit.worker].append(visit)
    evictions: dict[Worker, dict[int, float]] = defaultdict(dict)
    for event in reversed(history.of("kv_removed")):
        evictions[worker_of(event)].update(dict.fromkeys(event.get("blocks", ()), event["t_ms"]))
    for worker, visits in by_worker.items():
        visits.sort(key=attrgetter("from_ms"))
        _mark_overlaps(visits)
        if history.sees("arrived.blocks") and worker not in map(worker_of, history.of("worker_lost")):
            _count_hits(visits, evictions[worker] if history.sees("kv_removed.blocks", "kv_removed.worker") else None)
        for visit in visits:
            visit.prompt = visit.stored = ()
    return by_worker


def _visits_of(story: RequestHistory) -> list[_WorkerInterval]:
    visits: dict[str | None, _WorkerInterval] = {}
    stored: dict[str | None, list[int]] = {}
    prompt = story.value("arrived", "blocks") or ()
    for event in story.events:
        kind, pool = event["kind"], event.get("pool")
        if pool not in visits and kind in ("admitted", "destination_accepted", "destination_reserved"):
            visits[pool] = _WorkerInterval(
                intern(story.id), worker_of(event), event["t_ms"], event["t_ms"], story.completed, prompt
            )
        if pool in visits and ("pool" in event or kind == "admitted"):
            visits[pool].until_ms = event["t_ms"]
            if kind == "kv_stored":
                visits[pool].stored = blocks = stored.setdefault(pool, [])
                blocks += event.get("blocks", ())
    end_ms = story.value("terminal", "t_ms")
    for pool, visit in visits.items():
        if pool != "prefill" or story.positions.keys().isdisjoint(("source_released", "source_canceled")):
            visit.until_ms = max(visit.until_ms, inf if end_ms is None else end_ms)
    return list(visits.values())


def _mark_overlaps(visits: list[_WorkerInterval]) -> None:
    """A visit may begin at the instant at which another ends, but two that begin together overlap."""
    longest = previous = None
    for visit in visits:
        if longest and visit.from_ms < longest.until_ms:
            visit.alone = longest.alone = False
        if previous and visit.from_ms == previous.from_ms:
            visit.alone = previous.alone = False
        if not longest or visit.until_ms > longest.until_ms:
            longest = visit
        previous = visit


def _count_hits(visits: list[_WorkerInterval], first_evicted_ms: dict[int, float] | None) -> None:
    """Hits are beyond doubt if finished requests left a prefix that was not evicted, and nobody brought more of it."""
    left_ms: dict[int, float] = {}
    for visit in sorted(visits, key=attrgetter("until_ms"), reverse=True):
        if visit.completed and visit.from_ms < visit.until_ms:
            left_ms.update(dict.fromkeys(visit.prompt, visit.until_ms))
    frontier = {}
    for visit in visits:
        absent = (index for index, block in enumerate(visit.prompt) if left_ms.get(block, inf) > visit.from_ms)
        prefix = visit.prompt[: next(absent, None)]
        if prefix and (first_evicted_ms is None or min(first_evicted_ms.get(b, inf) for b in prefix) <= visit.until_ms):
            continue
        visit.hits = len(prefix)
        if visit.hits < len(visit.prompt):
            frontier[visit] = visit.prompt[visit.hits]
    wanted = set(frontier.values())
    bringers = defaultdict(list)
    for visit in visits:
        for block in wanted.intersection(chain(visit.prompt, visit.stored)):
            bringers[block].append(visit)
    for visit, block in frontier.items():
        if any(other is not visit and other.from_ms <= visit.until_ms for other in bringers[block][:2]):
            visit.hits = None
