"""Streams that cannot be true, beside the sound ones that look like them."""

import asyncio
import json
from itertools import count

import pytest
from aiohttp import web

import harness
from harness.targets.http.client import Client
from harness.targets.http.endpoint import parse_endpoint
from harness.targets.http.sse import EventParser
from tests.builders import aggregated
from tests.integration.http.server import DONE, honest, text, usage

ONE = aggregated([(0, 10, 16)])
BURST = aggregated([(0, 10, 4)] * 6)
END = text("", "length")


def choice(words=" w", finish=None, **fields):
    return {"id": "cmpl-1", "choices": [{"index": 0, "text": words, "finish_reason": finish, **fields}]}


def tokens(number):
    return [choice(token_ids=[7])] * number


def logged(server, kind="terminal", spec=ONE):
    return [event for event in harness.replay(spec, target=server.url).log.events if event["kind"] == kind]


LIES = {
    "one id for 16": ([*tokens(1), END, usage(16), DONE], "claims 16 tokens, but the stream lists 1 token id"),
    "more ids than usage": ([*tokens(17), END, usage(16), DONE], "lists 17 token ids"),
    "less usage than ids": ([*tokens(16), END, usage(15), DONE], "claims 15 tokens"),
    "one word for 16": ([text(" hello", "length"), usage(16), DONE], "6 bytes of text in 1 chunk"),
    "nothing for 16": ([END, usage(16), DONE], "0 bytes of text"),
    "text for none": ([text(), END, usage(0), DONE], "claims 0 tokens"),
    "text without its ids": ([*tokens(1), *[choice(token_ids=[])] * 15, END, usage(16), DONE], "lists 1 token id"),
    "too many ids in a part": ([*tokens(17), text(), END, usage(16), DONE], "lists 17 token ids"),
    "a longer prompt": ([*tokens(16), END, usage(16, prompt_tokens=11), DONE], "counts 11 of 10"),
    "no prompt": ([*tokens(16), END, usage(16, prompt_tokens=0), DONE], "counts 0 of 10"),
    "a wrong total": ([*tokens(16), END, usage(16, total_tokens=16), DONE], "not 10 + 16"),
    "another prompt": ([choice(prompt_token_ids=[1] * 10), *tokens(15), END, usage(16), DONE], "another prompt"),
    "stop": ([*tokens(16), text("", "stop"), usage(16), DONE], "finish_reason stop"),
    "abort": ([*tokens(16), text("", "abort"), usage(16), DONE], "finish_reason abort"),
    "no finish": ([*tokens(16), usage(16), DONE], "without a finish_reason"),
    "two finishes": ([*tokens(16), END, END, usage(16), DONE], "second finish_reason"),
    "a token after the finish": ([*tokens(15), END, *tokens(1), usage(16), DONE], "after the finish_reason"),
    "an error after the finish": ([*tokens(16), END, {"error": "lost"}, DONE], "lost"),
    "cut before the usage": ([*tokens(16), END], "without usage or [DONE]"),
    "another's chunk": ([*tokens(15), text(id="cmpl-2"), END, usage(16), DONE], "cmpl-2 came in the stream of cmpl-1"),
    "another choice": ([*tokens(15), choice(index=1), END, usage(16), DONE], "another choice"),
    "two choices": ([{"choices": [{}, {}]}, *tokens(16), END, usage(16), DONE], "another choice"),
    "negative hits": ([*tokens(16), END, usage(16, -4), DONE], "cached_tokens"),
    "a fraction": ([*tokens(16), END, usage(16, 0.5), DONE], "cached_tokens"),
    "a count in words": ([*tokens(16), END, usage("16"), DONE], "completion_tokens"),
    "a truth for a count": ([*tokens(16), END, usage(16, True), DONE], "cached_tokens"),
    "ids that are none": ([choice(token_ids=[None] * 16), END, usage(16), DONE], "token_ids"),
}
SOUND = {
    "one chunk of ids": [choice("", "length", token_ids=[7] * 16), usage(16), DONE],
    "one chunk of text": [text(" w" * 16, "length"), usage(16), DONE],
    "tokens without text": [*[text("x")] * 10, END, usage(16), DONE],
    "text held back": [*tokens(16), choice("\ufffd", "length", token_ids=[]), usage(16), DONE],
    "usage with the finish": [*[text()] * 16, END | {"usage": usage(16, 0, total_tokens=26)["usage"]}, DONE],
    "usage in every chunk": [*(text(usage=usage(n + 1)["usage"]) for n in range(16)), END, usage(16), DONE],
    "a finish repeated with the usage": [*tokens(16), END, END | {"usage": usage(16)["usage"]}, DONE],
    "an empty choice after the finish": [*[text("")] * 16, END, text(""), usage(16), DONE],
    "nulls": [*[choice(token_ids=None) | {"usage": None, "nvext": None}] * 16, END, usage(16), DONE],
    "half a character": [*[text("\ud83d")] * 16, END, usage(16), DONE],
    "pings": [b"event: ping\ndata: 12:00\n\n", *tokens(16), b"event: ping\ndata: {}\n\n", END, usage(16), DONE],
    "named chunks": [b"event: completion\n", choice("", "length", token_ids=[7] * 16), b"event: done\n", DONE],
}


