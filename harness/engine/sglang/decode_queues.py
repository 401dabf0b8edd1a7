"""The destination's side of a handoff in SGLang.

A request waits in the preallocation queue for its prompt's pages, in the transfer queue for their KV, and in the
scheduler's own queue for a slot. A retracted request's KV goes to host memory, and comes back without recomputation.
After a failed transfer the source may still be writing, so the pages are kept until it says that it has stopped.
"""

from __future__ import annotations

from collections import deque
from math import inf
from typing import TYPE_CHECKING, Final

from harness.engine.batch import Batch
from harness.engine.sequence import Sequence, State
from harness.engine.sglang.prefill_adder import clipped_output
from harness.spec.engine import RankConfig
from harness.util.integers import cdiv

if TYPE_CHECKING:
    from harness.engine.sglang.scheduler import SglangScheduler

_WAITING_TIMEOUT_MS: Final = 300_000.0
_DEFERRED_RELEASE_MS: Final = 30_000.0
_METADATA_BUFFERS_PER_SLOT: Final = 2
_FEW_SLOTS: Final = 32
"""Up to this many, twice as many requests again may hold memory while they wait."""


class _Receiver:
    """What the transfer library knows of a request."""

    def __init__(self) -> None:
        self.deadline_ms = inf
        """For the KV, once the source knows where to put it. After a failure, for the source's answer."""
        self.has_kv = False
        self.failure: str | None = None
        self.has_told_source = False
        self.source_has_stopped = False


