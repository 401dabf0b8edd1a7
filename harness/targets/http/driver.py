"""Sending a workload to a server on the real clock."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from heapq import nlargest
from math import inf
from typing import Any, Final, Protocol

from harness.engine.sequence import Status
from harness.events.log import Header
from harness.targets.http.client import Client, StreamError
from harness.targets.http.prompt_tokens import PromptTokens
from harness.targets.http.reply import Chunk, Reply, ReplyError
from harness.workload.prompts import PromptTree, Route
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario

DEFAULT_TIMEOUT_S: Final = 60.0
_TICK_MS = 10.0
REFUSALS: Final = (400, 413, 422)
_SPARE_CHUNKS = 64
_IDS = {"return_token_ids": True}
_KEPT = 32


class Lateness:
    """The longest spells for which this process was late for a send or a timer."""

    def __init__(self) -> None:
        self._spells: list[tuple[float, float]] = []
        """How late, and when it was due. The newest is last."""

    def note(self, due_ms: float, now_ms: float) -> None:
        if now_ms <= due_ms:
            return
        if self._spells and due_ms == self._spells[-1][1]:
            self._spells.pop()  # A burst of sends is one spell.
        if len(self._spells) > 4 * _KEPT:
            self._spells = nlargest(_KEPT, self._spells)
        self._spells.append((now_ms - due_ms, due_ms))

    def header(self) -> Header:
        longest = nlargest(_KEPT, self._spells)
        return {
            "lateness_ms": longest[0][0] if longest else 0.0,
            "late_spells": [{"t_ms": due_ms, "late_ms": late_ms} for late_ms, due_ms in longest],
        }


@dataclass(slots=True, eq=False)
class InFlightRequest:
    """One request and what became of it. Times are in ms since the run began."""

    request: Request
    route: Route
    sent_ms: float
    reply: Reply = field(default_factory=Reply)
    status: Status | None = None
    """None while it runs, and for good if the run stalls or is cut."""
    ended_ms: float = inf
    reason: str | None = None
    error: StreamError | None = None
    heard_ms: float = 0.0
    """When it last got any further."""


class Proxy(Protocol):
    """Stands between the driver and the servers."""

    patience_s: float
    """How long its servers may give no output, unless the user has set a timeout."""

    @property
    def is_ready(self) -> bool:
        """Whether a request may be sent now. It is not while its servers are being looked at."""

    def stream(self, flight: InFlightRequest, body: Mapping[str, Any]) -> AsyncGenerator[Chunk | None]:
        """As `Client.stream`."""


class Driver:
    """One run. The callbacks are called on the event loop."""

    def __init__(
        self,
        scenario: Scenario,
        client: Client,
        model: str,
        *,
        timeout_s: float | None = None,
        ask_for_ids: bool = True,
        extra_body: Callable[[Request], Mapping[str, Any]] | None = None,
        on_end: Callable[[InFlightRequest], None] | None = None,
        proxy: Proxy | None = None,
    ) -> None:
        self.scenario = scenario
        self.sent: dict[str, InFlightRequest] = {}
        """By request id, in the order of sending."""
        self.stall: tuple[float, str] | None = None
        """When and why the run was given up."""
        self.cut = False
        """Whether `max_sim_time_ms` ended it."""
        self.lateness = Lateness()
        self.started_s = time.monotonic()
        self._client, self._model, self._proxy = client, model, proxy
        self._timeout_s = timeout_s or (proxy.patience_s if proxy else DEFAULT_TIMEOUT_S)
        self._excuses_queueing = timeout_s is None
        self._heard_ms = 0.0
        self._extra_body, self._on_end = extra_body, on_end
        self._asks_for_ids: bool | None = None if ask_for_ids else False
        """None until the server has shown whether it takes `return_token_ids`."""
        self._probing = asyncio.Lock()
        self._releaser = release_of(scenario)
        self._tree = PromptTree(scenario)
        self.tokens = PromptTokens(client.endpoint.tokens, client.endpoint.seed)
        self._in_flight: dict[InFlightRequest, asyncio.Task[None]] = {}
        self._last_end_ms = 0.0
        self._tasks = asyncio.TaskGroup()
        self._changed = asyncio.Event()
        limit_ms = scenario.spec.max_sim_time_ms
        self._limit_ms = inf if limit_ms is None else limit_ms

    def now(self) -> float:
        return (time.monotonic() - self.started_s) * 1000

    async def run(self) -> None:
        """Run until every request has ended, a stream has stalled, or the time limit has come."""
        self.started_s = time.monotonic()
        try:
            async with self._tasks:
                await self._serve()
                for task in self._in_flight.values():
                    task.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    @property
    def in_flight(self) -> list[InFlightRequest]:
        return list(self._in_flight)

    def cancel(self, request_id: str, reason: str | None = None, status: Status = "canceled") -> None:
        """Hang up on a request, if it is still under way."""
        flight = self.sent.get(request_id)
        if flight is not None and flight in self._in_flight:
            self._in_flight[flight].cancel()
            self._end(flight, status, reason)

    async def _serve(self) -> None:
        releaser, looked_ms = self._releaser, 0.0
        while not self.stall:
            now, is_held = self.now(), self._proxy is not None and not self._proxy.is_ready
            more_to_come = not releaser.exhausted and releaser.next_ms <= self._limit_ms
            if now > self._limit_ms or not (self._in_flight or more_to_come):
                self.cut = bool(self._in_flight) or not releaser.exhausted
                return
            if is_held:
                # The hold makes a request late only if it has a time of its own.
                if releaser.next_ms <= self._last_end_ms:
                    self._last_end_ms = now
            elif releaser.next_ms <= now:
                # A request that waited for a place or for another's end is due only since then.
                due_ms = max(releaser.next_ms, self._last_end_ms)
                self._send(releaser.pop(now), now)
                await asyncio.sleep(0)
                self.lateness.note(due_ms, self.now())
                continue
            if now - looked_ms >= 10 * _TICK_MS:
                looked_ms = now
                if self._stalled(now):
                    return
            next_ms, tick_ms = inf if is_held else releaser.next_ms, _TICK_MS if self._in_flight or is_held else inf
            await self._sleep_until(min(next_ms, self._limit_ms, now + tick_ms))

    async def _sleep_until(self, due_ms: float) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout((due_ms - self.now()) / 1000):
                await self._changed.wait()
        self.lateness.note(due_ms, self.now())

    def _stalled(self, now: float) -> bool:
        """Note a stall, if any. Under the default timeout, a request may wait for as long as others are served."""
        if self._excuses_queueing and now - self._heard_ms <= self._timeout_s * 1000:
            return False
        silent = [e.request.id for e in self._in_flight if now - e.heard_ms > self._timeout_s * 1000]
        if silent:
            self.stall = now, f"the server sent request {silent[0]} no output for {self._timeout_s:g} s"
        return bool(silent)

    def _send(self, request: Request, now: float) -> None:
        route = self._tree.add(request)
        body = {
            "model": self._model,
            "prompt": self.tokens.of(route, request.input_length),
            "max_tokens": request.output_length,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(self._extra_body(request) if self._extra_body else {}),
        }
        flight = self.sent[request.id] = InFlightRequest(request, route, now, heard_ms=now)
        self._in_flight[flight] = self._tasks.create_task(self._run_request(flight, body))

    async def _run_request(self, flight: InFlightRequest, body: Mapping[str, Any]) -> None:
        try:
            await self._ask(flight, body)
        except StreamError as error:
            flight.error = error
            self._end(flight, "rejected" if _is_refusal(error, flight) else "failed", str(error))
        else:
            self._end(flight, "completed", None)

    async def _ask(self, flight: InFlightRequest, body: Mapping[str, Any]) -> None:
        """Send the request, asking for token ids unless the server refuses that."""
        if self._asks_for_ids is not False:
            try:
                return await self._listen(flight, {**body, **_IDS})
            except StreamError as error:
                if not (_is_refusal(error, flight) and await self._refuses_ids(body)):
                    raise
            # The time that the refusal took is ours, not the server's.
            self.lateness.note(flight.sent_ms, now := self.now())
            flight.sent_ms, flight.heard_ms, flight.reply = now, now, Reply()
        return await self._listen(flight, body)

    async def _refuses_ids(self, body: Mapping[str, Any]) -> bool:
        """Probe with the smallest request. To send the refused one again would hide a refusal that had no cause."""
        async with self._probing:
            if self._asks_for_ids is None:
                probe = {**body, **_IDS, "prompt": [self._client.endpoint.tokens.start], "max_tokens": 1}
                status = None
                try:
                    async with aclosing(self._client.stream(probe)) as chunks:
                        await anext(chunks, None)
                except StreamError as error:
                    status = error.status
                self._asks_for_ids = self._asks_for_ids or status not in REFUSALS
        return not self._asks_for_ids

    async def _listen(self, flight: InFlightRequest, body: Mapping[str, Any]) -> None:
        reply, wanted, done = flight.reply, flight.request.output_length, False
        try:
            async with aclosing(
                self._proxy.stream(flight, body) if self._proxy else self._client.stream(body)
            ) as chunks:
                async for chunk in chunks:
                    if chunk is None:
                        done = True
                        break
                    if reply.take(chunk, now := self.now(), body["prompt"]):
                        flight.heard_ms = self._heard_ms = now
                        if self._asks_for_ids is None:
                            self._asks_for_ids = True
                    if len(reply.pieces) > 4 * wanted + _SPARE_CHUNKS:
                        raise ReplyError(f"the stream did not end: {len(reply.pieces)} chunks for {wanted} tokens")
            reply.require_whole(wanted, done=done)
        except ReplyError as error:
            raise StreamError(self._client.endpoint.quoted(str(error))) from None

    def _end(self, flight: InFlightRequest, status: Status, reason: str | None) -> None:
        if self._in_flight.pop(flight, None) is None:
            return
        flight.status, flight.reason, flight.ended_ms = status, reason, self.now()
        self._last_end_ms = flight.ended_ms
        request, length = flight.request, flight.reply.length
        if length is None:
            length = request.output_length if status == "completed" else len(flight.reply.text_times())
        self._releaser.ended(request, flight.ended_ms, status, length)
        self._changed.set()
        if self._on_end:
            self._on_end(flight)


def _is_refusal(error: StreamError, flight: InFlightRequest) -> bool:
    return error.status in REFUSALS and not flight.reply.pieces
