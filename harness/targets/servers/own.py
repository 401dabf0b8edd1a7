"""The targets `vllm-server` and `sglang-server`: a spec as the command lines of the engine's own servers."""

import json
from abc import abstractmethod
from contextlib import AsyncExitStack
from pathlib import Path
from typing import ClassVar, Self
from weakref import WeakKeyDictionary

from harness.errors import UnsupportedError
from harness.events.log import EventLog
from harness.process.group import Environment
from harness.spec.engine import FixedTiming, RankConfig
from harness.spec.replay import PoolSpec
from harness.targets.base import ListedTarget, Target
from harness.targets.http.endpoint import Endpoint
from harness.targets.http.target import run_async
from harness.targets.servers.burst import is_burst
from harness.targets.servers.engine import ANSWER_S, Server
from harness.targets.servers.fleet import Fleet, Launch
from harness.targets.servers.launch.launcher import LONGEST_CONTEXT
from harness.targets.servers.refusals import require_injectable, require_sendable
from harness.targets.servers.run import Run
from harness.targets.servers.sglang import SglangServer
from harness.targets.servers.site import Site, connect
from harness.targets.servers.vllm import VllmServer
from harness.targets.system_process import SystemProcess, cached_process, interpreter
from harness.workload.request import Scenario

_MOST_WORKERS, _MOST_TOKENS, _USUAL_CONTEXT = 4, 1 << 21, 4096
_KV_BYTES_PER_TOKEN = 512
_PATIENCE_S = 20.0
_ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONDONTWRITEBYTECODE": None,
    "PYTHONPATH": None,
}
_SERVED = ("--host", "127.0.0.1", "--port", "PORT_0", "--served-model-name", "tiny", "--dtype", "float32")

_fleets: WeakKeyDictionary[SystemProcess, Fleet] = WeakKeyDictionary()


