"""What an SGLang server shows, and its router's protocol."""

import asyncio
import secrets
from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from harness.targets.http.client import StreamError
from harness.targets.http.driver import REFUSALS
from harness.targets.http.reply import Chunk
from harness.targets.servers.engine import Body, Dropped, Load, Server, Steps, Stream, Waits, total

_RETRACTIONS = "sglang:num_retracted_requests_total"
_POLICIES = {"fcfs": "fifo", "lpm": "lpm"}
_INFO = "let SGLang's /server_info through"
_DISCONNECT_POLL_S = 4.0
_SOURCE_SPEAKS_S = 1.0


class _KvEvents(Struct):
    publisher: str
    endpoint_port_base: int


class _Memory(Struct):
    token_capacity_swa: int | None = None


class _State(Struct):
    memory_usage: _Memory | None = None


class _Info(Struct):
    version: str
    page_size: int
    max_total_num_tokens: int
    disable_radix_cache: bool
    disable_overlap_schedule: bool
    schedule_policy: str
    schedule_conservativeness: float
    chunked_prefill_size: int | None = None
    dtype: str = "auto"
    dp_size: int = 1
    speculative_algorithm: str | None = None
    enable_hierarchical_cache: bool = False
    enable_lmcache: bool = False
    uses_mamba_radix_cache: bool | None = False
    internal_states: list[_State] = []
    radix_eviction_policy: str = "lru"
    disaggregation_mode: str = "null"
    disaggregation_bootstrap_port: int = 8998
    disaggregation_decode_enable_radix_cache: bool = False
    num_reserved_decode_tokens: int = 512
    kv_events: _KvEvents | None = None


class _Rank(Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    num_used_tokens: int
    max_running_requests: int
    total_received_tokens: int
    num_unreceived_reqs: int = 0
    disaggregation: dict[str, Any] = {}

    @property
    def requests(self) -> int:
        queues = (n for name, n in self.disaggregation.items() if name.endswith("_queue_reqs") and isinstance(n, int))
        return self.num_running_reqs + self.num_unreceived_reqs + max(self.num_waiting_reqs, sum(queues))


class _Loads(Struct):
    loads: list[_Rank]


class SglangServer(Server):
    engine_type = "sglang"
    title = "SGLang"
    flags = {  # noqa: RUF012
        "cache": _INFO,
        "batches": _INFO,
        "load": "let SGLang's /v1/loads through",
        "preemptions": "start SGLang with --enable-metrics",
        "reuse": "start SGLang with --enable-cache-report",
        "kv": """start SGLang with --kv-events-config '{"publisher": "zmq"}'""",
    }
    reserved_tokens = 6
    timeout_s, deferred_release_s = 300.0, 30.0
    """SGLang's defaults. They come from its environment, which it does not show."""
    _bootstrap_port = 8998

    async def describe(self) -> None:
        if not (info := await self._page("/server_info", _Info)) or info.page_size < 1:
            return
        self.version, self._bootstrap_port = (
            self.client.endpoint.quoted(info.version),
            info.disaggregation_bootstrap_port,
        )
        self.role = "agg" if info.disaggregation_mode == "null" else info.disaggregation_mode
        self.is_float32 = info.dtype in ("float32", "float")
        self.settings |= {
            "block_size": info.page_size,
            "num_gpu_blocks": info.max_total_num_tokens // info.page_size,
            "async_scheduling": not info.disable_overlap_schedule,
            "sglang.schedule_conservativeness": info.schedule_conservativeness,
        }
        if self.role == "decode":
            self.settings["sglang.num_reserved_decode_tokens"] = info.num_reserved_decode_tokens
            self.settings["sglang.disaggregation_decode_enable_radix_cache"] = not info.disable_radix_cache
        else:
            self.settings["enable_prefix_caching"] = not info.disable_radix_cache
        if info.schedule_policy in _POLICIES:
            self.settings["sglang.schedule_policy"] = _POLICIES[info.schedule_policy]
        if (info.chunked_prefill_size or 0) > 0:
            self.settings["sglang.chunked_prefill_size"] = info.chunked_prefill_size
        if (page := await self._page("/v1/loads", _Loads)) and page.loads:
            self.settings["max_num_seqs"] = page.loads[0].max_running_requests
        if info.kv_events and info.kv_events.publisher == "zmq":
            self.kv_port = info.kv_events.endpoint_port_base
        features = {
            "several ranks": info.dp_size > 1,
            "speculative decoding": info.speculative_algorithm,
            "a hierarchical cache": info.enable_hierarchical_cache or info.enable_lmcache,
            "a sliding window": any(s.memory_usage and s.memory_usage.token_capacity_swa for s in info.internal_states),
            "state-space layers": info.uses_mamba_radix_cache,
            "an eviction policy other than lru": info.radix_eviction_policy != "lru",
        }
        self.unmodelled = next((feature for feature, has in features.items() if has), None)

    async def load(self) -> Load | None:
        page = await self._page("/v1/loads", _Loads, is_vital=True) if "max_num_seqs" in self.settings else None
        if not (page and page.loads):
            return None
        return Load(
            sum(rank.requests for rank in page.loads),
            -(-sum(rank.num_used_tokens for rank in page.loads) // self.settings["block_size"]),
            sum(rank.total_received_tokens for rank in page.loads),
        )

    async def preemptions(self) -> int | None:
        # A counter is absent until it first rises.
        samples = await self._metrics(_RETRACTIONS, "sglang:max_total_num_tokens")
        return round(total(samples, _RETRACTIONS)) if samples else None

    def waits(self, *, hands_off: bool) -> Waits:
        if not hands_off:
            return Waits(0.0, _DISCONNECT_POLL_S)
        return Waits(self.timeout_s, max(self.timeout_s, _DISCONNECT_POLL_S) + self.deferred_release_s)

    def named(self, name: str) -> Body:
        return {"rid": name}

    async def hand_off(self, steps: Steps, body: Body) -> Stream:
        """Both servers get the request at once. If one fails before any output, the other is hung up on."""
        host = urlsplit(self.client.endpoint.base).hostname
        body = {**body, "bootstrap_host": host, "bootstrap_port": self._bootstrap_port, "bootstrap_room": _room()}
        heard: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue()
        has_output = False

        async def source() -> None:
            try:
                await steps.prefill(body)
            except Exception as error:
                if not (has_output or isinstance(error, Dropped)):
                    heard.put_nowait(error)

        async def destination() -> None:
            nonlocal has_output
            try:
                async with aclosing(steps.decode(body)) as chunks:
                    async for chunk in chunks:
                        has_output = True
                        heard.put_nowait(chunk)
                heard.put_nowait(StopAsyncIteration())
            except Exception as error:
                if not (has_output or (isinstance(error, StreamError) and error.status in REFUSALS)):
                    # The source knows the cause, if it is the one that refused or that waits in vain.
                    await asyncio.wait([prefill], timeout=None if isinstance(error, Dropped) else _SOURCE_SPEAKS_S)
                heard.put_nowait(error)

        prefill, decode = steps.start(source()), steps.start(destination())
        try:
            while not isinstance(news := await heard.get(), StopAsyncIteration):
                if isinstance(news, Exception):
                    raise news
                yield news
        finally:
            decode.cancel()
            if not has_output:
                prefill.cancel()

    def forged(self, body: Body) -> Body:
        return {**body, "bootstrap_room": _room()}


def _room() -> int:
    return secrets.randbits(62)
