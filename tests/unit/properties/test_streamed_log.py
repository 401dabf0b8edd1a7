"""A log that is written as it comes about skips quiet passes, and must still be that of single passes."""

import io
import random

import pytest

from harness.events import files
from harness.events.files import log_lines
from harness.events.normalize import normalize
from harness.events.spool import Spool
from harness.replayer import loop, recorder
from harness.replayer.run import offline_log, simulate_into, spooled_log
from harness.workload.scenario import load_scenario
from tests.unit.properties.test_fast_forward import CELLS


def crowded(seed, rules, topology, is_async):
    """Outputs that cross several blocks, on workers that must evict and preempt."""
    rng = random.Random(seed)
    rank = {"backend": rules.engine_type, "rules": rules.name, "block_size": 16, "num_gpu_blocks": rng.choice([14, 40])}
    rank |= {"async_scheduling": is_async} if rules.polls else {}
    two = {"initial_workers": 2}
    pools = {"workers": two} if topology == "aggregated" else {"prefill": two, "decode": two}
    gap_ms = rng.choice([20, 150])
    requests = [
        {
            "id": f"r{number}",
            "arrival_time_ms": float(number // 2 * gap_ms),
            "input_tokens": rng.randint(33, 64),
            "output_tokens": rng.randint(1, 70),
            "hash_ids": [rng.randrange(2), rng.randrange(2, 9)],
        }
        for number in range(14)
    ]
    spec = {"topology": {"kind": topology, **pools}, "engine": {"rank": rank}, "trace_block_size": 32}
    router = {"router_mode": "kv_router"} if seed % 3 == 2 else {}
    return load_scenario(spec | {"requests": requests, "capture": {"tokens": True, "blocks": True}}, **router)


@pytest.mark.parametrize(("rules", "topology", "is_async"), CELLS)
def test_a_streamed_log_has_the_bytes_of_one_that_is_kept(monkeypatch, rules, topology, is_async):
    late = []
    skipped_tokens = recorder.Recorder.skipped_tokens
    monkeypatch.setattr(recorder.Recorder, "skipped_tokens", lambda *given: late.append(skipped_tokens(*given)))
    monkeypatch.setattr(recorder, "_EVENTS_HELD", 2)
    for seed in range(3):
        scenario, stream = crowded(seed, rules, topology, is_async), io.StringIO()
        simulate_into(stream, scenario)
        assert stream.getvalue().splitlines(keepends=True) == list(log_lines(normalize(offline_log(scenario))))
    assert late


@pytest.mark.parametrize(("rules", "topology", "is_async"), CELLS)
def test_a_replay_that_forgets_ended_requests_has_the_same_log(monkeypatch, rules, topology, is_async):
    monkeypatch.setattr(loop, "_FORGET_EVERY", 1)
    held = []
    finish = loop.Loop._finish
    monkeypatch.setattr(loop.Loop, "_finish", lambda self: (held.append(len(self.records)), finish(self)))
    for seed in range(3):
        scenario = crowded(seed, rules, topology, is_async)
        assert normalize(spooled_log(scenario)) == normalize(offline_log(scenario))
    assert min(held) < max(held) == 14


def test_a_long_replay_goes_to_disk_and_shares_the_lines_of_an_equal_log(monkeypatch):
    monkeypatch.setattr(files, "LONG", 100)
    monkeypatch.setattr(recorder, "_EVENTS_HELD", 30)
    scenario = crowded(0, *CELLS[0].values)
    kept = normalize(offline_log(scenario))
    stored = files.spool_log((line.rstrip() for line in log_lines(kept)), "log")
    alone = spooled_log(scenario)
    assert isinstance(alone.events, Spool)
    assert (alone.header, list(alone.events)) == (kept.header, kept.events)
    assert spooled_log(scenario, like=stored).events is stored.events
