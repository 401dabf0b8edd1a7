"""What a server's hits, refusals and cuts are held to, by `compare`, by `replay` and by `check` alike."""

import json

import pytest
from aiohttp import web
from click.testing import CliRunner

import harness
from harness.cli import cli
from tests.builders import aggregated, disaggregated
from tests.integration.http.server import DONE, honest, text, usage

SHARING = [(0, 40, 3, [*range(8), 100 + n, 100 + n]) for n in range(6)]
OVERLAPPING = aggregated(SHARING, num_gpu_blocks=256) | {"max_in_flight": 2}


def reporting(tell):
    return lambda body, cached: honest(body, tell(cached))


def outcomes(url, spec, tmp_path):
    """The exit status of each command, and all that they print."""
    log = str(tmp_path / "log.jsonl")
    commands = ["compare", "-", "--against", "offline", "--target", url], ["replay", "-", "--target", url]
    results = [
        CliRunner().invoke(cli, arguments, input=json.dumps(spec), catch_exceptions=False)
        for arguments in (commands[0], [*commands[1], "--events", log], ["check", log])
    ]
    return [result.exit_code for result in results], [result.output for result in results]


@pytest.mark.parametrize(
    "spec",
    [OVERLAPPING, disaggregated(SHARING, num_gpu_blocks=256) | {"max_in_flight": 2}],
    ids=["aggregated", "disaggregated"],
)
@pytest.mark.parametrize(
    ("tell", "rule"),
    [
        (lambda cached: cached, None),
        (lambda cached: cached or None, None),
        (lambda cached: 0, "missed-hit"),
        (lambda cached: cached // 2 or None, "missed-hit"),
        (lambda cached: 32, "false-hit"),
        (lambda cached: cached and cached + 4, "false-hit"),
        (lambda cached: 80, "false-hit"),
    ],
    ids=["honest", "no zeros", "never hits", "half and no zeros", "nobody computes", "a block more", "beyond all"],
)
def test_hits_have_bounds_under_overlap(serve, tmp_path, spec, tell, rule):
    statuses, outputs = outcomes(serve(reporting(tell)).url, spec, tmp_path)
    assert statuses == [int(rule is not None)] * 3, outputs
    assert all(f"[{rule}]" in output for output in outputs) or rule is None


def test_a_server_that_never_reports_sure_hits_gets_no_verdict(serve, tmp_path):
    url = serve(reporting(lambda _: None)).url
    statuses, outputs = outcomes(url, OVERLAPPING, tmp_path)
    assert statuses == [3, 0, 3]
    assert all("--enable-prompt-tokens-details" in " ".join(output.split()) for output in outputs)
    assert harness.replay(OVERLAPPING, target=url).summary["prefix_cache_reused_ratio"] is None
    for spec in (aggregated([(0, 40, 3)] * 2), aggregated(SHARING, enable_prefix_caching=False)):
        assert harness.compare(spec | {"max_in_flight": 1}, target=url, against="offline")


@pytest.mark.parametrize(("workers", "ok"), [(5, False), (6, True)])
def test_a_prefix_may_be_missed_once_on_each_worker(serve, workers, ok):
    spec = aggregated(SHARING, workers=workers, num_gpu_blocks=256) | {"max_in_flight": 1}
    assert harness.check(harness.replay(spec, target=serve(reporting(lambda _: 0)).url).log).ok == ok


@pytest.mark.parametrize(("prefixes", "ok"), [(1, False), (2, True)])
def test_a_full_cache_may_miss_what_other_prompts_pushed_out(serve, prefixes, ok):
    rows = [(0, 40, 3, [50 + n % prefixes, *hashes[1:]]) for n, (*_, hashes) in enumerate(SHARING)]
    spec = aggregated(rows, num_gpu_blocks=12) | {"max_in_flight": 1}
    assert harness.check(harness.replay(spec, target=serve(reporting(lambda _: 0)).url).log).ok == ok


@pytest.mark.parametrize(
    ("told", "prefixes", "workers", "status"), [(0, 1, 1, 1), (0, 2, 1, 3), (0, 1, 2, 3), (None, 1, 1, 3)]
)
def test_long_prompts_do_not_hide_a_cache_that_never_hits(serve, tmp_path, told, prefixes, workers, status):
    rows = [(0, 40_000, 1, [n % prefixes, *[100 + n] * 39]) for n in range(3)]
    spec = aggregated(rows, workers=workers, block_size=1000) | {"max_in_flight": 1, "trace_block_size": 1000}
    del spec["engine"]["rank"]["num_gpu_blocks"]
    url = serve(lambda body, _: honest(body, told)).url
    assert outcomes(url, spec, tmp_path)[0][2] == status


@pytest.mark.parametrize(("block_size", "ok"), [(None, True), (4, False)])
def test_only_a_stated_block_size_binds_a_server(serve, block_size, ok):
    spec = aggregated([(0, 10, 4)], block_size=block_size)
    assert harness.check(harness.replay(spec, target=serve(reporting(lambda _: 3)).url).log).ok == ok


@pytest.mark.parametrize("status", [400, 422])
def test_a_server_that_serves_nothing_fails_with_its_reason(serve, tmp_path, status):
    url = serve(lambda *_: web.json_response({"message": "no such tokenizer"}, status=status)).url
    statuses, outputs = outcomes(url, OVERLAPPING, tmp_path)
    assert statuses == [1, 1, 1]
    assert all("no such tokenizer" in output for output in outputs[1:])


def limited(cut_to):
    """A context of 16 tokens. Beyond it, the server refuses, or gives this much."""

    def script(body, cached):
        if len(body["prompt"]) + body["max_tokens"] <= 16:
            return honest(body, cached)
        if cut_to is None:
            return web.json_response({"message": "too long"}, status=400)
        return [*[text()] * cut_to, text("", "length"), usage(cut_to, cached), DONE]

    return script


@pytest.mark.parametrize("stated_by", ["spec", "server"])
@pytest.mark.parametrize(("cut_to", "status"), [(None, 0), (4, 0), (3, 1), (8, 1)])
def test_beyond_its_context_a_server_may_refuse_or_cut_at_the_limit(serve, tmp_path, stated_by, cut_to, status):
    listing = {"/v1/models": {"data": [{"id": "tiny", "max_model_len": 16}]}} if stated_by == "server" else {}
    spec = aggregated([(0, 8, 8), (0, 12, 8)], max_model_len=16 if stated_by == "spec" else None)
    statuses, outputs = outcomes(serve(limited(cut_to), pages=listing).url, spec, tmp_path)
    assert statuses == [status] * 3, outputs


@pytest.mark.parametrize(("owner", "ok"), [("sglang", True), ("vllm", False), ([], False)])
def test_only_a_server_known_to_reserve_context_may_refuse_below_its_limit(serve, owner, ok):
    listing = {"/v1/models": {"data": [{"id": "tiny", "max_model_len": 22, "owned_by": owner}]}}
    url = serve(limited(None), pages=listing).url
    spec = aggregated([(0, 8, 8), (0, 12, 8)], **({"backend": owner} if owner else {}))
    verdict = harness.compare(spec, target=url, against="offline")
    assert verdict.ok == ok, verdict.render()


def test_a_server_may_not_refuse_what_fits_its_stated_context(serve, tmp_path):
    spec = aggregated([(0, 8, 8), (0, 12, 8)], max_model_len=20)
    statuses, outputs = outcomes(serve(limited(None)).url, spec, tmp_path)
    assert statuses == [1] * 3, outputs
    assert all("[end-has-cause]" in output and "request r1: rejected, although" in output for output in outputs)


def test_a_refusal_for_length_may_end_a_play(serve):
    spec = aggregated([(0, 12, 8), (0, 4, 2), (0, 4, 2)], max_model_len=16)
    for request, play in zip(spec["requests"], "aab", strict=True):
        request["play_id"] = play
    spec["requests"][1]["dependencies"] = [{"request_id": "r0"}]
    verdict = harness.compare(spec, target=serve(limited(None)).url, against="offline")
    assert verdict.ok, verdict.render()
    assert (verdict.judged, verdict.requests) == (2, 3)


def test_a_server_is_not_held_to_limits_that_only_follow_from_the_model(serve, tmp_path):
    listing = {"/v1/models": {"data": [{"id": "tiny", "max_model_len": 16}]}}
    spec = aggregated([(0, 8, 8), (0, 12, 8)])
    spec["engine"] = {"model": "qwen3-8b"}
    statuses, outputs = outcomes(serve(limited(None), pages=listing).url, spec, tmp_path)
    assert statuses == [0] * 3, outputs
    header = json.loads((tmp_path / "log.jsonl").read_text().partition("\n")[0])
    assert "num_blocks" not in header["pools"]["agg"]
