"""`--model`, `--gpu` and `--tensor-parallel-size`: what they set, and what they refuse."""

import json

import pytest

import harness
from harness.spec.deployment import Deployment
from harness.spec.hardware import built_in_gpu
from harness.spec.loading.model_config import BUILT_IN_MODELS, built_in_model
from harness.workload.scenario import load_scenario, self_contained
from tests.builders import FLAT

LLAMA = BUILT_IN_MODELS["llama-3.1-8b"]
SPEC = {
    "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
    "requests": [{"id": "a", "arrival_time_ms": 0, "input_tokens": 2048, "output_tokens": 3}],
}
HANDOFF = {"prefill_engine_args": {}, "decode_engine_args": {}}


def pools(spec=SPEC, **flags):
    return load_scenario(spec, **({"rules": "vllm-0.36"} | flags)).spec.pools


def rank(**flags):
    return pools(**flags)[0].rank


def latency_ms(**flags):
    return harness.replay(SPEC, **({"rules": "vllm-0.36"} | flags)).summary["mean_e2e_latency_ms"]


@pytest.fixture
def config(tmp_path):
    def write(base=LLAMA, **changes):
        (tmp_path / "config.json").write_text(json.dumps(base | changes, indent=1))
        return tmp_path / "config.json"

    return write


@pytest.mark.parametrize(
    ("name", "billions", "kv_bytes"),
    [
        ("llama-3.1-8b", 8.03, 131_072),
        ("llama-3.1-70b", 70.6, 327_680),
        ("qwen3-32b", 32.8, 262_144),
        ("qwen3-30b-a3b", 30.5, 98_304),
        ("qwen3-235b-a22b", 235, 192_512),
        ("mixtral-8x7b", 46.7, 131_072),
        ("deepseek-v3", 671, 70_272),
    ],
)
def test_a_model_has_the_size_that_its_makers_state(name, billions, kv_bytes):
    model = built_in_model(name)
    weights = model.dense_weights + model.expert_weights + 2 * model.vocab_size * model.hidden_size
    assert weights / 1e9 == pytest.approx(billions, rel=0.002)
    assert Deployment(model, built_in_gpu("h100")).kv_bytes_per_token == kv_bytes


def test_the_cache_is_near_that_of_a_recorded_server():
    found = rank(model="llama-3.1-8b", gpu="rtx-4090", extra_engine_args={"block_size": 16})
    assert found.num_gpu_blocks == pytest.approx(2588, rel=0.01)
    assert found.max_model_len == 16 * found.num_gpu_blocks


@pytest.mark.parametrize(
    ("gpu", "budget", "seqs", "chunk"),
    [
        ("RTX 4090", 2048, 256, 4096),
        ("a100", 2048, 256, 8192),
        ("H100", 8192, 1024, 8192),
        ("b200", 16384, 1024, 16384),
    ],
)
def test_an_engine_takes_its_defaults_for_that_much_memory(gpu, budget, seqs, chunk):
    assert (rank(gpu=gpu).max_num_batched_tokens, rank(gpu=gpu).max_running) == (budget, seqs)
    sglang = rank(gpu=gpu, rules="sglang-1.0", extra_engine_args={"engine_type": "sglang"})
    assert sglang.sglang.chunked_prefill_size == chunk


def test_settings_that_are_written_out_stay():
    given = {"num_gpu_blocks": 16384, "max_num_seqs": 3, "max_model_len": 9000, "timing_model": FLAT}
    found = rank(model="qwen3-8b", gpu="l40s", extra_engine_args=given)
    assert found.model_dump(include=set(given)) == given


def test_a_file_a_folder_a_built_in_name_and_its_hub_name_agree(config, tmp_path):
    path = config()
    (tmp_path / "spec.json").write_text(json.dumps(SPEC | {"engine": {"model": "."}}))
    times = {
        latency_ms(model=model) for model in (path, path.parent, "Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct")
    }
    assert times == {harness.replay(tmp_path / "spec.json", rules="vllm-0.36").summary["mean_e2e_latency_ms"]}


def test_a_hub_name_goes_through_the_hubs_client(config, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name: {("a/b", "config.json"): config()}[name])
    assert latency_ms(model="a/b") == latency_ms(model="llama-3.1-8b")
    with pytest.raises(harness.InputError, match=r'--model: "a/c" is no file or folder.*HF_TOKEN'):
        latency_ms(model="a/c")


def test_a_printed_spec_needs_no_file_and_gives_the_same_run(config):
    scenario = load_scenario(SPEC, model=config(), gpu="h200", tensor_parallel_size=2, rules="vllm-0.36", **HANDOFF)
    config().unlink()
    again = load_scenario(self_contained(scenario))
    assert (self_contained(again), again.warnings) == (self_contained(scenario), ())


