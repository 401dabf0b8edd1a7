"""A URL at which vLLM or SGLang answers. `tests/external/real/test_servers.py` has the real ones."""

import pytest

import harness
from harness.errors import InputError, UnsupportedError
from harness.events.log import EventLog
from harness.util.target_names import target_label
from tests.integration.http.engines import BLOCKS, Sglang, Vllm, generate

PROMPTS = {"a": [1, 2, 3], "b": [1, 2, 4], "c": [1, 2, 4]}
CANCEL = {"kind": "cancel", "request": "a", "after": "first_token"}


def spec(*faults, output=8, at_once=False, **rank):
    requests = [
        {"id": name, "arrival_time_ms": 0, "input_tokens": 10, "output_tokens": output, "hash_ids": ids}
        for name, ids in PROMPTS.items()
    ]
    return {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
        "engine": {"rank": rank},
        "trace_block_size": 4,
        "requests": requests,
        "faults": list(faults),
    } | ({} if at_once else {"max_in_flight": 1})


def compare(url, *faults, level=None, **options):
    return harness.compare(spec(*faults, **options), target=url, against="offline", level=level)


def rules(verdict):
    return [finding.rule for finding in verdict.findings]


def pair(start, engine=Vllm, **decode):
    source, destination = start(engine, role="prefill"), start(engine, role="decode", **decode)
    return f"{destination.url}#prefill={source.url}", source, destination


@pytest.mark.parametrize(("engine", "rule_set"), [(Vllm, "vllm-0.36"), (Sglang, "sglang-1.0")])
def test_a_server_describes_itself(start, engine, rule_set):
    log = harness.replay(spec(), target=(url := start(engine).url)).log
    described = {"rules": rule_set, "block_size": 4, "num_blocks": BLOCKS, "max_model_len": 256}
    assert described.items() <= log.header["pools"]["agg"].items()
    verdict = compare(url)
    assert verdict.ok, verdict
    assert {"no-leak", "workers-drained", "missed-hit"} <= set(verdict.passed)
    assert not any("reuse" in entry for entry in verdict.not_compared)


@pytest.mark.parametrize(
    ("rank", "said"),
    [
        ({"num_gpu_blocks": BLOCKS + 1}, f"num_gpu_blocks: is {BLOCKS + 1}, but vLLM at .* has {BLOCKS}"),
        ({"block_size": 16}, "block_size: is 16, but vLLM at .* has 4"),
        ({"async_scheduling": True}, "is true, but vLLM at .* has false"),
        ({"backend": "sglang"}, "is sglang, but vLLM at .* has vllm"),
    ],
)
def test_a_spec_that_contradicts_the_server_is_refused_before_any_request(start, rank, said):
    server = start()
    with pytest.raises(InputError, match=said):
        compare(server.url, **rank)
    assert not server.bodies


def test_a_hidden_setting_is_asked_for_only_if_the_verdict_depends_on_it(start):
    url = start(hidden=["/server_info"]).url
    assert compare(url).ok
    with pytest.raises(InputError, match=r"max_num_seqs, max_num_batched_tokens, async_scheduling.*DEV_MODE=1"):
        compare(url, level="timing")
    url = start(hidden=["/metrics"]).url
    with pytest.raises(InputError, match=r"block_size, num_gpu_blocks.*--extra-engine-args"):
        compare(url)
    verdict = compare(url, block_size=4, num_gpu_blocks=BLOCKS)
    assert verdict.ok, verdict
    assert "no-leak" in verdict.not_observable
    assert "--disable-log-stats" in verdict.render()


def test_without_cached_tokens_the_metrics_give_the_hits_of_requests_that_ran_alone(start):
    url = start(hidden=["cached_tokens", "/server_info"]).url
    events = harness.replay(spec(), target=url).log.events
    assert [event["reused_input_tokens"] for event in events if event["kind"] == "admitted"] == [0, 8, 8]
    verdict = compare(url, at_once=True)
    assert verdict.ok, verdict
    assert "false-hit" in verdict.not_observable
    assert "--enable-prompt-tokens-details" in " ".join(verdict.unseen)


def test_a_spec_of_several_workers_is_about_a_gateway(start):
    verdict = harness.compare(spec(block_size=4), target=start().url, against="offline", num_workers=2)
    assert "no-leak" in verdict.not_observable


def test_kv_events_are_compared_block_by_block(start):
    assert "--kv-events-config" in " ".join(compare(start().url).unseen)
    server = start(kv_events=True)
    verdict = compare(server.url)
    assert verdict.ok, verdict
    assert {"stored-once", "stores-own-blocks", "reuse-was-stored"} <= set(verdict.passed)
    assert not any("stored" in entry for entry in verdict.not_compared)


