"""One scenario on one stack: sending it, injecting its faults and watching for a stall."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing
from math import inf
from pathlib import Path
from typing import Any

from harness.errors import TargetError, UnsupportedError
from harness.events.log import Event, EventLog
from harness.handoff.faults import Ending, FaultPlan
from harness.handoff.frames import Register
from harness.handoff.wiretap import TappedFrame
from harness.replayer.run import offline_log
from harness.spec.faults import Fault
from harness.targets.dynamo.cluster import model
from harness.targets.dynamo.cluster.events import Evidence, log_of
from harness.targets.dynamo.cluster.processes import Gauges, Launcher
from harness.targets.dynamo.cluster.relay import Handoff, Relay, RelayConnection
from harness.targets.dynamo.cluster.stack import Stack, settings_of
from harness.targets.dynamo.deadlock import explain_deadlock
from harness.targets.http.client import Client
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.http.reply import Chunk
from harness.workload.request import Request, Scenario

# Telling a stall from slow work, and saying what it looks like.


_GRACE_S = 5.0
_SEEN = frozenset({"arrived", "token", "terminal", "source_held", "destination_reserved", "destination_activated"})


class Watch:
    """Counts the waits of a supervisor, not the clock, so a host that freezes for a while raises no alarm."""

    def __init__(self, scenario: Scenario, timeout_s: float | None) -> None:
        self._replay = offline_log(scenario)
        self.patience_s = timeout_s or _GRACE_S + 2 * _longest_silence_ms(self._replay) / 1000
        self._silent_s = 0.0

    def progress(self) -> None:
        self._silent_s = 0.0

    def waited(self, seconds: float) -> bool:
        """Whether that makes it a stall."""
        self._silent_s += seconds
        return self._silent_s > self.patience_s

    async def explain(self, stack: Stack) -> str:
        gauges = await stack.gauges()
        sentences = [f"no token and no handoff frame came for {self.patience_s:.3g} s, and no error"]
        for (pool, number), reading in gauges.items():
            if not reading.idle:
                process = stack.pools[pool][number].process
                process.catch_up()
                said = f", and last logged: {process.last_warning}" if process.last_warning else ""
                sentences.append(f"The {pool} worker {number} has {reading}{said}")
        return ". ".join(sentences) + (explain_deadlock(self._replay) if self.is_the_deadlock(gauges) else "")

    def is_the_deadlock(self, gauges: Mapping[tuple[str, int], Gauges]) -> bool:
        """A known divergence accepts what is explained as the deadlock, so no other stall may be."""
        broken = {(e["pool"], e["worker"]) for e in self._replay.events if e["kind"] == "unblocked" and e["holder"]}
        stuck = {place: reading for place, reading in gauges.items() if reading.waiting or reading.running}
        return bool(stuck) and all(
            place in broken
            and self._replay.header["pools"][place[0]]["engine_type"] == "vllm"
            # One waits for blocks, and another behind it holds them.
            and (reading.waiting or 0) >= 2
            and reading.used_blocks
            and not reading.running
            for place, reading in stuck.items()
        )

    def leak(self, gauges: Mapping[tuple[str, int], Gauges]) -> str | None:
        for (pool, number), reading in gauges.items():
            if reading.in_flight is None:
                raise TargetError(f"{pool} worker {number} gave no gauges on /metrics, so a leak cannot be ruled out")
        busy = [
            f"{pool} worker {number} has {reading}" for (pool, number), reading in gauges.items() if not reading.idle
        ]
        return f"a leak: {self.patience_s:.3g} s after the last request ended, {'; '.join(busy)}" if busy else None


def _longest_silence_ms(replay: EventLog) -> float:
    longest, last_ms, in_flight = 0.0, 0.0, 0
    for event in replay.events:
        if event["kind"] in _SEEN or event["kind"] == "time_limit":
            if in_flight:
                longest = max(longest, event["t_ms"] - last_ms)
            last_ms = event["t_ms"]
            in_flight += (event["kind"] == "arrived") - (event["kind"] == "terminal")
    return longest


_TICK_S = 0.1
_RESERVATION_S = 3.0
"""A destination that has not reserved by then is taken to have no memory."""


async def run(scenario: Scenario, launcher: Launcher, folder: Path, timeout_s: float | None) -> EventLog:
    return log_of(await _Run(scenario, launcher, folder, timeout_s).evidence(), launcher.version)


class _Run(Client):
    """It is the driver's client, so that it can keep a request back while a fault is being cleared up."""

    def __init__(self, scenario: Scenario, launcher: Launcher, folder: Path, timeout_s: float | None) -> None:
        self._stack = Stack(settings_of(scenario), launcher, folder, Relay(self._on_frame))
        super().__init__(self._stack.endpoint)
        self._spec = scenario.spec
        self._watch = Watch(scenario, timeout_s)
        # The frontend refuses `return_token_ids`, and lists the ids in `nvext`.
        self._driver = Driver(
            scenario, self, model.NAME, timeout_s=inf, ask_for_ids=False, extra_body=_extra_body, on_end=self._on_end
        )
        self._ids = {request.uuid: request.id for request in scenario.requests}
        self._plan = FaultPlan(self._spec.faults, self._record)
        self._handoffs: dict[str, Handoff] = {}
        self._injected: list[Event] = []
        self._under_way: dict[str, asyncio.Event] = {}
        self._chores: set[asyncio.Task[None]] = set()
        """What the next request must wait for."""
        self._replacing = False
        self._tasks = asyncio.TaskGroup()

    async def evidence(self) -> Evidence:
        async with self._stack as stack:
            try:
                async with self._tasks:
                    work = self._tasks.create_task(self._work())
                    await self._supervise(work)
                    for task in (work, *self._chores):
                        task.cancel()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            driver, finals = self._driver, {}
            if not (driver.stall or driver.cut):
                finals = await stack.drained(self._watch.patience_s)
                await stack.require_alive()
                if leak := self._watch.leak(finals):
                    driver.stall = driver.now(), leak
            for process in (stack.frontend, *(process for *_, process in stack.everyone)):
                process.catch_up()
            return Evidence(driver, stack, self._handoffs, self._injected, finals, driver.now())

    async def stream(self, body: Mapping[str, Any]) -> AsyncGenerator[Chunk | None]:
        uuid = body["user"]
        exchange = self._driver.exchanges[self._ids[uuid]]
        while self._chores:
            await asyncio.wait(self._chores)
            exchange.sent_ms = self._driver.now()
        self._under_way[exchange.request.id] = asyncio.Event()
        self._watch.progress()
        async with aclosing(self._stack.stream(body, uuid)) as chunks:
            async for chunk in chunks:
                self._watch.progress()
                yield chunk

    async def _work(self) -> None:
        await self._driver.run()
        if not self._driver.cut:
            for handoff in list(self._handoffs.values()):
                await handoff.connection.closed.wait()
            while self._chores:
                await asyncio.wait(self._chores)

    async def _supervise(self, work: asyncio.Task[None]) -> None:
        while not (await asyncio.wait([work], timeout=_TICK_S))[0]:
            await self._stack.require_alive()
            open_handoffs = any(not handoff.connection.closed.is_set() for handoff in self._handoffs.values())
            if self._replacing or not (self._under_way or open_handoffs):
                self._watch.progress()
            elif self._watch.waited(_TICK_S):
                self._driver.stall = self._driver.now(), await self._watch.explain(self._stack)
                return

    def _on_end(self, exchange: InFlightRequest) -> None:
        if ended := self._under_way.pop(exchange.request.id, None):
            ended.set()
        handoff = self._handoffs.get(exchange.request.id)
        # One at a time means the handoff too, which may outlast a short answer.
        if handoff and self._spec.max_in_flight == 1:
            self._chore(self._settle(handoff))

    async def _on_frame(self, connection: RelayConnection, frame: TappedFrame) -> bool:
        uuid = str(frame.identity.request_id)
        if (request := self._ids.get(uuid)) is None:
            return True
        self._watch.progress()
        if isinstance(frame.message, Register):
            destination_first = self._spec.pools[0].rank.rule_set.handoff == "destination_first"
            state = next(iter(self._plan.stop_points(request)), None)
            self._handoffs[request] = Handoff(connection, destination_first, state)
            if getattr(self._spec.topology, "rendezvous_first", None) == "source":
                await self._source_has(uuid)
        handoff = self._handoffs[request]
        goes_on = handoff.take(frame, self._driver.now())
        if handoff.fault_is_due(frame):
            self._fire(request, handoff)
        elif handoff.may_find_no_memory(frame):
            asyncio.get_running_loop().call_later(_RESERVATION_S, self._fire, request, handoff)
        return goes_on

    async def _source_has(self, uuid: str) -> None:
        while True:
            for worker in self._stack.pools["prefill"]:
                worker.process.catch_up()
                if uuid in worker.process.received:
                    return
            await asyncio.sleep(0.005)

    def _fire(self, request: str, handoff: Handoff) -> None:
        async def fire(state: str) -> None:
            self._plan.at_state(request, state, self)

        if handoff.fault_state and not (handoff.fired or handoff.connection.closed.is_set()):
            handoff.fired = True
            # As a task, it fires just after the frame has gone on.
            self._chore(fire(handoff.fault_state))

    def _record(self, fault: Fault) -> None:
        event = {"t_ms": self._driver.now(), "kind": "fault", "request": fault.request, "fault": fault.kind}
        self._injected.append(event)

    # The injector

    def cancel(self, request: str, ending: Ending) -> None:
        self._driver.cancel(request, ending.reason)
        self._chore(self._recover(request))

    def disconnect(self, request: str, ending: Ending) -> None:
        self._handoffs[request].connection.cut()
        self._chore(self._recover(request))

    def kill(self, request: str, pool: str) -> None:
        self._injected.append({"t_ms": self._driver.now(), "kind": "worker_lost", "pool": pool, "worker": 0})
        self._chore(self._recover(request, kill=pool))

    def fail(self, request: str, ending: Ending) -> None:
        raise UnsupportedError("the dynamo target cannot inject `fail` or `timeout`: both arise inside a worker")

    timeout = fail

    async def _recover(self, request: str, kill: str | None = None) -> None:
        """Wait until the request and its handoff are over. A killed worker is replaced only then."""
        if kill:
            await self._stack.kill(kill)
        if ended := self._under_way.get(request):
            await ended.wait()
        handoff = self._handoffs[request]
        await handoff.connection.closed.wait()
        if kill:
            self._replacing = True
            await self._stack.replace(kill)
            self._replacing = False
        await self._settle(handoff)

    async def _settle(self, handoff: Handoff) -> None:
        await handoff.connection.closed.wait()
        if not (self._under_way or self._replacing):
            await self._stack.drained(self._watch.patience_s)

    def _chore(self, work: Coroutine[None, None, None]) -> None:
        task = self._tasks.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


def _extra_body(request: Request) -> dict[str, Any]:
    return {"user": request.uuid, "nvext": {"extra_fields": ["completion_token_ids"]}}
