"""Reading a model's `config.json`, from a file, a folder or the Hugging Face hub, into the figures that price it.

Only the families in `_MLP_MATRICES` are read. Any other may hold layers that these figures would misstate.
"""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Final

from pydantic import AliasChoices, ConfigDict, Field, JsonValue

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.base import Model
from harness.spec.hardware import ModelShape, Size, SizeOrZero
from harness.spec.loading.documents import Document, parse_document, read_document, validate
from harness.spec.messages import FieldErrors, shown
from harness.util.spelling import did_you_mean
from harness.util.text import read_text

_GATED = """llama mistral qwen2 qwen3 gemma phi3 granite olmo olmo2 cohere glm glm4 internlm2 stablelm smollm3 seed_oss
    mixtral qwen2_moe qwen3_moe olmoe granitemoe glm4_moe deepseek_v2 deepseek_v3 kimi_k2"""
_MLP_MATRICES: Final = dict.fromkeys(_GATED.split(), 3) | dict.fromkeys(("gpt2", "gpt_neox", "opt", "phi"), 2)
# What `transformers` takes for a key that a config leaves out, where that is not what a Llama's would mean.
_LEFT_OUT: Final[tuple[tuple[str, dict[str, Any]], ...]] = (
    ("gemma cohere smollm3 gpt2 opt", {"tie_word_embeddings": True}),
    ("qwen3 glm glm4 seed_oss", {"head_dim": 128}),
    ("gemma", {"head_dim": 256, "num_key_value_heads": 16}),
    ("glm glm4", {"num_key_value_heads": 2}),
    ("smollm3 qwen3_moe", {"num_key_value_heads": 4}),
    ("mistral mixtral seed_oss glm4_moe", {"num_key_value_heads": 8}),
    ("mistral qwen2 qwen3 qwen2_moe qwen3_moe", {"sliding_window": 4096}),
    ("qwen2 qwen3 qwen2_moe qwen3_moe smollm3", {"use_sliding_window": False}),
    ("qwen2_moe", {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}),
    ("qwen3_moe", {"moe_intermediate_size": 768}),
    ("glm4_moe", {"moe_intermediate_size": 1408, "n_shared_experts": 1, "first_k_dense_replace": 1}),
    ("deepseek_v2 deepseek_v3 kimi_k2", {"kv_lora_rank": 512, "q_lora_rank": 1536}),
    ("deepseek_v2", {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}),
    ("deepseek_v3 kimi_k2", {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}),
    ("deepseek_v3 kimi_k2", {"first_k_dense_replace": 3}),
)
# Keys that betray other layers. Models with their own code often keep the `model_type` that they started from.
_SIGNS: Final = {
    "state-space or linear-attention layers": "mamba|ssm_|state_size|linear_att|linear_conv|hybrid",
    "more than a text decoder": "text_config|vision_config|is_encoder_decoder",
    "sliding-window layers": "sliding_attention|sliding_window_pattern|interleaved_sliding_window|gemma[23]",
    "chunked or sparse attention": "attention_chunk|chunk_attention|sparse_attention|blocksparse|index_topk",
    "layers of several sizes": "block_configs|per_layer_config|heads_per_layer",
}
_WHAT_WORKS: Final = "give the model as figures (`engine.model` in a spec), or use `harness calibrate` on a run of it"
_HUB_NAME: Final = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")


def _also(*names: str, default: Any = ...) -> Any:
    return Field(default=default, validation_alias=AliasChoices(*names))