@pytest.mark.parametrize(
    ("lie", "rule"),
    [
        (lambda stored: [stored, {"type": "BlockRemoved", "block_hashes": stored["block_hashes"][-1:]}], "causal"),
        (lambda stored: [stored | {"token_ids": [7, *stored["token_ids"][1:]]}], "stores-own-blocks"),
        (lambda stored: [stored, {"type": "AllBlocksCleared"}], "reuse-was-stored"),
    ],
)
def test_a_wrong_kv_event_is_found(start, lie, rule):
    server = start(kv_events=True)
    publish = server.publish
    server.publish = lambda stored: publish(*lie(stored))
    assert rule in rules(compare(server.url))


def test_kv_events_with_a_gap_are_not_used(start):
    server = start(kv_events=True)
    publish = server.publish
    server.publish = lambda stored: (publish(stored), len(server.bodies) > 2 and next(server._numbers))
    verdict = compare(server.url)
    assert verdict.ok, verdict
    assert "stored-once" in verdict.not_observable


def test_one_leaked_block_is_found(start):
    assert compare(start().url, CANCEL, output=100).ok
    verdict = compare(start(leaks=1).url, CANCEL, output=100)
    assert rules(verdict) == ["no-leak"]
    assert "agg worker 0 still holds 1 block" in verdict.findings[0].message


@pytest.mark.parametrize("state", [{"held": 3, "running": 1}, {"strangers": 500}])
def test_the_blocks_of_other_clients_are_no_leak(start, state):
    server = start(leaks=1)
    vars(server).update(state)
    verdict = compare(server.url, CANCEL, output=100)
    assert verdict.ok, verdict
    assert "no-leak" in verdict.not_observable
    assert "other clients use the server" in " ".join(verdict.unseen)


def runner_up(prompt, tokens):
    """Take the second best token at step 3, and go on from there."""
    start = [*tokens[:3], tokens[3] + 1]
    return [*start, *generate([*prompt, *start], len(tokens) - 4)] if len(tokens) > 4 else tokens


@pytest.mark.parametrize(("margin", "found"), [(5.0, ["no-wrong-token"]), (0.1, [])])
def test_a_handed_off_token_is_wrong_unless_it_was_a_near_tie(start, margin, found):
    verdict = compare(pair(start, garble=runner_up, margin=margin)[0])
    assert rules(verdict) == found, verdict
    assert all("token 3 is wrong" in finding.message for finding in verdict.findings)
    assert found or "no-wrong-token" in verdict.passed


def test_a_reference_that_does_not_repeat_itself_judges_nothing(start, monkeypatch):
    url, _, destination = pair(start)
    monkeypatch.setattr(destination, "is_handed_off", lambda body: not body["stream"])
    destination.garble = lambda _, tokens: [len(destination.bodies)] * len(tokens)
    verdict = compare(url)
    assert verdict.ok, verdict
    assert "no-wrong-token" in verdict.not_observable
    assert "does not repeat itself" in " ".join(verdict.unseen)


def test_vllm_is_asked_in_turn(start):
    url, source, destination = pair(start)
    assert compare(url).ok
    assert {(body["max_tokens"], body["stream"]) for body in source.bodies} == {(1, False)}
    assert [body["kv_transfer_params"] for body in source.bodies] == [{"do_remote_decode": True}] * 3
    assert [body["prompt"] for body in source.bodies] == [body["prompt"] for body in destination.bodies[:3]]


def test_sglang_is_asked_at_once_and_needs_a_reference(start):
    url, source, destination = pair(start, Sglang, garble=runner_up)
    assert "#reference=URL" in " ".join(compare(url).unseen)
    rooms = [[(b["bootstrap_port"], b["bootstrap_room"], b["rid"]) for b in s.bodies] for s in (source, destination)]
    assert rooms[0] == rooms[1]
    assert [len(set(column)) for column in zip(*rooms[0], strict=True)] == [1, 3, 3]
    assert rules(compare(f"{url}&reference={start(Sglang).url}")) == ["no-wrong-token"]


def test_half_a_pair_is_refused_with_the_way_to_name_both(start):
    _, source, destination = pair(start, Sglang)
    for url in destination.url, f"{source.url}#prefill={destination.url}":
        with pytest.raises(InputError, match="DECODE_URL#prefill=PREFILL_URL"):
            compare(url)


