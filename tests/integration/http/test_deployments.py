"""vLLM and SGLang as they are deployed: behind gateways, with other clients, with other models, and going wrong."""

import asyncio
import time

import pytest

import harness
from harness.errors import InputError, TargetError
from harness.targets.http.target import HttpTarget
from tests.integration.http.engines import BLOCKS, Sglang, Vllm
from tests.integration.http.test_engines import CANCEL, compare, pair, rules, runner_up, spec


def after(server, requests, change):
    """Call `change` when the server gets a request and has had so many before it."""
    complete = server._complete

    async def changed(request, body):
        if len(server.bodies) == requests and (waiting := change()):
            await waiting
        return await complete(request, body)

    server._complete = changed


def unseen(verdict):
    assert verdict.ok, verdict
    return " ".join(verdict.unseen)


@pytest.mark.parametrize(
    ("engine", "path", "status"),
    [(Vllm, "/server_info", 302), (Vllm, "/version", 502), (Vllm, "/health", 429), (Sglang, "/metrics", 503)],
)
def test_a_gateway_may_keep_a_page_back_in_any_way(start, engine, path, status):
    server = start(engine)
    server.statuses[path] = status
    assert "no-leak" in compare(server.url).passed


@pytest.mark.parametrize(("path", "found"), [("/metrics", []), ("/health", ["no-stall"])])
def test_only_a_vital_page_says_that_a_server_is_down(start, path, found):
    server = start()
    after(server, 2, lambda: server.statuses.update({path: 503}))
    assert rules(compare(server.url)) == found


def test_a_server_that_others_use_is_still_seen_to_die(start):
    server = start()
    server.running = 1
    after(server, 2, lambda: server.statuses.update({"/health": 503}))
    assert rules(compare(server.url)) == ["no-stall"]


def test_a_server_that_hangs_after_the_workload_is_found(start):
    server = start(kv_events=True)
    complete = server._complete

    async def hang(request, body):
        if sum(old["max_tokens"] == 8 for old in server.bodies) == 3:
            await asyncio.Event().wait()
        return await complete(request, body)

    server._complete = hang
    verdict = harness.compare(spec(), target=server.url, against="offline", target_timeout=1)
    assert rules(verdict) == ["no-stall"]
    assert "a request of one block" in verdict.findings[0].message


def test_a_gauge_that_is_no_number_shows_nothing(start):
    server = start()
    server.held = float("nan")
    assert "blocks held" in unseen(compare(server.url))


@pytest.mark.parametrize(("status", "said"), [(401, "HARNESS_PREFILL_API_KEY"), (404, "HTTP 404")])
def test_the_server_that_will_not_serve_is_the_one_named(start, status, said):
    url, source, _ = pair(start)
    source.statuses["/v1/completions"] = status
    with pytest.raises(TargetError, match=f"{source.url}.*{said}"):
        compare(url)


def test_cases_that_expect_a_cut_output_are_not_for_a_url(start):
    features = HttpTarget(start().url).capabilities().features
    assert "prefix caching" in features
    assert "context limit" not in features


def test_a_model_that_a_pair_lacks_is_named(start):
    with pytest.raises(InputError, match="does not list tinny"):
        compare(pair(start)[0] + "&model=tinny")


def test_an_earlier_sglang_gives_its_version(serve):
    server = serve(pages={"/get_server_info": {"version": "0.4.9"}})
    assert harness.replay(spec(), target=server.url).log.header["target_version"] == "0.4.9"


def test_a_reference_is_checked_before_the_workload_and_never_ignored(start):
    server, reference = start(), start(key="Bearer secret")
    with pytest.raises(TargetError, match="HARNESS_REFERENCE_API_KEY"):
        compare(url := f"{server.url}#reference={reference.url}")
    assert not server.bodies
    assert "#reference" in " ".join(harness.compare(spec(), target=url, against="offline", num_workers=2).unseen)


def test_a_reference_that_ignores_logit_bias_cannot_tell_a_tie(start):
    url, _, destination = pair(start, garble=runner_up, margin=0.1)
    complete = destination._complete
    destination._complete = lambda request, body: complete(request, body | {"logit_bias": None})
    assert "ignores logit_bias" in unseen(compare(url))


def test_a_bundle_with_one_answer_is_not_whole(start):
    server = start()
    complete = server._complete
    server._complete = lambda request, body: complete(
        request, body | {"prompt": body["prompt"][:1]} if len(body["prompt"]) == 2 else body
    )
    verdict = harness.check(
        harness.replay(spec({"kind": "bundle", "request": "a"}), target=f"{server.url}#disposable=yes").log
    )
    assert rules(verdict) == ["resent-is-whole"]


def test_a_leak_is_found_again_on_a_server_that_has_leaked(start):
    server = start(leaks=1)
    server.held = 3
    verdict = compare(server.url)
    assert "3 blocks had no request before the run" in unseen(verdict)
    assert "no-leak" in verdict.not_observable
    [finding] = compare(server.url, CANCEL, output=100).findings
    assert "still holds 1 block" in finding.message