class _Config(Model):
    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    model_type: str
    num_hidden_layers: Size = _also("num_hidden_layers", "n_layer")
    hidden_size: Size = _also("hidden_size", "n_embd")
    num_attention_heads: Size = _also("num_attention_heads", "n_head")
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size | None = _also("intermediate_size", "n_inner", "ffn_dim", default=None)
    vocab_size: Size
    tie_word_embeddings: bool | None = None
    max_position_embeddings: Size = _also("max_position_embeddings", "n_positions")
    rope_scaling: dict[str, JsonValue] | None = _also("rope_scaling", "rope_parameters", default=None)

    sliding_window: SizeOrZero | None = None
    use_sliding_window: bool | None = None
    layer_types: list[str] | None = None
    quantization_config: dict[str, Any] | None = _also(
        "quantization_config", "compression_config", "quantization", default=None
    )

    num_experts: SizeOrZero | None = _also("num_experts", "num_local_experts", "n_routed_experts", default=None)
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    n_shared_experts: SizeOrZero | None = None
    shared_expert_intermediate_size: SizeOrZero = 0
    first_k_dense_replace: SizeOrZero = 0
    decoder_sparse_step: Size = _also("decoder_sparse_step", "moe_layer_freq", default=1)
    mlp_only_layers: list[int] | None = None

    kv_lora_rank: Size | None = None
    q_lora_rank: Size | None = None
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128


def _published(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
    return {"model_type": family, **dict(zip((*keys.split(), "max_position_embeddings"), sizes, strict=True)), **others}


_QWEN3_EXPERTS: Final = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
BUILT_IN_MODELS: Final = {
    "llama-3.1-8b": _published("llama", 32, 4096, 32, 8, 14336, 128256, 131072),
    "llama-3.1-70b": _published("llama", 80, 8192, 64, 8, 28672, 128256, 131072),
    "llama-3.3-70b": _published("llama", 80, 8192, 64, 8, 28672, 128256, 131072),
    "qwen3-8b": _published("qwen3", 36, 4096, 32, 8, 12288, 151936, 40960),
    "qwen3-32b": _published("qwen3", 64, 5120, 64, 8, 25600, 151936, 40960, head_dim=128),
    "qwen3-30b-a3b": _published(
        "qwen3_moe", 48, 2048, 32, 4, 6144, 151936, 40960, moe_intermediate_size=768, **_QWEN3_EXPERTS
    ),
    "qwen3-235b-a22b": _published(
        "qwen3_moe", 94, 4096, 64, 4, 12288, 151936, 40960, moe_intermediate_size=1536, **_QWEN3_EXPERTS
    ),
    "mixtral-8x7b": _published("mixtral", 32, 4096, 32, 8, 14336, 32000, 32768, num_experts=8, num_experts_per_tok=2),
    "deepseek-v3": _published(
        "deepseek_v3", 61, 7168, 128, 128, 18432, 129280, 163840,
        num_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048, n_shared_experts=1, first_k_dense_replace=3,
        kv_lora_rank=512, q_lora_rank=1536,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
}  # fmt: skip
_THEIR_HUB_NAMES: Final = re.compile(r"(?:(?:meta-llama|qwen|mistralai|deepseek-ai)/(?:meta-)?)?(.*?)(?:-instruct)?")


def built_in_model(name: str) -> ModelShape:
    # Unchecked, since every replay needs one and building the validators would slow its start.
    return ModelShape.model_construct(**_figures(_Config.model_construct(**BUILT_IN_MODELS[name]), name))


def read_model(name: str, path: Path) -> ModelShape:
    """Find a model by its name, which is `path` if it is a file's or a folder's."""
    return _shape(*find_config(name, path))


def find_config(name: str, path: Path) -> tuple[Document, str]:
    """Return a model's `config.json`, and what to call the model."""
    if os.path.exists(path):
        file = path / "config.json" if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"there is no file {file}")
        label = file.resolve().parent.name if file.name == "config.json" else file.stem
        return _with_quantization(_read_config(file), file.with_name), label or name
    if (short := _THEIR_HUB_NAMES.fullmatch(name.lower())) and short[1] in BUILT_IN_MODELS:
        return Document(BUILT_IN_MODELS[short[1]], short[1]), short[1]
    if _HUB_NAME.fullmatch(name):
        document = _with_quantization(_read_config(_download(name)), lambda other: _download_if_any(name, other))
        document.file = f"{name}/config.json"
        return document, name
    raise InputError(
        f"{shown(name)} is no file or folder, no hub name (owner/model), and none of the built-in models: "
        f"{', '.join(BUILT_IN_MODELS)}{did_you_mean(name.lower(), BUILT_IN_MODELS)}"
    )


def _read_config(file: Path | str) -> Document:
    # Python writes these into JSON, as in the config of any Mamba layer, and none is a figure that we read.
    return parse_document(re.sub(r"(?<=[\s:,\[])(-?Infinity|NaN)\b", "null", read_text(file)), str(file))


def _with_quantization(config: Document, beside: Callable[[str], Path | None]) -> Document:
    """Older checkpoints of NVIDIA's ModelOpt state their precision only in a second file."""
    if isinstance(config.data, dict) and not config.data.get("quantization_config"):
        file = beside("hf_quant_config.json")
        match read_document(file).data if file and file.is_file() else None:
            case {"quantization": dict(settings)}:
                config.data["quantization_config"] = {"quant_method": "modelopt"} | settings
    return config


@cache
def _download_if_any(name: str, file: str) -> Path | None:
    try:
        return Path(_download(name, file))
    except InputError:
        return None


@cache
def _download(name: str, file: str = "config.json") -> str:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, file)
    except Exception as error:  # The hub, its HTTP client and its cache each have their own.
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{shown(name)} is no file or folder, and the Hugging Face hub did not give its config.json. For a gated "
            f"model set HF_TOKEN, or give the file's path. The hub's client says: {cause}"
        ) from None


