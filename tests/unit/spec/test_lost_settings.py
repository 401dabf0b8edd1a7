"""What a run would pass over, though it was written to change the result, is refused."""

import pytest

from harness.errors import InputError
from harness.spec.loading.documents import parse_document
from harness.workload.scenario import load_scenario
from tests.unit.spec.support import AGGREGATED, DISAGGREGATED, refusal, request, spec, with_rank


def disaggregated(**engine):
    return spec(topology=DISAGGREGATED, engine=engine)


def scaled(provider, **config):
    return spec(adapters={"scaling": {"provider": provider, "config": config}})


def routed(**config):
    return spec(topology=DISAGGREGATED, adapters={"placement": {"provider": "kv_router", "config": config}})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *(
            (spec(**{key: 2}), "did you mean `max_in_flight`?")
            for key in ("max_inflight", "max-in-flight", "concurrency")
        ),
        (spec(max_in_flihgt=2, max_in_flight=1), "did you mean `max_in_flight`?"),
        (spec(max_sim_time_seconds=2), "did you mean `max_sim_time_ms`?"),
        (spec(engines={}), "did you mean `engine`?"),
        (spec(fault=[]), "did you mean `faults`?"),
        (spec(block_size=16), "block_size: unknown key; it belongs at `engine.rank.block_size`"),
        (spec(blok_size=16), "did you mean `engine.rank.block_size`?"),
        (spec(num_workers=4), "it belongs at `topology.workers.initial_workers`"),
        (spec(router_mode="kv_router"), "it belongs at `adapters.placement`"),
        (spec(ttft_ms=5), "it belongs at `sla.ttft_ms`"),
        (spec(topology=AGGREGATED | {"max_inflight": 2}), "it belongs at `max_in_flight`, at the top"),
        (spec(topology=AGGREGATED | {"decode": {"initial_workers": 2}}), "topology.decode: unknown key"),
        (spec(topology=DISAGGREGATED | {"handoff_latency": 2}), "did you mean `handoff_latency_ms`?"),
        (spec(sla={"ttft": 2}), "did you mean `ttft_ms`?"),
        (spec(sla={"tpot_ms": 2}), "did you mean `itl_ms`?"),
        (spec(sla={"p99_latency": 2}), "the bounds are"),
        (spec(adapters={"placment": {}}), "did you mean `placement`?"),
        (spec(adapters={"placement": {"provider": "round_robin", "seed": 1}}), "`adapters.placement.config.seed`"),
        (spec(requests=[request(), request(id="b", hash_id=[1])]), "requests[1].hash_id: unknown key; did you mean"),
        (spec(requests=[request(priority=1)]), "it belongs at `metadata.priority`"),
        (spec(requests=[request(delay=5)]), "requests[0].delay: unknown key; it belongs at"),
        (with_rank(timing_model={"type": "polynomial", "decode_ms": 1}), "timing_model.decode_ms: unknown key"),
        (scaled("dynamo_planner", min_endpoints=2), "did you mean `min_endpoint`?"),
        (scaled("dynamo_planner", load_adjustment_interval=2), "did you mean `load_adjustment_interval_seconds`?"),
        (scaled("dynamo_planner", decode_scale_up_kv_rate=50), "needs `optimization_target: load`"),
        (scaled("scripted", steps=[{"at_ms": 1, "target_prefill": 2}]), "follows `target_decode`"),
        (with_rank(sglang={"schedule_policy": "lpm"}), "engine.rank.sglang: needs `backend: sglang`"),
        (disaggregated(rank={"kv_transfer_bandwidth": 1}), "times no transfer"),
        (disaggregated(decode={"rank": {"kv_transfer_bandwidth": 1, "kv_bytes_per_token": 1}}), "times no transfer"),
        (disaggregated(rank={"block_size": 4}, prefill={}, decode={}), "engine.rank.block_size: is lost"),
        (routed(use_kv_events=False), "no replay models it"),
        (routed(conditional_disagg_enabled=True), "no replay models it"),
    ],
)
def test_in_a_spec(data, message):
    [problem] = refusal(data).problems
    assert message in str(problem)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"gpu_memory_utilization": 0.5}, "give `num_gpu_blocks`"),
        ({"aic_system": "h200_sxm"}, "sets no times here"),
        ({"sglang": {"page_size": 4}}, "sglang: needs `engine_type` to be sglang"),
        ({"engine_type": "sglang", "sglang": {"pagesize": 4}}, "did you mean `page_size`?"),
        ({"engine_type": "sglang", "sglang": {"schedule_policy": "lof"}}, "must be fifo or fcfs or lpm"),
        ({"engine_type": "sglang", "chunked_prefill_size": 4}, "it belongs under `sglang`"),
    ],
)
def test_in_engine_arguments(args, message):
    assert message in str(refusal(spec(), extra_engine_args=args))


@pytest.mark.parametrize(
    "data",
    [
        *(spec(**{key: "x"}) for key in ("comment", "description", "owner", "name", "defaults", "x-engine", "$schema")),
        *(spec(requests=[request(**{key: "x"})]) for key in ("note", "user_id", "input_text", "request_id")),
        *(scaled("dynamo_planner", **{key: 1}) for key in ("ttft_ms", "backend", "scale_interval_seconds")),
    ],
)
def test_a_key_that_is_no_setting_of_ours_only_draws_a_warning(data):
    [warning] = load_scenario(data).warnings
    assert warning.endswith("unknown key, ignored")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "{id: a, input_tokens: 1,300}",
            "s.yaml:2: r.input_tokens: the comma in `1,300` ends the value; write numbers",
        ),
        ("{input_tokens: 1,300,000, id: a}", "the comma in `1,300` ends"),
        ("{arrival_time_ms: 0, 5}", "the comma in `0, 5` ends"),
        ("{aic_nextn_accept_rates: 0.8,0.3}", "the comma in `0.8,0.3` ends"),
        ("{note: slow, cold}", "quote text that has one"),
        ("{id: a, dp_rank:1}", "`dp_rank:1` has no value; write `key: value`, with a space"),
        ("{cold}", "`cold` has no value"),
        ("[500, 1,000]", "the comma in `1,000` ends an item"),
    ],
)
def test_a_comma_that_cuts_a_value_in_flow_yaml(text, message):
    with pytest.raises(InputError) as caught:
        parse_document(f"version: 1\nr: {text}\n", "s.yaml")
    assert message in str(caught.value)


def test_flow_yaml_may_have_empty_values_and_tight_lists():
    data = parse_document("r: {a: , b: null, c: '', d: [1,300,0], f: [g: 1],}", "s.yaml").data
    assert data == {"r": {"a": None, "b": None, "c": "", "d": [1, 300, 0], "f": [{"g": 1}]}}
