"""Choosing workers for a request, and sending it to them.

This is the frontend's side of the placement contract: what the workers report becomes calls of a policy's hooks.
"""

from collections import deque
from collections.abc import Callable, Sequence
from uuid import UUID, uuid4

from harness.handoff.frames import Identity
from harness.replayer.header import placement_name
from harness.replayer.recorder import Recorder
from harness.routing.placement import Placement, PlacementRefusedError, PlacementRequest
from harness.routing.policies import Policies, placement_policy
from harness.spec.replay import Disaggregated, PoolName, PoolSpec, ReplaySpec
from harness.targets.live.control import HALF_CLOSED, CacheChanged, HalfJob, Job, Report
from harness.targets.live.fleet import Fleet, WorkerHandle
from harness.targets.live.forkserver import open_file_limit
from harness.targets.live.io_loop import Clock
from harness.targets.live.journal import InFlightRequest
from harness.targets.live.relay import Relays
from harness.targets.live.wire import MAX_CONNECTIONS
from harness.workload.prompts import to_path

_END_OF_PREFILL = {"agg": "first_token", "prefill": "source_held"}
_HEARD = frozenset(
    {"kv_stored", "kv_removed", "first_token", "source_held", "source_released", "terminal", HALF_CLOSED}
)


class Router:
    """One pool's policy, and the requests that it holds or has placed."""

    def __init__(
        self,
        spec: ReplaySpec,
        pool: PoolSpec,
        clock: Clock,
        recorder: Recorder,
        on_placed: Callable[[InFlightRequest], None],
        on_refused: Callable[[InFlightRequest, str], None],
    ) -> None:
        self.policy = placement_policy(spec, pool, Policies())
        self._pool, self._clock, self._recorder = pool, clock, recorder
        self._on_placed, self._on_refused = on_placed, on_refused
        self._outside: list[InFlightRequest] = []
        """Came while the only worker was being replaced."""
        self._unplaced: dict[str, InFlightRequest] = {}
        self._placed: set[str] = set()

    def place(self, flight: InFlightRequest) -> None:
        if not self.policy.workers and not self.policy.holds_without_workers:
            self._outside.append(flight)
            return
        request, block_size, now = flight.request, self._pool.rank.block_tokens, self._clock.now()
        try:
            placements = self.policy.place(
                PlacementRequest(request, to_path(flight.route, block_size), block_size), now
            )
        except PlacementRefusedError as refusal:
            self._on_refused(flight, str(refusal))
            return
        self._unplaced[request.id] = flight
        self._carry_out(placements)
        if request.id in self._unplaced:
            self._recorder.add(now, "queued", request.id, pool=self._pool.name)

    def hear(self, worker: int, report: Report) -> None:
        """Pass a report on to the policy. It took a while to get here, so the log says when the policy learnt of it."""
        name, ranks, now = self._pool.name, self._pool.role.dp_size, self._clock.now()
        if any(event["kind"] in _HEARD for event in report.events):
            until_ms = report.events[-1]["t_ms"]
            self._recorder.events.extend(
                {"t_ms": now, "kind": "router_heard", "pool": name, "worker": rank, "until_ms": until_ms}
                for rank in range(worker * ranks, (worker + 1) * ranks)
            )
        for notice in report.notices:
            if isinstance(notice, CacheChanged) and self.policy.observes_kv:
                self.policy.observe(notice.scheduler_id, notice.changes, now)
        last_step = "source_released" if name == "prefill" else "terminal"
        # A first token that is also the last is only an end.
        leaving = {e["request"] for e in report.events if e["kind"] == last_step and e.get("output_length") == 1}
        for event in report.events:
            kind, request = event["kind"], event.get("request", "")
            if kind == last_step:
                self.left(request)
            elif kind == _END_OF_PREFILL.get(name) and request in self._placed and request not in leaving:
                self._carry_out(self.policy.prefill_completed(request, self._clock.now()))

    def left(self, request_id: str) -> None:
        if request_id in self._placed:
            self._placed.remove(request_id)
            self._carry_out(self.policy.request_terminal(request_id, self._clock.now()))

    def worker_replaced(self, worker: int) -> None:
        self.policy.worker_ready(worker)
        self._carry_out(self.policy.topology_settled(self._clock.now()))
        outside, self._outside = self._outside, []
        for flight in outside:
            self.place(flight)

    def _carry_out(self, placements: Sequence[Placement]) -> None:
        for placement in placements:
            flight = self._unplaced.pop(placement.request_id)
            flight.chosen[self._pool.name] = placement.scheduler_id
            self._placed.add(placement.request_id)
            self._recorder.placed(self._clock.now(), self._pool.name, placement)
            self._on_placed(flight)


_OTHER_OPEN_FILES = 32


