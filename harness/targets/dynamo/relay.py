"""A relay in front of a prefill worker's bootstrap port. It passes on the very bytes that it was sent."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from harness.handoff.frames import PREAMBLE, Decoder, Frame, FrameError


class Passage:
    """One handoff's connection. When either side hangs up, so does the relay on the other."""

    def __init__(self, *writers: asyncio.StreamWriter) -> None:
        self._writers = writers
        self.closed = asyncio.Event()

    def cut(self) -> None:
        for writer in self._writers:
            writer.close()


OnFrame = Callable[[Passage, Frame], Awaitable[bool]]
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
        passage, upward = Passage(to_decode, to_prefill), Decoder()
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
        self, passage: Passage, reader: asyncio.StreamReader, decoder: Decoder, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                await self._pass_one(passage, reader, decoder, writer)
        # The other direction may still have frames to deliver. It ends as its reader's connection closes.
        writer.close()

    async def _pass_one(
        self, passage: Passage, reader: asyncio.StreamReader, decoder: Decoder, writer: asyncio.StreamWriter
    ) -> None:
        length = await reader.readexactly(4)
        list(decoder.feed(length))  # It refuses a length that is out of bounds.
        payload = await reader.readexactly(int.from_bytes(length, "little"))
        [frame] = decoder.feed(payload)
        if await self._on_frame(passage, frame) and not writer.is_closing():
            writer.write(length + payload)
