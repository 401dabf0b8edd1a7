"""The SGLang-type scheduler: admission against an estimate of future memory, a radix cache, and retraction.

It follows Dynamo's model of SGLang, in which one pass is a prefill batch and then a decode step. `docs/dynamo.md` lists
the quirks.

A `Sequence` is SGLang's `Req`, and `waiting` its `waiting_queue`. Its `running_batch` is our `batch`, which only
decodes and is moved as one, followed by `running`.
"""

from collections import deque
from typing import ClassVar

from harness.engine.scheduler import Detail, Scheduler
from harness.engine.sequence import Pass, Sequence, State, Unblocked
from harness.engine.sglang.memory import CLOSING, SCHEDULING, PagedMemory
from harness.engine.sglang.schedule_policy import NewTokenRatio, SchedulePolicy
from harness.engine.timing import Timing
from harness.spec.replay import PoolSpec


class SglangScheduler(Scheduler):
    token_lag: ClassVar[int] = 0

    __slots__ = (
        "_favoured", "_stage", "_starved", "chunked_prefill_size", "clip_max_new_tokens", "max_prefill_tokens",
        "memory", "new_token_ratio", "policy", "prebuilt", "tree_cache",
    )  # fmt: skip

    def __init__(self, pool: PoolSpec, scheduler_id: int, timing: Timing, detail: Detail) -> None:
        super().__init__(pool, scheduler_id, timing, detail)
        options, caching = pool.rank.sglang, pool.rank.enable_prefix_caching
        self.max_prefill_tokens = options.max_prefill_tokens
        self.chunked_prefill_size = options.chunked_prefill_size
        self.clip_max_new_tokens = options.clip_max_new_tokens
        self.new_token_ratio = NewTokenRatio(options.schedule_conservativeness)
        self.memory = PagedMemory(self.num_blocks, self.block_size, caching, self.batch, self.kv_events)
        self.tree_cache = self.memory.tree_cache
        self.policy = SchedulePolicy(options.schedule_policy == "lpm" and caching, self.tree_cache, self.block_size)
        self.prebuilt: deque[Sequence] = deque()
        """Handoffs whose KV has arrived."""

        self._stage = SCHEDULING
        self._favoured: Sequence | None = None
        """Goes first in the next pass, whatever the budgets say, to end a deadlock."""
        self._starved: dict[Sequence, Sequence | None] = {}
        """Retracted although they ran alone, and for whom. They come back when their next token is sure to fit."""

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self.batch.members or self.prebuilt)

    @property
    def used_blocks(self) -> int:
        return self.num_blocks - self.tree_cache.room

    def step(self, tick: int) -> Pass:
        """Take in prebuilt handoffs, prefill a new batch, and then decode all that run."""
        result = Pass()
        self.batch.tick = tick
        while self.prebuilt and self._num_allocatable_reqs():
            result.admitted.append((self.prebuilt[0], 0))
            self._join_running(self.prebuilt.popleft())
        refused: list[Sequence] = []
        admitted: list[tuple[Sequence, int]] = []
        if self._favoured:
            admitted = self._admit_favoured(result, self._favoured)
        elif self.waiting:
            if self.policy.sorts(self.waiting):
                self.policy.calc_priority(self.waiting)
            if not self.pending:
                admitted = self._get_new_batch_prefill(refused)
        if admitted:
            self._run_extend(result, admitted)
        if self.measures:
            computing = [(s, hit, s.num_computed_tokens) for s, hit in admitted if s.num_computed_tokens > hit]
            result.load = self.measure(computing, self.running)
        retracted: list[Sequence] = []
        if self.running or self.batch.members:
            result.worked = True
            self._run_decode(result, tick, retracted, refused)
        if retracted:
            self.waiting.extendleft(reversed(retracted))
            result.preempted += retracted
        if result.load:
            result.load = self.with_queues(result.load)
        self.new_token_ratio.after_pass(retracted=bool(retracted))
        if result.admitted or refused:
            result.outputs += refused
            result.worked = True
        if self.kv_events:
            result.kv = self.take_kv_events()
        return result

    def rest(self) -> None:
        self.new_token_ratio.settle()

    def _num_allocatable_reqs(self) -> int:
        return self.max_num_seqs - len(self.batch.members) - len(self.running)

    def _join_running(self, sequence: Sequence) -> None:
        sequence.state, sequence.serial = State.RUNNING, self.memory.serial()
        self.running.append(sequence)

    # Prefill

    def _get_new_batch_prefill(self, refused: list[Sequence]) -> list[tuple[Sequence, int]]:
        """SGLang's `PrefillAdder`: take from the head of the queue while the budgets last. Hits count in full."""
        can_run_list: list[tuple[Sequence, int]] = []
        waiting, slots = self.waiting, self._num_allocatable_reqs()
        rem_total_tokens, prefilled = self.tree_cache.room * self.block_size, 0
        # Adding up the reserve for running requests takes a loop, and a bound on it usually settles the matter.
        bound = (self.max_num_seqs - slots) * self.clip_max_new_tokens * self.new_token_ratio.value + 1
        reserve: float | None = None
        while waiting and len(can_run_list) < slots and prefilled < self.chunked_prefill_size:
            sequence = waiting[0]
            if reason := self.rejection(sequence):
                self._refuse(waiting.popleft(), reason, admitted=False)
                refused.append(sequence)
                continue
            cost = self.prefill_cost(sequence, prefilled)
            if cost is None or (sequence in self._starved and not self._next_token_fits(sequence)):
                break
            extend_len, input_tokens, max_new_tokens = cost
            total_tokens = input_tokens + max_new_tokens
            if total_tokens >= rem_total_tokens - bound:
                reserve = self.reserve_for_running(0) if reserve is None else reserve
                if total_tokens >= rem_total_tokens - reserve:
                    break
            can_run_list.append((waiting.popleft(), self._prepare_for_extend(sequence, extend_len)))
            rem_total_tokens -= total_tokens
            prefilled += input_tokens
        return can_run_list

    def prefill_cost(self, sequence: Sequence, prefilled: int) -> tuple[int, int, int] | None:
        """Tokens to compute, that rounded up to pages, and output to set aside. None if over a prefill budget."""
        size, rem_chunk_tokens = self.block_size, self.chunked_prefill_size - prefilled
        extend_len, max_new_tokens = sequence.num_tokens - sequence.num_computed_tokens, 0
        if extend_len <= self.chunked_prefill_size:
            max_new_tokens = min(sequence.limit - sequence.num_tokens, self.clip_max_new_tokens)
        elif not (extend_len := rem_chunk_tokens - rem_chunk_tokens % size):
            return None
        input_tokens = -(-extend_len // size) * size
        if input_tokens > rem_chunk_tokens or input_tokens > self.max_prefill_tokens - prefilled:
            return None
        return extend_len, input_tokens, max_new_tokens

    def rejection(self, sequence: Sequence) -> str | None:
        """Why a new request could not be admitted even alone, if that is so."""
        if sequence.serial or sequence.num_computed_tokens:
            return None
        size, length = self.block_size, sequence.prompt_length
        needed = -(-length // size) + min(sequence.limit - length, self.clip_max_new_tokens) // size + 1
        if needed > self.num_blocks:
            return f"its admission needs {needed} blocks, output included, and the worker has {self.num_blocks}"
        if self.prefill_cost(sequence, 0) is None:
            return (
                f"in pages of {size} tokens, its first chunk fits no pass under max_prefill_tokens "
                f"{self.max_prefill_tokens} and chunked_prefill_size {self.chunked_prefill_size}"
            )
        return None

    def reserve_for_running(self, passes: int) -> float:
        """Tokens kept for the output of running requests, as they will be after so many more passes."""
        ratio, clip, tick = self.new_token_ratio.after(passes), self.clip_max_new_tokens, self.batch.tick + passes
        reserve = 0.0
        for sequence in self.batch.members:
            reserve += min(sequence.limit - sequence.offset - tick, clip) * ratio
        for sequence in self.running:
            reserve += min(sequence.limit - sequence.num_tokens, clip) * ratio
        return reserve

    def _prepare_for_extend(self, sequence: Sequence, extend_len: int) -> int:
        """Give it memory for so many more tokens, and return those reused. Only a first chunk looks in the cache."""
        reused = sequence.num_computed_tokens
        end = reused + extend_len
        if not reused:
            self.memory.match_prefix(sequence, end)
            reused = sequence.published * self.block_size
        self.memory.grow(sequence, end)
        sequence.num_computed_tokens = end
        self.memory.announce(sequence)
        return reused

    def _run_extend(self, result: Pass, admitted: list[tuple[Sequence, int]]) -> None:
        ends = reused = 0
        for sequence, hit in admitted:
            ends += sequence.num_computed_tokens
            reused += hit
            if sequence.num_computed_tokens < sequence.num_tokens:
                self.memory.cache_req(sequence, self.memory.now())
                self.waiting.appendleft(sequence)  # SGLang's `chunked_req`.
            else:
                self._join_running(sequence)
        result.admitted += admitted
        tokens = len(admitted) * (ends // len(admitted) - reused // len(admitted))
        if tokens and self.role != "decode":
            result.prefill_ms = self.timing.prefill(tokens)

    # Decode

    def _run_decode(self, result: Pass, tick: int, retracted: list[Sequence], refused: list[Sequence]) -> None:
        """SGLang's `update_running_batch`, which retracts if memory is short, and then the step itself."""
        batch, running, memory = self.batch, self.running, self.memory
        finished, growth = [], batch.blocks_needed(1)
        for sequence in running:
            if sequence.num_tokens == sequence.limit:
                finished.append(sequence)
            else:
                growth += self._new_pages_next_decode(sequence)
        for sequence in finished:
            running.remove(sequence)
            result.outputs.append(sequence)
        if growth > self.tree_cache.room:
            relief = bool(finished or (self.prebuilt and self.max_num_seqs > 1))
            growth = self._retract_decode(result, growth, retracted, refused, spare_last=relief)
            if growth > (room := self.tree_cache.room):
                # Dynamo evicts all that it can, in vain, and tries again in the next pass.
                self.tree_cache.take(room)
                self.tree_cache.give_back(room)
                batch.tick = tick + 1  # Or those that finish would be stamped as of the pass before.
                self.finish(finished)
                return
        if emitting := len(batch.members) + len(running):
            context = batch.context()
            for sequence in running:
                context += sequence.num_tokens
            result.decode_ms = self.timing.decode(context, emitting, result.prefill_ms)
        result.emitted = len(batch.members)
        self.tree_cache.take(growth)
        left_batch = memory.emit(1)
        result.outputs += left_batch
        finished += left_batch
        if running:
            finished += self._process_decode_result(result, tick)
        for sequence in left_batch:
            memory.catch_up(sequence)
        if finished:
            self.finish(finished)
            running[:] = [sequence for sequence in running if sequence.status is None]
        if running:
            for sequence in self._batch_up(tick):
                memory.joined(sequence)

    def _new_pages_next_decode(self, sequence: Sequence) -> int:
        return -(-self._tokens_to_go_on(sequence) // self.block_size) - sequence.blocks

    def _retract_decode(
        self, result: Pass, growth: int, retracted: list[Sequence], refused: list[Sequence], spare_last: bool
    ) -> int:
        """Send back those that have generated least, until the rest can grow. Returns the pages that they need.

        `spare_last` is for when the next pass may find more memory: a request is finishing, or a new victim will join.
        """
        self._dissolve()
        while growth > self.tree_cache.room and len(self.running) > spare_last:
            victim = min(self.running, key=lambda sequence: sequence.generated)
            self.running.remove(victim)
            growth -= self._new_pages_next_decode(victim)
            if reason := self._outgrown(victim):
                self._refuse(victim, reason, admitted=True)
                refused.append(victim)
                continue
            self._free(victim)
            victim.state, self.pending_blocked = State.WAITING, False
            retracted.append(victim)
            if not self.running:
                # Dynamo never retracts the last one, and spins.
                holder = self._starved[victim] = next((s for s in self.owned if s.blocks), None)
                result.unblocked = Unblocked(victim, holder)
        return growth

    def _process_decode_result(self, result: Pass, tick: int) -> list[Sequence]:
        finished = []
        for sequence in self.running:
            generated, spare = sequence.generated, self._new_pages_next_decode(sequence)
            for _ in range(self.speculator.burst(sequence.limit - sequence.num_tokens) if self.speculator else 1):
                if sequence.num_tokens % self.block_size == 0:
                    sequence.blocks += 1
                    spare -= 1
                sequence.emit(tick)
                sequence.num_computed_tokens += 1
                if sequence.num_tokens < sequence.limit:
                    self.memory.cache_decoded(sequence, tick)
            self.tree_cache.give_back(spare)
            result.emitted += sequence.generated - generated
            if self.stepwise:
                result.tokens += [(sequence, index) for index in range(generated, sequence.generated)]
            if sequence.num_tokens == sequence.limit:
                finished.append(sequence)
            if sequence.num_tokens == sequence.limit or not generated:
                result.outputs.append(sequence)
        return finished

    def finish(self, finished: list[Sequence]) -> None:
        self._stage = CLOSING
        for sequence in finished:
            self.complete(sequence)
        self._stage = SCHEDULING

    def _free(self, sequence: Sequence) -> None:
        if sequence.status == "completed":
            self.memory.cache_req(sequence, self.memory.now(self._stage))
        self.memory.release(sequence)
        self._starved.pop(sequence, None)
        if sequence is self._favoured:
            self._favoured = None

    def _dissolve(self) -> None:
        self.running[:0] = self.memory.dissolve()

    # Preallocating for remote KV, on a decode worker

    def _reserve(self, sequence: Sequence) -> bool:
        self.memory.match_prefix(sequence, sequence.prompt_length)
        if -(-sequence.prompt_length // self.block_size) - sequence.blocks > self.tree_cache.room:
            self.memory.release(sequence)
            return False
        self.memory.grow(sequence, sequence.prompt_length)
        return True

    def _load(self, sequence: Sequence) -> None:
        if self.memory.cache_req(sequence, self.memory.now()):
            self.pending_blocked = False
        self.prebuilt.append(sequence)

    def _queue_of(self, sequence: Sequence) -> deque[Sequence]:
        return self.prebuilt if sequence.state == State.LOADED else self.waiting

    def _length_waiting_to_decode(self, sequence: Sequence) -> int | None:
        return sequence.num_tokens if sequence.generated or self.role == "decode" else None

    # Ways out of Dynamo's dead ends

    def unblock(self) -> Unblocked | None:
        if not self.waiting or self._favoured or any(s.state not in (State.WAITING, State.PENDING) for s in self.owned):
            return None
        blocked = self.pending[0] if self.pending else self.waiting[0]
        holders = [sequence for sequence in self.waiting if sequence.blocks and sequence is not blocked]
        reported = self._starved.get(blocked)
        holder = reported if reported in holders else next(iter(holders), None)
        if self.pending and not holder:
            return None
        self._favoured = holder or blocked
        return Unblocked(blocked, holder, is_news=holder is None or holder is not reported)

    def _next_token_fits(self, sequence: Sequence) -> bool:
        return self._new_pages_next_decode(sequence) <= self.tree_cache.room

    def _admit_favoured(self, result: Pass, sequence: Sequence) -> list[tuple[Sequence, int]]:
        """Prefill all that it lacks. Other part-prefilled requests give up their pages if it needs them."""
        self._favoured = None
        self.waiting.remove(sequence)
        for other in reversed(self.waiting):
            if other.blocks and not self._next_token_fits(sequence):
                self._free(other)
                self.pending_blocked = False
                result.preempted.append(other)
        return [(sequence, self._prepare_for_extend(sequence, sequence.num_tokens - sequence.num_computed_tokens))]