@pytest.mark.parametrize(("steps", "reason"), LIES.values(), ids=LIES)
def test_a_lie_fails_its_request(serve, steps, reason):
    [end] = logged(serve(lambda *_: steps))
    assert (end["status"], reason in end["reason"]) == ("failed", True), end


@pytest.mark.parametrize("steps", SOUND.values(), ids=SOUND)
def test_a_sound_stream_is_not_blamed(serve, steps):
    [end] = logged(serve(lambda *_: steps))
    assert (end["status"], end["output_length"]) == ("completed", 16)


def test_tokens_without_text_are_timed_by_their_ids(serve):
    def answer(body, _):
        silent = [choice("", token_ids=[2], prompt_token_ids=body["prompt"])] * 3 * body["return_token_ids"]
        return [*silent, *tokens(13), END, usage(16), DONE]

    assert [event["index"] for event in logged(serve(answer), "token")] == list(range(16))


@pytest.mark.parametrize(
    "refusal",
    [
        lambda: web.json_response({"message": "Unsupported parameter(s): `return_token_ids`"}, status=400),
        lambda: web.Response(status=422),
        lambda: [{"error": {"message": "unknown field", "code": 400}}, DONE],
    ],
)
def test_a_server_that_refuses_to_list_ids_is_asked_without(serve, refusal):
    server = serve(lambda body, _: refusal() if "return_token_ids" in body else honest(body, 0))
    assert harness.compare(BURST | {"max_in_flight": 3}, target=server.url, against="offline")
    assert ["return_token_ids" in body for body in server.bodies].count(False) == 6
    assert not any("return_token_ids" in body for body in server.bodies[-3:])


def test_a_refusal_without_cause_is_not_hidden_by_asking_again(serve):
    turns = count()
    server = serve(lambda body, _: honest(body, 0) if next(turns) else web.Response(status=400))
    ends = logged(server, spec=BURST | {"max_in_flight": 1})
    assert [end["status"] for end in ends] == ["rejected", *["completed"] * 5]
    assert all(body["return_token_ids"] for body in server.bodies)


def test_an_empty_prompt_is_not_taken_for_a_refusal_of_ids(serve):
    server = serve(lambda body, _: honest(body, 0) if body["prompt"] else web.Response(status=400))
    logged(server, spec=aggregated([(0, 0, 1), (0, 4, 1)]) | {"max_in_flight": 1})
    assert server.bodies[-1]["return_token_ids"]


@pytest.mark.parametrize(("setting", "limit"), [("", 64), ("#model=a", 64), ("#model=b", None)])
def test_the_client_keeps_what_the_server_says_of_its_model(serve, setting, limit):
    server = serve(pages={"/v1/models": {"data": [{"id": "a", "max_model_len": 64}]}})

    async def card():
        async with Client(parse_endpoint(server.url + setting)) as client:
            await client.model(60)
            return client.card

    assert asyncio.run(card()).get("max_model_len") == limit


@pytest.mark.parametrize("newline", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize("size", [1, 2, 3, 1000])
def test_events_are_read_as_the_standard_says(newline, size):
    lines = ["\ufeffdata: a", "", ": comment", "id: 1", "retry: 5", "event: lost", "", "data:b\u2028", " ", "data"]
    lines += ["data:  c", "", "data:", "", "event: ping", "data: d", "", "\ufeffdata: e", "", ""]
    stream, parser = newline.join(lines).encode(), EventParser()
    events = [event for at in range(0, len(stream), size) for event in parser.feed(stream[at : at + size])]
    assert events == [(b"message", b"a"), (b"message", "b\u2028\n\n c".encode()), (b"ping", b"d")]


def test_a_bare_cr_ends_its_event_without_waiting_for_the_next():
    assert list(EventParser().feed(b"data: a\r\r")) == [(b"message", b"a")]


def test_a_stream_with_a_byte_order_mark_and_bare_crs(serve):
    stream = "".join(f"data: {json.dumps(chunk)}\r\r" for chunk in [*tokens(16), END, usage(16)])
    assert len(logged(serve(lambda *_: [stream.encode("utf-8-sig"), DONE]), "token")) == 16
