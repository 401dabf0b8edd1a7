"""Giving a program a spec and collecting what it writes, within limits. It may be kept alive for the next spec."""

import atexit
import os
import re
import selectors
import subprocess
import tempfile
import time
from codecs import iterdecode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from harness.errors import UnsupportedError
from harness.process.group import ERROR_TAIL_BYTES, ProcessGroup
from harness.util.scratch import Scratch

_IN_EVERY_EVENT = b'"kind"'
_EXIT_LINE = re.compile(rb'^ *\{ *"exit" *: *(\d{1,3}) *\} *\r?\n', re.MULTILINE)
_LONGEST_EXIT_LINE = 100
_IN_GOOD_ORDER = (0, UnsupportedError.exit_status)
_POLL_S = 0.05
_HELD_BYTES = 1 << 20


class Limits(NamedTuple):
    total_s: float
    silence_s: float
    log_bytes: int


@dataclass(slots=True)
class Output:
    log: bytearray = field(default_factory=bytearray)
    """Of a long output, only the last lines."""
    errors: bytes = b""
    status: int | None = None
    """None if the program was still at work at a limit."""
    fell_silent: bool = False
    _earlier: list[tuple[int, int]] = field(default_factory=list)
    """Where its other lines are in `_scratch`."""
    _scratch: Scratch | None = None
    _earlier_bytes: int = 0

    @property
    def size(self) -> int:
        return self._earlier_bytes + len(self.log)

    def add(self, chunk: bytes) -> None:
        if len(self.log) > _HELD_BYTES and (end := self.log.rfind(b"\n", 0, -_LONGEST_EXIT_LINE) + 1):
            self._scratch = self._scratch or Scratch("the program's output")
            self._earlier.append(self._scratch.put(bytes(self.log[:end])))
            self._earlier_bytes += end
            del self.log[:end]
        self.log += chunk

    def lines(self) -> Iterator[str]:
        pieces = chain(map(self._scratch.get, self._earlier) if self._scratch else (), [bytes(self.log)])
        texts = iterdecode(pieces, "utf-8-sig", errors="replace")
        return chain.from_iterable(text.removesuffix("\n").split("\n") for text in texts)


def run_once(command: Sequence[str], spec: bytes, limits: Limits) -> Output:
    # From a file, the spec cannot block us, however little of it the program reads.
    with tempfile.TemporaryFile() as file, ProcessGroup() as group:
        file.write(spec)
        file.seek(0)
        return _collect(group.start(command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.PIPE), b"", limits)


class KeptProgram:
    """A program that takes one spec after another. After any trouble it is ended, so that no later run inherits it."""

    def __init__(self, command: Sequence[str], greet: Callable[["KeptProgram"], Any] | None) -> None:
        self._command, self._greet = command, greet
        self.circumstances = _circumstances(command)
        self._start()

    def _start(self) -> None:
        self._group, self.is_ready, self._has_run = ProcessGroup(), True, False
        try:
            pipe = subprocess.PIPE
            self._child = self._group.start(self._command, stdin=pipe, stdout=pipe, stderr=pipe)
            self.greeting: Any = self._greet and self._greet(self)
        except BaseException:
            self.close()
            raise

    def ask(self, spec: bytes, limits: Limits) -> Output:
        output = self.exchange(spec, limits)
        if self._has_run and not output.log and self._child.returncode is not None:
            # It may have ended after the last run, which is no fault of this spec.
            self.close()
            self._start()
            output = self.exchange(spec, limits)
        self._has_run = True
        return output

    def exchange(self, line: bytes, limits: Limits) -> Output:
        output = _collect(self._child, line, limits)
        self.is_ready = output.status in _IN_GOOD_ORDER and self._child.returncode is None
        return output

    def has_spoken_since(self) -> bool:
        assert self._child.stdout
        with selectors.DefaultSelector() as pipes:
            pipes.register(self._child.stdout, selectors.EVENT_READ)
            return bool(pipes.select(0))

    def close(self) -> None:
        self.is_ready = False
        self._group.close()


_idle: dict[tuple[int, tuple[str, ...]], KeptProgram] = {}
"""By our own process id too: a fork of ours must not talk to its parent's children."""


@contextmanager
def kept_alive(command: Sequence[str], greet: Callable[[KeptProgram], Any] | None = None) -> Iterator[KeptProgram]:
    """Lend a program that is kept until we exit. `greet` reads what a new one says before any spec."""
    key = os.getpid(), tuple(command)
    program = _idle.pop(key, None)
    if program and (program.circumstances != _circumstances(command) or program.has_spoken_since()):
        program.close()
    if not (program and program.is_ready):
        program = KeptProgram(command, greet)
    try:
        yield program
    except BaseException as error:
        program.is_ready &= isinstance(error, UnsupportedError)
        raise
    finally:
        if not program.is_ready or _idle.setdefault(key, program) is not program:
            program.close()


def _circumstances(command: Sequence[str]) -> object:
    """What would make a new process differ: its folder, its environment, and the files that its command names."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return os.getcwd(), environment, [os.stat(word).st_mtime_ns for word in command if os.path.isfile(word)]


@atexit.register
def _close_idle() -> None:
    for key in [key for key in _idle if key[0] == os.getpid()]:
        _idle.pop(key).close()


def _collect(child: subprocess.Popen[bytes], unsent: bytes, limits: Limits) -> Output:
    """Read until the program ends or, if its standard input is a pipe, until it writes its exit line."""
    output, said_status = Output(), None
    started = heard = time.monotonic()
    with selectors.DefaultSelector() as pipes:
        for pipe in filter(None, (child.stdout, child.stderr)):
            pipes.register(pipe, selectors.EVENT_READ)
        if child.stdin and unsent:
            os.set_blocking(child.stdin.fileno(), False)
            pipes.register(child.stdin, selectors.EVENT_WRITE)
        while time.monotonic() < min(started + limits.total_s, heard + limits.silence_s):
            # The pipes may outlive the program, in a process that it left behind.
            output.status = child.poll() if said_status is None else said_status
            ready = pipes.select(_POLL_S if output.status is None else 0) if pipes.get_map() else []
            for key, _ in ready:
                if key.fileobj is child.stdin:
                    if not (unsent := _rest(key.fd, unsent)):
                        pipes.unregister(key.fileobj)
                elif not (chunk := os.read(key.fd, 1 << 16)):
                    pipes.unregister(key.fileobj)
                elif key.fileobj is child.stdout:
                    output.add(chunk)
                    # Chatter, such as "still waiting", is no progress.
                    if _IN_EVERY_EVENT in output.log[1 - len(chunk) - len(_IN_EVERY_EVENT) :]:
                        heard = time.monotonic()
                    if child.stdin and (said_status := _take_exit_line(output.log, len(chunk))) is not None:
                        pipes.unregister(key.fileobj)
                else:
                    output.errors = (output.errors + chunk)[-ERROR_TAIL_BYTES:]
            if output.size > limits.log_bytes:
                break
            if output.status is not None and not any(key.fileobj is child.stdout for key, _ in ready):
                break
            if not pipes.get_map() and said_status is None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_S)
    output.fell_silent = heard + limits.silence_s <= started + limits.total_s
    return output


def _rest(descriptor: int, unsent: bytes) -> bytes:
    try:
        return unsent[os.write(descriptor, unsent) :]
    except BrokenPipeError:
        return b""


def _take_exit_line(log: bytearray, new_bytes: int) -> int | None:
    if not (line := _EXIT_LINE.search(log, max(len(log) - new_bytes - _LONGEST_EXIT_LINE, 0))):
        return None
    status = int(line[1])
    del log[line.start() :]
    return status
