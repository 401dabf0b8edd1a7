import numpy
import pytest

from harness.api import load
from harness.errors import UnsupportedError
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.unit.spec.support import DISAGGREGATED, refusal, request, spec, with_rank

PROFILE = {
    "prefill_isl": [0.0, 100.0],
    "prefill_ttft_ms": [1.0, 9.0],
    "decode_active_kv_tokens": [0.0, 10.0, 20.0],
    "decode_context_length": [1.0, 2.0],
    "decode_itl": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
}


def with_profile(**arrays):
    return with_rank(timing_model={"type": "profile"} | PROFILE | arrays)


def disaggregated(**engine):
    return spec(topology=DISAGGREGATED, engine=engine)


@pytest.mark.parametrize(
    ("data", "field"),
    [
        (spec(requests=None), "requests"),
        (spec(trace={"path": "t.jsonl"}), "trace"),
        (spec(requests=None, trace={"path": "absent.jsonl"}), "trace.path"),
        (spec(sla={"e2e_ms": 1, "itl_ms": 1}), "sla.e2e_ms"),
        (spec(adapters={"placement": {"provider": "random"}}), "adapters.placement.provider"),
        (with_rank(rules=DYNAMO, block_size=1), "engine.rank.block_size"),
        (with_rank(backend="trtllm", rules=DYNAMO, max_model_len=8), "engine.rank.max_model_len"),
        (with_rank(backend="sglang", enable_chunked_prefill=False), "engine.rank.enable_chunked_prefill"),
        (with_rank(backend="sglang", sglang={"max_prefill_tokens": 0}), "engine.rank.sglang.max_prefill_tokens"),
        (with_rank(rules=DYNAMO, aic_nextn=2, decode_speedup_ratio=2), "engine.rank.decode_speedup_ratio"),
        (with_rank(aic_nextn_accept_rates="0.5"), "engine.rank.aic_nextn_accept_rates"),
        (with_rank(rules=DYNAMO, aic_nextn=2, aic_nextn_accept_rates="0.5,nan"), "engine.rank.aic_nextn_accept_rates"),
        (with_rank(rules=DYNAMO, aic_nextn=2, aic_nextn_accept_rates="half"), "engine.rank.aic_nextn_accept_rates"),
        (with_rank(kv_bytes_per_token=1, kv_transfer_bytes_per_token=1), "engine.rank.kv_bytes_per_token"),
        (with_rank(rules=DYNAMO, backend="sglang", emit_kv_token_ids=True), "engine.rank.emit_kv_token_ids"),
        (with_rank(speedup_ratio=1e-320), "engine.rank.speedup_ratio"),
        (with_profile(prefill_isl=[1, 1]), "engine.rank.timing_model.prefill_isl"),
        (with_profile(prefill_ttft_ms=[1, 2, 3]), "engine.rank.timing_model.prefill_ttft_ms"),
        (with_profile(decode_itl=[[1, 2], [3, 4]]), "engine.rank.timing_model.decode_itl"),
        (disaggregated(dp_size=2), "engine.dp_size"),
        (disaggregated(prefill={"rank": {"backend": "trtllm", "rules": DYNAMO}}), "engine.prefill.rank.backend"),
        (disaggregated(decode={"rank": {"backend": "sglang"}}), "engine.decode.rank.backend"),
        (spec(requests=[request(), request()]), "requests[1].id"),
        (spec(requests=[request(input_token_ids=[1])]), "requests[0].input_token_ids"),
        (spec(requests=[request(input_token_ids=[1] * 8, hash_ids=[1])]), "requests[0].hash_ids"),
        (spec(requests=[request(hash_ids=[1])], trace_block_size=4), "requests[0].hash_ids"),
        (spec(requests=[request(dp_rank=1)]), "requests[0].dp_rank"),
        (spec(requests=[request(arrival_time_ms=1e300)]), "requests[0].arrival_time_ms"),
        (spec(requests=[request(metadata={"priority": True})]), "requests[0].metadata.priority"),
        (spec(requests=[request(metadata={"strict_priority": -1})]), "requests[0].metadata.strict_priority"),
        (spec(requests=[request(metadata={"policy_class": 1})]), "requests[0].metadata.policy_class"),
    ],
)
def test_a_broken_rule_names_its_field(data, field):
    error = refusal(data)
    assert [problem.field for problem in error.problems] == [field]
    assert not isinstance(error, UnsupportedError)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (with_rank(timing_model={"type": "external", "provider": "aic"}), "external timing"),
        (with_rank(native_host_offload={"num_host_blocks": 4}), "offload"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(data, name):
    error = refusal(data)
    assert isinstance(error, UnsupportedError)
    assert name in error.problems[0].message


@pytest.mark.parametrize(
    "data",
    [
        spec(requests=[]),
        with_rank(backend="sglang", block_size=1, sglang={"schedule_policy": "lpm"}),
        with_rank(backend="trtllm", aic_nextn=3, aic_nextn_accept_rates="1, 0.5"),
        with_profile(),
        spec(engine={"dp_size": 2}, requests=[request(dp_rank=1, metadata={"priority": -1, "team": []})]),
        disaggregated(prefill={"rank": {"block_size": 4}}),
        disaggregated(rank={"kv_bytes_per_token": 1, "kv_transfer_bandwidth": 1}),
    ],
)
def test_valid_settings_draw_no_warning(data):
    assert not load_scenario(data).warnings


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (spec(requests=[request(id=name, note=1) for name in "abc"]), "requests[0].note: unknown key, ignored"),
        (spec(max_in_flight=1, arrival_speedup_ratio=2), "arrival_speedup_ratio: has no effect"),
        (spec(engine={"prefill": {"rank": {"block_size": 1}}}), "engine.prefill: has no effect"),
        (with_rank(kv_transfer_bandwidth=1), "engine.rank.kv_transfer_bandwidth: has no effect"),
        (with_rank(backend="vllm", sglang={"schedule_policy": "lpm"}), "engine.rank.sglang: has no effect on vllm"),
        (with_rank(kv_cache_bytes_per_token=8), "engine.rank.kv_cache_bytes_per_token: has no effect"),
        (with_rank(worker_type="decode"), "engine.rank.worker_type: has no effect"),
        (
            with_rank(backend="sglang", rules="sglang-1.0", sglang={"max_prefill_tokens": 64}),
            "engine.rank.sglang.max_prefill_tokens: has no effect under sglang-1.0",
        ),
        (with_rank(emit_kv_token_ids=True), "engine.rank.emit_kv_token_ids: has no effect on a replay"),
        (spec(engine={"num_gpu_blocks_is_explicit": False}), "engine.num_gpu_blocks_is_explicit: has no effect"),
        (with_rank(rules=DYNAMO, backend="sglang", preemption_mode="fifo"), "engine.rank.preemption_mode: has no"),
        (disaggregated(rank={"kv_bytes_per_token": 1}), "engine.rank.kv_bytes_per_token: has no effect unless"),
    ],
)
def test_a_setting_that_does_nothing_draws_one_warning(data, warning):
    [found] = load_scenario(data).warnings
    assert found.startswith(warning)


