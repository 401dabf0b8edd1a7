"""A process with everything imported, which forks a worker in a millisecond or two.

It serves one calling process for as long as that lives. When its socket closes, for whatever reason, it kills the
workers that are left and exits. Being their parent, it is the only one that signals them, so no id can be stale.
"""

import gc
import os
import resource
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from typing import Final, NoReturn

NUMBER: Final = struct.Struct("<q")
"""Every request and every answer."""

SPAWN: Final = 0
"""Comes with a control socket and an error file, and is answered with a process id. Any other request is such an id:
that worker is killed if it still runs, and the answer is its exit code."""

_WANTED_OPEN_FILES: Final = 8192


def open_file_limit() -> int:
    """Return how many files a worker can have open."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)


def serve() -> NoReturn:
    """Fork and kill workers as asked on standard input, which is the caller's socket."""
    import harness.targets.live.worker  # noqa: F401

    resource.setrlimit(resource.RLIMIT_NOFILE, (open_file_limit(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignores it, there would be nothing to wait for.
    gc.freeze()  # The collector would otherwise make each worker copy the pages that they share.
    caller, workers = socket.socket(fileno=0), set[int]()
    try:
        with suppress(ConnectionError):
            while _answer(caller, workers):
                pass
    finally:
        for pid in workers:
            _end(pid)
    os._exit(0)


def _answer(caller: socket.socket, workers: set[int]) -> bool:
    data, descriptors, _, _ = socket.recv_fds(caller, NUMBER.size, 2)
    if not data:
        return False
    [request] = NUMBER.unpack(data)
    if request == SPAWN:
        answer = os.fork()
        if answer == 0:
            _be_worker(caller, *descriptors)
        workers.add(answer)
        for descriptor in descriptors:
            os.close(descriptor)
    else:
        workers.remove(request)
        answer = _end(request)
    caller.sendall(NUMBER.pack(answer))
    return True


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _be_worker(caller: socket.socket, control: int, errors: int) -> NoReturn:
    try:
        from harness.targets.live.worker import Worker

        caller.close()
        os.dup2(errors, 2)
        Worker(socket.socket(fileno=control)).run()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)
