"""The base of the real engines' rule sets, and the loop that runs them.

Dynamo's mock is told what to do by a coordinator, and does it at once. A real engine polls. Whatever reaches it
(requests, aborts, the messages of a handoff) waits until its loop next looks, and it talks to the other side of a
handoff by itself. So the calls that give it something return nothing, and all that it does comes out of a *turn*:

1. `schedule` chooses a batch, which may be empty, and the batch joins a queue.
2. The oldest batch in the queue runs. An empty one takes no time.
3. `update_from_output` delivers that batch, and `poll` then takes in the news of transfers.

Under asynchronous scheduling (SGLang's overlap) the queue starts with one empty batch in it, so each batch is chosen
when the one before it starts. A real engine turns for ever. Ours rests after two turns in which nothing happened.

To be fast-forwarded, a scheduler keeps nothing that a plain decode step changes outside a sequence's `num_tokens`,
`num_computed_tokens`, `blocks` and `spans`, or else brings it up to date in its `Forecast.skipped`.
"""

from math import inf
from typing import Final, Literal

from harness.engine.batch import Batch, Pass
from harness.engine.core import EngineCore
from harness.engine.fast_forward import FastForward, Forecast
from harness.engine.scheduler import ReportOptions, Scheduler
from harness.engine.sequence import Sequence, State
from harness.engine.timing import Timing
from harness.spec.replay import PoolSpec

Message = Literal["abort", "reserved", "kv", "transfer_completed", "heartbeat", "cancel", "canceled", "failed"]
"""`abort` comes from the client. `kv` (to the destination) and `transfer_completed` (to the source) come from the wire
when a transfer ends, and `failed` when it breaks. The others come from the other side."""

NoticeKind = Literal["reserved", "start_transfer", "activated", "freed", "send"]

Notice = tuple[NoticeKind, Sequence, Message | None]
"""A step of a handoff that a scheduler has taken. The message is what to `send` to the other side."""

_QUIET_TURNS: Final = 2


class PollingScheduler(Scheduler):
    """In its batches, `scheduled` has the prefills and recomputations alone, and never a plain decode step."""

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        self.async_scheduling = pool.rank.is_async
        """Whether the next batch is chosen before the present one's output is known."""
        self.now = 0.0
        """The time of the present call, for leases and timeouts."""
        self.inbox: list[tuple[Message, Sequence]] = []
        """What has come and not been looked at. It may be repeated, or about a sequence that is long gone."""
        self.notices: list[Notice] = []
        self.turn = Pass(Batch())
        """The pass under way. Its objects serve again in the next turn, which saves making new ones."""

    def new_batch(self) -> Batch:
        """An empty batch for `schedule` to fill."""
        self.turn.batch.clear()
        return self.turn.batch

    def result_of(self, batch: Batch) -> Pass:
        """An empty result for `update_from_output` to fill."""
        self.turn.clear(batch)
        return self.turn

    def add_handoff(self, sequence: Sequence) -> bool:
        """Queue the decode side of a handoff. One that must be refused is refused in a turn."""
        self.requests[sequence] = None
        sequence.state = State.PENDING
        self.prealloc_queue.append(sequence)
        return True

    def poll(self) -> list[Sequence]:
        """Take in the news of transfers, after a delivery. Return the sequences that fail by it."""
        return []

    def next_timer_ms(self) -> float:
        """When a lease, a heartbeat or a timeout is next due. It is later than the last turn."""
        return inf

    def is_idle(self) -> bool:
        """Whether it is certain, without trying, that further turns would change nothing."""
        return False

    def sends_kv_of(self, sequence: Sequence) -> bool:
        """Whether a transfer from this source that ends now has delivered anything."""
        return True

    def notify(self, kind: NoticeKind, sequence: Sequence) -> None:
        self.notices.append((kind, sequence, None))

    def send(self, message: Message, sequence: Sequence) -> None:
        self.notices.append(("send", sequence, message))

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        if self.role != "agg":
            self.notify("freed", sequence)


