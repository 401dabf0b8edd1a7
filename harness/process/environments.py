"""Virtual environments for outside systems, built on request in the user's cache folder."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from harness.errors import MissingTargetError, TargetError
from harness.process.group import ProcessGroup, describe_exit, stderr_tail
from harness.util.systems import without_wheels

_TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_COMPLETE = "complete"


@dataclass(frozen=True, slots=True)
class Step:
    """One `pip install`."""

    title: str
    arguments: str
    fallback: str | None = None
    """Further arguments for a second attempt, if pip's own sources lack the package."""


# The targets use internal interfaces of these systems, so their versions are pinned.
RECIPES = {
    "dynamo": (
        Step("Dynamo's runtime", "ai-dynamo-runtime==1.5.1 transformers==5.27.1"),
        Step("Dynamo's frontend and mocker", "--no-deps ai-dynamo==1.5.1"),
    ),
    "vllm-scheduler": (
        Step("PyTorch for the CPU", "torch==2.13.0+cpu", fallback=f"--extra-index-url {_TORCH_CPU_INDEX}"),
        Step(
            "vLLM's requirements",
            "transformers==5.27.1 pydantic==2.14.4 llguidance==1.7.6 aiohttp blake3 cachetools cbor2 cloudpickle einops"
            " msgspec numpy openai openai-harmony pillow prometheus_client psutil py-cpuinfo pybase64 pyzmq regex"
            " requests tqdm uvloop",
        ),
        Step("vLLM, without its CUDA libraries", "--no-deps vllm==0.28.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11"),
    ),
}


def cache_folder() -> Path:
    return Path(os.environ.get("HARNESS_CACHE_DIR") or user_cache_path("replay-harness")).absolute()


def folder_of(name: str) -> Path:
    """A changed recipe has another folder, so that an upgrade never runs on a stale environment."""
    recipe = repr(([step.arguments for step in RECIPES[name]], sys.version_info[:2]))
    return cache_folder() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"


def built_python(name: str) -> str | None:
    python = folder_of(name) / "bin" / "python"
    return str(python) if (folder_of(name) / _COMPLETE).exists() and python.exists() else None


def interpreter(name: str, given: str | None) -> str:
    """The user's choice, or else the environment that `harness setup` built, or else our own interpreter."""
    return given or built_python(name) or sys.executable


def missing(name: str, python: str, cause: str) -> MissingTargetError:
    """The error for an interpreter that lacks the system."""
    if python == sys.executable and (problem := without_wheels(name)):
        return MissingTargetError(problem)
    return MissingTargetError(
        f"{python} cannot run the {name} target: {cause}\n"
        "Name an interpreter that can with --target-python (in pytest, --conformance-target-python), or build one:\n"
        f"  harness setup {'dynamo' if name.startswith('dynamo') else name}"
    )


def build(name: str, progress: Callable[[str], None], *, afresh: bool = False) -> str:
    """Returns the interpreter. An environment counts only once it is whole, so an interruption does no harm."""
    if problem := without_wheels(name):
        raise MissingTargetError(problem)
    folder, steps = folder_of(name), RECIPES[name]
    python = str(folder / "bin" / "python")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder, progress):
            if built_python(name) and not afresh:
                return python
            (folder / _COMPLETE).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            progress(f"[1/{len(steps) + 1}] a virtual environment in {folder}")
            _run([sys.executable, "-m", "venv", str(folder)], progress)
            for number, step in enumerate(steps, start=2):
                progress(f"[{number}/{len(steps) + 1}] {step.title}")
                _install(python, step, progress)
            (folder / _COMPLETE).touch()
    except OSError as error:
        raise TargetError(f"cannot build {folder}: {error.strerror or error}") from None
    return python


def _locked(folder: Path, progress: Callable[[str], None]) -> AbstractContextManager[object]:
    lock = FileLock(f"{folder}.lock")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        progress(f"waiting for another `harness setup`, which is building {folder}")
        return lock.acquire()


def _install(python: str, step: Step, progress: Callable[[str], None]) -> None:
    command = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-input", *step.arguments.split()]
    try:
        _run(command, progress)
    except TargetError:
        if step.fallback is None:
            raise
        _run([*command, *step.fallback.split()], progress)


def _run(command: list[str], progress: Callable[[str], None]) -> None:
    output = b""
    with ProcessGroup() as children:
        # Packages on our own path would look installed to pip.
        child = children.start(
            command, {"PYTHONPATH": None}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        for line in child.stdout or ():
            output += line
            if line.endswith(b"MB)\n") or line.startswith(b"Installing collected"):
                progress(f"      {line.decode(errors='replace').split(':')[0].strip()}")
        if status := child.wait():
            raise TargetError(f"{' '.join(command)} {describe_exit(status)}.{stderr_tail(output)}")
