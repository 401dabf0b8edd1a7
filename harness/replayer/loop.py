"""The virtual clock: what both topologies share.

An instant is processed in rounds, until nothing is due any more. Events that end at the same time are taken in the
order in which they were created, or under some rules by kind and number. A pass that a fast-forward skips has no event,
so an event's place is spelled out in a way that such a pass can claim afterwards: its start time, the round, and its
worker's turn in that round.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from typing import Any, Final, TypeVar

from harness.engine.batch import Pass, Unblocked
from harness.engine.core import EngineCore
from harness.engine.polling import PollingCore
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import KvEvent, Path, Sequence, Status
from harness.handoff.faults import Ending
from harness.replayer.agenda import Agenda
from harness.replayer.header import time_limit
from harness.replayer.placer import Placer
from harness.replayer.pool import Pool
from harness.replayer.recorder import Recorder
from harness.replayer.scaler import Scaler, Startup
from harness.replayer.worker import Worker
from harness.report.distributions import TokenGaps
from harness.report.result import Record, deadlock_warning
from harness.routing.guard import Guard
from harness.routing.kv_router import KvRouter
from harness.routing.policies import Policies, placement_policy, scaling_policy
from harness.workload.prompts import PromptTree, Route
from harness.workload.release import release_of
from harness.workload.request import Request, Scenario

Progress = Callable[[int, int], None]
"""Told now and then how many requests have ended, and of how many."""

Subject = TypeVar("Subject")

BEFORE_PASSES: Final = -1
"""The turn of whatever happens in a round before any pass starts."""

_AFTER_PASSES: Final = 1 << 60

_PASSES: Final = 0.0
_STARTUPS: Final = 1.0
TRANSFERS: Final = 2.0
"""If ties go by kind, these stand in the place of an event's start, and its subject's number in that of the turn."""

_PROGRESS_EVERY: Final = 256
_FORGET_EVERY = 1024
_MOST_IDLE_TICKS = 10_000
"""Ticks in a row, with nothing else to come, after which requests that have no worker are given up."""


class _Event:
    """The end of something that is under way: a worker's pass, or whatever a topology schedules."""

    __slots__ = ("end", "round", "serial", "start", "subject", "turn")

    def __init__(self, subject: Any, end: float, start: float, round_: int, turn: int, serial: int) -> None:
        self.subject = subject
        self.end, self.start, self.round, self.turn, self.serial = end, start, round_, turn, serial

    def __lt__(self, other: "_Event") -> bool:
        if self.end != other.end:
            return self.end < other.end
        if self.start != other.start:
            return self.start < other.start
        if self.round != other.round:
            return self.round < other.round
        return self.turn < other.turn or (self.turn == other.turn and self.serial < other.serial)


def _order_of(worker: Worker) -> int:
    return worker.order


