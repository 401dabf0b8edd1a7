"""Launches `sglang serve` on a CPU."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.targets.schedulers import sglang_startup as startup
    from harness.targets.servers.launch import launcher
else:
    import launcher

    # Last, since that folder has a `sglang.py` of its own.
    sys.path.append(os.path.join(os.path.dirname(__file__), "..", "..", "schedulers"))
    import sglang_startup as startup

    sys.path.pop()

_IMPORTED_LATE = ("entrypoints.http_server", "managers.detokenizer_manager", "disaggregation.nixl.conn")


def _load() -> launcher.Serve:
    # prometheus_client looks for this as it is imported. Each server then names a folder of its own.
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.gettempdir()
    startup.import_engine("soundfile", "vllm")
    for module in _IMPORTED_LATE:
        startup.srt(module)
    # The KV would be registered as a GPU's memory.
    startup.replace(startup.srt("disaggregation.nixl.transport"), "_mem_kind", lambda _: "DRAM")
    runner = startup.srt("model_executor.model_runner").ModelRunner
    forward = runner.forward

    def paced(*arguments: Any, **options: Any) -> Any:
        launcher.keep_pace()
        return forward(*arguments, **options)

    runner.forward = paced
    multiprocessing.set_start_method("fork", force=True)
    startup.replace(multiprocessing, "set_start_method", startup.nothing)
    entry = import_module("sglang.launch_server")

    def serve(model: str, arguments: list[str]) -> None:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp()
        # Over TCP, PyTorch's rendezvous would listen on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/group"
        entry.run_server(entry.prepare_server_args(["--model-path", model, *arguments]))

    return serve


if __name__ == "__main__":
    launcher.main("sglang", _load)