def test_a_users_server_is_only_asked_and_read(start):
    server = start(kv_events=True)
    compare(server.url, at_once=True)
    assert {path for method, path in server.methods if method != "GET"} == {"/v1/completions"}
    compare(server.url, at_once=True)
    assert len({body["cache_salt"] for body in server.bodies if body["max_tokens"] == 8}) == 2


def test_a_disposable_server_is_paused_for_a_burst_and_resumed(start):
    server = start()
    log = harness.replay(spec(at_once=True), target=f"{server.url}#disposable=yes").log
    steps = [path for _, path in server.methods if path in ("/pause", "/v1/completions", "/is_paused", "/resume")]
    assert steps[:8] == ["/pause", *["/v1/completions", "/is_paused"] * 3, "/resume"]
    assert log.header["lockstep"]


@pytest.mark.parametrize(
    ("fault", "settings", "said"),
    [
        ({"kind": "bundle"}, "", "#disposable=yes"),
        ({"kind": "duplicate", "message": "request"}, "", "#disposable=yes"),
        ({"kind": "kill", "after": "first_token"}, "#disposable=yes", "only `vllm-server`"),
        ({"kind": "cancel", "after": "admitted"}, "", "does not see `admitted`"),
    ],
)
def test_a_fault_that_is_risky_or_impossible_is_refused(start, fault, settings, said):
    server = start()
    with pytest.raises(UnsupportedError, match=said):
        compare(server.url + settings, fault | {"request": "a"})
    assert not server.bodies


def test_a_request_that_could_hang_sglang_needs_a_disposable_server(start):
    with pytest.raises(UnsupportedError, match=r"can hang the server.*#disposable=yes"):
        compare(start(Sglang).url, output=4 * BLOCKS - 12)


def test_the_replayer_refuses_a_servers_faults():
    with pytest.raises(UnsupportedError, match="--target vllm-server"):
        harness.replay(spec({"kind": "bundle", "request": "a"}))


def test_each_key_goes_only_to_its_own_server(start, monkeypatch):
    servers = {name: start(key=f"Bearer secret-{name}", role=name) for name in ("", "PREFILL_", "REFERENCE_")}
    for name in servers:
        monkeypatch.setenv(f"HARNESS_{name}API_KEY", f"secret-{name}")
    verdict = compare("{}#prefill={}&reference={}".format(*(server.url for server in servers.values())))
    assert "no-wrong-token" in verdict.passed
    assert "secret" not in verdict.render()
    for name, server in servers.items():
        assert {key for _, key in server.requests} == {f"Bearer secret-{name}"}


@pytest.mark.parametrize("second", ["http://me:hunter2@p:1", "http://p:1?key=hunter2", "http://p:1?a=1&key=hunter2"])
def test_a_secret_in_a_second_url_is_refused_and_never_shown(second):
    url = f"http://127.0.0.1:1#prefill={second}"
    with pytest.raises(InputError) as refusal:
        compare(url)
    assert "hunter2" not in f"{refusal.value} {target_label(url)}"


@pytest.mark.parametrize(("engine", "output", "ok"), [(Sglang, 100, True), (Sglang, 8, False), (Vllm, 100, False)])
def test_only_sglang_in_a_full_cache_is_known_to_fail_a_running_request(start, engine, output, ok):
    scenario = spec(output=output, at_once=True)
    log = harness.replay(scenario, target=start(engine).url).log
    # While `a` decodes, `b` and `c` wait, and then `a` fails.
    events = [e | {"t_ms": 0.0} for e in log.events if e["kind"] in ("arrived", "placed")]
    events += [{"t_ms": 1.0, "kind": "first_token", "request": "a", "pool": "agg", "worker": 0}]
    events += [{"t_ms": 2.0, "kind": "terminal", "request": "a", "status": "failed", "output_length": 1}]
    later = (e for e in log.events if e.get("request") != "a" and e["kind"] not in ("arrived", "placed", "token"))
    observes = {kind: fields for kind, fields in log.header["observes"].items() if kind != "token"}
    failing = EventLog(log.header | {"observes": observes}, [*events, *(e | {"t_ms": e["t_ms"] + 2} for e in later)])
    backend = {"engine_type": engine.owner, "block_size": 4, "num_gpu_blocks": BLOCKS}
    verdict = harness.diff(harness.replay(scenario, extra_engine_args=backend).log, failing)
    assert verdict.ok == ok, verdict
    assert [defect.rule for defect in verdict.known_defects] == ["holder-gives-way"] * ok
