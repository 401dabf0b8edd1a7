"""The base of every rule set's scheduler: the queues, the ends of a request, and both sides of a handoff.

A scheduler has no clock, and does not know what a pass costs. `EngineCore` calls `schedule`, prices the batch, and
calls `update_from_output`. A subclass sets `running` to the queue of its KV cache, and supplies `schedule`,
`update_from_output` and `free`. For a handoff it also supplies `reserve` and `load`.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from harness.engine.batch import Batch, Load, Pass, Unblocked
from harness.engine.running_queue import RunningQueue
from harness.engine.sequence import KvEvent, Sequence, State
from harness.engine.speculation import Speculator
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv


@dataclass(frozen=True, slots=True)
class ReportOptions:
    """What a driver needs to be told, beyond admissions, first tokens and ends."""

    per_token: bool = False
    """Report every token, and publish every block as it fills. Only quiet passes can then be skipped."""
    kv_events: bool = False
    load: bool = False
    """Describe the work of every pass, for a scaling policy."""


class Scheduler:
    """The decisions of one rank."""

    running: RunningQueue

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        config = pool.rank
        self.role: str = pool.name
        self.block_size = config.block_tokens
        self.num_blocks = config.num_gpu_blocks
        self.max_num_seqs = config.max_running
        self.max_model_len = config.max_model_len
        self.report = report
        self.speculator = Speculator(config, scheduler_id) if config.aic_nextn else None

        self.requests: dict[Sequence, None] = {}
        """Every sequence that this rank has taken on and not let go, in any state."""
        self.waiting: deque[Sequence] = deque()
        self.prealloc_queue: deque[Sequence] = deque()
        """Handoffs that wait for memory. Nothing overtakes the head."""
        self.prealloc_blocked = False
        """The head did not fit, and no memory has come back since."""
        self.injected_oom: set[Sequence] = set()
        """An injected fault: these handoffs never find memory."""
        self.kv_events: list[KvEvent] | None = [] if report.kv_events else None
        """KV events buffered since the last `take_kv_events()`."""

    # A pass

    def schedule(self) -> Batch:
        """Choose the next batch: admit, preempt and allocate."""
        raise NotImplementedError

    def update_from_output(self, batch: Batch) -> Pass:
        """Give the batch's sequences their tokens, and complete those that reach their limit."""
        raise NotImplementedError

    def has_waiting(self) -> bool:
        return bool(self.waiting)

    def on_idle(self) -> None:
        """Hear that the worker has work which it cannot start, and waits for a handoff to change that."""

    def tries_again(self) -> bool:
        """Whether `on_idle` has made it worth scheduling again at once."""
        return False

    def break_deadlock(self) -> Unblocked | None:
        """After an empty batch, leave the rules if that is the only way for the next one to do any work."""
        return None

    def take_kv_events(self) -> list[KvEvent]:
        if not self.kv_events:
            return []
        events = self.kv_events[:]
        self.kv_events.clear()
        return events

    # The beginning and the end of a request

    def add_request(self, sequence: Sequence) -> None:
        """Queue a request for prefill."""
        self.requests[sequence] = None
        sequence.state = State.WAITING
        self.waiting.append(sequence)

    def limit_output(self, sequence: Sequence) -> None:
        if self.max_model_len is not None:
            sequence.limit = min(sequence.limit, max(self.max_model_len, sequence.prompt_length))

    def exceeds_context(self, sequence: Sequence) -> str | None:
        if self.max_model_len is None or sequence.prompt_length < self.max_model_len:
            return None
        return f"its {sequence.prompt_length} prompt tokens leave no room under max_model_len {self.max_model_len}"

    def free(self, sequence: Sequence) -> None:
        """Give up the sequence's memory. It has a `status`, unless it is being preempted."""
        raise NotImplementedError

    def complete(self, sequence: Sequence) -> None:
        """End a sequence that has all its tokens. A prefill worker holds its KV for the transfer."""
        sequence.status = "completed"
        if self.role == "prefill":
            sequence.state = State.HELD
        else:
            self.release(sequence)

    def refuse(self, sequence: Sequence, reason: str, batch: Batch, *, admitted: bool) -> None:
        """End a sequence, already off the queues, that this rank could not serve even alone."""
        sequence.status, sequence.reason = "failed" if admitted else "rejected", reason
        self.release(sequence)
        batch.refused.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Take a sequence that has not ended off this rank, wherever it is."""
        if sequence.state == State.PENDING:
            self.prealloc_queue.remove(sequence)
        elif sequence.state == State.RUNNING:
            self.running.remove(sequence)
        elif sequence.state != State.RESERVED:
            self._queue_of(sequence).remove(sequence)
        sequence.status = "canceled"
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """Let go of a sequence that is in no queue. What it published stays cached."""
        self.free(sequence)
        sequence.state = State.ABSENT
        del self.requests[sequence]
        self.prealloc_blocked = False

    def _queue_of(self, sequence: Sequence) -> deque[Sequence]:
        return self.waiting

    def tokens_for_next_step(self, sequence: Sequence) -> int:
        """The tokens that need memory for the sequence to emit once more."""
        more = self.speculator.longest_burst if self.speculator else 1 - self.running.token_lag
        return min(sequence.num_tokens + more, sequence.limit)

    def exceeds_capacity(self, sequence: Sequence) -> str | None:
        """Why the sequence could not go on even alone, if that is so."""
        if self.tokens_for_next_step(sequence) <= self.num_blocks * self.block_size:
            return None
        needed = cdiv(sequence.limit - (0 if self.speculator else self.running.token_lag), self.block_size)
        return f"with its output it needs {needed} blocks, and the worker has {self.num_blocks}"

    # The decode side of a handoff

    def add_handoff(self, sequence: Sequence) -> bool:
        """Queue a handoff for memory, or refuse one whose prompt can never fit."""
        needed = cdiv(sequence.prompt_length, self.block_size)
        if needed > self.num_blocks:
            sequence.reason = f"the prompt needs {needed} blocks, and the decode worker has {self.num_blocks}"
            return False
        self.requests[sequence] = None
        sequence.state = State.PENDING
        self.prealloc_queue.append(sequence)
        return True

    @property
    def may_reserve(self) -> bool:
        return bool(self.prealloc_queue) and not self.prealloc_blocked

    def try_reserve(self) -> Sequence | None:
        """Reserve memory for the head of the preallocation queue, if it fits."""
        if not self.may_reserve:
            return None
        sequence = self.prealloc_queue[0]
        self.prealloc_blocked = sequence in self.injected_oom or not self.reserve(sequence)
        if self.prealloc_blocked:
            return None
        self.prealloc_queue.popleft()
        sequence.state = State.RESERVED
        sequence.missing_tokens = (sequence.blocks - sequence.published) * self.block_size
        return sequence

    def between_passes(self) -> Sequence | None:
        """Return a handoff that was given memory outside `schedule`. Called after every change to an idle rank."""
        return None

    def reserve(self, sequence: Sequence) -> bool:
        """Give the sequence blocks for its prompt, if they are there."""
        raise NotImplementedError

    def load(self, sequence: Sequence) -> None:
        """Take in a sequence whose KV has arrived: publish its prompt, and queue it."""
        raise NotImplementedError

    # Load, for a scaling policy

    def measure(self, prefills: Iterable[tuple[Sequence, int, int]], decoding: Iterable[Sequence]) -> Load:
        """`prefills` has the prompt tokens computed, first and end. Steady sequences count as decoding."""
        prefills, tick = list(prefills), self.running.tick
        return Load(
            tuple(sequence.prompt_length for sequence, _, _ in prefills),
            sum(end - first for _, first, end in prefills),
            sum(first for _, first, _ in prefills),
            (
                *(s.offset + tick for s in self.running.steady),
                *(s.num_tokens for s in decoding if s.num_tokens < s.limit),
            ),
        )

    def measure_batch(self, batch: Batch) -> Load:
        spans = batch.scheduled.items()
        return self.measure(
            ((s, first, end) for s, (first, end) in spans if first < s.prompt_length),
            (s for s, (first, _) in spans if first >= s.prompt_length),
        )

    def prefill_tokens(self, batch: Batch) -> int:
        """The tokens of the chunks that begin within a prompt."""
        tokens = 0
        for sequence, (first, end) in batch.scheduled.items():
            if first < sequence.prompt_length:
                tokens += end - first
        return tokens

    def acceptance(self, result: Pass, load: Load) -> tuple[int, int]:
        """The tokens that decode steps gave, and the number of steps, summed over the sequences."""
        return result.emitted, len(load.decoding) * load.passes

    def with_queues(self, load: Load) -> Load:
        """Add the sequences that wait."""
        prefill, decode = [], []
        for sequence in self.requests:
            if sequence.state in (State.PENDING, State.RESERVED, State.LOADED):
                decode.append(sequence.prompt_length)
            elif sequence.state == State.WAITING:
                if (length := self._length_waiting_to_decode(sequence)) is None:
                    prefill.append(sequence.prompt_length)
                else:
                    decode.append(length)
        return load._replace(queued_prefill=tuple(prefill), queued_decode=tuple(decode))

    def _length_waiting_to_decode(self, sequence: Sequence) -> int | None:
        """None if the waiting sequence counts as waiting for prefill."""
        return sequence.num_tokens if sequence.generated or self.role == "decode" else None
