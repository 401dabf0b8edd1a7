"""One scenario on running servers of a known engine, watched from every side that they offer."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any

from harness.errors import TargetError
from harness.events.log import Event, EventLog, Header
from harness.replayer.header import make_header
from harness.targets.http.client import StreamError
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.http.observers import Observer, Observes, client_events, merge
from harness.targets.http.prompt_tokens import chance_tokens
from harness.targets.servers.burst import Burst, is_burst
from harness.targets.servers.caches import Caches
from harness.targets.servers.engine import ANSWER_S, Body, Server
from harness.targets.servers.leaks import GRACE_S, ServerDown
from harness.targets.servers.proxy import Proxy, Tasks
from harness.targets.servers.reference import MOST_SAMPLES, Reference, Sample
from harness.targets.servers.refusals import require_schedulable
from harness.targets.servers.resends import Resends
from harness.targets.servers.site import ON_WORKER, Pools, Site, connect
from harness.targets.servers.vllm import VllmServer
from harness.workload.request import Request, Scenario

_BUSY_S = 1.0

_log = logging.getLogger("harness")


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
        unmodelled = self._first.unmodelled or self._last.unmodelled
        self._unknown_cache = unmodelled and f"no rule set models {unmodelled}"
        """Why no replay says what the caches should hold."""
        self._by_chance: set[bool] = set()
        """As `chance_blocks` gives."""
        self._caches = Caches(self._proxy, self._header, self._timeout_s)
        self._unseen: list[str] = []

    @property
    def flights(self) -> list[InFlightRequest]:
        return list(self._driver.sent.values())

    async def log(self, target: str) -> EventLog:
        proxy, driver, resends = self._proxy, self._driver, Resends(self._proxy)
        judge = await connect(self._site.reference, self._stack, ANSWER_S) if self._site.reference else None
        try:
            await proxy.leaks.begin(proxy.waits.hold_s + GRACE_S if self._site.disposable else _BUSY_S)
            if proxy.leaks.sees_only_ours and not self._unknown_cache:
                await self._caches.begin()
            await self._drive()
        except (ServerDown, StreamError) as error:
            raise TargetError(f"{target} could not begin: {error}") from None
        reference = None
        try:
            if not (driver.stall or driver.cut):
                await resends.send(self._timeout_s)
            if not (driver.stall or driver.cut):
                await proxy.settle()
            self._doubt_caches()
            if not (driver.stall or driver.cut):
                await self._end_watching()
                reference = await self._judge_tokens(judge, resends.samples)
        except ServerDown as error:
            self._note_error(error)
        if self._errors:
            raise self._errors[0]
        events, observes = client_events(driver)
        self._place_tokens(events, observes)
        observers: list[Observer] = [self, self._caches, proxy.leaks, resends, *filter(None, [reference])]
        events, observes = merge(events, observes, observers)
        cache = self._unknown_cache and f"what its cache should hold: {self._unknown_cache}"
        tokens = reference.unseen if reference else None
        self._unseen += filter(None, (cache, *self._caches.unseen, proxy.leaks.unseen, tokens))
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
            try:
                await server.resume()
            except StreamError as error:
                base = server.client.endpoint.base
                _log.warning("The server at %s may still be paused, since POST /resume failed: %s", base, error)

    def _session(self, request: Request) -> str:
        return f"{self._name}-{request.index}"

    def _fields(self, request: Request) -> Body:
        session = self._session(request)
        fields = {"return_token_ids": True, "session_id": session, **self._last.named(session)}
        if self._is_cold:
            fields["cache_salt"] = self._name
        if self._scenario.spec.pools[0].rank.vllm.scheduling_policy == "priority":
            fields["priority"] = -request.priority  # vLLM serves the lowest value first.
        return fields | ({"logit_bias": bias} if (bias := self._caches.biases.get(request.id)) else {})

    def _ended(self, flight: InFlightRequest) -> None:
        self._driver.tokens.outputs[flight.request.index] = flight.request.input_length, flight.reply.token_ids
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

    # What a replay can say of the caches

    def _doubt_caches(self) -> None:
        driver, leaks, spec = self._driver, self._proxy.leaks, self._scenario.spec
        if self._shares_as_specified():
            prompts = [(flight.route, flight.request.input_length) for flight in self.flights]
            sizes = {pool.rank.block_tokens for pool in spec.pools}
            self._by_chance = {is_hit for size in sizes for is_hit in driver.tokens.chance_blocks(prompts, size)}
        if True in self._by_chance:
            self._unseen.append("exact cache hits: prompts share blocks by chance. Name more ids, as #tokens=300-29999")
        elif self._by_chance and self._caches.has_streams:
            self._unseen.append("stores and evictions: outputs share blocks by chance")
        if "agg" in self._pools and leaks.has_fetched(self._first):
            self._unknown_cache = self._unknown_cache or "no rule set models a cache behind a KV connector"
        ours = sum(flight.request.input_length + flight.request.output_length for flight in self.flights)
        for pool in spec.pools:
            # Their outputs are not counted, so half of the cache is left for those.
            others = max(map(leaks.others_tokens, self._pools[pool.name]))
            if others and 2 * (ours + others) > pool.rank.num_gpu_blocks * pool.rank.block_tokens:
                self._unknown_cache = self._unknown_cache or "others than this run may have filled it"

    async def _end_watching(self) -> None:
        if not self._unknown_cache:
            flights = {self._session(flight.request): flight for flight in self.flights}
            await self._caches.end(flights if self._shares_as_specified() and not self._by_chance else None)

    def _shares_as_specified(self) -> bool:
        """A server picks its own output, which only a later turn can repeat, and only if the ids were listed."""
        flights = [flight for flight in self._driver.sent.values() if flight.status == "completed"]
        is_listed = all(len(flight.reply.token_ids) == flight.reply.length for flight in flights)
        requests = self._scenario.requests
        extends = any(request.follows and request.follows.extends_prompt for request in requests)
        return not any(request.output_token_ids for request in requests) and (is_listed or not extends)

    # Judging the tokens

    async def _judge_tokens(self, server: Server | None, resent: list[Sample]) -> Reference | None:
        if not server and "decode" in self._pools and self._last.decodes_alone:
            server = self._last
        if not server:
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
        is_float32 = self._first.is_float32 and self._last.is_float32
        reference = Reference(server, driver.now, self._timeout_s, is_float32=is_float32)
        await reference.judge([*map(self._sample, chosen), *resent])
        return reference

    def _sample(self, flight: InFlightRequest) -> Sample:
        name, prompt = flight.request.id, self._driver.tokens.of(flight.route, flight.request.input_length)
        return Sample(name, "the answer", prompt, self._caches.biases.get(name, {}), flight.reply.token_ids)

    # The log

    def observes(self) -> Observes:
        observes: Observes = {"placed": ON_WORKER}
        if "prefill" in self._pools:
            observes |= {kind: ON_WORKER for kind in self._first.milestones if kind not in Server.milestones}
        if self._proxy.has_faults:
            observes |= {"fault": ["fault"], "worker_lost": ON_WORKER}
        if self._reuse():
            # With no pool named, reuse is held to bounds, and not to the replay's.
            is_known = self._is_cold and not self._unknown_cache and True not in self._by_chance
            is_comparable = is_known and self._shares_as_specified()
            observes["admitted"] = [*ON_WORKER * is_comparable, "reused_input_tokens"]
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
            observes[kind] = [*ON_WORKER, *observes[kind]]
        for event in events:
            if event["kind"] in ("first_token", "token"):
                event |= {"pool": pool, "worker": self._proxy.trips[event["request"]].workers[pool]}

    def _finished_header(self, target: str, observes: Observes) -> Header:
        header: Header = self._header | {"target": target, "observes": observes} | self._driver.lateness.header()
        for pool, servers in self._pools.items():
            entry, settings = header["pools"][pool], servers[0].settings
            entry["max_model_len"] = settings.get("max_model_len", entry["max_model_len"])
            # An admission is dated at the send, which says nothing of how many ran at once.
            for key in ("max_num_seqs", *("num_blocks", "prefix_caching") * bool(self._unknown_cache)):
                del entry[key]
        if self._proxy.leaks.others_tokens(self._first):
            header.pop("lockstep", None)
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