class ServerTarget(ListedTarget):
    """Inside a `with` block its servers are kept between runs. The engine stays imported until we exit."""

    engine: ClassVar[type[Server]]
    script: ClassVar[str]
    environment: ClassVar[Environment]
    _fleet: Fleet | None = None
    _keeps_servers = False

    @abstractmethod
    def launch(self, pool: str, rank: RankConfig, context: int) -> Launch:
        """`context` is enough for every request of the run."""

    def adjust(self, server: Server) -> None:
        """Add what a server does not say of itself."""

    def require_servable(self, pool: PoolSpec, prompt: int, length: int) -> None:
        """Raise UnsupportedError if the server's front end would not let such a request meet its scheduler."""

    def __enter__(self) -> Self:
        self._keeps_servers = True
        return self

    def __exit__(self, *_: object) -> None:
        self._keeps_servers = False
        if self._fleet:
            self._fleet.stop(but=[])

    def set_up_of(self, scenario: Scenario) -> str:
        """Runs with the same answer can share their servers."""
        return repr(self._launches(scenario))

    def _launches(self, scenario: Scenario) -> list[Launch]:
        """Return one for each worker, and last one for the reference."""
        is_growing = any(request.follows and request.follows.extends_prompt for request in scenario.requests)
        lengths = [request.input_length + request.output_length for request in scenario.requests]
        longest = (sum if is_growing else max)([0, *lengths]) + 2 * self.engine.reserved_tokens
        context = min(max(_USUAL_CONTEXT, 1 << longest.bit_length()), LONGEST_CONTEXT)
        pools = [pool for pool in scenario.spec.pools for _ in range(pool.workers.initial_workers)]
        ample = RankConfig(backend=self.engine.engine_type, block_size=16, num_gpu_blocks=context // 8, max_num_seqs=4)
        return [*(self.launch(pool.name, pool.rank, context) for pool in pools), self.launch("agg", ample, context)]

    def _run(self, scenario: Scenario) -> EventLog:
        require_sendable(scenario)
        require_injectable(scenario, self.engine, disposable=True, ours=True)
        for pool in scenario.spec.pools:
            if pool.workers.initial_workers > _MOST_WORKERS:
                raise UnsupportedError(f"it starts at most {_MOST_WORKERS} servers in a pool")
            if pool.rank.num_gpu_blocks * pool.rank.block_tokens > _MOST_TOKENS:
                raise UnsupportedError(f"its cache holds at most {_MOST_TOKENS:,} tokens; lower `num_gpu_blocks`")
            for request in scenario.requests:
                if (length := request.input_length + request.output_length) > LONGEST_CONTEXT:
                    raise UnsupportedError(
                        f"request {request.id} is longer than its model's {LONGEST_CONTEXT:,} tokens"
                    )
                self.require_servable(pool, request.input_length, length)
        with cached_process(self.info, interpreter(self.info, self.options.python), self._start) as launcher:
            fleet = self._fleet = _fleets.setdefault(launcher, Fleet(launcher, self.adjust))
            is_sound = False
            try:
                log = run_async(self._serve(scenario, fleet))
                is_sound = "worker_final" in log.header["observes"] and log.events[-1]["kind"] != "stalled"
            finally:
                # With NIXL even an idle server keeps a core busy.
                if not (is_sound and self._keeps_servers):
                    fleet.stop(but=[])
        return log

    async def _serve(self, scenario: Scenario, fleet: Fleet) -> EventLog:
        *workers, reference = await fleet.provide(self._launches(scenario))
        endpoints: dict[str, list[Endpoint]] = {}
        for pool in scenario.spec.pools:
            endpoints[pool.name], workers = (
                workers[: pool.workers.initial_workers],
                workers[pool.workers.initial_workers :],
            )
            for endpoint in endpoints[pool.name]:
                fleet.set_pace(endpoint, _pass_ms(pool))
        async with AsyncExitStack() as stack:
            pools = {pool: [await connect(one, stack, ANSWER_S) for one in endpoints[pool]] for pool in endpoints}
            for servers in pools.values():
                for server in servers:
                    self.adjust(server)
            site = Site(endpoints, reference, disposable=True, processes=fleet)
            return await Run(scenario, site, pools, stack, (self.options.timeout_s, _PATIENCE_S)).log(self.name)

    def _start(self, python: str) -> SystemProcess:
        script = Path(__file__).with_name("launch") / self.script
        return SystemProcess(self.info, python, [python, str(script)], {**_ON_LOOPBACK, **self.environment})


def _pass_ms(pool: PoolSpec) -> float:
    """A case slows its servers down with fixed times, so that a fault can meet a request where it should."""
    if not isinstance(timing := pool.rank.timing, FixedTiming):
        return 0.0
    return (timing.prefill_ms if pool.name == "prefill" else timing.decode_ms) / (pool.rank.speedup_ratio or 1.0)


def _options(**values: object) -> tuple[str, ...]:
    words = []
    for name, value in values.items():
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        words += [flag] if isinstance(value, bool) else [flag, value if isinstance(value, str) else json.dumps(value)]
    return tuple(words)


class VllmServerTarget(ServerTarget):
    name = "vllm-server"
    engine = VllmServer
    script = "vllm_cpu.py"
    environment = _ON_LOOPBACK | {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_PLUGINS": "",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_API_KEY": None,
    }

    def in_lockstep(self, scenario: Scenario) -> Target | None:
        return self if is_burst(scenario) else None

    def launch(self, pool: str, rank: RankConfig, context: int) -> Launch:
        blocks = rank.num_gpu_blocks + 1  # vLLM keeps one for itself.
        arguments = _options(
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            enable_prompt_tokens_details=True,
            disable_uvicorn_access_log=True,
            # It binds this to VLLM_HOST_IP, and not to every interface.
            kv_events_config={"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:0"},
            block_size=rank.block_tokens,
            num_gpu_blocks_override=blocks,
            kv_cache_memory_bytes=blocks * rank.block_tokens * _KV_BYTES_PER_TOKEN,
            max_model_len=min(_longest(rank), context),
            # vLLM insists on this, and lowers its default to the same.
            max_num_seqs=min(rank.max_running, rank.max_num_batched_tokens),
            max_num_batched_tokens=rank.max_num_batched_tokens,
            enable_prefix_caching=rank.enable_prefix_caching,
            enable_chunked_prefill=rank.enable_chunked_prefill,
            async_scheduling=rank.is_async,
            scheduling_policy=rank.vllm.scheduling_policy,
        )
        if pool != "agg":
            connector = {
                "kv_connector": "NixlConnector",
                "kv_role": "kv_producer" if pool == "prefill" else "kv_consumer",
                "kv_buffer_device": "cpu",
                "kv_load_failure_policy": rank.vllm.kv_load_failure_policy,
                "kv_connector_extra_config": {"kv_lease_duration": rank.vllm.kv_lease_duration},
            }
            arguments += _options(kv_transfer_config=connector)
        return Launch((*_SERVED, *arguments), (("VLLM_NIXL_SIDE_CHANNEL_PORT", "PORT_1"),))

    def require_servable(self, pool: PoolSpec, prompt: int, length: int) -> None:
        rank, longest = pool.rank, _longest(pool.rank)
        length = prompt + 1 if pool.name == "prefill" else length
        if prompt < longest < length - prompt:
            raise UnsupportedError(
                "its front end refuses a `max_tokens` above `max_model_len`, which a replay cuts short"
            )
        # A prompt that could be computed would be cut short or refused here, and is failed or served in a replay.
        if longest != rank.max_model_len and prompt <= longest < length:
            raise UnsupportedError(
                f"a request of {length} tokens outgrows it, and vLLM starts only with a limit that fits"
            )


def _longest(rank: RankConfig) -> int:
    """Return the highest `max_model_len` with which vLLM starts."""
    limits = [rank.max_model_len, rank.num_gpu_blocks * rank.block_tokens]
    return min(filter(None, [*limits, None if rank.enable_chunked_prefill else rank.max_num_batched_tokens]))


class SglangServerTarget(ServerTarget):
    name = "sglang-server"
    engine = SglangServer
    script = "sglang_cpu.py"
    timeout_s, deferred_release_s = 12, 3
    """Far below SGLang's defaults, since cases wait them out."""
    environment = _ON_LOOPBACK | {
        "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": str(timeout_s),
        "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": str(timeout_s),
        "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": str(deferred_release_s),
        "SGLANG_HOST_IP": "127.0.0.1",
    }

    def adjust(self, server: Server) -> None:
        assert isinstance(server, SglangServer)
        server.timeout_s, server.deferred_release_s = self.timeout_s, self.deferred_release_s

    def launch(self, pool: str, rank: RankConfig, context: int) -> Launch:
        options = rank.sglang
        switches = {
            "disable_overlap_schedule": not rank.is_async,
            "disable_radix_cache": not rank.enable_prefix_caching,
        }
        arguments = _options(
            device="cpu",
            attention_backend="torch_native",
            sampling_backend="pytorch",
            grammar_backend="none",
            mem_fraction_static=0.9,
            enable_metrics=True,
            enable_cache_report=True,
            sleep_on_idle=True,
            skip_server_warmup=True,
            log_level="warning",
            kv_events_config={"publisher": "zmq", "endpoint": "tcp://127.0.0.1:PORT_1", "bind": True},
            page_size=rank.block_tokens,
            max_total_tokens=rank.num_gpu_blocks * rank.block_tokens,
            context_length=min(rank.max_model_len or context, context),
            max_running_requests=min(rank.max_running, 256),
            chunked_prefill_size=options.chunked_prefill_size,
            max_prefill_tokens=options.max_prefill_tokens,
            schedule_policy="lpm" if options.schedule_policy == "lpm" else "fcfs",
            schedule_conservativeness=options.schedule_conservativeness,
        )
        if pool != "agg":
            arguments += _options(
                disaggregation_mode=pool, disaggregation_transfer_backend="nixl", disaggregation_bootstrap_port="PORT_2"
            )
        if pool == "decode":
            caches = options.disaggregation_decode_enable_radix_cache and rank.enable_prefix_caching
            switches["disaggregation_decode_enable_radix_cache"] = caches
            # The default for the second needs CUDA.
            arguments += _options(
                num_reserved_decode_tokens=options.num_reserved_decode_tokens,
                disaggregation_decode_retraction_backup="cpu_tensor",
            )
        arguments += _options(**{name: True for name, is_on in switches.items() if is_on})
        return Launch((*_SERVED, *arguments))

    def require_servable(self, pool: PoolSpec, prompt: int, length: int) -> None:
        rank = pool.rank
        if rank.sglang.clip_max_new_tokens != RankConfig().sglang.clip_max_new_tokens:
            raise UnsupportedError("SGLang reads `clip_max_new_tokens` only once, as it is imported")
        if prompt + self.engine.reserved_tokens <= (rank.max_model_len or length) < length:
            raise UnsupportedError("its front end refuses a request beyond `max_model_len`, which a replay cuts short")
