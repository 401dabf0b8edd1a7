"""A loopback relay between decode workers and one prefill worker. It knows frames, and nothing of who speaks them."""

from collections.abc import Callable
from typing import Final, Literal

from harness.handoff.frames import Frame
from harness.targets.live import wire
from harness.targets.live.half import Link, Listener
from harness.targets.live.loop import Loop

Side = Literal["prefill", "decode"]
OTHER: Final[dict[Side, Side]] = {"prefill": "decode", "decode": "prefill"}

OnFrame = Callable[["Passage", Side, Frame], None]
"""Hears each frame and who sent it. The frame goes on only if, when and as often as `Passage.forward` is called."""


class Passage:
    """One handoff's connection through the relay. When either side hangs up, so does the relay on the other."""

    def __init__(self, loop: Loop, caller: Link, prefill_port: int, on_frame: OnFrame) -> None:
        self._loop, self._prefill_port, self._on_frame = loop, prefill_port, on_frame
        self._links: dict[Side, Link] = {"decode": caller}
        self.open = True
        self.taken: dict[Side, int] = dict.fromkeys(OTHER, 0)
        """How many frames each side has sent."""
        self.given: dict[Side, int] = dict.fromkeys(OTHER, 0)
        """How many frames each side has been sent."""

    def take(self, sender: Side, frame: Frame) -> None:
        self.taken[sender] += 1
        self._on_frame(self, sender, frame)

    def forward(self, sender: Side, frame: Frame) -> None:
        if not self.open:
            return
        to = OTHER[sender]
        if to not in self._links:
            self._links[to] = wire.connect(self._loop, self._prefill_port, frame.identity, _End(self, to))
        self._links[to].send(frame.message)
        self.given[to] += 1

    def cut(self) -> None:
        """Hang up on both sides. What has been forwarded still arrives."""
        self.open = False
        for link in self._links.values():
            link.close()


class _End:
    def __init__(self, passage: Passage, side: Side) -> None:
        self._passage, self._side = passage, side

    def receive(self, frame: Frame) -> None:
        self._passage.take(self._side, frame)

    def lost(self, reason: str) -> None:
        self._passage.cut()


class Relay:
    """Decode workers are given `port` in place of the prefill worker's."""

    def __init__(self, loop: Loop, prefill_port: int, on_frame: OnFrame) -> None:
        self._loop, self._prefill_port, self._on_frame = loop, prefill_port, on_frame
        self._server = wire.listen(loop, self._greet)
        self.port: int = self._server.getsockname()[1]
        self.passages: list[Passage] = []

    def _greet(self, caller: Link) -> Listener:
        passage = Passage(self._loop, caller, self._prefill_port, self._on_frame)
        self.passages = [*(other for other in self.passages if other.open), passage]
        return _End(passage, "decode")

    def cut(self) -> None:
        """Break every connection. New ones are still accepted."""
        for passage in self.passages:
            passage.cut()

    def close(self) -> None:
        """Only between turns of the loop."""
        self.cut()
        self._loop.selector.unregister(self._server)
        self._server.close()
