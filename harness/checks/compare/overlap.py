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

from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from itertools import chain, repeat
from math import inf
from operator import attrgetter
from typing import Final

from harness.checks.compare.round_robin import Turns, is_round_robin
from harness.checks.history import History, Pair, RequestHistory, Worker, worker_of

RequestInPool = tuple[str, str | None]
"""A request and a pool."""

_WORKER: Final = 1
_EVERYTHING: Final = 2
_SCHEDULE: Final = 4
_HITS: Final = 8
_ALL: Final = _WORKER | _EVERYTHING | _SCHEDULE | _HITS
_BEGIN_INTERVALS: Final = frozenset({"admitted", "destination_accepted", "destination_reserved"})


class _WorkerInterval:
    """A request's time on one worker, from when it can first change anything there until it has left."""

    __slots__ = ("alone", "completed", "from_ms", "hits", "prompt", "request", "stored", "until_ms")

    def __init__(
        self,
        request: int,
        from_ms: float,
        until_ms: float,
        completed: bool,
        prompt: Sequence[int],
        stored: Sequence[int],
    ) -> None:
        self.request, self.from_ms, self.until_ms, self.completed = request, from_ms, until_ms, completed
        self.prompt, self.stored = prompt, stored
        self.alone = True
        self.hits: int | None = None
        """The prompt blocks that the cache must have had, however passes were batched; None if a race decides."""


class _Intervals:
    """Those of one worker, by column: as objects, a long log's would not fit in memory."""

    def __init__(self) -> None:
        self._requests, self._times, self._completed = array("I"), array("d"), bytearray()
        self._blocks: dict[int, tuple[Sequence[int], Sequence[int]]] = {}

    def extend(self, some: list[_WorkerInterval]) -> None:
        self._requests.fromlist([one.request for one in some])
        self._times.fromlist([t_ms for one in some for t_ms in [one.from_ms, one.until_ms]])
        self._completed += bytes([one.completed for one in some])
        self._blocks.update({one.request: (one.prompt, one.stored) for one in some if one.prompt or one.stored})

    def in_order(self) -> list[_WorkerInterval]:
        intervals = []
        for request, from_ms, until_ms, completed in zip(
            self._requests, self._times[::2], self._times[1::2], self._completed, strict=True
        ):
            prompt, stored = self._blocks.get(request, ((), ()))
            intervals.append(_WorkerInterval(request, from_ms, until_ms, bool(completed), prompt, stored))
        intervals.sort(key=attrgetter("from_ms"))
        return intervals


