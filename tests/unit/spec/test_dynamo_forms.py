"""Engine arguments in the forms of both versions of Dynamo, and the settings of 1.6 that are refused."""

import json

import pytest

from harness.spec.dynamo_forms import nested
from harness.spec.not_modelled import NOT_MODELLED
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO, DYNAMO_1_6
from tests.oracles.parity.support import needs_dynamo
from tests.unit.spec.support import DISAGGREGATED, refusal, request, spec, with_rank

FLAT = {
    "engine_type": "sglang",
    "block_size": 4,
    "num_gpu_blocks": 99,
    "kv_bytes_per_token": 7,
    "sglang": {"schedule_policy": "lpm"},
    "dp_size": 2,
    "aic_tp_size": 4,
    "startup_time": 3,
    "router_queue_policy": "wspt",
}
IN_SECTIONS = {
    "engine": {
        "backend": "sglang",
        "block_size": 4,
        "num_gpu_blocks": 99,
        "kv_transfer_bytes_per_token": 7,
        "sglang": {"schedule_policy": "lpm"},
    },
    "dp_size": 2,
    "tensor_parallel_size": 4,
    "startup_time": 3,
    "dynamo": {"router_queue_policy": "wspt"},
}
ASKING = {"kv_eviction_policy": "belady", "kv_cache_groups": [{}], "weka_nested_timestamp_basis": "relative"}


def loaded(arguments):
    return load_scenario(spec(), rules=DYNAMO_1_6, extra_engine_args=arguments)


def test_both_forms_give_one_spec():
    assert nested(FLAT) == IN_SECTIONS
    assert loaded(IN_SECTIONS).spec == loaded(FLAT).spec
    assert loaded(IN_SECTIONS).spec.pools[0].gpus_per_worker == 8


@needs_dynamo
@pytest.mark.parametrize("backend", ["vllm", "sglang", "trtllm"])
def test_what_dynamo_fills_in_changes_nothing(backend):
    from dynamo._core import _normalize_mocker_config

    whole = loaded(_normalize_mocker_config({"engine": {"backend": backend}})).spec.pools[0].rank
    plain = loaded({"engine_type": backend}).spec.pools[0].rank
    written_out = {"block_size": plain.block_tokens, "max_num_seqs": plain.max_running, "timing_model": plain.timing}
    assert whole.model_dump() == plain.model_copy(update=written_out).model_dump()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"engine": {"backend": "other"}}, "args.json:3: engine.backend: must be vllm"),
        ({"engine": {"num_gpu_blocks": 0}}, "args.json:3: engine.num_gpu_blocks: must be at least 1"),
        ({"engine": {"block_size": 4}, "block_size": 4}, "block_size: repeats `engine.block_size`"),
        ({"engine": {"native_host_offload": {"num_host_blocks": 4}}}, "engine.native_host_offload: KV offload"),
        ({"engine": {"timing_model": {"type": "external", "provider": "ais"}}}, "engine.timing_model: external"),
        (nested({"planner_profile_data": "absent.npz"}), "absent.npz"),
    ],
)
def test_a_mistake_is_named_as_it_was_written(tmp_path, arguments, words):
    (tmp_path / "args.json").write_text(json.dumps(arguments, indent=1))
    assert words in str(refusal(spec(), extra_engine_args=str(tmp_path / "args.json")))


@pytest.mark.parametrize("name", NOT_MODELLED)
def test_what_is_not_modelled_is_refused_by_name_wherever_it_stands(name):
    asking = {name: ASKING.get(name, 2)}
    for error in (
        refusal(spec(), extra_engine_args={"engine": asking}),
        refusal(spec(), router_mode="kv_router", router_config=asking),
        refusal(spec(), **asking),
        refusal(with_rank(**asking)),
        refusal(spec(engine=asking)),
        refusal(spec(requests=[request(**asking)])),
    ):
        assert f"{name}: asks for {NOT_MODELLED[name][0]}" in str(error)
    assert load_scenario(with_rank(**{name: NOT_MODELLED[name][1]})).spec == load_scenario(with_rank()).spec


@pytest.mark.parametrize(
    ("engine", "more", "words"),
    [
        ({"dp_size": 2, "rank": {"rules": DYNAMO}}, {}, "or use `--rules dynamo-1.6`"),
        ({"rank": {"rules": DYNAMO, "backend": "trtllm"}}, {}, "or use `--rules dynamo-1.6`"),
        ({"dp_size": 2, "rank": {"rules": DYNAMO_1_6}}, {"requests": [request(dp_rank=1)]}, "cannot choose among"),
        (
            {"dp_size": 2, "rank": {"rules": DYNAMO_1_6}},
            {"faults": [{"kind": "cancel", "request": "a", "state": "transferring"}]},
            "with `faults`",
        ),
        (
            {"dp_size": 3, "rank": {"rules": DYNAMO_1_6, "backend": "sglang", "sglang": {"chunked_prefill_size": 2}}},
            {},
            "is shared by 3 ranks",
        ),
    ],
)
def test_what_a_handoff_cannot_have(engine, more, words):
    assert words in str(refusal(spec(topology=DISAGGREGATED, engine=engine) | more))
