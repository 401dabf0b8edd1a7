"""What all engine types share: the queues, the ends of a request, and both sides of a handoff."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from harness.engine.batch import DecodeBatch
from harness.engine.sequence import KvEvent, Load, Pass, Sequence, State, Status, Unblocked
from harness.engine.speculation import Speculator
from harness.engine.timing import Timing
from harness.spec.replay import PoolSpec


@dataclass(frozen=True, slots=True)
class Detail:
    """What a driver needs to be told, beyond admissions, first tokens and ends."""

    stepwise: bool = False
    """Report every token, and publish every block as it fills. A stepwise scheduler never leaps."""
    kv_events: bool = False
    load: bool = False
    """Describe the work of every pass, for a scaling policy."""


class Scheduler(ABC):
    """One rank. It has no clock: a driver calls `step`, and lets the time pass that the result names.

    While a pass is under way, the driver may call only `submit` and `request_memory`.
    """

    token_lag: ClassVar[int]
    """See `DecodeBatch`."""

    def __init__(self, pool: PoolSpec, scheduler_id: int, timing: Timing, detail: Detail) -> None:
        rank = pool.rank
        self.id = scheduler_id
        self.role: str = pool.name
        self.block_size = rank.block_tokens
        self.num_blocks = rank.num_gpu_blocks
        self.max_num_seqs = rank.max_num_seqs
        self.timing = timing
        self.stepwise = detail.stepwise
        self.speculator = Speculator(rank, scheduler_id) if rank.aic_nextn else None

        self.waiting: deque[Sequence] = deque()
        self.batch = DecodeBatch(self.block_size, self.token_lag)
        self.running: list[Sequence] = []
        """The running list is the batch's members, followed by these."""
        self.pending: deque[Sequence] = deque()
        """Handoffs that wait for memory. Nothing overtakes the head."""
        self.owned: dict[Sequence, None] = {}
        """Every sequence that this rank has taken on and not let go, in any state."""
        self.denied: set[Sequence] = set()
        """An injected fault: these never find memory."""
        self.pending_blocked = False
        """The pending head did not fit, and no memory has come back since."""
        self.measures = detail.load
        self.kv_events: list[KvEvent] | None = [] if detail.kv_events else None
        """Those that have not been taken yet."""

    # Passes

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self.batch.members)

    @property
    @abstractmethod
    def used_blocks(self) -> int:
        """Blocks that cannot be evicted."""

    def submit(self, sequence: Sequence) -> None:
        """Queue a request for prefill."""
        self.owned[sequence] = None
        sequence.state = State.WAITING
        self.waiting.append(sequence)

    @abstractmethod
    def step(self, tick: int) -> Pass:
        """Run the worker's pass number `tick`."""

    def rest(self) -> None:  # noqa: B027
        """The worker has work that it cannot start, and waits for a handoff to change that."""

    @abstractmethod
    def unblock(self) -> Unblocked | None:
        """After a pass that did nothing, break a deadlock, if there is one, so that the next pass can work."""

    # Load, for a scaling policy

    def measure(self, prefills: Iterable[tuple[Sequence, int, int]], decoding: Iterable[Sequence]) -> Load:
        """`prefills` has the prompt tokens computed, first and end. The batch's members count as decoding."""
        prefills, tick = list(prefills), self.batch.tick
        return Load(
            tuple(sequence.prompt_length for sequence, _, _ in prefills),
            sum(end - first for _, first, end in prefills),
            sum(first for _, first, _ in prefills),
            (
                *(s.offset + tick for s in self.batch.members),
                *(s.num_tokens for s in decoding if s.num_tokens < s.limit),
            ),
        )

    def idle_load(self) -> Load:
        """Of a pass that could schedule nothing."""
        return self.with_queues(Load())

    def with_queues(self, load: Load) -> Load:
        """Add those that wait, once the pass has preempted whom it must."""
        prefill, decode = [], []
        for sequence in self.owned:
            if sequence.state in (State.PENDING, State.RESERVED, State.LOADED):
                decode.append(sequence.prompt_length)
            elif sequence.state == State.WAITING:
                if (length := self._length_waiting_to_decode(sequence)) is None:
                    prefill.append(sequence.prompt_length)
                else:
                    decode.append(length)
        return load._replace(queued_prefill=tuple(prefill), queued_decode=tuple(decode))

    @abstractmethod
    def _length_waiting_to_decode(self, sequence: Sequence) -> int | None:
        """None if the waiting sequence counts as waiting for prefill."""

    # The handoff

    def request_memory(self, sequence: Sequence) -> bool:
        """Queue a handoff for memory, or refuse one whose prompt can never fit."""
        needed = -(-sequence.prompt_length // self.block_size)
        if needed > self.num_blocks:
            sequence.reason = f"the prompt needs {needed} blocks, and the decode worker has {self.num_blocks}"
            return False
        self.owned[sequence] = None
        sequence.state = State.PENDING
        self.pending.append(sequence)
        return True

    def attempt(self) -> Sequence | None:
        """Try to reserve memory for the pending head, and only for it.

        Due after every pass, activation and cancel, and after `request_memory` unless a pass is under way.
        """
        if not self.pending or self.pending_blocked:
            return None
        sequence = self.pending[0]
        self.pending_blocked = sequence in self.denied or not self._reserve(sequence)
        if self.pending_blocked:
            return None
        self.pending.popleft()
        sequence.state = State.RESERVED
        sequence.missing_tokens = (sequence.blocks - sequence.published) * self.block_size
        return sequence

    def activate(self, sequence: Sequence) -> bool:
        """The KV has arrived: publish it, and let the sequence decode. False if it has no reservation."""
        if sequence.state != State.RESERVED:
            return False
        sequence.state = State.LOADED
        sequence.num_computed_tokens = sequence.prompt_length
        self._load(sequence)
        return True

    def release(self, sequence: Sequence) -> bool:
        """Let go of a held source; its blocks stay cached. False if it is not held."""
        if sequence.state != State.HELD:
            return False
        self._free(sequence)
        self._disown(sequence)
        return True

    def cancel(self, sequence: Sequence) -> bool:
        """Take a sequence off this rank, wherever it is. False if it is not here."""
        state = sequence.state
        if state == State.ABSENT or state == State.HELD:
            return self.release(sequence)
        if state == State.PENDING:
            self.pending.remove(sequence)
        elif state == State.RUNNING:
            self._dissolve()
            self.running.remove(sequence)
        elif state != State.RESERVED:
            self._queue_of(sequence).remove(sequence)
        sequence.status = "canceled"
        self._free(sequence)
        self._disown(sequence)
        return True

    def take_kv_events(self) -> list[KvEvent]:
        """The KV events since the last call. A pass takes its own; those of handoff calls are fetched here."""
        if not self.kv_events:
            return []
        events = self.kv_events[:]
        self.kv_events.clear()
        return events

    @abstractmethod
    def _reserve(self, sequence: Sequence) -> bool:
        """Give the sequence blocks for its prompt, if they are there."""

    @abstractmethod
    def _load(self, sequence: Sequence) -> None:
        """Publish a reserved prompt, and queue the sequence."""

    def _queue_of(self, sequence: Sequence) -> deque[Sequence]:
        return self.waiting

    # The end of a request

    @abstractmethod
    def _free(self, sequence: Sequence) -> None:
        """Give up the sequence's memory. It has a `status`, unless it is being preempted."""

    def complete(self, sequence: Sequence) -> None:
        sequence.status = "completed"
        if self.role == "prefill":
            sequence.state = State.HELD
        else:
            self._free(sequence)
            self._disown(sequence)

    def _refuse(self, sequence: Sequence, reason: str, admitted: bool) -> None:
        """End a sequence, already off the queues, that this rank could not serve even alone."""
        status: Status = "failed" if admitted else "rejected"
        sequence.status, sequence.reason = status, reason
        self._free(sequence)
        self._disown(sequence)

    def _disown(self, sequence: Sequence) -> None:
        sequence.state = State.ABSENT
        del self.owned[sequence]
        self.pending_blocked = False

    def _tokens_to_go_on(self, sequence: Sequence) -> int:
        """The tokens that need memory for the sequence to emit once more."""
        more = self.speculator.longest_burst if self.speculator else 1 - self.token_lag
        return min(sequence.num_tokens + more, sequence.limit)

    def _outgrown(self, sequence: Sequence) -> str | None:
        """Why the sequence could not go on even alone, if that is so."""
        if self._tokens_to_go_on(sequence) <= self.num_blocks * self.block_size:
            return None
        needed = -(-(sequence.limit - (0 if self.speculator else self.token_lag)) // self.block_size)
        return f"with its output it needs {needed} blocks, and the worker has {self.num_blocks}"

    # The decode batch

    def _dissolve(self) -> None:
        self.running[:0] = self.batch.dissolve()

    def _batch_up(self, tick: int) -> list[Sequence]:
        """Move to the batch the front of the running list, as far as it emitted in pass `tick`."""
        if self.stepwise or self.speculator:
            return []
        joined = []
        for sequence in self.running:
            if sequence.output_is_shared or not sequence.spans or sequence.spans[-1] <= tick:
                break
            self.batch.join(sequence)
            joined.append(sequence)
        del self.running[: len(joined)]
        return joined
