"""The router's flags, rules and warnings, and its file of queues."""

import json

import pytest

import harness
from harness.workload.scenario import load_scenario, self_contained
from tests.builders import aggregated, disaggregated
from tests.unit.routing.support import policy_classes, routed
from tests.unit.spec.support import refusal

TWO = aggregated([(0, 8, 1)], workers=2)
QUEUES = """\
default_policy_family: chat
uncached_isl_buckets:
  - {min_tokens: 0, bucket: small}
  - {min_tokens: 16, bucket: large}
policy_classes:
  - {name: quick, policy_family: chat, cache_bucket: small, quantum: 8}
  - {name: slow, policy_family: chat, cache_bucket: large, quantum: 4}
  - {name: batch, quantum: 1}
"""
MODELS = f"models: {json.dumps({'tiny': policy_classes()})}\n"


def with_file(tmp_path, text, **flags):
    (tmp_path / "queues.yaml").write_text(text)
    return {"router_mode": "kv_router", "router_policy_config": tmp_path / "queues.yaml", **flags}


def queue_names(source, **flags):
    return list(harness.replay(source, **flags).placement_state["agg"]["queues"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"router_temprature": 1}, "router_temprature: unknown key; did you mean `router_temperature`?"),
        ({"overlap_score_credit": -1}, "overlap_score_credit: must be at least 0"),
        ({"host_cache_hit_weight": 1.5}, "host_cache_hit_weight: must be at most 1"),
        ({"router_event_threads": 0}, "router_event_threads: must be at least 1"),
        ({"router_queue_policy": "fifo"}, "router_queue_policy: must be fcfs or lcfs or wspt"),
        ({"router_track_output_blocks": True, "router_track_active_blocks": False}, "router_track_output_blocks: need"),
        ({"router_approximate_cache_policy": "lru"}, "router_approximate_cache_policy: needs `use_kv_events` to be f"),
        ({"router_prefill_load_model": "aic"}, "router_prefill_load_model: aic needs"),
        ({"router_decode_policy": "mine"}, "router_decode_policy: Dynamo's plug-ins cannot run"),
        ({"router_policy_config": "absent.yaml"}, "router_policy_config: there is no file absent.yaml"),
        ({"router_policy_config": policy_classes({"name": "x"})}, "router_policy_config.policy_classes[1].quantum: r"),
        ({"router_policy_config": policy_classes({"name": "rest", "quantum": 1})}, "router_policy_config.policy_cla"),
        ([], "must be an object"),
    ],
)
def test_a_bad_setting_is_named(config, message):
    (problem,) = refusal(TWO, router_mode="kv_router", router_config=json.dumps(config)).problems
    assert str(problem).startswith(f"--router-config: {message}")


def test_a_single_rank_is_refused_unless_there_is_more_to_choose_from():
    one = aggregated([(0, 8, 1)])
    assert "--router-mode: the KV router needs a choice" in str(refusal(one, router_mode="kv_router"))
    scaling = {"scaling": {"provider": "scripted", "config": {"steps": [{"at_ms": 1, "target_decode": 2}]}}}
    for spec in (aggregated([(0, 8, 1)], dp_size=2), disaggregated([(0, 8, 1)]), one | {"adapters": scaling}):
        assert harness.replay(spec, router_mode="kv_router").summary["completed_requests"] == 1


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        (routed(TWO, router_ttl_secs=5), "router_ttl_secs: has no effect in a replay"),
        (routed(TWO, router_reset_states=True), "router_reset_states: has no effect in a replay"),
        (routed(TWO, seed=3), "seed: has no effect when ties go to the lowest"),
        (routed(TWO, router_queue_policy="wspt"), "router_queue_policy: has no effect without `router_queue_thr"),
        (routed(TWO, prefill_load_scale=2, overlap_score_weight=3), "prefill_load_scale: has no effect because"),
        (routed(TWO, router_track_prefill_tokens=False, router_queue_threshold=1), "threshold: has no effect while"),
        (routed(TWO, router_policy_config=policy_classes(), router_queue_threshold=1), "threshold: has no effect with"),
        (routed(TWO, model_name="tiny"), "model_name: has no effect"),
        (routed(disaggregated([(0, 8, 1)]), router_assume_kv_reuse=False), "has no effect in a disaggregated run"),
        (aggregated([(0, 8, 1)], router_queue_policy="wspt"), "router_queue_policy: has no effect without the KV"),
        (routed(disaggregated([], decode={"router_queue_policy": "wspt"}), router_queue_threshold=1), "on decode"),
        (routed(TWO) | {"requests": [TWO["requests"][0] | {"dp_rank": 0}]}, "requests[0].dp_rank: has no effect"),
    ],
)
def test_an_idle_setting_draws_one_warning(spec, warning):
    (found,) = load_scenario(spec).warnings
    assert warning in found


