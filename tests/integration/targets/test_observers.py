"""Observers of a running server, and how their events join the client's."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.errors import TargetError
from harness.targets.http.metrics import Gauges, MetricsEndpoint, MetricsObserver, parse_gauges
from harness.targets.http.observers import merge

CLIENT = {"arrived": [], "terminal": [], "stalled": []}


def event(t_ms, kind, **fields):
    return {"t_ms": t_ms, "kind": kind, **fields}


def observer(observes, *events):
    return SimpleNamespace(observes=lambda: observes, events=lambda: events)


def test_an_instant_has_arrivals_then_the_observers_in_turn_then_the_client():
    placements = observer({"placed": []}, event(1, "placed"), event(0, "placed"))
    relay = observer({"source_held": []}, event(1, "source_held"))
    events, _ = merge([event(0, "arrived"), event(1, "terminal")], CLIENT, [placements, relay])
    assert [e["kind"] for e in events] == ["arrived", "placed", "placed", "source_held", "terminal"]


def test_a_log_has_only_what_was_declared_and_declares_only_what_every_event_has():
    steps = event(1, "source_held", pool="prefill", worker=0), event(2, "source_held", pool="prefill")
    relay = observer({"source_held": ["pool", "worker"]}, *steps, event(3, "source_released"))
    assert merge([], CLIENT, [relay]) == (list(steps), CLIENT | {"source_held": ["pool"]})


def test_nothing_follows_a_stall():
    placements = observer({"placed": []}, event(5, "placed"), event(6, "placed"))
    events, _ = merge([event(0, "arrived"), event(5, "stalled")], CLIENT, [placements])
    assert events == [event(0, "arrived"), event(5, "placed"), event(5, "stalled")]


def test_a_gauge_that_is_absent_is_unknown():
    text = '# HELP x\ndynamo_component_inflight_requests{a="b c"} 0\nsglang:num_queue_reqs{rank="0"} 2\n'
    assert parse_gauges(text, 16) == Gauges(in_flight=0, waiting=2)
    assert not Gauges().idle
    assert not Gauges(running=0).idle


def test_a_samples_timestamp_is_not_its_value():
    text = '# TYPE vllm:num_preemptions_total counter\nvllm:num_preemptions_total{model="a} 7"} 2 1700000000000\n'
    text += "dynamo_component_inflight_requests\t3 1700000000000\n"
    assert parse_gauges(text, 16) == Gauges(3, preemptions=2)


@pytest.mark.parametrize("text", ["vllm:num_requests_running NaN", "vllm:num_requests_running many", ""])
def test_gauges_that_cannot_be_read_are_no_leak(text):
    with pytest.raises(TargetError, match="/metrics"):
        MetricsObserver(dict).finish({("agg", 0): parse_gauges(text, 16)}, 0.0)


def drained(*usages):
    """Observe a worker that answers with these shares of its cache in turn, and then stays at the last."""
    left = list(usages)

    async def answer(_):
        usage = left.pop(0) if len(left) > 1 else left[0]
        return web.Response(text=f"dynamo_component_inflight_requests 0\nvllm:kv_cache_usage_perc {usage}\n")

    async def observe():
        app = web.Application()
        app.router.add_get("/metrics", answer)
        async with TestServer(app) as server:
            metrics = MetricsObserver(lambda: {("decode", 0): MetricsEndpoint(str(server.make_url("/metrics")), 16)})
            return metrics.finish(await metrics.wait_until_idle(0.1), 7.0), list(metrics.events())

    return asyncio.run(observe())


def test_a_worker_that_frees_its_blocks_late_has_no_leak():
    final = event(7.0, "worker_final", pool="decode", worker=0, used_blocks=0, requests=[])
    assert drained(0.5, 0.25, 0) == (None, [final])


def test_blocks_in_use_on_an_idle_worker_are_a_leak():
    assert drained(0.1875) == ("decode worker 0 has 0 in flight, 3 blocks in use", [])
