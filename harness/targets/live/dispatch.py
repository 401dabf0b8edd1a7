"""Choosing both workers for a handoff that has a coordinator, and sending them its halves."""

from collections import deque
from collections.abc import Callable
from uuid import UUID, uuid4

from harness.handoff.frames import Identity
from harness.replayer.header import placement_name
from harness.replayer.recorder import Recorder
from harness.routing.placement import PlacementRequest
from harness.routing.policies import Policies, placement_policy
from harness.spec.replay import Disaggregated, PoolName, ReplaySpec
from harness.targets.live.control import HalfJob, Job, Report
from harness.targets.live.fleet import Fleet, WorkerHandle
from harness.targets.live.forkserver import open_file_limit
from harness.targets.live.io_loop import Clock
from harness.targets.live.journal import InFlightRequest
from harness.targets.live.relay import Relays
from harness.targets.live.router import Router
from harness.targets.live.wire import MAX_CONNECTIONS
from harness.workload.prompts import to_path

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
        is_round_robin = placement_name(spec) == "round_robin"
        self._turns = {pool.name: placement_policy(spec, pool, Policies()) for pool in pools if is_round_robin}
        self._routers = {
            pool.name: Router(spec, pool, clock, recorder, self._advance, on_refused)
            for pool in pools
            if not is_round_robin
        }
        self._unused_turns = {pool.name: deque[int]() for pool in pools if is_round_robin}
        # Each handoff is a socket in two workers, and one that is over may close a moment after the next has opened.
        self._free_connections = max(min((open_file_limit() - _OTHER_OPEN_FILES) // 2, MAX_CONNECTIONS), 1)
        self._queue: deque[InFlightRequest] = deque()

    def send(self, flight: InFlightRequest) -> None:
        self._queue.append(flight)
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
            router.policy.worker_ready(worker.setup.worker_id)
            router.topology_settled()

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
        self._send_halves(flight)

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
