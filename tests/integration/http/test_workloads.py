"""What is sent, and when."""

import asyncio
import random
import signal
import threading
from itertools import combinations

import pytest

import harness
from harness.errors import UnsupportedError
from harness.targets.http.client import Client
from harness.targets.http.driver import Driver, Lateness
from harness.targets.http.endpoint import parse_endpoint
from harness.targets.http.observers import client_events
from harness.targets.http.prompt_tokens import PromptTokens
from harness.util.package_data import built_in
from harness.workload.prompts import PromptTree
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, disaggregated
from tests.integration.http.server import HANG, honest, shared_length, text


@pytest.mark.parametrize("seed", range(20))
def test_prompts_share_just_what_the_trace_shares(seed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 16) for _ in range(25)]
    rows = [(0, length, 1, draw.choices([0, 1, 10**12], k=-(-length // 4))) for length in lengths]
    scenario = load_scenario(aggregated(rows))
    tree, tokens = PromptTree(scenario), PromptTokens(range(5, 35), seed)
    sent = [tokens.of(tree.add(request), request.input_length) for request in scenario.requests]
    meant = [[hash_id for hash_id in ids for _ in range(4)][:length] for _, length, _, ids in rows]
    assert [len(prompt) for prompt in sent] == lengths
    assert {token for prompt in sent for token in prompt} <= set(range(5, 35))
    for ours, theirs in zip(combinations(sent, 2), combinations(meant, 2), strict=True):
        assert shared_length(*ours) == shared_length(*theirs)


def test_each_run_starts_cold_unless_seeded(serve):
    server = serve()
    for settings in ("", "", "#seed=1&tokens=7-9", "#seed=1&tokens=7-9"):
        harness.replay(aggregated([(0, 40, 1)]), target=server.url + settings)
    first, second, seeded, again = (body["prompt"] for body in server.bodies)
    assert first != second
    assert seeded == again
    assert set(seeded) == {7, 8, 9}


def test_no_request_waits_for_a_connection(serve):
    everyone = asyncio.Barrier(120)
    server = serve(lambda body, cached: [everyone.wait(), *honest(body, cached)])
    run = harness.replay(aggregated([(0, 4, 1)] * 120), target=server.url)
    assert run.summary["completed_requests"] == 120


def test_the_log_has_real_send_times(serve):
    log = harness.replay(aggregated([(0, 4, 1)]), target=serve().url).log
    assert 0 < log.events[0]["t_ms"] <= log.header["lateness_ms"]


def test_the_longest_spells_of_lateness_are_kept():
    lateness = Lateness()
    for due_ms in range(1000):
        for late_ms in (0.25, 50 if due_ms == 7 else 0.5):
            lateness.note(due_ms, due_ms + late_ms)
    header = lateness.header()
    assert (header["lateness_ms"], header["late_spells"][0]) == (50, {"t_ms": 7, "late_ms": 50})
    assert [spell["late_ms"] for spell in header["late_spells"][1:]] == [0.5] * 31


@pytest.mark.parametrize("name", ["sessions", "graph", "delta"])
def test_turns_and_graphs_wait_as_in_the_replay(serve, name):
    trace = built_in("fixtures") / "workloads" / f"{name}.jsonl"
    server = serve(lambda body, _: honest(body, None))
    options = {"trace_block_size": 4, "arrival_speedup_ratio": 10}
    options |= {"trace_format": "mooncake-delta"} if name == "delta" else {}
    verdict = harness.compare(trace, target=server.url, against="offline", **options)
    assert verdict
    assert {"all-arrive", "waits-kept"} <= set(verdict.passed)


def test_the_time_limit_cuts_the_run(serve):
    spec = aggregated([(0, 4, 2), (10**6, 4, 2)]) | {"max_sim_time_ms": 50}
    log = harness.replay(spec, target=serve(lambda *_: [HANG]).url).log
    assert log.events[-1]["kind"] == "time_limit"
    assert "terminal" not in {event["kind"] for event in log.events}


def test_the_time_limit_cuts_a_graph(serve):
    graph, url = built_in("fixtures") / "workloads" / "graph.jsonl", serve(lambda *_: [HANG]).url
    log = harness.replay(graph, target=url, trace_block_size=4, max_sim_time_seconds=0.05).log
    assert log.events[-1]["kind"] == "time_limit"


def test_what_a_client_cannot_do_is_refused(serve):
    faulty = disaggregated([(0, 4, 1)]) | {"faults": [{"kind": "cancel", "request": "r0", "state": "prefilling"}]}
    for spec in (faulty, aggregated([(0, 4, 0)])):
        with pytest.raises(UnsupportedError):
            harness.replay(spec, target=serve().url)


def test_it_runs_inside_an_event_loop(serve):
    url = serve().url

    async def notebook():
        return harness.replay(aggregated([(0, 4, 1)]), target=url)

    assert asyncio.run(notebook()).summary["completed_requests"] == 1


def test_ctrl_c_ends_a_run_inside_an_event_loop(serve):
    def interrupt(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return [HANG]

    url = serve(interrupt).url

    async def notebook():
        with pytest.raises(KeyboardInterrupt):
            harness.replay(aggregated([(0, 4, 1)]), target=url, target_timeout=1e6)

    # A notebook turns SIGINT into KeyboardInterrupt, where `asyncio.run` would only cancel its task.
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        asyncio.run(notebook())
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_driver_adds_fields_and_hangs_up_when_told(serve):
    server = serve(lambda *_: [text(), HANG])

    async def drive():
        async with Client(parse_endpoint(server.url)) as client:
            scenario = load_scenario(aggregated([(0, 4, 9)]))
            driver = Driver(scenario, client, "tiny", extra_body=lambda request: {"user": request.id})
            running = asyncio.create_task(driver.run())
            while not any(flight.reply.pieces for flight in driver.sent.values()):
                await asyncio.sleep(0.001)
            driver.cancel("r0")
            await running
        return driver

    driver = asyncio.run(drive())
    end = client_events(driver)[0][-1]
    assert (end["status"], end["output_length"]) == ("canceled", 1)
    assert server.bodies[0]["user"] == "r0"
