"""Pools that run many independent calls, each in a child process: on this machine's cores or on a Dask cluster."""

import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from harness.errors import MissingTargetError, TargetError
from harness.process.group import ProcessGroup, describe_exit, last_words_in
from harness.version import __version__

# What the local pool and the cluster have in common.


Files = Mapping[str, Path | bytes]
"""By name: a file to copy, or its content."""


class Pool(Executor):
    """An executor whose `shutdown` stops the calls that are running, in place of waiting for them."""

    slots: int
    """How many calls it runs at once."""


class CallFailedError(TargetError):
    """One call killed its process, or raised what no call should. The pool goes on."""


@cache
def build() -> str:
    """Our version with a digest of the source, since a clone changes without its version changing."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"


# A pool of this machine's processes.
#
# `ProcessPoolExecutor` would fail every call when one process dies, and could not stop a call that has begun.


T = TypeVar("T")

_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from harness.process.pool_child import serve; serve()"
_GRACE_S = 0.2


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def packed(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bytes:
    return pickle.dumps((function, args, kwargs))


class _Process(NamedTuple):
    program: subprocess.Popen[bytes]
    error_output: IO[bytes]


class Processes:
    """One process for each thread that calls at the same time. They are started on demand, and used again."""

    def __init__(self, files: Files) -> None:
        self._children, self._lock = ProcessGroup(), threading.Lock()
        try:
            self._folder = self._children.scratch_folder("harness-")
            for name, content in files.items():
                if isinstance(content, Path):
                    # Not a link, or an edit in the middle of a sweep would reach its later points.
                    shutil.copyfile(content, self._folder / name)
                else:
                    (self._folder / name).write_bytes(content)
        except OSError as error:
            self._children.close()
            raise TargetError(f"cannot copy the input to a temporary folder: {error.strerror}") from None
        self._all: list[_Process] = []
        self._idle: list[_Process] = []
        self._closed = False

    def call(self, call: bytes) -> Any:
        """Raises CancelledError if `close` cuts the call short."""
        process = self._take()
        calls, answers = process.program.stdin, process.program.stdout
        assert calls is not None
        assert answers is not None
        try:
            pickle.dump(call, calls)
            calls.flush()
            value, error = pickle.load(answers)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise self._crash_error(process) from None
        self._idle.append(process)
        if error is not None:
            raise error
        return value

    def _take(self) -> _Process:
        with self._lock:
            if self._closed:
                raise CancelledError
            while self._idle:
                if (process := self._idle.pop()).program.poll() is None:
                    return process
            errors = tempfile.TemporaryFile()  # noqa: SIM115
            command = [sys.executable, "-c", _PROGRAM, str(self._folder), *sys.path]
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self._all.append(_Process(self._children.start(command, {"OPENBLAS_NUM_THREADS": "1"}, **streams), errors))
            return self._all[-1]

    def _crash_error(self, process: _Process) -> Exception:
        program, errors = process
        status = program.wait()
        with self._lock:
            if self._closed:
                return CancelledError()
            said = last_words_in(errors)
            # A sweep may lose more processes than we may have files open.
            for stream in filter(None, (program.stdin, program.stdout, errors)):
                with suppress(BrokenPipeError):
                    stream.close()
        return CallFailedError(f"its process {describe_exit(status)}{said}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        try:
            for program, _ in self._all:
                program.terminate()
            deadline = time.monotonic() + _GRACE_S
            for program, errors in self._all:
                errors.close()
                with suppress(subprocess.TimeoutExpired):
                    program.wait(max(deadline - time.monotonic(), 0))
        finally:
            self._children.close()


class LocalPool(Pool):
    def __init__(self, slots: int, files: Files) -> None:
        self.slots = slots
        self._processes, self._threads = Processes(files), ThreadPoolExecutor(slots)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._threads.submit(self._processes.call, packed(fn, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._processes.close()
        self._threads.shutdown()


# Running many independent calls, on this machine's cores or on a Dask cluster. Each runs in a child process.


def open_pool(jobs: int | None = None, cluster: str | None = None, files: Files | None = None) -> Pool:
    """`files` go once to each machine. A call finds them under `child.files_folder()`."""
    if cluster is None:
        return LocalPool(jobs or cores(), files or {})
    if find_spec("distributed") is None:
        raise MissingTargetError('--cluster needs Dask: pip install "replay-harness[dask]"')
    from harness.process.dask import DaskPool

    return DaskPool(cluster, files or {})