class PollingCore(EngineCore):
    def __init__(self, scheduler: PollingScheduler, pool: PoolSpec, scheduler_id: int, timing: Timing) -> None:
        super().__init__(scheduler, pool, scheduler_id, timing)
        self.polling = scheduler
        self.ahead: Batch | None = Batch() if scheduler.async_scheduling else None
        """The batch that runs next, if that has been chosen."""
        self._quiet_turns = _QUIET_TURNS
        self._carries_steady = self.fast_forward.forecast.carries_steady() and not scheduler.report.load

    def make_fast_forward(self, forecast: Forecast, timing: Timing) -> FastForward:
        return _PollingFastForward(self, forecast, timing)

    @property
    def has_work(self) -> bool:
        return self._quiet_turns < _QUIET_TURNS

    # What reaches the engine

    def wake(self) -> None:
        self._quiet_turns = 0

    def add(self, sequence: Sequence) -> None:
        self.polling.add_request(sequence)
        self.wake()

    def accept(self, sequence: Sequence) -> None:
        """Queue the decode side of a handoff."""
        self.polling.add_handoff(sequence)
        self.wake()

    def receive(self, message: Message, sequence: Sequence) -> None:
        self.polling.inbox.append((message, sequence))
        self.wake()

    # A turn

    def step(self, tick: int, now: float) -> Pass:
        """Choose a batch, and start the oldest. The result has no outputs yet."""
        scheduler, running = self.polling, self.polling.running
        if tick != running.tick or not self._carries_steady:
            running.unbatch()
        running.tick, scheduler.now = tick, now
        batch = chosen = scheduler.schedule()
        chosen.num_decodes = len(running.steady) + len(chosen.sampled)
        chosen.context = running.context() + (1 - running.token_lag) * len(running.steady)
        for sequence in chosen.sampled:
            chosen.context += sequence.num_computed_tokens
        if self.ahead is not None:
            batch, self.ahead = self.ahead, chosen
        is_quiet = chosen.is_empty and not (batch.computes or scheduler.notices)
        self._quiet_turns = self._quiet_turns + 1 if is_quiet else 0
        if batch.computes:
            self.price(batch, self.timing, self.role)
        result = scheduler.result_of(batch)
        result.chosen = chosen
        if scheduler.report.load and batch.computes:
            prefills = ((sequence, first, end) for sequence, (first, end) in batch.scheduled.items())
            decoding = (sequence for sequence in batch.sampled if sequence not in batch.scheduled)
            result.load = scheduler.with_queues(scheduler.measure(prefills, decoding))
        return result

    def finish(self, started: Pass, now: float) -> Pass:
        """What it returns lasts until the next step."""
        scheduler, batch, load, ahead = self.polling, started.batch, started.load, self.ahead
        scheduler.now = now
        result = scheduler.update_from_output(batch)
        if scheduler.role != "agg" or scheduler.inbox:
            result.outputs += scheduler.poll()
        result.load = load
        if result.outputs or scheduler.notices:
            self.wake()
        # The changes of a batch that is about to run are announced when it ends.
        if scheduler.kv_events and (batch.computes or ahead is None or not ahead.computes):
            result.kv = scheduler.take_kv_events()
        running = scheduler.running
        tick = running.tick
        running.end_turn(ahead)
        if running.rest:
            if self.batches_decodes and batch.num_decodes:
                running.batch_decodes(tick)
        elif not running.steady:
            self.rest_if_idle()
        return result

    def rest_if_idle(self) -> None:
        if self.polling.is_idle() and (self.ahead is None or not self.ahead.computes):
            self._quiet_turns = _QUIET_TURNS

    def take_notices(self) -> list[Notice]:
        """Call it after each `step` and each `finish`."""
        notices = self.polling.notices
        if notices:
            self.polling.notices = []
        return notices

    def break_deadlock(self) -> None:
        """These rule sets refuse a request that cannot be served as soon as they meet it."""
        return


class _PollingFastForward(FastForward):
    """It stops before a pass that completes a request, unless the forecast says that nothing else happens in it."""

    def __init__(self, core: PollingCore, forecast: Forecast, timing: Timing) -> None:
        super().__init__(core.scheduler, forecast, timing)
        self._core = core

    def length(self) -> int:
        running, scheduler, ahead = self.running, self._core.polling, self._core.ahead
        if running.rest or not running.steady or scheduler.inbox:
            return 0
        if ahead is not None and (ahead.sampled or ahead.scheduled):
            return 0  # It still has a part for a request that has ended.
        if scheduler.role != "agg" and scheduler.next_timer_ms() <= scheduler.now:
            return 0
        passes = self._before_scheduler_is_needed(running.passes_within(running.room))
        return self.forecast.blocked_passes(passes) if passes and scheduler.has_waiting() else passes

    def _before_scheduler_is_needed(self, passes: int) -> int:
        running = self.running
        if not running.steady or passes < running.passes_to_next_finish():
            return passes
        return passes if all(self.forecast.completes_plainly(each) for each in running.next_finishers) else passes - 1

    def chunk_length(self) -> int:
        passes, ahead = super().chunk_length(), self._core.ahead
        if passes and ahead is not None:
            first, end = ahead.scheduled.get(self.running.rest[0], (0, 0))
            if end - first != self.forecast.chunk_size() or ahead.num_decodes != len(self.running.steady):
                return 0
            if self.running.steady:
                # The last pass of a request chooses a chunk that is one token longer.
                return min(passes, self.running.passes_to_next_finish() - 1)
        return self._before_scheduler_is_needed(passes)

    def chunk_start(self) -> int:
        ahead = self._core.ahead
        return super().chunk_start() if ahead is None else ahead.scheduled[self.running.rest[0]][0]

    def run_chunks(self, passes: int) -> list[Sequence]:
        if ahead := self._core.ahead:
            sequence, tokens = self.running.rest[0], passes * self.forecast.chunk_size()
            first, end = ahead.scheduled[sequence]
            ahead.scheduled[sequence] = (first + tokens, end + tokens)
        return super().run_chunks(passes)

    def run_decodes(self, passes: int) -> list[Sequence]:
        finished = self.running.decode(passes)
        if ahead := self._core.ahead:
            ahead.num_decodes, ahead.context = len(self.running.steady), self.running.context()
        self.complete(finished, passes)
        if not self._core.polling.requests:
            self._core.rest_if_idle()
        return finished

    def finish(self, result: Pass, now: float) -> None:
        scheduler = self._core.polling
        scheduler.now = now
        if scheduler.role != "agg":
            result.outputs += scheduler.poll()
