"""A pool on a Dask cluster. A task only waits for a child process, so a crash spares the worker and its other tasks."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import distributed

from harness.errors import HarnessError, InputError, MissingTargetError, Problem, TargetError
from harness.process.pool import CallFailedError, ChildProcesses, Files, Pool, pack, source_version

T = TypeVar("T")

_CLIENT: Any = distributed.Client  # Half of its methods have no types.
_CONNECT_S, _FIRST_WORKER_S, _GOODBYE_S = 10, 60, 0.5


class _WorkerPlugin(distributed.WorkerPlugin):
    """Our files and processes on one worker. Dask sends it to each worker once, also to those that join later."""

    def __init__(self, files: Files) -> None:
        self._files = {name: file.read_bytes() if isinstance(file, Path) else file for name, file in files.items()}
        self._version = source_version()
        self._processes: ChildProcesses | None = None
        self._refusal = ""

    def setup(self, worker: Any) -> None:
        # An error here would keep a worker from joining, and so from other people's work.
        try:
            if source_version() != self._version:
                raise TargetError(f"it has replay-harness {source_version()}, and this machine has {self._version}")
            self._processes = ChildProcesses(self._files)
        except TargetError as error:
            self._refusal = f"the Dask worker {worker.address} cannot be used: {error}"
        self._files = {}

    def call(self, call: str) -> Any:
        if self._processes is None:
            raise MissingTargetError(self._refusal)
        return self._processes.call(call)

    def teardown(self, worker: Any) -> None:
        if self._processes is not None:
            self._processes.close()


class _CleanupPlugin(distributed.SchedulerPlugin):
    """Removes our worker plugins when their client goes, however it goes."""

    def __init__(self, name: str, client: str) -> None:
        self._name, self._client = name, client

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.loop.add_callback(self._clear, scheduler)

    async def _clear(self, scheduler: Any) -> None:
        scheduler.remove_plugin(self._name)
        if self._name in scheduler.worker_plugins:
            await scheduler.unregister_worker_plugin(None, self._name)


def _task(name: str, call: str) -> tuple[Any, HarnessError | None]:
    plugin = distributed.get_worker().plugins.get(name)
    if not isinstance(plugin, _WorkerPlugin):
        return None, MissingTargetError("a Dask worker did not get the input; its log may say why")
    try:
        return plugin.call(call), None
    except HarnessError as error:
        return None, error
    except CancelledError:
        # This worker is closing, which is no fault of the call's.
        raise distributed.Reschedule from None


class DaskPool(Pool):
    def __init__(self, address: str, files: Files) -> None:
        self._address, self._name = address, f"harness-{uuid.uuid4().hex}"
        # Dask logs tracebacks for what we report in a line.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with self._explaining("cannot be reached"):
            try:
                self._client: Any = _CLIENT(address, timeout=_CONNECT_S, set_as_default=False)
            except (ValueError, TypeError) as error:
                raise InputError(Problem(f"not an address that Dask can use: {error}", "--cluster")) from None
        try:
            with self._explaining("has no worker"):
                self._client.wait_for_workers(1, timeout=_FIRST_WORKER_S)
            with self._explaining("needs this version of replay-harness on its scheduler and on every worker"):
                self._client.register_plugin(_CleanupPlugin(self._name, self._client.id), name=self._name)
                self._client.register_plugin(_WorkerPlugin(files), name=self._name)
                self.slots = max(sum(self._client.nthreads().values()), 1)
        except BaseException:
            self.shutdown()
            raise

    @contextmanager
    def _explaining(self, trouble: str) -> Iterator[None]:
        try:
            yield
        except HarnessError:
            raise
        except Exception as error:  # Dask passes on whatever was raised at the other end.
            raise MissingTargetError(f"the Dask cluster at {self._address} {trouble}: {error}") from None

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._explaining("was lost"):
            task = self._client.submit(_task, self._name, pack((fn, args, kwargs)), key=f"harness-{uuid.uuid4().hex}")
            # On the client's loop: a thread that waits in `task.result()` as the client closes never wakes again.
            return asyncio.run_coroutine_threadsafe(self._outcome(task), self._client.loop.asyncio_loop)

    async def _outcome(self, task: Any) -> Any:
        with self._explaining("was lost"):
            try:
                value, error = await task
            except distributed.KilledWorker:
                raise CallFailedError("every Dask worker that tried it died") from None
        if error is not None:
            raise error
        return value

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        try:
            self._client.close(timeout=_GOODBYE_S)
        except (TimeoutError, OSError):
            # `_CleanupPlugin` acts on a broken connection too.
            return
