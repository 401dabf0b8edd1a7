"""The replayer's short cuts: they save the work that they should, and change no result.

Counts of work stand in for times, which would depend on the machine.
"""

import gc
from collections import Counter
from random import Random

import pytest

from harness.engine.core import EngineCore
from harness.engine.fast_forward import FastForward
from harness.engine.polling import PollingCore
from harness.engine.running_queue import RunningQueue
from harness.replayer.aggregated import has_independent_workers
from harness.replayer.loop import Loop
from harness.replayer.peers import PeerHandoff
from harness.replayer.run import simulate
from harness.replayer.worker import Worker
from harness.report.rows import rows
from harness.routing.policies import Policies
from harness.testing.strategies import seeded_spec
from harness.util.gc_pause import gc_paused
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO, FLAT, POLYNOMIAL, aggregated, disaggregated

REQUESTS = 200
RANK = {"block_size": 64, "num_gpu_blocks": 16384, "timing_model": POLYNOMIAL}
PROFILE = {
    "type": "profile",
    "prefill_isl": [0, 8192],
    "prefill_ttft_ms": [16, 170],
    "decode_active_kv_tokens": [0, 20_000, 1_000_000],
    "decode_context_length": [0, 10_000, 100_000],
    "decode_itl": [[5, 6, 7], [7, 8, 9], [30, 31, 32]],
}


def conversations():
    """Long prompts and hundreds of output tokens, in bursts."""
    dice = Random(0)
    return [(number // 5 * 3000, dice.randint(500, 24_000), dice.randint(50, 650)) for number in range(REQUESTS)]


def workers(count=4, **rank):
    return aggregated(conversations(), workers=count, **RANK | rank)


def handoffs(**rank):
    return disaggregated(conversations(), workers=(2, 2), kv_transfer_bandwidth=500, **RANK | rank)


# For each request at most: single passes of a rank, fast-forwards of a worker, and entries of the event queue.
PATHS = {
    "vllm": (workers(), 1.6, 1.9, 0),
    "sglang": (workers(backend="sglang"), 2.1, 1.5, 0),
    "kv router": (workers() | {"adapters": {"placement": {"provider": "kv_router"}}}, 2.0, 1.4, 3.6),
    "handoffs": (handoffs(), 2.9, 2.9, 8.6),
    "concurrency": (workers() | {"max_in_flight": 32}, 2.1, 1.6, 4.1),
    "token budget": (workers(max_num_batched_tokens=512), 2.0, 2.6, 0),
    "ranks": (workers(1, dp_size=4), 3.3, 1.3, 0),
    "profile": (workers(timing_model=PROFILE), 1.6, 1.9, 0),
    "real vllm": (workers(rules="vllm-0.36"), 2.6, 1.8, 0),
    "real vllm, not async": (workers(rules="vllm-0.36", async_scheduling=False), 1.6, 1.9, 0),
    "real vllm, token budget": (workers(rules="vllm-0.36", max_num_batched_tokens=512), 3.1, 2.6, 0),
    "real vllm, queue": (workers(1, rules="vllm-0.36", num_gpu_blocks=800), 2.4, 1.6, 0),
    "real vllm, handoffs": (handoffs(rules="vllm-0.36"), 7.3, 2.9, 9.3),
}


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(owner, method, name):
        original = getattr(owner, method)

        def counted(*arguments):
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, method, counted)

    count(EngineCore, "step", "passes")
    count(PollingCore, "step", "passes")
    count(Worker, "_plan", "fast-forwards")
    count(FastForward, "run_chunks", "fast-forwards")
    count(Loop, "schedule_event", "events")
    count(RunningQueue, "_join", "joins")
    return counts


@pytest.mark.parametrize("path", PATHS)
def test_work_follows_requests_and_not_tokens(path, calls):
    spec, passes, forwards, events = PATHS[path]
    result = simulate(load_scenario(spec))
    assert sum(record.output_length for record in result.records) > 300 * REQUESTS
    assert 0 < calls["passes"] <= passes * REQUESTS
    assert 0 < calls["fast-forwards"] <= forwards * REQUESTS
    assert calls["events"] <= events * REQUESTS


@pytest.mark.parametrize("is_async", [False, True])
def test_a_turn_of_real_vllm_does_not_touch_the_requests_that_only_decode(is_async, calls):
    simulate(load_scenario(workers(1, rules="vllm-0.36", async_scheduling=is_async) | {"max_in_flight": 32}))
    assert calls["joins"] == REQUESTS


def test_handoffs_that_are_over_are_freed_without_the_cycle_collector():
    gc.collect()
    with gc_paused():
        simulate(load_scenario(handoffs(rules="vllm-0.36")))
        assert sum(type(each) is PeerHandoff for each in gc.get_objects()) < REQUESTS / 10


def assert_same_with_an_event_queue(spec):
    scenario = load_scenario(spec)
    assert has_independent_workers(scenario, Policies())
    # A log needs its events in order, and so the queue.
    apart, queued = simulate(scenario), simulate(scenario, log=True)
    assert list(rows(apart)) == list(rows(queued))
    assert (apart.worker_seconds, apart.warnings) == (queued.worker_seconds, queued.warnings)


@pytest.mark.parametrize("path", ["vllm", "sglang", "token budget", "ranks", "profile"])
def test_independent_workers_give_the_results_of_the_event_queue(path):
    assert_same_with_an_event_queue(PATHS[path][0])


@pytest.mark.parametrize("engine_type", ["vllm", "sglang", "trtllm"])
def test_so_they_do_under_tight_memory(engine_type):
    for seed in range(60):
        spec = seeded_spec(seed, engine_type, "aggregated", rules=DYNAMO)
        assert_same_with_an_event_queue(spec | {"max_in_flight": None, "max_sim_time_ms": None})


def chunky_spec(seed, engine):
    """Prompts of many chunks that share prefixes, with little memory to spare."""
    dice = Random(seed)
    rows = [
        (
            dice.randint(0, 150),
            length,
            dice.choice((0, 1, 5, 30)),
            [dice.choice((n, n, n, n, -n)) + 99 for n in range(16)],
        )
        for length in dice.choices((7, 16, 32, 33, 48, 61, 64), k=10)
    ]
    rank = engine | {"timing_model": dice.choice((POLYNOMIAL, FLAT))}
    limits = {"num_gpu_blocks": dice.randint(14, 50), "max_num_batched_tokens": dice.randint(2, 12)}
    return aggregated(rows, **rank, **limits)


@pytest.mark.parametrize(
    "engine",
    [
        {"rules": "dynamo-1.5"},
        {"backend": "trtllm"},
        {"rules": "vllm-0.36"},
        {"rules": "vllm-0.36", "async_scheduling": False},
    ],
    ids=str,
)
def test_fast_forward_over_prefill_chunks_change_nothing(engine):
    for seed in range(40):
        assert_same_with_an_event_queue(chunky_spec(seed, engine))
