"""One scenario on one stack: sending it, injecting its faults and watching for a stall."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing
from math import inf
from pathlib import Path
from typing import Any

from harness.events.log import Event, EventLog
from harness.handoff.frames import Frame, Register
from harness.spec.faults import Kill, Stop
from harness.targets.dynamo import model
from harness.targets.dynamo.events import Evidence, log_of
from harness.targets.dynamo.handoffs import Handoff
from harness.targets.dynamo.processes import Launcher
from harness.targets.dynamo.relay import Passage, Relay
from harness.targets.dynamo.settings import settings_of
from harness.targets.dynamo.stack import Stack
from harness.targets.dynamo.stalls import Watch
from harness.targets.http.client import Client
from harness.targets.http.driver import Driver, Exchange
from harness.targets.http.reply import Chunk
from harness.workload.request import Request, Scenario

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
        self._faults = {fault.request: fault for fault in self._spec.faults if isinstance(fault, Stop | Kill)}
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
                await handoff.passage.closed.wait()
            while self._chores:
                await asyncio.wait(self._chores)

    async def _supervise(self, work: asyncio.Task[None]) -> None:
        while not (await asyncio.wait([work], timeout=_TICK_S))[0]:
            await self._stack.require_alive()
            open_handoffs = any(not handoff.passage.closed.is_set() for handoff in self._handoffs.values())
            if self._replacing or not (self._under_way or open_handoffs):
                self._watch.progress()
            elif self._watch.waited(_TICK_S):
                self._driver.stall = self._driver.now(), await self._watch.explain(self._stack)
                return

    def _on_end(self, exchange: Exchange) -> None:
        if ended := self._under_way.pop(exchange.request.id, None):
            ended.set()
        handoff = self._handoffs.get(exchange.request.id)
        # One at a time means the handoff too, which may outlast a short answer.
        if handoff and self._spec.max_in_flight == 1:
            self._chore(self._settle(handoff))

    async def _on_frame(self, passage: Passage, frame: Frame) -> bool:
        uuid, message = str(frame.identity.request_id), frame.message
        if (request := self._ids.get(uuid)) is None:
            return True
        self._watch.progress()
        if isinstance(message, Register):
            destination_first = self._spec.pools[0].rank.backend == "sglang"
            self._handoffs[request] = Handoff(passage, destination_first, self._faults.get(request))
            if getattr(self._spec.topology, "rendezvous_first", None) == "source":
                await self._source_has(uuid)
        handoff = self._handoffs[request]
        goes_on = handoff.take(message, self._driver.now())
        if handoff.due(message):
            self._strike(request, handoff)
        elif handoff.may_find_no_memory(message):
            asyncio.get_running_loop().call_later(_RESERVATION_S, self._strike, request, handoff)
        return goes_on

    async def _source_has(self, uuid: str) -> None:
        while True:
            for worker in self._stack.pools["prefill"]:
                worker.process.catch_up()
                if uuid in worker.process.received:
                    return
            await asyncio.sleep(0.005)

    def _strike(self, request: str, handoff: Handoff) -> None:
        if not (handoff.struck or handoff.passage.closed.is_set()):
            handoff.struck = True
            # As a task, it strikes just after the frame has gone on.
            self._chore(self._inject(request, handoff))

    async def _inject(self, request: str, handoff: Handoff) -> None:
        fault, ended, now = self._faults[request], self._under_way.get(request), self._driver.now()
        self._injected.append({"t_ms": now, "kind": "fault", "request": request, "fault": fault.kind})
        if isinstance(fault, Kill):
            self._injected.append({"t_ms": now, "kind": "worker_lost", "pool": fault.pool, "worker": 0})
            await self._stack.kill(fault.pool)
        elif fault.kind == "cancel":
            self._driver.cancel(request, "the client hung up")
        else:
            handoff.passage.cut()
        if ended:
            await ended.wait()
        await handoff.passage.closed.wait()
        if isinstance(fault, Kill):
            self._replacing = True
            await self._stack.replace(fault.pool)
            self._replacing = False
        await self._settle(handoff)

    async def _settle(self, handoff: Handoff) -> None:
        await handoff.passage.closed.wait()
        if not (self._under_way or self._replacing):
            await self._stack.drained(self._watch.patience_s)

    def _chore(self, work: Coroutine[None, None, None]) -> None:
        task = self._tasks.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


def _extra_body(request: Request) -> dict[str, Any]:
    return {"user": request.uuid, "nvext": {"extra_fields": ["completion_token_ids"]}}
