"""The handoff on the wire, byte for byte as Dynamo's mocker speaks it. Bytes in, messages out; no socket.

The decode side connects and sends `PREAMBLE`. After that, each frame in either direction is a 32-bit little-endian
length and a JSON object with `identity` and `message`. A variant without contents is a bare string, and any other is
an object with the variant's name as its one key.
"""

import struct
from collections.abc import Iterator
from typing import Annotated, Any, Final, Literal
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from harness.handoff.protocol import Action, Fact, Order, Outcome
from harness.rule_sets import EngineType
from harness.spec.engine import TimingMode

MAX_FRAME_BYTES: Final = 65_536

_MAGIC: Final = b"DMHF"
_VERSION: Final = 1
_PREAMBLE: Final = struct.Struct("<4sHH")
_LENGTH: Final = struct.Struct("<I")

PREAMBLE: Final = _PREAMBLE.pack(_MAGIC, _VERSION, 0)

Unsigned = Annotated[int, Meta(ge=0)]


class FrameError(Exception):
    """Bytes that are not this protocol. The connection cannot go on."""


class Identity(Struct, frozen=True):
    """What both halves of a request are sent out with."""

    handoff_id: UUID
    bootstrap_room: Unsigned
    request_id: UUID


class TransferTiming(Struct, frozen=True):
    mode: TimingMode
    full_prompt_tokens: Unsigned
    kv_bytes_per_token: Unsigned | None = None
    bandwidth_gb_s: float | None = None


class Register(Struct, frozen=True):
    role: Literal["Destination"]
    dp_rank: Unsigned
    order: Order
    engine_type: EngineType


class Registered(Struct, frozen=True):
    """Both halves have met, and the session begins."""


class ActionRequest(Struct, frozen=True):
    """`Action` on the wire."""

    id: Unsigned
    action: Action
    handoff_id: UUID


class ActionAck(Struct, frozen=True):
    action_id: Unsigned
    outcome: Outcome
    failure: str | None = None
    """The text of a `Failed` outcome."""


class SourceHeld(Struct, frozen=True):
    handoff_id: UUID
    transfer_timing: TransferTiming


class DestinationReserved(Struct, frozen=True):
    handoff_id: UUID
    transferable_prompt_tokens: Unsigned


class BareFact(Struct, frozen=True):
    """One of the other facts. They are well-formed, but neither side has a reason to send them."""

    fact: Fact
    handoff_id: UUID


class Complete(Struct, frozen=True):
    """Success, sent after the release."""


class Abort(Struct, frozen=True):
    message: str


class Refusal(Struct, frozen=True):
    """`ProtocolError` on the wire."""

    message: str


class Overloaded(Struct, frozen=True):
    """The prefill worker has no room for another session."""


Message = (
    Register | Registered | ActionRequest | ActionAck | SourceHeld | DestinationReserved | BareFact
    | Complete | Abort | Refusal | Overloaded
)  # fmt: skip


class Frame(Struct, frozen=True):
    identity: Identity
    message: Message


class _Envelope(Struct):
    identity: Identity
    message: Any


_BARE: Final[dict[str, Message]] = {"Registered": Registered(), "Complete": Complete(), "Overloaded": Overloaded()}
_FLAT: Final[dict[str, type[Message]]] = {"Register": Register, "Abort": Abort, "ProtocolError": Refusal}
_FACTS: Final[dict[str, type[Message]]] = {"SourceHeld": SourceHeld, "DestinationReserved": DestinationReserved}


def encode(identity: Identity, message: Message) -> bytes:
    payload = msgspec.json.encode(_Envelope(identity, _to_json(message)))
    _check_length(len(payload))
    return _LENGTH.pack(len(payload)) + payload


