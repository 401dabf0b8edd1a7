"""The worker processes of one run, as the frontend sees them."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Final

from harness.errors import TargetError
from harness.events.log import Event
from harness.handoff.transfer import TransferCost
from harness.process.group import ProcessGroup, describe_exit, stderr_tail_of
from harness.routing.policies import Policies, placement_policy
from harness.spec.replay import Disaggregated, ReplaySpec
from harness.targets.live.control import Channel, HandoffSettings, Ready, Report, Rest, Setup, Start, Stop, Stopped
from harness.targets.live.forkserver import NUMBER, SPAWN
from harness.targets.live.io_loop import Clock, IoLoop

DEFAULT_TIMEOUT_S: Final = 60.0
POLL_MS: Final = 100.0
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from harness.targets.live.forkserver import serve; serve()"
_ANSWER_WITHIN_S = 120.0
_EXIT_WITHIN_S = 0.5


class Watchdog:
    """Counts the time without progress.

    A user's limit is taken as given. Our own leaves out the modelled length of passes and transfers. Neither counts the
    time for which this process was itself kept from looking, as the workers probably were too.
    """

    def __init__(self, clock: Clock, timeout_s: float | None) -> None:
        self.limit_s = DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s
        self._excuses_work = timeout_s is None
        self._clock = clock
        self._polled_ms = clock.now()
        self._busy_until_ms = self._quiet_ms = 0.0

    def progress(self, busy_until_ms: float = 0.0) -> None:
        self._quiet_ms, self._polled_ms = 0.0, self._clock.now()
        if self._excuses_work:
            self._busy_until_ms = max(self._busy_until_ms, busy_until_ms)

    def skip(self, skipped_ms: float) -> None:
        self._polled_ms += skipped_ms

    def expired(self) -> bool:
        """Return whether the run has stalled. Call it at least every `POLL_MS`."""
        now = self._clock.now()
        if now > self._busy_until_ms:
            self._quiet_ms += min(now - self._polled_ms, 2 * POLL_MS)
        self._polled_ms = now
        return self._quiet_ms > self.limit_s * 1000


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
            self._children = ProcessGroup()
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
                    raise TargetError(f"the process that starts live workers failed.{stderr_tail_of(self._errors)}")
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


class _SharedForkServer:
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
        """Drop the parent's server, which a forked copy of the caller must neither talk to nor keep alive."""
        if self._server is not None:
            self._server.disown()
        self._lock, self._server = threading.Lock(), None


fork_server = _SharedForkServer()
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

    def describe_crash(self, name: str) -> str:
        code = self.end()
        how = "ended" if code is None else describe_exit(code)
        return f"the live {name} {how}.{stderr_tail_of(self._errors)}"

    def close(self) -> None:
        self.control.close()
        self._errors.close()
        self.end()


class WorkerHandle:
    """The frontend's end of one worker: its process, its control channel and what it has answered."""

    def __init__(
        self, loop: IoLoop, process: WorkerProcess, setup: Setup, on_report: Callable[["WorkerHandle", Report], None]
    ) -> None:
        self.name = f"{setup.pool.name} worker {setup.worker_id}"
        self.process, self.setup = process, setup
        self.being_killed = self.gone = False
        self.last_event_ms = 0.0
        self.ready: Ready | None = None
        self.stopped: Stopped | None = None
        self._rest: Rest | None = None
        self.on_report = on_report
        self.channel = Channel(loop, process.control, self._hear, self._on_lost)
        self.channel.send(setup)

    @property
    def rest(self) -> Rest | None:
        """None unless the worker rests, and has seen all that we have sent it."""
        return self._rest if self._rest and self._rest.heard == self.channel.sent else None

    def _hear(self, message: Ready | Report | Stopped) -> None:
        match message:
            case Ready():
                self.ready = message
            case Report(events):
                self.last_event_ms = events[-1]["t_ms"] if events else self.last_event_ms
                self._rest = message.rest
                self.on_report(self, message)
            case Stopped():
                self.stopped = message

    def _on_lost(self, reason: str) -> None:
        if not self.being_killed:
            raise TargetError(self.process.describe_crash(self.name))
        self.gone = True