def test_a_profile_file_is_read_beside_the_spec_or_from_a_flag(tmp_path):
    numpy.savez(tmp_path / "p.npz", **PROFILE)
    path = tmp_path / "s.yaml"
    path.write_text(str(with_rank(timing_model={"type": "profile_file", "path": "p.npz"})))
    by_flag = load_scenario(spec(), extra_engine_args={"planner_profile_data": str(tmp_path / "p.npz")})
    assert load_scenario(path).spec == by_flag.spec == load_scenario(with_profile()).spec


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.write_text("text"), "is not an NPZ file"),
        (lambda path: numpy.savez(path, prefill_isl=[1, 2]), "decode_itl: required"),
        (lambda path: numpy.savez(path, **PROFILE | {"prefill_isl": [2, 1]}), "prefill_isl: must increase"),
        (lambda path: numpy.savez(path, **PROFILE | {"prefill_isl": [1, numpy.nan]}), "must be a finite number"),
    ],
)
def test_a_bad_profile_file_is_an_error(tmp_path, write, message):
    write(tmp_path / "p.npz")
    error = str(refusal(spec(), extra_engine_args={"planner_profile_data": str(tmp_path / "p.npz")}))
    assert error.startswith("--extra-engine-args: planner_profile_data: ")
    assert message in error


@pytest.mark.parametrize(
    "flags",
    [
        {"rules": "sglang-1.0"},
        {"rules": "sglang-1.0", "extra_engine_args": {"sglang": {"schedule_policy": "lpm"}}},
        {"rules": "sglang-1.0", "prefill_engine_args": {}, "decode_engine_args": {}},
    ],
)
def test_a_rule_set_of_one_engine_implies_its_type(flags):
    assert {pool.rank.backend for pool in load_scenario(spec(), **flags).spec.pools} == {"sglang"}


def test_a_target_of_one_engine_implies_its_type_unless_another_is_named():
    assert load(spec(), {}, "sglang-scheduler").spec.pools[0].rank.rule_set.name == "sglang-1.0"
    assert load(with_rank(backend="vllm"), {}, "sglang-scheduler").spec.pools[0].rank.backend == "vllm"
    assert "has no vllm engine" in str(refusal(with_rank(backend="vllm"), rules="sglang-1.0"))