def _to_json(message: Message) -> object:
    name = type(message).__name__
    match message:
        case Registered() | Complete() | Overloaded():
            return name
        case ActionRequest(number, action, handoff_id):
            return {"Action": {"id": number, "action": {action.value: {"handoff_id": handoff_id}}}}
        case ActionAck(number, outcome, failure):
            result = {outcome.value: failure or ""} if outcome is Outcome.FAILED else outcome
            return {name: {"action_id": number, "outcome": result}}
        case SourceHeld() | DestinationReserved():
            return {"Fact": {name: message}}
        case BareFact(fact, handoff_id):
            return {"Fact": {fact.value: {"handoff_id": handoff_id}}}
        case Refusal():
            return {"ProtocolError": message}
    return {name: message}


def _from_json(value: Any) -> Message:
    if isinstance(value, str) and value in _BARE:
        return _BARE[value]
    name, body = _variant(value)
    match name, body:
        case "Action", {"id": number, "action": action}:
            action, contents = _variant(action)
            return msgspec.convert({**contents, "id": number, "action": action}, ActionRequest)
        case "ActionAck", {"action_id": number, "outcome": {"Failed": str(text), **others}} if not others:
            return msgspec.convert({"action_id": number, "outcome": "Failed", "failure": text}, ActionAck)
        case "ActionAck", {"action_id": number, "outcome": outcome} if outcome != "Failed":
            return msgspec.convert({"action_id": number, "outcome": outcome}, ActionAck)
        case "Fact", _:
            fact, contents = _variant(body)
            return msgspec.convert({**contents, "fact": fact}, _FACTS.get(fact, BareFact))
        case _ if name in _FLAT:
            return msgspec.convert(body, _FLAT[name])
    raise FrameError(f"unknown or incomplete message {name!r:.60}")


def _variant(value: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(value, dict) and len(value) == 1:
        [(name, body)] = value.items()
        if isinstance(body, dict):
            return name, body
    raise FrameError(f"{value!r:.60} is no variant of this protocol")


def _check_length(length: int) -> None:
    if not 0 < length <= MAX_FRAME_BYTES:
        raise FrameError(f"a frame has 1 to {MAX_FRAME_BYTES} bytes, and this one has {length}")


class Decoder:
    """Reads one direction of one connection."""

    def __init__(self, identity: Identity | None = None) -> None:
        """With no `identity` it reads what a decode worker sends: the preamble, and then a `Register` that gives it."""
        self.identity = identity
        self._awaits_preamble = identity is None
        self._buffer = bytearray()

    @property
    def buffered(self) -> int:
        """The bytes behind the last frame that has come out."""
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yield the frames that `data` completes. Good ones come out before the FrameError of a bad one."""
        self._buffer += data
        return iter(self._next_frame, None)

    def _next_frame(self) -> Frame | None:
        buffer = self._buffer
        if self._awaits_preamble and len(buffer) >= _PREAMBLE.size:
            self._read_preamble()
        if self._awaits_preamble or len(buffer) < _LENGTH.size:
            return None
        [length] = _LENGTH.unpack_from(buffer)
        _check_length(length)
        end = _LENGTH.size + length
        if len(buffer) < end:
            return None
        frame = self._parse(buffer[_LENGTH.size : end])
        del buffer[:end]
        return frame

    def _read_preamble(self) -> None:
        magic, version, flags = _PREAMBLE.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise FrameError(f"the connection starts with {magic!r}, not with the magic {_MAGIC!r}")
        if version != _VERSION:
            raise FrameError(f"protocol version {version} is not supported, only {_VERSION}")
        if flags:
            raise FrameError(f"the preamble's flags must be 0, not {flags}")
        del self._buffer[: _PREAMBLE.size]
        self._awaits_preamble = False

    def _parse(self, payload: bytearray) -> Frame:
        try:
            envelope = msgspec.json.decode(payload, type=_Envelope)
            message = _from_json(envelope.message)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FrameError(f"malformed frame: {error}") from None
        if self.identity is None:
            if not isinstance(message, Register):
                raise FrameError(f"the first frame must be Register, not {type(message).__name__}")
            self.identity = envelope.identity
        elif envelope.identity != self.identity:
            raise FrameError("a frame changed the session's identity")
        return Frame(envelope.identity, message)
