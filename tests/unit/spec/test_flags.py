import click
import pytest

from harness.cli.flags import scenario_flags
from harness.spec.flags import FLAGS, FOREIGN_FLAGS
from harness.spec.limits import UNLIMITED
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.unit.spec.support import DISAGGREGATED, refusal, spec, with_rank

SIDES = {"prefill_engine_args": {}, "decode_engine_args": {}}


def pool(**args):
    return load_scenario(spec(), extra_engine_args=args).spec.pools[0]


def test_the_command_line_has_every_flag():
    implied_by_reports = {"capture_per_request", "capture_planner_details"}
    options = {option.name for option in click.command()(scenario_flags(lambda: None)).params}
    assert options == {*FLAGS, *FOREIGN_FLAGS} - implied_by_reports


def test_flags_override_only_what_they_name():
    data = with_rank(block_size=4, num_gpu_blocks=9) | {"sla": {"itl_ms": 3}, "max_in_flight": 5}
    flags = {"num_workers": 3, "sla_ttft_ms": 7, "max_sim_time_seconds": 1.5, "replay_concurrency": None}
    loaded = load_scenario(data, extra_engine_args='{"num_gpu_blocks": 20}', **flags).spec
    [agg] = loaded.pools
    assert (agg.workers.initial_workers, agg.rank.block_size, agg.rank.num_gpu_blocks) == (3, 4, 20)
    assert (loaded.sla.ttft_ms, loaded.sla.itl_ms, loaded.max_sim_time_ms, loaded.max_in_flight) == (7, 3, 1500, 5)
    assert data["engine"]["rank"]["num_gpu_blocks"] == 9


def test_one_side_of_a_shared_engine_can_be_overridden():
    data = with_rank(block_size=4, num_gpu_blocks=9) | {"topology": DISAGGREGATED}
    prefill, decode = load_scenario(data, decode_engine_args={"num_gpu_blocks": 5}).spec.pools
    assert (prefill.rank.num_gpu_blocks, decode.rank.num_gpu_blocks, decode.rank.block_size) == (9, 5, 4)


def test_arguments_for_both_sides_disaggregate(tmp_path):
    path = tmp_path / "prefill.json"
    path.write_text('{"worker_type": "prefill", "kv_bytes_per_token": 8, "kv_transfer_bandwidth": 2}')
    scenario = load_scenario(
        with_rank(block_size=4), prefill_engine_args=path, decode_engine_args={"is_decode": True}, num_decode_workers=3
    )
    found = [
        (p.workers.initial_workers, p.rank.transfer_bytes_per_token, p.rank.block_size) for p in scenario.spec.pools
    ]
    assert found == [(1, 8, 4), (3, None, 4)]
    assert not scenario.warnings


