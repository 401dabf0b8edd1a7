"""Dynamo's KV router as a placement policy.

A rank's cost is the prefill work that the request would add to its load, less what the rank has cached, plus the blocks
that its requests hold. The cheapest rank wins; ties and a temperature draw at random, unless `Pins` has the choices of
another run. While every rank is busy with prefills, requests wait in `queues.py`.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import exp, inf
from numbers import Real
from operator import countOf
from random import Random
from typing import Any

from harness.engine.sequence import KvEvent
from harness.errors import InputError
from harness.routing.load_tracker import ActiveBlocks, BlockIndex, PrefillLoad, PrefillLoadEstimator, Prompt
from harness.routing.placement import KvChange, Placement, PlacementPolicy, PlacementRequest, PoolInfo
from harness.routing.queues import Queues, Ticket
from harness.spec.limits import MAX_TIME_MS
from harness.spec.router import QueuePolicy, RouterConfig
from harness.util.integers import cdiv


@dataclass(frozen=True, slots=True)
class IllegalPlacement:
    """A recorded choice that the router could not have made."""

    request_id: str
    pool: str
    at_ms: float
    recorded: int
    costs: Mapping[int, float]
    """By scheduler id, of the ranks that were usable."""


@dataclass(slots=True)
class Pins:
    """Another run's placements, which the router follows, and those of them that it could not have chosen."""

    choices: Mapping[tuple[str, str], int]
    """The scheduler id, by pool and request id."""
    illegal_placements: list[IllegalPlacement] = field(default_factory=list)
    followed: int = 0
    ties: int = 0
    """Of those followed: how many were one of several cheapest."""


class _Chooser:
    """Picks one rank, given the costs of all."""

    def __init__(self, pool: str, config: RouterConfig, pins: Pins | None) -> None:
        self._pool, self._pins = pool, pins
        self._temperature = config.router_temperature
        self._lowest = config.tie_break == "lowest"
        # Only `random()` is promised to give the same numbers in every version of Python.
        self._draw = Random(config.seed * 2 + (pool == "decode")).random

    def choose(self, request_id: str, costs: Mapping[int, float], now_ms: float) -> int:
        least = min(costs.values())
        if self._pins and (recorded := self._pins.choices.get((self._pool, request_id))) is not None:
            if recorded not in costs or (costs[recorded] > least and not self._temperature):
                self._pins.illegal_placements.append(IllegalPlacement(request_id, self._pool, now_ms, recorded, costs))
            if recorded in costs:
                self._pins.followed += 1
                self._pins.ties += costs[recorded] == least and countOf(costs.values(), least) > 1
                return recorded
        if self._temperature and (spread := (max(costs.values()) - least) * self._temperature):
            return self._weighted({rank: exp((least - cost) / spread) for rank, cost in costs.items()})
        cheapest = [rank for rank, cost in costs.items() if cost == least]
        return cheapest[0 if self._lowest or len(cheapest) == 1 else int(self._draw() * len(cheapest))]

    def _weighted(self, weights: Mapping[int, float]) -> int:
        point = self._draw() * sum(weights.values())
        for rank, weight in weights.items():
            point -= weight
            if point < 0:
                return rank
        return max(weights, key=weights.__getitem__)


_FORCED: dict[str, dict[str, Any]] = {
    "agg": {},
    "prefill": {"router_track_active_blocks": False},
    "decode": {"overlap_score_credit": 0.0, "router_track_prefill_tokens": False, "router_assume_kv_reuse": False},
}


def _size(prompt: Prompt) -> int:
    return sum(stop - start for start, stop in prompt)


class _RankState:
    """All that the router knows about one scheduler."""

    __slots__ = ("index", "prefill", "private_blocks", "requests", "shared_blocks")

    def __init__(self) -> None:
        self.index = BlockIndex()
        self.prefill = PrefillLoad()
        self.shared_blocks = ActiveBlocks()
        self.private_blocks = 0
        """In place of `shared_blocks`, when no two requests are assumed to share any."""
        self.requests = 0


