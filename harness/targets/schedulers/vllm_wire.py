"""The worker's side of vLLM's NIXL connector on a scripted wire, for `vllm_runner.py`.

Leases, heartbeats, refusals, the handshake and the choice of blocks are vLLM's own. We play the NIXL library, the
handshake's socket and thread, and the clock. Peers shake hands before their first handoff, so first contact is free.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING or __package__:
    from harness.targets.schedulers.runner_protocol import Notice
    from harness.targets.schedulers.vllm_model import Content, Memory, request_of
else:
    from vllm_model import Content, request_of

_PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
_EPOCH_S = 2.0**20
"""vLLM takes a time of 0 for none."""
_TICKS_PER_S = 2.0**24
"""On this grid, sums with whole seconds are exact, so a deadline is met when its timer rings."""

_clock = SimpleNamespace(seconds=_EPOCH_S)
_ports = count(1)
_handshakes: list[bytes] = []
"""What the peer that is being greeted would answer."""


@cache
def _install() -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker, connector  # noqa: F401
    from vllm.platforms import current_platform

    backend = type("NoAttention", (), {"get_name": staticmethod(lambda: "NONE")})
    stand_ins = {
        "NixlWrapper": _Agent,
        "check_nixl_version": lambda _: None,
        "nixl_agent_config": None,
        "ThreadPoolExecutor": _AtOnce,
        "zmq_ctx": _handshake_socket,
        "get_tensor_model_parallel_rank": lambda: 0,
        "get_tensor_model_parallel_world_size": lambda: 1,
        "get_current_attn_backends": lambda *_: [backend],
        "select_common_block_size": lambda size, *_: size,
    }
    for name, stand_in in stand_ins.items():
        mock.patch.object(base_worker, name, stand_in).__enter__()  # It fails if vLLM no longer has the name.
    virtual = SimpleNamespace(**vars(time) | dict.fromkeys(("perf_counter", "monotonic"), lambda: _clock.seconds))
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE) and getattr(module, "time", None) is time:
            vars(module)["time"] = virtual
    type(current_platform).discover_numa_topology = staticmethod(list)  # It would pin the process to a core.
    type(current_platform).set_device = staticmethod(lambda _: None)


class _AtOnce:
    def __init__(self, **_: Any) -> None: ...

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(task(*arguments))
        return future

    def shutdown(self, **_: Any) -> None: ...


@contextmanager
def _handshake_socket(*_: Any) -> Iterator[Any]:
    import msgspec

    reply = [_handshakes[-1], msgspec.msgpack.encode(_clock.seconds)]
    yield SimpleNamespace(setsockopt=lambda *_: None, send=lambda _: None, recv_multipart=lambda: reply)


@dataclass(eq=False)
class _Read:
    """With one layer, a descriptor is a block."""

    local: list[int]
    remote: list[int]
    receipt: str
    state: str = "PROC"

    @property
    def request(self) -> str:
        return request_of(self.receipt)


class _Agent:
    """NIXL's `nixl_agent`."""

    def __init__(self, *_: Any) -> None:
        self.started: list[_Read] = []
        self.sent: list[str] = []
        self.received: list[bytes] = []
        self.unknown: list[str] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        """vLLM would take an exception for a failed transfer, so `Wire` raises it later."""
        return lambda *_, **__: self.unknown.append(name)

    def make_prepped_xfer(self, _: str, __: Any, local: Any, ___: Any, remote: Any, notif_msg: bytes) -> _Read:
        return _Read(local.tolist(), remote.tolist(), notif_msg.decode())

    def transfer(self, read: _Read) -> None:
        self.started.append(read)

    def check_xfer_state(self, read: _Read) -> str:
        return read.state

    def get_xfer_telemetry(self, read: _Read) -> Any:
        return SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=1, descCount=len(read.local))

    def send_notif(self, _: str, notif_msg: bytes) -> None:
        self.sent.append(notif_msg.decode())

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        received, self.received = self.received, []
        return {"peer": received}

    def get_agent_metadata(self) -> bytes:
        return b""

    def _succeed(self, *_: Any, **__: Any) -> int:
        return 1

    get_reg_descs = register_memory = deregister_memory = prep_xfer_dlist = release_dlist_handle = _succeed
    add_remote_agent = remove_remote_agent = check_remote_metadata = release_xfer_handle = _succeed


