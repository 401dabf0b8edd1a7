"""What a vLLM server shows, and its proxy's protocol."""

from contextlib import aclosing, suppress
from math import ceil
from typing import Annotated

import msgspec
from msgspec import Struct

from harness.targets.http.client import StreamError
from harness.targets.servers.engine import ANSWER_S, Body, Load, Server, Steps, Stream, Waits, total

_CACHE = "vllm:cache_config_info"
_LOAD = (
    "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc", "vllm:prompt_tokens_total",
)  # fmt: skip
_HITS = "vllm:prefix_cache_hits_total"
_FETCHED = "vllm:external_prefix_cache_hits_total"
_PREEMPTIONS = "vllm:num_preemptions_total"
_DRAFTS = "vllm:spec_decode_num_drafts_total"
_UNMODELLED = {
    "sliding_window": "a sliding window",
    "mamba_block_size": "state-space layers",
    "kv_offloading_size": "KV offloading",
}
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_STATS = "start vLLM without --disable-log-stats, and let /metrics through"
_LEASE = "vllm.kv_lease_duration"
_DEFAULT_LEASE_S = 30


class _Cache(Struct):
    block_size: Annotated[int, msgspec.Meta(gt=0)]
    num_gpu_blocks: Annotated[int, msgspec.Meta(gt=1)]
    enable_prefix_caching: bool


class _Capacity(Struct):
    kv_cache_max_concurrency: Annotated[float, msgspec.Meta(gt=0)]


class _Scheduler(Struct):
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_chunked_prefill: bool
    async_scheduling: bool
    policy: str


class _Lease(Struct):
    kv_lease_duration: int | float = _DEFAULT_LEASE_S


class _Connector(Struct):
    kv_role: str | None = None
    kv_load_failure_policy: str = "fail"
    kv_connector_extra_config: _Lease = msgspec.field(default_factory=_Lease)


class _Model(Struct):
    dtype: str


class _Config(Struct):
    scheduler_config: _Scheduler
    model_config: _Model
    kv_transfer_config: _Connector | None = None


class _Info(Struct):
    vllm_config: _Config


class _Publisher(Struct):
    publisher: str
    endpoint: str


class _Version(Struct):
    version: str


class VllmServer(Server):
    engine_type = "vllm"
    title = "vLLM"
    flags = {  # noqa: RUF012
        "cache": _STATS,
        "load": _STATS,
        "preemptions": _STATS,
        "batches": "start vLLM with VLLM_SERVER_DEV_MODE=1",
        "reuse": "start vLLM with --enable-prompt-tokens-details, or send one request at a time",
        "kv": """start vLLM with --kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq"}'""",
    }
    milestones = ("arrived", "source_held", "destination_accepted", "first_token")
    decodes_alone = True

    async def describe(self) -> None:
        if version := await self._page("/version", _Version):
            self.version = self.client.endpoint.quoted(version.version)
        await self._describe_cache()
        sources = await self._page("/kv_event_sources", dict[str, _Publisher]) or {}
        for source in sources.values():
            port = source.endpoint.rpartition(":")[2]
            if source.publisher == "zmq" and source.endpoint.startswith("tcp:") and port.isdecimal():
                self.kv_port = int(port)
        if not (info := await self._page("/server_info?config_format=json", _Info)):
            return
        config, self.can_pause = info.vllm_config, True
        self.settings |= msgspec.structs.asdict(config.scheduler_config)
        self.settings["vllm.scheduling_policy"] = self.settings.pop("policy")
        self.is_float32 = config.model_config.dtype == "torch.float32"
        if connector := config.kv_transfer_config:
            self.role = _ROLES.get(connector.kv_role or "")
            self.settings[_LEASE] = connector.kv_connector_extra_config.kv_lease_duration
            self.settings["vllm.kv_load_failure_policy"] = connector.kv_load_failure_policy

    async def _describe_cache(self) -> None:
        samples = await self._metrics(_CACHE, _DRAFTS)
        labels = samples[_CACHE][0].labels if _CACHE in samples else {}
        try:
            cache = msgspec.convert(labels, _Cache, strict=False)
        except msgspec.ValidationError:
            return
        # vLLM keeps one block for itself.
        self.settings |= msgspec.structs.asdict(cache) | {"num_gpu_blocks": cache.num_gpu_blocks - 1}
        found = [feature for label, feature in _UNMODELLED.items() if labels.get(label, "None") != "None"]
        found += ["speculative decoding"] * (_DRAFTS in samples) + ["several ranks"] * (len(samples[_CACHE]) > 1)
        # No label names a window that only some layers have. But a request of the longest length then needs more or
        # fewer blocks than its tokens fill.
        with suppress(msgspec.ValidationError, KeyError):
            longest = cache.num_gpu_blocks / msgspec.convert(labels, _Capacity, strict=False).kv_cache_max_concurrency
            if abs(longest - ceil(self.settings["max_model_len"] / cache.block_size)) > 0.5:
                found.append("layers of several kinds, or a context that is split over ranks")
        self.unmodelled = next(iter(found), None)

    async def load(self) -> Load | None:
        # The metrics outlive an engine that has died.
        await self._fetch("/health", is_vital=True)
        samples = await self._metrics(*_LOAD, _HITS, _FETCHED)
        if not (samples.keys() >= set(_LOAD) and "num_gpu_blocks" in self.settings):
            return None
        running, waiting, share, prompt_tokens = (total(samples, name) for name in _LOAD)
        blocks, fetched = round(share * self.settings["num_gpu_blocks"]), round(total(samples, _FETCHED))
        hits = round(total(samples, _HITS)) if _HITS in samples else None
        return Load(round(running + waiting), blocks, round(prompt_tokens), hits, fetched)

    async def preemptions(self) -> int | None:
        samples = await self._metrics(_PREEMPTIONS)
        return round(total(samples, _PREEMPTIONS)) if samples else None

    def waits(self, *, hands_off: bool) -> Waits:
        lease_s = self.settings.get(_LEASE, _DEFAULT_LEASE_S) if hands_off else 0
        # A destination does not dare to read in the last sixth of a lease, or in its last 5 s.
        return Waits(lease_s - min(lease_s / 6, 5), lease_s)

    def named(self, name: str) -> Body:
        return {"request_id": name}

    async def hand_off(self, steps: Steps, body: Body) -> Stream:
        reply = await steps.prefill({**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}})
        if not isinstance(held := reply.get("kv_transfer_params"), dict):
            raise StreamError("the prefill server gave no kv_transfer_params; start it with --kv-transfer-config")
        # A heartbeat renews a lease by two thirds, which tells its length even if the settings are hidden.
        if isinstance(renewal_s := held.get("remote_lease_extension"), int | float) and 0 < renewal_s < 86400:
            self.settings.setdefault(_LEASE, ceil((renewal_s + 1) * 1.5))
        await steps.reach("source_held")
        async with aclosing(steps.decode({**body, "kv_transfer_params": held})) as chunks:
            async for chunk in chunks:
                yield chunk

    def forged(self, body: Body) -> Body:
        return {**body, "kv_transfer_params": {"do_remote_prefill": True}}

    async def pause(self) -> None:
        """New requests are queued, and none is scheduled."""
        await self.client.read("/pause?mode=keep&clear_cache=false", ANSWER_S, "POST")

    async def catch_up(self) -> None:
        """Return once the scheduler has every request that was accepted: this question queues up behind them."""
        await self.client.read("/is_paused", ANSWER_S)

    async def resume(self) -> None:
        await self.client.read("/resume", ANSWER_S, "POST")
