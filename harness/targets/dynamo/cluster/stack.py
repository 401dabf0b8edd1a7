"""One frontend with its workers: started, made sure of, and killed."""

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

from harness.errors import TargetError, UnsupportedError
from harness.spec.faults import Fault, Kill, StopFault
from harness.spec.replay import Disaggregated, ReplaySpec
from harness.targets.dynamo.arguments import cluster_arguments
from harness.targets.dynamo.cluster import model
from harness.targets.dynamo.cluster.processes import Gauges, Launcher, Process, scrape
from harness.targets.dynamo.cluster.relay import Relay
from harness.targets.http.client import Client, StreamError
from harness.targets.http.endpoint import Endpoint
from harness.targets.http.reply import Chunk
from harness.workload.request import Scenario

# A spec in the terms of Dynamo's processes, and what they cannot be made to do.


STATES = ("prefilling", "asking", "awaiting_memory", "transferring")
"""Those in which a relay can keep a handoff. The others pass inside one worker, or let the decoding start."""

_MOST_WORKERS = 32


@dataclass(frozen=True, slots=True)
class Settings:
    engines: dict[str, dict[str, Any]]
    """Each pool's `--extra-engine-args`."""
    workers: dict[str, int]
    files: dict[str, bytes]
    kv_router: bool


def settings_of(scenario: Scenario) -> Settings:
    """Raises UnsupportedError."""
    spec = scenario.spec
    _refuse_cluster(spec)
    _refuse_workload(scenario)
    for fault in spec.faults:
        _refuse_fault(fault, spec)
    arguments, files = cluster_arguments(spec)
    if arguments.get("router_config"):
        raise UnsupportedError("its KV router runs only with the default settings")
    engines: dict[str, dict[str, Any]] = {}
    for pool in spec.pools:
        engine = arguments["extra_engine_args" if pool.name == "agg" else f"{pool.name}_engine_args"]
        # A worker with no size of its own would work one out from the model.
        free = {} if engine["kv_bytes_per_token"] else {"kv_bytes_per_token": 1, "kv_transfer_bandwidth": None}
        engines[pool.name] = engine | free | {"startup_time": None}
    workers: dict[str, int] = {pool.name: pool.workers.initial_workers for pool in spec.pools}
    return Settings(engines, workers, files, kv_router="router_mode" in arguments)


def _refuse_cluster(spec: ReplaySpec) -> None:
    if sum(pool.workers.initial_workers for pool in spec.pools) > _MOST_WORKERS:
        raise UnsupportedError(f"each worker is a process, and it starts at most {_MOST_WORKERS}")
    if isinstance(spec.topology, Disaggregated):
        if spec.topology.rendezvous_first == "destination":
            raise UnsupportedError(
                "Dynamo's frontend calls the prefill worker first, so the destination cannot be early"
            )
        if "handoff_session_timeout_ms" in spec.topology.model_dump(exclude_defaults=True):
            raise UnsupportedError("it cannot set `handoff_session_timeout_ms`")


def _refuse_workload(scenario: Scenario) -> None:
    for request in scenario.requests:
        if request.output_token_ids is not None and len(scenario.requests) > 1:
            raise UnsupportedError(f"request {request.id!r} has `output_token_ids`, and the mocker's output is random")


def _refuse_fault(fault: Fault, spec: ReplaySpec) -> None:
    assert isinstance(fault, StopFault | Kill), "the table of targets lists no other kind"
    if fault.state not in STATES:
        raise UnsupportedError(f"a fault can strike in {', '.join(STATES)}, and not in `{fault.state}`")
    if sum(other.request == fault.request for other in spec.faults) > 1:
        raise UnsupportedError(f"request {fault.request!r} has more than one fault")
    if fault.kind == "kill" and any(pool.workers.initial_workers > 1 for pool in spec.pools):
        raise UnsupportedError("a replaced worker takes a random place in the turns, so `kill` needs one worker a pool")


_START_S = 120
_POLL_S = 0.03
_PORTS = range(10_000, 30_000)
"""Below those that the kernel hands out, so that none is taken between our look and the worker's start."""


@dataclass(slots=True, eq=False)
class Worker:
    pool: str
    process: Process
    metrics_port: int