class Wire:
    """One rank's end."""

    def __init__(self, config: Any, kv_cache: Any, scheduler: Any, memory: Memory) -> None:
        import torch
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

        _install()
        self._connector = type(scheduler.connector)(config, KVConnectorRole.WORKER, kv_cache)
        self._worker = self._connector.connector_worker
        self._planner = scheduler.connector.connector_scheduler
        self._planner.side_channel_port = next(_ports) % 2**16  # Or vLLM would take one peer for another's successor.
        self._connector.register_kv_caches(
            {"layer": torch.empty(kv_cache.num_blocks, 1, config.cache_config.block_size, 2)}
        )
        self.parts = [self._planner, self._worker]
        self._agent: _Agent = self._worker.nixl_wrapper
        self._memory = memory
        self._reads: dict[str, _Read] = {}
        self._broken: set[str] = set()
        self._news: list[str] = []
        """The requests that the wire has had news of since the last poll."""
        self._now_ms = 0.0
        self._deadlines_ms: dict[float, float] = {}

    def set_clock(self, now_ms: float) -> None:
        self._now_ms = now_ms
        _clock.seconds = _EPOCH_S + round(now_ms / 1000 * _TICKS_PER_S) / _TICKS_PER_S

    def greeting(self) -> str:
        import msgspec

        return str(msgspec.msgpack.encode(self._worker.xfer_handshake_metadata).hex())

    def greet(self, greeting: str, source: dict[str, Any]) -> None:
        _handshakes[:] = [bytes.fromhex(greeting)]
        self._worker._ensure_handshake(source["remote_engine_id"], source["remote_host"], source["remote_port"], 1)

    def receive(self, message: str, request: str, payload: Any) -> None:
        if message == "failed":
            self._broken.add(request)
            self._end_read(request, "ERR", {})
        elif message == "kv":
            self._end_read(request, "DONE", {block: Content(*content) for block, content in payload})
        else:
            self._agent.received.append(payload.encode())
            if message != "heartbeat":
                self._news.append(request)

    def _end_read(self, request: str, state: str, contents: dict[int, Content]) -> None:
        if read := self._reads.pop(request, None):
            read.state = state
            self._news.append(request)
            origin = (
                "what a failed transfer left" if state == "ERR" else f"a block that the source never gave {request}"
            )
            for local, remote in zip(read.local, read.remote, strict=True):
                self._memory.loading.pop(local, None)
                self._memory.fill(local, contents.get(remote, Content(None, 0, origin)))

    def is_reading(self, request: str) -> bool:
        return request in self._reads

    def launch(self, metadata: Any, arrival: Callable[[str], int]) -> list[Notice]:
        """Do the connector's part of a batch that has just been chosen."""
        from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import HB_NOTIF_PREFIX

        self._connector.bind_connector_metadata(metadata)
        self._connector.start_load_kv(None)
        agent, beats = self._agent, []
        notices: list[Notice] = []
        for text in agent.sent:
            if text.startswith(HB_NOTIF_PREFIX):
                beats += text.removeprefix(HB_NOTIF_PREFIX).split(",")
            else:
                notices.append(("send", request_of(text), ("cancel", text)))
        beats.sort(key=lambda beat: arrival(request_of(beat)))
        notices[:0] = [("send", request_of(beat), ("heartbeat", HB_NOTIF_PREFIX + beat)) for beat in beats]
        for read in agent.started:
            notices.append(("start_transfer", read.request, read.receipt))
            self._reads[read.request] = read
            for block in read.local:
                self._memory.loading[block] = read.request
                self._memory.fill(block, Content(None, 0, f"no KV yet: the transfer for {read.request} is under way"))
            if read.request in self._broken:
                self._end_read(read.request, "ERR", {})
        agent.sent, agent.started = [], []
        return notices

    def poll(self, rank_of: Callable[[str], int]) -> Any:
        """Return the connector's output. vLLM's has sets, whose order would decide which blocks are evicted first."""
        from vllm.v1.outputs import KVConnectorOutput

        results = self._connector.get_transfer_results(set())
        if self._agent.unknown:
            raise NotImplementedError(f"it calls NIXL's {self._agent.unknown[0]}")
        news, self._news = self._news, []

        def turn(engine_id: str) -> tuple[int, int]:
            request = request_of(engine_id)
            return news.index(request) if request in news else len(news), rank_of(request)

        return KVConnectorOutput(
            finished_sending=sorted(results.finished_sending, key=turn) or None,
            finished_recving=sorted(results.finished_recving, key=turn) or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=self._connector.get_block_ids_with_load_errors(),
        )

    def timer_ms(self) -> float | None:
        """Call it after every step, so that each deadline is turned into our time when it is set."""
        planner, known = self._planner, self._deadlines_ms
        leases = list(self._worker._reqs_to_send.values())
        heartbeat = planner._last_heartbeat_time + planner._heartbeat_interval
        times = {at: known.get(at) or self._now_ms + (at - _clock.seconds) * 1000 for at in (*leases, heartbeat)}
        self._deadlines_ms = times
        due = [*leases, heartbeat] if planner._heartbeat_by_engine else leases
        return min((times[at] for at in due if times[at] > self._now_ms), default=None)