class RaceFreeFacts:
    """The facts that no race, on either side, could have changed.

    It takes all parts, is settled, and then gives the facts of a few requests at a time, in sets of each with its pool.
    """

    def __init__(self, a: History, b: History) -> None:
        self.worker: set[RequestInPool] = set()
        """The choice of worker."""
        self.everything: set[RequestInPool] = set()
        """All facts: the worker has served the same requests on both sides so far, one at a time."""
        self.schedule: set[RequestInPool] = set()
        """Preemptions and readmissions: the request had its worker to itself."""
        self.hits: set[RequestInPool] = set()
        """The first admission's reuse, the missing tokens and the prompt blocks stored."""
        self.workers: dict[Worker, tuple[float, float]] = {}
        """For each worker, the time on each side before which everything on it is race-free."""
        self.turns = Turns(a, b)

        self._sides = a, b
        self._intervals: tuple[dict[Worker, _Intervals], ...] = defaultdict(_Intervals), defaultdict(_Intervals)
        self._facts: dict[str | None, bytearray] = {pool: bytearray() for pool in ("agg", "prefill", "decode", None)}
        """For each pool and each request's number, the sum of its facts."""
        self._only_one: set[str | None] = {
            name for name, pool in a.pools.items() if pool.get("workers") == pool.get("dp_size") == 1
        }
        self._only_one -= {event.get("pool") for side in (a, b) for event in side.of("worker_ready")}

    def take(self, pair: Pair, first_number: int) -> None:
        requests, a, b = pair
        numbers = {request: number for number, request in enumerate(requests, first_number)}
        for facts in self._facts.values():
            facts += bytes(len(requests))
        self._note_same_workers(a, b, numbers)
        for side, part in enumerate((a, b)):
            if is_round_robin(a, b):
                self.turns.take(side, part, numbers)
            if in_lockstep(a, b):
                for event in part.of("placed"):
                    self._facts[event.get("pool")][numbers[event["request"]]] = _ALL
                    self.workers[worker_of(event)] = inf, inf
                continue
            found: dict[Worker, list[_WorkerInterval]] = defaultdict(list)
            touching = {pool for pool in self._facts if part.quirks(pool).waiting_touches_cache}
            for req in part.requests.values():
                _add_intervals(req, numbers[req.id], touching, found)
            for worker, some in found.items():
                self._intervals[side][worker].extend(some)

    def _note_same_workers(self, a: History, b: History, numbers: dict[str, int]) -> None:
        """A pool may have one worker only. A router has no turns, but may choose alike, as it does in a pinned run."""
        chosen = set() if is_round_robin(a, b) else {(event["request"], worker_of(event)) for event in b.of("placed")}
        for event in a.of("placed") if chosen or self._only_one else ():
            if event.get("pool") in self._only_one or (event["request"], worker_of(event)) in chosen:
                self._facts[event.get("pool")][numbers[event["request"]]] |= _WORKER

    def settle(self, from_ms: tuple[float, float]) -> None:
        """From this time on each side, a fault leaves nothing on any worker race-free."""
        self.turns.settle()
        for pool, number in self.turns.alone():
            self._facts[pool][number] |= _WORKER
        for pool, facts in self._facts.items():
            if workers := [worker for worker in self._intervals[0] | self._intervals[1] if worker[0] == pool]:
                self._settle_pool(workers, facts)
        for worker, (a_ms, b_ms) in self.workers.items():
            self.workers[worker] = min(a_ms, from_ms[0]), min(b_ms, from_ms[1])

    def _settle_pool(self, workers: list[Worker], facts: bytearray) -> None:
        alone, hits = [bytearray(len(facts)) for _ in self._sides], [array("i", [-1]) * len(facts) for _ in self._sides]
        for worker in workers:
            sides = [
                _judged(history, worker, intervals.pop(worker, _Intervals()))
                for history, intervals in zip(self._sides, self._intervals, strict=True)
            ]
            self._add_common_start(worker, sides[0], sides[1], facts)
            for own_alone, own_hits, own in zip(alone, hits, sides, strict=True):
                for one in own:
                    own_alone[one.request], own_hits[one.request] = one.alone, -1 if one.hits is None else one.hits
        pool = workers[0][0]
        by_chunk = pool != "decode" and self._sides[0].quirks(pool).matches_first_chunk_only
        for number, (a_alone, b_alone, a_hits, b_hits) in enumerate(zip(*alone, *hits, strict=True)):
            if a_alone and b_alone:
                facts[number] |= _SCHEDULE
            if a_hits == b_hits >= 0 and ((a_alone and b_alone) or not a_hits or not by_chunk):
                facts[number] |= _HITS

    def _add_common_start(
        self, worker: Worker, ours: list[_WorkerInterval], theirs: list[_WorkerInterval], facts: bytearray
    ) -> None:
        count = 0
        for one, other in zip(ours, theirs, strict=False):
            if one.request != other.request or not (one.alone and other.alone):
                break
            facts[one.request] |= _EVERYTHING | _HITS
            count += 1
        self.workers[worker] = (
            ours[count].from_ms if count < len(ours) else inf,
            theirs[count].from_ms if count < len(theirs) else inf,
        )

    def columns(self) -> list[bytearray]:
        """Two requests have the same facts if each column is the same at their numbers."""
        return list(self._facts.values())

    def focus(self, numbers: dict[str, int], unsettled: Container[str]) -> None:
        """Fill the sets for these requests. Of an unsettled one, only the schedule can be race-free."""
        sets = {_WORKER: self.worker, _EVERYTHING: self.everything, _SCHEDULE: self.schedule, _HITS: self.hits}
        for places in sets.values():
            places.clear()
        for request, number in numbers.items():
            for pool, facts in self._facts.items():
                if own := facts[number] & _SCHEDULE if request in unsettled else facts[number]:
                    for fact, places in sets.items():
                        if own & fact:
                            places.add((request, pool))


