"""The frontend of a run without a coordinator: an aggregated one, or one of the real engines' handoffs.

It gives a request to the source and, in the rule set's order, to the destination, and aborts it on both when it ends
early. It also stands for the link, as the one process that sees every transfer, and injects the faults.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from harness.engine.polling import Message
from harness.events.log import Event
from harness.handoff.faults import ENDINGS, Ending, FaultPlan, worker_died
from harness.handoff.links import Links
from harness.handoff.transfer import TransferCost
from harness.replayer.agenda import Agenda, Step
from harness.spec.faults import Kill, StopFault
from harness.spec.replay import PoolName
from harness.targets.live.control import Job, Mail, Peer, Report
from harness.targets.live.fleet import Fleet, WorkerHandle
from harness.targets.live.frontend import Frontend
from harness.targets.live.io_loop import IoLoop
from harness.targets.live.journal import InFlightRequest
from harness.targets.live.pace import Lockstep, Pace
from harness.targets.live.router import Router
from harness.workload.prompts import Route, to_path
from harness.workload.request import Request, Scenario

_OTHER_POOL: Final[dict[str, PoolName]] = {"prefill": "decode", "decode": "prefill"}
_LAST_STEPS: Final = ("source_released", "source_canceled", "destination_activated", "destination_canceled")


@dataclass(slots=True, eq=False)
class _Flight(InFlightRequest):
    early_mail: list[tuple[PoolName, Mail]] = field(default_factory=list)
    """For a pool that has not chosen its worker yet."""
    lease_ms: float = 0.0
    output_length: int = 0
    """The tokens that the client has, in lockstep."""
    is_held: bool = False
    has_begun_transfer: bool = False
    is_activated: bool = False
    is_broken: bool = False
    transferred_ms: float | None = None

    def was_transferred(self, by_ms: float) -> bool:
        return self.transferred_ms is not None and self.transferred_ms <= by_ms


class Proxy(Frontend):
    def __init__(self, scenario: Scenario, loop: IoLoop, fleet: Fleet, timeout_s: float | None) -> None:
        super().__init__(scenario, loop, fleet, timeout_s)
        spec, recorder = scenario.spec, self._recorder
        self._pace = (Lockstep if self._lockstep else Pace)(loop, fleet, self._watchdog, self._limit_ms)
        self._agenda = Agenda()
        self._destination_first = spec.pools[0].rank.rule_set.handoff == "destination_first"
        self._cost = TransferCost.of(spec)
        self._links = Links(self._at, self._agenda.withdraw)
        self._plan = FaultPlan(spec.faults, lambda fault: recorder.fault(loop.now(), fault))
        self._pools = {pool.name: pool for pool in spec.pools}
        self._routers: dict[PoolName, Router[_Flight]] = {
            name: Router(spec, pool, loop, recorder, partial(self._give, name), self._refuse, self._lockstep)
            for name, pool in self._pools.items()
        }
        self._flights: dict[str, _Flight] = {}
        self._open: dict[str, _Flight] = {}
        recorder.on_event = self._on_logged

    @property
    def _unfinished(self) -> Collection[str]:
        return self._open

    def _serve(self) -> str | None:
        pace, agenda = self._pace, self._agenda
        while self._loop.now() <= self._limit_ms:
            if not self._open:
                self._watchdog.progress()
            agenda.run_due(pace.now())
            pace.proceed(in_pass=True)
            self._release_due()
            agenda.run_due(pace.now())
            pace.proceed(in_pass=False)
            arrival_ms = self._releaser.next_ms
            if not self._open and not self._releaser.exhausted and arrival_ms > self._limit_ms:
                break
            if not pace.wait(min(agenda.next_ms, arrival_ms), in_flight=bool(self._open) or self._releaser.exhausted):
                return "every worker rests, and nothing is on its way to one" if self._open else None
            if self._watchdog.expired():
                return self._no_progress()
        return None

    def _release_due(self) -> None:
        if not self._lockstep:
            super()._release_due()
        while self._lockstep and self._release(self._pace.now()):
            pass

    def _at(self, time_ms: float, step: Step, key: Hashable = None) -> None:
        self._agenda.add(time_ms, step, key)
        # Heartbeats, which take no time, could go on for ever.
        if (wait_ms := time_ms - self._pace.now()) > 0:
            self._watchdog.progress(self._loop.now() + wait_ms)

    # Requests

    def _send(self, request: Request, route: Route) -> None:
        halves = 0 if "agg" in self._pools else 2
        flight = self._flights[request.id] = self._open[request.id] = _Flight(request, halves, route=route)
        if halves and self._destination_first:
            self._place(flight, "decode")
        self._place(flight, self._spec.pools[0].name)

    def _place(self, flight: _Flight, pool: PoolName) -> None:
        if flight.terminal is None:
            self._routers[pool].place(flight)

    def _refuse(self, flight: _Flight, reason: str) -> None:
        self._stop(flight, Ending("rejected", reason))

    def _give(self, pool: PoolName, flight: _Flight) -> None:
        request, settings, scheduler = flight.request, self._pools[pool], flight.chosen[pool]
        number, rank = divmod(scheduler, settings.role.dp_size)
        worker = flight.workers[pool] = self._fleet.pools[pool][number]
        is_source = pool == "prefill"
        job = Job(
            request.id,
            rank,
            request.input_length,
            min(request.output_length, 1) if is_source else request.output_length,
            to_path(flight.route, settings.rank.block_tokens),
            bool(request.output_token_ids),
            max_tokens=None if is_source else request.max_tokens,
            ignore_eos=self._spec.ignore_eos if request.ignore_eos is None else request.ignore_eos,
            priority=request.priority,
            lease_ms=flight.lease_ms,
            route=flight.route,
        )
        if pool == "decode":
            self._recorder.add(self._loop.now(), "destination_accepted", request.id, pool=pool, worker=scheduler)
        if other := flight.workers.get(_OTHER_POOL.get(pool, "")):
            for one, peer in (worker, other), (other, worker):
                if peer.ready and peer.ready.port:
                    one.channel.send(Peer(request.id, peer.ready.port))
        worker.channel.send(job)
        for receiver, mail in flight.early_mail:
            if receiver == pool:
                worker.channel.send(mail)

    def _stop(self, flight: _Flight, ending: Ending, only: str | None = None) -> None:
        """End a request at the frontend."""
        event = {"t_ms": self._loop.now(), "kind": "terminal", "request": flight.request.id}
        self._end(flight, event | {"status": ending.status, "output_length": 0, "reason": ending.reason}, only)

    def _end(self, flight: _Flight, terminal: Event, only: str | None = None) -> None:
        """The first end stands. An early one aborts the request in every pool, or `only` in one."""
        if flight.terminal is not None:
            return
        request, completed = flight.request, terminal["status"] == "completed"
        if self._lockstep and not completed:
            terminal["output_length"] = flight.output_length
        flight.terminal = terminal
        self._log(terminal)
        self._watchdog.progress()
        self._last_end_ms = terminal["t_ms"]
        self._releaser.ended(
            request, self._pace.time_of(terminal["t_ms"]), terminal["status"], terminal["output_length"]
        )
        for router in self._routers.values():
            router.withdraw(request.id)
        self._routers[self._spec.pools[-1].name].left(request.id)
        for pool in () if completed else self._pools:
            if pool not in flight.workers:
                self._close_side(flight, pool, self._loop.now())
            elif only in (None, pool):
                self._tell(flight, pool, "abort")
        self._forget_if_over(flight)

    def _close_side(self, flight: _Flight, pool: PoolName, time_ms: float) -> None:
        """Note that a side has no more part in the handoff, though a destination may go on decoding."""
        if not flight.open_halves or pool in flight.closed:
            return
        flight.closed.add(pool)
        flight.open_halves -= 1
        flight.closed_ms = max(flight.closed_ms, time_ms)
        if not flight.open_halves:
            outcome = "success" if flight.is_activated else "canceled"
            self._recorder.add(flight.closed_ms, "handoff_completed", flight.request.id, outcome=outcome)
            self._routers["prefill"].left(flight.request.id)
            self._forget_if_over(flight)

    def _forget_if_over(self, flight: _Flight) -> None:
        if flight.terminal is not None and not flight.open_halves:
            self._open.pop(flight.request.id, None)

    # Reports

    def _take_report(self, worker: WorkerHandle, report: Report) -> None:
        pool = worker.setup.pool.name
        if report.busy_until_ms is not None:
            self._watchdog.progress(report.busy_until_ms)
        for event in report.events:
            if event["kind"] == "source_canceled" and self._flights[event["request"]].was_transferred(event["t_ms"]):
                event["kind"] = "source_released"
        self._routers[pool].hear(worker.setup.worker_id, report)
        for event in report.events:
            if "request" in event:
                self._take_event(self._flights[event["request"]], pool, event)
            else:
                self._log(event)
        for mail in report.notices:
            if isinstance(mail, Mail) and mail.message == "kv":
                self._hand_over(self._flights[mail.request], "decode", mail)
            elif isinstance(mail, Mail):
                self._carry(self._flights[mail.request], _OTHER_POOL[pool], mail)

    def _take_event(self, flight: _Flight, pool: PoolName, event: Event) -> None:
        kind = event["kind"]
        if kind == "terminal":
            if pool != "agg" and event["status"] != "completed" and not flight.is_activated:
                # Until the proxy hears of it, the other pool's router may still place the request.
                event["t_ms"] = self._loop.now()
            self._end(flight, event)
        elif kind in ("first_token", "token"):
            # Those that follow the request's end reach no client.
            if flight.terminal is None:
                flight.output_length += kind == "token"
                if kind == "first_token" or self._spec.capture.tokens:
                    self._log(event)
        elif kind == "transfer_started":
            self._start_transfer(flight, event)
        elif kind == "destination_activated" or kind not in _LAST_STEPS or pool not in flight.closed:
            self._log(event)
            flight.is_held |= kind == "source_held"
            flight.is_activated |= kind == "destination_activated"
            if kind == "destination_canceled":
                self._stop_transfer(flight)
                if flight.has_begun_transfer:
                    self._refuse_kv(flight)
            # A destination that is admitted without having been activated computes the prompt itself.
            if kind in _LAST_STEPS or (kind, pool) == ("admitted", "decode"):
                self._close_side(flight, pool, event["t_ms"])

    def _log(self, event: Event) -> None:
        self._recorder.events.append(event)
        self._on_logged(event)

    # Mail

    def _carry(self, flight: _Flight, pool: PoolName, mail: Mail) -> None:
        copies, delay_ms = self._plan.at_message(mail.request, mail.message)
        step = partial(self._hand_over, flight, pool, mail)
        for _ in range(copies):
            self._at(self._pace.now() + (delay_ms or 0.0), step)

    def _tell(self, flight: _Flight, pool: PoolName, message: Message) -> None:
        self._hand_over(flight, pool, Mail(flight.request.id, message))

    def _hand_over(self, flight: _Flight, pool: PoolName, mail: Mail) -> None:
        if mail.message == "reserve":
            flight.lease_ms = mail.lease_ms
            self._place(flight, pool)
        elif pool not in flight.workers:
            flight.early_mail.append((pool, mail))
        elif not flight.workers[pool].gone:
            flight.workers[pool].channel.send(mail)

    # The link

    def _start_transfer(self, flight: _Flight, started: Event) -> None:
        duration_ms = started["duration_ms"] = self._cost.duration_ms(started["tokens"])
        flight.has_begun_transfer = True
        self._log(started)
        if flight.is_broken or "decode" in flight.closed:
            self._refuse_kv(flight)
            return
        now, delay_ms = self._pace.now(), self._plan.at_message(flight.request.id, "kv").delay_ms or 0.0
        if self._cost.loads_links(started["tokens"]):
            source, destination = (flight.workers[pool].setup.worker_id for pool in ("prefill", "decode"))
            on_end = partial(self._end_transfer_after, flight, delay_ms)
            self._links.start(flight, source, destination, duration_ms, now, on_end)
        else:
            self._at(now + (duration_ms + delay_ms), partial(self._end_transfer, flight), flight)

    def _end_transfer_after(self, flight: _Flight, delay_ms: float) -> None:
        if delay_ms:
            self._at(self._pace.now() + delay_ms, partial(self._end_transfer, flight), flight)
        else:
            self._end_transfer(flight)

    def _stop_transfer(self, flight: _Flight) -> None:
        self._links.stop(flight, self._pace.now())
        self._agenda.withdraw(flight)

    def _refuse_kv(self, flight: _Flight) -> None:
        """A source that sends by itself finds that its destination has gone, even if it was never told."""
        if self._destination_first:
            self._break_link(flight)

    def _end_transfer(self, flight: _Flight) -> None:
        flight.transferred_ms = self._loop.now()
        self._recorder.add(flight.transferred_ms, "transfer_completed", flight.request.id)
        self._tell(flight, "prefill", "kv")
        self._pace.settle()
        self._carry(flight, "prefill", Mail(flight.request.id, "transfer_completed"))

    def _break_link(self, flight: _Flight) -> None:
        if flight.transferred_ms is None and not flight.is_broken:
            flight.is_broken = True
            self._stop_transfer(flight)
            self._tell(flight, "prefill", "failed")
            self._tell(flight, "decode", "failed")

    # Faults

    def _on_logged(self, event: Event) -> None:
        if not self._lockstep:
            return
        self._pace.date(event)
        request = event.get("request", "")
        for fault in self._plan.armed_by(request, event["kind"]):
            self._at(self._pace.now() + fault.delay_ms, partial(self._inject, fault), fault)
        for pending in self._plan.disarm(request) if event["kind"] == "terminal" else ():
            self._agenda.withdraw(pending)

    def _inject(self, fault: StopFault | Kill) -> None:
        flight = self._flights[fault.request]
        if isinstance(fault, Kill):
            if worker := flight.workers.get(fault.pool):
                self._plan.fire(fault)
                self._kill(self._fleet.pools[fault.pool][worker.setup.worker_id])
        elif fault.kind == "cancel":
            self._plan.fire(fault)
            self._stop(flight, ENDINGS["cancel"], fault.pool)
        elif flight.transferred_ms is None:
            self._plan.fire(fault)
            self._break_link(flight)

    def _kill(self, worker: WorkerHandle) -> None:
        pool, number, ranks = worker.setup.pool.name, worker.setup.worker_id, worker.setup.pool.role.dp_size
        self._pace.settle()
        died_ms, router = self._fleet.replace(worker), self._routers[pool]
        for rank in range(number * ranks, (number + 1) * ranks):
            self._log({"t_ms": died_ms, "kind": "worker_lost", "pool": pool, "worker": rank})
        router.policy.worker_removed(number)
        router.policy.worker_ready(number)
        for flight in [flight for flight in self._open.values() if flight.workers.get(pool) is worker]:
            # Once the source has answered, only the link can tell that it is gone.
            if pool != "prefill" or not flight.is_held:
                self._stop(flight, worker_died(pool, number))
            if pool != "agg":
                self._break_link(flight)
                self._close_side(flight, pool, self._loop.now())
        router.topology_settled()
        self._watchdog.progress()
