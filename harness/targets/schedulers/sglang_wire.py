"""Stands in for SGLang's transfer backend. What the two sides say travels as the driver's mail.

Who is told of what, and the timeouts, are those of the code that the real backends share (`disaggregation/common`).
A *room* is SGLang's name for one request's handoff.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.targets.schedulers.sglang_memory import Memory, Text
    from harness.targets.schedulers.sglang_startup import replace, srt
else:
    from sglang_startup import replace, srt

_METADATA = ("output_ids", "cached_tokens", "bootstrap_room")
"""The buffers whose rows travel with the KV."""


@dataclass(slots=True)
class _Room:
    status: int
    failure: str = ""
    is_aborted: bool = False
    deadline_ms: float = inf
    reserved: bool = False
    prefix_length: int = 0
    """What the destination has of the prompt."""
    pages: list[int] = field(default_factory=list)
    row: int = -1
    """In the metadata buffers."""


class Wire:
    """One worker's end. It is SGLang's KV manager."""

    memory: Memory
    buffers: Any
    deferred_bootstrap = None
    enable_deferred_decode_kv_release = True

    def __init__(self, role: str, texts: dict[int, Text], notify: Callable[[Any, str, Any], None]) -> None:
        """`texts` has the worker's requests by their rooms."""
        self.now_ms = 0.0
        self.texts, self.notify, self._role = texts, notify, role
        self.polls = srt("disaggregation.base.conn").KVPoll
        self.prefill_info_table: dict[str, Any] = {}
        self.rooms: dict[str, _Room] = {}
        self.row_owners: dict[int, str] = {}
        """Who last had each row of the metadata buffers."""
        self._acknowledged: set[str] = set()
        envs = srt("environ").envs
        self.bootstrap_timeout_s: float = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self.waiting_timeout_s: float = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the stand-in for the KV manager has no {name!r}")

    def install(self, address: str) -> None:
        self.prefill_info_table[address] = SimpleNamespace(dp_size=1)
        kinds = srt("disaggregation.utils").KVClassType
        classes = {
            kinds.KVARGS: srt("disaggregation.base.conn").KVArgs,
            kinds.MANAGER: self._as_manager,
            kinds.SENDER: _Sender,
            kinds.RECEIVER: _Receiver,
        }
        replace(srt(f"disaggregation.{self._role}"), "get_kv_class", lambda _, kind: classes[kind])

    def _as_manager(self, kv_args: Any, *arguments: Any, **options: Any) -> Wire:
        self.kv_args = kv_args
        return self

    def is_abort_release_safe(self, room: int, required_acks: int) -> bool:
        return not required_acks or self.texts[room].request in self._acknowledged

    def clear_deferred_abort_state(self, room: int) -> None:
        self._acknowledged.discard(self.texts[room].request)

    def deadlines_ms(self) -> Iterator[float]:
        return (room.deadline_ms for room in self.rooms.values())

    def open(self, request: str) -> _Room:
        return self.rooms.setdefault(request, _Room(self.polls.Bootstrapping))

    def is_open(self, room: _Room) -> bool:
        return room.status not in (self.polls.Failed, self.polls.Success)

    def fail(self, room: _Room, reason: str, *, is_aborted: bool = False) -> None:
        if room.status != self.polls.Failed:
            room.status, room.failure, room.is_aborted, room.deadline_ms = self.polls.Failed, reason, is_aborted, inf

    def send(self, request: str, message: str, payload: Any = None) -> None:
        self.notify("send", request, (message, payload))

    # The backend's own threads take these in at once, whatever the scheduler is doing.

    def receive(self, message: str, request: str, payload: Any, text: Text | None) -> None:
        # These two may overtake the request itself.
        room = self.open(request) if message in ("reserved", "failed") else self.rooms.get(request)
        if message == "canceled":
            self._acknowledged.add(request)
        elif message == "cancel" and self._role == "prefill":
            self.send(request, "canceled")
        if room is None or not self.is_open(room):
            return
        if message == "reserved":
            room.status, room.deadline_ms = self.polls.WaitingForInput, inf
            room.reserved, room.prefix_length = True, payload
        elif message == "cancel":
            self.fail(room, "Aborted by the other side", is_aborted=True)
        elif message == "failed":
            self.fail(room, "The transfer broke")
        elif message == "transfer_completed":
            room.status = self.polls.Success
        elif message == "kv" and payload and text:
            self.memory.write(text, room.prefix_length, room.pages, payload["kv"])
            for name in _METADATA:
                getattr(self.buffers, name).numpy()[room.row] = payload[name]
            room.status, room.deadline_ms = self.polls.Success, inf

    def read(self, text: Text) -> dict[str, Any] | None:
        """A room that has failed sends nothing more."""
        room = self.rooms.get(text.request)
        if room is None or not self.is_open(room):
            return None
        rows = {name: getattr(self.buffers, name)[room.row].tolist() for name in _METADATA}
        return rows | {"kv": self.memory.read(text, room.prefix_length, room.pages)}