def in_lockstep(a: History, b: History) -> bool:
    """Whether a real clock was held to the model's order of steps, so that it batches as a virtual one does."""
    return a.race_free and b.race_free and not (a.virtual and b.virtual)


def _judged(history: History, worker: Worker, kept: _Intervals) -> list[_WorkerInterval]:
    """Return a worker's intervals in order of their start, with `alone` and `hits`."""
    intervals = kept.in_order()
    _mark_overlaps(intervals)
    if history.sees("arrived.blocks") and worker not in map(worker_of, history.of("worker_lost")):
        shows_evictions = history.sees("kv_removed.blocks", "kv_removed.worker")
        _count_hits(intervals, (lambda: history.derived(_first_evictions)[worker]) if shows_evictions else None)
    return intervals


def _first_evictions(history: History) -> dict[Worker, dict[int, float]]:
    evictions: dict[Worker, dict[int, float]] = defaultdict(dict)
    for event in reversed(history.of("kv_removed")):
        evictions[worker_of(event)].update(dict.fromkeys(event["blocks"], event["t_ms"]))
    return evictions


def _add_intervals(
    req: RequestHistory, number: int, touching: set[str | None], found: dict[Worker, list[_WorkerInterval]]
) -> None:
    """`touching` has the pools in which a request may change the cache while it only waits."""
    intervals: dict[str | None, _WorkerInterval] = {}
    stored: dict[str | None, list[int]] = {}
    for event in req.events:
        kind, pool = event["kind"], event.get("pool")
        if pool in intervals:
            if pool is not None or kind == "admitted":
                intervals[pool].until_ms = event["t_ms"]
                if kind == "kv_stored":
                    intervals[pool].stored = blocks = stored.setdefault(pool, [])
                    blocks += event.get("blocks", ())
        elif kind in _BEGIN_INTERVALS or (kind == "placed" and pool in touching):
            prompt = req.value("arrived", "blocks") or ()
            intervals[pool] = _WorkerInterval(number, event["t_ms"], event["t_ms"], req.completed, prompt, ())
            found[pool, event.get("worker")].append(intervals[pool])
    end_ms = req.value("terminal", "t_ms")
    for pool, interval in intervals.items():
        if pool != "prefill" or not ("source_released" in req.positions or "source_canceled" in req.positions):
            interval.until_ms = max(interval.until_ms, inf if end_ms is None else end_ms)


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


def _count_hits(intervals: list[_WorkerInterval], evictions: Callable[[], dict[int, float]] | None) -> None:
    """Set `hits` where finished requests left a prefix that was not evicted, and no other request could extend it."""
    left_ms: dict[int, float] = {}
    for interval in sorted(intervals, key=attrgetter("until_ms"), reverse=True):
        if interval.completed and interval.from_ms < interval.until_ms:
            left_ms.update(dict.fromkeys(interval.prompt, interval.until_ms))
    frontier = {}
    for interval in intervals:
        absent = (index for index, block in enumerate(interval.prompt) if left_ms.get(block, inf) > interval.from_ms)
        prefix = interval.prompt[: next(absent, None)]
        if prefix and (evictions is None or min(map(evictions().get, prefix, repeat(inf))) <= interval.until_ms):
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