class Dispatcher:
    def __init__(
        self,
        spec: ReplaySpec,
        fleet: Fleet,
        relays: Relays,
        clock: Clock,
        recorder: Recorder,
        on_refused: Callable[[InFlightRequest, str], None],
    ) -> None:
        self._fleet, self._relays = fleet, relays
        self._first = spec.topology.rendezvous_first if isinstance(spec.topology, Disaggregated) else None
        self._second_halves: dict[UUID, tuple[WorkerHandle, HalfJob]] = {}
        # In the order in which a request meets them.
        pools = spec.pools[:: -1 if spec.pools[0].rank.rule_set.handoff == "destination_first" else 1]
        self._pools = {pool.name: pool for pool in pools}
        in_turn = placement_name(spec) == "round_robin"
        self._turns = {pool.name: placement_policy(spec, pool, Policies()) for pool in pools if in_turn}
        self._routers = {
            pool.name: Router(spec, pool, clock, recorder, self._advance, on_refused) for pool in pools if not in_turn
        }
        self._unused_turns = {pool.name: deque[int]() for pool in pools if in_turn}
        # Each handoff is a socket in two workers, and one that is over may close a moment after the next has opened.
        self._free_connections = max(min((open_file_limit() - _OTHER_OPEN_FILES) // 2, MAX_CONNECTIONS), 1)
        self._queue: deque[InFlightRequest] = deque()

    def send(self, flight: InFlightRequest) -> None:
        if flight.open_halves:
            self._queue.append(flight)
        else:
            self._advance(flight)
        self.poll()

    def poll(self) -> None:
        """Give free connections to the handoffs that wait for one. Call it after each turn of the loop."""
        while self._queue and self._free_connections:
            self._free_connections -= 1
            self._advance(self._queue.popleft())

    def hear(self, worker: WorkerHandle, report: Report) -> None:
        if router := self._routers.get(worker.setup.pool.name):
            router.hear(worker.setup.worker_id, report)

    def cleaned_up(self, flight: InFlightRequest) -> None:
        """Note that a handoff is over on both sides."""
        self._free_connections += 1
        if "prefill" in self._routers:
            self._routers["prefill"].left(flight.request.id)
            return
        # Offline, a pool that the handoff never reached does not lose its turn.
        for pool, scheduler in flight.chosen.items():
            self._unused_turns[pool].append(scheduler)

    def ended(self, request_id: str) -> None:
        """Note a request's end, of which its decode worker may never have heard."""
        if "decode" in self._routers:
            self._routers["decode"].left(request_id)

    def worker_dying(self, worker: WorkerHandle) -> None:
        if router := self._routers.get(worker.setup.pool.name):
            router.policy.worker_removed(worker.setup.worker_id)

    def worker_replaced(self, worker: WorkerHandle) -> None:
        if router := self._routers.get(worker.setup.pool.name):
            router.worker_replaced(worker.setup.worker_id)

    def send_second_half(self, handoff_id: UUID) -> None:
        """Send the handoff's second half, if it has been kept back."""
        if handoff_id in self._second_halves:
            worker, half = self._second_halves.pop(handoff_id)
            worker.channel.send(half)

    def _advance(self, flight: InFlightRequest) -> None:
        """Ask the next router, which calls back; or, when every pool has chosen, send the request."""
        for pool in self._pools:
            if pool in self._turns:
                flight.chosen[pool] = self._next_turn(pool, flight)
            elif pool not in flight.chosen:
                self._routers[pool].place(flight)
                return
        if flight.open_halves:
            self._send_halves(flight)
        else:
            worker, job = self._job("agg", flight)
            worker.channel.send(job)

    def _next_turn(self, pool: PoolName, flight: InFlightRequest) -> int:
        if self._unused_turns[pool]:
            return self._unused_turns[pool].popleft()
        block_size = self._pools[pool].rank.block_tokens
        request = PlacementRequest(flight.request, to_path(flight.route, block_size), block_size)
        return self._turns[pool].place(request, 0.0)[0].scheduler_id

    def _send_halves(self, flight: InFlightRequest) -> None:
        identity = Identity(flight.handoff_id, flight.request.index, uuid4())
        source, source_job = self._job("prefill", flight)
        destination, destination_job = self._job("decode", flight)
        port = source.ready.port if source.ready else None
        assert port is not None, "a prefill worker listens before the run starts"
        flight.workers = {"prefill": source, "decode": destination}
        port = self._relays.intercept(flight, port)
        halves = [
            (source, HalfJob(source_job, identity, port)),
            (destination, HalfJob(destination_job, identity, port)),
        ]
        if self._first is not None:
            self._second_halves[flight.handoff_id] = halves.pop(1 if self._first == "source" else 0)
        for worker, half in halves:
            worker.channel.send(half)

    def _job(self, pool: PoolName, flight: InFlightRequest) -> tuple[WorkerHandle, Job]:
        request, settings = flight.request, self._pools[pool]
        path = to_path(flight.route, settings.rank.block_tokens)
        worker, rank = divmod(flight.chosen[pool], settings.role.dp_size)
        shared, faults = bool(request.output_token_ids), self._relays.plan.of(request.id)
        job = Job(request.id, rank, request.input_length, request.output_length, path, shared, faults)
        return self._fleet.pools[pool][worker], job