class _End:
    def __init__(self, mgr: Wire, bootstrap_room: int, **_: Any) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._text = mgr.texts[bootstrap_room]
        self._request = self._text.request
        self._room = mgr.open(self._request)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the stand-in for a KV sender or receiver has no {name!r}")

    def poll(self) -> int:
        if self.kv_mgr.now_ms >= self._room.deadline_ms:
            self._time_out()
        return self._room.status

    def _time_out(self) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        self.kv_mgr.rooms.pop(self._request, None)

    def failure_exception(self) -> None:
        self.clear()
        raise srt("disaggregation.common.conn").KVTransferError(self.bootstrap_room, self._room.failure)


class _Sender(_End):
    _next_send_wait_event: Any = None

    def __init__(self, mgr: Wire, bootstrap_room: int, **_: Any) -> None:
        super().__init__(mgr, bootstrap_room)
        self._announced = 0
        if self._room.status == mgr.polls.Bootstrapping:
            self._room.deadline_ms = mgr.now_ms + 1000 * mgr.bootstrap_timeout_s

    def _time_out(self) -> None:
        self.kv_mgr.fail(self._room, f"No reservation came in {self.kv_mgr.bootstrap_timeout_s} s")

    def pop_decode_prefix_len(self) -> int:
        return self._room.prefix_length

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._announced, self._room.row = num_kv_indices, aux_index
        self.kv_mgr.row_owners[aux_index] = self._request

    def send(self, kv_indices: Any, state_indices: Any = None, **_: Any) -> None:
        wire, room, pages = self.kv_mgr, self._room, kv_indices.tolist()
        waits, self._next_send_wait_event = self._next_send_wait_event, None
        if not wire.is_open(room):
            return
        if waits is None:
            wire.memory.check_computed(self._text, pages)
        room.pages += pages
        if len(room.pages) == self._announced:
            room.status = wire.polls.Transferring
            wire.notify("start_transfer", self._request, None)

    def get_transfer_metric(self) -> Any:
        return srt("disaggregation.base.conn").KVTransferMetric()

    def failed_by_requested_abort(self) -> bool:
        return self._room.is_aborted

    def abort(self) -> None:
        wire, room = self.kv_mgr, self._room
        if room.status != wire.polls.Success:
            wire.fail(room, "Aborted by AbortReq.", is_aborted=True)
            if room.reserved and self._request in wire.rooms:
                wire.send(self._request, "cancel")


class _Receiver(_End):
    require_staging = supports_host_destination = abort_notified = False
    bootstrap_infos = ("the one rank of the source",)

    def _time_out(self) -> None:
        self.kv_mgr.fail(self._room, f"No KV came in {self.kv_mgr.waiting_timeout_s} s")
        self.ensure_abort_notified()

    def init(self, prefill_dp_rank: int) -> None:
        if self.kv_mgr.is_open(self._room):
            self._room.status = self.kv_mgr.polls.WaitingForInput

    def send_metadata(self, kv_indices: Any, aux_index: int, state_indices: Any, decode_prefix_len: int) -> None:
        wire, room = self.kv_mgr, self._room
        room.reserved, room.prefix_length = True, decode_prefix_len
        room.pages, room.row = kv_indices.tolist(), aux_index
        wire.row_owners[aux_index] = self._request
        room.deadline_ms = wire.now_ms + 1000 * wire.waiting_timeout_s
        wire.send(self._request, "reserved", decode_prefix_len)

    def abort(self) -> None:
        self.kv_mgr.fail(self._room, "Aborted by AbortReq.", is_aborted=True)
        self.ensure_abort_notified()

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        if not self.abort_notified:
            self.abort_notified = True
            self.kv_mgr.send(self._request, "cancel")
