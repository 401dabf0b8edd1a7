"""Sampling AIConfigurator on a grid."""

import json
import sys
from itertools import product
from pathlib import Path
from typing import Any, Final

import numpy as np

from harness.errors import InputError, MissingTargetError, Problem, UnsupportedError
from harness.process.group import ProcessGroup
from harness.process.rpc import START_S, Json, RpcProcess
from harness.spec.engine import TableTiming
from harness.spec.hardware import DEFAULT_MODEL, Gpu, ModelShape, built_in_gpu
from harness.spec.loading.documents import Document, validate
from harness.spec.loading.model_config import find_config
from harness.spec.replay import PoolSpec
from harness.spec.sizing import deployment_of
from harness.workload.scenario import load_scenario

_SYSTEM_OF: Final = {
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "b200": "b200_sxm",
    "a100": "a100_sxm",
    "l40s": "l40s",
    "rtx-pro-6000": "rtx_pro_6000_server",
}
_DOUBLINGS: Final = [2**n for n in range(15)]
_TOKENS: Final = sorted({*_DOUBLINGS, 192, 384, 768, 1536, 3072, 6144})
_REQUESTS: Final = sorted({*_DOUBLINGS[:11], 12, 24, 48, 96, 192, 384})
_CONTEXTS: Final = [256, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072]
_ONE_REQUEST: Final = {
    "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
    "requests": [{"id": "any", "arrival_time_ms": 0, "input_tokens": 1, "output_tokens": 1}],
}


def make_table(
    model: str | None = None,
    gpu: str | None = None,
    tensor_parallel_size: int | None = None,
    python: str | None = None,
    **engine_args: str | None,
) -> TableTiming:
    """`python` is an interpreter that has AIConfigurator. Default: ours."""
    model, given = model or DEFAULT_MODEL, {key: value for key, value in engine_args.items() if value}
    flags: dict[str, Any] = {"model": model, "gpu": gpu, "tensor_parallel_size": tensor_parallel_size}
    (pool,) = load_scenario(Document(dict(_ONE_REQUEST)), **flags, extra_engine_args=given).spec.pools
    shape, card = pool.role.model, pool.role.gpu
    assert isinstance(shape, ModelShape) and isinstance(card, Gpu)  # noqa: PT018
    if card.name not in _SYSTEM_OF or card != built_in_gpu(card.name):
        message = f"AIConfigurator has no data for {card.name}, only for {', '.join(_SYSTEM_OF)}"
        raise UnsupportedError(Problem(f"{message}. The roofline and `harness calibrate` cover any GPU", "--gpu"))
    label = f"{deployment_of(pool, shape, card).label} under {pool.rank.backend}"
    # A step's own token is part of its context, so that is never 0.
    axes = {"prefill": (_TOKENS, [0, *_CONTEXTS]), "decode": (_REQUESTS, [1, *_CONTEXTS])}
    config = _config(model)
    call = {"system": _SYSTEM_OF[card.name], "backend": pool.rank.backend, "options": _options(pool, config)}
    version, answer = _ask(python, config, call | {f"{k}s": list(product(*axes[k])) for k in axes})
    if "refused" in answer:
        cause = " ".join(answer["refused"].split())[:400]
        raise UnsupportedError(f"AIConfigurator cannot price {label}; the roofline can. It says: {cause}")
    table: Json = {"type": "table", "source": f"{label}, from AIConfigurator {version}"}
    for (phase, (counts, contexts)), rows in zip(axes.items(), ("tokens", "requests"), strict=True):
        times = _rising(answer[f"{phase}s"], len(counts))
        table |= {f"{phase}_{rows}": counts, f"{phase}_context": contexts, f"{phase}_ms": times}
    return validate(TableTiming, Document(table, "AIConfigurator's answer"))


def _config(model: str) -> Json:
    config: Json = find_config(model, Path(model).expanduser())[0].data
    # It goes by the class's name, which the built-in models leave out.
    return {"architectures": [config["model_type"].title().replace("_", "") + "ForCausalLM"]} | config


def _options(pool: PoolSpec, config: Json) -> Json:
    size = pool.role.tensor_parallel_size
    # Left alone, it gives a model with 8-bit weights 8-bit KV, which the engines do only when asked.
    kv = pool.rank.kv_cache_dtype or "bfloat16"
    options = {"tp_size": size, "moe_tp_size": size, "kvcache_quant_mode": kv}
    if not pool.rank.kv_cache_dtype:
        options["fmha_quant_mode"] = kv
    if pool.rank.quantization and not config.get("quantization_config"):
        options |= {"gemm_quant_mode": "fp8", "moe_quant_mode": "fp8"}
    return options


def _ask(python: str | None, config: Json, call: Json) -> tuple[str, Json]:
    with ProcessGroup() as group:
        # Given a name and not a folder, it would go to the hub by itself.
        folder = group.scratch_folder("harness-aiconfigurator-")
        (folder / "config.json").write_text(json.dumps(config))
        command = [python or sys.executable, "-P", str(Path(__file__).with_name("child.py"))]
        child = RpcProcess("AIConfigurator", command, {"HF_HUB_OFFLINE": "1"}, group)
        try:
            return child.read_greeting(), child.ask(call | {"folder": str(folder)}, START_S)
        except MissingTargetError as error:
            raise InputError(
                f'{command[0]} has no AIConfigurator ({error}): pip install "replay-harness[aiconfigurator]", which '
                "needs Python 3.11 to 3.13, or name an interpreter that has it with --python"
            ) from None
        finally:
            child.close()


def _rising(times: list[float], rows: int) -> list[list[float]]:
    """Measurements dip here and there. Go halfway between raising the dips and lowering the peaks before them."""
    grid = np.reshape(times, (rows, -1))
    raised = np.maximum.accumulate(np.maximum.accumulate(grid, 0), 1)
    lowered = np.minimum.accumulate(np.minimum.accumulate(grid[::-1, ::-1], 0), 1)[::-1, ::-1]
    rounded: list[list[float]] = ((raised + lowered) / 2).round(3).tolist()
    return rounded
