"""Imports SGLang without a GPU's libraries, and builds its `Scheduler` without weights or sockets."""

from __future__ import annotations

import json
import logging
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import abc, import_module, machinery, util
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING:
    from harness.targets.schedulers import runner_protocol as protocol
else:
    import runner_protocol as protocol

_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2**40,
    "vocab_size": 2**30,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
_UNUSED = (
    "blake3", "compressed_tensors", "dill", "gguf", "jsonschema", "referencing", "sentencepiece", "torchaudio",
    "torchvision", "triton", "tvm_ffi", "uvicorn",
)  # fmt: skip
"""Packages that SGLang imports and its scheduler does not need."""
_MULTIMODAL = "sglang.srt.managers.multimodal_processor"
_IMPORTED_LATE = (
    "models.registry", "managers.tp_worker", "dllm.algorithm", "mem_cache.rust_tree_core.adapter",
    "mem_cache.unified_cache.unified_tree_core", "mem_cache.qsa_kv_pool", "hardware_backend.npu.memory_pool_npu",
    "distributed.device_communicators.custom_all_reduce", "distributed.device_communicators.shm_broadcast",
)  # fmt: skip
_LAZY_BYTES = 1 << 20
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class _Anything(type):
    """A class that has every attribute, and leaves alone what it decorates."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if cls.__name__ == "driver":
            raise RuntimeError("Triton has no driver here")
        return _Anything(name, (), {})

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else cls

    def __getitem__(cls, key: Any) -> Any:
        return cls


class _EmptyModule(ModuleType):
    __version__ = "3.0.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _EmptyModules(abc.MetaPathFinder, abc.Loader):
    def __init__(self, unused: tuple[str, ...]) -> None:
        self._absent = {name for name in unused if util.find_spec(name) is None}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> machinery.ModuleSpec | None:
        if fullname == _MULTIMODAL or fullname.partition(".")[0] in self._absent:
            return machinery.ModuleSpec(fullname, self, is_package=True)
        return None

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        return _EmptyModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def srt(module: str) -> Any:
    """Return a module of SGLang's runtime."""
    return import_module(f"sglang.srt.{module}")


def folder() -> str:
    return str(sys.modules["sglang"].__path__[0]) + os.sep


def replace(owner: Any, name: str, stand_in: Any) -> None:
    """Set an attribute that must exist, so that a renamed one is an error and not a silent change of behaviour."""
    getattr(owner, name)
    setattr(owner, name, stand_in)


def nothing(*arguments: Any, **options: Any) -> None:
    pass


def import_engine(*also_unused: str) -> None:
    # These two must see the unused packages as absent.
    import_module("torch._dynamo")
    import_module("transformers")
    sys.meta_path.insert(0, _EmptyModules((*_UNUSED, *also_unused)))
    srt("managers.scheduler")
    # Do here what each fork would otherwise do for the first time.
    for module in _IMPORTED_LATE:
        with suppress(ImportError):
            srt(module)


def load() -> None:
    logging.disable()
    import_engine()
    scheduler = srt("managers.scheduler")
    replace(scheduler, "create_scheduler_watchdog", nothing)
    replace(scheduler, "create_load_snapshot_writer", nothing)
    model_runner = srt("model_executor.model_runner").ModelRunner
    replace(model_runner, "load_model", _load_no_model)
    replace(model_runner, "init_attention_backends", _use_no_attention)
    replace(model_runner, "init_cuda_graphs", nothing)
    replace(model_runner, "prewarm_sampling", nothing)
    with open(os.path.join(tempfile.gettempdir(), "config.json"), "w", encoding="utf-8") as file:
        json.dump(_MODEL, file)
    _server_args({"role": "agg", "arguments": {"context_length": 64}, "kv_events": False}).resolve_once()


def _load_no_model(runner: Any) -> None:
    runner.model = import_module("torch").nn.Module()
    runner.dtype = runner.model_config.dtype
    runner.loader = SimpleNamespace(preloaded_weights_bytes=0)
    runner.sliding_window_size = runner.startup_weight_load = None
    runner.prefill_aware_swa = False
    runner.weight_load_mem_usage = runner.weight_load_time = 0.0


def _use_no_attention(runner: Any, *arguments: Any, **options: Any) -> None:
    runner.attn_backend = None


def build_scheduler(settings: dict[str, Any], on_output: Callable[..., None]) -> Any:
    """It changes the state of the whole process."""
    clip = settings["clip_max_new_tokens"]
    os.environ["SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION"] = str(clip)
    replace(srt("managers.scheduler_components.prefill_admission"), "CLIP_MAX_NEW_TOKENS", clip)
    replace(srt("disaggregation.decode"), "CLIP_MAX_NEW_TOKEN", clip)
    sender = SimpleNamespace(send_output=on_output)
    channels = SimpleNamespace(
        recv_from_tokenizer=None, send_to_tokenizer=sender, send_to_detokenizer=sender, send_metrics_from_scheduler=None
    )
    replace(srt("managers.scheduler").SchedulerIpcChannels, "create", lambda **_: channels)
    torch, context = import_module("torch"), srt("runtime_context")
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(torch, "zeros", _lazy_zeros(torch)):
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/group"
        try:
            server_args = _server_args(settings)
            context.publish(
                server_args, role="scheduler", ranks=context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
            )
            return srt("managers.scheduler").Scheduler(server_args, SimpleNamespace(nccl_port=0))
        except (ValueError, AssertionError) as error:
            raise protocol.Refused(str(error)) from None


def _server_args(settings: dict[str, Any]) -> Any:
    role, arguments = settings["role"], settings["arguments"]
    if role != "agg":
        arguments = arguments | {"disaggregation_mode": role}
    if role == "decode":
        # The default, `host_pool`, needs CUDA.
        arguments = arguments | {"disaggregation_decode_retraction_backup": "cpu_tensor"}
    return srt("server_args").ServerArgs(
        model_path=tempfile.gettempdir(),
        device="cpu",
        attention_backend="torch_native",
        load_format="dummy",
        skip_tokenizer_init=True,
        grammar_backend="none",
        mem_fraction_static=0.9,
        random_seed=0,
        # Its classes are replaced. The default, `mooncake`, would look for the host's address over the network.
        disaggregation_transfer_backend="nixl",
        kv_events_config='{"publisher": "null"}' if settings["kv_events"] else None,
        **arguments,
    )


def _lazy_zeros(torch: Any) -> Callable[..., Any]:
    """Make large tensors cost only the pages that are touched. The table of slots by positions can be 100 GB."""
    zeros = torch.zeros

    def lazy_zeros(*arguments: Any, **options: Any) -> Any:
        like = zeros(*arguments, **options | {"device": "meta", "pin_memory": False})
        size = math.prod(like.shape) * like.element_size()
        if size < _LAZY_BYTES:
            return zeros(*arguments, **options)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)

    return lazy_zeros