def test_settings_that_work_draw_none_even_when_all_are_written_out():
    scenario = load_scenario(routed(TWO, router_queue_threshold=1, router_queue_policy="wspt", router_temperature=1))
    assert scenario.warnings == load_scenario(self_contained(scenario)).warnings == ()


def test_the_flag_overrides_only_the_keys_that_it_names():
    spec = load_scenario(routed(TWO, router_temperature=1), router_config={"prefill_load_scale": 2}).spec
    config = spec.adapters.placement.config
    assert (config.router_temperature, config.prefill_load_scale) == (1, 2)


def test_the_file_is_found_beside_the_spec_and_written_into_a_self_contained_one(tmp_path):
    (tmp_path / "queues.yaml").write_text(QUEUES + "worker_selection: {aggregated: default}\n")
    (tmp_path / "spec.json").write_text(json.dumps(routed(TWO, router_policy_config="queues.yaml")))
    written = self_contained(load_scenario(tmp_path / "spec.json"))
    (tmp_path / "queues.yaml").unlink()
    assert queue_names(written) == ["quick", "slow", "batch"]


@pytest.mark.parametrize(
    ("text", "model", "queues", "warning"),
    [
        (QUEUES + MODELS, "tiny", ["rest"], ""),
        (QUEUES + MODELS, None, ["quick", "slow", "batch"], ""),
        (QUEUES + MODELS, "tinny", ["quick", "slow", "batch"], "did you mean `tiny`?"),
    ],
)
def test_a_model_replaces_the_queues(tmp_path, text, model, queues, warning):
    flags = with_file(tmp_path, text, model_name=model)
    assert queue_names(TWO, **flags) == queues
    assert [found[-len(warning) :] for found in load_scenario(TWO, **flags).warnings] == [warning] * bool(warning)


@pytest.mark.parametrize(("text", "model"), [(MODELS, None), (MODELS, "other"), (QUEUES + MODELS, "Tiny")])
def test_a_file_whose_queues_would_be_passed_over_is_refused(tmp_path, text, model):
    error = refusal(TWO, **with_file(tmp_path, text, model_name=model))
    assert str(error).endswith("choose one of its `models` with --model-name: tiny")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("family: chat\n", "family: chats\n", '1: default_policy_family: there is no family "chats"; did you mean'),
        ("default_policy_family: chat\n", "", "1: default_policy_family: required"),
        ("min_tokens: 0", "min_tokens: 1", "3: uncached_isl_buckets[0].min_tokens: must be 0"),
        ("min_tokens: 16", "min_tokens: 0", "4: uncached_isl_buckets[1].min_tokens: must be above"),
        ("16, bucket: large", "16, bucket: small", '4: uncached_isl_buckets[1].bucket: "small" is the name of'),
        ("cache_bucket: large", "cache_bucket: small", "7: policy_classes[1]: has the family and the bucket of"),
        ("cache_bucket: large", "cache_bucket: huge", 'the family "chat" has no class for the bucket "large"'),
        ("quantum: 4", "quantum: 0", "7: policy_classes[1].quantum: must be at least 1"),
        ("quantum: 4", "quantum: 4, queue_policy: lcfs", "7: policy_classes[1].queue_policy: must be fcfs or wspt"),
        ("name: batch", "name: chat", '8: policy_classes[2].name: "chat" is the name of a family too'),
        ("name: batch", "name: batch, policy_family: chat", "8: policy_classes[2]: needs both"),
        ("1}\n", "1}\nqueues: 2\n", "9: queues: unknown key"),
        ("1}\n", "1}\nworker_selection: {decode: mine}\n", "9: worker_selection.decode: only `default`"),
        ("1}\n", "1}\n" + MODELS.replace(": 0", ": 1"), "9: models.tiny.uncached_isl_buckets[0].min_tokens: must"),
        (QUEUES, "{}", "policy_classes: required"),
    ],
)
def test_a_mistake_in_the_file_has_its_line_and_field(tmp_path, old, new, message):
    error = str(refusal(TWO, **with_file(tmp_path, QUEUES.replace(old, new))))
    assert error.startswith(str(tmp_path / "queues.yaml"))
    assert message in error