def test_dynamos_names_and_nulls():
    agg = pool(engine_type="TRTLLM", block_size=0, aic_tp_size=2, aic_attention_dp_size=4, startup_time=2)
    assert (agg.rank.backend, agg.rank.block_tokens, agg.role.dp_size, agg.gpus_per_worker) == ("trtllm", 32, 4, 8)
    assert agg.workers.startup_delay_ms == 2000
    rank = pool(max_num_seqs=None, max_num_batched_tokens=None, num_gpu_blocks=None).rank
    assert (rank.max_num_seqs, rank.max_num_batched_tokens, rank.num_gpu_blocks) == (UNLIMITED, UNLIMITED, 16384)
    assert pool(rules=DYNAMO, preemption_mode="FIFO").rank.preemption_mode == "fifo"
    rank = pool(engine_type="sglang", sglang={"page_size": 48, "schedule_policy": "fcfs", "max_prefill_tokens": 9}).rank
    assert (rank.block_tokens, rank.sglang.schedule_policy, rank.sglang.max_prefill_tokens) == (48, "fifo", 9)
    assert pool(engine_type="vllm", sglang={"page_size": 48}).rank.block_tokens == 64


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"blok_size": 4}, "blok_size: unknown key; did you mean `block_size`?"),
        ({"num_gpu_blocks": 0}, "num_gpu_blocks: must be at least 1, not 0"),
        ({"rules": DYNAMO, "block_size": 1}, "block_size: must be at least 2"),
        ({"enable_prefix_caching": 1}, "enable_prefix_caching: must be true or false"),
        ({"worker_type": "prefill"}, "worker_type: must be aggregated"),
        ({"is_decode": True}, "is_decode: cannot be true"),
        ({"dp_size": 2, "aic_attention_dp_size": 4}, "aic_attention_dp_size: must equal"),
        ({"aic_backend": "vllm"}, "aic_backend: timing from AIConfigurator is not supported"),
        ({"engine_type": "sglang", "block_size": 4, "sglang": {"page_size": 8}}, "sglang.page_size: must equal"),
        (
            {"engine_type": "sglang", "block_size": 48, "sglang": {"chunked_prefill_size": 8192}},
            "sglang.chunked_prefill_size: must be a multiple",
        ),
        ("absent.json", "must be a JSON object or the path of a file"),
        ("[]", "must be an object"),
    ],
)
def test_bad_engine_arguments_are_named_as_written(args, message):
    assert str(refusal(spec(), extra_engine_args=args)).startswith(f"--extra-engine-args: {message}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_workers": 0}, "--num-workers: must be at least 1"),
        ({"num_workers": 10**9}, "--num-workers: must be at most 10,000"),
        ({"num_workers": 10_000, "extra_engine_args": {"dp_size": 99}}, "the limit is 100,000"),
        ({"extra_engine_args": "{block_size: 4}"}, "--extra-engine-args:1: not valid JSON"),
        ({"num_wokers": 2}, "did you mean `num_workers`?"),
        ({"arrival_speedup_ratio": float("nan")}, "--arrival-speedup-ratio: must be a finite number"),
        ({"max_sim_time_seconds": -1}, "--max-sim-time-seconds: must be a finite number, at least 0"),
        ({"max_requests": 0}, "--max-requests: must be a whole number"),
        ({"sla_e2e_ms": 1, "sla_ttft_ms": 1}, "--sla-e2e-ms: an end-to-end bound cannot be combined"),
        ({"input_tokens": 8}, "--input-tokens: makes a synthetic workload, which cannot be combined"),
        ({"prefill_engine_args": {}}, "must be provided together"),
        ({"num_decode_workers": 2}, "--num-decode-workers: is only used for a disaggregated run"),
        (SIDES | {"num_workers": 2}, "--num-workers: is only used for an aggregated run"),
        (SIDES | {"extra_engine_args": {}}, "--extra-engine-args: cannot be combined"),
        (SIDES | {"decode_engine_args": {"block_size": 4}}, "the same block_size, not 64 and 4"),
        (SIDES | {"decode_engine_args": {"engine_type": "sglang"}}, "--decode-engine-args: engine_type: prefill and"),
        (SIDES | {"decode_engine_args": {"worker_type": "prefill"}}, "worker_type: must be decode"),
    ],
)
def test_bad_flags_are_named(flags, message):
    assert message in str(refusal(spec(), **flags))


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ({"arrival_speedup_ratio": 2, "replay_concurrency": 1}, "--arrival-speedup-ratio: has no effect"),
        (
            {"router_mode": "round_robin", "router_config": '{"router_temperature": 1}'},
            "--router-config: has no effect",
        ),
        ({"trace_format": "mooncake"}, "--trace-format: has no effect"),
        ({"trace_block_size": 4}, "--trace-block-size: has no effect"),
        (
            {"extra_engine_args": {"gpu_memory_utilization": 0.5, "num_gpu_blocks": 8}},
            "--extra-engine-args: gpu_memory_utilization: has no",
        ),
        ({"extra_engine_args": {"startup_time": 1}}, "--extra-engine-args: startup_time: has no effect"),
        (
            {"extra_engine_args": {"engine_type": "vllm", "sglang": {"page_size": 4}}},
            "--extra-engine-args: sglang: has no effect on vllm",
        ),
    ],
)
def test_a_flag_that_does_nothing_draws_a_warning(flags, start):
    [warning] = load_scenario(spec(), **flags).warnings
    assert warning.startswith(start)
