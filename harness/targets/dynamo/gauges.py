"""What a worker's `/metrics` say of its load."""

from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from harness.errors import TargetError
from harness.words import counted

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
    """None where the worker has no such gauge. A prefill worker has only the first, and SGLang counts no blocks."""

    in_flight: int | None = None
    running: int | None = None
    waiting: int | None = None
    preemptions: int | None = None
    used_blocks: int | None = None

    @property
    def requests(self) -> int:
        return max(self.in_flight or 0, (self.running or 0) + (self.waiting or 0))

    @property
    def idle(self) -> bool:
        return self.in_flight is not None and not (self.requests or self.used_blocks)

    def __str__(self) -> str:
        parts = [
            (self.in_flight, f"{self.in_flight} in flight"),
            (self.running, f"{self.running} running"),
            (self.waiting, f"{self.waiting} waiting"),
            (self.used_blocks, f"{counted(self.used_blocks or 0, 'block')} in use"),
            (self.preemptions or None, f"{counted(self.preemptions or 0, 'preemption')} so far"),
        ]
        return ", ".join(text for value, text in parts if value is not None) or "no answer from /metrics"


def parse(text: str, num_blocks: int) -> Gauges:
    sums: dict[str, float] = {}
    try:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if name := _NAMES.get(sample.name):
                    sums[name] = sums.get(name, 0) + sample.value * (num_blocks if name == "used_blocks" else 1)
        return Gauges(**{name: round(value) for name, value in sums.items()})
    except (ValueError, OverflowError) as error:
        raise TargetError(f"the /metrics of a Dynamo worker cannot be read: {error}") from None


async def scrape(port: int, num_blocks: int) -> Gauges:
    try:
        url, timeout = f"http://127.0.0.1:{port}/metrics", aiohttp.ClientTimeout(total=10)
        async with aiohttp.request("GET", url, timeout=timeout) as response:
            return parse(await response.text(), num_blocks)
    except (aiohttp.ClientError, TimeoutError):
        return Gauges()
