"""The virtual clock around a real engine's schedulers. It plays the clients, a round-robin proxy and the wire.

Each instant is worked off in rounds: passes end, transfers end, requests arrive, and then every worker that has news
starts a pass. A scheduler only decides; how long its batch takes is the timing model's answer.

The driver shares the release of requests and the prices of passes and transfers with the replayer, and takes the events
of one instant in the same order. It shares no scheduler, cache or coordinator, or it could not reveal their bugs.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count, cycle
from math import inf
from pkgutil import resolve_name
from typing import Any

from harness.engine.batch import Batch
from harness.engine.pricing import Pricing
from harness.engine.sequence import Sequence, Status
from harness.engine.timing import Timing, make_timing
from harness.events.log import Event
from harness.handoff.transfer import TransferCost
from harness.process.rpc import Json, Stall
from harness.replayer.header import time_limit
from harness.spec.replay import PoolSpec
from harness.targets.schedulers.remote import Output, RemoteScheduler, Scheduled
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario
from harness.workload.token_ids import TokenIds

Task = Callable[[], None]

_SPARE_PASSES = 1000
_BEFORE_PASSES = -1


class _Rank:
    def __init__(self, scheduler: RemoteScheduler, pool: PoolSpec, number: int, timing: Timing) -> None:
        self.scheduler, self.pool = scheduler, pool.name
        self.place: Json = {"pool": pool.name, "worker": number}
        self.unfinished: dict[str, int] = {}
        """Each request that the scheduler has not ended, with the tokens that it has made here."""
        self._timing = timing
        self._price: Pricing = resolve_name(pool.rank.rule_set.pricing)

    def end_of(self, scheduled: Scheduled, start: float) -> float:
        """Price the batch as the replayer prices its own, and return when its pass ends."""
        batch = Batch()
        for chunk in scheduled.chunks:
            sequence = Sequence("", chunk.prompt_length, 0, [])
            sequence.num_tokens = chunk.num_tokens
            batch.scheduled[sequence] = chunk.first, chunk.end
            if chunk.emits:
                batch.num_decodes += 1
                batch.context += chunk.end
        self._price(batch, self._timing, self.pool)
        return start + batch.prefill_ms + batch.decode_ms


@dataclass(slots=True, eq=False)
class _Worker:
    """Ranks that pass in lockbatch."""

    order: int
    ranks: list[_Rank]
    batches: list[tuple[_Rank, Scheduled]] = field(default_factory=list)
    """The pass under way."""
    news: list[Task] = field(default_factory=list)
    """What its connector can report only when that pass ends."""
    awake: bool = False
    silent_passes: int = 0


@dataclass(slots=True, eq=False)
class _InFlightRequest:
    request: Request
    places: dict[str, tuple[_Worker, _Rank]] = field(default_factory=dict)


class Driver:
    """One run."""

    def __init__(self, scenario: Scenario, system: str, connect: Callable[[PoolSpec, int], RemoteScheduler]) -> None:
        """`connect` gives a pool's scheduler by its number. `system` is what messages call the engine."""
        self._system = system
        spec = self._spec = scenario.spec
        self._events: list[Event] = []
        self._now = 0.0
        self._releaser = release_of(scenario)
        self._released: dict[int, Request] = {}
        self._tokens = TokenIds(scenario, self._released)
        self._cost = TransferCost.of(spec)
        self._in_flight: dict[str, _InFlightRequest] = {}
        self._unfinished: dict[str, Request] = {}
        self._queue: list[tuple[tuple[float, ...], _Worker | _InFlightRequest]] = []
        """Passes and transfers, by their ends and then in the replayer's order of starting them."""
        self._serial = count()
        self._rounds = 0
        self._tasks: deque[Task] = deque()
        self._workers: list[_Worker] = []
        self._turns: dict[str, Iterator[_Worker]] = {}
        self._rank_turns: dict[_Worker, Iterator[_Rank]] = {}
        for pool in spec.pools:
            timing, size = make_timing(pool.rank), pool.role.dp_size
            numbers = range(pool.workers.initial_workers * size)
            ranks = [_Rank(connect(pool, number), pool, number, timing) for number in numbers]
            firsts = enumerate(range(0, len(ranks), size), start=len(self._workers))
            workers = [_Worker(order, ranks[first : first + size]) for order, first in firsts]
            self._workers += workers
            self._turns[pool.name] = cycle(workers)
            self._rank_turns |= {worker: cycle(worker.ranks) for worker in workers}
        self._destinations = [worker for worker in self._workers if worker.ranks[0].pool == "decode"]

    def run(self) -> list[Event]:
        try:
            self._run()
        except Stall as stall:
            self._add("stalled", requests=list(self._unfinished), reason=str(stall))
        return self._events

    def _run(self) -> None:
        limit = self._spec.max_sim_time_ms
        while True:
            self._round()
            upcoming = min(self._queue[0][0][0] if self._queue else inf, self._releaser.next_ms)
            if upcoming <= self._now or self._tasks:
                continue
            if upcoming == inf:
                break
            if limit is not None and upcoming > limit:
                self._events.append(time_limit(limit, self._now))
                return
            self._now = upcoming
        if self._unfinished:
            raise Stall(f"{self._system} schedules nothing, and no arrival or transfer is left that could change that")
        for worker in self._workers:
            for rank in worker.ranks:
                self._add("worker_final", **rank.place, **rank.scheduler.holdings())

    def _round(self) -> None:
        queue = self._queue
        self._rounds += 1
        while queue and queue[0][0][0] == self._now and isinstance(worker := queue[0][1], _Worker):
            heappop(queue)
            self._end_pass(worker)
        while queue and queue[0][0][0] == self._now and isinstance(flight := queue[0][1], _InFlightRequest):
            heappop(queue)
            self._end_transfer(flight)
        while self._releaser.next_ms <= self._now:
            self._arrive(self._releaser.pop(self._now))
        self._do_tasks()
        # A transfer that takes no time must release its source before that starts another pass.
        for worker in self._destinations:
            while worker.awake and not worker.batches:
                self._start_pass(worker)
                self._do_tasks()
        for worker in self._workers:
            while worker.awake and not worker.batches:
                self._start_pass(worker)

    def _do_tasks(self) -> None:
        while self._tasks:
            self._tasks.popleft()()

    def _schedule(self, subject: _Worker | _InFlightRequest, end: float, turn: int) -> None:
        heappush(self._queue, ((end, self._rounds, turn, next(self._serial)), subject))

    def _add(self, kind: str, **fields: Any) -> None:
        self._events.append({"t_ms": self._now, "kind": kind, **fields})

    def _add_kv_events(self, rank: _Rank, events: Iterable[Json]) -> None:
        for event in events:
            subject = {key: event[key] for key in ("kind", "request") if key in event}
            self._add(**subject | rank.place | event)

    # Requests

    def _arrive(self, request: Request) -> None:
        self._released[request.index] = self._unfinished[request.id] = request
        flight = self._in_flight[request.id] = _InFlightRequest(request)
        pool = self._spec.pools[0].name
        lengths = {"input_length": request.input_length, "requested_output_length": request.output_length}
        self._add("arrived", request=request.id, **lengths)
        arrival = self._events[-1]
        blocks = self._submit(flight, pool, None)
        if self._spec.capture.blocks:
            arrival["blocks"] = blocks

    def _submit(self, flight: _InFlightRequest, pool: str, handoff: Json | None) -> list[int]:
        request, worker = flight.request, next(self._turns[pool])
        pinned = request.dp_rank if len(worker.ranks) > 1 else None
        rank = next(self._rank_turns[worker]) if pinned is None else worker.ranks[pinned]
        flight.places[pool] = worker, rank
        self._add("placed", request=request.id, **rank.place)
        tokens = self._tokens.sequence(request.index).tolist()
        prompt, output = tokens[: request.input_length], tokens[request.input_length :]
        blocks = rank.scheduler.add(request, prompt, output[:1] if pool == "prefill" else output, handoff)
        rank.unfinished[request.id], worker.awake = 0, True
        return blocks

    def _end(self, request_id: str, output_length: int, failure: str | None) -> None:
        status: Status = "failed" if failure else "completed"
        reason = {"reason": failure} if failure else {}
        self._add("terminal", request=request_id, status=status, output_length=output_length, **reason)
        self._releaser.ended(self._unfinished.pop(request_id), self._now, status, output_length)

    # Passes

    def _start_pass(self, worker: _Worker) -> None:
        worker.batches = [(rank, rank.scheduler.schedule()) for rank in worker.ranks if rank.unfinished]
        # After a pass that did neither, the same question would get the same answer.
        worker.awake = any(batch.chunks or batch.preempted for _, batch in worker.batches)
        for rank, batch in worker.batches:
            for request_id, missing in batch.reserved:
                self._start_transfer(self._in_flight[request_id], rank, missing)
            self._add_kv_events(rank, batch.kv_events)
            for request_id, reused in batch.admitted:
                self._add("admitted", request=request_id, **rank.place, reused_input_tokens=reused)
            for request_id in batch.preempted:
                self._add("preempted", request=request_id, **rank.place)
        self._watch_for_livelock(worker)
        end = max((rank.end_of(batch, self._now) for rank, batch in worker.batches), default=self._now)
        if end > self._now:
            self._schedule(worker, end, worker.order)
        else:
            self._end_pass(worker)

    def _watch_for_livelock(self, worker: _Worker) -> None:
        """Raise Stall after more passes without output than there are tokens to compute."""
        if any(chunk.emits for _, batch in worker.batches for chunk in batch.chunks):
            worker.silent_passes = 0
            return
        worker.silent_passes += worker.awake
        if worker.silent_passes > _SPARE_PASSES:
            tokens = sum(request.input_length + request.output_length for request in self._unfinished.values())
            if worker.silent_passes > _SPARE_PASSES + tokens:
                raise Stall(f"{self._system} ran {worker.silent_passes} passes on one worker without a token")

    def _end_pass(self, worker: _Worker) -> None:
        batches, worker.batches = worker.batches, []
        self._tasks += worker.news
        worker.news.clear()
        for rank, _ in batches:
            outputs = rank.scheduler.update_from_output()
            self._add_kv_events(rank, outputs.kv_events)
            for output in outputs.requests:
                self._deliver(rank, output)

    def _deliver(self, rank: _Rank, output: Output) -> None:
        request_id = output.request
        before = rank.unfinished[request_id]
        made = rank.unfinished[request_id] = before + output.tokens
        for index in range(before, made) if rank.pool != "prefill" else ():
            if not index:
                self._add("first_token", request=request_id, **rank.place)
            if self._spec.capture.tokens:
                self._add("token", request=request_id, **rank.place, index=index)
        if not output.finished:
            return
        del rank.unfinished[request_id]
        if rank.pool != "prefill":
            self._end(request_id, made, output.failure)
        elif output.handoff:
            self._add("source_held", request=request_id, **rank.place, output_length=made)
            self._tasks.append(partial(self._hand_over, self._in_flight[request_id], output.handoff))
        else:
            self._end(request_id, 0, output.failure or f"{self._system} ended its prefill, and holds no KV for it")

    # The handoff

    def _hand_over(self, flight: _InFlightRequest, handoff: Json) -> None:
        self._submit(flight, "decode", handoff)
        self._add("destination_accepted", request=flight.request.id, **flight.places["decode"][1].place)

    def _start_transfer(self, flight: _InFlightRequest, rank: _Rank, missing: int) -> None:
        request = flight.request
        tokens = self._cost.tokens(request.input_length, missing)
        duration = self._cost.duration_ms(tokens)
        self._add("destination_reserved", request=request.id, **rank.place, missing_tokens=missing)
        self._add("transfer_started", request=request.id, tokens=tokens, duration_ms=duration)
        if duration:
            self._schedule(flight, self._now + duration, _BEFORE_PASSES)
        else:
            self._end_transfer(flight)

    def _end_transfer(self, flight: _InFlightRequest) -> None:
        self._add("transfer_completed", request=flight.request.id)
        self._tasks.append(partial(self._report, flight, "decode"))

    def _report(self, flight: _InFlightRequest, pool: str) -> None:
        """Tell the destination that the transfer is over, and then the source."""
        request_id, (worker, rank) = flight.request.id, flight.places[pool]
        if worker.batches:
            worker.news.append(partial(self._report, flight, pool))
            return
        worker.awake = True
        if pool == "decode":
            if rank.scheduler.kv_received(request_id):
                self._add("destination_activated", request=request_id, **rank.place)
            self._tasks.append(partial(self._report, flight, "prefill"))
        elif rank.scheduler.kv_sent(request_id):
            self._add("source_released", request=request_id, **rank.place)
            self._add("handoff_completed", request=request_id, outcome="success")
