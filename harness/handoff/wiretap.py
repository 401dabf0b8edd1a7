"""Reads both directions of one handoff's connection, for a relay that stands between the two workers. No socket.

A relay passes on the very bytes that it was sent. The tap cuts them into frames, and names each as a fault does.
"""

from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

from harness.handoff import frames
from harness.handoff.protocol import Action
from harness.spec.faults import MessageName

Side = Literal["prefill", "decode"]
PEER: Final[dict[Side, Side]] = {"prefill": "decode", "decode": "prefill"}

ACTION_AND_ANSWER: Final[dict[Action, tuple[MessageName, MessageName]]] = {
    Action.RESERVE_DESTINATION: ("reserve", "accepted"),
    Action.ACTIVATE_DESTINATION: ("activate", "activated"),
    Action.CANCEL_DESTINATION: ("cancel", "canceled"),
}
"""The actions that go to the decode worker, with the names of their two messages."""


class TappedFrame(NamedTuple):
    identity: frames.Identity
    message: frames.Message
    name: MessageName | None
    """None if no fault can name it. An answer has its name whatever its outcome."""
    data: bytes
    """What to pass on. The first frame's bytes begin with the preamble."""


class Wiretap:
    def __init__(self) -> None:
        self._decoders: dict[Side, frames.Decoder] = {"decode": frames.Decoder()}
        self._unframed: dict[Side, bytearray] = {side: bytearray() for side in PEER}
        self._answers: dict[int, MessageName] = {}

    def feed(self, sender: Side, data: bytes) -> Iterator[TappedFrame]:
        """Yield the frames that `data` completes. Raises FrameError at bytes that are not the protocol."""
        if sender not in self._decoders:
            if (identity := self._decoders["decode"].identity) is None:
                raise frames.FrameError("the prefill worker spoke before the decode worker had registered")
            self._decoders[sender] = frames.Decoder(identity)
        decoder, unframed = self._decoders[sender], self._unframed[sender]
        unframed += data
        for frame in decoder.feed(data):
            end = len(unframed) - decoder.buffered
            tapped = TappedFrame(frame.identity, frame.message, self._name(frame.message), bytes(unframed[:end]))
            del unframed[:end]
            yield tapped

    def _name(self, message: frames.Message) -> MessageName | None:
        match message:
            case frames.ActionRequest(number, action) if action in ACTION_AND_ANSWER:
                name, self._answers[number] = ACTION_AND_ANSWER[action]
                return name
            case frames.ActionAck(number):
                return self._answers.get(number)
            case frames.DestinationReserved():
                return "reserved"
        return None
