"""The virtual clock around a real engine's schedulers. It plays the clients and the proxy; `handoffs.py` adds the wire.

An instant is worked off in rounds: steps that are due, the passes that end, arrivals, steps that are due again, and
then each worker turns until it rests or is in a pass that takes time. A scheduler only decides; how long its batch
takes is the timing model's answer.

The driver shares the workload, the prices, the plan of faults and the placement policies with the replayer. It shares
no scheduler, cache, proxy or wire, or it could not reveal their bugs.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from harness.engine.pricing import make_timing
from harness.engine.sequence import Status, block_names, stretches
from harness.events.log import Event
from harness.handoff.faults import ENDINGS, Ending, FaultPlan, worker_died
from harness.process.rpc import Stall
from harness.replayer.header import time_limit
from harness.routing.placement import KvChange, PlacementRefusedError
from harness.spec.faults import Kill, StopFault
from harness.spec.replay import PoolSpec
from harness.targets.schedulers.clock import Clock
from harness.targets.schedulers.proxy import Job, Router, Visit
from harness.targets.schedulers.remote import RemoteScheduler
from harness.targets.schedulers.runner_protocol import Output, Step
from harness.targets.schedulers.tokens import Tokenizer
from harness.targets.schedulers.workers import Rank, Worker
from harness.workload.prompts import PromptTree, to_path
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario

_SPARE_TURNS = 1000
_MOST_IDLE_TIMERS = 100
"""In a row, with no event and nothing else to come. A lease outlasts six heartbeats."""


class Driver:
    """One aggregated run."""

    def __init__(self, scenario: Scenario, system: str, connect: Callable[[str, int], RemoteScheduler]) -> None:
        """`connect` opens a pool's scheduler by its number. `system` is what messages call the engine."""
        spec = self.spec = scenario.spec
        self.system, self._connect = system, connect
        self.clock = Clock(self._on_event)
        self.plan = FaultPlan(spec.faults, lambda fault: self.clock.log("fault", fault.request, fault=fault.kind))
        self.jobs: dict[str, Job] = {}
        self.routers: dict[str, Router] = {pool.name: Router(spec, pool, self.clock, self._give) for pool in spec.pools}
        self._releaser = release_of(scenario)
        self._prompts, self._tokenizer = PromptTree(scenario), Tokenizer(scenario)
        self._timings = {pool.name: make_timing(pool.rank) for pool in spec.pools}
        self._workers: dict[str, list[Worker]] = {
            pool.name: [self._new_worker(pool, number) for number in range(pool.workers.initial_workers)]
            for pool in spec.pools
        }
        self._placed: list[Visit] = []
        self._idle_timers = 0

    def run(self) -> list[Event]:
        try:
            self._run()
        except Stall as stall:
            self.clock.log("stalled", requests=[job.request.id for job in self.unfinished()], reason=str(stall))
        return self.clock.events

    def _run(self) -> None:
        clock, limit = self.clock, self.spec.max_sim_time_ms
        while True:
            self._round()
            work_ms = min([self._releaser.next_ms, *(worker.end_ms for worker in self._all_workers())])
            upcoming = min(work_ms, clock.next_ms)
            if upcoming == inf or (work_ms == inf and self._idle_timers > _MOST_IDLE_TIMERS and clock.has_only_routine):
                break
            if limit is not None and upcoming > limit:
                clock.events.append(time_limit(limit, clock.now))
                return
            clock.now = max(clock.now, upcoming)
        if self.unfinished():
            raise Stall(f"{self.system} schedules nothing, and nothing is left that could change that{self._states()}")
        for rank in self._all_ranks():
            holdings = rank.scheduler.holdings()
            clock.log("worker_final", **rank.place, used_blocks=holdings["used_blocks"], requests=holdings["requests"])

    def _round(self) -> None:
        clock = self.clock
        clock.run_due()
        for worker in self._all_workers():
            if worker.end_ms <= clock.now:
                self._end_pass(worker)
        while self._releaser.next_ms <= clock.now:
            self._arrive(self._releaser.pop(clock.now))
        clock.run_due()
        while ready := [w for w in self._all_workers() if not w.in_pass and any(rank.is_awake for rank in w.ranks)]:
            for worker in ready:
                self._turn(worker)

    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.status is None]

    def _states(self) -> str:
        states = [(rank, rank.scheduler.holdings()) for rank in self._all_ranks()]
        return "".join(f"; {rank.pool} worker {rank.number}: {of['state']}" for rank, of in states if of["requests"])

    # Workers

    def _new_worker(self, pool: PoolSpec, number: int) -> Worker:
        numbers = range(number * pool.role.dp_size, (number + 1) * pool.role.dp_size)
        ranks = [Rank(self._connect(pool.name, rank), pool, rank, self._timings[pool.name]) for rank in numbers]
        return Worker(pool, number, ranks)

    def _all_workers(self) -> list[Worker]:
        return [worker for workers in self._workers.values() for worker in workers]

    def _all_ranks(self) -> list[Rank]:
        return [rank for worker in self._all_workers() for rank in worker.ranks]

    def _turn(self, worker: Worker) -> None:
        clock = self.clock
        clock.cancel(worker)
        while awake := [rank for rank in worker.ranks if rank.is_awake]:
            self._watch_for_livelock(worker)
            choices = [rank.choose(clock.now) for rank in awake]
            worker.in_pass, worker.end_ms = awake, max(end_ms for _, end_ms in choices)
            for rank, (step, _) in zip(awake, choices, strict=True):
                self.chosen(rank, step)
            if worker.end_ms > clock.now:
                return
            self._end_pass(worker)
        if (timer_ms := min(rank.timer_ms for rank in worker.ranks)) < inf:
            clock.at(timer_ms, partial(self._ring, worker), worker, is_routine=True)

    def _ring(self, worker: Worker) -> None:
        self._idle_timers += 1
        worker.silent_turns = 0
        for rank in worker.ranks:
            rank.wake()

    def _watch_for_livelock(self, worker: Worker) -> None:
        """Raise Stall after more turns without output than there are tokens to compute."""
        worker.silent_turns += 1
        if not worker.silent_turns % _SPARE_TURNS:
            tokens = sum(job.request.input_length + job.request.output_length for job in self.unfinished())
            if worker.silent_turns > _SPARE_TURNS + tokens:
                raise Stall(f"{self.system} took {worker.silent_turns} turns without any output{self._states()}")

    def chosen(self, rank: Rank, step: Step) -> None:
        for request, reused in step.get("admitted", ()):
            self.clock.log("admitted", request, **rank.place, reused_input_tokens=reused)
        for request in step.get("preempted", ()):
            self.clock.log("preempted", request, **rank.place)
        self._log_wrong_kv(rank, step)
        for output in step.get("outputs", ()):
            self._pass_on(rank, [output])

    def _end_pass(self, worker: Worker) -> None:
        ranks, worker.in_pass, worker.end_ms = worker.in_pass, [], inf
        for rank in ranks:
            step, changes = rank.deliver(self.clock.now)
            if changes:
                self._announce(rank, list(rank.kv_events(changes, partial(self._block_names, rank.pool))))
            if step.get("outputs"):
                worker.silent_turns = 0
            self.delivered(rank, step)
            if state := step.get("hang"):
                place = f"{rank.pool} worker {rank.number}"
                raise Stall(f"{self.system} never serves what waits on {place}, which is otherwise empty: {state}")

    def delivered(self, rank: Rank, step: Step) -> None:
        self._log_wrong_kv(rank, step)
        self._pass_on(rank, step.get("outputs", []))

    def _log_wrong_kv(self, rank: Rank, step: Step) -> None:
        for request, reason in step.get("wrong_kv", ()):
            self.clock.log("wrong_kv", request, **rank.place, reason=reason)

    def _block_names(self, pool: str, request: str, first: int, end: int) -> list[int]:
        runs = stretches(self.jobs[request].visits[pool].path, first, end)
        return [name for run in runs for name in block_names(*run)]

    def _announce(self, rank: Rank, events: list[dict[str, Any]]) -> None:
        policy = self.routers[rank.pool].policy
        for event in events:
            if self.spec.capture.blocks:
                self.clock.log(**event)
            if policy.observes_kv:
                changes = [KvChange("request" in event, range(name, name + 1)) for name in event["blocks"]]
                policy.observe(rank.number, changes, self.clock.now)

    def _pass_on(self, rank: Rank, outputs: list[Output]) -> None:
        """Log first tokens and holds, then tokens, and then act on each output."""
        log = self.clock.log
        # The client of a request that was stopped has gone. One that completed would see a token too many.
        heard = [(self.jobs[request], count) for request, count, _, _ in outputs if count and rank.pool != "prefill"]
        heard = [(job, count) for job, count in heard if job.status in (None, "completed")]
        firsts = [job.request.id for job, _ in heard if not job.tokens]
        for request in firsts:
            log("first_token", request, **rank.place)
        for request, count, end, _ in outputs:
            if end == "held":
                log("source_held", request, **rank.place, output_length=count)
        for job, count in heard:
            for index in range(job.tokens, job.tokens + count) if self.spec.capture.tokens else ():
                log("token", job.request.id, **rank.place, index=index)
            job.tokens += count
            if job.tokens > (job.request.max_tokens or job.request.output_length) + _SPARE_TURNS:
                raise Stall(f"{self.system} has made {job.tokens} tokens for {job.request.id}, and does not stop")
        for output in outputs:
            self.act_on(self.jobs[output[0]].visits[rank.pool], output, output[0] in firsts)

    def act_on(self, visit: Visit, output: Output, is_first: bool) -> None:
        request, _, end, reason = output
        if end not in (None, "held"):
            self.end(visit.job, end, reason)
            self.routers[visit.pool].left(request)
        elif is_first:
            self.routers[visit.pool].prefill_completed(request)

    # Requests

    def _arrive(self, request: Request) -> None:
        job = self.jobs[request.id] = Job(request)
        route, body = self._prompts.add(request), self._tokenizer.encode(request)
        for pool in self.spec.pools:
            job.visits[pool.name] = Visit(job, pool.name, to_path(route, pool.rank.block_tokens), body.copy())
        first = self.spec.pools[0]
        fields: dict[str, Any] = {"input_length": request.input_length}
        fields["requested_output_length"] = request.output_length
        if self.spec.capture.blocks:
            fields["blocks"] = self._block_names(
                first.name, request.id, 0, request.input_length // first.rank.block_tokens
            )
        self.clock.log("arrived", request.id, **fields)
        self.dispatch(job)

    def dispatch(self, job: Job) -> None:
        self.place(job.visits["agg"])

    def place(self, visit: Visit) -> None:
        try:
            self.routers[visit.pool].place(visit)
        except PlacementRefusedError as refusal:
            self.stop(visit.job, Ending("rejected", str(refusal)))

    def _give(self, visit: Visit, number: int) -> None:
        workers, request = self._workers[visit.pool], visit.job.request.id
        index, offset = divmod(number, len(workers[0].ranks))
        visit.place = _, rank = workers[index], workers[index].ranks[offset]
        self._placed.append(visit)
        self.post(visit, "add", visit.body)
        visit.body = None
        if visit.pool == "decode":
            self.clock.log("destination_accepted", request, **rank.place)
        for message, payload in visit.early_mail:
            self.post(visit, message, payload)

    def rank_of(self, visit: Visit) -> Rank | None:
        """Return the rank that has been given the request, unless it has died."""
        if visit.place and self._workers[visit.pool][visit.place[0].number] is visit.place[0]:
            return visit.place[1]
        return None

    def post(self, visit: Visit, message: str, payload: Any = None) -> None:
        if visit.place is None:
            visit.early_mail.append((message, payload))
        elif rank := self.rank_of(visit):
            rank.scheduler.post(message, visit.job.request.id, payload)
            rank.wake()

    def end(self, job: Job, status: Status, reason: str | None) -> None:
        """The first end of a request stands. If the engine completes it twice, the log shows that."""
        if job.status is None or job.status == status == "completed":
            fields = {} if reason is None else {"reason": reason}
            self.clock.log("terminal", job.request.id, status=status, output_length=job.tokens, **fields)
        if job.status is None:
            job.status = status
            self._releaser.ended(job.request, self.clock.now, status, job.tokens)

    def stop(self, job: Job, ending: Ending, only: str | None = None) -> None:
        """End a request early, and abort it in every pool, or `only` in one."""
        router = self.routers["agg"]
        router.withdraw(job.request.id)
        self.end(job, *ending)
        self.post(job.visits["agg"], "abort")
        router.left(job.request.id)

    # Faults

    def _on_event(self, event: Event) -> None:
        self._idle_timers = 0
        if not self.spec.faults or "request" not in event:
            return
        for fault in self.plan.armed_by(event["request"], event["kind"]):
            self.clock.after(fault.delay_ms, partial(self.inject, fault), fault)
        for pending in self.plan.disarm(event["request"]) if event["kind"] == "terminal" else ():
            self.clock.cancel(pending)

    def inject(self, fault: StopFault | Kill) -> None:
        job = self.jobs[fault.request]
        if isinstance(fault, StopFault):
            self.plan.fire(fault)
            self.stop(job, ENDINGS["cancel"], fault.pool)
        elif place := job.visits[fault.pool].place:
            self.plan.fire(fault)
            self._kill(self._workers[fault.pool][place[0].number])

    def _kill(self, worker: Worker) -> None:
        pool, router = worker.pool, self.routers[worker.pool.name]
        for rank in worker.ranks:
            self.clock.log("worker_lost", **rank.place)
        self.clock.cancel(worker)
        self._workers[pool.name][worker.number] = self._new_worker(pool, worker.number)
        router.policy.worker_removed(worker.number)
        router.policy.worker_ready(worker.number)
        self.lose([v for v in self._placed if v.place and v.place[0] is worker], worker_died(pool.name, worker.number))
        router.topology_settled()

    def lose(self, visits: list[Visit], ending: Ending) -> None:
        """End what a dead worker has taken along."""
        for visit in visits:
            self.stop(visit.job, ending)
