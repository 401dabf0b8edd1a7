"""Ways out of the dead ends of Dynamo's vLLM model. They change nothing in a run that Dynamo can finish."""

from harness.engine.batch import Batch, Pass, Unblocked
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import Sequence, State
from harness.engine.vllm.block_pool import Hit
from harness.engine.vllm.dynamo import DynamoVllm
from harness.engine.vllm.kv_cache_manager import blocks_among
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv

_LIVELOCK_PASSES = 16
"""Passes that preempt everyone who could emit, beyond two for each waiting request, before it counts as a livelock."""


class DeadlockFreeVllm(DynamoVllm):
    __slots__ = ("_may_chunk", "_one_at_a_time", "_passes_without_token", "_starved", "_too_long_unchunked")

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        self._too_long_unchunked: Sequence | None = None
        self._may_chunk: Sequence | None = None
        """May be chunked although chunked prefill is off."""
        self._starved: Sequence | None = None
        """The last sequence that lost its token in this pass, if all did."""
        self._passes_without_token = 0
        self._one_at_a_time = False

    # A request that could not go on even alone ends.

    def requeue(self, victim: Sequence, batch: Batch) -> None:
        if reason := self.exceeds_capacity(victim):
            self.refuse(victim, reason, batch, admitted=True)
        else:
            super().requeue(victim, batch)

    def rejection(self, sequence: Sequence) -> str | None:
        return super().rejection(sequence) or self.exceeds_budget(sequence)

    def exceeds_budget(self, sequence: Sequence) -> str | None:
        """Without chunked prefill, Dynamo keeps a prompt above the budget at the head of the queue for ever."""
        if self.enable_chunked_prefill or self.role == "decode" or self.running or sequence is self._may_chunk:
            return None
        if (hits := self.hits_if_it_fits(sequence)) is None:
            return None
        uncached = sequence.prompt_length - (hits[-1][2] * self.block_size if hits else 0)
        if uncached <= self.max_num_batched_tokens:
            return None
        return (
            f"chunked prefill is off, and its {uncached} uncached prompt tokens "
            f"exceed max_num_batched_tokens {self.max_num_batched_tokens}"
        )

    # A blocked head of the queue is passed, or chunked.

    def fits_unchunked(self, sequence: Sequence, first: int) -> bool:
        fits = sequence is self._may_chunk or super().fits_unchunked(sequence, first)
        self._too_long_unchunked = None if fits else sequence
        return fits

    def break_deadlock(self) -> Unblocked | None:
        if not self.waiting or self.running:
            return None
        head, holder = self.waiting[0], self.first_loaded()
        if holder is not None and holder is not head:
            self.waiting.remove(holder)
            self.waiting.appendleft(holder)
            return Unblocked(head, holder)
        if head is self._too_long_unchunked:
            # Alone it would never have been preempted, so it may recompute its prompt in chunks.
            self._may_chunk, self._too_long_unchunked = head, None
            return Unblocked(head, None)
        return None

    # Admission ignores the lookahead, so Dynamo can admit and preempt the same requests for ever.

    def allocate_lookahead(self, batch: Batch) -> None:
        last_victim = batch.sampled[-1 if self.preempt_first else 0]
        super().allocate_lookahead(batch)
        if batch.sampled:
            self._passes_without_token, self._one_at_a_time = 0, False
        else:
            self._starved = last_victim

    def update_from_output(self, batch: Batch) -> Pass:
        if self._starved is not None:
            self._watch_for_livelock(self._starved, batch)
            self._starved = None
        return super().update_from_output(batch)

    def _watch_for_livelock(self, blocked: Sequence, batch: Batch) -> None:
        holders = [sequence for sequence in self.requests if sequence.blocks]
        if batch.prefill_ms and any(sequence.state == State.HELD for sequence in holders):
            return  # Time passes, so the release will come.
        self._passes_without_token += 1
        if self._passes_without_token > _LIVELOCK_PASSES + 2 * len(self.waiting) and not self._one_at_a_time:
            self._one_at_a_time = True
            batch.unblocked = Unblocked(blocked, holders[0] if holders else None)

    def hits_if_it_fits(self, sequence: Sequence) -> list[Hit] | None:
        if not self._one_at_a_time:
            return super().hits_if_it_fits(sequence)
        if self.running:
            return None
        tokens = self.tokens_for_next_step(sequence)
        if (hits := self.kv_cache_manager.get_computed_blocks(sequence, tokens)) is None:
            return None
        # Dynamo's test also counts blocks in use among the hits that it then drops.
        needed = cdiv(tokens, self.block_size) - blocks_among(hits, in_use=True)
        return hits if needed <= self.block_pool.available else None
