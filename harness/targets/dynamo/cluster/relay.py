"""A relay in front of a prefill worker's bootstrap port. It passes on the very bytes that it was sent."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from harness.handoff import frames
from harness.handoff.frames import PREAMBLE, Decoder, Frame, FrameError
from harness.handoff.protocol import Action, Outcome
from harness.spec.faults import Kill, StopFault


class RelayConnection:
    """One handoff's connection. When either side hangs up, so does the relay on the other."""

    def __init__(self, *writers: asyncio.StreamWriter) -> None:
        self._writers = writers
        self.closed = asyncio.Event()

    def cut(self) -> None:
        for writer in self._writers:
            writer.close()


OnFrame = Callable[[RelayConnection, Frame], Awaitable[bool]]
"""Says whether the frame may go on."""


class Relay:
    def __init__(self, on_frame: OnFrame) -> None:
        self._on_frame = on_frame
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.garbled: str | None = None
        """What was wrong with the first frame that could not be read."""

    async def listen(self, port: int) -> None:
        """The worker has the same port on IPv4."""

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
        passage, upward = RelayConnection(to_decode, to_prefill), Decoder()
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                preamble = await from_decode.readexactly(len(PREAMBLE))
                list(upward.feed(preamble))
                to_prefill.write(preamble)
                await self._pass_one(passage, from_decode, upward, to_prefill)
                await asyncio.gather(
                    self._pump(passage, from_decode, upward, to_prefill),
                    self._pump(passage, from_prefill, Decoder(upward.identity), to_decode),
                )
        except FrameError as error:
            self.garbled = self.garbled or str(error)
        finally:
            passage.cut()
            passage.closed.set()

    async def _pump(
        self, passage: RelayConnection, reader: asyncio.StreamReader, decoder: Decoder, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                await self._pass_one(passage, reader, decoder, writer)
        # The other direction may still have frames to deliver. It ends as its reader's connection closes.
        writer.close()

    async def _pass_one(
        self, passage: RelayConnection, reader: asyncio.StreamReader, decoder: Decoder, writer: asyncio.StreamWriter
    ) -> None:
        length = await reader.readexactly(4)
        list(decoder.feed(length))  # It refuses a length that is out of bounds.
        payload = await reader.readexactly(int.from_bytes(length, "little"))
        [frame] = decoder.feed(payload)
        if await self._on_frame(passage, frame) and not writer.is_closing():
            writer.write(length + payload)


# One handoff as the relay sees it: the steps that its frames show, and the moment for its fault.


Step = tuple[float, str, dict[str, Any]]
"""An event's time, kind and own fields."""


@dataclass(slots=True, eq=False)
class Handoff:
    passage: RelayConnection
    destination_first: bool
    fault: StopFault | Kill | None
    steps: list[Step] = field(default_factory=list)
    struck: bool = False
    _asked: dict[int, tuple[Action, float]] = field(default_factory=dict)

    def time_of(self, kind: str) -> float | None:
        return next((t_ms for t_ms, other, _ in self.steps if other == kind), None)

    def take(self, message: frames.Message, now: float) -> bool:
        """Whether the frame may go on. From its fault's state onward, the handoff can only be wound up."""
        if self.struck:
            return not _advances(message)
        self._note(message, now)
        state = self.fault and self.fault.state
        if state == "asking" and self.time_of("destination_accepted") is not None:
            return not _advances(message)
        return not (state == "awaiting_memory" and isinstance(message, frames.DestinationReserved))

    def due(self, message: frames.Message) -> bool:
        """Whether the fault's moment has come with this frame."""
        if self.fault is None or self.struck:
            return False
        if self.fault.state == "prefilling":
            return isinstance(message, frames.DestinationReserved if self.destination_first else frames.Registered)
        if self.fault.state == "transferring":
            return isinstance(message, frames.SourceHeld if self.destination_first else frames.DestinationReserved)
        return isinstance(message, frames.DestinationReserved)

    def may_find_no_memory(self, message: frames.Message) -> bool:
        """Whether the fault's state has begun with this frame, and the frame that it waits for may never come."""
        waits = self.fault is not None and self.fault.state in ("asking", "awaiting_memory")
        return waits and isinstance(message, frames.ActionAck) and message.outcome is Outcome.ACCEPTED

    def _note(self, message: frames.Message, now: float) -> None:
        match message:
            case frames.SourceHeld():
                self.steps.append((now, "source_held", {"pool": "prefill"}))
            case frames.DestinationReserved(_, missing):
                self.steps.append((now, "destination_reserved", {"pool": "decode", "missing_tokens": missing}))
            case frames.ActionRequest(number, action):
                self._asked[number] = action, now
            case frames.ActionAck(_, Outcome.ACCEPTED):
                self.steps.append((now, "destination_accepted", {"pool": "decode"}))
            case frames.ActionAck(number, Outcome.APPLIED) if number in self._asked:
                action, asked_ms = self._asked[number]
                if action is Action.ACTIVATE_DESTINATION:
                    # Tokens take another way than this answer, and may pass it. They cannot pass the question.
                    self.steps.append((asked_ms, "destination_activated", {"pool": "decode"}))
            case frames.Complete():
                self.steps.append((now, "source_released", {"pool": "prefill"}))
                self.steps.append((now, "handoff_completed", {"outcome": "success"}))


def _advances(message: frames.Message) -> bool:
    match message:
        case frames.ActionRequest(_, action):
            return action is not Action.CANCEL_DESTINATION
        case frames.ActionAck(_, outcome):
            return outcome is Outcome.ACCEPTED
    return isinstance(message, frames.SourceHeld | frames.DestinationReserved)
