"""The harness as the proxy of running servers: it places requests, hands them off, and injects the faults."""

import asyncio
import signal
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress

from harness.events.log import Event
from harness.handoff.faults import ENDINGS, FaultPlan
from harness.spec.faults import PROXY_STEPS, Delay, Fault, Freeze, Kill, MessageFault, StopFault
from harness.targets.http.client import SETUP_ERRORS, StreamError
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.http.reply import Chunk, Reply, ReplyError
from harness.targets.servers.burst import Burst
from harness.targets.servers.engine import Body, Dropped, Server, Stream, Waits
from harness.targets.servers.leaks import GRACE_S, Leaks
from harness.targets.servers.site import Pools, Processes
from harness.workload.request import Scenario

_STEADY_S = 0.4
"""After a fault, a server may look empty only because it has not begun the request yet."""


class Tasks:
    """Work beside the requests. Unlike a TaskGroup, it lets the run go on to its log after an error."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._running: set[asyncio.Task[None]] = set()
        self._on_error = on_error

    def create_task(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._done)
        return task

    async def aclose(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)


class Trip:
    """One request's way through the servers. It is an engine's `Steps`."""

    def __init__(self, proxy: "Proxy", request: str | None, turn: int = 0) -> None:
        """Without a request it goes to the servers of this turn, meets no fault, and leaves no event."""
        self._proxy, self.request, self._turn = proxy, request, turn
        self.workers: dict[str, int] = {}
        self.servers: dict[str, Server] = {}
        self.bodies: dict[str, Body] = {}
        """What each pool was sent, if a fault will send it again."""
        self.asked_ms: float | None = None
        """When the server that computes the prompt was."""
        self.source_reply = Reply()
        self.counted_hits: int | None = None
        """By how much its first server's counter rose, if it was the only request between two readings."""
        self._accepted: Callable[[], Awaitable[None]] | None = None

    async def stream(self, body: Body, accepted: Callable[[], Awaitable[None]] | None = None) -> Stream:
        self._accepted = accepted
        if "agg" in self._proxy.pools:
            chunks = self._stream("agg", body)
        else:
            chunks = (await self._server("prefill")).hand_off(self, body)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def prefill(self, body: Body) -> Chunk:
        with _serving(server := await self._send("prefill", body)):
            reply = await server.client.complete(body)
        server.has_served = True
        with suppress(ReplyError):  # Only its counts are of use, and a bundle has none.
            self.source_reply.take({"usage": reply.get("usage")}, 0.0, body["prompt"])
        return reply

    def decode(self, body: Body) -> Stream:
        return self._stream("decode", body)

    def start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        return self._proxy.tasks.create_task(work)

    async def reach(self, milestone: str) -> None:
        if self.request is None:
            return
        pool = {"source_held": "prefill", "destination_accepted": "decode"}.get(milestone)
        if pool:
            self._proxy.log(milestone, request=self.request, pool=pool, worker=self.workers[pool])
        for fault in self._proxy.plan.of(self.request):
            if not (isinstance(fault, StopFault | Kill | Freeze) and fault.milestone == milestone):
                continue
            if fault.delay_ms:
                asyncio.get_running_loop().call_later(fault.delay_ms / 1000, self._proxy.fire, fault, self)
            else:
                self._proxy.fire(fault, self)
                await asyncio.sleep(0)  # A cancel takes effect here, before the next step is sent.

    async def _stream(self, pool: str, body: Body) -> Stream:
        server = await self._send(pool, body)

        async def accepted() -> None:
            server.has_served = True
            if self._accepted:
                await self._accepted()
            if pool == "decode" and "destination_accepted" in server.milestones:
                await self.reach("destination_accepted")

        with _serving(server):
            async with aclosing(server.client.stream(body, accepted)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _server(self, pool: str) -> Server:
        if pool not in self.servers:
            await self._proxy.all_up.wait()
            servers = self._proxy.pools[pool]
            self.workers[pool] = (self._turn if self.request is None else self._proxy.turns[pool]) % len(servers)
            self.servers[pool] = servers[self.workers[pool]]
            if self.request is not None:
                self._proxy.turns[pool] += 1
                self._proxy.log("placed", request=self.request, pool=pool, worker=self.workers[pool])
        return self.servers[pool]

    async def _send(self, pool: str, body: Body) -> Server:
        """Return the server, once the step's faults let the request go to it."""
        server, faults = await self._server(pool), self._proxy.plan.of(self.request or "")
        if faults:
            self.bodies[pool] = body
        for fault in faults:
            if isinstance(fault, Delay | MessageFault) and fault.message == PROXY_STEPS.get(pool):
                if fault.kind != "duplicate":
                    self._proxy.plan.fire(fault)
                if fault.kind == "drop":
                    raise Dropped(f"the proxy lost its request to the {pool} server")
                if isinstance(fault, Delay):
                    await asyncio.sleep((fault.delay_ms or 0.0) / 1000)
        if pool != "decode":
            self.asked_ms = self._proxy.driver.now()
        server.sent_tokens += sum(map(len, prompts_of(body)))
        return server


@contextmanager
def _serving(server: Server) -> Iterator[None]:
    try:
        yield
    except StreamError as error:
        if error.status in SETUP_ERRORS and not server.has_served:
            raise server.client.unusable(error) from None
        raise


def prompts_of(body: Body) -> list[list[int]]:
    prompts: list[list[int]] = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
    return prompts


class Proxy:
    """Whenever no request is under way, it can let the servers settle before the next is sent."""

    driver: Driver

    def __init__(
        self,
        scenario: Scenario,
        pools: Pools,
        tasks: Tasks,
        processes: Processes | None,
        reconnect: Callable[[Server], Awaitable[Server]],
        patience_s: float,
    ) -> None:
        self.pools, self.tasks, self._processes, self._reconnect = pools, tasks, processes, reconnect
        self.plan = FaultPlan(scenario.spec.faults, self._fired)
        self.has_faults = bool(scenario.spec.faults)
        delays_ms = sum(fault.delay_ms or 0.0 for fault in scenario.spec.faults if isinstance(fault, Delay))
        self.patience_s = patience_s + self.waits.hold_s * self.has_faults + delays_ms / 1000
        self.leaks = Leaks(pools, lambda: self.driver.now(), ours=processes is not None)
        self.events: list[Event] = []
        self.trips: dict[str, Trip] = {}
        self.turns: Counter[str] = Counter()
        self.all_up = asyncio.Event()
        self.all_up.set()
        self.burst: Burst | None = None
        self._unsettled: list[Trip] = []
        self._frozen: list[Server] = []
        self._settling: asyncio.Task[None] | None = None

    @property
    def waits(self) -> Waits:
        first = next(iter(self.pools.values()))[0]
        return first.waits(hands_off="prefill" in self.pools)

    @property
    def is_ready(self) -> bool:
        return self.all_up.is_set() and not self._frozen and (self._settling is None or self._settling.done())

    def log(self, kind: str, **fields: object) -> None:
        self.events.append({"t_ms": self.driver.now(), "kind": kind, **fields})

    async def stream(self, flight: InFlightRequest, body: Body) -> Stream:
        trip = self.trips[flight.request.id] = Trip(self, flight.request.id)
        self._unsettled.append(trip)
        if self.plan.of(flight.request.id):
            trip.bodies["request"] = body
        await trip.reach("arrived")
        async with aclosing(self.burst.stream(trip.stream, body) if self.burst else trip.stream(body)) as chunks:
            async for chunk in chunks:
                is_first = not flight.reply.pieces
                yield chunk
                if is_first and flight.reply.pieces:
                    await trip.reach("first_token")

    def ended(self, flight: InFlightRequest) -> None:
        """A source lets go a little after the reply, and the next request must not race with that."""
        must_count_hits = flight.reply.cached_tokens is None and len(self._unsettled) == 1
        is_due = self.leaks.is_watching and ("prefill" in self.pools or self.has_faults or must_count_hits)
        if (is_due or self._frozen) and not self.driver.in_flight:
            self._settling = self.tasks.create_task(self._settle())

    async def settle(self) -> None:
        if self._settling:
            await asyncio.wait([self._settling])
        await self._settle()

    async def _settle(self) -> None:
        await self.all_up.wait()
        steady_s = _STEADY_S * any(event["kind"] == "fault" for event in self.events)
        if self._frozen and self._processes:
            await self.leaks.settle(self.waits.hold_s, steady_s=steady_s, but=self._frozen)
            for frozen in self._frozen:
                self._processes.signal(frozen.client.endpoint, signal.SIGCONT)
            self._frozen.clear()
        trips, self._unsettled = self._unsettled, []
        server = next(iter(trips[0].servers.values()), None) if len(trips) == 1 else None
        before = self.leaks.hit_tokens(server) if server else None
        await self.leaks.settle(self.waits.hold_s, steady_s=steady_s)
        if server and before is not None and (after := self.leaks.hit_tokens(server)) is not None:
            trips[0].counted_hits = after - before

    def fire(self, fault: StopFault | Kill | Freeze, trip: Trip) -> None:
        if self.driver.sent[fault.request].status is not None or self.driver.stall or self.driver.cut:
            return
        if not isinstance(fault, Kill | Freeze):
            self.plan.fire(fault)
            self.driver.cancel(fault.request, ENDINGS["cancel"].reason)
            return
        assert self._processes
        servers = self.pools[fault.pool]
        worker = trip.workers.get(fault.pool, self.turns[fault.pool] % len(servers))
        if servers[worker] in self._frozen or not self.all_up.is_set():
            return
        self.plan.fire(fault)
        if isinstance(fault, Freeze):
            self._processes.signal(servers[worker].client.endpoint, signal.SIGSTOP)
            self._frozen.append(servers[worker])
            self.tasks.create_task(self._give_up(self.driver.in_flight, fault.pool))
        else:
            self._processes.signal(servers[worker].client.endpoint, signal.SIGKILL)
            self.log("worker_lost", pool=fault.pool, worker=worker)
            self.all_up.clear()
            self.tasks.create_task(self._replace(servers, worker))

    async def _replace(self, servers: list[Server], worker: int) -> None:
        try:
            servers[worker] = await self._reconnect(servers[worker])
        finally:
            self.all_up.set()

    async def _give_up(self, flights: list[InFlightRequest], pool: str) -> None:
        await asyncio.sleep(waited_s := self.waits.patience_s + GRACE_S / 2)
        for flight in flights:
            self.driver.cancel(flight.request.id, f"no end {waited_s:g} s after the {pool} server froze", "failed")

    def _fired(self, fault: Fault) -> None:
        self.log("fault", request=fault.request, fault=fault.kind)
