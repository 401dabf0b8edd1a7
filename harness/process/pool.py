"""Pools that run many independent calls, each in a child process: on this machine's cores or on a Dask cluster.

`ProcessPoolExecutor` would fail every call when one process dies, and could not stop a call that has begun.
"""

import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from harness.errors import MissingTargetError, TargetError
from harness.process.group import ProcessGroup
from harness.process.rpc import RpcProcess
from harness.version import __version__

T = TypeVar("T")

_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from harness.process.pool_child import serve; serve()"
_GRACE_S = 0.2

Files = Mapping[str, Path | bytes]
"""By name: a file to copy, or its content."""


class Pool(Executor):
    """An executor whose `shutdown` stops the calls that are running, in place of waiting for them."""

    slots: int
    """How many calls it runs at once."""


class CallFailedError(TargetError):
    """One call killed its process, or raised what no call should. The pool goes on."""


@cache
def source_version() -> str:
    """Return our version with a digest of the source, since a clone changes without its version changing."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pack(value: object) -> str:
    return b64encode(pickle.dumps(value)).decode()


def unpack(text: str) -> Any:
    return pickle.loads(b64decode(text))


class ChildProcesses:
    """One process for each thread that calls at the same time. They are started on demand, and used again."""

    def __init__(self, files: Files) -> None:
        self._group, self._lock = ProcessGroup(), threading.Lock()
        try:
            self._folder = self._group.scratch_folder("harness-")
            for name, content in files.items():
                if isinstance(content, Path):
                    # Not a link, or an edit in the middle of a sweep would reach its later points.
                    shutil.copyfile(content, self._folder / name)
                else:
                    (self._folder / name).write_bytes(content)
        except OSError as error:
            self._group.close()
            raise TargetError(f"cannot copy the input to a temporary folder: {error.strerror}") from None
        self._all: list[RpcProcess] = []
        self._idle: list[RpcProcess] = []
        self._closed = False

    def call(self, call: str) -> Any:
        """Run a packed function with its arguments. Raises CancelledError if `close` cuts the call short."""
        child = self._take()
        try:
            answer = child.ask({"call": call})
        except TargetError as crash:
            raise CancelledError() if self._closed else CallFailedError(str(crash)) from None
        self._idle.append(child)
        value, error = unpack(answer["outcome"])
        if error is not None:
            raise error
        return value

    def _take(self) -> RpcProcess:
        with self._lock:
            if self._closed:
                raise CancelledError
            while self._idle:
                if (child := self._idle.pop()).alive:
                    return child
            command = [sys.executable, "-c", _PROGRAM, str(self._folder), *sys.path]
            self._all.append(RpcProcess("its process", command, {"OPENBLAS_NUM_THREADS": "1"}, self._group))
            return self._all[-1]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        try:
            for child in self._all:
                child.process.terminate()
            deadline = time.monotonic() + _GRACE_S
            for child in self._all:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(deadline - time.monotonic(), 0))
        finally:
            self._group.close()
            for child in self._all:
                child.close()


class _LocalPool(Pool):
    def __init__(self, slots: int, files: Files) -> None:
        self.slots = slots
        self._processes, self._threads = ChildProcesses(files), ThreadPoolExecutor(slots)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._threads.submit(self._processes.call, pack((fn, args, kwargs)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._processes.close()
        self._threads.shutdown()


def open_pool(jobs: int | None = None, cluster: str | None = None, files: Files | None = None) -> Pool:
    """Open a pool. `files` go once to each machine, where a call finds them under `pool_child.files_folder()`."""
    if cluster is None:
        return _LocalPool(jobs or cores(), files or {})
    if find_spec("distributed") is None:
        raise MissingTargetError('--cluster needs Dask: pip install "replay-harness[dask]"')
    from harness.process.dask import DaskPool

    return DaskPool(cluster, files or {})
