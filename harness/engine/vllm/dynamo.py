"""Dynamo's model of vLLM: one token budget a pass, running requests first, and preemption by recompute.

A pass first gives each running request the tokens that it lacks, as far as the budget goes, and preempts if it needs
their blocks. Unless it preempted, it then admits from the head of the queue while slots, budget and memory last. Every
request whose tokens are then all computed gets one more.

A prefill worker holds a finished request's blocks. A decode worker tries one reservation between passes, and queues a
handoff like any request once its KV has arrived.

A `Sequence` is vLLM's `Request`. `dynamo_deadlocks.py` has what we do where these rules would hang or abort.
"""

from harness.engine.batch import Batch, Pass
from harness.engine.scheduler import ReportOptions, Scheduler
from harness.engine.sequence import Sequence, State
from harness.engine.speculation import Speculator
from harness.engine.vllm.block_pool import Hit
from harness.engine.vllm.kv_cache_manager import KvCacheManager, VllmRunningQueue
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv


class DynamoVllm(Scheduler):
    # With more than 30 attributes in an object's dict, CPython looks up all of them, and its methods, the slow way.
    __slots__ = (
        "_lookahead_blocks", "_preempted", "_token_budget", "block_pool", "enable_chunked_prefill", "kv_cache_manager",
        "max_num_batched_tokens", "preempt_first",
    )  # fmt: skip

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        config = pool.rank
        self.max_num_batched_tokens = config.max_num_batched_tokens
        self.enable_chunked_prefill = config.enable_chunked_prefill
        self.preempt_first = config.preemption_mode == "fifo"
        self.kv_cache_manager = KvCacheManager(config, report.per_token, self.kv_events)
        self.block_pool = self.kv_cache_manager.block_pool
        self.running = VllmRunningQueue(config, self.block_pool)

        # Of the pass being scheduled.
        self._token_budget = 0
        self._preempted = False
        self._lookahead_blocks = 0

    def add_request(self, sequence: Sequence) -> None:
        self.limit_output(sequence)
        super().add_request(sequence)

    def free(self, sequence: Sequence) -> None:
        self.kv_cache_manager.free(sequence, sequence.num_computed_tokens)

    # Schedule

    def schedule(self) -> Batch:
        batch = Batch()
        self._preempted = False
        self._schedule_running(batch)
        if self.waiting:
            self._schedule_waiting(batch)
        if self.report.load:
            batch.load = self.measure_batch(batch)
        for sequence in self.running.rest:
            if sequence.num_computed_tokens == sequence.num_tokens:
                if sequence.num_tokens < sequence.limit:
                    batch.sampled.append(sequence)
                else:
                    self.complete(sequence)
                    batch.finished.append(sequence)
        if batch.finished:
            self.running.remove_ended()
        if self.speculator and batch.sampled:
            self.allocate_lookahead(batch)
        return batch

    def _schedule_running(self, batch: Batch) -> None:
        running = self.running
        index = running.schedule_steady(batch)
        self._token_budget = self.max_num_batched_tokens - index
        # As in Dynamo, the index is not moved back for a victim in front of it, so someone misses this pass.
        while index < len(running) and self._token_budget > 0:
            sequence = running[index]
            if self._schedule_request(sequence, [], batch):
                index += 1
            elif sequence.state == State.RUNNING:
                break

    def _schedule_waiting(self, batch: Batch) -> None:
        while self.waiting and len(self.running) < self.max_num_seqs and not self._preempted:
            sequence = self.next_waiting()
            if sequence is None:
                return
            if reason := self.rejection(sequence):
                self.waiting.remove(sequence)
                self.refuse(sequence, reason, batch, admitted=bool(sequence.spans))
                continue
            hits = self.hits_if_it_fits(sequence) if sequence.state != State.LOADED else []
            if hits is None or not self._schedule_request(sequence, hits, batch):
                return
            self.waiting.remove(sequence)
            sequence.state = State.RUNNING
            self.running.append(sequence)
            batch.admitted.append((sequence, hits[-1][2] * self.block_size if hits else 0))
            first, end = batch.scheduled[sequence]
            if first == end and not self._token_budget:
                return

    def next_waiting(self) -> Sequence | None:
        """While handoffs wait for memory, a preempted request may not take it from them."""
        return self.first_loaded() if self.prealloc_queue else self.waiting[0]

    def rejection(self, sequence: Sequence) -> str | None:
        """Why the sequence can never be admitted, if that is so."""
        if reason := self.exceeds_context(sequence):
            return reason
        needed = cdiv(sequence.num_tokens, self.block_size)
        if needed > self.num_blocks:
            return f"the prompt needs {needed} blocks, and the worker has {self.num_blocks}"
        return None

    def hits_if_it_fits(self, sequence: Sequence) -> list[Hit] | None:
        """The test for admission: all its known tokens must fit, and not only its first chunk."""
        return self.kv_cache_manager.get_computed_blocks(sequence, sequence.num_tokens)

    def _schedule_request(self, sequence: Sequence, hits: list[Hit], batch: Batch) -> bool:
        """Schedule as many of its tokens as the budget allows. False if it is blocked, or preempts itself."""
        first = sequence.num_computed_tokens
        if hits:
            first += hits[-1][2] * self.block_size
        if not self.enable_chunked_prefill and not self.fits_unchunked(sequence, first):
            return False
        num_new_tokens = sequence.num_tokens - first
        if num_new_tokens > self._token_budget:
            if not self._token_budget:
                return False
            num_new_tokens = self._token_budget
        end = first + num_new_tokens
        while not self.kv_cache_manager.allocate_slots(sequence, end, hits):
            if self.preempt_one(batch) in (None, sequence):
                return False
        sequence.num_computed_tokens = end
        self.kv_cache_manager.cache_visible_blocks(sequence, sequence.num_computed_tokens)
        self._token_budget -= num_new_tokens
        batch.scheduled[sequence] = (first, end)
        return True

    def fits_unchunked(self, sequence: Sequence, first: int) -> bool:
        return sequence.prompt_length - first <= self._token_budget

    # Preempt

    def preempt_one(self, batch: Batch, *, computed: bool = False) -> Sequence | None:
        """Preempt the newest running request or, under `fifo`, the oldest. If `computed`, its work is not undone."""
        if not self.running:
            return None
        victim = self.running.pop(0 if self.preempt_first else -1)
        self._preempted = True
        if not computed:
            first, end = batch.scheduled.pop(victim, (0, 0))
            self._token_budget += end - first
        self.requeue(victim, batch)
        return victim

    def requeue(self, victim: Sequence, batch: Batch) -> None:
        self.free(victim)
        self.prealloc_blocked = False
        victim.num_computed_tokens = 0
        victim.state, victim.preempted = State.WAITING, True
        self.waiting.appendleft(victim)
        batch.preempted.append(victim)

    # Update

    def update_from_output(self, batch: Batch) -> Pass:
        result, tick = Pass(batch), self.running.tick
        result.outputs += batch.finished
        for sequence in self.running.advance():
            self.complete(sequence)
            result.outputs.append(sequence)
        ended = False
        for sequence in batch.sampled:
            generated = sequence.generated
            if self.speculator:
                self._append_burst(sequence, self.speculator, tick)
                result.emitted += sequence.generated - generated - 1
            else:
                sequence.emit(tick)
            if self.report.per_token:
                result.tokens += [(sequence, index) for index in range(generated, sequence.generated)]
            if sequence.num_tokens == sequence.limit:
                self.complete(sequence)
                ended = True
            if sequence.status or not generated:
                result.outputs.append(sequence)
        if self._lookahead_blocks:
            self.block_pool.give_back(self._lookahead_blocks)
            self._lookahead_blocks = 0
        if ended:
            self.running.remove_ended()
        return result

    # Speculative decoding

    def allocate_lookahead(self, batch: Batch) -> None:
        """Take blocks for the longest burst of every sampled sequence, and preempt until they fit."""
        size = self.block_size
        while batch.sampled:
            needed = sum(cdiv(self.tokens_for_next_step(s), size) - cdiv(s.num_tokens, size) for s in batch.sampled)
            if needed <= self.block_pool.available:
                self.block_pool.take(needed)
                self._lookahead_blocks = needed
                return
            self.preempt_one(batch, computed=True)
            batch.sampled = [sequence for sequence in batch.sampled if sequence.state == State.RUNNING]

    def _append_burst(self, sequence: Sequence, speculator: Speculator, tick: int) -> None:
        for _ in range(speculator.burst(sequence.limit - sequence.num_tokens)):
            if self.report.per_token:
                # Each block that a burst fills is a KV event of its own.
                sequence.num_computed_tokens = sequence.num_tokens
                self.kv_cache_manager.cache_visible_blocks(sequence, sequence.num_computed_tokens)
            sequence.emit(tick)
        used = cdiv(sequence.num_tokens, self.block_size) - sequence.blocks
        sequence.blocks += used
        self._lookahead_blocks -= used
        sequence.num_computed_tokens = sequence.num_tokens - 1
        self.kv_cache_manager.cache_visible_blocks(sequence, sequence.num_computed_tokens)

    # Waiting for remote KV, on a decode worker

    def between_passes(self) -> Sequence | None:
        if self.prealloc_queue and len(self.running) >= self.max_num_seqs:
            self.prealloc_blocked = True
        return self.try_reserve()

    def reserve(self, sequence: Sequence) -> bool:
        hits = self.block_pool.find_longest_cache_hit(sequence, sequence.prompt_length // self.block_size)
        return self.kv_cache_manager.allocate_slots(sequence, sequence.prompt_length, hits)

    def load(self, sequence: Sequence) -> None:
        self.limit_output(sequence)
        self.kv_cache_manager.cache_visible_blocks(sequence, sequence.num_computed_tokens)
        self.queue_loaded(sequence)

    def queue_loaded(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def first_loaded(self) -> Sequence | None:
        return next((sequence for sequence in self.waiting if sequence.state == State.LOADED), None)

    def _length_waiting_to_decode(self, sequence: Sequence) -> int | None:
        if self.role == "decode":
            return sequence.prompt_length
        return sequence.num_tokens if sequence.preempted else None
