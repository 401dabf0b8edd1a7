"""Launches `vllm serve` from the ordinary wheel, on a CPU."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING:
    from harness.targets.servers.launch import launcher
else:
    import launcher

_IMPORTED_LATE = (
    "v1.engine.async_llm", "v1.engine.core", "v1.executor.uniproc_executor", "v1.worker.cpu_worker",
    "v1.worker.cpu.standalone_model_runner", "v1.core.sched.async_scheduler", "model_executor.models.llama",
)  # fmt: skip


def _adapt_platform() -> None:
    platforms, torch = import_module("vllm.platforms"), import_module("torch")
    cpu, kernels = import_module("vllm.platforms.cpu").CpuPlatform, vars(import_module("vllm_kernels"))
    for name, kernel in kernels.items():
        if getattr(kernel, "__module__", None) == "vllm_kernels" and not name.startswith("_"):
            setattr(torch.ops._C, name, kernel)
    # This one is called once in each pass.
    torch.ops._C.get_scheduler_metadata = lambda *_: launcher.keep_pace()
    # On x86 vLLM insists on Triton. Elsewhere it has a runner of its own that needs none.
    cpu.get_cpu_architecture = staticmethod(lambda: platforms.CpuArchEnum.OTHER)
    check = cpu.check_and_update_config

    def keep_as_asked(config: Any) -> None:
        """The platform turns asynchronous scheduling off, which is the default on a GPU, and forks too."""
        asked = config.scheduler_config.async_scheduling
        check(config)
        config.scheduler_config.async_scheduling = asked
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    cpu.check_and_update_config = staticmethod(keep_as_asked)
    any_size = [import_module("vllm.v1.attention.backend").MultipleOf(1)]
    backend = import_module("vllm.v1.attention.backends.cpu_attn").CPUAttentionBackend
    backend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: any_size)


def _load() -> launcher.Serve:
    _adapt_platform()
    command = import_module("vllm.entrypoints.cli.serve").ServeSubcommand()
    parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    for module in _IMPORTED_LATE:
        import_module(f"vllm.{module}")
    # Each would take seconds: a second import of vLLM to look at the model's class, and a survey of the host.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda look: look()).start()
    mock.patch("vllm.entrypoints.serve.dev.server_info.api_router._get_system_env_info_cached", dict).start()

    def serve(model: str, arguments: list[str]) -> None:
        parsed = parser.parse_args(["serve", model, *arguments])
        command.validate(parsed)
        command.cmd(parsed)

    return serve


if __name__ == "__main__":
    launcher.main("vllm", _load)
