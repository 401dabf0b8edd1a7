"""The source's side of a handoff in SGLang.

A request waits in the bootstrap queue, holding nothing, until its destination has reserved. It is then prefilled like
any other, and waits in the in-flight queue, with its pages and its slot, until the transfer ends. The scheduler asks a
request's sender for news only while it is in a queue, so a prefill whose destination has gone is still computed.
"""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Final

from harness.engine.batch import Batch, Pass
from harness.engine.polling import Message
from harness.engine.sequence import Sequence, State

if TYPE_CHECKING:
    from harness.engine.sglang.scheduler import SglangScheduler

_BOOTSTRAP_TIMEOUT_MS: Final = 300_000.0
_METADATA_BUFFERS_PER_SLOT: Final = 2


class _Sender:
    """What the transfer library knows of a request. The first outcome stands."""

    def __init__(self) -> None:
        self.deadline_ms = inf
        """For the destination's reservation."""
        self.has_destination = False
        self.has_succeeded = False
        self.failure: str | None = None

    def fail(self, reason: str) -> None:
        if self.failure is None and not self.has_succeeded:
            self.failure = reason


class PrefillQueues:
    def __init__(self, scheduler: SglangScheduler) -> None:
        self._scheduler = scheduler
        self._arrivals: list[Sequence] = []
        self._senders: dict[Sequence, _Sender] = {}
        self.bootstrap_queue: dict[Sequence, None] = {}
        self._inflight_queue: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self._scheduler.requests[sequence] = None
        self._senders[sequence] = _Sender()
        sequence.state = State.WAITING
        sequence.max_length = sequence.limit = sequence.prompt_length + 1
        self._arrivals.append(sequence)

    def next_timer_ms(self) -> float:
        for sequence in self.bootstrap_queue:
            if not self._senders[sequence].has_destination:
                return self._senders[sequence].deadline_ms
        return inf

    def is_sending(self, sequence: Sequence) -> bool:
        return sequence in self._senders and not self._senders[sequence].failure

    # Before a batch is chosen

    def process_queues(self, batch: Batch) -> None:
        scheduler = self._scheduler
        self._read_peers()
        for sequence in self._arrivals:
            self._take_in(sequence, batch)
        self._arrivals.clear()
        for _, sequence in scheduler.inbox:
            self._abort(sequence)
        scheduler.inbox.clear()
        self._move_bootstrapped(batch)
        if (chunked := scheduler.chunked_req) is not None and chunked in scheduler.to_finish:
            self._abort_sender(chunked)
            scheduler.drop_aborted_chunk()
        for sequence in [sequence for sequence in scheduler.waiting if self._senders[sequence].failure]:
            scheduler.waiting.remove(sequence)
            batch.refused.append(self._end(sequence))

    def forget(self, sequence: Sequence) -> None:
        self._senders.pop(sequence, None)

    def _take_in(self, sequence: Sequence, batch: Batch) -> None:
        scheduler, size = self._scheduler, self._scheduler.block_size
        longest = max((scheduler.capacity - size - 3) // size * size, 0)
        reason = scheduler.length_error(sequence)
        if reason is None and sequence.prompt_length > longest:
            reason = (
                f"the prompt has {sequence.prompt_length} tokens, and a prefill worker takes at most {longest}: "
                "the whole pages of its cache, less a page and 3 tokens"
            )
        if reason is None:
            self._senders[sequence].deadline_ms = scheduler.now + _BOOTSTRAP_TIMEOUT_MS
            self.bootstrap_queue[sequence] = None
        else:
            scheduler.give_up(sequence, reason, batch)

    def _read_peers(self) -> None:
        """Leave only the client's aborts in the inbox."""
        inbox = self._scheduler.inbox
        for message, sequence in inbox:
            if message == "cancel":
                self._scheduler.send("canceled", sequence)
            sender = self._senders.get(sequence)
            # The library keeps a reservation for a request that has yet to be taken in, but not an abort.
            if sender and (message != "cancel" or sender.has_destination or sequence not in self._arrivals):
                _hear(sender, message)
        inbox[:] = [mail for mail in inbox if mail[0] == "abort"]

    def _abort(self, sequence: Sequence) -> None:
        if sequence.state == State.RUNNING:
            self._scheduler.abort(sequence)
        elif sequence.state != State.ABSENT:
            self._abort_sender(sequence)
            if sequence.state == State.WAITING and sequence not in self.bootstrap_queue:
                self._scheduler.abort(sequence)

    def _abort_sender(self, sequence: Sequence) -> None:
        """It can tell only a destination whose reservation it has heard of."""
        sender = self._senders[sequence]
        sender.fail("the prefill worker was told to abort it")
        if sender.has_destination and not sender.has_succeeded:
            self._scheduler.send("cancel", sequence)

    def _move_bootstrapped(self, batch: Batch) -> None:
        scheduler, queue = self._scheduler, self.bootstrap_queue
        for sequence in list(queue):
            sender = self._senders[sequence]
            if not sender.has_destination and scheduler.now >= sender.deadline_ms:
                sender.fail(f"no decode worker reserved memory for it in {_BOOTSTRAP_TIMEOUT_MS / 1000:.0f} s")
            if sender.failure:
                del queue[sequence]
                batch.refused.append(self._end(sequence))
            elif (
                sender.has_destination
                and len(self._senders) - len(queue) < _METADATA_BUFFERS_PER_SLOT * scheduler.slots
            ):
                del queue[sequence]
                scheduler.waiting.append(sequence)

    # After a batch is delivered

    def on_prefilled(self, sequence: Sequence, result: Pass) -> None:
        scheduler = self._scheduler
        if sequence in scheduler.to_finish:
            self._abort_sender(sequence)
            scheduler.retire(sequence, "canceled")
            return
        self._read_peers()
        sequence.emit(scheduler.running.tick)
        result.emitted += 1
        scheduler.tree_cache.checkpoint(sequence, sequence.prompt_length)
        scheduler.complete(sequence)
        self._inflight_queue.append(sequence)
        if not self._senders[sequence].failure:
            result.outputs.append(sequence)
            scheduler.notify("start_transfer", sequence)

    def poll_transfers(self) -> list[Sequence]:
        """Return the sequences whose transfer has failed."""
        self._read_peers()
        failed = []
        for sequence in self._inflight_queue:
            sender = self._senders[sequence]
            if sender.has_succeeded:
                self._scheduler.retire(sequence, "completed", checkpoint=True)
            elif sender.failure:
                failed.append(self._end(sequence))
        self._inflight_queue = [sequence for sequence in self._inflight_queue if sequence.state == State.HELD]
        return failed

    def _end(self, sequence: Sequence) -> Sequence:
        sequence.reason = self._senders[sequence].failure
        self._scheduler.retire(sequence, "failed")
        return sequence


def _hear(sender: _Sender, message: Message) -> None:
    if message == "reserved":
        sender.has_destination = True
    elif message == "transfer_completed":
        sender.has_succeeded = sender.failure is None
    elif message == "cancel":
        sender.fail("the decode worker gave it up")
    elif message == "failed":
        sender.fail("the KV transfer failed")
