"""Watching servers empty themselves."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator

from harness.events.log import Event
from harness.targets.http.client import StreamError
from harness.targets.http.observers import Observes
from harness.targets.servers.engine import Load, Server
from harness.targets.servers.site import Pools
from harness.util.formatting import counted

GRACE_S = 8.0
"""Beyond an engine's own bound, for its passes and its gauges."""
_FIRST_POLL_S, _LAST_POLL_S = 0.005, 0.25
_SHARED = "blocks held: other clients use the server. Run when it is idle"


class ServerDown(Exception):
    def __init__(self, server: Server, message: str) -> None:
        super().__init__(message)
        self.server = server


class Leaks:
    """Gauges name no requests, so they say something only of servers that nobody else uses."""

    def __init__(self, pools: Pools, now: Callable[[], float], *, ours: bool) -> None:
        self._pools, self._now, self._ours = pools, now, ours
        self._first: dict[Server, Load] = {}
        self._latest: dict[Server, Load] = {}
        self._leaks: list[Event] = []
        self._empty_ms: float | None = None
        self.unseen: str | None = None
        """Why the servers' load cannot be told from here."""

    @property
    def is_watching(self) -> bool:
        return not (self.unseen or self._leaks)

    def hit_tokens(self, server: Server) -> int | None:
        """Return the cache hits that a server has counted for our requests, up to the last reading."""
        first, latest = (loads[server].hit_tokens if server in loads else None for loads in (self._first, self._latest))
        return None if first is None or latest is None or not self.is_watching else latest - first

    async def begin(self, timeout_s: float) -> None:
        loads = await self._wait((), timeout_s, 0.0)
        if any(map(_holds, loads.values())):
            self.unseen = self.unseen or _SHARED
        self._first = loads

    async def settle(self, bound_s: float, *, steady_s: float = 0.0, but: Collection[Server] = ()) -> None:
        """Wait until the servers have been empty for `steady_s`, or else note what they hold. Raises ServerDown."""
        self._empty_ms = None
        if not self.is_watching:
            return
        loads = await self._wait(but, bound_s + GRACE_S, steady_s)
        for (pool, worker), server in self._servers(but):
            if not self.unseen and _holds(load := loads[server]):
                reason = f"{bound_s + GRACE_S:g} s after its last client, with a bound of {bound_s:g} s; it shows "
                reason += counted(load.requests, "request") + ", and its peer is frozen" * bool(but)
                at = {"t_ms": self._now(), "kind": "leak", "pool": pool, "worker": worker}
                self._leaks.append(at | {"used_blocks": load.used_blocks, "reason": reason})
        if self.is_watching and not but:
            self._empty_ms = self._now()

    def observes(self) -> Observes:
        final = {"worker_final": ["pool", "worker", "used_blocks", "requests"]} if self._empty_ms is not None else {}
        return {"leak": ["pool", "worker", "used_blocks", "reason"]} | final if self._leaks or not self.unseen else {}

    def events(self) -> Iterator[Event]:
        yield from self._leaks
        for (pool, worker), _ in self._servers(()) if self._empty_ms is not None else ():
            at = {"t_ms": self._now(), "kind": "worker_final", "pool": pool, "worker": worker}
            yield at | {"used_blocks": 0, "requests": []}

    def _servers(self, but: Collection[Server]) -> Iterator[tuple[tuple[str, int], Server]]:
        for pool, servers in self._pools.items():
            yield from (((pool, n), server) for n, server in enumerate(servers) if server not in but)

    async def _wait(self, but: Collection[Server], timeout_s: float, steady_s: float) -> dict[Server, Load]:
        """Only our own pauses count towards the timeout, so a host that freezes uses none of it up."""
        loads, pause_s, waited_s, changed_s = await self._read(but), _FIRST_POLL_S, 0.0, time.monotonic()
        while not self.unseen:
            unchanged_s = time.monotonic() - changed_s
            if not any(map(_holds, loads.values())):
                if unchanged_s >= steady_s:
                    break
            elif waited_s >= timeout_s:
                if unchanged_s < GRACE_S / 2 and not self._ours:
                    self.unseen = _SHARED
                break
            await asyncio.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s, min(2 * pause_s, _LAST_POLL_S)
            loads, before = await self._read(but), loads
            changed_s = changed_s if loads == before else time.monotonic()
        return loads

    async def _read(self, but: Collection[Server]) -> dict[Server, Load]:
        loads = {}
        for (pool, worker), server in self._servers(but):
            try:
                load = await server.load()
            except StreamError as error:
                raise ServerDown(server, f"{pool} worker {worker} has stopped serving ({error})") from None
            if load is None:
                self.unseen = f"blocks held: {server.flags['load']}"
                continue
            loads[server] = self._latest[server] = load
            if not self._ours and load.prompt_tokens - self._first.get(server, load).prompt_tokens > server.sent_tokens:
                self.unseen = _SHARED
        return loads


def _holds(load: Load) -> bool:
    return bool(load.requests or load.used_blocks)
