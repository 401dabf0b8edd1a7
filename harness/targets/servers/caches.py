"""Watching the caches of a run's servers: each store and eviction, and the number of preemptions."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import aclosing, suppress
from typing import Any

from harness.events.log import Event, Header
from harness.events.quirks import surely_fits
from harness.targets.http.client import StreamError
from harness.targets.http.driver import REFUSALS, InFlightRequest
from harness.targets.http.observers import Observes
from harness.targets.servers.engine import ANSWER_S, Server
from harness.targets.servers.kv_events import KvStream
from harness.targets.servers.leaks import ServerDown
from harness.targets.servers.proxy import Proxy, Trip
from harness.targets.servers.resends import is_resend
from harness.targets.servers.site import ON_WORKER, workers_of

_FIRST_MARKERS, _FIRST_MARKER_S = 4, 0.5
_TWIN_BIAS, _TWIN_TOKENS, _TWIN_GROUPS = 50.0, 8, 36


class Caches:
    def __init__(self, proxy: Proxy, header: Header, timeout_s: float) -> None:
        self._proxy, self._header, self._timeout_s = proxy, header, timeout_s
        self._spec = proxy.driver.scenario.spec
        self._last = proxy.pools[self._spec.pools[-1].name][0]
        self._marker_length = 1 + max(pool.rank.block_tokens for pool in self._spec.pools)
        self._streams: list[KvStream] = []
        self._counts: dict[Server, int | None] = {}
        self._events: list[Event] = []
        self._observes: Observes = {}
        self.biases: dict[str, dict[str, float]] = {}
        """The `logit_bias` of each request that needs one."""
        self.unseen: list[str] = []

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    async def begin(self) -> None:
        faults = self._spec.faults
        # A new server starts a new stream, and a request that is sent again stores in the first one's name.
        is_one_stream = not any(fault.kind in ("kill", "freeze") or is_resend(fault) for fault in faults)
        if self._spec.capture.blocks and self._last.client.endpoint.seed is None and is_one_stream:
            await self._subscribe()
        if faults:
            return
        # Outputs that are equal take less room, so that the server would evict later than a replay.
        tokens = sum(request.input_length + request.output_length for request in self._proxy.driver.scenario.requests)
        if any(tokens > pool.rank.num_gpu_blocks * pool.rank.block_tokens for pool in self._spec.pools):
            self.biases = _apart(self._header["specified"]["requests"])
        self._counts = {server: await server.preemptions() for _, _, server in workers_of(self._proxy.pools)}

    async def end(self, flights: Mapping[str, InFlightRequest] | None) -> None:
        """`flights` are by session, or None if their tokens do not share just what the workload's do."""
        proxy, marked_ms = self._proxy, self._proxy.driver.now()
        counts = {}
        with suppress(StreamError):
            counts = {server: await server.preemptions() for server in self._counts}
        heard_all = self._streams and proxy.leaks.sees_only_ours and await self._mark(ANSWER_S)
        if not proxy.leaks.sees_only_ours:
            return
        for pool, worker, server in workers_of(proxy.pools) if self._counts else ():
            if (before := self._counts[server]) is None or (after := counts.get(server)) is None:
                self.unseen.append(f"preemptions: {server.flags['preemptions']}")
                break
            self._observes["preemptions"] = [*ON_WORKER, "count"]
            at = {"t_ms": marked_ms, "kind": "preemptions", "pool": pool, "worker": worker}
            self._events.append(at | {"count": after - before})
        if not self._streams:
            return
        broken = next((s.broken for s in self._streams if s.broken), None if heard_all else "the last did not come")
        if broken:
            self.unseen.append(f"stores and evictions: {broken}")
        elif flights is not None:
            self._observes |= {"kv_stored": [*ON_WORKER, "first_block", "blocks"], "kv_removed": [*ON_WORKER, "blocks"]}
            asked_ms = {name: trip.asked_ms or 0.0 for name, trip in proxy.trips.items()}
            for stream in self._streams:
                self._events += stream.events(proxy.driver, flights, asked_ms, marked_ms)

    def observes(self) -> Observes:
        return self._observes

    def events(self) -> Iterator[Event]:
        return iter(self._events)

    async def _subscribe(self) -> None:
        pools = self._header["pools"]
        caching = [(s, pool, n) for pool, n, s in workers_of(self._proxy.pools) if pools[pool]["prefix_caching"]]
        if any(server.kv_port is None for server, _, _ in caching):
            self.unseen.append(f"stores and evictions: {self._last.flags['kv']}")
        elif caching and all(surely_fits(pool, self._marker_length, 2, preempted=False) for pool in pools.values()):
            self._streams = [KvStream(*worker) for worker in caching]
            listeners = [self._proxy.tasks.create_task(stream.listen()) for stream in self._streams]
            try:
                # A subscriber misses whatever is published before its connection is made.
                for _ in range(_FIRST_MARKERS):
                    if await self._mark(_FIRST_MARKER_S):
                        self.biases = _apart(self._header["specified"]["requests"])
                        return
                why = f"no event with a session_id came from port {caching[0][0].kv_port}"
            except ServerDown as error:
                why = str(error)  # The workload shows what is wrong with it.
            self.unseen.append(f"stores and evictions: {why}")
            self._streams = []
            for listener in listeners:
                listener.cancel()

    async def _mark(self, timeout_s: float) -> bool:
        """Send a marker through every server, and say whether each stream has told of it. Raises ServerDown."""
        session, tokens, proxy = secrets.token_hex(16), self._last.client.endpoint.tokens, self._proxy
        body = {"model": self._last.model, "prompt": [tokens.start] * self._marker_length, "max_tokens": 2}
        body |= {"ignore_eos": True, "temperature": 0, "stream": True, "session_id": session, "cache_salt": session}
        try:
            for turn in range(max(map(len, proxy.pools.values()))):
                async with asyncio.timeout(self._timeout_s), aclosing(Trip(proxy, None, turn).stream(body)) as reply:
                    async for _ in reply:
                        pass
        except TimeoutError:
            raise ServerDown(self._last, f"a request of one block got no answer in {self._timeout_s:g} s") from None
        except StreamError as error:
            if error.status in (*REFUSALS, 429):
                return False
            raise ServerDown(self._last, f"a request of one block failed ({error})") from None
        await proxy.leaks.settle(proxy.waits.hold_s)
        return all([await stream.hears(session, timeout_s) for stream in self._streams])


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
