"""One scenario on running servers of a known engine, watched from every side that they offer."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

from harness.errors import TargetError
from harness.events.log import Event, EventLog, Header
from harness.events.quirks import surely_fits
from harness.replayer.header import make_header
from harness.targets.http.client import StreamError
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.http.observers import Observes, client_events, merge
from harness.targets.http.prompt_tokens import chance_tokens
from harness.targets.servers.burst import Burst, is_burst
from harness.targets.servers.engine import ANSWER_S, Body, Server
from harness.targets.servers.kv_events import KvStream
from harness.targets.servers.leaks import GRACE_S, ServerDown
from harness.targets.servers.proxy import Proxy, Tasks, Trip
from harness.targets.servers.reference import MOST_SAMPLES, Reference, Sample
from harness.targets.servers.refusals import require_schedulable
from harness.targets.servers.resends import Resends, is_resend
from harness.targets.servers.site import Pools, Site, connect
from harness.targets.servers.vllm import VllmServer
from harness.workload.request import Request, Scenario

_ON_WORKER = ["pool", "worker"]
_FIRST_MARKERS, _FIRST_MARKER_S = 4, 0.5
_TWIN_BIAS, _TWIN_TOKENS, _TWIN_GROUPS = 50.0, 8, 36
_BUSY_S = 1.0


def can_pause(site: Site, server: Server, scenario: Scenario) -> bool:
    return site.disposable and server.can_pause and not server.unmodelled and is_burst(scenario)


class Run:
    """The servers have described themselves, and the scenario agrees with them."""

    def __init__(
        self, scenario: Scenario, site: Site, pools: Pools, stack: AsyncExitStack, timeouts: tuple[float | None, float]
    ) -> None:
        """`timeouts` are the user's, and the one to use without it."""
        self._scenario, self._site, self._pools, self._stack = scenario, site, pools, stack
        self._first, self._last = pools[scenario.spec.pools[0].name][0], pools[scenario.spec.pools[-1].name][0]
        self._header = make_header(scenario, "", "real", {}, self._last.version)
        if not site.disposable:
            require_schedulable(scenario, self._header["pools"])
        self._errors: list[BaseException] = []
        tasks = Tasks(self._note_error)
        stack.push_async_callback(tasks.aclose)
        self._proxy = Proxy(scenario, pools, tasks, site.processes, self._reconnect, timeouts[1])
        self._timeout_s = timeouts[0] or self._proxy.patience_s
        self._driver = self._proxy.driver = Driver(
            scenario,
            self._last.client,
            self._last.model,
            timeout_s=timeouts[0],
            ask_for_ids=False,
            extra_body=self._fields,
            on_end=self._ended,
            proxy=self._proxy,
        )
        self._name = secrets.token_hex(16)
        self._is_cold = self._last.client.endpoint.seed is None
        self._unmodelled = self._first.unmodelled or self._last.unmodelled
        self._unseen: list[str] = []
        self._streams: list[KvStream] = []
        self._biases: dict[str, dict[str, float]] = {}
        self._counts: dict[Server, int | None] = {}
        self._events: list[Event] = []
        self._observes: Observes = {"placed": _ON_WORKER}

    @property
    def flights(self) -> list[InFlightRequest]:
        return list(self._driver.sent.values())

    async def log(self, target: str) -> EventLog:
        proxy, driver, resends = self._proxy, self._driver, Resends(self._proxy)
        try:
            await proxy.leaks.begin(proxy.waits.hold_s + GRACE_S if self._site.disposable else _BUSY_S)
            await self._begin_watching()
            await self._drive()
        except (ServerDown, StreamError) as error:
            raise TargetError(f"{target} could not begin: {error}") from None
        reference = None
        try:
            if not (driver.stall or driver.cut):
                await resends.send(self._timeout_s)
            if not (driver.stall or driver.cut):
                await proxy.settle()
                await self._end_watching()
                reference = await self._judge_tokens(resends.samples)
        except ServerDown as error:
            self._note_error(error)
        if self._errors:
            raise self._errors[0]
        events, observes = client_events(driver)
        self._place_tokens(events, observes)
        events, observes = merge(events, observes, [self, proxy.leaks, resends, *filter(None, [reference])])
        self._unseen += filter(None, (proxy.leaks.unseen, reference.unseen if reference else None))
        return EventLog(self._finished_header(target, observes), events)

    # Sending the workload

    async def _drive(self) -> None:
        server, driver = self._first, self._driver
        if not (isinstance(server, VllmServer) and can_pause(self._site, server, self._scenario)):
            return await driver.run()
        self._header["lockstep"] = True
        due_ms = self._scenario.requests[0].arrival_ms
        self._proxy.burst = Burst(
            server, len(self._scenario.requests), lambda: driver.lateness.note(due_ms, driver.now())
        )
        try:
            await server.pause()
            return await driver.run()
        finally:
            with suppress(StreamError):
                await server.resume()

    def _session(self, request: Request) -> str:
        return f"{self._name}-{request.index}"

    def _fields(self, request: Request) -> Body:
        session = self._session(request)
        fields = {"return_token_ids": True, "session_id": session, **self._last.named(session)}
        if self._is_cold:
            fields["cache_salt"] = self._name
        if self._scenario.spec.pools[0].rank.vllm.scheduling_policy == "priority":
            fields["priority"] = -request.priority  # vLLM serves the lowest value first.
        return fields | ({"logit_bias": self._biases[request.id]} if request.id in self._biases else {})

    def _ended(self, flight: InFlightRequest) -> None:
        self._driver.tokens.outputs[flight.request.index] = flight.request.input_length, flight.reply.token_ids
        if flight.error and flight.error.status in (401, 403):
            raise self._last.client.unusable(flight.error)
        self._proxy.ended(flight)

    async def _reconnect(self, dead: Server) -> Server:
        assert self._site.processes
        server = await connect(await self._site.processes.replace(dead.client.endpoint), self._stack, ANSWER_S)
        self._site.processes.adjust(server)
        return server

    def _note_error(self, error: BaseException) -> None:
        why = str(error)
        if not isinstance(error, ServerDown):
            self._errors.append(error)
        elif self._site.processes and (words := self._site.processes.last_words(error.server.client.endpoint)):
            why += f". It logged: {words}"
        self._driver.stall = self._driver.stall or (self._driver.now(), why)

    # Watching the caches

    async def _begin_watching(self) -> None:
        faults = self._scenario.spec.faults
        if self._unmodelled:
            self._unseen.append(f"what its cache should hold: no rule set models {self._unmodelled}")
        if self._unmodelled or not self._proxy.leaks.is_watching:
            return
        # A new server starts a new stream, and a request that is sent again stores in the first one's name.
        is_one_stream = not any(fault.kind in ("kill", "freeze") or is_resend(fault) for fault in faults)
        if self._scenario.spec.capture.blocks and self._is_cold and is_one_stream:
            await self._subscribe()
        if not faults:
            self._counts = {server: await server.preemptions() for _, _, server in self._workers()}

    async def _subscribe(self) -> None:
        pools = self._header["pools"]
        caching = [(pool, n, server) for pool, n, server in self._workers() if pools[pool]["prefix_caching"]]
        if any(server.kv_port is None for _, _, server in caching):
            self._unseen.append(f"stores and evictions: {self._first.flags['kv']}")
        elif caching and all(surely_fits(pool, self._marker_length, 2, preempted=False) for pool in pools.values()):
            self._streams = [KvStream(server, pool, n) for pool, n, server in caching]
            for stream in self._streams:
                self._proxy.tasks.create_task(stream.listen())
            # A subscriber misses whatever is published before its connection is made.
            for _ in range(_FIRST_MARKERS):
                if await self._mark(_FIRST_MARKER_S):
                    self._biases = _apart(self._header["specified"]["requests"])
                    return
            self._unseen.append(
                f"stores and evictions: no event with a session_id came from port {caching[0][2].kv_port}"
            )
            self._streams = []

    @property
    def _marker_length(self) -> int:
        return 1 + max(pool.rank.block_tokens for pool in self._scenario.spec.pools)

    async def _mark(self, timeout_s: float) -> bool:
        """Send a marker through every server, and say whether each stream has told of it."""
        session, tokens = secrets.token_hex(16), self._last.client.endpoint.tokens
        body = {"model": self._last.model, "prompt": [tokens.start] * self._marker_length, "max_tokens": 2}
        body |= {"ignore_eos": True, "temperature": 0, "stream": True, "session_id": session, "cache_salt": session}
        try:
            for turn in range(max(map(len, self._pools.values()))):
                async with (
                    asyncio.timeout(self._timeout_s),
                    aclosing(Trip(self._proxy, None, turn).stream(body)) as reply,
                ):
                    async for _ in reply:
                        pass
        except (StreamError, TimeoutError):
            return False
        await self._proxy.leaks.settle(self._proxy.waits.hold_s)
        return all([await stream.hears(session, timeout_s) for stream in self._streams])

    async def _end_watching(self) -> None:
        driver, marked_ms = self._driver, self._driver.now()
        counts = {}
        with suppress(StreamError):
            counts = {server: await server.preemptions() for server in self._counts}
        heard_all = self._streams and self._proxy.leaks.is_watching and await self._mark(ANSWER_S)
        if not self._proxy.leaks.is_watching:
            return
        for pool, worker, server in self._workers() if self._counts else ():
            if (before := self._counts[server]) is None or (after := counts.get(server)) is None:
                self._unseen.append(f"preemptions: {server.flags['preemptions']}")
                break
            self._observes["preemptions"] = [*_ON_WORKER, "count"]
            at = {"t_ms": marked_ms, "kind": "preemptions", "pool": pool, "worker": worker}
            self._events.append(at | {"count": after - before})
        if not self._streams:
            return
        if broken := next(
            (s.broken for s in self._streams if s.broken), None if heard_all else "the last did not come"
        ):
            self._unseen.append(f"stores and evictions: {broken}")
        elif self._shares_as_specified():
            self._observes |= {
                "kv_stored": [*_ON_WORKER, "first_block", "blocks"],
                "kv_removed": [*_ON_WORKER, "blocks"],
            }
            flights = {self._session(flight.request): flight for flight in driver.sent.values()}
            self._events += (event for stream in self._streams for event in stream.events(driver, flights, marked_ms))

    def _shares_as_specified(self) -> bool:
        """A server picks its own output, which only a later turn can repeat, and only if the ids were listed."""
        flights = [flight for flight in self._driver.sent.values() if flight.status == "completed"]
        is_listed = all(len(flight.reply.token_ids) == flight.reply.length for flight in flights)
        requests = self._scenario.requests
        extends = any(request.follows and request.follows.extends_prompt for request in requests)
        return not any(request.output_token_ids for request in requests) and (is_listed or not extends)

    def _workers(self) -> Iterator[tuple[str, int, Server]]:
        return ((pool, n, server) for pool, servers in self._pools.items() for n, server in enumerate(servers))

    # Judging the tokens

    async def _judge_tokens(self, resent: list[Sample]) -> Reference | None:
        if self._site.reference:
            server = await connect(self._site.reference, self._stack, ANSWER_S)
        elif "decode" in self._pools and self._last.decodes_alone:
            server = self._last
        else:
            self._unseen.append("wrong tokens: name an aggregated server of the same model, with #reference=URL")
            return None
        driver, faulty = self._driver, {fault.request for fault in self._scenario.spec.faults}
        flights = [flight for flight in driver.sent.values() if flight.reply.token_ids]
        every = -(-len(flights) // MOST_SAMPLES)
        chosen = [flight for n, flight in enumerate(flights) if n % every == 0 or flight.request.id in faulty]
        if len(chosen) < len(flights):
            self._unseen.append(
                f"wrong tokens beyond a sample of {len(chosen)} requests: send fewer to have all judged"
            )
        reference = Reference(server, driver.now, self._timeout_s, is_float32=self._first.is_float32)
        await reference.judge([*map(self._sample, chosen), *resent])
        return reference

    def _sample(self, flight: InFlightRequest) -> Sample:
        name, prompt = flight.request.id, self._driver.tokens.of(flight.route, flight.request.input_length)
        return Sample(name, "the answer", prompt, self._biases.get(name, {}), flight.reply.token_ids)

    # The log

    def observes(self) -> Observes:
        observes = dict(self._observes)
        if "prefill" in self._pools:
            observes |= {kind: _ON_WORKER for kind in self._first.milestones if kind not in Server.milestones}
        if self._proxy.has_faults:
            observes |= {"fault": ["fault"], "worker_lost": _ON_WORKER}
        if self._reuse():
            # With no pool named, reuse is held to bounds, and not to the replay's.
            is_comparable = self._is_cold and self._shares_as_specified() and not self._unmodelled
            observes["admitted"] = [*_ON_WORKER * is_comparable, "reused_input_tokens"]
        elif any(flight.status == "completed" for flight in self._driver.sent.values()):
            self._unseen.append(f"cache hits: {self._first.flags['reuse']}")
        return observes

    def events(self) -> Iterator[Event]:
        yield from self._proxy.events
        pool, fields = self._scenario.spec.pools[0].name, self.observes().get("admitted", ())
        for name, tokens in self._reuse().items():
            # A client cannot see when; it was no earlier than this.
            trip = self._proxy.trips[name]
            known = {"pool": pool, "worker": trip.workers[pool], "reused_input_tokens": tokens}
            yield {"t_ms": trip.asked_ms, "kind": "admitted", "request": name} | {key: known[key] for key in fields}
        yield from self._events

    def _reuse(self) -> dict[str, int]:
        """Return the cache hits of every completed request, or of none."""
        flights = {name: flight for name, flight in self._driver.sent.items() if flight.status == "completed"}
        trips = {name: self._proxy.trips[name] for name in flights}
        # A decode server passes on what its source reused.
        for replies in ({n: t.source_reply for n, t in trips.items()}, {n: f.reply for n, f in flights.items()}):
            if any(reply.cached_tokens is not None for reply in replies.values()) and all(
                reply.prompt_tokens is not None for reply in replies.values()
            ):
                return {name: reply.cached_tokens or 0 for name, reply in replies.items()}
        counted = {name: trip.counted_hits for name, trip in trips.items() if trip.counted_hits is not None}
        return counted if len(counted) == len(trips) else {}

    def _place_tokens(self, events: list[Event], observes: Observes) -> None:
        pool = self._scenario.spec.pools[-1].name
        for kind in observes.keys() & {"first_token", "token"}:
            observes[kind] = [*_ON_WORKER, *observes[kind]]
        for event in events:
            if event["kind"] in ("first_token", "token"):
                event |= {"pool": pool, "worker": self._proxy.trips[event["request"]].workers[pool]}

    def _finished_header(self, target: str, observes: Observes) -> Header:
        header: Header = self._header | {"target": target, "observes": observes} | self._driver.lateness.header()
        for pool, servers in self._pools.items():
            entry, settings = header["pools"][pool], servers[0].settings
            entry["max_model_len"] = settings.get("max_model_len", entry["max_model_len"])
            # An admission is dated at the send, which says nothing of how many ran at once.
            for key in ("max_num_seqs", *("num_blocks", "prefix_caching") * bool(self._unmodelled)):
                del entry[key]
        server: dict[str, Any] = {"chance_tokens": 0 if self._is_cold else None}
        if self._is_cold and not self._site.processes:
            server["chance_tokens"] = chance_tokens(self._last.client.endpoint.tokens)
        if self._last.reserved_tokens:
            server["reserved_tokens"] = self._last.reserved_tokens
        if "admitted" not in observes and self._proxy.leaks.hit_tokens(self._first):
            server["has_hits"] = True
        if "prefill" in self._pools:
            server["patience_ms"] = self._proxy.waits.patience_s * 1000
        header["specified"]["server"] = server | {"unseen": list(dict.fromkeys(self._unseen))}
        return header


def _apart(requests: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Bias equal prompts towards different tokens. A workload's outputs share nothing, and a model's would."""
    twins = defaultdict(list)
    for one in requests:
        is_shared = one.get("prefix_length", 0) >= one["input_length"]
        twins[one["prefix_of"] if is_shared else one["request"], one["input_length"]].append(one["request"])
    return {
        name: {str(_TWIN_TOKENS * (1 + number % _TWIN_GROUPS) + n): _TWIN_BIAS for n in range(_TWIN_TOKENS)}
        for names in twins.values()
        for number, name in enumerate(names)
        if len(names) > 1
    }
