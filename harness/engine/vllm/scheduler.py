"""vLLM's scheduler: one token budget a pass, running requests first, and preemption by recompute.

A batch first gives each running request the tokens that it lacks, as far as the budget goes, and preempts if it needs
their blocks. Unless it preempted, it then admits while slots, budget and memory last. Choosing a batch takes blocks and
publishes them; delivering it adds tokens, ends requests and frees their blocks.

Under asynchronous scheduling a batch is chosen before the one ahead of it is delivered. A running request whose known
tokens are all computed then has a token *due*, which counts towards its length.

A prefill worker holds a finished request's blocks. A decode worker gives a handoff blocks when it reaches the head of
the queue, and *parks* it, with no slot, until its KV has been read. `nixl.py` has the leases and the reads.

A `Sequence` is vLLM's `Request`. Where vLLM would wait for ever, we end the request with the limit that it broke.
"""

from bisect import insort
from collections import deque

from harness.engine.batch import Batch, Pass
from harness.engine.polling import PollingScheduler
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import Sequence, State
from harness.engine.vllm.block_pool import NO_HITS, Hit
from harness.engine.vllm.kv_cache_manager import KvCacheManager, VllmRunningQueue, blocks_among
from harness.engine.vllm.nixl import NixlConnector
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv


def _urgency(sequence: Sequence) -> tuple[int, int]:
    """The order of the priority policy: the least goes first, and the greatest is preempted first."""
    return -sequence.priority, sequence.serial


