"""The observer of workers' Prometheus metrics: their load during a run, and what they still hold after it."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from harness.errors import TargetError
from harness.events.log import Event
from harness.targets.http.observers import Observes
from harness.util.formatting import counted

WorkerId = tuple[str, int]
"""A pool, and a worker's number in it."""

_POLL_S = 0.03
_ANSWER_S = 10
_NAMES = {
    "dynamo_component_inflight_requests": "in_flight",
    "vllm:num_requests_running": "running",
    "sglang:num_running_reqs": "running",
    "vllm:num_requests_waiting": "waiting",
    "sglang:num_queue_reqs": "waiting",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:kv_cache_usage_perc": "used_blocks",
}


@dataclass(frozen=True, slots=True)
class Gauges:
    """A worker's load. None where it has no such gauge: Dynamo's prefill workers have only the first."""

    in_flight: int | None = None
    running: int | None = None
    waiting: int | None = None
    preemptions: int | None = None
    used_blocks: int | None = None

    @property
    def requests(self) -> int:
        return max(self.in_flight or 0, (self.running or 0) + (self.waiting or 0))

    @property
    def counts_requests(self) -> bool:
        return self.in_flight is not None or None not in (self.running, self.waiting)

    @property
    def idle(self) -> bool:
        return self.counts_requests and not (self.requests or self.used_blocks)

    def __str__(self) -> str:
        parts = [
            (self.in_flight, f"{self.in_flight} in flight"),
            (self.running, f"{self.running} running"),
            (self.waiting, f"{self.waiting} waiting"),
            (self.used_blocks, f"{counted(self.used_blocks or 0, 'block')} in use"),
            (self.preemptions or None, f"{counted(self.preemptions or 0, 'preemption')} so far"),
        ]
        return ", ".join(text for value, text in parts if value is not None) or "no answer from /metrics"


def parse_gauges(text: str, num_blocks: int) -> Gauges:
    """Read Prometheus text. Samples of one name are summed over their labels."""
    sums: dict[str, float] = {}
    try:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if name := _NAMES.get(sample.name):
                    sums[name] = sums.get(name, 0) + sample.value * (num_blocks if name == "used_blocks" else 1)
        return Gauges(**{name: round(value) for name, value in sums.items()})
    except (ValueError, OverflowError) as error:
        raise TargetError(f"the /metrics of a worker cannot be read: {error}") from None


class MetricsEndpoint(NamedTuple):
    url: str
    num_blocks: int
    """The size of the worker's cache, of which the metrics give only the share in use."""

    async def scrape(self) -> Gauges:
        try:
            async with aiohttp.request("GET", self.url, timeout=aiohttp.ClientTimeout(total=_ANSWER_S)) as response:
                return parse_gauges(await response.text(), self.num_blocks)
        except (aiohttp.ClientError, TimeoutError):
            return Gauges()


class MetricsObserver:
    """Reports `worker_final`. Gauges name no requests, so the caller reports a worker that stays busy as a stall."""

    def __init__(self, endpoints: Callable[[], Mapping[WorkerId, MetricsEndpoint]]) -> None:
        """`endpoints` is asked before each reading, since workers may be replaced."""
        self._endpoints = endpoints
        self._finals: dict[WorkerId, Gauges] = {}
        self._final_ms = 0.0

    async def read(self) -> dict[WorkerId, Gauges]:
        return {worker: await endpoint.scrape() for worker, endpoint in self._endpoints().items()}

    async def wait_until_idle(self, timeout_s: float) -> dict[WorkerId, Gauges]:
        """Return the last reading. Polls are counted, not seconds, so a host that freezes uses up no time."""
        gauges = await self.read()
        for _ in range(round(timeout_s / _POLL_S)):
            if all(g.idle for g in gauges.values()) or not all(g.counts_requests for g in gauges.values()):
                break
            await asyncio.sleep(_POLL_S)
            gauges = await self.read()
        return gauges

    def finish(self, gauges: Mapping[WorkerId, Gauges], now_ms: float) -> str | None:
        """Take the reading after the last request. Describe the workers that still hold something, if any do."""
        for (pool, number), reading in gauges.items():
            if not reading.counts_requests:
                raise TargetError(f"{pool} worker {number} gave no gauges on /metrics, so a leak cannot be ruled out")
        if busy := [f"{pool} worker {number} has {g}" for (pool, number), g in gauges.items() if not g.idle]:
            return "; ".join(busy)
        self._finals, self._final_ms = dict(gauges), now_ms
        return None

    def observes(self) -> Observes:
        return {"worker_final": ["pool", "worker", "used_blocks", "requests"]}

    def events(self) -> Iterator[Event]:
        for (pool, worker), gauges in self._finals.items():
            event: Event = {"t_ms": self._final_ms, "kind": "worker_final", "pool": pool, "worker": worker}
            blocks = {} if gauges.used_blocks is None else {"used_blocks": gauges.used_blocks}
            yield event | blocks | {"requests": []}
