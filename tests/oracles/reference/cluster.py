"""Round-robin replays, aggregated and disaggregated. Another engine type needs only an entry in `SCHEDULERS`."""

from dataclasses import dataclass, field
from itertools import count, cycle

from harness.spec.replay import ReplaySpec
from tests.oracles.reference.model import DeadEnd, Endless, Pass, Request, since_1_6
from tests.oracles.reference.sglang import SglangScheduler
from tests.oracles.reference.sglang_1_6 import LaterSglangScheduler
from tests.oracles.reference.vllm import VllmScheduler

SCHEDULERS = {"vllm": VllmScheduler, "trtllm": VllmScheduler, "sglang": SglangScheduler}
SINCE_1_6 = SCHEDULERS | {"sglang": LaterSglangScheduler}
MAX_BARREN_PASSES = 2000
MAX_RETRIES = 1024


def replay(document):
    """The row of each request that ended, by id. Raises DeadEnd where Dynamo would abort or hang."""
    spec = ReplaySpec.model_validate(document)
    requests = read_requests(spec)
    (Aggregated if spec.topology.kind == "aggregated" else Disaggregated)(spec, requests).run()
    return {request.id: request.row() for request in requests if request.status}


def read_requests(spec):
    hash_ids = list(dict.fromkeys(hash_id for row in spec.requests for hash_id in row.hash_ids or ()))
    requests = []
    for index, row in enumerate(spec.requests):
        if row.input_token_ids is not None:
            prompt = row.input_token_ids
        elif row.hash_ids is not None:
            prompt = [hash_ids.index(row.hash_ids[p // spec.trace_block_size]) for p in range(row.input_tokens)]
        elif any(other.input_token_ids is not None for other in spec.requests):
            prompt = [(1_000_003 * index + p) % 2**32 for p in range(row.input_tokens)]
        else:
            prompt = [f"prompt of {row.id}"] * row.input_tokens
        output = [f"output of {row.id}"] * row.output_tokens if row.output_token_ids is None else row.output_token_ids
        arrival = row.arrival_time_ms / spec.arrival_speedup_ratio
        requests.append(Request(row.id, arrival, tuple(prompt), tuple(output)))
    return sorted(requests, key=lambda request: request.arrival)


@dataclass(eq=False)
class Worker:
    pool: str
    schedulers: dict  # by scheduler id, in rank order
    passes: dict | None = None  # under way, by scheduler
    retries: int = 0  # passes in a row that changed only SGLang's ratio
    set_aside: list = field(default_factory=list)  # (scheduler, action, request)

    @property
    def order(self):
        return self.pool == "decode", min(self.schedulers)


def make_workers(pool):
    ranks, scheduler = pool.role.dp_size, (SINCE_1_6 if since_1_6(pool.rank) else SCHEDULERS)[pool.rank.backend]
    return [
        Worker(pool.name, {i: scheduler(pool, i) for i in range(n * ranks, (n + 1) * ranks)})
        for n in range(pool.workers.initial_workers)
    ]


class Loop:
    """The clock, the arrivals and the passes."""

    def __init__(self, spec, requests):
        self.spec, self.by_arrival, self.unreleased = spec, requests, list(requests)
        self.now = 0.0
        self.events, self.created = [], count()  # (time, place among ties, worker or request)
        self.since_1_6 = since_1_6(spec.pools[0].rank)
        self.in_flight = []
        self.barren_passes = 0

    def run(self):
        while True:
            while self.round():
                pass
            times = [event[0] for event in self.events]
            if self.unreleased and self.spec.max_in_flight is None:
                times.append(self.unreleased[0].arrival)
            if not times:
                if self.in_flight:
                    raise DeadEnd([request.id for request in self.in_flight])
                return
            if self.spec.max_sim_time_ms is not None and min(times) > self.spec.max_sim_time_ms:
                return
            self.now = min(times)

    def schedule(self, time, subject):
        place = next(self.created)
        if self.since_1_6:
            place = (0, subject.order) if isinstance(subject, Worker) else (1, self.by_arrival.index(subject))
        self.events.append((time, place, subject))
        self.events.sort()

    def take_due(self, kind, handle):
        """Handle events while the first is due and of this kind. True if there was one."""
        found = False
        while self.events and self.events[0][0] == self.now and isinstance(self.events[0][2], kind):
            handle(self.events.pop(0)[2])
            found = True
        return found

    def release_arrivals(self):
        limit, found = self.spec.max_in_flight, False
        while self.unreleased and (len(self.in_flight) < limit if limit else self.unreleased[0].arrival <= self.now):
            request = self.unreleased.pop(0)
            request.arrival = self.now
            self.in_flight.append(request)
            self.arrive(request)
            found = True
        return found

    def start_pass(self, worker):
        """True if a pass began, or one of length 0 did something."""
        busy = [scheduler for scheduler in worker.schedulers.values() if scheduler.has_work]
        if worker.passes is not None or not busy:
            return False
        worker.passes = {scheduler: scheduler.run_pass() for scheduler in busy}
        passes = list(worker.passes.values())
        for done in passes:
            for request, reused in done.admitted:
                request.admissions.append((worker.pool, self.now, reused))
        self.watch_progress(passes)
        end = max((self.now + done.prefill_ms) + done.decode_ms for done in passes)
        if end > self.now:
            self.schedule(end, worker)
            worker.retries = 0
            return True
        reserved = self.end_pass(worker)
        worked = bool(reserved) or any(done.did_something for done in passes)
        only_ratio = not worked and any(done.ratio_fell for done in passes)
        worker.retries = worker.retries + 1 if only_ratio else 0
        if worker.retries >= MAX_RETRIES:
            raise DeadEnd([request.id for request in self.in_flight])
        return worked or only_ratio

    def watch_progress(self, passes):
        if any(done.tokens or done.completed or done.rejected for done in passes):
            self.barren_passes = 0
        self.barren_passes += any(done.preempted or done.starved for done in passes)
        if self.barren_passes > MAX_BARREN_PASSES:
            raise Endless([request.id for request in self.in_flight])

    def deliver(self, worker):
        passes, worker.passes = worker.passes, None
        for done in passes.values():
            if worker.pool != "prefill":
                for request in done.tokens:
                    request.token_times.append(self.now)
                for request in done.completed:
                    self.finish(request, "completed")
            for request in done.rejected:
                self.finish(request, "rejected")
        return passes

    def finish(self, request, status):
        request.status, request.end = status, self.now
        self.in_flight.remove(request)


class Aggregated(Loop):
    def __init__(self, spec, requests):
        super().__init__(spec, requests)
        (pool,) = spec.pools
        self.workers, self.ranks = make_workers(pool), pool.role.dp_size
        self.placed = count()

    def round(self):
        moved = self.take_due(Worker, self.end_pass)
        moved |= self.release_arrivals()
        for worker in self.workers:
            while self.start_pass(worker):
                moved = True
            if worker.passes is None and any(s.has_work and s.aborts_when_stuck for s in worker.schedulers.values()):
                raise DeadEnd([request.id for request in self.in_flight])
        return moved

    def arrive(self, request):
        lap, index = divmod(next(self.placed), len(self.workers))
        request.workers["agg"] = scheduler_id = index * self.ranks + lap % self.ranks
        self.workers[index].schedulers[scheduler_id].submit(request)

    def end_pass(self, worker):
        self.deliver(worker)


class Disaggregated(Loop):
    def __init__(self, spec, requests):
        super().__init__(spec, requests)
        self.pools = {pool.name: make_workers(pool) for pool in spec.pools}
        self.rotation = {
            name: cycle([i for w in workers for i in w.schedulers]) for name, workers in self.pools.items()
        }
        self.destination_first = self.pools["prefill"][0].schedulers[0].destination_first
        self.acceptances = count()
        self.actions = []  # (method, request)
        self.missing = {}

    def round(self):
        moved = self.take_due(Worker, self.end_pass)
        moved |= self.take_due(Request, self.transferred)
        if not self.since_1_6:
            moved |= self.release_arrivals()
        while self.actions:
            action, request = self.actions.pop(0)
            action(request)
            moved = True
        if self.since_1_6:
            moved |= self.release_arrivals()
        for workers in self.pools.values():
            while any(self.start_pass(worker) for worker in workers):
                moved = True
        return moved

    def end_pass(self, worker):
        passes, set_aside, worker.set_aside = self.deliver(worker), worker.set_aside, []
        reservations = []
        for scheduler in worker.schedulers.values():
            self.actions += [(action, request) for own, action, request in set_aside if own is scheduler]
            done = passes[scheduler] if worker.pool == "prefill" and scheduler in passes else Pass()
            self.actions += [(self.cancel_destination, request) for request in done.rejected if self.destination_first]
            for request in done.completed:
                request.handoff["source_held"] = self.now
                self.actions.append((self.transfer if self.destination_first else self.reserve, request))
            reservations.append(scheduler.attempt())
            self.reserved(reservations[-1])
        return any(reservations)

    def arrive(self, request):
        self.actions.append((self.reserve if self.destination_first else self.submit, request))

    def reserved(self, reservation):
        if reservation:
            request, missing = reservation
            self.missing[request] = missing
            request.handoff["destination_reserved"] = self.now
            self.actions.append((self.submit if self.destination_first else self.transfer, request))

    def transferred(self, request):
        self.actions.append((self.activate, request))

    # Actions

    def submit(self, request):
        request.workers["prefill"] = index = next(self.rotation["prefill"])
        self.worker_of("prefill", index).schedulers[index].submit(request)

    def reserve(self, request):
        index = next(self.rotation["decode"])
        worker = self.worker_of("decode", index)
        if not worker.schedulers[index].accept(request):
            self.finish(request, "failed")
            if "source_held" in request.handoff:
                self.actions.append((self.cancel_source, request))
            return
        request.workers["decode"], request.acceptance = index, next(self.acceptances)
        if worker.passes is None:
            self.reserved(worker.schedulers[index].attempt())

    def transfer(self, request):
        source = self.spec.pools[0].rank
        tokens = len(request.prompt) if source.kv_transfer_timing_mode == "full_prompt" else self.missing[request]
        delay = self.spec.topology.handoff_latency_ms
        if source.transfer_bytes_per_token and source.kv_transfer_bandwidth:
            delay = ((tokens * source.transfer_bytes_per_token) / (source.kv_transfer_bandwidth * 1e9)) * 1000
        if delay:
            self.schedule(self.now + delay, request)
        else:
            self.transferred(request)

    def activate(self, request):
        if scheduler := self.reach("decode", self.activate, request):
            scheduler.activate(request)
            request.handoff["destination_activated"] = self.now
            self.actions.append((self.release, request))
            self.reserved(scheduler.attempt())

    def release(self, request):
        if scheduler := self.reach("prefill", self.release, request):
            scheduler.release(request)
            request.handoff["source_released"] = self.now

    def cancel_source(self, request):
        if scheduler := self.reach("prefill", self.cancel_source, request):
            scheduler.release(request)

    def cancel_destination(self, request):
        if scheduler := self.reach("decode", self.cancel_destination, request):
            scheduler.cancel(request)
            self.reserved(scheduler.attempt())

    def reach(self, pool, action, request):
        """The request's scheduler in that pool. If it is in a pass, the action is set aside instead."""
        worker = self.worker_of(pool, request.workers[pool])
        scheduler = worker.schedulers[request.workers[pool]]
        if worker.passes is None:
            return scheduler
        worker.set_aside.append((scheduler, action, request))
        return None

    def worker_of(self, pool, scheduler_id):
        return next(worker for worker in self.pools[pool] if scheduler_id in worker.schedulers)
