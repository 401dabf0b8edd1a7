"""What both relays see of a connection."""

from uuid import UUID

import pytest

from harness.handoff import frames
from harness.handoff.protocol import Action, Order, Outcome
from harness.handoff.wiretap import Wiretap

IDENTITY = frames.Identity(UUID(int=1), 1, UUID(int=2))
HELLO = frames.PREAMBLE + frames.encode(IDENTITY, frames.Register("Destination", 0, Order.SOURCE_FIRST, "vllm"))


def encoded(*messages):
    return b"".join(frames.encode(IDENTITY, message) for message in messages)


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_frames_keep_their_bytes_and_answers_are_named_by_their_actions(size):
    actions = [Action.RESERVE_DESTINATION, Action.CANCEL_DESTINATION]
    asked = encoded(*(frames.ActionRequest(n, action, IDENTITY.handoff_id) for n, action in enumerate(actions)))
    answered = encoded(
        frames.ActionAck(1, Outcome.NOOP),
        frames.ActionAck(0, Outcome.FAILED, "too late"),
        frames.ActionAck(9, Outcome.APPLIED),
        frames.DestinationReserved(IDENTITY.handoff_id, 4),
    )
    tap, names = Wiretap(), []
    for sender, data in [("decode", HELLO), ("prefill", asked), ("decode", answered)]:
        seen = [frame for at in range(0, len(data), size) for frame in tap.feed(sender, data[at : at + size])]
        assert b"".join(frame.data for frame in seen) == data
        names += [frame.name for frame in seen]
    assert names == [None, "reserve", "cancel", "canceled", "accepted", None, "reserved"]


def test_the_prefill_worker_may_not_speak_first():
    with pytest.raises(frames.FrameError):
        list(Wiretap().feed("prefill", encoded(frames.Registered())))