class Stack:
    """Use it with `async with`."""

    def __init__(self, settings: Settings, launcher: Launcher, folder: Path, relay: Relay) -> None:
        self._settings, self._launcher, self._folder, self._relay = settings, launcher, folder, relay
        self._ports = iter(random.sample(_PORTS, 1000))
        self._port = self._free_port()
        self.endpoint = Endpoint(f"http://127.0.0.1:{self._port}/v1", tokens=range(model.VOCABULARY, 2**31), seed=0)
        self.pools: dict[str, list[Worker]] = {}
        """Under round robin, in the order of their turns."""
        self.everyone: list[tuple[str, int, Process]] = []
        """Each worker's pool and number, those that were killed too."""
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
        """Dynamo's logs and handoff frames will know the request by `uuid`."""
        headers = {"x-dynamo-request-id": uuid}
        async with Client(self.endpoint, headers) as client, aclosing(client.stream(body)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def gauges(self) -> dict[tuple[str, int], Gauges]:
        return {
            (pool, number): await scrape(worker.metrics_port, self._settings.engines[pool]["num_gpu_blocks"])
            for pool, workers in self.pools.items()
            for number, worker in enumerate(workers)
        }

    async def require_alive(self) -> None:
        running = await self._launcher.running()
        for process in self._alive:
            if process.pid not in running:
                raise TargetError(f"Dynamo's {process.name} ended by itself.{process.stderr_tail()}")
        if self._relay.garbled:
            raise TargetError(f"the handoff protocol is not that of Dynamo 1.5.1: {self._relay.garbled}")

    async def kill(self, pool: str) -> None:
        """The pool's only worker."""
        [worker] = self.pools[pool]
        self._alive.remove(worker.process)
        await self._launcher.kill(worker.process)

    async def replace(self, pool: str) -> None:
        """Start an empty worker in place of the one that was killed."""
        # Its lease would run out only after some ten seconds.
        for entry in (self._folder / "discovery").rglob(f"*%2F{self.pools[pool][0].process.instance:x}"):
            entry.unlink(missing_ok=True)
        self.pools[pool] = [await self._start_worker(pool)]
        self.everyone.append((pool, 0, self.pools[pool][0].process))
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
        self.everyone = [(w.pool, n, w.process) for workers in self.pools.values() for n, w in enumerate(workers)]

    async def _start_worker(self, pool: str) -> Worker:
        arguments = ["--model-path", str(self._folder / "model"), "--model-name", model.NAME]
        arguments += ["--extra-engine-args", f"{pool}.json", "--disaggregation-mode", pool]
        arguments += ["--kv-bytes-per-token", str(self._settings.engines[pool]["kv_bytes_per_token"])]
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
        return Worker(pool, process, port)

    async def _await_service(self) -> None:
        """Health checks say nothing of this. Probe until every worker serves, and learn the order of their turns."""
        deadline, trouble = time.monotonic() + _START_S, "not every worker got a request"
        served: dict[str, list[Worker]] = {pool: [] for pool in self.pools}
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
                await self.drained(_START_S)
                return
        raise TargetError(f"Dynamo did not serve within {_START_S} s: {trouble}.{self.frontend.stderr_tail()}")

    def _all_serve(self, pool: str, turns: list[Worker]) -> bool:
        count = len(self.pools[pool])
        if self._settings.kv_router or count == 1:
            return len(set(turns)) == count
        # Two rounds, since a worker may have joined in the middle of the first.
        return len(set(turns[-count:])) == count and turns[-count:] == turns[-2 * count : -count]

    async def _probe(self) -> list[Worker]:
        """Its token is in no prompt of the workload, so it warms no cache."""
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

    async def drained(self, patience_s: float) -> dict[tuple[str, int], Gauges]:
        """The gauges once every worker is idle, or when patience runs out. A host that froze uses up none."""
        gauges = await self.gauges()
        for _ in range(round(patience_s / _POLL_S)):
            if all(g.idle for g in gauges.values()) or any(g.in_flight is None for g in gauges.values()):
                break
            await asyncio.sleep(_POLL_S)
            gauges = await self.gauges()
        return gauges

    def _free_port(self) -> int:
        for port in self._ports:
            with suppress(OSError), socket.socket() as trial:
                trial.bind(("127.0.0.1", port))
                return port
        raise TargetError("no port is free for Dynamo")
