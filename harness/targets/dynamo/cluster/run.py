"""One scenario on one stack: sending it, injecting its faults and watching for a stall."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing
from math import inf
from pathlib import Path
from typing import Any

from harness.errors import UnsupportedError
from harness.events.log import EventLog
from harness.handoff.faults import Ending, FaultPlan
from harness.handoff.frames import Register
from harness.handoff.wiretap import TappedFrame
from harness.targets.dynamo.cluster import model
from harness.targets.dynamo.cluster.events import FaultObserver, make_log
from harness.targets.dynamo.cluster.processes import Launcher
from harness.targets.dynamo.cluster.relay import Handoff, Relay, RelayConnection
from harness.targets.dynamo.cluster.settings import settings_of
from harness.targets.dynamo.cluster.stack import Stack
from harness.targets.dynamo.cluster.watchdog import Watchdog
from harness.targets.dynamo.quirks import QUIRKS
from harness.targets.http.client import Client
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.http.reply import Chunk
from harness.targets.versions import rules_for
from harness.workload.request import Request, Scenario

_TICK_S = 0.1
_RESERVATION_S = 3.0
"""A destination that has not reserved by then is taken to have no memory."""


async def run(scenario: Scenario, launcher: Launcher, folder: Path, timeout_s: float | None) -> EventLog:
    return await _Run(scenario, launcher, folder, timeout_s).log(launcher.version)


class _Run:
    """The `Injector`, and also the driver's `Proxy`, so that it can keep a request back while a fault is cleaned up."""

    patience_s, is_ready = inf, True

    def __init__(self, scenario: Scenario, launcher: Launcher, folder: Path, timeout_s: float | None) -> None:
        quirks = QUIRKS[rules_for("dynamo", launcher.version), scenario.spec.pools[0].rank.backend]
        self._stack = Stack(settings_of(scenario, quirks), launcher, folder, Relay(self._on_frame))
        self._spec = scenario.spec
        self._watchdog = Watchdog(scenario, quirks, timeout_s)
        # The frontend refuses `return_token_ids`, and lists the ids in `nvext`.
        self._driver = Driver(
            scenario,
            Client(self._stack.endpoint),
            model.NAME,
            ask_for_ids=False,
            extra_body=_extra_body,
            on_end=self._on_end,
            proxy=self,
        )
        self._ids = {request.uuid: request.id for request in scenario.requests}
        self._faults = FaultObserver(self._driver)
        self._plan = FaultPlan(self._spec.faults, self._faults.fired)
        self._handoffs: dict[str, Handoff] = {}
        self._in_flight: dict[str, asyncio.Event] = {}
        self._cleanups: set[asyncio.Task[None]] = set()
        """Faults being injected and handoffs being wound up, which the next request waits for."""
        self._replacing = False
        self._tasks = asyncio.TaskGroup()

    async def log(self, version: str) -> EventLog:
        async with self._stack as stack:
            try:
                async with self._tasks:
                    work = self._tasks.create_task(self._work())
                    await self._supervise(work)
                    for task in (work, *self._cleanups):
                        task.cancel()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            driver, limit_s = self._driver, self._watchdog.limit_s
            if not (driver.stall or driver.cut):
                gauges = await stack.metrics.wait_until_idle(limit_s)
                await stack.require_alive()
                if leak := stack.metrics.finish(gauges, driver.now()):
                    driver.stall = driver.now(), f"a leak: {limit_s:.3g} s after the last request ended, {leak}"
            for process in (stack.frontend, *(process for *_, process in stack.all_workers)):
                process.catch_up()
        return make_log(driver, stack, self._handoffs, self._faults, version)

    async def stream(self, flight: InFlightRequest, body: Mapping[str, Any]) -> AsyncGenerator[Chunk | None]:
        while self._cleanups:
            await asyncio.wait(self._cleanups)
            flight.sent_ms = self._driver.now()
        self._in_flight[flight.request.id] = asyncio.Event()
        self._watchdog.progress()
        async with aclosing(self._stack.stream(body, flight.request.uuid)) as chunks:
            async for chunk in chunks:
                self._watchdog.progress()
                yield chunk

    async def _work(self) -> None:
        await self._driver.run()
        if not self._driver.cut:
            for handoff in list(self._handoffs.values()):
                await handoff.connection.closed.wait()
            while self._cleanups:
                await asyncio.wait(self._cleanups)

    async def _supervise(self, work: asyncio.Task[None]) -> None:
        while not (await asyncio.wait([work], timeout=_TICK_S))[0]:
            await self._stack.require_alive()
            open_handoffs = any(not handoff.connection.closed.is_set() for handoff in self._handoffs.values())
            if self._replacing or not (self._in_flight or open_handoffs):
                self._watchdog.progress()
            elif self._watchdog.waited(_TICK_S):
                self._driver.stall = self._driver.now(), await self._watchdog.explain(self._stack)
                return

    def _on_end(self, flight: InFlightRequest) -> None:
        if ended := self._in_flight.pop(flight.request.id, None):
            ended.set()
        handoff = self._handoffs.get(flight.request.id)
        # One at a time means the handoff too, which may outlast a short answer.
        if handoff and self._spec.max_in_flight == 1:
            self._before_next_request(self._settle(handoff))

    async def _on_frame(self, connection: RelayConnection, frame: TappedFrame) -> bool:
        uuid = str(frame.identity.request_id)
        if (request := self._ids.get(uuid)) is None:
            return True
        self._watchdog.progress()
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
            self._before_next_request(fire(handoff.fault_state))

    # The injector

    def cancel(self, request: str, ending: Ending) -> None:
        self._driver.cancel(request, ending.reason)
        self._before_next_request(self._recover(request))

    def disconnect(self, request: str, ending: Ending) -> None:
        self._handoffs[request].connection.cut()
        self._before_next_request(self._recover(request))

    def kill(self, request: str, pool: str) -> None:
        self._faults.killed(pool, 0)
        self._before_next_request(self._recover(request, kill=pool))

    def fail(self, request: str, ending: Ending) -> None:
        raise UnsupportedError("the dynamo target cannot inject `fail` or `timeout`: both arise inside a worker")

    timeout = fail

    async def _recover(self, request: str, kill: str | None = None) -> None:
        """Wait until the request and its handoff are over. A killed worker is replaced only then."""
        if kill:
            await self._stack.kill(kill)
        if ended := self._in_flight.get(request):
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
        if not (self._in_flight or self._replacing):
            await self._stack.metrics.wait_until_idle(self._watchdog.limit_s)

    def _before_next_request(self, work: Coroutine[None, None, None]) -> None:
        task = self._tasks.create_task(work)
        self._cleanups.add(task)
        task.add_done_callback(self._cleanups.discard)


def _extra_body(request: Request) -> dict[str, Any]:
    return {"user": request.uuid, "nvext": {"extra_fields": ["completion_token_ids"]}}
