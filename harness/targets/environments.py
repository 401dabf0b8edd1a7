"""Virtual environments for outside systems, which `harness setup` builds in the user's cache folder."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from harness.errors import MissingTargetError, TargetError
from harness.process.group import ProcessGroup, describe_exit, stderr_tail
from harness.targets.table import RECIPES, Install
from harness.util.systems import without_wheels

_COMPLETE = "complete"


def cache_folder() -> Path:
    return Path(os.environ.get("HARNESS_CACHE_DIR") or user_cache_path("replay-harness")).absolute()


def folder_of(name: str) -> Path:
    """Name the folder after the recipe's content, so that an upgrade never runs on a stale environment."""
    recipe = repr(([step.arguments for step in RECIPES[name].steps], sys.version_info[:2]))
    return cache_folder() / f"{RECIPES[name].name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"


def built_python(name: str) -> str | None:
    python = folder_of(name) / "bin" / "python"
    return str(python) if (folder_of(name) / _COMPLETE).exists() and python.exists() else None


def build(name: str, progress: Callable[[str], None], *, afresh: bool = False) -> str:
    """Build it and return its interpreter. It counts only once it is whole, so an interruption does no harm."""
    if problem := without_wheels(name):
        raise MissingTargetError(problem)
    folder, steps = folder_of(name), RECIPES[name].steps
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


def _install(python: str, step: Install, progress: Callable[[str], None]) -> None:
    command = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-input", *step.arguments.split()]
    try:
        _run(command, progress)
    except TargetError:
        if step.fallback is None:
            raise
        _run([*command, *step.fallback.split()], progress)


def _run(command: list[str], progress: Callable[[str], None]) -> None:
    output = b""
    with ProcessGroup() as group:
        # Packages on our own path would look installed to pip.
        child = group.start(
            command, {"PYTHONPATH": None}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        for line in child.stdout or ():
            output += line
            if line.endswith(b"MB)\n") or line.startswith(b"Installing collected"):
                progress(f"      {line.decode(errors='replace').split(':')[0].strip()}")
        if status := child.wait():
            raise TargetError(f"{' '.join(command)} {describe_exit(status)}.{stderr_tail(output)}")
