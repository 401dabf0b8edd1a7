"""The virtual clock around vLLM's schedulers. It plays the clients, a round-robin proxy and the wire.

It shares the release of requests and the prices of passes and transfers with the replayer, and takes the events of one
instant in the same order. It shares no scheduler, cache or coordinator.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count, cycle, groupby
from math import inf
from typing import Any

from harness.engine.sequence import Status
from harness.engine.timing import Timing, make_timing
from harness.events.log import Event
from harness.handoff.transfer import TransferCost
from harness.process.rpc import Json, Stall
from harness.replayer.header import time_limit
from harness.targets.schedulers.vllm_settings import check_request
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario
from harness.workload.token_ids import TokenIds

# One of vLLM's schedulers as the driver sees it: calls to it, the length of its passes, and its cache's events.


@dataclass(frozen=True, slots=True)
class Step:
    """What vLLM did in one pass."""

    batch: list[tuple[int, int, int, bool]]
    """For each request: its prompt's length, the first and the end of the tokens computed, and whether it emits."""
    admitted: list[tuple[str, int]]
    """With the reused tokens."""
    preempted: list[str]
    reserved: list[tuple[str, int]]
    """With the number of blocks to pull."""
    changes: list[Json]
    outputs: list[Json]


class Rank:
    def __init__(self, call: Callable[[Json], Any], pool: str, number: int, timing: Timing) -> None:
        self._call, self._timing = call, timing
        self.pool, self.number = pool, number
        self.place = {"pool": pool, "worker": number}
        self.unfinished: dict[str, int] = {}
        """Each request that vLLM has not ended, with the tokens that it has made here."""
        self._copies: Counter[int] = Counter()

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._call({"pool": self.pool, "rank": self.number, "method": method, "arguments": arguments})

    def end_of(self, step: Step, start: float) -> float:
        """vLLM's batch, priced as the replayer prices its own."""
        prompts = []
        for prompt, first, end, emits in step.batch:
            charged = max(prompt, end - emits) if self._timing.charges_generated else prompt
            if first < charged:
                prompts.append((first, min(end, charged)))
        lengths = [end for _, _, end, emits in step.batch if emits]
        prefill_ms = 0.0
        if prompts and self.pool != "decode":
            before, after = (sum(column) // len(prompts) for column in zip(*prompts, strict=True))
            prefill_ms = self._timing.prefill(len(prompts) * (after - before))
            start += prefill_ms
        if lengths and self.pool != "prefill":
            start += self._timing.decode(sum(lengths), len(lengths), prefill_ms)
        return start

    def cache_events(self, step: Step, *, by_handoff: bool) -> Iterator[Json]:
        """vLLM announces every copy of a block. A log has only the first to come and the last to go."""
        copies = self._copies
        for change in step.changes:
            if change["by_handoff"] != by_handoff:
                continue
            gone = []
            for block in change["removed"]:
                copies[block] -= 1
                if copies[block] <= 0:
                    del copies[block]
                    gone.append(block)
            if gone:
                yield {"kind": "kv_removed", **self.place, "blocks": gone}
            runs = [list(run) for known, run in groupby(change["stored"], lambda at: at[1] in copies) if not known]
            copies.update(block for _, block in change["stored"])
            for run in runs:
                blocks = {"first_block": run[0][0], "blocks": [block for _, block in run]}
                yield {"kind": "kv_stored", "request": change["request"], **self.place, **blocks}


Task = Callable[[], None]

_SPARE_PASSES = 1000
_BEFORE_PASSES = -1


@dataclass(slots=True, eq=False)
class _Worker:
    """Ranks that pass in lockstep."""

    order: int
    ranks: list[Rank]
    steps: list[tuple[Rank, Step]] = field(default_factory=list)
    """The pass under way."""
    news: list[Task] = field(default_factory=list)
    """What its connector can report only when that pass ends."""
    awake: bool = False
    silent_passes: int = 0


@dataclass(slots=True, eq=False)
class _InFlightRequest:
    request: Request
    places: dict[str, tuple[_Worker, Rank]] = field(default_factory=dict)


class Driver:
    def __init__(self, scenario: Scenario, call: Callable[[Json], Any]) -> None:
        spec = self._spec = scenario.spec
        self._events: list[Event] = []
        self._now = 0.0
        self._releaser = release_of(scenario)
        self._released: dict[int, Request] = {}
        self._tokens = TokenIds(scenario, self._released)
        self._cost = TransferCost.of(spec)
        self._journeys: dict[str, _InFlightRequest] = {}
        self._unfinished: dict[str, Request] = {}
        self._queue: list[tuple[tuple[float, ...], _Worker | _InFlightRequest]] = []
        """Passes and transfers, by their ends and then in the replayer's order of starting them."""
        self._serial = count()
        self._rounds = 0
        self._tasks: deque[Task] = deque()
        self._workers: list[_Worker] = []
        self._turns: dict[str, Iterator[_Worker]] = {}
        self._rank_turns: dict[_Worker, Iterator[Rank]] = {}
        for pool in spec.pools:
            timing, size = make_timing(pool.rank), pool.role.dp_size
            ranks = [Rank(call, pool.name, number, timing) for number in range(pool.workers.initial_workers * size)]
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
            raise Stall("vLLM schedules nothing, and no arrival or transfer is left that could change that")
        for worker in self._workers:
            for rank in worker.ranks:
                self._add("worker_final", **rank.place, **rank.ask("holdings"))

    def _round(self) -> None:
        queue = self._queue
        self._rounds += 1
        while queue and queue[0][0][0] == self._now and isinstance(worker := queue[0][1], _Worker):
            heappop(queue)
            self._end_pass(worker)
        while queue and queue[0][0][0] == self._now and isinstance(journey := queue[0][1], _InFlightRequest):
            heappop(queue)
            self._end_transfer(journey)
        while self._releaser.next_ms <= self._now:
            self._arrive(self._releaser.pop(self._now))
        self._do_tasks()
        # A transfer that takes no time must release its source before that starts another pass.
        for worker in self._destinations:
            while worker.awake and not worker.steps:
                self._start_pass(worker)
                self._do_tasks()
        for worker in self._workers:
            while worker.awake and not worker.steps:
                self._start_pass(worker)

    def _do_tasks(self) -> None:
        while self._tasks:
            self._tasks.popleft()()

    def _schedule(self, subject: _Worker | _InFlightRequest, end: float, turn: int) -> None:
        heappush(self._queue, ((end, self._rounds, turn, next(self._serial)), subject))

    def _add(self, kind: str, **fields: Any) -> None:
        self._events.append({"t_ms": self._now, "kind": kind, **fields})

    def _add_all(self, events: Iterable[Json]) -> None:
        for event in events:
            self._add(**event)

    # Requests

    def _arrive(self, request: Request) -> None:
        check_request(self._spec, request)
        self._released[request.index] = self._unfinished[request.id] = request
        journey = self._journeys[request.id] = _InFlightRequest(request)
        pool = self._spec.pools[0].name
        lengths = {"input_length": request.input_length, "requested_output_length": request.output_length}
        self._add("arrived", request=request.id, **lengths)
        arrival = self._events[-1]
        blocks = self._submit(journey, pool, {"do_remote_decode": True} if pool == "prefill" else None)
        if self._spec.capture.blocks:
            arrival["blocks"] = blocks

    def _submit(self, journey: _InFlightRequest, pool: str, transfer: Json | None) -> list[int]:
        request, worker = journey.request, next(self._turns[pool])
        pinned = request.dp_rank if len(worker.ranks) > 1 else None
        rank = next(self._rank_turns[worker]) if pinned is None else worker.ranks[pinned]
        journey.places[pool] = worker, rank
        self._add("placed", request=request.id, **rank.place)
        tokens = self._tokens.sequence(request.index).tolist()
        prompt, output = tokens[: request.input_length], tokens[request.input_length :]
        blocks: list[int] = rank.ask("add", request.id, prompt, output[:1] if pool == "prefill" else output, transfer)
        rank.unfinished[request.id], worker.awake = 0, True
        return blocks

    def _end(self, request_id: str, output_length: int, failure: str | None) -> None:
        status: Status = "failed" if failure else "completed"
        reason = {"reason": failure} if failure else {}
        self._add("terminal", request=request_id, status=status, output_length=output_length, **reason)
        self._releaser.ended(self._unfinished.pop(request_id), self._now, status, output_length)

    # Passes

    def _start_pass(self, worker: _Worker) -> None:
        worker.steps = [(rank, Step(**rank.ask("step"))) for rank in worker.ranks if rank.unfinished]
        # After a pass that did neither, the same question would get the same answer.
        worker.awake = any(step.batch or step.preempted for _, step in worker.steps)
        for rank, step in worker.steps:
            for request_id, blocks in step.reserved:
                self._start_transfer(self._journeys[request_id], rank, blocks)
            self._add_all(rank.cache_events(step, by_handoff=True))
            for request_id, reused in step.admitted:
                self._add("admitted", request=request_id, **rank.place, reused_input_tokens=reused)
            for request_id in step.preempted:
                self._add("preempted", request=request_id, **rank.place)
        self._watch_for_livelock(worker)
        end = max((rank.end_of(step, self._now) for rank, step in worker.steps), default=self._now)
        if end > self._now:
            self._schedule(worker, end, worker.order)
        else:
            self._end_pass(worker)

    def _watch_for_livelock(self, worker: _Worker) -> None:
        """A pass computes at least one token, so some request must emit before all tokens have had one."""
        if any(step.outputs for _, step in worker.steps):
            worker.silent_passes = 0
            return
        worker.silent_passes += worker.awake
        if worker.silent_passes > _SPARE_PASSES:
            tokens = sum(request.input_length + request.output_length for request in self._unfinished.values())
            if worker.silent_passes > _SPARE_PASSES + tokens:
                raise Stall(f"vLLM ran {worker.silent_passes} passes on one worker without a token")

    def _end_pass(self, worker: _Worker) -> None:
        steps, worker.steps = worker.steps, []
        self._tasks += worker.news
        worker.news.clear()
        for rank, step in steps:
            self._add_all(rank.cache_events(step, by_handoff=False))
            for output in step.outputs:
                self._deliver(rank, output)

    def _deliver(self, rank: Rank, output: Json) -> None:
        request_id, finish = output["request"], output["finish"]
        before = rank.unfinished[request_id]
        made = rank.unfinished[request_id] = before + output["tokens"]
        for index in range(before, made) if rank.pool != "prefill" else ():
            if not index:
                self._add("first_token", request=request_id, **rank.place)
            if self._spec.capture.tokens:
                self._add("token", request=request_id, **rank.place, index=index)
        if finish is None:
            return
        del rank.unfinished[request_id]
        if rank.pool != "prefill":
            self._end(request_id, made, None if finish == "length" else f"vLLM ended it with {finish!r}")
        elif output["transfer"]:
            self._add("source_held", request=request_id, **rank.place, output_length=made)
            self._tasks.append(partial(self._hand_over, self._journeys[request_id], output["transfer"]))
        else:
            self._end(request_id, 0, f"vLLM ended its prefill with {finish!r}, and holds no KV for it")

    # The handoff

    def _hand_over(self, journey: _InFlightRequest, transfer: Json) -> None:
        self._submit(journey, "decode", transfer)
        self._add("destination_accepted", request=journey.request.id, **journey.places["decode"][1].place)

    def _start_transfer(self, journey: _InFlightRequest, rank: Rank, blocks: int) -> None:
        request, missing = journey.request, blocks * self._spec.pools[-1].rank.block_tokens
        tokens = self._cost.tokens(request.input_length, missing)
        duration = self._cost.duration_ms(tokens)
        self._add("destination_reserved", request=request.id, **rank.place, missing_tokens=missing)
        self._add("transfer_started", request=request.id, tokens=tokens, duration_ms=duration)
        if duration:
            self._schedule(journey, self._now + duration, _BEFORE_PASSES)
        else:
            self._end_transfer(journey)

    def _end_transfer(self, journey: _InFlightRequest) -> None:
        self._add("transfer_completed", request=journey.request.id)
        self._tasks.append(partial(self._report, journey, "decode"))

    def _report(self, journey: _InFlightRequest, pool: str) -> None:
        """Tell the destination that the transfer is over, and then the source."""
        request_id, (worker, rank) = journey.request.id, journey.places[pool]
        if worker.steps:
            worker.news.append(partial(self._report, journey, pool))
            return
        worker.awake = True
        if pool == "decode":
            if rank.ask("received", request_id):
                self._add("destination_activated", request=request_id, **rank.place)
            self._tasks.append(partial(self._report, journey, "prefill"))
        elif rank.ask("sent", request_id):
            self._add("source_released", request=request_id, **rank.place)
            self._add("handoff_completed", request=request_id, outcome="success")
