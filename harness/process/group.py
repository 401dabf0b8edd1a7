"""Outside programs, which end with everything that they started when we are done with them, or when we die."""

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from harness.errors import MissingTargetError
from harness.util.target_names import COMMAND, scrub, target_label

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_EXPORT_ENABLED": "0",
    "OTEL_SDK_DISABLED": "true",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
ERROR_TAIL_BYTES = 2000

Environment = Mapping[str, str | None]
"""Changes to our own environment. None takes a variable out."""


def start_process(command: Sequence[str], env: Environment | None = None, **options: Any) -> subprocess.Popen[bytes]:
    """Start a program with telemetry off. `options` go to `Popen`."""
    changed = {**os.environ, **_NO_TELEMETRY, **(env or {})}
    environment = {name: value for name, value in changed.items() if value is not None}
    try:
        return subprocess.Popen(command, env=environment, **options)
    except OSError as error:
        raise MissingTargetError(f"cannot run {_program(command)}: {error.strerror}") from None


class ProcessGroup:
    """A process group, led by a shell that kills it once our end of a pipe closes. Even SIGKILL closes that."""

    def __init__(self) -> None:
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members: list[subprocess.Popen[bytes]] = []
        self._sweepers: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], env: Environment | None = None, **streams: Any) -> subprocess.Popen[bytes]:
        child = start_process(command, env, process_group=self._leader.pid, **streams)
        self._members.append(child)
        return child

    def scratch_folder(self, prefix: str) -> Path:
        """Make a temporary folder that lasts as long as the group."""
        folder = tempfile.mkdtemp(prefix=prefix)
        # A shell outside the group removes it when the leader has died, whatever became of us. A member that is
        # dying too may add one last file, hence the second attempt.
        command = ["/bin/sh", "-c", 'read _; for _ in 1 2; do command -p rm -rf -- "$0" && break; done', folder]
        quiet = subprocess.DEVNULL
        sweeper = subprocess.Popen(command, stdin=self._leader.stdout, stdout=quiet, stderr=quiet, process_group=0)
        self._sweepers.append(sweeper)
        return Path(folder)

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
        for sweeper in self._sweepers:
            sweeper.wait()

    def disown(self) -> None:
        """Let go of the group without ending it. Call this in a fork, since the group is the parent's."""
        for process in (*self._members, self._leader, *self._sweepers):
            process.poll()  # It is no child of the fork, so it counts as ended and is sent no signal.
        self.close()

    def __enter__(self) -> "ProcessGroup":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _program(command: Sequence[str]) -> str:
    """Name the program without secrets: the first word may be `KEY=value`, or a whole command line."""
    return target_label(COMMAND + shlex.quote(command[0])).removeprefix(COMMAND)


def stderr_tail(error_output: bytes, target: str = "") -> str:
    """Quote the end of a program's error output, without the secrets of `target`, to append to a message."""
    said = error_output[-ERROR_TAIL_BYTES:].decode(errors="replace")
    if len(error_output) >= ERROR_TAIL_BYTES:
        said = said.split(maxsplit=1)[-1] if said.strip() else ""  # Half a secret would not be recognized.
    said = scrub(said, target).strip()
    lines = ["".join(c if c.isprintable() or c == "\t" else "?" for c in line) for line in said.splitlines()]
    return "\nIts error output ends with:\n" + "\n".join(f"  {line}" for line in lines) if said else ""


def stderr_tail_of(errors: IO[bytes]) -> str:
    """Read `stderr_tail` from a file. Its position stays, since a program that still runs writes there."""
    start = max(os.fstat(errors.fileno()).st_size - ERROR_TAIL_BYTES, 0)
    return stderr_tail(os.pread(errors.fileno(), ERROR_TAIL_BYTES, start))


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
