"""Choosing workers for a request, and sending it to them."""

from collections import deque
from uuid import UUID, uuid4

from harness.cluster.placement import PlacementRequest
from harness.cluster.policies import Policies, placement_policy
from harness.handoff.frames import Identity
from harness.spec.replay import Disaggregated, PoolName, ReplaySpec
from harness.targets.live.control import HalfJob, Job
from harness.targets.live.fleet import Fleet, Member
from harness.targets.live.forkserver import open_file_limit
from harness.targets.live.injector import Injector
from harness.targets.live.journal import Flight
from harness.targets.live.wire import MAX_CONNECTIONS
from harness.workload.prompts import Route, to_path

_OTHER_OPEN_FILES = 32


class Dispatcher:
    def __init__(self, spec: ReplaySpec, fleet: Fleet, injector: Injector) -> None:
        self._fleet, self._injector = fleet, injector
        self._first = spec.topology.rendezvous_first if isinstance(spec.topology, Disaggregated) else None
        self._second_halves: dict[UUID, tuple[Member, HalfJob]] = {}
        self._pools = {pool.name: pool for pool in spec.pools}
        self._policy = {pool.name: placement_policy(spec, pool, Policies()) for pool in spec.pools}
        self._unused_turns = {pool.name: deque[int]() for pool in spec.pools}
        # Each handoff is a socket in two workers, and one that is over may close a moment after the next has opened.
        self._free_connections = max(min((open_file_limit() - _OTHER_OPEN_FILES) // 2, MAX_CONNECTIONS), 1)
        self._queue: deque[tuple[Flight, Route]] = deque()

    def send(self, flight: Flight, route: Route) -> None:
        if not flight.open_halves:
            worker, job = self._choose("agg", flight, route)
            worker.channel.send(job)
        elif self._free_connections:
            self._free_connections -= 1
            self._send_halves(flight, route)
        else:
            self._queue.append((flight, route))

    def cleaned_up(self, flight: Flight) -> None:
        """A handoff is over on both sides."""
        # Offline, a pool that the handoff never reached does not lose its turn.
        for pool, scheduler in flight.chosen.items():
            self._unused_turns[pool].append(scheduler)
        self._free_connections += 1
        if self._queue:
            self.send(*self._queue.popleft())

    def send_second_half(self, handoff_id: UUID) -> None:
        """If it has been kept back."""
        if handoff_id in self._second_halves:
            worker, half = self._second_halves.pop(handoff_id)
            worker.channel.send(half)

    def _send_halves(self, flight: Flight, route: Route) -> None:
        identity = Identity(flight.handoff_id, flight.request.index, uuid4())
        source, source_job = self._choose("prefill", flight, route)
        destination, destination_job = self._choose("decode", flight, route)
        port = source.ready.port if source.ready else None
        assert port is not None, "a prefill worker listens before the run starts"
        flight.workers = {"prefill": source, "decode": destination}
        port, faults = self._injector.intercept(flight, port)
        halves = [
            (source, HalfJob(source_job, identity, port, faults)),
            (destination, HalfJob(destination_job, identity, port, faults)),
        ]
        if self._first is not None:
            self._second_halves[flight.handoff_id] = halves.pop(1 if self._first == "source" else 0)
        for worker, half in halves:
            worker.channel.send(half)

    def _choose(self, pool: PoolName, flight: Flight, route: Route) -> tuple[Member, Job]:
        request, unused = flight.request, self._unused_turns[pool]
        block_size = self._pools[pool].rank.block_tokens
        path = to_path(route, block_size)
        if unused:
            scheduler = unused.popleft()
        else:
            scheduler = self._policy[pool].place(PlacementRequest(request, path, block_size), 0.0)[0].scheduler_id
        flight.chosen[pool] = scheduler
        worker, rank = divmod(scheduler, self._pools[pool].role.dp_size)
        job = Job(request.id, rank, request.input_length, request.output_length, path, bool(request.output_token_ids))
        return self._fleet.pools[pool][worker], job
