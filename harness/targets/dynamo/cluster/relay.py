"""A relay in front of a Dynamo prefill worker's bootstrap port, and what it sees of each handoff.

Dynamo shows no state of its coordinator, so a fault fires when the relay sees the frame that shows its state. From
then on the relay withholds every frame that would take the handoff further, so the fault races with nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from harness.handoff import frames
from harness.handoff.frames import FrameError
from harness.handoff.protocol import Outcome
from harness.handoff.wiretap import Side, TappedFrame, Wiretap

_READ_BYTES = 1 << 16


class RelayConnection:
    """One handoff's connection. When either side hangs up, so does the relay on the other."""

    def __init__(self, *writers: asyncio.StreamWriter) -> None:
        self._writers = writers
        self.closed = asyncio.Event()

    def cut(self) -> None:
        for writer in self._writers:
            writer.close()


OnFrame = Callable[[RelayConnection, TappedFrame], Awaitable[bool]]
"""Says whether the frame may go on."""


class Relay:
    def __init__(self, on_frame: OnFrame) -> None:
        self._on_frame = on_frame
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.garbled: str | None = None
        """What was wrong with the first frame that could not be read."""

    async def listen(self, port: int) -> None:
        """Listen on IPv6 loopback. The worker has the same port on IPv4."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(self._carry(reader, writer, port))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self._servers.append(await asyncio.start_server(accept, "::1", port, backlog=4096))

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _carry(self, from_decode: asyncio.StreamReader, to_decode: asyncio.StreamWriter, port: int) -> None:
        try:
            from_prefill, to_prefill = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            to_decode.close()
            return
        connection, tap = RelayConnection(to_decode, to_prefill), Wiretap()

        async def pump(sender: Side, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError):
                while data := await reader.read(_READ_BYTES):
                    for frame in tap.feed(sender, data):
                        if await self._on_frame(connection, frame) and not writer.is_closing():
                            writer.write(frame.data)
            # The other direction may still have frames to deliver. It ends as its reader's connection closes.
            writer.close()

        try:
            await asyncio.gather(pump("decode", from_decode, to_prefill), pump("prefill", from_prefill, to_decode))
        except FrameError as error:
            self.garbled = self.garbled or str(error)
        finally:
            connection.cut()
            connection.closed.set()


Step = tuple[float, str, dict[str, Any]]
"""An event's time, kind and own fields."""


@dataclass(slots=True, eq=False)
class Handoff:
    """One handoff as the relay sees it: the steps that its frames show, and the moment for its fault."""

    connection: RelayConnection
    destination_first: bool
    fault_state: str | None
    steps: list[Step] = field(default_factory=list)
    fired: bool = False
    _activate_ms: float = 0.0

    def time_of(self, kind: str) -> float | None:
        return next((t_ms for t_ms, other, _ in self.steps if other == kind), None)

    def take(self, frame: TappedFrame, now: float) -> bool:
        """Note a frame, and say whether it may go on. From its fault's state onward, the handoff can only wind up."""
        if self.fired:
            return not _advances(frame)
        self._note(frame, now)
        if self.fault_state == "asking" and self.time_of("destination_accepted") is not None:
            return not _advances(frame)
        return not (self.fault_state == "awaiting_memory" and frame.name == "reserved")

    def fault_is_due(self, frame: TappedFrame) -> bool:
        if self.fault_state == "prefilling" and not self.destination_first:
            return isinstance(frame.message, frames.Registered)
        if self.fault_state == "transferring" and self.destination_first:
            return isinstance(frame.message, frames.SourceHeld)
        return self.fault_state is not None and frame.name == "reserved"

    def may_find_no_memory(self, frame: TappedFrame) -> bool:
        """Say whether the fault's state begins with this frame, and the frame that it waits for may never come."""
        return self.fault_state in ("asking", "awaiting_memory") and _is_acceptance(frame)

    def _note(self, frame: TappedFrame, now: float) -> None:
        match frame.message:
            case frames.SourceHeld():
                self.steps.append((now, "source_held", {"pool": "prefill"}))
            case frames.DestinationReserved(_, missing):
                self.steps.append((now, "destination_reserved", {"pool": "decode", "missing_tokens": missing}))
            case frames.ActionRequest() if frame.name == "activate":
                self._activate_ms = now
            case frames.ActionAck(_, Outcome.ACCEPTED):
                self.steps.append((now, "destination_accepted", {"pool": "decode"}))
            case frames.ActionAck(_, Outcome.APPLIED) if frame.name == "activated":
                # Tokens take another way than this answer, and may pass it. They cannot pass the question.
                self.steps.append((self._activate_ms, "destination_activated", {"pool": "decode"}))
            case frames.Complete():
                self.steps.append((now, "source_released", {"pool": "prefill"}))
                self.steps.append((now, "handoff_completed", {"outcome": "success"}))


def _is_acceptance(frame: TappedFrame) -> bool:
    return isinstance(frame.message, frames.ActionAck) and frame.message.outcome is Outcome.ACCEPTED


def _advances(frame: TappedFrame) -> bool:
    held = isinstance(frame.message, frames.SourceHeld)
    return held or frame.name in ("reserve", "reserved", "activate") or _is_acceptance(frame)