def test_a_request_that_runs_on_after_its_cancel_is_not_taken_for_another_client(start):
    server = start(leaks=1)
    pages = server.pages

    def growing():
        server.running = int(server.held > 0)
        server.held += server.running
        return pages()

    server.pages = growing
    assert rules(compare(server.url, CANCEL, output=100)) == ["no-leak"]


@pytest.mark.parametrize(("tokens", "found"), [(1, True), (4 * BLOCKS, False), (-500, False)])
def test_a_miss_is_excused_only_if_others_can_have_caused_it(start, tokens, found):
    """A counter that falls is another server's."""
    server = start(hidden=["/server_info"])
    server.prompt_tokens = 500

    def evict():
        server.prompt_tokens += tokens
        server.cache.clear()

    after(server, 1, evict)
    verdict = compare(server.url)
    assert "missed-hit" in rules(verdict) if found else "may have filled it" in unseen(verdict)


@pytest.mark.parametrize(
    ("engine", "state", "feature"),
    [
        (Vllm, {"labels": {"kv_cache_max_concurrency": (BLOCKS + 1) / 64}}, None),
        (Vllm, {"labels": {"kv_cache_max_concurrency": (BLOCKS + 1) / 80}}, "layers of several kinds"),
        (Sglang, {"info": {"internal_states": [{"memory_usage": {"token_capacity_swa": None}}]}}, None),
        (Sglang, {"info": {"internal_states": [{"memory_usage": {"token_capacity_swa": 64}}]}}, "a sliding window"),
        (Sglang, {"info": {"uses_mamba_radix_cache": True}}, "state-space layers"),
    ],
)
def test_a_hybrid_model_is_not_held_to_a_plain_cache(start, engine, state, feature):
    server = start(engine)
    vars(server).update(state)
    after(server, 1, server.cache.clear)
    verdict = compare(server.url)
    assert feature in unseen(verdict) if feature else "missed-hit" in rules(verdict)


def test_hits_from_a_connector_are_not_held_to_the_replay(start):
    server = start()
    after(server, 1, lambda: vars(server).update(fetched_tokens=8))
    assert "a KV connector" in unseen(compare(server.url))


@pytest.mark.parametrize(("ids", "is_exact"), [("300-303", True), ("300-301", False)])
def test_pages_of_one_token_may_be_shared_by_chance(start, monkeypatch, ids, is_exact):
    monkeypatch.setattr("tests.integration.http.engines.BLOCK", 1)
    workload = spec(output=2)
    for number, request in enumerate(workload["requests"]):
        request["hash_ids"] = [number] * 3
    verdict = harness.compare(workload, target=f"{start(Sglang).url}#tokens={ids}", against="offline")
    assert ("share blocks by chance" not in unseen(verdict)) == is_exact


def test_equal_outputs_are_no_wrong_stores(start):
    server = start(kv_events=True)
    complete = server._complete
    server._complete = lambda request, body: complete(request, body | {"logit_bias": None})
    assert "outputs share blocks by chance" in unseen(compare(server.url))


@pytest.mark.parametrize(("cache_tokens", "biases"), [(256, 0), (48, 2)])
def test_equal_prompts_get_different_outputs_if_the_cache_may_fill(start, cache_tokens, biases):
    server = start(Sglang)
    server.info["max_total_num_tokens"] = cache_tokens
    harness.replay(spec(), target=server.url)
    assert len({str(body["logit_bias"]) for body in server.bodies if "logit_bias" in body}) == biases


def test_a_servers_clock_may_gain_on_ours(start, monkeypatch):
    server, began = start(kv_events=True), time.time()
    monkeypatch.setattr("tests.integration.http.engines.clock", lambda: began + 2 * (time.time() - began))
    verdict = compare(server.url)
    assert verdict.ok, verdict
    assert "stored-once" in verdict.passed


def test_a_timed_request_that_waits_for_a_reading_is_late(start):
    server = start(hidden=["cached_tokens"])
    answer, workload = server.pages, spec(at_once=True, output=1)
    workload["requests"] = workload["requests"][:2]
    workload["requests"][1]["arrival_time_ms"] = 200
    server.pages = lambda: (len(server.bodies) == 1 and time.sleep(0.2)) or answer()
    log = harness.replay(workload, target=server.url).log
    sent_ms, ended_ms = ([e["t_ms"] for e in log.events if e["kind"] == kind] for kind in ("arrived", "terminal"))
    assert log.header["lateness_ms"] >= sent_ms[1] - max(200, ended_ms[0])


def test_a_server_that_cannot_be_resumed_is_named(start, caplog):
    server = start()
    server.statuses["/resume"] = 403
    compare(f"{server.url}#disposable=yes", at_once=True)
    assert "may still be paused" in caplog.text