class Loop(ABC):
    def __init__(
        self, scenario: Scenario, policies: Policies, recorder: Recorder | None, progress: Progress | None
    ) -> None:
        spec = scenario.spec
        detailed = recorder is not None and (spec.capture.tokens or spec.capture.blocks)
        self._scaling = scaling_policy(spec, policies)
        placements = [placement_policy(spec, pool, policies) for pool in spec.pools]
        watched = any(isinstance(policy, Guard) and policy.needs_every_pass for policy in placements)
        # A skipped pass shows its changes to the cache only later, so a lag would start too late.
        watched = watched or any(isinstance(policy, KvRouter) and policy.lag_ms for policy in placements)
        per_token = detailed or watched or bool(spec.faults)
        detail = ReportOptions(per_token, detailed and spec.capture.blocks, self._scaling is not None)
        self._may_skip_quietly = (
            detailed and not (watched or spec.faults) and self._scaling is None and spec.max_sim_time_ms is None
        )
        self.token_gaps = TokenGaps()
        self.pools = [Pool(pool, at, detail, placements[at], self.token_gaps) for at, pool in enumerate(spec.pools)]
        self.records: list[Record] = []
        self.keeps_records = True
        """If not, `records` loses those that came before the oldest open one."""
        self.arrivals = 0
        self.warnings: list[str] = []
        self.now = 0.0
        self.was_cut = False
        self.scaler: Scaler | None = None

        self._recorder = recorder
        self._progress = progress
        self._request_count = len(scenario.requests)
        self._ended = 0
        self._oldest_open = 0
        """All records before this one have ended."""
        self._limit = inf if spec.max_sim_time_ms is None else spec.max_sim_time_ms
        self._releaser = release_of(scenario)
        self._prompts = PromptTree(scenario)
        self._workers = {worker.order: worker for pool in self.pools for worker in pool.workers.values()}
        self._queue: list[_Event] = []
        self._scheduled: dict[Any, _Event] = {}
        """Each subject's event. Any other in the queue has been withdrawn."""
        self._serial = 0
        self._fast_forward_starts: dict[Worker, tuple[float, int]] = {}
        self._woken: set[int] = set()
        """Idle workers that may be able to start a pass."""
        self._tasks: deque[Any] = deque()
        """What a topology must still do in this instant."""
        self._alarm_ms = inf
        """When a topology wants to be woken. Unlike an event, this does not put off the breaking of deadlocks."""
        self._agenda = Agenda()
        self._ignore_eos = spec.ignore_eos
        self._polls = spec.pools[0].rank.rule_set.polls
        self._ties_by_kind = spec.pools[0].rank.rule_set.ties_by_kind
        self._placers: list[Placer[Any]] = []
        self._idle_ticks = 0
        self._round = 0
        self._turn = BEFORE_PASSES

    def run(self) -> None:
        releaser = self._releaser
        if self._scaling is not None:
            self.scaler = Scaler(self._scaling, self._placers, self._workers, self._recorder)
        while True:
            self._turn = BEFORE_PASSES
            if self.scaler:
                self._queue_startups(self.scaler)
            self._before_passes()
            if self._woken:
                self._start_passes()
            upcoming = self._next_event_ms()
            if releaser.next_ms < upcoming:
                upcoming = releaser.next_ms
            if self._agenda.next_ms < upcoming:
                upcoming = self._agenda.next_ms
            if (
                (self.scaler and self._scale(self.scaler, upcoming))
                or upcoming <= self.now
                or self._tasks
                or (upcoming == inf and self._break_deadlocks())
            ):
                self._round += 1
                continue
            if self._alarm_ms < upcoming:
                upcoming = self._alarm_ms
            if upcoming <= self.now:
                self._round += 1
            elif upcoming == inf:
                self._finish()
                return
            elif upcoming > self._limit:
                self._stop_at_limit()
                return
            else:
                self.now, self._round = upcoming, 0

    @abstractmethod
    def _before_passes(self) -> None:
        """The first part of a round: deliver what is due, and let requests arrive."""

    @abstractmethod
    def _deliver(self, worker: Worker) -> None:
        """End the worker's pass."""

    def _on_empty_pass(self, worker: Worker) -> bool:
        """The worker has work but could do nothing. True if it should try again at once."""
        return False

    def _sequence_ended(self, sequence: Sequence, worker: Worker) -> None:
        """Act on the `status` that a scheduler has given a sequence."""
        raise NotImplementedError

    # Scaling

    def _queue_startups(self, scaler: Scaler) -> None:
        """They enter the queue only when they are due, so as not to prolong a run or a deadlock."""
        startups = scaler.take_startups(self.now)
        for startup in startups:
            if self._ties_by_kind:
                order = startup.placer.pool.order_of(startup.worker)
                self.schedule_event(startup, self.now, _STARTUPS, 0, order)
            else:
                self.schedule_event(startup, self.now, startup.decided_ms, startup.decided_round, _AFTER_PASSES)
        # A pass that ends behind one of them waits for the next round, so it must stand in the queue too.
        for worker in self._workers.values() if startups else ():
            if worker.fast_forwarding and worker.last_skipped_end(self.now) == self.now:
                self._cut_fast_forward(worker)

    def _finish_starting(self, scaler: Scaler) -> None:
        while startup := self._take_due(Startup):
            scaler.finish_starting(startup, self.now)

    def _scale(self, scaler: Scaler, upcoming: float) -> bool:
        """The last part of a round. True if a tick took place, whose decision may have made more possible."""
        scaler.remove_drained(self.now)
        if upcoming == inf and self._ended == self.arrivals and not self._tasks:
            self._alarm_ms = inf
            return False
        if (tick_ms := scaler.tick_ms) is None:
            # The policy is first asked when time 0 has run all its rounds. Later ticks take the end of any round.
            if upcoming <= self.now or self._tasks:
                return False
            tick_ms = scaler.begin()
        self._alarm_ms = min(tick_ms, scaler.ready_ms)
        if tick_ms > self.now or (self._queue and self._queue[0].end <= self.now):
            return False
        self._turn = _AFTER_PASSES
        for worker in self._workers.values():
            if worker.fast_forwarding:
                self._settle(worker)
        scaler.tick(self.now, self._round)
        self._idle_ticks = self._idle_ticks + 1 if upcoming == inf else 0
        if self._idle_ticks >= _MOST_IDLE_TICKS:
            scaler.tick_ms = inf
        return True

    # The event queue

    def schedule_event(self, subject: Any, end: float, start: float, round_: int, turn: int) -> None:
        self._serial += 1
        event = self._scheduled[subject] = _Event(subject, end, start, round_, turn, self._serial)
        heappush(self._queue, event)

    def _next_event_ms(self) -> float:
        queue = self._queue
        while queue:
            if self._scheduled.get(queue[0].subject) is queue[0]:
                return queue[0].end
            heappop(queue)
        return inf

    def _take_due(self, kind: type[Subject]) -> Subject | None:
        """The subject of the front event, if it is due and of this kind."""
        queue, scheduled = self._queue, self._scheduled
        while queue and (event := queue[0]).end == self.now:
            subject = event.subject
            if scheduled.get(subject) is not event:
                heappop(queue)
            elif type(subject) is kind:
                heappop(queue)
                del scheduled[subject]
                return subject
            else:
                break
        return None

    def _workers_due(self) -> list[Worker]:
        """Take all the workers whose passes end now, by their order."""
        workers = []
        while worker := self._take_due(Worker):
            workers.append(worker)
        if len(workers) > 1:
            workers.sort(key=_order_of)
        return workers

    # Passes

    def _wake(self, worker: Worker) -> None:
        if not worker.results and not worker.fast_forwarding:
            self._woken.add(worker.order)

    def _start_passes(self) -> None:
        woken = self._woken
        while woken:
            if len(woken) == 1:
                self._take_turn(woken.pop())
            else:
                for order in sorted(woken):
                    self._take_turn(order)

    def _take_turn(self, order: int) -> None:
        self._turn = order
        self._run_worker(self._workers[order])
        if self._woken:
            self._woken.discard(order)

    def _run_worker(self, worker: Worker) -> None:
        now, recorder = self.now, self._recorder
        quietly = self._may_skip_quietly and recorder is not None and recorder.is_streaming
        while busy := worker.busy():
            if not worker.start(busy, now, quietly):
                if self._on_empty_pass(worker):
                    continue
                return
            if quietly and recorder and worker.fast_forwarding:
                recorder.skipping[worker.order] = now
            for rank, result in worker.results:
                self._pass_started(rank, result)
            if worker.end > now:
                self._schedule_pass_end(worker, now, self._round)
                return
            self._deliver(worker)

    def _schedule_pass_end(self, worker: Worker, start: float, round_: int) -> None:
        if worker.fast_forwarding and worker.planned - worker.passes > 1:
            self._fast_forward_starts[worker] = (start, round_)
            start, round_ = worker.timeline.at(worker.planned - 2), 0
        if self._ties_by_kind:
            start, round_ = _PASSES, 0
        self.schedule_event(worker, worker.end, start, round_, worker.order)

    def _cut_fast_forward(self, worker: Worker) -> bool:
        """Shorten a fast-forward so that the worker notices what happens now. False if it was about to end anyway."""
        # Once the worker's turn in this instant has gone by, a pass that ended now has been followed by the next.
        if not worker.cut(self.now, strictly_after=self._round > 0 or self._turn > worker.order):
            return False
        start, round_ = self._fast_forward_starts[worker]
        self._schedule_pass_end(worker, start, round_)
        return True

    def _interrupt(self, worker: Worker) -> None:
        """Cut a fast-forward; if one of its passes ends just now, the worker is free."""
        if self._cut_fast_forward(worker) and worker.end == self.now:
            del self._scheduled[worker]
            self._deliver(worker)

    def _settle(self, worker: Worker) -> None:
        """Bring a fast-forwarding worker up to its last finished pass, before its state is read."""
        if not self._round and self._turn < worker.order and worker.last_skipped_end(self.now) == self.now:
            # The next pass has yet to start, and could take in what comes now.
            self._interrupt(worker)
        elif results := worker.settle(self.now):
            self._fast_forward_starts[worker] = (worker.timeline.at(worker.passes - 1), 0)
            if self.scaler:
                self.scaler.pass_ended(worker, results)
            for rank, result in results:
                self._show_kv(rank, result.kv)

    def _finish_pass(self, worker: Worker) -> list[tuple[EngineCore, Pass]]:
        if worker.fast_forwarding and self._may_skip_quietly and self._recorder:
            return self._finish_quiet_passes(worker, self._recorder)
        results = worker.finish()
        if self.scaler and any(result.load for _, result in results):
            self.scaler.pass_ended(worker, results)
        return results

    def _finish_quiet_passes(self, worker: Worker, recorder: Recorder) -> list[tuple[EngineCore, Pass]]:
        members = [(rank, rank.fast_forward.running.steady.copy()) for rank in worker.fast_forwarding]
        results = worker.finish()
        times = [worker.timeline.at(tick) for tick in range(worker.first_pass, worker.passes)]
        for rank, sequences in members:
            rank.fast_forward.running.unbatch()
            recorder.skipped_tokens(times, rank, sequences)
        del recorder.skipping[worker.order]
        return results

    def replace_worker(self, pool: Pool, worker: Worker) -> None:
        """Put an empty worker in the place of one that has died."""
        if self._recorder:
            for rank in worker.ranks:
                self._recorder.worker_lost(self.now, rank)
        self._workers[worker.order] = pool.replace(worker)
        self._scheduled.pop(worker, None)

    def _sequence_of(self, request: Request, route: Route, path: Path, owner: object) -> Sequence:
        prompt, shared = request.input_length, bool(request.output_token_ids)
        sequence = Sequence(request.id, prompt, request.output_length, path, shared, owner)
        if self._polls:
            max_tokens, ignore_eos = request.max_tokens, request.ignore_eos
            if max_tokens:
                sequence.max_length = prompt + max_tokens
            sequence.ignore_eos = self._ignore_eos if ignore_eos is None else ignore_eos
            sequence.priority, sequence.route = request.priority, route
        return sequence

    def _open_record(self, request: Request) -> Record:
        record = Record(request, self.now)
        self.records.append(record)
        self.arrivals += 1
        if not self.keeps_records and not self.arrivals % _FORGET_EVERY:
            del self.records[: self._find_oldest_open()]
            self._oldest_open = 0
        if self.scaler:
            self.scaler.traffic.arrivals += 1
        return record

    def _show_kv(self, rank: EngineCore, events: list[KvEvent]) -> None:
        """Let the placement policy see changes to a cache."""
        pool = self.pools[1 if rank.role == "decode" else 0]
        if events and pool.observes_kv:
            pool.show_kv(rank, events, self.now)

    def _pass_started(self, rank: EngineCore, result: Pass) -> None:
        chosen = result.chosen
        for sequence, reused in chosen.admitted:
            self._record_of(sequence).admissions += ((rank.role, self.now, reused),)
        for sequence in chosen.preempted:
            self._record_of(sequence).preemptions += 1
        if chosen.unblocked:
            self._warn_of_deadlock(rank, chosen.unblocked)
        if self._recorder:
            self._recorder.pass_started(self.now, rank, result)
        if (chosen.finished or chosen.refused) and isinstance(rank, PollingCore):
            pool = self.pools[rank.role == "decode"]
            for sequence in chosen.finished + chosen.refused:
                if sequence.status == "completed" and sequence.generated:
                    self._give_only_token(rank, sequence)
                self._sequence_ended(sequence, pool.workers[rank.id // pool.dp_size])

    def _give_only_token(self, rank: EngineCore, sequence: Sequence) -> None:
        """Pass on the token that the source made, which no pass of this worker delivers."""
        record = self._record_of(sequence)
        if record.status is None:
            record.output_length = 1
            record.first_token_ms = record.last_token_ms = self.now
            if self._recorder:
                self._recorder.only_token(self.now, rank, sequence)

    @abstractmethod
    def _record_of(self, sequence: Sequence) -> Record: ...

    # Ends

    def end_request(self, record: Record, status: Status, reason: str | None) -> None:
        """The first end of a request stands."""
        if record.status is not None:
            return
        record.status, record.reason, record.terminal_ms = status, reason, self.now
        if self._recorder:
            self._recorder.terminal(self.now, record.request.id, status, record.output_length, reason)
        self._releaser.ended(record.request, self.now, status, record.output_length)
        self._ended += 1
        if self.scaler:
            self.scaler.ended(record)
        if self._progress and not self._ended % _PROGRESS_EVERY:
            self._progress(self._ended, self._request_count)

    def _end_with_tokens(self, record: Record, sequence: Sequence, worker: Worker, status: Status) -> None:
        if sequence.first_tick >= 0 and record.status is None:
            timeline, spans = worker.timeline, sequence.spans
            record.output_length = sequence.generated
            timeline.give_tokens(record, spans)
            if status == "completed":
                timeline.count_gaps(spans)
            if timeline.is_long(worker.passes):
                timeline.drop_before(self.records[self._find_oldest_open()].arrival_ms, worker.passes)
        self.end_request(record, status, sequence.reason)

    def _find_oldest_open(self) -> int:
        """The position of the first record that has not ended, of which there must be one."""
        while self.records[self._oldest_open].status is not None:
            self._oldest_open += 1
        return self._oldest_open

    def stop_with_delivered(self, record: Record, sequence: Sequence, worker: Worker | None, ending: Ending) -> None:
        """End a request with the tokens that have reached the client; those of a pass under way never will."""
        spans = sequence.spans
        if record.status is None and worker is not None:
            pairs = ((first, min(end, worker.passes)) for first, end in zip(spans[::2], spans[1::2], strict=True))
            delivered = [(first, end) for first, end in pairs if first < end]
            if delivered:
                record.output_length = sum(end - first for first, end in delivered)
                worker.timeline.give_tokens(record, [edge for span in delivered for edge in span])
        self.end_request(record, ending.status, ending.reason)

    def _unblock(self, worker: Worker) -> bool:
        changed = False
        for rank in worker.ranks:
            if unblocked := rank.break_deadlock():
                changed = True
                if unblocked.is_news:
                    self._warn_of_deadlock(rank, unblocked)
                    if self._recorder:
                        self._recorder.unblocked(self.now, rank, unblocked)
        return changed

    def _break_deadlocks(self) -> bool:
        """Only when nothing else can happen: until then an arrival might free the worker, as it would in Dynamo."""
        self._woken.update(order for order, worker in self._workers.items() if self._unblock(worker))
        return bool(self._woken) or (self._alarm_ms == inf and any(p.refuse_the_rest() for p in self._placers))

    def _warn_of_deadlock(self, rank: EngineCore, unblocked: Unblocked) -> None:
        holder = unblocked.holder.id if unblocked.holder else None
        self.warnings.append(deadlock_warning(rank.role, rank.id, self.now, unblocked.blocked.id, holder))

    def _stop_at_limit(self) -> None:
        self.was_cut = True
        self.now = max([self.now, *(worker.last_skipped_end(self._limit) for worker in self._workers.values())])
        # The router's snapshot must not depend on how far a worker had fast-forwarded.
        for worker in self.pools[0].workers.values():
            if worker.fast_forwarding and self.pools[0].observes_kv:
                for rank, result in worker.settle(self.now):
                    self._show_kv(rank, result.kv)
        if self._recorder:
            self._recorder.events.append(time_limit(self._limit, self.now))

    def _finish(self) -> None:
        stuck = [record.request.id for record in self.records if record.status is None]
        if stuck:
            raise AssertionError(f"the replay ran out of events with {stuck[:10]} unfinished; please report this")
        if self._recorder:
            for worker in self._workers.values():
                for rank in worker.ranks:
                    self._recorder.worker_final(self.now, rank)
