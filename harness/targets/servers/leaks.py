"""Watching servers empty themselves."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from math import inf

from harness.events.log import Event
from harness.targets.http.client import StreamError
from harness.targets.http.observers import Observes
from harness.targets.servers.engine import Load, Server
from harness.targets.servers.site import Pools, workers_of
from harness.util.formatting import counted

GRACE_S = 8.0
"""Beyond an engine's own bound, for its passes and its gauges."""
_FIRST_POLL_S, _LAST_POLL_S = 0.005, 0.25
_SHARED = "blocks held: other clients use the server. Run when it is idle"
_SEVERAL = "blocks held: its counters fell, so it has restarted, or several servers share its URL"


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
        self._stuck: dict[Server, int] = {}
        """The blocks that each held for no request before the run, and has held since."""
        self._leaks: list[Event] = []
        self._empty_ms: float | None = None
        self._blind: str | None = None
        """Why the servers' load cannot be told from here."""

    @property
    def unseen(self) -> str | None:
        if self._blind or not (stuck := sum(load.used_blocks for load in self._first.values())):
            return self._blind
        return f"blocks held: {counted(stuck, 'block')} had no request before the run, by a leak or another's handoff"

    @property
    def is_watching(self) -> bool:
        return not (self._blind or self._leaks)

    @property
    def sees_only_ours(self) -> bool:
        """Whether the caches are wholly the run's, so that a replay says what they should do."""
        return not (self.unseen or self._leaks)

    def others_tokens(self, server: Server) -> float:
        """Return how many tokens other clients are known to have put in a server's cache, up to the last reading."""
        if self._blind == _SEVERAL:
            return inf
        if self._ours or not (first := self._first.get(server)):
            return 0
        held: int = first.used_blocks * server.settings["block_size"]
        return held + max(0, self._unaccounted(server))

    def has_fetched(self, server: Server) -> bool:
        return server in self._first and self._latest[server].fetched_tokens > self._first[server].fetched_tokens

    def hit_tokens(self, server: Server) -> int | None:
        """Return the cache hits that a server has counted for our requests, up to the last reading."""
        first, latest = (loads[server].hit_tokens if server in loads else None for loads in (self._first, self._latest))
        return None if first is None or latest is None or not self.is_watching else latest - first

    async def begin(self, timeout_s: float) -> None:
        self._first, _ = await self._wait((), timeout_s, 0.0)
        self._stuck = {server: load.used_blocks for server, load in self._first.items()}
        if any(load.requests for load in self._first.values()):
            self._blind = self._blind or _SHARED

    async def settle(self, bound_s: float, *, steady_s: float = 0.0, but: Collection[Server] = ()) -> None:
        """Wait until the servers have been empty for `steady_s`, or else note what they hold. Raises ServerDown."""
        self._empty_ms = None
        if self._leaks:
            return
        loads, unchanged_s = await self._wait(but, bound_s + GRACE_S, steady_s)
        for pool, worker, server in self._servers(but):
            if self._blind or not self._holds(server):
                continue
            # A load that moves is that of a request whose cancel was lost, if it has counted just our prompts.
            if unchanged_s < GRACE_S / 2 and not self._ours and self._unaccounted(server):
                self._blind = _SHARED
                continue
            reason = f"{bound_s + GRACE_S:g} s after its last client, with a bound of {bound_s:g} s; it shows "
            reason += counted(loads[server].requests, "request") + ", and its peer is frozen" * bool(but)
            at = {"t_ms": self._now(), "kind": "leak", "pool": pool, "worker": worker, "reason": reason}
            self._leaks.append(at | {"used_blocks": loads[server].used_blocks - self._stuck.get(server, 0)})
        if self.sees_only_ours and not but:
            self._empty_ms = self._now()

    def observes(self) -> Observes:
        final = {"worker_final": ["pool", "worker", "used_blocks", "requests"]} if self._empty_ms is not None else {}
        return {"leak": ["pool", "worker", "used_blocks", "reason"]} | final if self._leaks or not self.unseen else {}

    def events(self) -> Iterator[Event]:
        yield from self._leaks
        for pool, worker, _ in self._servers(()) if self._empty_ms is not None else ():
            at = {"t_ms": self._now(), "kind": "worker_final", "pool": pool, "worker": worker}
            yield at | {"used_blocks": 0, "requests": []}

    def _servers(self, but: Collection[Server]) -> Iterator[tuple[str, int, Server]]:
        return (worker for worker in workers_of(self._pools) if worker[2] not in but)

    def _holds(self, server: Server) -> bool:
        return bool(self._latest[server].requests or self._latest[server].used_blocks > self._stuck.get(server, 0))

    def _unaccounted(self, server: Server) -> int:
        """Return by how many prompt tokens a server's count is above ours."""
        latest = self._latest[server]
        return latest.prompt_tokens - self._first.get(server, latest).prompt_tokens - server.sent_tokens

    async def _wait(
        self, but: Collection[Server], timeout_s: float, steady_s: float
    ) -> tuple[dict[Server, Load], float]:
        """Return the last loads, and for how long they have been so.

        Only our own pauses count towards the timeout, so a host that freezes uses none of it up.
        """
        loads, pause_s, waited_s, changed_s = await self._read(but), _FIRST_POLL_S, 0.0, time.monotonic()
        while not self._blind:
            if waited_s >= timeout_s if any(map(self._holds, loads)) else time.monotonic() - changed_s >= steady_s:
                break
            await asyncio.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s, min(2 * pause_s, _LAST_POLL_S)
            loads, before = await self._read(but), loads
            changed_s = changed_s if loads == before else time.monotonic()
        return loads, time.monotonic() - changed_s

    async def _read(self, but: Collection[Server]) -> dict[Server, Load]:
        loads = {}
        for pool, worker, server in self._servers(but):
            try:
                load = await server.load()
            except StreamError as error:
                raise ServerDown(server, f"{pool} worker {worker} has stopped serving ({error})") from None
            if load is None:
                self._blind = self._blind or f"blocks held: {server.flags['load']}"
                continue
            has_fallen = load.prompt_tokens < self._latest.get(server, load).prompt_tokens
            loads[server] = self._latest[server] = load
            self._stuck[server] = min(self._stuck.get(server, 0), load.used_blocks)
            if not self._ours and (has_fallen or self._unaccounted(server) > 0):
                self._blind = _SEVERAL if has_fallen or self._blind == _SEVERAL else _SHARED
        return loads