class KvRouter(PlacementPolicy):
    def __init__(
        self,
        pool: PoolInfo,
        config: RouterConfig | None = None,
        *,
        queue_policy: QueuePolicy | None = None,
        estimator: PrefillLoadEstimator | None = None,
        pins: Pins | None = None,
    ) -> None:
        super().__init__(pool)
        config = self._config = (config or RouterConfig()).model_copy(update=_FORCED[pool.name])
        weight = config.overlap_score_weight
        self.observes_kv = pool.name != "decode"
        self.holds_without_workers = pool.name == "agg"
        self._scale = config.prefill_load_scale if weight is None else weight
        self._credit = 0.0 if weight == 0 else config.overlap_score_credit
        self._estimator: Callable[[int, int], object] | None = estimator
        """A user's function, whose answer is checked."""
        self._chooser = _Chooser(pool.name, config, pins)
        self._queues = Queues(config, queue_policy or config.router_queue_policy, pool.max_num_batched_tokens)
        self._ranks: dict[int, _RankState] = {}
        self._usable: dict[int, _RankState] = {}
        self._booked: dict[str, tuple[_RankState, Prompt]] = {}
        self._pending = 0
        self.lag_ms = config.kv_event_lag_ms if self.observes_kv else 0.0
        self._on_the_way: deque[tuple[float, BlockIndex, Sequence[KvChange]]] = deque()
        """Changes to a cache, each with the time at which the router hears of it."""

    # Requests

    def place(self, request: PlacementRequest, now_ms: float) -> Sequence[Placement]:
        self._hear(now_ms)
        blocks = [(run.start, run.stop) for run in request.blocks]
        overlaps = {number: rank.index.overlap(blocks) for number, rank in self._usable.items()}
        ticket = Ticket(request, blocks, overlaps, max(overlaps.values(), default=0) * self.pool.block_size)
        queue = self._queues.of(ticket)
        if not self._usable or (queue.busy_above < inf and (queue or self._least_load(now_ms) > queue.busy_above)):
            queue.push(ticket, now_ms, len(self._usable))
            self._pending += 1
            return ()
        return (self._decide(ticket, now_ms),)

    def observe(self, scheduler_id: int, changes: Sequence[KvChange], now_ms: float) -> None:
        if rank := self._ranks.get(scheduler_id):
            self._on_the_way.append((now_ms + self.lag_ms, rank.index, changes))
            self._hear(now_ms)

    def _hear(self, now_ms: float) -> None:
        while self._on_the_way and (not self.lag_ms or self._on_the_way[0][0] <= now_ms):
            _, index, changes = self._on_the_way.popleft()
            index.apply(changes)

    def observe_events(self, scheduler_id: int, events: list[KvEvent]) -> None:
        """`observe`, straight from an engine, for a router without a lag."""
        if rank := self._ranks.get(scheduler_id):
            rank.index.apply_events(events)

    def prefill_completed(self, request_id: str, now_ms: float) -> Sequence[Placement]:
        if booking := self._booked.get(request_id):
            booking[0].prefill.drop(request_id, now_ms)
        return self._drain(now_ms)

    def request_terminal(self, request_id: str, now_ms: float) -> Sequence[Placement]:
        if booking := self._booked.pop(request_id, None):
            rank, blocks = booking
            rank.prefill.drop(request_id, now_ms)
            rank.requests -= 1
            if self._config.router_assume_kv_reuse:
                rank.shared_blocks.remove(blocks)
            else:
                rank.private_blocks -= _size(blocks)
        return self._drain(now_ms)

    def cancel_pending(self, request_id: str) -> bool:
        found = any(queue.cancel(request_id) for queue in self._queues.all)
        self._pending -= found
        return found

    def pending_count(self) -> int:
        return self._pending

    # Workers

    def worker_ready(self, worker: int) -> None:
        super().worker_ready(worker)
        self._ranks.update((number, _RankState()) for number in self._ranks_of(worker))
        self._list_usable()

    def worker_draining(self, worker: int) -> None:
        super().worker_draining(worker)
        self._list_usable()

    def worker_removed(self, worker: int) -> None:
        super().worker_removed(worker)
        for number in self._ranks_of(worker):
            self._ranks.pop(number, None)
            # A worker that died is followed by an empty one with the same id.
            for queue in self._queues.all:
                for ticket in queue.tickets():
                    ticket.overlaps.pop(number, None)
        self._list_usable()

    def topology_settled(self, now_ms: float) -> Sequence[Placement]:
        return self._drain(now_ms)

    def _ranks_of(self, worker: int) -> range:
        return range(worker * self.pool.dp_size, (worker + 1) * self.pool.dp_size)

    def _list_usable(self) -> None:
        self._usable = {number: self._ranks[number] for number in self.scheduler_ids}

    # Deciding

    def _least_load(self, now_ms: float) -> int:
        return min(rank.prefill.at(now_ms) for rank in self._usable.values())

    def _drain(self, now_ms: float) -> Sequence[Placement]:
        if not self._pending:
            if self._usable:
                self._queues.rest()
            return ()
        released = []
        while self._usable and (ticket := self._queues.pop(self._least_load(now_ms) if self._pending else inf)):
            self._pending -= 1
            released.append(self._decide(ticket, now_ms))
        return released

    def _decide(self, ticket: Ticket, now_ms: float) -> Placement:
        request_id, overlaps = ticket.request.id, ticket.overlaps
        number = self._chooser.choose(request_id, self._costs(ticket, now_ms), now_ms)
        overlap = overlaps.get(number, 0)
        self._book(ticket, self._ranks[number], overlap * self.pool.block_size, now_ms)
        return Placement(request_id, number, overlap, max([overlaps.get(usable, 0) for usable in self._usable]))

    def _costs(self, ticket: Ticket, now_ms: float) -> dict[int, float]:
        """Ties are exact, so the order of the operations is Dynamo's."""
        config, size, length = self._config, self.pool.block_size, ticket.request.input_length
        tracks_prefill, request_weight = config.router_track_prefill_tokens, config.decode_active_request_weight
        decay = config.overlap_score_credit_decay if tracks_prefill and length else 0.0
        least = self._least_load(now_ms) if decay else 0
        blocks = ticket.blocks if config.router_track_active_blocks else []
        shares, overlaps = config.router_assume_kv_reuse, ticket.overlaps
        own = 0 if shares else _size(blocks)
        costs = {}
        for number, rank in self._usable.items():
            prefill = 0.0
            if tracks_prefill:
                load, credit = rank.prefill.at(now_ms), self._credit
                if decay:
                    credit *= 1 / (1 + decay * (((load - least) / size) / cdiv(length, size)))
                uncached = (load + length) / size - credit * overlaps.get(number, 0)
                prefill = self._scale * uncached if uncached > 0 else 0.0
            active = rank.shared_blocks.count_with(blocks) if shares else rank.private_blocks + own
            costs[number] = prefill + active + request_weight * rank.requests
        return costs

    def _book(self, ticket: Ticket, rank: _RankState, cached: int, now_ms: float) -> None:
        config, request = self._config, ticket.request
        if config.router_track_prefill_tokens and (tokens := request.input_length - cached):
            rank.prefill.book(request.id, tokens, self._estimate(tokens, cached), now_ms)
        blocks = ticket.blocks if config.router_track_active_blocks else []
        if config.router_assume_kv_reuse:
            rank.shared_blocks.add(blocks)
        else:
            rank.private_blocks += _size(blocks)
        rank.requests += 1
        self._booked[request.id] = (rank, blocks)

    def _estimate(self, tokens: int, cached: int) -> float | None:
        if self._estimator is None:
            return None
        duration = self._estimator(tokens, cached)
        if not isinstance(duration, Real) or not 0 <= float(duration) <= MAX_TIME_MS:
            wanted = f"milliseconds from 0 to {MAX_TIME_MS:g}"
            raise InputError(f"prefill_load_estimator({tokens}, {cached}) must give {wanted}, not {duration!r:.80}")
        return float(duration)

    def snapshot(self, now_ms: float) -> dict[str, Any]:
        self._hear(now_ms)
        ranks = [
            {
                "scheduler_id": number,
                "usable": number in self._usable,
                "indexed_blocks": len(rank.index),
                "prefill_tokens": rank.prefill.at(now_ms),
                "active_blocks": rank.shared_blocks.count + rank.private_blocks,
                "active_requests": rank.requests,
            }
            for number, rank in sorted(self._ranks.items())
        ]
        queues = {queue.settings.name: [ticket.request.id for ticket in queue.tickets()] for queue in self._queues.all}
        return super().snapshot(now_ms) | {"ranks": ranks, "queues": queues}
