"""Ways out of the dead ends of Dynamo's SGLang model. They change nothing in a run that Dynamo can finish."""

from harness.engine.batch import Batch, Unblocked
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import Sequence, State
from harness.engine.sglang.dynamo import DynamoSglang
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv


class DeadlockFreeSglang(DynamoSglang):
    __slots__ = ("_starved", "forced_next")

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        self.forced_next: Sequence | None = None
        """Goes first in the next pass, whatever the budgets say."""
        self._starved: dict[Sequence, Sequence | None] = {}
        """Maps each request retracted while running alone to the request that held the memory."""

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        self._starved.pop(sequence, None)
        if sequence is self.forced_next:
            self.forced_next = None

    # A request that could not be admitted even alone is rejected.

    def rejection(self, sequence: Sequence) -> str | None:
        if sequence.serial or sequence.num_computed_tokens:
            return None
        size, length = self.block_size, sequence.prompt_length
        needed = cdiv(length, size) + min(sequence.limit - length, self.clip_max_new_tokens) // size + 1
        if needed > self.num_blocks:
            return f"its admission needs {needed} blocks, output included, and the worker has {self.num_blocks}"
        if self.prefill_cost(sequence, 0) is None:
            return (
                f"in pages of {size} tokens, its first chunk fits no pass under max_prefill_tokens "
                f"{self.max_prefill_tokens} and chunked_prefill_size {self.chunked_prefill_size}"
            )
        return None

    # The last running request is retracted too, where Dynamo would spin. It comes back when its next token fits.

    def never_retracted(self, batch: Batch) -> int:
        """One, if the next pass may find more memory: a request is finishing, or a new victim will join."""
        return int(bool(batch.finished or (self.prebuilt and self.max_num_seqs > 1)))

    def retract(self, victim: Sequence, batch: Batch) -> None:
        if reason := self.exceeds_capacity(victim):
            self.refuse(victim, reason, batch, admitted=True)
            return
        super().retract(victim, batch)
        if not self.running:
            holder = self._starved[victim] = next((s for s in self.requests if s.blocks), None)
            batch.unblocked = Unblocked(victim, holder)

    def prefill_cost(self, sequence: Sequence, prefilled: int) -> tuple[int, int, int] | None:
        if sequence in self._starved and not self._next_token_fits(sequence):
            return None
        return super().prefill_cost(sequence, prefilled)

    def _next_token_fits(self, sequence: Sequence) -> bool:
        return self.new_pages_next_decode(sequence) <= self.tree_cache.room

    # When all requests wait, one that holds memory is forced through.

    def break_deadlock(self) -> Unblocked | None:
        stuck = all(sequence.state in (State.WAITING, State.PENDING) for sequence in self.requests)
        if not (self.waiting and stuck) or self.forced_next:
            return None
        blocked = self.prealloc_queue[0] if self.prealloc_queue else self.waiting[0]
        holders = [sequence for sequence in self.waiting if sequence.blocks and sequence is not blocked]
        reported = self._starved.get(blocked)
        holder = reported if reported in holders else next(iter(holders), None)
        if self.prealloc_queue and not holder:
            return None
        self.forced_next = holder or blocked
        return Unblocked(blocked, holder, is_news=holder is None or holder is not reported)

    def get_new_batch_prefill(self, batch: Batch) -> None:
        """A forced request prefills all that it lacks. Other part-prefilled ones give up their pages if need be."""
        if (sequence := self.forced_next) is None:
            super().get_new_batch_prefill(batch)
            return
        self.waiting.remove(sequence)
        reason, self.forced_next = self.rejection(sequence), None
        if reason:
            self.refuse(sequence, reason, batch, admitted=False)
            return
        for other in reversed(self.waiting):
            if other.blocks and not self._next_token_fits(sequence):
                super().retract(other, batch)
        self.prepare_for_extend(sequence, sequence.num_tokens, batch)