class Fleet:
    def __init__(self, loop: IoLoop, cleanup: ExitStack, lockstep: bool) -> None:
        """`cleanup` ends the processes."""
        self._loop, self._cleanup, self.lockstep = loop, cleanup, lockstep
        self.pools: dict[str, list[WorkerHandle]] = {}

    @property
    def workers(self) -> list[WorkerHandle]:
        return [worker for workers in self.pools.values() for worker in workers]

    def start(self, spec: ReplaySpec, on_report: Callable[[WorkerHandle, Report], None]) -> None:
        """Start every worker, and when all are ready, the clock."""
        terms = None
        if isinstance(spec.topology, Disaggregated):
            ordered = spec.topology.rendezvous_first is not None
            terms = HandoffSettings(TransferCost.of(spec), spec.topology.handoff_session_timeout_ms, ordered)
        # A fault can end a request behind its decode worker's back, so the journal must count the tokens.
        capture = spec.capture.model_copy(update={"tokens": True}) if spec.faults or self.lockstep else spec.capture
        for pool in spec.pools:
            shows_cache = placement_policy(spec, pool, Policies()).observes_kv
            setup = partial(Setup, pool, capture=capture, terms=terms, shows_cache=shows_cache, lockstep=self.lockstep)
            self.pools[pool.name] = [
                WorkerHandle(self._loop, self._spawn(), setup(number), on_report)
                for number in range(pool.workers.initial_workers)
            ]
        self._wait_until_ready(self.workers)
        self._loop.origin_ns, self._loop.lateness_ms = time.monotonic_ns(), 0.0
        for worker in self.workers:
            worker.channel.send(Start(self._loop.origin_ns))

    def resting_until(self) -> float | None:
        """If every worker rests and no mail is on its way, return when the first has something to do."""
        due_ms, under_way = inf, Counter[tuple[int, int]]()
        for worker in self.workers:
            if (rest := worker.rest) is None:
                return None
            due_ms = min(due_ms, rest.due_ms)
            under_way.update(rest.mailed)
        return None if any(under_way.values()) else due_ms

    def wait_for_rest(self) -> None:
        if silent := self._wait_for(self.workers, lambda worker: worker.rest, None):
            raise TargetError(f"the live {silent[0].name} does not answer")

    def skip(self, skipped_ms: float) -> None:
        """Put every process's clock forward."""
        self._loop.origin_ns -= int(skipped_ms * 1e6)
        for worker in self.workers:
            worker.channel.send(Start(self._loop.origin_ns))

    def replace(self, old: WorkerHandle) -> float:
        """Kill a worker, hear its last reports, and put an empty one in its place. Return the time of death."""
        new = WorkerHandle(self._loop, self._spawn(), old.setup, old.on_report)
        self._wait_until_ready([new])
        new.channel.send(Start(self._loop.origin_ns))
        self.pools[old.setup.pool.name][old.setup.worker_id] = new
        old.being_killed, killed_ms = True, self._loop.now()
        old.process.end()
        if self._wait_for([old], lambda worker: worker.gone, None):
            raise TargetError(f"the live {old.name} could not be killed")
        old.process.close()
        return max(killed_ms, old.last_event_ms)

    def stop(self, timeout_s: float | None) -> list[str]:
        """Collect what the workers have not reported yet. Return the names of those that do not answer."""
        for worker in self.workers:
            worker.channel.send(Stop())
        return [worker.name for worker in self._wait_for(self.workers, lambda worker: worker.stopped, timeout_s)]

    @property
    def finals(self) -> list[Event]:
        return [event for worker in self.workers if worker.stopped for event in worker.stopped.finals]

    @property
    def lateness_ms(self) -> float:
        """The worst lateness of any process, ours too."""
        return max([self._loop.lateness_ms, *(m.stopped.lateness_ms for m in self.workers if m.stopped)])

    def _spawn(self) -> WorkerProcess:
        process = WorkerProcess()
        self._cleanup.callback(process.close)
        return process

    def _wait_until_ready(self, workers: list[WorkerHandle]) -> None:
        if silent := self._wait_for(workers, lambda worker: worker.ready, None):
            raise TargetError(f"the live {silent[0].name} did not start")

    def _wait_for(
        self, workers: list[WorkerHandle], answer: Callable[[WorkerHandle], object], timeout_s: float | None
    ) -> list[WorkerHandle]:
        watchdog = Watchdog(self._loop, timeout_s)
        while (silent := [worker for worker in workers if not answer(worker)]) and not watchdog.expired():
            self._loop.turn(POLL_MS)
        return silent