def test_without_a_model_real_rules_take_the_stated_one_for_times_alone():
    assert latency_ms() == latency_ms(model="llama-3.1-8b", gpu="h100")
    assert (rank().num_gpu_blocks, rank().max_model_len) == (16384, None)
    assert "llama-3.1-8b on 1 x h100, the default" in str(harness.replay(SPEC, rules="vllm-0.36"))


def test_sglangs_pages_of_one_token_get_a_cache_that_holds_long_prompts():
    sglang = {"rules": "sglang-1.0", "extra_engine_args": {"engine_type": "sglang"}}
    assert rank(**sglang).num_gpu_blocks == rank(gpu="h100", **sglang).num_gpu_blocks > 131_072


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_a_built_in_model_is_what_its_config_would_give(config, name):
    read = pools(model=config(BUILT_IN_MODELS[name]), gpu="b200", tensor_parallel_size=8)[0].role.model
    assert read.model_dump() | {"name": name} == built_in_model(name).model_dump()


def test_dynamos_rules_keep_the_polynomial_unless_a_model_is_named():
    assert rank(rules="dynamo-1.5").timing.type == "polynomial"
    assert latency_ms(rules="dynamo-1.5", model="qwen3-8b") == pytest.approx(latency_ms(model="qwen3-8b"))


def test_a_gpu_that_is_not_built_in_is_described_by_its_data_sheet():
    sheet = '{"memory_gb": 80, "bandwidth_gb_s": 3350, "tflops": 989}'
    assert latency_ms(gpu=sheet) == latency_ms(gpu="h100")


def test_each_pool_can_have_its_own_hardware_and_the_source_sets_the_transfer():
    own = {"prefill_engine_args": {"gpu": "b200", "tensor_parallel_size": 2}, "decode_engine_args": {}}
    prefill, decode = pools(model="llama-3.1-70b", gpu="h100", tensor_parallel_size=4, **own)
    assert [(pool.role.gpu.name, pool.gpus_per_worker) for pool in (prefill, decode)] == [("b200", 2), ("h100", 4)]
    assert (prefill.rank.transfer_bytes_per_token, prefill.rank.kv_transfer_bandwidth) == (327_680, 100)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8"},
        {"config_groups": {"g": {"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}}}},
    ],
)
def test_8_bits_halve_the_weights_and_the_kv(config, quantization):
    plain, small = rank(model=config()), rank(model=config(quantization_config=quantization))
    assert small.timing.weights_ms == pytest.approx(plain.timing.weights_ms / 2, rel=1e-4)
    assert small.num_gpu_blocks == rank(model=config(), extra_engine_args={"quantization": "fp8"}).num_gpu_blocks
    assert rank(model=config(), extra_engine_args={"kv_cache_dtype": "fp8"}).num_gpu_blocks // 2 == plain.num_gpu_blocks


@pytest.mark.parametrize("kv", [{"kv_cache_quant_algo": "FP8"}, {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}])
def test_a_checkpoint_can_ask_for_8_bit_kv(config, kv):
    asked = rank(model=config(), extra_engine_args={"quantization": "fp8", "kv_cache_dtype": "fp8"})
    found = rank(model=config(quantization_config={"quant_algo": "FP8"} | kv))
    assert (found.num_gpu_blocks, found.kv_cache_dtype) == (asked.num_gpu_blocks, "fp8")


@pytest.mark.parametrize("on_hub", [False, True])
def test_modelopts_own_file_gives_the_precision(config, tmp_path, monkeypatch, on_hub):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file: tmp_path / file)
    half = rank(model=config(), extra_engine_args={"quantization": "fp8"}).timing.weights_ms
    model = "a/modelopt" if on_hub else tmp_path
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert rank(model=model).timing.weights_ms == half
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(harness.InputError, match="cannot price these weights"):
        rank(model=model)


def test_a_key_that_is_left_out_has_its_familys_default(config):
    small = LLAMA | {"model_type": "qwen3", "hidden_size": 1024}
    assert pools(model=config(small))[0].role.model.head_size == 128
    trimmed = dict(BUILT_IN_MODELS["deepseek-v3"])
    for key in ("num_experts", "moe_intermediate_size", "first_k_dense_replace", "kv_lora_rank", "q_lora_rank"):
        del trimmed[key]
    large = {"gpu": "b200", "tensor_parallel_size": 8}
    assert latency_ms(model=config(trimmed), **large) == latency_ms(model="deepseek-v3", **large)


