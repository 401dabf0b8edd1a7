"""Talking to the process that holds an outside system.

It greets with its `version`, or says what is `missing`, and then answers each line of JSON on its standard input. Each
of its answers is one line, `{"harness": {...}}`; any other line is the system's own chatter.
"""

import atexit
import json
import os
import selectors
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from harness.errors import MissingTargetError, TargetError
from harness.process.environments import missing
from harness.process.group import ProcessGroup, describe_exit, last_words_in

Json = dict[str, Any]

START_S = 600.0
_EXIT_S = 5.0
_LONGEST_SELECT_S = 3600.0


class Stall(TargetError):
    """The system cannot go on: it raised an error, or gave no answer in time."""


def answer_in(line: bytes | bytearray) -> Json | None:
    return dict(json.loads(line)["harness"]) if line.startswith(b'{"harness": ') else None


class RpcProcess:
    """The process, all that it starts and its `folder` are gone after `close`, or when we are."""

    def __init__(
        self, target: str, python: str, command: Sequence[str], env: Mapping[str, str | None] | None = None
    ) -> None:
        """`python` is the interpreter that should have the system."""
        self._target, self._python, self._unread = target, python, bytearray()
        with ExitStack() as stack:
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            children = stack.enter_context(ProcessGroup())
            self.folder = children.scratch_folder(f"harness-{target}-")
            """The process knows it as $TMPDIR."""
            env = {"TMPDIR": str(self.folder), "HF_HUB_OFFLINE": "1", **(env or {})}
            pipe = subprocess.PIPE
            try:
                self._process = children.start(command, env, stdin=pipe, stdout=pipe, stderr=self._errors)
            except MissingTargetError as error:
                raise missing(target, python, str(error)) from None
            assert self._process.stdin
            assert self._process.stdout
            self._calls, self._answers = self._process.stdin.fileno(), self._process.stdout.fileno()
            os.set_blocking(self._calls, False)
            greeting = self._exchange(b"", START_S)
            if "missing" in greeting:
                raise missing(target, python, greeting["missing"])
            self.version: str = greeting["version"]
            self._resources = stack.pop_all()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: Json, timeout_s: float) -> Json:
        try:
            return self._exchange(json.dumps(message).encode() + b"\n", timeout_s)
        except BaseException:
            self.close()  # A late answer would be taken for that of the next question.
            raise

    def close(self) -> None:
        self._resources.close()

    def _exchange(self, line: bytes, timeout_s: float) -> Json:
        unsent, deadline = memoryview(line), time.monotonic() + timeout_s
        with selectors.PollSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            if unsent:
                selector.register(self._calls, selectors.EVENT_WRITE)
            while (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(min(left, _LONGEST_SELECT_S)):
                    if key.fd == self._answers:
                        if (answer := self._read()) is not None:
                            return answer
                    elif not (unsent := self._write(unsent)):
                        selector.unregister(self._calls)
        raise Stall(f"{self._target} gave no answer in {timeout_s:g} s")

    def _write(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._calls, unsent) :]
        except BrokenPipeError:
            raise self._ended() from None

    def _read(self) -> Json | None:
        data = os.read(self._answers, 1 << 16)
        if not data:
            raise self._ended()
        self._unread += data
        if b"\n" not in data:
            return None
        *lines, self._unread = self._unread.split(b"\n")
        return next((answer for line in lines if (answer := answer_in(line)) is not None), None)

    def _ended(self) -> TargetError:
        how = "closed its output"
        with suppress(subprocess.TimeoutExpired):
            how = describe_exit(self._process.wait(_EXIT_S))
        return TargetError(f"the {self._target} target under {self._python} {how}.{last_words_in(self._errors)}")


_idle: defaultdict[tuple[int, str, str], list[RpcProcess]] = defaultdict(list)
"""By our own process id too: a fork of ours must not talk to its parent's children."""
_lock = threading.Lock()


@contextmanager
def kept(target: str, python: str, start: Callable[[str], RpcProcess]) -> Iterator[RpcProcess]:
    """The sole use of a process that is kept until we exit, for a system that is slow to import."""
    with _lock:
        idle = _idle[os.getpid(), target, python]
        conversation = idle.pop() if idle else None
    if conversation and not conversation.alive:
        conversation.close()
        conversation = None
    conversation = conversation or start(python)
    try:
        yield conversation
    finally:
        idle.append(conversation)


@atexit.register
def _close_idle() -> None:
    for (owner, *_), idle in _idle.items():
        while idle and owner == os.getpid():
            idle.pop().close()
