"""The vLLM-type scheduler: one token budget a pass, running requests first, and preemption by recompute.

It follows Dynamo's model of vLLM, including the quirks that `docs/dynamo.md` lists. A `Sequence` is vLLM's `Request`.
vLLM has no `batch`: that is the front of the running list, which only decodes, moved as one.
"""

from typing import ClassVar

from harness.engine.scheduler import Detail, Scheduler
from harness.engine.sequence import Pass, Sequence, State, Unblocked
from harness.engine.speculation import Speculator
from harness.engine.timing import Timing
from harness.engine.vllm.block_pool import Hit
from harness.engine.vllm.kv_cache_manager import KvCacheManager
from harness.spec.replay import PoolSpec

_FRUITLESS_PASSES = 16
"""Passes that preempt everyone who could emit, beyond two for each waiting request, before it counts as a livelock."""


class VllmScheduler(Scheduler):
    token_lag: ClassVar[int] = 1

    # With more than 30 attributes in an object's dict, CPython looks up all of them, and its methods, the slow way.
    __slots__ = (
        "_fruitless", "_may_chunk", "_one_at_a_time", "_pass", "_preempted", "_refused", "_req_index", "_scheduled",
        "_token_budget", "_too_long_unchunked", "block_pool", "enable_chunked_prefill", "kv_cache_manager",
        "max_model_len", "max_num_batched_tokens", "preempt_first", "waiting_blocked",
    )  # fmt: skip

    def __init__(self, pool: PoolSpec, scheduler_id: int, timing: Timing, detail: Detail) -> None:
        super().__init__(pool, scheduler_id, timing, detail)
        rank = pool.rank
        self.max_num_batched_tokens = rank.max_num_batched_tokens
        self.max_model_len = rank.max_model_len
        self.enable_chunked_prefill = rank.enable_chunked_prefill
        self.preempt_first = rank.preemption_mode == "fifo"
        self.kv_cache_manager = KvCacheManager(rank, detail.stepwise, self.kv_events)
        self.block_pool = self.kv_cache_manager.block_pool
        self.waiting_blocked = False
        """The latest pass admitted nobody, and only decoding, which frees nothing, has happened since."""

        # The pass under construction.
        self._pass = Pass()
        self._token_budget = 0
        self._req_index = 0
        self._scheduled: dict[Sequence, tuple[int, int]] = {}
        """For each scheduled sequence outside the batch: the tokens it computes, first and end."""
        self._refused: list[Sequence] = []
        self._preempted = False

        # Ways out of Dynamo's dead ends.
        self._too_long_unchunked: Sequence | None = None
        self._may_chunk: Sequence | None = None
        """May be chunked although chunked prefill is off."""
        self._fruitless = 0
        self._one_at_a_time = False

    @property
    def used_blocks(self) -> int:
        return self.num_blocks - self.block_pool.available

    def submit(self, sequence: Sequence) -> None:
        if not self.waiting:
            self.waiting_blocked = False
        self._limit_output(sequence)
        super().submit(sequence)

    def _limit_output(self, sequence: Sequence) -> None:
        if self.max_model_len is not None:
            sequence.limit = min(sequence.limit, max(self.max_model_len, sequence.prompt_length))

    def step(self, tick: int) -> Pass:
        """As `EngineCore.step`: schedule, run the model, update from its output. Here the model only takes time."""
        result = self._pass = Pass()
        self.batch.tick = tick
        self._token_budget = self.max_num_batched_tokens
        self._preempted = False
        self.waiting_blocked = True
        self._schedule_running()
        if self.waiting and (self._token_budget or self.waiting_needs_no_budget()):
            self._schedule_waiting()
        if self.measures:
            scheduled = self._scheduled.items()
            result.load = self.measure(
                ((s, first, end) for s, (first, end) in scheduled if first < s.prompt_length),
                (s for s, (first, _) in scheduled if first >= s.prompt_length),
            )
        if self._scheduled:
            self._execute_prefills()
        self._update_from_output(tick)
        if result.load:
            result.load = self.with_queues(result.load)
        if self._refused:
            result.outputs += self._refused
            self._refused.clear()
        if result.outputs or result.admitted or self._preempted:
            result.worked = True
            self.waiting_blocked = False
        if self.kv_events:
            result.kv = self.take_kv_events()
        return result

    # Schedule

    def _schedule_running(self) -> None:
        batch, running = self.batch, self.running
        if batch.members:
            needed = batch.blocks_needed(1)
            if len(batch.members) > self._token_budget or needed > self.block_pool.available:
                self._dissolve()
            else:
                self._token_budget -= len(batch.members)
                if needed:
                    self.block_pool.take(needed)
        if not running:
            return
        self.waiting_blocked = False
        # As in Dynamo, the index is not moved back for a victim in front of it, so someone misses this pass.
        self._req_index = 0
        while self._req_index < len(running) and self._token_budget > 0:
            sequence = running[self._req_index]
            if self._schedule_request(sequence, []):
                self._req_index += 1
            elif sequence.state == State.RUNNING:
                break

    def _schedule_waiting(self) -> None:
        waiting, running = self.waiting, self.running
        while waiting and len(self.batch.members) + len(running) < self.max_num_seqs and not self._preempted:
            # While handoffs wait for memory, a preempted request may not take it from them.
            sequence = self._first_loaded() if self.pending else waiting[0]
            if sequence is None:
                return
            reason = self._rejection(sequence)
            hits: list[Hit] | None = []
            if reason is None and sequence.state != State.LOADED:
                hits = self._hits_if_it_fits(sequence)
            if hits is None:
                return
            reused = hits[-1][2] * self.block_size if hits else 0
            if reason is None and not self._schedule_request(sequence, hits):
                if self._too_long_unchunked is not sequence or self.role == "decode" or running or self.batch.members:
                    return
                reason = (
                    f"chunked prefill is off, and its {sequence.prompt_length - reused} uncached prompt tokens "
                    f"exceed max_num_batched_tokens {self.max_num_batched_tokens}"
                )
            waiting.remove(sequence)
            if reason is not None:
                self._refuse(sequence, reason, admitted=bool(sequence.spans))
                self._refused.append(sequence)
                continue
            sequence.state = State.RUNNING
            running.append(sequence)
            self._pass.admitted.append((sequence, reused))
            first, end = self._scheduled[sequence]
            if first == end and not self._token_budget:
                return

    def _schedule_request(self, sequence: Sequence, hits: list[Hit]) -> bool:
        """Schedule as many of its tokens as the budget allows. False if it is blocked, or preempts itself."""
        first = sequence.num_computed_tokens
        if hits:
            first += hits[-1][2] * self.block_size
        if not self.enable_chunked_prefill:
            too_long = sequence.prompt_length - first > self._token_budget and sequence is not self._may_chunk
            self._too_long_unchunked = sequence if too_long else None
            if too_long:
                return False
        num_new_tokens = sequence.num_tokens - first
        if num_new_tokens > self._token_budget:
            if not self._token_budget:
                return False
            num_new_tokens = self._token_budget
        end = first + num_new_tokens
        while not self.kv_cache_manager.allocate_slots(sequence, end, hits):
            if self._preempt_request() in (None, sequence):
                return False
        sequence.num_computed_tokens = end
        self.kv_cache_manager.cache_blocks(sequence)
        self._token_budget -= num_new_tokens
        self._scheduled[sequence] = (first, end)
        return True

    def _hits_if_it_fits(self, sequence: Sequence) -> list[Hit] | None:
        """The test for admission: all its known tokens must fit, and not only its first chunk."""
        if not self._one_at_a_time:
            return self.kv_cache_manager.get_computed_blocks(sequence, sequence.num_tokens)
        if self.running:
            return None
        return self.kv_cache_manager.get_computed_blocks(sequence, self._tokens_to_go_on(sequence))

    def _rejection(self, sequence: Sequence) -> str | None:
        if self.max_model_len is not None and sequence.prompt_length >= self.max_model_len:
            return f"its {sequence.prompt_length} prompt tokens leave no room under max_model_len {self.max_model_len}"
        needed = -(-sequence.num_tokens // self.block_size)
        if needed > self.num_blocks:
            return f"the prompt needs {needed} blocks, and the worker has {self.num_blocks}"
        return None

    def waiting_needs_no_budget(self) -> bool:
        """Whether the queue might move with the budget spent: by a rejection, or by one that has all its KV."""
        head = self.waiting[0]
        return (
            self.role == "decode"
            or not self.enable_chunked_prefill
            or head.num_tokens % self.block_size == 0
            or self._rejection(head) is not None
        )

    # Preempt

    def _preempt_request(self) -> Sequence | None:
        """Free the newest running request (under `fifo`, the oldest), and put it at the head of the queue."""
        running = self.running
        if self.batch.members and (self.preempt_first or not running):
            self._dissolve_scheduled()
        if not running:
            return None
        victim = running.pop(0 if self.preempt_first else -1)
        self._preempted = True
        first, end = self._scheduled.pop(victim, (0, 0))
        self._token_budget += end - first
        if reason := self._outgrown(victim):
            self._refuse(victim, reason, admitted=True)
            self._refused.append(victim)
            return victim
        self._free(victim)
        self.pending_blocked = False
        victim.num_computed_tokens = 0
        victim.state, victim.preempted = State.WAITING, True
        self.waiting.appendleft(victim)
        self._pass.preempted.append(victim)
        return victim

    def _dissolve_scheduled(self) -> None:
        """Dissolve the batch in mid-pass, when its members have been scheduled."""
        members = self.batch.dissolve()
        for sequence in members:
            sequence.num_computed_tokens = sequence.num_tokens
            sequence.blocks = -(-sequence.num_tokens // self.block_size)
            self._scheduled[sequence] = (sequence.num_tokens - 1, sequence.num_tokens)
        self.running[:0] = members
        self._req_index += len(members)

    def _free(self, sequence: Sequence) -> None:
        self.kv_cache_manager.free(sequence)
        self.waiting_blocked = False

    # Execute and update

    def _execute_prefills(self) -> None:
        prefills = before = after = 0
        for sequence, (first, end) in self._scheduled.items():
            charged = sequence.prompt_length
            if sequence.preempted and self.timing.charges_generated:
                charged = max(charged, sequence.num_tokens - 1)
            if first < charged:
                prefills += 1
                before += first
                after += end if end < charged else charged
        if prefills and self.role != "decode":
            # Dynamo rounds both means down, so this is not quite the number of new tokens.
            self._pass.prefill_ms = self.timing.prefill(prefills * (after // prefills - before // prefills))
        self._pass.worked = True
        self._scheduled.clear()

    def _update_from_output(self, tick: int) -> None:
        """Each sequence whose tokens are all computed gains one more, and those that reach their limit finish."""
        result, batch = self._pass, self.batch
        ready = []
        for sequence in self.running:
            if sequence.num_computed_tokens == sequence.num_tokens:
                if sequence.num_tokens < sequence.limit:
                    ready.append(sequence)
                else:
                    self.complete(sequence)
                    result.outputs.append(sequence)
        if result.outputs:
            self._remove_finished()
        spare = self._allocate_lookahead(ready) if self.speculator and ready else 0
        emitting = result.emitted = len(batch.members) + len(ready)
        if not emitting:
            batch.tick = tick + 1
            return
        result.worked = True
        if self.role != "prefill":
            context = batch.context()
            for sequence in ready:
                context += sequence.num_tokens
            result.decode_ms = self.timing.decode(context, emitting, result.prefill_ms)
        for sequence in batch.advance(1):
            self.complete(sequence)
            result.outputs.append(sequence)
        if ready:
            self._append_output_tokens(ready, tick, spare)

    def _append_output_tokens(self, ready: list[Sequence], tick: int, spare: int) -> None:
        result, completed = self._pass, False
        for sequence in ready:
            generated = sequence.num_tokens - sequence.prompt_length
            if self.speculator:
                spare -= self._append_burst(sequence, self.speculator, tick)
                result.emitted += sequence.generated - generated - 1
            else:
                sequence.emit(tick)
            if self.stepwise:
                result.tokens += [(sequence, index) for index in range(generated, sequence.generated)]
            if sequence.num_tokens == sequence.limit:
                self.complete(sequence)
                result.outputs.append(sequence)
                completed = True
            elif not generated:
                result.outputs.append(sequence)
        if spare:
            self.block_pool.give_back(spare)
        if completed:
            self._remove_finished()
        if self.running:
            self._batch_up(tick)

    def _remove_finished(self) -> None:
        self.running[:] = [sequence for sequence in self.running if sequence.status is None]

    # Speculative decoding

    def _allocate_lookahead(self, ready: list[Sequence]) -> int:
        """Take blocks for the longest burst of every ready sequence, dropping from `ready` whoever is preempted."""
        size = self.block_size
        while ready:
            needed = sum(-(-self._tokens_to_go_on(s) // size) + -s.num_tokens // size for s in ready)
            if needed <= self.block_pool.available:
                self.block_pool.take(needed)
                self._fruitless, self._one_at_a_time = 0, False
                return needed
            blocked = ready[0]
            self._preempt_request()
            ready[:] = [sequence for sequence in ready if sequence.state == State.RUNNING]
        self._watch_for_livelock(blocked)
        return 0

    def _append_burst(self, sequence: Sequence, speculator: Speculator, tick: int) -> int:
        """Returns how many of the lookahead blocks it used."""
        for _ in range(speculator.burst(sequence.limit - sequence.num_tokens)):
            if self.stepwise:
                # Each block that a burst fills is a KV event of its own.
                sequence.num_computed_tokens = sequence.num_tokens
                self.kv_cache_manager.cache_blocks(sequence)
            sequence.emit(tick)
        used = -(-sequence.num_tokens // self.block_size) - sequence.blocks
        sequence.blocks += used
        sequence.num_computed_tokens = sequence.num_tokens - 1
        self.kv_cache_manager.cache_blocks(sequence)
        return used

    # Waiting for remote KV, on a decode worker

    def request_memory(self, sequence: Sequence) -> bool:
        # While a handoff is pending, loaded requests may pass a blocked head.
        self.waiting_blocked = False
        return super().request_memory(sequence)

    def attempt(self) -> Sequence | None:
        if not self.pending:
            return None
        if len(self.batch.members) + len(self.running) >= self.max_num_seqs:
            self.pending_blocked = True
        return super().attempt()

    def _reserve(self, sequence: Sequence) -> bool:
        hits = self.block_pool.find_longest_cache_hit(sequence, sequence.prompt_length // self.block_size)
        if not self.kv_cache_manager.allocate_slots(sequence, sequence.prompt_length, hits):
            return False
        self.waiting_blocked = False
        return True

    def _load(self, sequence: Sequence) -> None:
        self._limit_output(sequence)
        self.kv_cache_manager.cache_blocks(sequence)
        self.waiting.append(sequence)
        self.waiting_blocked = False

    def _first_loaded(self) -> Sequence | None:
        return next((sequence for sequence in self.waiting if sequence.state == State.LOADED), None)

    def _length_waiting_to_decode(self, sequence: Sequence) -> int | None:
        if self.role == "decode":
            return sequence.prompt_length
        return sequence.num_tokens if sequence.preempted else None

    # Ways out of Dynamo's dead ends

    def unblock(self) -> Unblocked | None:
        if not self.waiting or self.running or self.batch.members:
            return None
        head, holder = self.waiting[0], self._first_loaded()
        if holder is not None and holder is not head:
            self.waiting.remove(holder)
            self.waiting.appendleft(holder)
            return Unblocked(head, holder)
        if head is self._too_long_unchunked:
            # Alone it would never have been preempted, so it may recompute its prompt in chunks.
            self._may_chunk, self._too_long_unchunked = head, None
            return Unblocked(head, None)
        return None

    def _watch_for_livelock(self, blocked: Sequence) -> None:
        """Admission ignores the lookahead, so Dynamo can admit and preempt the same requests for ever."""
        holders = [sequence for sequence in self.owned if sequence.blocks]
        if self._pass.prefill_ms and any(sequence.state == State.HELD for sequence in holders):
            return  # Time passes, so the release will come.
        self._fruitless += 1
        if self._fruitless > _FRUITLESS_PASSES + 2 * len(self.waiting) and not self._one_at_a_time:
            self._one_at_a_time = True
            self._pass.unblocked = Unblocked(blocked, holders[0] if holders else None)
