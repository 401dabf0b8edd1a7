"""Relations between runs, and within one, that need no oracle."""

from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.testing import specs
from tests.builders import DYNAMO
from tests.oracles.parity.support import seeded, without_time_limit
from tests.unit.properties.support import (
    assert_nothing_is_lost_or_left,
    by_request,
    every_engine_and_mode,
    full_log,
    of_kind,
)


def handoff_specs(cell, **options):
    engine, mode = cell
    return specs(engine, "disaggregated", mode, max_requests=12, **options, rules=DYNAMO).map(without_time_limit)


def with_requests(spec, change):
    return spec | {"requests": [request | change(request) for request in spec["requests"]]}


def on_exact_times(spec):
    """Only sums without rounding can be shifted: otherwise two events that tie may cease to."""
    timing = {"timing_model": {"type": "fixed", "prefill_ms": 4, "decode_ms": 1.5}}
    timing |= {"speedup_ratio": 1, "decode_speedup_ratio": 1}
    # A token takes 1000 / 1024 ms.
    link = {"kv_transfer_bytes_per_token": 1_953_125, "kv_transfer_bandwidth": 2}
    engine = {pool: {"rank": role["rank"] | timing | link} for pool, role in spec["engine"].items()}
    # A concurrency limit ignores arrival times.
    spec = {key: value for key, value in spec.items() if key not in ("arrival_speedup_ratio", "max_in_flight")}
    return with_requests(
        spec | {"engine": engine}, lambda request: {"arrival_time_ms": request["arrival_time_ms"] // 1}
    )


@every_engine_and_mode
@seeded(15)
@given(data=st.data(), shift=st.integers(1, 10**7))
def test_shifting_time_shifts_every_event_and_changes_nothing_else(cell, data, shift):
    spec = on_exact_times(data.draw(handoff_specs(cell)))
    later = with_requests(spec, lambda request: {"arrival_time_ms": request["arrival_time_ms"] + shift})
    # Without capture, so that workers fast-forward.
    before, after = (harness.replay(each).log.events for each in (spec, later))
    assert after == [event | {"t_ms": event["t_ms"] + shift} for event in before]


@every_engine_and_mode
@seeded(20)
@given(data=st.data())
def test_renaming_hash_ids_changes_nothing(cell, data):
    spec = data.draw(handoff_specs(cell))
    # A hash id stands for tokens of that value, so the new names keep clear of tokens that are written out.
    old = sorted({name for request in spec["requests"] for name in request.get("hash_ids", ())})
    new = dict(zip(old, data.draw(st.permutations(range(10**6, 10**6 + len(old)))), strict=True))
    renamed = with_requests(
        spec, lambda r: {"hash_ids": [new[name] for name in r["hash_ids"]]} if "hash_ids" in r else {}
    )
    assert full_log(renamed).events == full_log(spec).events


@every_engine_and_mode
@seeded(20)
@given(data=st.data())
def test_a_transfer_moves_the_prompt_or_at_most_its_blocks(cell, data):
    spec = data.draw(handoff_specs(cell, fits_alone=True))
    log, decode = harness.replay(spec).log, spec["engine"]["decode"]["rank"]
    transfers, size = by_request(log, "transfer_started"), decode["block_size"]
    for request in spec["requests"]:
        prompt, moved = request["input_tokens"], transfers[request["id"]]["tokens"]
        if cell[1] == "full_prompt":
            assert moved == prompt
            continue
        blocks = -(-prompt // size)
        # A partial block is never cached.
        fewest = blocks - prompt // size if decode["enable_prefix_caching"] else blocks
        assert moved in range(fewest * size, blocks * size + 1, size)


@every_engine_and_mode
@seeded(20)
@given(data=st.data())
def test_tokens_and_blocks_are_conserved(cell, data):
    spec = data.draw(handoff_specs(cell))
    log = full_log(spec)
    assert_nothing_is_lost_or_left(spec, log)
    for final in of_kind(log, "worker_final"):
        cached = set()
        for event in log.events:
            if event["kind"].startswith("kv_") and (event["pool"], event["worker"]) == (final["pool"], final["worker"]):
                blocks = set(event["blocks"])
                assert blocks <= cached if event["kind"] == "kv_removed" else blocks.isdisjoint(cached)
                cached ^= blocks
        assert len(cached) <= spec["engine"][final["pool"]]["rank"]["num_gpu_blocks"]
