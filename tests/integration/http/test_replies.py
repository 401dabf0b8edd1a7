"""What a server may answer, and what the log and the verdict make of it."""

import asyncio
import json
from itertools import chain, repeat

import pytest
from aiohttp import web

import harness
from harness.targets.http.client import Client
from tests.builders import aggregated
from tests.integration.http.server import DONE, HANG, RESET, honest, text, usage

ONE = aggregated([(0, 10, 4)])
IN_TURN = aggregated([(0, 10, 3, [1, 2, 3]), (0, 10, 3, [1, 2, 4]), (0, 6, 2, [1, 5])]) | {"max_in_flight": 1}


def events(log, kind):
    return [event for event in log.events if event["kind"] == kind]


def rules(verdict):
    return [finding.rule for finding in verdict.findings]


def test_an_honest_server_conforms(serve):
    server = serve(pages={"/version": {"version": "1.2"}})
    assert harness.compare(IN_TURN, target=server.url, against="offline")
    run = harness.replay(IN_TURN, target=server.url)
    assert [row["reused_input_tokens"] for row in run.rows()] == [0, 8, 4]
    assert (run.log.header["target_version"], len(events(run.log, "token"))) == ("1.2", 8)
    assert {"model": "tiny", "max_tokens": 3, "ignore_eos": True, "stream": True}.items() <= server.bodies[0].items()


@pytest.mark.parametrize("workers", [1, 2])
def test_false_hits_diverge(serve, workers):
    server = serve(lambda body, cached: honest(body, 4))
    verdict = harness.compare(aggregated([(0, 10, 4)], workers=workers), target=server.url, against="offline")
    assert "reused_input_tokens is 0 in offline and 4 in" in str(verdict)


def test_lost_hits_diverge(serve):
    verdict = harness.compare(IN_TURN, target=serve(lambda body, _: honest(body, 0)).url, against="offline")
    assert "reused_input_tokens is 8 in offline and 0 in" in str(verdict)


def test_requests_in_the_servers_queue_do_not_count_as_running(serve):
    both = asyncio.Barrier(2)
    server = serve(lambda body, cached: [both.wait(), *honest(body, cached)])
    assert harness.compare(aggregated([(0, 10, 3)] * 2, max_num_seqs=1), target=server.url, against="offline")


def test_a_client_sees_no_later_chunk_admitted(serve):
    spec = aggregated([(0, 20, 2)], backend="sglang", sglang={"chunked_prefill_size": 8})
    assert len(events(harness.replay(spec).log, "admitted")) > 1
    assert harness.compare(spec, target=serve().url, against="offline")


def ids(*tokens):
    return {"nvext": {"completion_token_ids": tokens}}


@pytest.mark.parametrize(
    ("steps", "tokens"),
    [
        ([text(" a b c"), text(" d", "length"), usage(4), DONE], 0),
        ([*[text()] * 6, text("", "length"), usage(4), DONE], 0),
        ([text(" a b c", **ids(1, 2, 3)), text("", **ids(4)), text("", "length"), DONE], 4),
        ([text(""), *[text()] * 3, text(" d", "length"), usage(4)], 4),
        ([*[text("")] * 4, text("", "length"), usage(4), DONE], 4),
    ],
    ids=["fewer chunks", "more chunks", "listed ids", "empty opening", "no text"],
)
def test_a_chunk_is_not_a_token(serve, steps, tokens):
    log = harness.replay(ONE, target=serve(lambda *_: steps).url).log
    assert (events(log, "terminal")[0]["output_length"], len(events(log, "token"))) == (4, tokens)
    assert harness.diff(harness.replay(ONE).log, log)


def test_without_a_length_there_is_no_pass(serve):
    server = serve(lambda *_: [text(), text(" w", "length"), DONE])
    assert rules(harness.compare(ONE, target=server.url, against="offline")) == ["ends-shown"]


