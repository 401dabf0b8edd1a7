import json
import struct
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.handoff import frames
from harness.handoff.frames import PREAMBLE, Decoder, Frame, FrameError, Identity, encode
from harness.handoff.protocol import Action, Fact, Order, Outcome

ID = UUID(int=1)
IDENTITY = Identity(ID, 2**64 - 1, UUID(int=2))
OWN = f'"handoff_id":"{ID}"'
REGISTER = frames.Register("Destination", 0, Order.SOURCE_FIRST, "vllm")

WIRE = {
    '{"Register":{"role":"Destination","dp_rank":0,"order":"SourceFirst","engine_type":"vllm"}}': REGISTER,
    '"Registered"': frames.Registered(),
    '{"Fact":{"SourceHeld":{OWN,"transfer_timing":{"mode":"full_prompt","full_prompt_tokens":300,'
    '"kv_bytes_per_token":100000,"bandwidth_gb_s":1.0}}}}': frames.SourceHeld(
        ID, frames.TransferTiming("full_prompt", 300, 100_000, 1.0)
    ),
    '{"Action":{"id":1,"action":{"ReserveDestination":{OWN}}}}': frames.ActionRequest(
        1, Action.RESERVE_DESTINATION, ID
    ),
    '{"ActionAck":{"action_id":1,"outcome":"Accepted"}}': frames.ActionAck(1, Outcome.ACCEPTED),
    '{"ActionAck":{"action_id":1,"outcome":{"Failed":"é"}}}': frames.ActionAck(1, Outcome.FAILED, "é"),
    '{"Fact":{"DestinationReserved":{OWN,"transferable_prompt_tokens":320}}}': frames.DestinationReserved(ID, 320),
    '{"Fact":{"TimedOut":{OWN}}}': frames.BareFact(Fact.TIMED_OUT, ID),
    '"Complete"': frames.Complete(),
    '{"Abort":{"message":"late"}}': frames.Abort("late"),
    '{"ProtocolError":{"message":"no"}}': frames.Refusal("no"),
    '"Overloaded"': frames.Overloaded(),
}


def sized(payload):
    return struct.pack("<I", len(payload)) + payload


def framed(message):
    identity = f'{{{OWN},"bootstrap_room":18446744073709551615,"request_id":"{UUID(int=2)}"}}'
    return sized(f'{{"identity":{identity},"message":{message.replace("OWN", OWN)}}}'.encode())


@pytest.mark.parametrize(("text", "message"), WIRE.items(), ids=range(len(WIRE)))
def test_each_message_has_dynamos_bytes(text, message):
    assert encode(IDENTITY, message) == framed(text)
    assert list(Decoder(IDENTITY).feed(framed(text))) == [Frame(IDENTITY, message)]


@pytest.mark.parametrize("size", [1, 3, 7, 200, 10_000])
def test_frames_survive_any_cutting(size):
    data, decoder = b"DMHF\1\0\0\0" + b"".join(map(framed, WIRE)), Decoder()
    got = [frame.message for at in range(0, len(data), size) for frame in decoder.feed(data[at : at + size])]
    assert got == list(WIRE.values())
    assert data.startswith(PREAMBLE)


OPENING = PREAMBLE + encode(IDENTITY, REGISTER)
BAD = {
    "magic": b"NOPE\1\0\0\0",
    "version 2": b"DMHF\2\0\0\0",
    "flags": b"DMHF\1\0\1\0",
    "must be Register": PREAMBLE + framed('"Complete"'),
    "has 65537": OPENING + struct.pack("<I", 65_537),
    "has 0": OPENING + sized(b""),
    "malformed": OPENING + sized(b"{"),
    "identity": OPENING + encode(Identity(ID, 3, UUID(int=2)), frames.Complete()),
    "no variant": OPENING + framed('"Hello"'),
    "incomplete": OPENING + framed('{"ActionAck":{"action_id":1,"outcome":"Failed"}}'),
    "action_id": OPENING + framed('{"ActionAck":{"action_id":-1,"outcome":"Noop"}}'),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_bytes_are_named_after_the_good_frames_before_them(words):
    got = []
    with pytest.raises(FrameError, match=words):
        got.extend(Decoder().feed(BAD[words]))
    assert len(got) == BAD[words].startswith(OPENING)


def test_the_largest_frame_passes_and_one_byte_more_is_not_sent():
    room = frames.MAX_FRAME_BYTES + 4 - len(encode(IDENTITY, frames.Abort("")))
    [frame] = Decoder(IDENTITY).feed(encode(IDENTITY, frames.Abort("x" * room)))
    assert len(frame.message.message) == room
    with pytest.raises(FrameError, match="65537"):
        encode(IDENTITY, frames.Abort("x" * (room + 1)))


WORDS = st.sampled_from(["Action", "ActionAck", "Fact", "Failed", "Abort", "id", "action", "action_id", "outcome"])
JSON = st.recursive(st.none() | st.integers() | WORDS, lambda inner: st.dictionaries(WORDS, inner, max_size=2))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(JSON)
def test_any_json_is_a_message_or_a_frame_error(value):
    try:
        [frame] = Decoder(IDENTITY).feed(framed(json.dumps(value)))
    except FrameError:
        return
    assert list(Decoder(IDENTITY).feed(encode(IDENTITY, frame.message))) == [frame]
