"""The one client for long-lived child processes.

A child answers each line of JSON on its standard input. Each answer is one line, `{"harness": {...}}`, and any other
line is ignored, since libraries print. A child that holds an outside system first greets with its `version`, or says
what is `missing`.
"""

import json
import os
import selectors
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from math import inf
from typing import IO, Any

from harness.errors import MissingTargetError, TargetError
from harness.process.group import Environment, ProcessGroup, describe_exit, start_process, stderr_tail_of

Json = dict[str, Any]

START_S = 600.0
_EXIT_S = 5.0
_LONGEST_SELECT_S = 3600.0


class Stall(TargetError):
    """The system cannot go on: it raised an error, or gave no answer in time."""


def send(answer: Json, stream: IO[str] | None = None) -> None:
    """Answer, from a child that can import this package. The line starts afresh, in case half of one was printed."""
    print("\n" + json.dumps({"harness": answer}), file=stream, flush=True)


class RpcProcess:
    """A running child. Threads take turns with it."""

    def __init__(self, name: str, command: Sequence[str], env: Environment, group: ProcessGroup | None) -> None:
        """Start it in `group`, or in our own. `name` is the subject of messages about it."""
        self._name, self._unread, self._lock = name, bytearray(), threading.RLock()
        with ExitStack() as ours, ExitStack() as theirs:
            self._errors = ours.enter_context(tempfile.TemporaryFile())
            # The pipes are not Popen's, or the group would close them under a thread that waits for an answer.
            (stdin, self._calls), (self._answers, stdout) = os.pipe(), os.pipe()
            for stack, end in ((theirs, stdin), (ours, self._calls), (ours, self._answers), (theirs, stdout)):
                stack.callback(os.close, end)
            os.set_blocking(self._calls, False)
            start = group.start if group else start_process
            self.process = start(command, env, stdin=stdin, stdout=stdout, stderr=self._errors)
            self._files = ours.pop_all()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def read_greeting(self) -> str:
        """Return the system's version. Raises MissingTargetError if the child does not have the system."""
        greeting = self._exchange(b"", START_S)
        if "missing" in greeting:
            self.close()
            raise MissingTargetError(greeting["missing"])
        return str(greeting["version"])

    def ask(self, message: Json, timeout_s: float = inf) -> Json:
        """Make one call. Raises Stall on a timeout, and TargetError if the child ends; either closes it."""
        return self._exchange(json.dumps(message).encode() + b"\n", timeout_s)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        with self._lock:
            self._files.close()

    def _exchange(self, line: bytes, timeout_s: float) -> Json:
        with self._lock:
            if self._errors.closed:
                raise TargetError(f"{self._name} has ended")
            try:
                return self._await_answer(memoryview(line), timeout_s)
            except BaseException:
                self.close()  # A late answer would be taken for that of the next question.
                raise

    def _await_answer(self, unsent: memoryview, timeout_s: float) -> Json:
        deadline = time.monotonic() + timeout_s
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
        raise Stall(f"{self._name} gave no answer in {timeout_s:g} s")

    def _write(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._calls, unsent) :]
        except BrokenPipeError:
            raise self._crash_error(self._name) from None

    def _read(self) -> Json | None:
        data = os.read(self._answers, 1 << 16)
        if not data:
            raise self._crash_error(self._name)
        self._unread += data
        if b"\n" not in data:
            return None
        *lines, self._unread = self._unread.split(b"\n")
        return next((json.loads(line)["harness"] for line in lines if line.startswith(b'{"harness": ')), None)

    def _crash_error(self, subject: str) -> TargetError:
        how = "closed its output"
        with suppress(subprocess.TimeoutExpired):
            how = describe_exit(self.process.wait(_EXIT_S))
        tail = stderr_tail_of(self._errors)
        return TargetError(f"{subject} {how}{'.' if tail else ''}{tail}")