def _shape(document: Document, name: str) -> ModelShape:
    family = document.data.get("model_type") if isinstance(document.data, dict) else None
    if isinstance(family, str) and family not in _MLP_MATRICES:
        raise UnsupportedError(document.problem(("model_type",), _unknown_family(family, document.data)))
    for families, defaults in _LEFT_OUT:
        if family in families.split():
            document.data = defaults | document.data
    config = validate(_Config, document)
    if refusal := next(iter(_unpriced(config, document.data)), None):
        raise UnsupportedError(document.problem(refusal[0], f"{refusal[1]}; {_WHAT_WORKS}"))
    if error := next(iter(_inconsistent(config)), None):
        raise InputError(document.problem(*error))
    try:
        return validate(ModelShape, Document(_figures(config, name)))
    except InputError as error:
        raise InputError(Problem(f"its sizes are those of no real model: {error}", document.file)) from None


def _figures(config: _Config, name: str) -> dict[str, Any]:
    weight_bytes, computes_in_8bit = _precision(config.quantization_config) or (2, False)
    figures = _attention(config)
    shared_mlp, experts = _mlp_weights(config)
    return figures | {
        "name": name,
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "attention_heads": config.num_attention_heads,
        "vocab_size": config.vocab_size,
        "tied_embeddings": bool(config.tie_word_embeddings),
        "dense_weights": figures["dense_weights"] + shared_mlp,
        "expert_weights": experts,
        "experts": config.num_experts or 1,
        "experts_per_token": config.num_experts_per_tok if experts else 1,
        "weight_bytes": weight_bytes,
        "computes_in_8bit": computes_in_8bit,
        "kv_in_8bit": _kv_bytes(config.quantization_config) == 1,
        "context_length": _context_length(config),
    }


def _unknown_family(family: str, config: dict[str, Any]) -> str:
    keys = " ".join(str(key) for key, value in config.items() if value) + f" {family} {config.get('layer_types')}"
    has = f", which has {what}" if (what := _sign_in(keys)) else ""
    return f"cannot price {shown(family)}{has}; {_WHAT_WORKS}. The types that work are {', '.join(_MLP_MATRICES)}"


def _sign_in(text: str) -> str | None:
    return next((what for what, pattern in _SIGNS.items() if re.search(pattern, text)), None)


def _unpriced(config: _Config, written: dict[str, Any]) -> FieldErrors:
    for key, value in written.items():
        if value and (what := _sign_in(str(key))):
            yield (key,), f"cannot price a model that has {what}"
    # Qwen names a window that it does not use.
    slides = config.use_sliding_window is not False
    if others := sorted(set(config.layer_types or ()) - {"full_attention"}):
        yield ("layer_types",), f"cannot price layers of the type {shown(others[0])}"
    elif slides and config.sliding_window and config.sliding_window < config.max_position_embeddings:
        message = f"cannot price attention in a sliding window of {config.sliding_window:,} tokens"
        yield ("sliding_window",), f"{message} (a model without one has null here)"
    if config.quantization_config and not _precision(config.quantization_config):
        yield ("quantization_config",), "cannot price these weights, only those of 8 or 16 bits"
    if not _kv_bytes(config.quantization_config):
        yield ("quantization_config",), "cannot price this KV cache, only one of 8 or 16 bits"


