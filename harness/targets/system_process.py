"""The child process that holds a target's outside system, under the interpreter that has it."""

import atexit
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import distributions

from harness.errors import MissingTargetError, TargetError
from harness.process.group import Environment, ProcessGroup
from harness.process.rpc import RpcProcess
from harness.targets.environments import built_python
from harness.targets.table import TargetInfo, setup_name
from harness.util.systems import without_wheels


class SystemProcess(RpcProcess):
    """The process, all that it starts and its `folder` are gone after `close`, or when we are."""

    def __init__(self, info: TargetInfo, python: str, command: Sequence[str], env: Environment | None = None) -> None:
        """Start it and wait for its greeting. `python` is the interpreter that should have the system."""
        self._python = python
        with ExitStack() as on_failure:
            self._group = on_failure.enter_context(ProcessGroup())
            self.folder = self._group.scratch_folder(f"harness-{info.name}-")
            """The process knows it as $TMPDIR."""
            env = {"TMPDIR": str(self.folder), "HF_HUB_OFFLINE": "1", **(env or {})}
            try:
                super().__init__(info.name, command, env, self._group)
                self.version = self.read_greeting()
            except MissingTargetError as error:
                raise missing_system(info, python, str(error)) from None
            on_failure.pop_all()

    def close(self) -> None:
        self._group.close()
        super().close()

    def _crash_error(self, subject: str) -> TargetError:
        return super()._crash_error(f"the {subject} target under {self._python}")


def missing_system(info: TargetInfo, python: str, cause: str) -> MissingTargetError:
    """Explain how to get an interpreter that has the system."""
    if python == sys.executable and (problem := without_wheels(info.name)):
        return MissingTargetError(problem)
    return MissingTargetError(
        f"{python} cannot run the {info.name} target: {cause}\n"
        "Name an interpreter that can with --target-python (in pytest, --conformance-target-python)"
        + (f", or build one:\n  harness setup {setup_name(info)}" if info.setup else "")
    )


def interpreter(info: TargetInfo, given: str | None) -> str:
    """Return the user's choice, or else the environment that `harness setup` built, or else our own interpreter."""
    if not given and info.in_extra and any(distributions(name=info.package)):
        return sys.executable
    return given or (info.setup and built_python(info.name)) or sys.executable


_idle: defaultdict[tuple[int, str, str], list[SystemProcess]] = defaultdict(list)
"""By our own process id too: a fork of ours must not talk to its parent's children."""
_lock = threading.Lock()


@contextmanager
def cached_process(info: TargetInfo, python: str, start: Callable[[str], SystemProcess]) -> Iterator[SystemProcess]:
    """Lend a process that is kept until we exit, for a system that is slow to import."""
    with _lock:
        idle = _idle[os.getpid(), info.name, python]
        process = idle.pop() if idle else None
    if process and not process.alive:
        process.close()
        process = None
    process = process or start(python)
    try:
        yield process
    finally:
        idle.append(process)


@atexit.register
def _close_idle() -> None:
    for (owner, *_), idle in _idle.items():
        while idle and owner == os.getpid():
            idle.pop().close()
