"""The worker processes of one run, as the frontend sees them."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from harness.cluster.policies import Policies, placement_policy
from harness.errors import TargetError
from harness.events.log import Event
from harness.handoff.transfer import TransferCost
from harness.spec.replay import Disaggregated, ReplaySpec
from harness.targets.live.control import Channel, HandoffTerms, Ready, Report, Setup, Start, Stop, Stopped
from harness.targets.live.loop import Loop
from harness.targets.live.processes import WorkerProcess
from harness.targets.live.watchdog import LOOK_EVERY_MS, Watchdog


class Member:
    """One worker."""

    def __init__(
        self, loop: Loop, process: WorkerProcess, setup: Setup, on_report: Callable[["Member", Report], None]
    ) -> None:
        self.name = f"{setup.pool.name} worker {setup.worker_id}"
        self.process, self.setup = process, setup
        self.doomed = self.gone = False
        self.last_event_ms = 0.0
        self.ready: Ready | None = None
        self.stopped: Stopped | None = None
        self.on_report = on_report
        self.channel = Channel(loop, process.control, self._hear, self._mourn)
        self.channel.send(setup)

    def _hear(self, message: Ready | Report | Stopped) -> None:
        match message:
            case Ready():
                self.ready = message
            case Report(events):
                self.last_event_ms = events[-1]["t_ms"] if events else self.last_event_ms
                self.on_report(self, message)
            case Stopped():
                self.stopped = message

    def _mourn(self, reason: str) -> None:
        if not self.doomed:
            raise TargetError(self.process.post_mortem(self.name))
        self.gone = True


class Fleet:
    def __init__(self, loop: Loop, cleanup: ExitStack) -> None:
        """`cleanup` ends the processes."""
        self._loop, self._cleanup = loop, cleanup
        self.pools: dict[str, list[Member]] = {}

    @property
    def _members(self) -> list[Member]:
        return [member for members in self.pools.values() for member in members]

    def start(self, spec: ReplaySpec, on_report: Callable[[Member, Report], None]) -> None:
        """Start every worker, and when all are ready, the clock."""
        terms = None
        if isinstance(spec.topology, Disaggregated):
            in_turn = spec.topology.rendezvous_first is not None
            terms = HandoffTerms(TransferCost.of(spec), spec.topology.handoff_session_timeout_ms, in_turn)
        # A fault can end a request behind its decode worker's back, so the journal must count the tokens.
        capture = spec.capture.model_copy(update={"tokens": True}) if spec.faults else spec.capture
        for pool in spec.pools:
            shows_cache = placement_policy(spec, pool, Policies()).observes_kv
            setup = partial(Setup, pool, capture=capture, terms=terms, shows_cache=shows_cache)
            self.pools[pool.name] = [
                Member(self._loop, self._spawn(), setup(number), on_report)
                for number in range(pool.workers.initial_workers)
            ]
        self._wait_until_ready(self._members)
        self._loop.origin_ns, self._loop.lateness_ms = time.monotonic_ns(), 0.0
        for member in self._members:
            member.channel.send(Start(self._loop.origin_ns))

    def replace(self, old: Member) -> float:
        """Kill a worker, hear its last reports, and put an empty one in its place. Gives the time of death."""
        new = Member(self._loop, self._spawn(), old.setup, old.on_report)
        self._wait_until_ready([new])
        new.channel.send(Start(self._loop.origin_ns))
        self.pools[old.setup.pool.name][old.setup.worker_id] = new
        old.doomed, killed_ms = True, self._loop.now()
        old.process.end()
        if self._wait_for([old], lambda member: member.gone, None):
            raise TargetError(f"the live {old.name} could not be killed")
        old.process.close()
        return max(killed_ms, old.last_event_ms)

    def stop(self, timeout_s: float | None) -> list[str]:
        """Collect what the workers have not reported yet. Gives the names of those that do not answer."""
        for member in self._members:
            member.channel.send(Stop())
        return [member.name for member in self._wait_for(self._members, lambda member: member.stopped, timeout_s)]

    @property
    def finals(self) -> list[Event]:
        return [event for member in self._members if member.stopped for event in member.stopped.finals]

    @property
    def lateness_ms(self) -> float:
        """The worst of any process, ours too."""
        return max([self._loop.lateness_ms, *(m.stopped.lateness_ms for m in self._members if m.stopped)])

    def _spawn(self) -> WorkerProcess:
        process = WorkerProcess()
        self._cleanup.callback(process.close)
        return process

    def _wait_until_ready(self, members: list[Member]) -> None:
        if silent := self._wait_for(members, lambda member: member.ready, None):
            raise TargetError(f"the live {silent[0].name} did not start")

    def _wait_for(
        self, members: list[Member], answer: Callable[[Member], object], timeout_s: float | None
    ) -> list[Member]:
        watchdog = Watchdog(self._loop, timeout_s)
        while (silent := [member for member in members if not answer(member)]) and not watchdog.expired():
            self._loop.turn(LOOK_EVERY_MS)
        return silent