def _inconsistent(config: _Config) -> FieldErrors:
    if config.intermediate_size is None and config.model_type != "gpt2":
        yield ("intermediate_size",), "required, but missing"
    if re.search("moe|mixtral", config.model_type) and not config.num_experts:
        yield ("num_experts",), "required, but missing"
    if config.num_experts and not 1 <= (config.num_experts_per_tok or 0) <= config.num_experts:
        yield ("num_experts_per_tok",), f"must be from 1 to the number of experts, {config.num_experts}"
    if config.num_attention_heads % (config.num_key_value_heads or 1):
        yield ("num_key_value_heads",), f"must divide the {config.num_attention_heads} attention heads"


def _precision(quantization: dict[str, Any] | None) -> tuple[int, bool] | None:
    """Return a weight's bytes, and whether the products are in FP8. None unless weights have 8 bits."""
    match quantization:
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_algo": "FP8"}:
            return 1, True
        case {"bits": 8} | {"load_in_8bit": True}:
            return 1, False
        case {"config_groups": dict(groups)} if groups:
            kinds = {_compressed_group(group) for group in groups.values()}
            return None if None in kinds else (1, kinds == {True})
    return None


def _kv_bytes(quantization: dict[str, Any] | None) -> int | None:
    """Unless told otherwise, vLLM keeps KV as the checkpoint says."""
    settings = quantization or {}
    match settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"):
        case None | "none":
            return 2
        case {"num_bits": 8} | "FP8" | "fp8":
            return 1
    return None


def _compressed_group(group: object) -> bool | None:
    match group:
        case {"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}}:
            return True
        case {"weights": {"num_bits": 8}}:
            return False
    return None


def _attention(config: _Config) -> dict[str, Any]:
    hidden, heads, layers = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
    if rank := config.kv_lora_rank:
        key, value = config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim
        latent = rank + config.qk_rope_head_dim
        query = config.q_lora_rank * (hidden + heads * key) if config.q_lora_rank else hidden * heads * key
        weights = query + hidden * latent + rank * heads * (config.qk_nope_head_dim + value) + heads * value * hidden
        return {
            "kv_heads": 1,
            "head_size": (key + value) // 2,
            "latent_size": latent,
            "dense_weights": layers * weights,
        }
    kv_heads, size = config.num_key_value_heads or heads, config.head_dim or hidden // heads
    return {"kv_heads": kv_heads, "head_size": size, "dense_weights": layers * 2 * hidden * size * (heads + kv_heads)}


def _mlp_weights(config: _Config) -> tuple[int, int]:
    """Return the weights that every token uses, and those of the routed experts."""
    layers, for_each_unit = config.num_hidden_layers, _MLP_MATRICES[config.model_type] * config.hidden_size
    width = config.intermediate_size or 4 * config.hidden_size
    if not config.num_experts:
        return layers * for_each_unit * width, 0
    sparse = max(layers - config.first_k_dense_replace, 0) // config.decoder_sparse_step
    sparse -= min(len(config.mlp_only_layers or ()), sparse)
    expert = config.moe_intermediate_size or width
    shared = config.shared_expert_intermediate_size + (config.n_shared_experts or 0) * expert
    routers = sparse * config.hidden_size * config.num_experts
    always = for_each_unit * ((layers - sparse) * width + sparse * shared) + routers
    return always, for_each_unit * sparse * config.num_experts * expert


def _context_length(config: _Config) -> int:
    """YaRN stretches the original positions, and a config may state the length before that or after it."""
    match config.rope_scaling:
        case {"factor": int(factor) | float(factor), "original_max_position_embeddings": int(original), **rest}:
            if "yarn" in (rest.get("rope_type"), rest.get("type")):
                return max(int(factor * original), config.max_position_embeddings)
    return config.max_position_embeddings
