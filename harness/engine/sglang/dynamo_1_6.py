"""What Dynamo 1.6 changed in its model of SGLang.

A pass is a prefill batch or a decode step, and never both. A request is matched against the cache once, as a whole,
and only what it lacks counts against the budgets. Its first token comes with its last chunk.
"""

from harness.engine.batch import Batch, Load, Pass, Unblocked
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import Sequence
from harness.engine.sglang.dynamo_deadlocks import DeadlockFreeSglang
from harness.engine.sglang.new_token_ratio import NewTokenRatio
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv

_CONSERVATIVENESS_WITH_RANKS = 0.3
_RETRACT_DECODE_STEPS = 20


class Sglang16(DeadlockFreeSglang):
    __slots__ = ("_has_siblings", "_is_stuck", "_too_long")

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        if (ranks := pool.role.dp_size) > 1 and pool.rank.rule_set.ranks_share_chunk:
            self.chunked_prefill_size //= ranks
            conservativeness = pool.rank.sglang.schedule_conservativeness
            self.new_token_ratio = NewTokenRatio(conservativeness * _CONSERVATIVENESS_WITH_RANKS)
        self._has_siblings = ranks > 1 and self.role == "decode"
        self._is_stuck = False
        """Whether a request runs, and yet no rank of the worker could do anything in the last pass."""
        self._too_long = False
        """Whether a prompt that reaches `max_model_len` has come since the last pass began."""

    def announces_without_caching(self) -> bool:
        return False

    def add_request(self, sequence: Sequence) -> None:
        self.limit_output(sequence)
        self._too_long = self._too_long or bool(self.exceeds_context(sequence))
        super().add_request(sequence)

    def add_handoff(self, sequence: Sequence) -> bool:
        self.limit_output(sequence)
        sequence.reason = self.exceeds_context(sequence)
        return sequence.reason is None and super().add_handoff(sequence)

    def rejects_in_queue(self) -> bool:
        return self._too_long

    def schedule(self) -> Batch:
        batch = Batch()
        if self._too_long:
            self._reject_too_long(batch)
        self.admit(batch)
        if self.report.load:
            batch.load = self.measure_pass(batch)
        if batch.scheduled:
            self.running.unbatch()  # They sit this pass out.
            self._sample_first_tokens(batch)
        elif not (self.running and self.update_running_batch(batch)):
            self.new_token_ratio.after_pass(False)
        self._is_stuck = False
        return batch

    def _reject_too_long(self, batch: Batch) -> None:
        self._too_long = False
        for sequence in list(self.waiting):
            if reason := self.exceeds_context(sequence):
                self.waiting.remove(sequence)
                self.refuse(sequence, reason, batch, admitted=False)

    def measure_pass(self, batch: Batch) -> Load:
        load = super().measure_pass(batch)
        return load._replace(decoding=()) if batch.scheduled else load

    def acceptance(self, result: Pass, load: Load) -> tuple[int, int]:
        if result.batch.scheduled:
            return 0, 0
        steps = len(result.batch.sampled)
        return (sum(self.speculator.latest(steps)), steps) if self.speculator else (result.emitted, result.emitted)

    # Prefill

    def tokens_held(self, sequence: Sequence) -> int:
        if sequence.num_computed_tokens or not self.memory.enable_caching:
            return sequence.num_computed_tokens
        return (
            self.tree_cache.peek(sequence.path, self.tokens_to_match(sequence, 0) // self.block_size) * self.block_size
        )

    def tokens_to_match(self, sequence: Sequence, end: int) -> int:
        """The last token must be computed to get the next one."""
        return sequence.num_tokens - (sequence.num_tokens < sequence.limit)

    def is_cut(self, extend_len: int, rem_chunk_tokens: int) -> bool:
        return cdiv(extend_len, self.block_size) * self.block_size > rem_chunk_tokens

    def note_admission(self, sequence: Sequence, reused: int, is_first_chunk: bool, batch: Batch) -> None:
        if is_first_chunk:
            batch.admitted.append((sequence, reused))

    def _sample_first_tokens(self, batch: Batch) -> None:
        """Nobody is retracted for them: unless all fit, only last tokens come, which need no memory."""
        pages = 0
        for sequence in batch.scheduled:
            if sequence.num_computed_tokens < sequence.num_tokens:
                continue
            if sequence.num_tokens == sequence.limit:
                self.running.remove(sequence)
                batch.finished.append(sequence)
            else:
                batch.sampled.append(sequence)
                pages += sequence.num_tokens + 1 < sequence.limit and sequence.num_tokens % self.block_size == 0
        if not self.take_pages(pages):
            batch.sampled = [sequence for sequence in batch.sampled if sequence.num_tokens + 1 == sequence.limit]

    def append_tokens(self, sequence: Sequence, batch: Batch, tick: int) -> None:
        if not batch.scheduled:
            super().append_tokens(sequence, batch, tick)
        elif sequence.num_tokens + 1 == sequence.limit:
            sequence.emit(tick)
        else:
            self.append_token(sequence, tick)

    # Decode

    def requeue(self, victims: list[Sequence]) -> None:
        """They go to the back, and the ratio starts again from how far the others have come."""
        self.waiting.extend(victims)
        made = wanted = 0
        for sequence in self.running:
            made += sequence.generated + _RETRACT_DECODE_STEPS
            wanted += sequence.limit - sequence.prompt_length
        self.new_token_ratio.value = min(made / (wanted + 1), 1.0)

    # Our ways out. While another rank's passes take time, a handoff may yet come and be retracted.

    def never_retracted(self, batch: Batch) -> int:
        return 1 if self._has_siblings and not self._is_stuck else super().never_retracted(batch)

    def on_idle(self) -> None:
        super().on_idle()
        self._is_stuck = bool(self.running)

    def tries_again(self) -> bool:
        return self._is_stuck

    # Hits are not charged, so only a dead end shows that a request can never be admitted.

    def rejection(self, sequence: Sequence) -> str | None:
        too_large = cdiv(sequence.prompt_length, self.block_size) > self.num_blocks
        return super().rejection(sequence) if too_large or sequence is self.forced_next else None

    def break_deadlock(self) -> Unblocked | None:
        unblocked = super().break_deadlock()
        if unblocked and self.forced_next and self.rejection(self.forced_next):
            return Unblocked(unblocked.blocked, unblocked.holder, is_news=False)
        return unblocked
