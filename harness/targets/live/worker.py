"""The main loop of a worker process."""

import socket
from collections.abc import Callable
from functools import partial

from harness.engine.pricing import make_timing
from harness.engine.ranks import make_ranks
from harness.engine.scheduler import ReportOptions
from harness.handoff.frames import Register
from harness.handoff.protocol import Order
from harness.replayer.recorder import Recorder
from harness.targets.live import wire
from harness.targets.live.control import (
    Channel,
    GiveUp,
    HalfJob,
    HandoffSettings,
    Idle,
    Job,
    Mail,
    Peer,
    Proceed,
    Ready,
    Report,
    Rest,
    Resume,
    Setup,
    Start,
    Stop,
    Stopped,
)
from harness.targets.live.faults import FaultyDestination, FaultySource
from harness.targets.live.io_loop import IoLoop
from harness.targets.live.passes import PassRunner
from harness.targets.live.peers import Requests
from harness.targets.live.rendezvous import Caller, Rendezvous
from harness.targets.live.session import Destination, SessionEndpoint
from harness.targets.live.turns import TurnRunner

_PROGRESS_EVERY_MS = 10.0


class Worker:
    _setup: Setup
    _runner: PassRunner
    _take_half: Callable[[HalfJob], SessionEndpoint]
    _rendezvous: Rendezvous

    def __init__(self, control: socket.socket) -> None:
        self._loop = IoLoop()
        self._channel = Channel(self._loop, control, self._on_message, self._quit)
        self._alive, self._serving = True, False
        self._reported_ms = 0.0
        self._faulty: dict[str, FaultySource | FaultyDestination] = {}
        self._idle: dict[str, Idle] = {}
        """What each of those has last reported."""
        self._requests: Requests | None = None
        """All that the worker has, unless it has coordinators' sessions."""
        self._rest: Rest | None = None

    def run(self) -> None:
        """Serve until the frontend hangs up."""
        while self._alive:
            self._loop.turn()
            if self._serving:
                self._report()

    def _quit(self, reason: str) -> None:
        self._alive = False

    def _on_message(self, message: object) -> None:
        match message:
            case Setup():
                self._channel.send(Ready(self._set_up(message)))
            case Start(origin_ns) if self._serving:
                self._loop.skip_to(origin_ns)
            case Start(origin_ns):
                self._loop.origin_ns, self._loop.lateness_ms = origin_ns, 0.0
                self._serving = True
            case Job() | Mail() | Peer() if self._requests:
                self._requests.take(message)
            case Proceed(now_ms):
                self._runner.proceed(now_ms)
            case HalfJob():
                if isinstance(half := self._take_half(message), FaultySource | FaultyDestination):
                    self._faulty[message.job.request] = half
            case GiveUp(handoff_id, reason):
                self._rendezvous.give_up(handoff_id, reason)
            case Resume(request) if isinstance(paused := self._faulty.get(request), FaultyDestination):
                paused.resume()
            case Stop():
                self._stop()

    def _set_up(self, setup: Setup) -> int | None:
        pool = setup.pool
        detail = ReportOptions(per_token=True, kv_events=setup.capture.blocks or setup.shows_cache)
        ranks = make_ranks(pool, setup.worker_id, make_timing(pool.rank), detail)
        kind = TurnRunner if pool.rank.rule_set.polls else PassRunner
        self._setup = setup
        self._runner = kind(ranks, self._loop, Recorder(setup.capture), setup.shows_cache, setup.lockstep)
        if setup.terms is None or pool.rank.rule_set.polls:
            self._requests = Requests(self._loop, self._runner, setup)
            return self._requests.post.port
        if pool.name == "decode":
            self._take_half = partial(self._call_source, setup.terms)
            return None
        rendezvous = self._rendezvous = Rendezvous(pool.rank.rule_set, setup.terms, self._runner)
        self._take_half = rendezvous.add_source
        port: int = wire.listen(self._loop, partial(Caller, rendezvous)).getsockname()[1]
        return port

    def _call_source(self, terms: HandoffSettings, work: HalfJob) -> Destination:
        rules = self._setup.pool.rank.rule_set
        registration = Register("Destination", work.job.rank, Order.of(rules), rules.engine_type)
        connect = partial(wire.connect, self._loop, work.port, work.identity)
        kind = FaultyDestination if work.job.faults else Destination
        return kind(work, terms, self._runner, registration, connect)

    def _report(self) -> None:
        runner, recorder = self._runner, self._runner.recorder
        if self._faulty:
            self._note_idle_halves()
        rest = None
        if self._requests and (resting := runner.resting_until()):
            rest = Rest(*resting, self._channel.heard, dict(self._requests.post.balance))
        progressed = (runner.busy_until_ms or 0.0) > self._reported_ms + _PROGRESS_EVERY_MS
        if recorder.events or runner.notices or progressed or rest != self._rest:
            self._rest = rest
            self._channel.send(Report(recorder.events, runner.busy_until_ms, runner.notices, rest))
            # Ahead of this turn's frames: if the process dies, no effect is known without its cause.
            self._channel.flush()
            recorder.events, runner.busy_until_ms, self._reported_ms = [], None, self._loop.now()
            runner.notices = []

    def _note_idle_halves(self) -> None:
        for request, half in list(self._faulty.items()):
            if half.over:
                del self._faulty[request]
                self._idle.pop(request, None)
            elif (idle := half.idle()) and idle != self._idle.get(request):
                self._idle[request] = idle
                self._runner.notices.append(idle)

    def _stop(self) -> None:
        self._report()
        self._serving = False
        finals = Recorder(self._setup.capture)
        for rank in self._runner.ranks:
            finals.worker_final(self._loop.now(), rank)
        self._channel.send(Stopped(finals.events, self._loop.lateness_ms))
