"""The settings of the real engines: their names, and that none is passed over under rules that lack it."""

import json

import pytest

import harness
from harness.errors import InputError, UnsupportedError
from harness.tools.sweep.grid import read_axes
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, disaggregated

ONE = [(0, 8, 2)]
SYNTHETIC = {"input_tokens": 8, "output_tokens": 2, "request_count": 1, "replay_concurrency": 1}


def rank_of(rules, **arguments):
    return load_scenario(None, **SYNTHETIC, rules=rules, extra_engine_args=arguments).spec.pools[0].rank


@pytest.mark.parametrize(
    ("rules", "arguments", "is_async"),
    [
        ("vllm-0.36", {}, True),
        ("vllm-0.36", {"async_scheduling": False}, False),
        ("sglang-1.0", {"engine_type": "sglang"}, True),
        ("sglang-1.0", {"engine_type": "sglang", "disable_overlap_schedule": True}, False),
        ("sglang-1.0", {"engine_type": "sglang", "sglang": {"disable_overlap_schedule": True}}, False),
        ("dynamo-1.5", {}, False),
        ("dynamo-1.5", {"async_scheduling": False}, False),
    ],
)
def test_scheduling_ahead_goes_by_each_engines_own_name(rules, arguments, is_async):
    assert rank_of(rules, **arguments).is_async is is_async


def test_two_names_of_one_setting_must_agree():
    with pytest.raises(InputError, match="disable_overlap_schedule: contradicts `async_scheduling`"):
        rank_of("vllm-0.36", async_scheduling=True, disable_overlap_schedule=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [("scheduling_policy", "priority"), ("kv_load_failure_policy", "recompute"), ("kv_lease_duration", 6)],
)
def test_vllms_arguments_are_taken_under_its_rules_and_refused_under_dynamos(name, value):
    assert getattr(rank_of("vllm-0.36", **{name: value}).vllm, name) == value
    with pytest.raises(InputError, match=f"{name}: cannot be .* use `--rules vllm-0.36`"):
        rank_of("dynamo-1.5", **{name: value})
    assert read_axes([f"{name}={value}"])[0].field == ("engine", "rank", "vllm", name)


def with_topology(spec, **keys):
    return spec | {"topology": spec["topology"] | keys}


@pytest.mark.parametrize(("backend", "rules"), [("vllm", "vllm-0.36"), ("sglang", "sglang-1.0")])
@pytest.mark.parametrize(
    "make",
    [
        lambda **rank: aggregated(ONE, preemption_mode="fifo", **rank),
        lambda **rank: aggregated(ONE, aic_nextn=2, **rank),
        lambda **rank: with_topology(disaggregated(ONE, **rank), handoff_session_timeout_ms=50),
        lambda **rank: with_topology(disaggregated(ONE, **rank), rendezvous_first="source"),
        lambda **rank: disaggregated(ONE, **rank) | {"faults": [{"kind": "full_destination", "request": "r0"}]},
    ],
)
def test_what_only_dynamo_has_is_refused_with_the_way_to_it(make, backend, rules):
    with pytest.raises(InputError, match=r"--rules dynamo-1\.6"):
        load_scenario(make(backend=backend), rules=rules)
    load_scenario(make(backend=backend), rules="dynamo-1.6")


def with_request(**keys):
    spec = aggregated(ONE)
    return spec | {"requests": [spec["requests"][0] | keys]}


@pytest.mark.parametrize(
    ("keys", "rules", "message"),
    [
        ({"max_tokens": 1}, "vllm-0.36", "at least the output's length"),
        ({"max_tokens": 3, "ignore_eos": True}, "vllm-0.36", "no token stops"),
        ({"max_tokens": 3, "output_tokens": 0}, "vllm-0.36", "no stop token"),
        ({"max_tokens": 3, "output_token_ids": [7, 7]}, "vllm-0.36", "would stop at the first 7"),
        ({"max_tokens": 3}, "dynamo-1.5", "--rules vllm-0.36"),
    ],
)
def test_a_limit_that_cannot_hold_is_refused(keys, rules, message):
    with pytest.raises(InputError, match=message):
        load_scenario(with_request(**keys), rules=rules)


def test_ignore_eos_has_a_flag():
    assert [load_scenario(aggregated(ONE), ignore_eos=flag).spec.ignore_eos for flag in (None, True)] == [False, True]