def test_a_model_for_one_pool_does_not_leave_the_other_to_the_default():
    with pytest.raises(harness.InputError, match=r"--prefill-engine-args: model: .*name it for the decode workers"):
        pools(**HANDOFF | {"prefill_engine_args": {"model": "qwen3-32b"}})
    topology = {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 1}}
    with pytest.raises(harness.InputError, match=r"engine\.model: .*name it for the prefill workers"):
        pools(SPEC | {"topology": topology, "engine": {"model": "qwen3-32b", "prefill": {"tensor_parallel_size": 2}}})


def test_a_bad_flag_is_named_when_only_one_pool_has_arguments():
    topology = {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 1}}
    with pytest.raises(harness.InputError, match="--tensor-parallel-size: must be"):
        pools(SPEC | {"topology": topology}, tensor_parallel_size=0, decode_engine_args={})


@pytest.mark.parametrize("change", [{"gpu": "l4"}, {"model": "llama-3.1-8b"}, {"tensor_parallel_size": 2}])
def test_stated_times_of_other_hardware_draw_a_warning(change):
    printed = self_contained(load_scenario(SPEC, model="qwen3-8b", gpu="l40s"))
    [warning] = load_scenario(printed, **change).warnings
    assert "timing_model: is that of qwen3-8b on 1 x l40s" in warning


def test_ranks_share_out_the_experts():
    with pytest.raises(harness.InputError, match="does not fit"):
        rank(model="deepseek-v3", gpu="h200")
    assert rank(model="deepseek-v3", gpu="h200", extra_engine_args={"dp_size": 8}).num_gpu_blocks > 1000


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "jamba", "mamba_d_state": 16}, "model_type: .*state-space"),
        ({"model_type": "mamba2", "time_step_limit": [0.0, float("inf")]}, "model_type: .*state-space"),
        ({"model_type": "gemma2"}, "model_type: .*sliding-window"),
        ({"model_type": "unheard_of"}, "model_type: cannot price"),
        ({"model_type": "mistral", "sliding_window": 4096}, "sliding_window: cannot price"),
        ({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": True}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types: cannot price"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantization_config: cannot price"),
        ({"model_type": "mistral"}, "sliding_window: .*4,096 tokens"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding_window"),
        ({"mamba_d_state": 16}, "mamba_d_state: .*state-space"),
        ({"attention_chunk_size": 8192}, "attention_chunk_size: .*chunked"),
        ({"index_topk": 2048}, "index_topk: .*sparse"),
        ({"vision_config": {"depth": 32}}, "vision_config: .*more than a text decoder"),
        ({"compression_config": {"config_groups": {"g": {"weights": {"num_bits": 4}}}}}, "cannot price these weights"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "cannot price these weights"),
        ({"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}}, "cannot price this KV"),
        ({"model_type": "mixtral"}, "num_experts: required"),
        ({"num_experts": 8}, "num_experts_per_tok: must be from 1"),
        ({"hidden_size": "4096"}, r"config.json:\d+: hidden_size: must be a whole number"),
        ({"intermediate_size": None}, "intermediate_size: required"),
        ({"num_hidden_layers": 10**14}, "no real model"),
    ],
)
def test_a_model_that_cannot_be_priced_is_refused(config, changes, words):
    with pytest.raises(harness.InputError, match=words):
        rank(model=config(**changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "qwen2", "sliding_window": 4096},
        {"model_type": "phi3", "sliding_window": 262144},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "mistral", "sliding_window": 0},
        {"attention_chunk_size": None, "is_encoder_decoder": False, "head_dim": None},
    ],
)
def test_a_window_that_is_never_used_does_no_harm(config, changes):
    assert latency_ms(model=config(**changes)) == latency_ms()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"model": "llama-3.1-70b"}, "--model: .*141.1 GB.*--tensor-parallel-size 2, or with --gpu b200"),
        ({"model": "qwen3-32b", "gpu": "l40s"}, '"quantization": "fp8"'),
        ({"model": "qwen3-8b", "tensor_parallel_size": 3}, "--tensor-parallel-size: .*work are 1, 2, 4, 8"),
        ({"model": "lama-3.1-8b"}, "did you mean `llama-3.1-8b`"),
        ({"model": "./absent/config.json"}, "is no file or folder, no hub name"),
        ({"gpu": "h10"}, "--gpu: must be one of .*did you mean `h100`"),
        ({"gpu": '{"memory_gb": 24, "tflops": 3}'}, "--gpu: bandwidth_gb_s: required"),
        ({"gpu": "h100", "extra_engine_args": {"gpu": "h200"}}, "--gpu: contradicts"),
        ({"extra_engine_args": {"kv_cache_dtype": "fp8"}}, "kv_cache_dtype: needs --model and --gpu"),
    ],
)
def test_hardware_that_cannot_work_is_refused_with_what_would(flags, words):
    with pytest.raises(harness.InputError, match=words):
        rank(**flags)