class VllmScheduler(PollingScheduler):
    # With more than 30 attributes in an object's dict, CPython looks up all of them, and its methods, the slow way.
    __slots__ = (
        "_arrivals", "_deferred_frees", "_defers_frees", "_failed_loads", "_in_flight", "_part_computed",
        "_recomputes_failed_loads", "_token_budget", "block_pool", "by_priority", "connector", "enable_chunked_prefill",
        "inadmissible", "kv_cache_manager", "max_num_batched_tokens", "parked",
    )  # fmt: skip

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        config = pool.rank
        self.max_num_batched_tokens = config.max_num_batched_tokens
        self.max_num_seqs = min(self.max_num_seqs, self.max_num_batched_tokens)  # vLLM starts with no more.
        self.enable_chunked_prefill = config.enable_chunked_prefill
        self.by_priority = config.vllm.scheduling_policy == "priority"
        self.kv_cache_manager = KvCacheManager(config, report.per_token, self.kv_events)
        self.block_pool = self.kv_cache_manager.block_pool
        self.running = VllmRunningQueue(config, self.block_pool)
        self.inadmissible: list[tuple[Sequence, str]] = []
        """Arrivals that are too long, with the reason. The next batch refuses them."""
        self._arrivals = 0
        self._token_budget = 0

        self.connector = NixlConnector(self, config.vllm.kv_lease_duration)
        self.parked: deque[Sequence] = deque()
        """vLLM's `kv_holding_waiting`: handoffs that have their blocks. They go before the waiting ones."""
        self._recomputes_failed_loads = config.vllm.kv_load_failure_policy == "recompute"
        self._failed_loads: set[Sequence] = set()
        self._part_computed: set[Sequence] = set()
        self._defers_frees = self.async_scheduling and self.role == "decode"
        """A transfer must not land in a block that a pass is still writing."""
        self._in_flight: list[Batch] = []
        """If frees are deferred: the batches that compute something, and have been chosen but not delivered."""
        self._deferred_frees: list[tuple[Batch, Sequence]] = []

    # Arrivals and aborts

    def add_request(self, sequence: Sequence) -> None:
        self._add(sequence, State.WAITING)

    def add_handoff(self, sequence: Sequence) -> bool:
        if self._add(sequence, State.PENDING):
            self.connector.expect(sequence)
        else:
            self.connector.give_up(sequence, tell_source=True)
        return True

    def _add(self, sequence: Sequence, state: int) -> bool:
        self.requests[sequence] = None
        if reason := self._too_long(sequence):
            self.inadmissible.append((sequence, reason))
            return False
        if self.max_model_len is not None:
            sequence.limit = min(sequence.limit, self.max_model_len)
            sequence.max_length = min(sequence.max_length, self.max_model_len)
        self._arrivals += 1
        sequence.state, sequence.serial = state, self._arrivals
        self._enqueue(self.waiting, sequence)
        return True

    def _enqueue(self, queue: deque[Sequence], sequence: Sequence, *, in_front: bool = False) -> None:
        if self.by_priority:
            insort(queue, sequence, key=_urgency)
        elif in_front:
            queue.appendleft(sequence)
        else:
            queue.append(sequence)

    def _take_aborts(self) -> None:
        """A request that has ended is not affected, even if its blocks are still held."""
        for message, sequence in self.inbox:
            if message == "abort" and sequence.state != State.ABSENT and sequence.status is None:
                self._dequeue(sequence)
                sequence.status = "canceled"
                self.connector.give_up(sequence, tell_source=sequence.state == State.PENDING)
                if sequence.state != State.RESERVED:  # Else its blocks wait for the end of the read.
                    self.release(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence.state == State.RUNNING:
            self.running.remove(sequence)
        else:
            (self.parked if sequence in self.parked else self.waiting).remove(sequence)

    def has_waiting(self) -> bool:
        return bool(self.waiting or self.parked or self.inadmissible)

    def is_idle(self) -> bool:
        if self.inbox or self.running or self.waiting or self.inadmissible or self._deferred_frees:
            return False
        return self.role == "agg" or (self.connector.is_idle() and not self.parked_and_ready())

    def parked_and_ready(self) -> list[Sequence]:
        return [sequence for sequence in self.parked if sequence.state != State.RESERVED] if self.parked else []

    def next_timer_ms(self) -> float:
        return self.connector.next_timer_ms()

    # Choosing a batch

    def schedule(self) -> Batch:
        batch = self.new_batch()
        if self.inbox:
            self._take_aborts()
        while self.inadmissible:
            sequence, reason = self.inadmissible.pop(0)
            self.refuse(sequence, reason, batch, admitted=False)
        self._token_budget = self.max_num_batched_tokens
        self._schedule_running(batch)
        if (self.waiting or self.parked) and not batch.preempted:
            self._schedule_waiting(batch)
        if self._defers_frees and (self.running.steady or batch.sampled or batch.scheduled):
            self._in_flight.append(batch)
        if self.role != "agg":
            self.connector.launch()
        return batch

    def _schedule_running(self, batch: Batch) -> None:
        self._token_budget -= self.running.carry_steady(batch)
        if not self.running.rest:
            return
        for sequence in self.running.rest.copy():
            if not self._token_budget:
                return
            if sequence.state != State.RUNNING:
                continue  # It has just been preempted.
            length = sequence.num_tokens
            if sequence.num_computed_tokens == length:
                length += 1
                if length >= sequence.max_length:
                    continue  # The due token is its last. A stop token is not foreseen, and costs a surplus step.
            end = min(length, sequence.num_computed_tokens + self._token_budget)
            if self._allocate_or_preempt(sequence, end, batch):
                self._compute(sequence, end, batch)
            elif sequence.state == State.RUNNING:
                return

    def _allocate_or_preempt(self, sequence: Sequence, num_tokens: int, batch: Batch) -> bool:
        """False if the sequence itself is the victim, or if the victim's blocks cannot be freed yet."""
        while not self.kv_cache_manager.allocate_slots(sequence, num_tokens, NO_HITS):
            victim = max(self.running, key=_urgency) if self.by_priority else self.running[-1]
            if self._is_in_flight(victim):
                return False
            self._preempt(victim, batch)
            if victim is sequence:
                return False
        return True

    def _preempt(self, victim: Sequence, batch: Batch) -> None:
        """Its blocks are free at once. A token that is due is still delivered."""
        self.running.remove(victim)
        if victim in batch.scheduled:
            first, end = batch.scheduled.pop(victim)
            self._token_budget += end - first
        elif victim in batch.sampled:
            self._token_budget += 1
        if victim in batch.sampled:
            batch.sampled.remove(victim)
        self.free(victim)
        victim.state, victim.preempted = State.WAITING, True
        self._enqueue(self.waiting, victim, in_front=True)
        batch.preempted.append(victim)

    def _compute(self, sequence: Sequence, end: int, batch: Batch) -> None:
        """Put the sequence's tokens up to `end` in the batch. A block is published once its tokens are known."""
        first, known = sequence.num_computed_tokens, sequence.num_tokens
        self._token_budget -= end - first
        sequence.num_computed_tokens = end
        is_decode = first >= known - 1 and (first >= sequence.prompt_length or sequence.state == State.LOADED)
        if not is_decode:
            batch.scheduled[sequence] = (first, end)
        if is_decode and (end > known or not self.async_scheduling):
            self.kv_cache_manager.cache_visible_blocks(sequence, known)
        else:
            self.kv_cache_manager.cache_blocks(sequence, end)
        if end < known:
            self._part_computed.add(sequence)
        else:
            batch.sampled.append(sequence)
            if self._part_computed:
                self._part_computed.discard(sequence)

    def _schedule_waiting(self, batch: Batch) -> None:
        """Nobody overtakes a request that does not fit, but a parked one whose KV has not come is passed over."""
        for sequence in self.parked_and_ready():
            if not self._has_slot_and_budget():
                return
            if sequence in self._failed_loads:
                self.free(sequence)
                sequence.state = State.WAITING
            if sequence.state == State.LOADED:
                self._activate(sequence, batch)
            elif not (self._admit(sequence, batch) or self._end_if_stuck(sequence, batch)):
                return
            self.parked.remove(sequence)
        while self.waiting and self._has_slot_and_budget():
            sequence = self.waiting[0]
            started = self._reserve(sequence) if sequence.state == State.PENDING else self._admit(sequence, batch)
            if not (started or (not self.parked and self._end_if_stuck(sequence, batch))):
                return
            self.waiting.popleft()

    def _has_slot_and_budget(self) -> bool:
        return self._token_budget > 0 and len(self.running) < self.max_num_seqs

    def hits_if_it_fits(self, sequence: Sequence, spare_blocks: int = 0) -> list[Hit] | None:
        """Look up all but its last token. None unless all its known tokens fit, and not only a first chunk."""
        pool, size = self.block_pool, self.block_size
        hits = pool.find_longest_cache_hit(sequence, (sequence.num_tokens - 1) // size)
        needed = cdiv(sequence.num_tokens, size) - blocks_among(hits, in_use=True)
        return hits if needed + spare_blocks <= pool.available else None

    def _admit(self, sequence: Sequence, batch: Batch) -> bool:
        if (hits := self.hits_if_it_fits(sequence)) is None:
            return False
        reused = hits[-1][2] * self.block_size if hits else 0
        end = min(sequence.num_tokens, reused + self._token_budget)
        if end < sequence.num_tokens and not self.enable_chunked_prefill:
            return False
        self.kv_cache_manager.allocate_slots(sequence, end, hits)
        sequence.num_computed_tokens = reused
        self._run(sequence, end, reused, batch)
        return True

    def _run(self, sequence: Sequence, end: int, reused: int, batch: Batch) -> None:
        self._compute(sequence, end, batch)
        sequence.state = State.RUNNING
        self.running.append(sequence)
        batch.admitted.append((sequence, reused))

    # Delivering a batch

    def update_from_output(self, batch: Batch) -> Pass:
        if self.inbox:
            self._take_aborts()
        if self._in_flight and self._in_flight[0] is batch:
            del self._in_flight[0]
            while self._deferred_frees and self._deferred_frees[0][0] is batch:
                self._free_now(self._deferred_frees.pop(0)[1])
        result = self.result_of(batch)
        for sequence in batch.sampled:
            if sequence.status is None:
                self._append_token(sequence, result)
            else:
                result.emitted -= 1
        return result

    def _append_token(self, sequence: Sequence, result: Pass) -> None:
        generated = sequence.generated
        if self.async_scheduling and sequence.state == State.RUNNING:
            self.kv_cache_manager.cache_visible_blocks(sequence, sequence.num_tokens)
        if sequence.num_tokens == sequence.limit:
            result.emitted -= 1  # vLLM samples at least once. A request that wants no token does not get it.
        else:
            sequence.emit(self.running.tick)
            if self.report.per_token:
                result.tokens.append((sequence, generated))
        if sequence.num_tokens == sequence.limit:
            self._dequeue(sequence)
            self.complete(sequence)
            if sequence.state == State.HELD:
                self.connector.hold(sequence)
        if sequence.status or not generated:
            result.outputs.append(sequence)

    def free(self, sequence: Sequence) -> None:
        self._failed_loads.discard(sequence)
        self._part_computed.discard(sequence)
        if self._is_in_flight(sequence):
            self._deferred_frees.append((self._in_flight[-1], sequence))
        else:
            self._free_now(sequence)

    def _free_now(self, sequence: Sequence) -> None:
        # The block that its last step filled stays cached only if that step's token was known when it was chosen.
        computed = sequence.num_computed_tokens
        if self.async_scheduling and computed >= sequence.num_tokens:
            computed -= 1
        self.kv_cache_manager.free(sequence, computed)
        sequence.num_computed_tokens = 0

    def _is_in_flight(self, sequence: Sequence) -> bool:
        return any(sequence in batch.scheduled or sequence in batch.sampled for batch in self._in_flight)

    # A handoff

    def _reserve(self, sequence: Sequence) -> bool:
        """Give it blocks for its prompt, unpublished, leaving those that part-computed requests still need."""
        owed = sum(cdiv(other.num_tokens, self.block_size) - other.blocks for other in self._part_computed)
        if (hits := self.hits_if_it_fits(sequence, owed)) is None:
            return False
        self.kv_cache_manager.allocate_slots(sequence, sequence.prompt_length, hits)
        sequence.state = State.RESERVED
        sequence.missing_tokens = (sequence.blocks - sequence.published) * self.block_size
        self._enqueue(self.parked, sequence)
        self.notify("reserved", sequence)
        self.connector.read(sequence)
        return True

    def _activate(self, sequence: Sequence, batch: Batch) -> None:
        """The last token of the prompt is computed again, which gives the first of the output."""
        self.notify("activated", sequence)
        sequence.num_computed_tokens = sequence.prompt_length - 1
        self._run(sequence, sequence.prompt_length, 0, batch)

    def poll(self) -> list[Sequence]:
        failed = []
        if self.role == "prefill":
            for sequence in self.connector.finished_sending():
                self.release(sequence)
        elif self.role == "decode":
            for sequence, failure in self.connector.finished_recving().items():
                if sequence.status is not None:
                    self.release(sequence)
                elif failure and not self._recomputes_failed_loads:
                    self.parked.remove(sequence)
                    sequence.status, sequence.reason = "failed", failure
                    self.release(sequence)
                    failed.append(sequence)
                else:
                    sequence.state = State.LOADED
                    if failure:
                        self._failed_loads.add(sequence)
        self.inbox.clear()
        return failed

    # Limits

    def _too_long(self, sequence: Sequence) -> str | None:
        if self.max_model_len is not None and sequence.prompt_length >= self.max_model_len:
            return f"its {sequence.prompt_length} prompt tokens leave no room under max_model_len {self.max_model_len}"
        needed = cdiv(sequence.prompt_length, self.block_size)
        if needed > self.num_blocks:
            return f"the prompt needs {needed} blocks, and the worker has {self.num_blocks}"
        return None

    def _end_if_stuck(self, sequence: Sequence, batch: Batch) -> bool:
        """End a request that could not be admitted, if nothing is left that could change that."""
        if self.running or self._deferred_frees or self.connector.is_busy:
            return False
        if self.hits_if_it_fits(sequence) is not None:
            reason = (
                f"chunked prefill is off, and its {sequence.num_tokens} tokens, less those that are cached, "
                f"exceed max_num_batched_tokens {self.max_num_batched_tokens}"
            )
        else:
            needed = cdiv(max(sequence.limit - 1, sequence.num_tokens), self.block_size)
            reason = f"with its output it needs {needed} blocks, and the worker has {self.block_pool.available}"
        self.refuse(sequence, reason, batch, admitted=sequence.preempted or self.role == "decode")
        return True