def test_a_setting_of_the_handoff_draws_a_warning_in_an_aggregated_run():
    (warning,) = load_scenario(aggregated(ONE, vllm={"kv_lease_duration": 6}), rules="vllm-0.36").warnings
    assert "kv_lease_duration: has no effect in an aggregated run" in warning


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (aggregated(ONE, async_scheduling=True), "no `async_scheduling`"),
        (aggregated(ONE, vllm={"scheduling_policy": "priority"}), "no `vllm.scheduling_policy`"),
        (with_request(max_tokens=3), "no stop tokens"),
        (aggregated(ONE) | {"faults": [{"kind": "cancel", "request": "r0", "after": "admitted"}]}, "aggregated faults"),
        (disaggregated(ONE) | {"faults": [{"kind": "cancel", "request": "r0", "after": "admitted"}]}, "such `faults`"),
    ],
)
def test_dynamo_refuses_what_it_would_pass_over(spec, message):
    with pytest.raises(UnsupportedError, match=message):
        harness.replay(spec, target="dynamo", rules="vllm-0.36")


@pytest.mark.parametrize(
    ("rules", "flags", "arrivals", "waits"),
    [
        ("vllm-0.36", {}, [0, 1000, 0, 3000], [0, 7, 0]),
        ("vllm-0.36", {"arrival_speedup_ratio": 2}, [0, 500, 0, 1500], [0, 3.5, 0]),
        ("vllm-0.36", {"replay_concurrency": 1}, [0, 0, 0, 0], [0, 7, 0]),
        ("dynamo-1.5", {}, [0, 0, 0, 0], [1000, 7, 1000]),
    ],
)
def test_a_stamped_turn_waits_for_its_stamp_and_under_dynamos_rules_for_the_gap(
    tmp_path, rules, flags, arrivals, waits
):
    turn = {"session_id": "s", "input_length": 8, "output_length": 2, "hash_ids": [1]}
    rows = [turn | {"timestamp": ms} | ({"delay": 7} if ms == 2500 else {}) for ms in (500, 1500, 2500, 3500)]
    (trace := tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, rows)))
    requests = load_scenario(trace, rules=rules, trace_time_unit="ms", **flags).requests
    assert [request.arrival_ms for request in requests] == arrivals
    assert [request.follows.delay_ms for request in requests[1:]] == waits


def test_a_chunk_that_holds_no_page_is_refused():
    with pytest.raises(InputError, match="chunked_prefill_size: must be at least the page size, 4, and is 3"):
        harness.replay(aggregated(ONE, rules="sglang-1.0", backend="sglang", sglang={"chunked_prefill_size": 3}))


@pytest.mark.parametrize(
    ("backend", "setting", "reader", "other"),
    [
        ("vllm", {"kv_transfer_timing_mode": "destination_missing"}, "prefill", "decode"),
        ("vllm", {"vllm": {"kv_load_failure_policy": "recompute"}}, "decode", "prefill"),
        ("sglang", {"sglang": {"num_reserved_decode_tokens": 0}}, "decode", "prefill"),
        ("sglang", {"sglang": {"disaggregation_decode_enable_radix_cache": True}}, "decode", "prefill"),
    ],
)
def test_a_setting_given_only_to_the_pool_that_does_not_read_it_draws_a_warning(backend, setting, reader, other):
    def warnings(*pools):
        engine = {
            pool: {"rank": {"backend": backend, **(setting if pool in pools else {})}} for pool in (reader, other)
        }
        return load_scenario(disaggregated(ONE) | {"engine": engine}).warnings

    (warning,) = warnings(other)
    assert warning.endswith(f"has no effect on a {other} worker; set it for the {reader} workers")
    assert not warnings(reader)
    assert not warnings(reader, other)


def test_settings_of_hardware_are_not_passed_over_without_any():
    (warning,) = load_scenario(aggregated(ONE, gpu_memory_utilization=0.5)).warnings
    assert "gpu_memory_utilization: has no effect when `num_gpu_blocks`" in warning
    with pytest.raises(InputError, match=r"quantization: needs --model and --gpu$"):
        load_scenario(aggregated(ONE, quantization="fp8"))


def test_a_target_of_another_engine_type_says_how_to_choose_it():
    with pytest.raises(UnsupportedError, match=r"only sglang; set .* `engine_type` in the engine arguments"):
        harness.replay(**SYNTHETIC, target="sglang-scheduler", extra_engine_args={"engine_type": "vllm"})


@pytest.mark.parametrize(("config", "warns"), [({}, True), ({"router_queue_threshold": 0.5}, False)])
def test_a_token_budget_that_only_the_routers_queue_reads_is_not_called_unused(config, warns):
    spec = aggregated(ONE, workers=2, rules="sglang-1.0", backend="sglang", max_num_batched_tokens=8)
    warnings = load_scenario(spec, router_mode="kv_router", router_config=config).warnings
    assert any("max_num_batched_tokens: has no effect" in warning for warning in warnings) is warns
