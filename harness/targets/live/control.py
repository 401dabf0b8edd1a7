"""What the frontend and a worker say to each other.

Both ends are our own processes, joined by a socket pair that has no address, so messages are simply pickled.
"""

import pickle
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Literal
from uuid import UUID

from harness.engine.polling import Message
from harness.engine.sequence import Path
from harness.events.log import Event
from harness.handoff.frames import Identity
from harness.handoff.transfer import TransferCost
from harness.handoff.wiretap import Side
from harness.routing.placement import KvChange
from harness.spec.faults import Fault
from harness.spec.replay import Capture, PoolSpec
from harness.targets.live.io_loop import IoLoop, Stream

HALF_CLOSED: Final = "half_closed"
"""An event that only the frontend sees: one side of a handoff is over. It has `pool` and `outcome`."""

_LENGTH: Final = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class HandoffSettings:
    """What all sessions of a run share."""

    cost: TransferCost
    session_timeout_ms: float
    ordered: bool = False
    """The second half of a handoff is sent only when the first is `Waiting`."""


@dataclass(frozen=True, slots=True)
class Setup:
    """The first message to a worker, which answers `Ready`."""

    pool: PoolSpec
    worker_id: int
    capture: Capture
    terms: HandoffSettings | None
    shows_cache: bool = False
    """Whether to send `CacheChanged`."""
    lockstep: bool = False
    """Passes start and end only on `Proceed`, and all mail goes through the frontend."""


@dataclass(frozen=True, slots=True)
class Ready:
    port: int | None
    """Where the worker listens, if others call it."""


@dataclass(frozen=True, slots=True)
class Start:
    """Sets the clock. It comes again when the frontend skips a wait."""

    origin_ns: int


@dataclass(frozen=True, slots=True)
class Job:
    """A request, or with no coordinator one side of its handoff."""

    request: str
    rank: int
    """Within the worker."""
    prompt_length: int
    output_length: int
    path: Path
    output_is_shared: bool
    faults: tuple[Fault, ...] = ()
    max_tokens: int | None = None
    ignore_eos: bool = False
    priority: int = 0
    lease_ms: float = 0.0
    route: Path | None = None
    """The path in tokens, for the real engines' rules."""


@dataclass(frozen=True, slots=True)
class Mail:
    """A message about a request, for one of its workers. In a report, it is for the frontend to pass on."""

    request: str
    message: Message | Literal["reserve"]
    missing_tokens: int = 0
    lease_ms: float = 0.0
    """These two are the sender's values."""


@dataclass(frozen=True, slots=True)
class Peer:
    """Where the other side of a handoff listens."""

    request: str
    port: int


@dataclass(frozen=True, slots=True)
class Proceed:
    """In lockstep: end the pass under way, or else start the next."""

    now_ms: float


@dataclass(frozen=True, slots=True)
class HalfJob:
    """One side of a handoff that has a coordinator."""

    job: Job
    identity: Identity
    port: int
    """Where the decode worker finds the prefill worker."""


@dataclass(frozen=True, slots=True)
class GiveUp:
    """To a prefill worker: this handoff's deadline is now."""

    handoff_id: UUID
    reason: str


@dataclass(frozen=True, slots=True)
class Resume:
    """To a decode worker: start passes again, which it has put off for a fault of this request."""

    request: str


@dataclass(frozen=True, slots=True)
class Waiting:
    """One half has reached the rendezvous."""

    handoff_id: UUID


@dataclass(frozen=True, slots=True)
class Idle:
    """One half of a handoff with faults will do nothing more, unless it is sent something."""

    request: str
    side: Side
    heard: int
    sent: int
    """Frames, so far."""
    paused: bool


@dataclass(frozen=True, slots=True)
class Disconnect:
    """Asks the frontend to break this handoff's connection. The source stands still until then."""

    request: str


@dataclass(frozen=True, slots=True)
class KillWorker:
    """Asks the frontend to kill this request's worker in a pool. The sender starts no pass until then."""

    request: str
    pool: str


@dataclass(frozen=True, slots=True)
class CacheChanged:
    """For the router's index."""

    scheduler_id: int
    changes: list[KvChange]


Notice = Waiting | Idle | Disconnect | KillWorker | CacheChanged | Mail


@dataclass(frozen=True, slots=True)
class Rest:
    """The worker will do nothing before `due_ms`, unless it is sent something. In lockstep it then waits too."""

    due_ms: float
    in_pass: bool
    heard: int
    """Messages from the frontend, so far."""
    mailed: dict[tuple[int, int], int]
    """By the ports of sender and receiver: the mail that this worker has sent, or less that which it has received."""


@dataclass(frozen=True, slots=True)
class Report:
    """A worker's new events. Its `terminal` events are proposals, as both sides of a handoff may see it fail."""

    events: list[Event]
    busy_until_ms: float | None
    """If the worker has made progress: when the passes and transfers that it has begun will be over."""
    notices: list[Notice]
    rest: Rest | None = None


@dataclass(frozen=True, slots=True)
class Stop:
    """The last message to a worker, which answers `Stopped`."""


@dataclass(frozen=True, slots=True)
class Stopped:
    finals: list[Event]
    lateness_ms: float


class Channel:
    def __init__(
        self, loop: IoLoop, sock: socket.socket, on_message: Callable[[Any], None], on_lost: Callable[[str], None]
    ) -> None:
        self._stream = Stream(loop, sock, self._on_data, on_lost)
        self._loop, self._on_message = loop, on_message
        self._buffer = bytearray()
        self.sent = self.heard = 0

    def send(self, message: object) -> None:
        self.sent += 1
        payload = pickle.dumps((time.monotonic_ns(), message), pickle.HIGHEST_PROTOCOL)
        self._stream.write(_LENGTH.pack(len(payload)) + payload)

    def flush(self) -> None:
        self._stream.flush()

    def _on_data(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            sent_ns, message = pickle.loads(buffer[_LENGTH.size : end])
            self._loop.note_lateness((time.monotonic_ns() - sent_ns) / 1e6)
            del buffer[:end]
            self.heard += 1
            self._on_message(message)
