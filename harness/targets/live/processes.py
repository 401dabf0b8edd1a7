"""Starting and ending worker processes, from the calling process."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.children import Children, describe_exit, last_words_in
from harness.errors import TargetError
from harness.targets.live.forkserver import NUMBER, SPAWN

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from harness.targets.live.forkserver import serve; serve()"
_ANSWER_WITHIN_S = 120.0
_EXIT_WITHIN_S = 0.5


class ForkServer:
    """The caller's end of `forkserver`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_answered = False
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_ANSWER_WITHIN_S)
        path = [*filter(os.path.isabs, sys.path), str(Path(__file__).resolve().parents[3])]
        with theirs:
            self._children = Children()
            command = [sys.executable, "-P", "-c", _BOOT, *path]
            self.process = self._children.start(
                command, stdin=theirs, stdout=subprocess.DEVNULL, stderr=self._errors, cwd="/"
            )

    @property
    def usable(self) -> bool:
        return self._socket.fileno() >= 0 and self.process.poll() is None

    def ask(self, request: int, descriptors: Sequence[int] = ()) -> int:
        with self._lock:
            if self._socket.fileno() < 0:
                raise TargetError("the process that starts live workers has ended")
            answer = b""
            try:
                with suppress(OSError):
                    socket.send_fds(self._socket, [NUMBER.pack(request)], descriptors)
                    answer = self._socket.recv(NUMBER.size)
                if not answer:
                    raise TargetError(f"the process that starts live workers failed.{last_words_in(self._errors)}")
            except BaseException:
                self.close()  # A late answer would be taken for that of the next request.
                raise
            self._has_answered = True
            return int(NUMBER.unpack(answer)[0])

    def close(self) -> None:
        self._socket.close()
        self._errors.close()
        # Given a moment, it reaps its workers itself.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_WITHIN_S if self._has_answered else 0)
        self._children.close()

    def disown(self) -> None:
        self._children.disown()
        self.close()


class _Shared:
    """The one fork server of this process, started on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._server: ForkServer | None = None

    def get(self) -> ForkServer:
        with self._lock:
            if self._server is None or not self._server.usable:
                self.close()
                self._server = ForkServer()
            return self._server

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

    def after_fork(self) -> None:
        """A forked copy of the caller must neither talk to its parent's server nor keep it alive."""
        if self._server is not None:
            self._server.disown()
        self._lock, self._server = threading.Lock(), None


fork_server = _Shared()
atexit.register(fork_server.close)
os.register_at_fork(after_in_child=fork_server.after_fork)


class WorkerProcess:
    def __init__(self) -> None:
        self._server = fork_server.get()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._ended = False
        self.control, theirs = socket.socketpair()
        with theirs:
            self.pid = self._server.ask(SPAWN, [theirs.fileno(), self._errors.fileno()])

    def end(self) -> int | None:
        """Kill it if it still runs, and wait until it is gone. The first call gives its exit code, if that is known."""
        if not self._ended:
            self._ended = True
            with suppress(TargetError):  # With no server, the worker leaves when its control socket closes.
                return self._server.ask(self.pid)
        return None

    def post_mortem(self, name: str) -> str:
        code = self.end()
        how = "ended" if code is None else describe_exit(code)
        return f"the live {name} {how}.{last_words_in(self._errors)}"

    def close(self) -> None:
        self.control.close()
        self._errors.close()
        self.end()
