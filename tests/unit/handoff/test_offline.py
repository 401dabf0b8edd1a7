"""Handoffs whose times were taken from Dynamo 1.5.1."""

import pytest

from tests.builders import column, disaggregated

RUNS = {
    "one reservation an attempt, in order": (
        disaggregated([(0, 16, 2), (0, 12, 2), (0, 4, 2)], decode={"num_gpu_blocks": 6}),
        {"destination_reserved_ms": [10, 30, 42], "first_token_ms": [28, 44, 48]},
    ),
    "held memory blocks admission": (
        disaggregated([(0, 12, 1), (1, 12, 2)], prefill={"num_gpu_blocks": 5}),
        {"prefill_admit_ms": [0, 22]},
    ),
    "release and activation wait for the end of a pass": (
        disaggregated([(0, 8, 12), (5, 5, 1)]),
        {"destination_activated_ms": [18, 26], "source_released_ms": [20, 26]},
    ),
    "a transfer that was created earlier goes first": (
        disaggregated([(0, 10, 2), (10, 4, 1)]),
        {"destination_reserved_ms": [10, 22]},
    ),
    "a full running list reserves nothing": (
        disaggregated([(0, 4, 6), (5, 4, 2)], decode={"max_num_seqs": 1}),
        {"destination_reserved_ms": [10, 26]},
    ),
    "a pending handoff lets a loaded request pass a preempted one, in a fast-forward too": (
        disaggregated([(2, 13, 11), (3, 9, 3), (21, 2, 6), (26, 9, 4)], decode={"num_gpu_blocks": 7}),
        {"first_token_ms": [27, 33, 45, 59]},
    ),
    "decode workers rotate in order of prefill completion": (
        disaggregated([(0, 12, 1), (1, 4, 1)], workers=(2, 2), prefill={"max_num_batched_tokens": 8}),
        {"prefill_worker_idx": [0, 1], "decode_worker_idx": [1, 0]},
    ),
    "destination_missing moves whole missing blocks": (
        disaggregated([(0, 5, 1, [1, 2]), (99, 9, 1, [1, 3, 4])], kv_transfer_timing_mode="destination_missing"),
        {"transfer_tokens": [8, 8], "destination_activated_ms": [18, 117]},
    ),
}


@pytest.mark.parametrize(("spec", "expected"), RUNS.values(), ids=RUNS)
def test_milestones(spec, expected):
    assert {key: column(spec, key) for key in expected} == expected


@pytest.mark.parametrize(("bandwidth", "duration"), [(1, 10), (0, 5), (None, 5)])
def test_the_fallback_latency_replaces_an_unknown_cost_and_is_never_added(bandwidth, duration):
    spec = disaggregated([(0, 10, 1)], prefill={"kv_transfer_bandwidth": bandwidth})
    spec["topology"]["handoff_latency_ms"] = 5
    assert column(spec, "destination_activated_ms") == [10 + duration]
