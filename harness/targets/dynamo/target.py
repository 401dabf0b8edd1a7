"""Our end of `host.py`, the process inside the namespace that does the work."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness.children import Children, describe_exit, last_words_in
from harness.errors import TargetError
from harness.events.log import EventLog
from harness.targets.base import TargetOptions
from harness.targets.dynamo.isolation import namespace_prefix
from harness.targets.dynamo.settings import settings_of
from harness.targets.environments import interpreter
from harness.workload.request import Scenario


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """If we are killed, a shell sees its input close, gives Dynamo a moment to die, and removes the folder."""
    with tempfile.TemporaryDirectory(prefix="harness-dynamo-") as folder:
        command = ["/bin/sh", "-c", 'read _; sleep 1; rm -rf -- "$0"', folder]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0) as sweeper:
            try:
                yield folder
            finally:
                sweeper.kill()


class _Host:
    def __init__(self, python: str) -> None:
        prefix = namespace_prefix()
        with ExitStack() as stack:
            folder = stack.enter_context(_scratch_folder())
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            # -P: a folder named `harness` where the user stands must not shadow us.
            command = [*prefix, sys.executable, "-P", "-m", "harness.targets.dynamo.host", python, folder]
            self._process = stack.enter_context(Children()).start(
                [*command, "isolated" if prefix else "open"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
            )
            self.close = stack.pop_all().close

    def run(self, scenario: Scenario, timeout_s: float | None) -> EventLog:
        """The host has a deadline for all that it waits for."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            pickle.dump((scenario, timeout_s), process.stdin)
            process.stdin.flush()
            answer: EventLog | TargetError = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = describe_exit(process.wait())
            raise TargetError(f"the process that runs Dynamo {status}.{last_words_in(self._errors)}") from None
        if isinstance(answer, TargetError):
            raise answer
        return answer


_idle: dict[tuple[int, str], list[_Host]] = {}
"""By process and interpreter. A host has Dynamo imported, which is most of the cost of a start."""
_lock = threading.Lock()


@atexit.register
def _close_idle() -> None:
    for (pid, _), hosts in _idle.items():
        while hosts and pid == os.getpid():
            hosts.pop().close()


class DynamoTarget:
    """Every run has a frontend and workers of its own, so caches start cold."""

    def __init__(self, options: TargetOptions | None = None) -> None:
        self._options = options or TargetOptions()

    def run(self, scenario: Scenario) -> EventLog:
        settings_of(scenario)  # A refusal should cost no start.
        python = interpreter("dynamo", self._options)
        with _lock:
            hosts = _idle.setdefault((os.getpid(), python), [])
            host = hosts.pop() if hosts else _Host(python)
        try:
            log = host.run(scenario, self._options.timeout_s)
        except BaseException:
            host.close()
            raise
        hosts.append(host)
        return log
