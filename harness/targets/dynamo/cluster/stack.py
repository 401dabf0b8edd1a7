"""One frontend with its workers: starting them, waiting until they serve, and killing them."""

import asyncio
import json
import random
import socket
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from harness.errors import TargetError
from harness.targets.dynamo.cluster import model
from harness.targets.dynamo.cluster.processes import Launcher, Process
from harness.targets.dynamo.cluster.relay import Relay
from harness.targets.dynamo.cluster.settings import Settings
from harness.targets.http.client import Client, StreamError
from harness.targets.http.endpoint import Endpoint
from harness.targets.http.metrics import MetricsEndpoint, MetricsObserver, WorkerId
from harness.targets.http.reply import Chunk

_START_S = 120
_POLL_S = 0.03
_PORTS = range(10_000, 30_000)
"""Below those that the kernel hands out, so that none is taken between our look and the worker's start."""


@dataclass(slots=True, eq=False)
class MockWorker:
    pool: str
    process: Process
    metrics_port: int


class Stack:
    """The running processes. Use it with `async with`."""

    def __init__(self, settings: Settings, launcher: Launcher, folder: Path, relay: Relay) -> None:
        self._settings, self._launcher, self._folder, self._relay = settings, launcher, folder, relay
        self._ports = iter(random.sample(_PORTS, 1000))
        self._port = self._free_port()
        self.endpoint = Endpoint(f"http://127.0.0.1:{self._port}/v1", tokens=model.PROMPT_TOKENS, seed=0)
        self.pools: dict[str, list[MockWorker]] = {}
        """Under round robin, in the order of their turns."""
        self.all_workers: list[tuple[str, int, Process]] = []
        """Each worker's pool and number, those that were killed too."""
        self.metrics = MetricsObserver(self._metrics_endpoints)
        self._alive: list[Process] = []

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._relay.close()
        await self._launcher.kill(*self._alive)

    async def stream(self, body: Mapping[str, Any], uuid: str) -> AsyncGenerator[Chunk | None]:
        """Send a request, which Dynamo's logs and handoff frames will know by `uuid`."""
        headers = {"x-dynamo-request-id": uuid}
        async with Client(self.endpoint, headers) as client, aclosing(client.stream(body)) as chunks:
            async for chunk in chunks:
                yield chunk

    def workers_of(self, uuid: str) -> dict[str, int]:
        """Return, by pool, the worker whose log says that it received the request."""
        return {pool: number for pool, number, process in self.all_workers if uuid in process.received}

    async def require_alive(self) -> None:
        running = await self._launcher.running()
        for process in self._alive:
            if process.pid not in running:
                raise TargetError(f"Dynamo's {process.name} ended by itself.{process.stderr_tail()}")
        if self._relay.garbled:
            raise TargetError(f"the handoff protocol is not that of Dynamo 1.5 or 1.6: {self._relay.garbled}")

    async def kill(self, pool: str) -> None:
        """Kill the pool's only worker."""
        [worker] = self.pools[pool]
        self._alive.remove(worker.process)
        await self._launcher.kill(worker.process)

    async def replace(self, pool: str) -> None:
        """Start an empty worker in place of the one that was killed."""
        # Its lease would run out only after some ten seconds.
        for entry in (self._folder / "discovery").rglob(f"*%2F{self.pools[pool][0].process.instance:x}"):
            entry.unlink(missing_ok=True)
        self.pools[pool] = [await self._start_worker(pool)]
        self.all_workers.append((pool, 0, self.pools[pool][0].process))
        await self._await_service()

    async def _start(self) -> None:
        settings = self._settings
        model.write_model(self._folder / "model")
        for name, content in settings.files.items():
            (self._folder / name).write_bytes(content)
        arguments = ["--http-host", "127.0.0.1", "--http-port", str(self._port), "--router-mode"]
        if settings.kv_router:
            arguments += ["kv", "--router-min-initial-workers", str(min(settings.workers.values()))]
        else:
            arguments.append("round-robin")
        self.frontend = await self._launcher.spawn("frontend", "dynamo.frontend", arguments, self._folder)
        self._alive.append(self.frontend)
        for pool, count in settings.workers.items():
            (self._folder / f"{pool}.json").write_text(json.dumps(settings.engines[pool]))
            self.pools[pool] = [await self._start_worker(pool) for _ in range(count)]
        await self._await_service()
        self.all_workers = [(w.pool, n, w.process) for workers in self.pools.values() for n, w in enumerate(workers)]

    async def _start_worker(self, pool: str) -> MockWorker:
        arguments = ["--model-path", str(self._folder / "model"), "--model-name", model.NAME]
        arguments += ["--extra-engine-args", f"{pool}.json", "--disaggregation-mode", pool]
        arguments += ["--kv-bytes-per-token", str(self._settings.pools[pool].rank.transfer_bytes_per_token or 1)]
        if pool == "prefill":
            bootstrap = self._free_port()
            try:
                await self._relay.listen(bootstrap)
            except OSError as error:
                raise TargetError(f"recording a handoff needs the IPv6 loopback address: {error.strerror}") from None
            arguments += ["--bootstrap-ports", str(bootstrap)]
        # The frontend fetches the model from this port. Without it, it would try a download.
        port = self._free_port()
        process = await self._launcher.spawn(
            f"{pool} worker", "dynamo.mocker", arguments, self._folder, DYN_SYSTEM_PORT=str(port)
        )
        self._alive.append(process)
        return MockWorker(pool, process, port)

    async def _await_service(self) -> None:
        """Probe until every worker serves, which health checks do not show, and learn the round robin's order."""
        deadline, trouble = time.monotonic() + _START_S, "not every worker got a request"
        served: dict[str, list[MockWorker]] = {pool: [] for pool in self.pools}
        while time.monotonic() < deadline:
            await self.require_alive()
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    for worker in await self._probe():
                        served[worker.pool].append(worker)
            except (StreamError, TimeoutError) as error:
                trouble = str(error) or "a request got no answer"
                served = {pool: [] for pool in self.pools}
                await asyncio.sleep(_POLL_S)
            if all(self._all_serve(pool, turns) for pool, turns in served.items()):
                if not self._settings.kv_router:
                    self.pools = {pool: turns[-len(self.pools[pool]) :] for pool, turns in served.items()}
                await self.metrics.wait_until_idle(_START_S)
                return
        raise TargetError(f"Dynamo did not serve within {_START_S} s: {trouble}.{self.frontend.stderr_tail()}")

    def _all_serve(self, pool: str, turns: list[MockWorker]) -> bool:
        count = len(self.pools[pool])
        if self._settings.kv_router or count == 1:
            return len(set(turns)) == count
        # Two rounds, since a worker may have joined in the middle of the first.
        return len(set(turns[-count:])) == count and turns[-count:] == turns[-2 * count : -count]

    async def _probe(self) -> list[MockWorker]:
        """Return the workers that serve one small request. Its token is in no prompt, so it warms no cache."""
        uuid, token = str(uuid4()), random.randrange(1, model.VOCABULARY)
        body = {"model": model.NAME, "prompt": [token], "max_tokens": 1, "ignore_eos": True, "stream": True}
        if not [chunk async for chunk in self.stream(body, uuid) if chunk]:
            raise StreamError("a request got no token")
        workers = [worker for workers in self.pools.values() for worker in workers]
        for worker in workers:
            worker.process.catch_up()
        servers = [worker for worker in workers if uuid in worker.process.received]
        if len(servers) != len(self.pools):
            raise StreamError("a request did not pass through every pool")
        return servers

    def _metrics_endpoints(self) -> dict[WorkerId, MetricsEndpoint]:
        return {
            (pool, number): MetricsEndpoint(
                f"http://127.0.0.1:{worker.metrics_port}/metrics", self._settings.pools[pool].rank.num_gpu_blocks
            )
            for pool, workers in self.pools.items()
            for number, worker in enumerate(workers)
        }

    def _free_port(self) -> int:
        for port in self._ports:
            with suppress(OSError), socket.socket() as trial:
                trial.bind(("127.0.0.1", port))
                return port
        raise TargetError("no port is free for Dynamo")
