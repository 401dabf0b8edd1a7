"""A server's KV events, as stores and evictions of the run's own blocks.

Nothing tells a subscriber that it is connected, or that it has heard everything. So a *marker*, a request of one block,
is sent before the workload and after it, and its store is awaited.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import count
from math import inf
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio

from harness.engine.sequence import block_names, stretches
from harness.events.log import Event
from harness.targets.http.driver import Driver, InFlightRequest
from harness.targets.servers.engine import Server
from harness.workload.prompts import to_path

_Hash = int | bytes
_MOST_BYTES = 1 << 26


class _Change(msgspec.Struct):
    type: str
    block_hashes: list[_Hash] = []
    parent_block_hash: _Hash | None = None
    token_ids: list[int] = []
    session_id: str | None = None


class _Batch(msgspec.Struct, array_like=True):
    time_s: float
    changes: list[_Change]


class KvStream:
    def __init__(self, server: Server, pool: str, worker: int) -> None:
        self.server, self._place = server, {"pool": pool, "worker": worker}
        self.broken: str | None = None
        """Why its events cannot be used."""
        self._heard: list[bytes] = []
        """Decoded, a long run's token ids would take ten times the memory."""
        self._sessions: set[str | None] = set()
        self._news = asyncio.Event()
        self._behind_s = inf
        """How far the server's clock is behind ours, at most."""

    async def listen(self) -> None:
        """Only the server's own host is dialled, whatever address it names."""
        host = urlsplit(self.server.client.endpoint.base).hostname or ""
        with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
            socket.linger, socket.rcvhwm, socket.maxmsgsize, socket.ipv6 = 0, 0, _MOST_BYTES, ":" in host
            socket.subscribe(b"")
            try:
                socket.connect(f"tcp://{f'[{host}]' if ':' in host else host}:{self.server.kv_port}")
                last = None
                while not self.broken:
                    _, number, payload = await socket.recv_multipart()
                    if last is not None and int.from_bytes(number) != last + 1:
                        self.broken = "some were lost on the way"
                    last = int.from_bytes(number)
                    self._take(payload)
            except (ValueError, msgspec.DecodeError, zmq.ZMQError):
                self.broken = "they cannot be read"
                self._news.set()

    def _take(self, payload: bytes) -> None:
        batch = msgspec.msgpack.decode(payload, type=_Batch)
        self._behind_s = min(self._behind_s, time.monotonic() - batch.time_s)
        self._heard.append(payload)
        self._sessions.update(change.session_id for change in batch.changes)
        self._news.set()

    async def hears(self, session: str, timeout_s: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while session not in self._sessions and not self.broken:
                    self._news.clear()
                    await self._news.wait()
        return session in self._sessions

    def events(
        self, driver: Driver, flights: Mapping[str, InFlightRequest], asked_ms: Mapping[str, float], until_ms: float
    ) -> list[Event]:
        """`flights` are by session. The last marker was sent at `until_ms`, and what it evicts is left out."""
        cache = _Cache(self.server.settings["block_size"], driver)
        events: list[Event] = []
        earliest_ms, kept = 0.0, 0
        for payload in self._heard:
            batch = msgspec.msgpack.decode(payload, type=_Batch)
            flight_of = [flights.get(change.session_id or "") for change in batch.changes]
            # The two clocks may drift apart, but nothing is stored for a request that has not been sent.
            earliest_ms = max([earliest_ms, *(asked_ms[flight.request.id] for flight in flight_of if flight)])
            t_ms = max((batch.time_s + self._behind_s - driver.started_s) * 1000, earliest_ms)
            for change, flight in zip(batch.changes, flight_of, strict=True):
                events += ({"t_ms": t_ms} | event | self._place for event in cache.apply(change, flight))
                kept = len(events) if flight or t_ms < until_ms else kept
        del events[kept:]
        # News of a store may trail the reply that came after it.
        latest_ms = inf
        for event in reversed(events):
            flight = driver.sent.get(event.get("request", ""))
            ended_ms = flight.ended_ms if flight and flight.status == "completed" else inf
            event["t_ms"] = latest_ms = min(event["t_ms"], latest_ms, ended_ms)
        return events


class _Cache:
    """Servers announce every copy of a block. The log has the first store and the last eviction."""

    def __init__(self, size: int, driver: Driver) -> None:
        self._size = size
        self._names: dict[_Hash, int] = {}
        self._positions: dict[_Hash | None, int] = {}
        self._copies: Counter[_Hash] = Counter()
        self._strangers = count(-1, -1)

        def tokens_of(flight: InFlightRequest) -> list[int]:
            return [*driver.tokens.of(flight.route, flight.request.input_length), *flight.reply.token_ids]

        self._tokens_of: Callable[[InFlightRequest], list[int]] = lru_cache(maxsize=256)(tokens_of)

    def apply(self, change: _Change, flight: InFlightRequest | None) -> Iterator[Event]:
        if change.type == "BlockStored":
            yield from self._store(change, flight) if flight else ()
            return
        held = change.block_hashes if change.type == "BlockRemoved" else []
        gone = []
        for block in self._copies.elements() if change.type == "AllBlocksCleared" else held:
            if self._copies[block]:  # Otherwise an earlier run stored it.
                self._copies[block] -= 1
                gone += [self._names[block]] * (not self._copies[block])
        if gone:
            yield {"kind": "kv_removed", "blocks": gone}

    def _store(self, change: _Change, flight: InFlightRequest) -> Iterator[Event]:
        size, first = self._size, self._positions.get(change.parent_block_hash, -1) + 1
        runs = stretches(to_path(flight.route, size), first, first + len(change.block_hashes))
        names, tokens = (name for run in runs for name in block_names(*run)), self._tokens_of(flight)
        event: Event | None = None
        for at, (block, name) in enumerate(zip(change.block_hashes, names, strict=True)):
            # A request that was stopped may have tokens that its client never got.
            due = tokens[(first + at) * size : (first + at + 1) * size]
            is_its_own = change.token_ids[at * size : at * size + len(due)] == due
            self._names.setdefault(block, name if is_its_own else next(self._strangers))
            self._positions[block] = first + at
            self._copies[block] += 1
            if self._copies[block] > 1:
                continue
            if event is None or event["first_block"] + len(event["blocks"]) != first + at:
                yield from filter(None, [event])
                event = {"kind": "kv_stored", "request": flight.request.id, "first_block": first + at, "blocks": []}
            event["blocks"].append(self._names[block])
        yield from filter(None, [event])