def test_any_framing_of_events(serve):
    stream = (
        b': ping\r\n\r\ndata:{"choices":\r\ndata: [{"text":"\xc3\xa9 a b","finish_reason":"length"}]}\r\n\r\ndata: '
    )
    stream += json.dumps(usage(4)).encode()
    server = serve(lambda *_: [step for byte in stream for step in (bytes([byte]), asyncio.sleep(0))])
    assert harness.compare(ONE, target=server.url, against="offline")


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_shorter_reply_diverges_and_is_not_timed(serve, finish):
    steps = [text(), text(" w", finish), usage(2), DONE]
    verdict = harness.compare(ONE, target=serve(lambda *_: steps).url, against="offline", level="timing")
    assert rules(verdict) == ["output-complete", "causal"]


@pytest.mark.parametrize(
    ("answer", "status", "reason"),
    [
        ([b"event: error\ndata: no memory\n\n", DONE], "failed", "inside HTTP 200: no memory"),
        ([text(), {"error": {"message": "worker died"}}, DONE], "failed", "worker died"),
        ([{"error": {"message": "too long", "code": 400}}, DONE], "rejected", "too long"),
        ([b'error: {"message": "full"}\n\n'], "failed", "full"),
        (lambda: web.json_response({"error": "busy"}), "failed", "inside HTTP 200: busy"),
        (lambda: web.json_response(text()), "failed", "instead of a stream"),
        (lambda: web.json_response({"message": "too long"}, status=400), "rejected", "HTTP 400: too long"),
        (lambda: web.Response(status=503, text="\x1b[2Jdown\nnow"), "failed", "HTTP 503: [2Jdown now"),
        ([text(), b"data: {oops\n\n"], "failed", "not a JSON object"),
        ([text(), RESET], "failed", "connection broke"),
        ([text()], "failed", "without a finish_reason"),
        ([text(" w", "stop"), DONE], "failed", "finish_reason stop"),
        ([text(" w", "error"), usage(1), DONE], "failed", "finish_reason error"),
        ([usage(4), DONE], "failed", "without any output"),
        ([text(" w", "length"), usage(4, prompt_tokens=8), DONE], "failed", "counts 8 of 10"),
        ([text()] * 100 + [HANG], "failed", "did not end"),
    ],
)
def test_a_bad_answer_ends_its_request(serve, answer, status, reason):
    log = harness.replay(ONE, target=serve(lambda *_: answer() if callable(answer) else answer).url).log
    [end] = events(log, "terminal")
    assert end["status"] == status
    assert reason in end["reason"]
    assert rules(harness.diff(harness.replay(ONE).log, log))[-1] == "causal"


def keep_alive():
    return chain.from_iterable((b": ping\n\n", {"choices": []}, asyncio.sleep(0.01)) for _ in repeat(0))


@pytest.mark.parametrize("steps", [lambda: [HANG], lambda: [text(), HANG], keep_alive])
def test_a_stall_is_a_finding(serve, steps, monkeypatch):
    # A busy host must not meet the short deadline before the stream begins.
    monkeypatch.setattr(Client, "model", lambda *_: asyncio.sleep(0, "tiny"))
    verdict = harness.compare(ONE, target=serve(lambda *_: steps()).url, against="offline", target_timeout=0.1)
    assert rules(verdict) == ["no-stall"]


@pytest.mark.parametrize("described", [8, 16, 32, 64])
def test_a_repeated_prompt_tells_the_block_size(serve, described):
    server = serve(lambda body, cached: honest(body, cached // 16 * 16))
    workload = {"input_tokens": 255, "output_tokens": 2, "request_count": 2, "replay_concurrency": 1}
    workload |= {"shared_prefix_ratio": 1, "num_prefix_groups": 1, "extra_engine_args": {"block_size": described}}
    assert harness.compare(None, target=server.url, against="offline", **workload).ok == (described == 16)


def test_the_summary_does_not_give_a_server_the_specs_cluster(serve):
    summary = str(harness.replay(IN_TURN, target=serve().url))
    assert "Duration" in summary
    assert not any(word in summary for word in ("Cluster", "Placement", "GPU hours"))
