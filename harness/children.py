"""Outside programs, which end with everything that they started when we are done with them, or when we die."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from harness.errors import MissingTargetError

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OTEL_EXPORT_ENABLED": "0",
    "OTEL_SDK_DISABLED": "true",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
ERROR_TAIL_BYTES = 2000


class Children:
    """A process group, led by a shell that kills it once our end of a pipe closes. Even SIGKILL closes that."""

    def __init__(self) -> None:
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members: list[subprocess.Popen[bytes]] = []

    def start(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, **streams: Any
    ) -> subprocess.Popen[bytes]:
        """`env` is added to our own environment. `streams` go to `Popen`."""
        environment = {**os.environ, **NO_TELEMETRY, **(env or {})}
        try:
            child = subprocess.Popen(command, env=environment, process_group=self._leader.pid, **streams)
        except OSError as error:
            raise MissingTargetError(f"cannot run {command[0]}: {error.strerror}") from None
        self._members.append(child)
        return child

    def close(self) -> None:
        if self._leader.returncode is None:
            # A fork of ours may hold the pipe too, so its closing alone would not do.
            os.killpg(self._leader.pid, signal.SIGKILL)
        for process in (*self._members, self._leader):
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                with suppress(BrokenPipeError):
                    stream.close()

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def last_words(error_output: bytes) -> str:
    """The end of a program's error output, to append to a message."""
    said = error_output[-ERROR_TAIL_BYTES:].decode(errors="replace").strip()
    lines = ["".join(c if c.isprintable() or c == "\t" else "?" for c in line) for line in said.splitlines()]
    return "\nIts error output ends with:\n" + "\n".join(f"  {line}" for line in lines) if said else ""


def last_words_in(errors: IO[bytes]) -> str:
    """The same, from a file. Its position stays, since a program that still runs writes there."""
    start = max(os.fstat(errors.fileno()).st_size - ERROR_TAIL_BYTES, 0)
    return last_words(os.pread(errors.fileno(), ERROR_TAIL_BYTES, start))


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