class DecodeQueues:
    def __init__(self, scheduler: SglangScheduler, config: RankConfig) -> None:
        self._scheduler = scheduler
        self._reserved_tokens = config.sglang.num_reserved_decode_tokens
        self._rows = scheduler.slots + (2 * config.max_running if config.max_running <= _FEW_SLOTS else 0)
        """How many requests can hold memory."""
        self.arrivals: list[Sequence] = []
        self._receivers: dict[Sequence, _Receiver] = {}
        self.has_failures = False
        """Whether a receiver has failed since the preallocation queue was last searched for such."""
        self._transfer_queue: dict[Sequence, _Receiver] = {}
        self.unannounced: list[Sequence] = []
        """Reserved, with the source not yet told: a pass under way may still write to pages that were free."""
        self._deferred_releases: dict[Sequence, _Receiver] = {}
        self.retracted_queue: deque[Sequence] = deque()
        self.departed: list[Sequence] = []
        """Those that ended with the last pass. They count as running until the next batch is chosen."""

    def add(self, sequence: Sequence) -> None:
        self._scheduler.requests[sequence] = None
        self._receivers[sequence] = _Receiver()
        sequence.state = State.PENDING
        self.arrivals.append(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._receivers.pop(sequence, None)

    def next_timer_ms(self) -> float:
        queues = (self._transfer_queue, self._deferred_releases)
        return min([next(iter(queue.values())).deadline_ms if queue else inf for queue in queues])

    def process_queues(self, batch: Batch) -> None:
        self._ingest(batch)
        self._resolve_deferred_releases()
        self._announce_reservations()
        self._move_resumed(batch)
        if not self.retracted_queue:
            self._move_preallocated(batch)
        self._move_transferred(batch)
        if not self._scheduler.in_flight:
            self._announce_reservations()
        self._join_running(batch)
        self.departed.clear()

    # Mail

    def _ingest(self, batch: Batch) -> None:
        scheduler = self._scheduler
        for sequence in self.arrivals:
            if reason := scheduler.length_error(sequence):
                scheduler.give_up(sequence, reason, batch)
            else:
                scheduler.prealloc_queue.append(sequence)
        self.arrivals.clear()
        for message, sequence in scheduler.inbox:
            if (receiver := self._receivers.get(sequence)) is None:
                continue
            if message == "kv":
                receiver.has_kv = True
            elif message == "canceled":
                receiver.source_has_stopped = True
            elif message != "abort" and not receiver.has_kv:
                self._fail(
                    receiver, "the KV transfer failed" if message == "failed" else "the prefill worker gave it up"
                )
        for message, sequence in scheduler.inbox:
            if message == "abort":
                self._abort(sequence)
        scheduler.inbox.clear()

    def _abort(self, sequence: Sequence) -> None:
        if (receiver := self._receivers.get(sequence)) is not None:
            self._fail(receiver, "the decode worker was told to abort it")
            self._tell_source(sequence, receiver)
        elif sequence.state == State.WAITING:
            self.retracted_queue.remove(sequence)
            self._scheduler.retire(sequence, "canceled")
        else:
            self._scheduler.abort(sequence)

    def _fail(self, receiver: _Receiver, reason: str) -> None:
        receiver.failure = receiver.failure or reason
        self.has_failures = True

    def _tell_source(self, sequence: Sequence, receiver: _Receiver) -> None:
        if not receiver.has_told_source:
            receiver.has_told_source = True
            self._scheduler.send("cancel", sequence)

    # Memory

    def _has_row(self) -> bool:
        return self._scheduler.holders < self._rows

    def _active(self) -> int:
        scheduler = self._scheduler
        return len(scheduler.running) + len(self.departed) + len(self._transfer_queue) + len(scheduler.waiting)

    def _paged(self, tokens: int) -> int:
        return cdiv(tokens, self._scheduler.block_size) * self._scheduler.block_size

    def _allocate(self, sequence: Sequence, tokens: int) -> None:
        tree_cache = self._scheduler.tree_cache
        tree_cache.evict_until_free(cdiv(tokens, tree_cache.page_size) - sequence.blocks)
        tree_cache.allocate(sequence, tokens)

    def _why_never(self, what: str, tokens: int) -> str:
        capacity, reserved = self._scheduler.capacity, self._reserved_tokens
        return (
            f"SGLang would never {what}: {tokens} tokens in whole pages and sglang.num_reserved_decode_tokens "
            f"({reserved}) are more than the decode worker's {capacity}"
        )

    def can_resume(self) -> bool:
        """Whether the head of the retracted queue fits."""
        budget = self._scheduler.tree_cache.room_tokens - self._reserved_tokens * self._active()
        return self._has_row() and self._paged(self.retracted_queue[0].num_tokens - 1) + self._reserved_tokens <= budget

    def _move_resumed(self, batch: Batch) -> None:
        scheduler, queue = self._scheduler, self.retracted_queue
        while queue:
            sequence = queue[0]
            if self.can_resume():
                scheduler.lock_prefix(sequence, 0)
                self._allocate(sequence, sequence.num_tokens - 1)
                sequence.state = State.LOADED
                scheduler.waiting.append(queue.popleft())
            elif scheduler.holders or self.departed:
                return
            else:
                scheduler.give_up(queue.popleft(), self._why_never("resume it", sequence.num_tokens - 1), batch)

    def has_place_to_reserve(self) -> bool:
        buffers = len(self._transfer_queue) + len(self._deferred_releases)
        return self._has_row() and buffers < _METADATA_BUFFERS_PER_SLOT * self._scheduler.slots

    def lock_if_it_fits(self, sequence: Sequence, running_tokens: int, longest_running: int) -> bool:
        """Each request is to keep a reserve, and any one must be able to finish if all that run are retracted."""
        scheduler, prompt = self._scheduler, sequence.prompt_length
        hit = scheduler.lock_prefix(sequence, prompt)
        kept = max(self._reserved_tokens * self._active(), longest_running - running_tokens)
        to_finish = prompt + clipped_output(sequence, scheduler.clip_max_new_tokens) - running_tokens
        if max(self._paged(prompt) + self._reserved_tokens, to_finish) - hit <= scheduler.tree_cache.room_tokens - kept:
            return True
        scheduler.free(sequence)
        return False

    def longest(self, sequences: list[Sequence]) -> int:
        """The greatest length that admission expects one of them to reach."""
        clip = self._scheduler.clip_max_new_tokens
        return max([sequence.prompt_length + clipped_output(sequence, clip) for sequence in sequences], default=0)

    def _move_preallocated(self, batch: Batch) -> None:
        scheduler, queue = self._scheduler, self._scheduler.prealloc_queue
        failed = [sequence for sequence in queue if self._receivers[sequence].failure] if self.has_failures else []
        self.has_failures = False
        for sequence in failed:
            queue.remove(sequence)
        if queue and self.has_place_to_reserve():
            self._reserve(batch)
        for sequence in failed:
            sequence.reason = self._receivers[sequence].failure
            scheduler.retire(sequence, "failed")
            batch.refused.append(sequence)

    def _reserve(self, batch: Batch) -> None:
        scheduler, queue = self._scheduler, self._scheduler.prealloc_queue
        running = scheduler.running.rest + self.departed
        running_tokens, longest = sum([sequence.num_tokens for sequence in running]), self.longest(running)
        while queue and self.has_place_to_reserve():
            sequence = queue[0]
            if self.lock_if_it_fits(sequence, running_tokens, longest):
                self._allocate(sequence, sequence.prompt_length)
                sequence.state = State.RESERVED
                sequence.missing_tokens = (sequence.blocks - sequence.published) * scheduler.block_size
                self._transfer_queue[queue.popleft()] = self._receivers[sequence]
                self.unannounced.append(sequence)
                scheduler.notify("reserved", sequence)
            elif scheduler.holders or self.departed:
                return
            else:
                reason = self._why_never("reserve memory for it", sequence.prompt_length)
                scheduler.give_up(queue.popleft(), reason, batch)

    # Transfers

    def _announce_reservations(self) -> None:
        for sequence in self.unannounced:
            if not (receiver := self._receivers[sequence]).failure:
                receiver.deadline_ms = self._scheduler.now + _WAITING_TIMEOUT_MS
                self._scheduler.send("reserved", sequence)
        self.unannounced.clear()

    def _move_transferred(self, batch: Batch) -> None:
        scheduler, unknown_to_source = self._scheduler, []
        for sequence, receiver in list(self._transfer_queue.items()):
            if not receiver.has_kv and scheduler.now >= receiver.deadline_ms:
                self._fail(
                    receiver, f"its KV did not come within {_WAITING_TIMEOUT_MS / 1000:.0f} s of the reservation"
                )
            if receiver.failure:
                del self._transfer_queue[sequence]
                sequence.status, sequence.reason = "failed", receiver.failure
                batch.refused.append(sequence)
                if receiver.deadline_ms == inf:
                    unknown_to_source.append(sequence)
                else:
                    receiver.deadline_ms = scheduler.now + _DEFERRED_RELEASE_MS
                    self._deferred_releases[sequence] = receiver
                    self._tell_source(sequence, receiver)
            elif receiver.has_kv:
                del self._transfer_queue[sequence], self._receivers[sequence]
                sequence.state = State.LOADED
                sequence.num_tokens = min(sequence.prompt_length + 1, sequence.limit)
                scheduler.waiting.append(sequence)
                scheduler.notify("activated", sequence)
        for sequence in unknown_to_source:
            scheduler.retire(sequence, "failed")

    def _resolve_deferred_releases(self) -> None:
        for sequence, receiver in list(self._deferred_releases.items()):
            if receiver.source_has_stopped or self._scheduler.now >= receiver.deadline_ms:
                del self._deferred_releases[sequence]
                self._scheduler.retire(sequence, "failed")

    def _join_running(self, batch: Batch) -> None:
        """One that asks for no more than the source's token ends here."""
        scheduler, waiting = self._scheduler, self._scheduler.waiting
        free_slots = scheduler.slots - len(scheduler.running) - len(self.departed)
        joining = [waiting.popleft() for _ in range(min(free_slots, len(waiting)))]
        for sequence in joining:
            batch.admitted.append((sequence, 0))
            scheduler.tree_cache.checkpoint(sequence, sequence.num_computed_tokens)
        for sequence in joining:
            sequence.state = State.RUNNING
            if sequence.num_tokens == sequence.limit or sequence in scheduler.to_finish:
                scheduler.retire(sequence, scheduler.to_finish.get(sequence, "completed"), checkpoint=True)
                batch.finished.append(sequence)
            else:
                scheduler.running.append(sequence)
