"""Dynamo's model of SGLang: admission against an estimate of future memory, a radix cache, and retraction.

One pass is a prefill batch and then a decode step. The prefill takes requests from the head of the queue while the
chunk budget lasts, and while memory would still hold a share of what running requests may yet generate. A prompt
longer than a chunk goes back to the head with its pages. If the decode step does not fit, the requests that have
generated least are retracted.

A decode worker tries one reservation between passes, and admits no prefill while handoffs wait for memory. A handoff
whose KV has arrived joins the running requests directly.

A `Sequence` is SGLang's `Req`. `dynamo_deadlocks.py` has what we do where these rules would hang or abort.
"""

from collections import deque

from harness.engine.batch import Batch, Load, Pass
from harness.engine.scheduler import ReportOptions, Scheduler
from harness.engine.sequence import Sequence, State
from harness.engine.sglang.memory import PagedMemory, SglangRunningQueue
from harness.engine.sglang.new_token_ratio import NewTokenRatio
from harness.engine.sglang.schedule_policy import SchedulePolicy
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv


class DynamoSglang(Scheduler):
    __slots__ = (
        "chunked_prefill_size", "clip_max_new_tokens", "max_prefill_tokens", "memory", "new_token_ratio", "policy",
        "prebuilt", "tree_cache",
    )  # fmt: skip

    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        options, caching = pool.rank.sglang, pool.rank.enable_prefix_caching
        self.max_prefill_tokens = options.max_prefill_tokens
        self.chunked_prefill_size = options.chunked_prefill_size
        self.clip_max_new_tokens = options.clip_max_new_tokens
        self.new_token_ratio = NewTokenRatio(options.schedule_conservativeness)
        events = self.kv_events if caching or self.announces_without_caching() else None
        self.memory = PagedMemory(self.num_blocks, self.block_size, caching, events)
        self.tree_cache = self.memory.tree_cache
        self.running = SglangRunningQueue(pool.rank, self.memory)
        self.policy = SchedulePolicy(options.schedule_policy == "lpm" and caching, self.tree_cache, self.block_size)
        self.prebuilt: deque[Sequence] = deque()
        """Handoffs whose KV has arrived."""

    def announces_without_caching(self) -> bool:
        return True

    def has_waiting(self) -> bool:
        return bool(self.waiting or self.prebuilt)

    def free(self, sequence: Sequence) -> None:
        if sequence.status == "completed":
            self.memory.cache_req(sequence, self.memory.now())
        self.memory.release(sequence)

    def on_idle(self) -> None:
        self.new_token_ratio.settle()

    def schedule(self) -> Batch:
        batch = Batch()
        self.admit(batch)
        if self.report.load:
            batch.load = self.measure_pass(batch)
        retracted = self.update_running_batch(batch) if self.running else False
        self.new_token_ratio.after_pass(retracted)
        return batch

    def admit(self, batch: Batch) -> None:
        while self.prebuilt and len(self.running) < self.max_num_seqs:
            batch.admitted.append((self.prebuilt[0], 0))
            self._join_running(self.prebuilt.popleft())
        if self.waiting:
            self.get_new_batch_prefill(batch)
            self._run_extend(batch)

    def measure_pass(self, batch: Batch) -> Load:
        extends = [(sequence, first, end) for sequence, (first, end) in batch.scheduled.items() if first < end]
        return self.measure(extends, self.running.rest)

    def prefill_tokens(self, batch: Batch) -> int:
        return sum([end - first for first, end in batch.scheduled.values()])

    def _join_running(self, sequence: Sequence) -> None:
        sequence.state, sequence.serial = State.RUNNING, self.memory.serial()
        self.running.append(sequence)

    # Prefill

    def get_new_batch_prefill(self, batch: Batch) -> None:
        """As SGLang's `PrefillAdder`: take from the head of the queue while the budgets last."""
        waiting, slots = self.waiting, self.max_num_seqs - len(self.running)
        if self.policy.sorts(waiting):
            self.policy.calc_priority(waiting)
        if self.prealloc_queue or not slots:
            return
        rem_total_tokens, prefilled = self.tree_cache.room * self.block_size, 0
        reserve = self.reserve_for_running(self.new_token_ratio.value)
        while waiting and len(batch.scheduled) < slots and prefilled < self.chunked_prefill_size:
            sequence = waiting[0]
            if reason := self.rejection(sequence):
                self.refuse(waiting.popleft(), reason, batch, admitted=False)
                continue
            if (cost := self.prefill_cost(sequence, prefilled)) is None:
                break
            end, input_tokens, max_new_tokens = cost
            if input_tokens + max_new_tokens >= rem_total_tokens - reserve:
                break
            if not self.prepare_for_extend(sequence, end, batch):
                break
            waiting.popleft()
            rem_total_tokens -= input_tokens + max_new_tokens
            prefilled += input_tokens

    def rejection(self, sequence: Sequence) -> str | None:
        """Why the sequence can never be admitted. Dynamo does not ask."""
        return None

    def rejects_in_queue(self) -> bool:
        """Whether the next pass rejects a request wherever it waits."""
        return False

    def prefill_cost(self, sequence: Sequence, prefilled: int) -> tuple[int, int, int] | None:
        """Where its chunk ends, the chunk in whole pages, and the output to set aside. None if over a budget."""
        size, rem_chunk_tokens = self.block_size, self.chunked_prefill_size - prefilled
        first = self.tokens_held(sequence)
        extend_len, max_new_tokens = sequence.num_tokens - first, 0
        if not self.is_cut(extend_len, rem_chunk_tokens):
            max_new_tokens = min(sequence.limit - sequence.num_tokens, self.clip_max_new_tokens)
        elif not (extend_len := rem_chunk_tokens - rem_chunk_tokens % size):
            return None
        input_tokens = cdiv(extend_len, size) * size
        if input_tokens > rem_chunk_tokens or input_tokens > self.max_prefill_tokens - prefilled:
            return None
        return first + extend_len, input_tokens, max_new_tokens

    def tokens_held(self, sequence: Sequence) -> int:
        """Those that the budgets are not charged for. Hits are."""
        return sequence.num_computed_tokens

    def is_cut(self, extend_len: int, rem_chunk_tokens: int) -> bool:
        return extend_len > self.chunked_prefill_size

    def reserve_for_running(self, ratio: float, passes: int = 0) -> float:
        """The tokens kept for the output of running requests, as they will be after so many more passes."""
        reserve, clip = 0.0, self.clip_max_new_tokens
        for left in self.running.tokens_left():
            reserve += min(left - passes, clip) * ratio
        return reserve

    def prepare_for_extend(self, sequence: Sequence, end: int, batch: Batch) -> bool:
        """Admit it, with memory for its tokens up to `end`. False if that is lacking once its hits are locked."""
        reused = sequence.num_computed_tokens
        if is_first_chunk := not reused:
            self.memory.match_prefix(sequence, self.tokens_to_match(sequence, end))
            reused = sequence.published * self.block_size
        if cdiv(end, self.block_size) - sequence.blocks > self.tree_cache.room:
            if is_first_chunk:
                self.memory.release(sequence)
            return False
        self.memory.grow(sequence, end)
        sequence.num_computed_tokens = end
        self.memory.announce(sequence)
        batch.scheduled[sequence] = (reused, end)
        self.note_admission(sequence, reused, is_first_chunk, batch)
        return True

    def tokens_to_match(self, sequence: Sequence, end: int) -> int:
        """Only the first chunk is looked up."""
        return end

    def note_admission(self, sequence: Sequence, reused: int, is_first_chunk: bool, batch: Batch) -> None:
        batch.admitted.append((sequence, reused))

    def _run_extend(self, batch: Batch) -> None:
        for sequence in batch.scheduled:
            if sequence.num_computed_tokens < sequence.num_tokens:
                self.memory.cache_req(sequence, self.memory.now())
                self.waiting.appendleft(sequence)  # SGLang's `chunked_req`.
            else:
                self._join_running(sequence)

    # Decode

    def update_running_batch(self, batch: Batch) -> bool:
        """Schedule a decode step, and retract if memory is short. Returns whether it retracted."""
        running, tree_cache = self.running, self.tree_cache
        batch.finished = [sequence for sequence in running.rest if sequence.num_tokens == sequence.limit]
        for sequence in batch.finished:
            running.remove(sequence)
        growth, retracted = self._pages_for(running.rest), False
        if growth + running.blocks_needed(1) > tree_cache.room:
            retracted = self._retract_decode(batch)
            growth = self._pages_for(running.rest)
        if growth <= tree_cache.room:
            running.schedule_steady(batch)
        if self.take_pages(growth):
            batch.sampled += running.rest
        return retracted

    def take_pages(self, pages: int) -> bool:
        """If they are not there, Dynamo evicts all that it can, in vain."""
        room = self.tree_cache.room
        self.tree_cache.take(min(pages, room))
        if pages > room:
            self.tree_cache.give_back(room)
        return pages <= room

    def new_pages_next_decode(self, sequence: Sequence) -> int:
        return cdiv(self.tokens_for_next_step(sequence), self.block_size) - sequence.blocks

    def _pages_for(self, sequences: list[Sequence]) -> int:
        pages = 0
        for sequence in sequences:
            pages += self.new_pages_next_decode(sequence)
        return pages

    def _retract_decode(self, batch: Batch) -> bool:
        """Send back to the queue those that have generated least, until the rest can grow."""
        growth, already = self._pages_for(list(self.running)), len(batch.preempted)
        while growth > self.tree_cache.room and len(self.running) > self.never_retracted(batch):
            victim = self.choose_victim()
            self.running.remove(victim)
            growth -= self.new_pages_next_decode(victim)
            self.retract(victim, batch)
        if victims := batch.preempted[already:]:
            self.requeue(victims)
        return bool(victims)

    def requeue(self, victims: list[Sequence]) -> None:
        self.waiting.extendleft(reversed(victims))

    def choose_victim(self) -> Sequence:
        return min(self.running, key=lambda sequence: sequence.generated)

    def never_retracted(self, batch: Batch) -> int:
        """How many requests keep running, whether they can grow or not."""
        return 1

    def retract(self, victim: Sequence, batch: Batch) -> None:
        self.free(victim)
        victim.state, self.prealloc_blocked = State.WAITING, False
        batch.preempted.append(victim)

    def update_from_output(self, batch: Batch) -> Pass:
        result, tick = Pass(batch), self.running.tick
        result.outputs += batch.finished
        if batch.num_decodes:
            result.outputs += self.running.advance()
        for sequence in batch.sampled:
            generated = sequence.generated
            self.append_tokens(sequence, batch, tick)
            result.emitted += sequence.generated - generated - 1
            if self.report.per_token:
                result.tokens += [(sequence, index) for index in range(generated, sequence.generated)]
            if sequence.num_tokens == sequence.limit or not generated:
                result.outputs.append(sequence)
        for sequence in result.outputs:
            if sequence.num_tokens == sequence.limit:
                self.complete(sequence)
        if result.outputs:
            self.running.remove_ended()
        return result

    def append_tokens(self, sequence: Sequence, batch: Batch, tick: int) -> None:
        taken = sequence.blocks + self.new_pages_next_decode(sequence)
        for _ in range(self.speculator.burst(sequence.limit - sequence.num_tokens) if self.speculator else 1):
            self.append_token(sequence, tick)
        self.tree_cache.give_back(taken - sequence.blocks)

    def append_token(self, sequence: Sequence, tick: int) -> None:
        """Its page has been taken, if it needs one."""
        if sequence.num_tokens % self.block_size == 0:
            sequence.blocks += 1
        sequence.emit(tick)
        sequence.num_computed_tokens += 1
        if sequence.num_tokens < sequence.limit:
            self.memory.cache_decoded(sequence, tick)

    # Preallocating for remote KV, on a decode worker

    def between_passes(self) -> Sequence | None:
        return self.try_reserve()

    def reserve(self, sequence: Sequence) -> bool:
        self.memory.match_prefix(sequence, sequence.prompt_length)
        if cdiv(sequence.prompt_length, self.block_size) - sequence.blocks > self.tree_cache.room:
            self.memory.release(sequence)
            return False
        self.memory.grow(sequence, sequence.prompt_length)
        return True

    def load(self, sequence: Sequence) -> None:
        if self.memory.cache_req(sequence, self.memory.now()):
            self.prealloc_blocked = False
        self.prebuilt.append(sequence)

    def _queue_of(self, sequence: Sequence) -> deque[Sequence]:
        return self.prebuilt if sequence.state == State.LOADED else self.waiting
