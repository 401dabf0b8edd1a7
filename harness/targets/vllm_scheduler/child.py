"""Our end of `runner.py`: one process for each interpreter, kept until we exit, since importing vLLM is slow."""

import atexit
import json
import os
import selectors
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness.children import Children, describe_exit, last_words_in
from harness.errors import HarnessError, TargetError, UnsupportedError
from harness.targets.environments import missing

NAME = "vllm-scheduler"

_RUNNER = Path(__file__).with_name("runner.py")
_START_S = 600.0
_LONGEST_SELECT_S = 3600.0
_ANSWER = b'{"harness": '
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_PLUGINS": "",
    "VLLM_TARGET_DEVICE": "cpu",
}


class Stall(TargetError):
    """vLLM raised an error, or gave no answer in time."""


class Child:
    def __init__(self, python: str) -> None:
        self._python, self._unread = python, bytearray()
        self.alive = True
        with ExitStack() as stack:
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            self._process = stack.enter_context(Children()).start(
                [python, str(_RUNNER)], _ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
            )
            assert self._process.stdin
            assert self._process.stdout
            self._calls, self._answers = self._process.stdin.fileno(), self._process.stdout.fileno()
            os.set_blocking(self._calls, False)
            self._resources = stack.pop_all()
        self.version: str = self._exchange(b"", _START_S)

    def call(self, message: dict[str, Any], timeout_s: float) -> Any:
        return self._exchange(json.dumps(message).encode() + b"\n", timeout_s)

    def close(self) -> None:
        self.alive = False
        self._resources.close()

    def _exchange(self, line: bytes, timeout_s: float) -> Any:
        try:
            answer = self._answer_to(memoryview(line), timeout_s)
            if "missing" in answer:
                raise missing(NAME, self._python, answer["missing"])
        except BaseException:
            self.close()  # A late answer would be taken for that of the next call.
            raise
        if "refused" in answer:
            raise UnsupportedError(f"vLLM does not accept these settings: {answer['refused']}")
        if "error" in answer:
            raise Stall(f"vLLM {self.version} raised {answer['error']}")
        return answer["result"]

    def _answer_to(self, unsent: memoryview, timeout_s: float) -> dict[str, Any]:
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
        raise Stall(f"vLLM gave no answer in {timeout_s:g} s")

    def _write(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._calls, unsent) :]
        except BrokenPipeError:
            raise self._ended() from None

    def _read(self) -> dict[str, Any] | None:
        data = os.read(self._answers, 1 << 16)
        if not data:
            raise self._ended()
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if line.startswith(_ANSWER):
                    return dict(json.loads(line)["harness"])
        return None

    def _ended(self) -> HarnessError:
        try:
            how = describe_exit(self._process.wait(timeout=5))
        except subprocess.TimeoutExpired:
            how = "closed its output"
        return TargetError(f"{self._python}, which runs vLLM's scheduler, {how}.{last_words_in(self._errors)}")


_children: dict[tuple[int, str], Child] = {}
"""By our own process id too: a fork of ours must not talk to its parent's child."""
_in_use = threading.Lock()


@contextmanager
def child_of(python: str) -> Iterator[Child]:
    """The sole use of this interpreter's child, which is started if there is none."""
    key = (os.getpid(), python)
    with _in_use:
        if key not in _children or not _children[key].alive:
            _children[key] = Child(python)
        yield _children[key]


@atexit.register
def _close_all() -> None:
    for (owner, _), child in _children.items():
        if owner == os.getpid():
            child.close()
