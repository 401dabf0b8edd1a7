"""The SGLang-type scheduler: admission against an estimate of future memory, a radix cache, and retraction.

It follows Dynamo's model of SGLang, in which one pass is a prefill batch and then a decode step. `docs/dynamo.md` lists
the quirks.

A block is a page. SGLang has no `batch` like ours: that is the front of its `running_batch`, moved as one.
"""

from collections import deque
from typing import ClassVar

from harness.engine.scheduler import Detail, Scheduler
from harness.engine.sequence import Pass, Sequence, State, Unblocked
from harness.engine.sglang_memory import CLOSING, SCHEDULING, PagedMemory
from harness.engine.sglang_policy import NewTokenRatio, longest_prefix_first, sorts
from harness.engine.timing import Timing
from harness.spec.replay import PoolSpec


class SglangScheduler(Scheduler):
    token_lag: ClassVar[int] = 0

    __slots__ = (
        "_favoured", "_stage", "_starved", "cache", "chunked_prefill_size", "clip_max_new_tokens", "lpm",
        "max_prefill_tokens", "memory", "new_token_ratio", "ready",
    )  # fmt: skip

    def __init__(self, pool: PoolSpec, scheduler_id: int, timing: Timing, detail: Detail) -> None:
        super().__init__(pool, scheduler_id, timing, detail)
        options = pool.rank.sglang
        self.max_prefill_tokens = options.max_prefill_tokens
        self.chunked_prefill_size = options.chunked_prefill_size
        self.clip_max_new_tokens = options.clip_max_new_tokens
        self.lpm = options.schedule_policy == "lpm" and self.prefix_caching
        self.new_token_ratio = NewTokenRatio(options.schedule_conservativeness)
        self.memory = PagedMemory(self.num_blocks, self.block_size, self.prefix_caching, self.batch, self._kv_events)
        self.cache = self.memory.cache
        self.ready: deque[Sequence] = deque()
        """Handoffs whose KV has arrived."""

        self._stage = SCHEDULING
        self._favoured: Sequence | None = None
        """Goes first in the next pass, whatever the budgets say, to end a deadlock."""
        self._starved: set[Sequence] = set()
        """Retracted although they ran alone. They come back only when their next token is sure to fit."""

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self.batch.members or self.ready)

    @property
    def used_blocks(self) -> int:
        return self.num_blocks - self.cache.room

    # One pass

    def step(self, tick: int) -> Pass:
        result = Pass()
        self.batch.tick = tick
        while self.ready and self._free_slots():
            result.admitted.append((self.ready[0], 0))
            self._join_running(self.ready.popleft())
        refused: list[Sequence] = []
        admitted: list[tuple[Sequence, int]] = []
        if self._favoured:
            admitted = self._admit_favoured(result, self._favoured)
        elif self.waiting:
            self._calc_priority()
            if not self.pending:
                admitted = self._get_new_batch_prefill(refused)
        if admitted:
            self._run_prefill(result, admitted)
        if self._measures:
            computing = [(s, hit, s.computed) for s, hit in admitted if s.computed > hit]
            result.load = self._measure(computing, self.running)
        retracted: list[Sequence] = []
        if self.running or self.batch.members:
            result.worked = True
            self._run_decode(result, tick, retracted, refused)
        if retracted:
            self.waiting.extendleft(reversed(retracted))
            result.preempted += retracted
        if result.load:
            result.load = self._with_queues(result.load)
        self.new_token_ratio.after_pass(retracted=bool(retracted))
        if result.admitted or refused:
            result.outputs += refused
            result.worked = True
        if self._kv_events:
            result.kv = self.take_kv_events()
        return result

    def rest(self) -> None:
        self.new_token_ratio.settle()

    def _free_slots(self) -> int:
        return self.max_num_seqs - len(self.batch.members) - len(self.running)

    def _join_running(self, sequence: Sequence) -> None:
        sequence.state, sequence.serial = State.RUNNING, self.memory.serial()
        self.running.append(sequence)

    def _calc_priority(self) -> None:
        if self.lpm and sorts(self.waiting):
            self.waiting = longest_prefix_first(self.waiting, self.cache, self.block_size)

    def _get_new_batch_prefill(self, refused: list[Sequence]) -> list[tuple[Sequence, int]]:
        """SGLang's `PrefillAdder`: take from the head of the queue while the budgets last. Hits count in full."""
        admitted: list[tuple[Sequence, int]] = []
        waiting, size, slots = self.waiting, self.block_size, self._free_slots()
        room_tokens, prefilled = self.cache.room * size, 0
        # Adding up the reserve for running requests takes a loop, and a bound on it usually settles the matter.
        bound = (self.max_num_seqs - slots) * self.clip_max_new_tokens * self.new_token_ratio.value + 1
        reserve: float | None = None
        while waiting and len(admitted) < slots and prefilled < self.chunked_prefill_size:
            sequence = waiting[0]
            if reason := self._rejection(sequence):
                self._refuse(waiting.popleft(), reason, admitted=False)
                refused.append(sequence)
                continue
            cost = self._cost(sequence, prefilled)
            if cost is None or (sequence in self._starved and not self._next_token_fits(sequence)):
                break
            take, charge, max_new_tokens = cost
            if charge + max_new_tokens >= room_tokens - bound:
                reserve = self._reserve_for_running(0) if reserve is None else reserve
                if charge + max_new_tokens >= room_tokens - reserve:
                    break
            admitted.append((waiting.popleft(), self._allocate(sequence, sequence.computed + take)))
            room_tokens -= charge + max_new_tokens
            prefilled += charge
        return admitted

    def _cost(self, sequence: Sequence, prefilled: int) -> tuple[int, int, int] | None:
        """Tokens to compute, that rounded up to pages, and output to set aside. None if over a prefill budget."""
        size, chunk = self.block_size, self.chunked_prefill_size - prefilled
        take, extra = sequence.length - sequence.computed, 0
        if take <= self.chunked_prefill_size:
            extra = min(sequence.limit - sequence.length, self.clip_max_new_tokens)
        elif not (take := chunk - chunk % size):
            return None
        charge = -(-take // size) * size
        return (take, charge, extra) if charge <= chunk and charge <= self.max_prefill_tokens - prefilled else None

    def _rejection(self, sequence: Sequence) -> str | None:
        """Why a new request could not be admitted even alone, if that is so."""
        if sequence.serial or sequence.computed:
            return None
        size, length = self.block_size, sequence.prompt_length
        needed = -(-length // size) + min(sequence.limit - length, self.clip_max_new_tokens) // size + 1
        if needed > self.num_blocks:
            return f"its admission needs {needed} blocks, output included, and the worker has {self.num_blocks}"
        if self._cost(sequence, 0) is None:
            return (
                f"in pages of {size} tokens, its first chunk fits no pass under max_prefill_tokens "
                f"{self.max_prefill_tokens} and chunked_prefill_size {self.chunked_prefill_size}"
            )
        return None

    def _reserve_for_running(self, passes: int) -> float:
        """Tokens kept for the output of running requests, as they will be after so many more passes."""
        ratio, clip, tick = self.new_token_ratio.after(passes), self.clip_max_new_tokens, self.batch.tick + passes
        reserve = 0.0
        for sequence in self.batch.members:
            reserve += min(sequence.limit - sequence.offset - tick, clip) * ratio
        for sequence in self.running:
            reserve += min(sequence.limit - sequence.length, clip) * ratio
        return reserve

    def _allocate(self, sequence: Sequence, end: int) -> int:
        """Give the sequence memory up to `end`, and return its reused tokens. Only a first chunk looks in the cache."""
        reused = sequence.computed
        if not reused:
            self.memory.match(sequence, end)
            reused = sequence.published * self.block_size
        self.memory.grow(sequence, end)
        sequence.computed = end
        self.memory.announce(sequence)
        return reused

    def _run_prefill(self, result: Pass, admitted: list[tuple[Sequence, int]]) -> None:
        ends = reused = 0
        for sequence, hit in admitted:
            ends += sequence.computed
            reused += hit
            if sequence.computed < sequence.length:
                self.memory.publish(sequence, self.memory.now())
                self.waiting.appendleft(sequence)  # SGLang's `chunked_req`.
            else:
                self._join_running(sequence)
        result.admitted += admitted
        tokens = len(admitted) * (ends // len(admitted) - reused // len(admitted))
        if tokens and self.role != "decode":
            result.prefill_ms = self.timing.prefill(tokens)

    def _run_decode(self, result: Pass, tick: int, retracted: list[Sequence], refused: list[Sequence]) -> None:
        batch, running, memory = self.batch, self.running, self.memory
        finished, growth = [], batch.blocks_needed(1)
        for sequence in running:
            if sequence.length == sequence.limit:
                finished.append(sequence)
            else:
                growth += self._pages_to_decode(sequence)
        for sequence in finished:
            running.remove(sequence)
            result.outputs.append(sequence)
        if growth > self.cache.room:
            relief = bool(finished or (self.ready and self.max_num_seqs > 1))
            growth = self._retract_decode(result, growth, retracted, refused, spare_last=relief)
            if growth > (room := self.cache.room):
                # Dynamo evicts all that it can, in vain, and tries again in the next pass.
                self.cache.take(room)
                self.cache.give_back(room)
                self._close(finished)
                return
        if emitting := len(batch.members) + len(running):
            context = batch.context()
            for sequence in running:
                context += sequence.length
            result.decode_ms = self.timing.decode(context, emitting, result.prefill_ms)
        result.emitted = len(batch.members)
        self.cache.take(growth)
        left_batch = memory.emit(1)
        result.outputs += left_batch
        finished += left_batch
        if running:
            finished += self._emit_each(result, tick)
        for sequence in left_batch:
            memory.catch_up(sequence)
        if finished:
            self._close(finished)
            running[:] = [sequence for sequence in running if sequence.status is None]
        if running:
            for sequence in self._batch_up(tick):
                memory.joined(sequence)

    def _pages_to_decode(self, sequence: Sequence) -> int:
        return -(-self._tokens_to_go_on(sequence) // self.block_size) - sequence.blocks

    def _retract_decode(
        self, result: Pass, growth: int, retracted: list[Sequence], refused: list[Sequence], spare_last: bool
    ) -> int:
        """Send back those that have generated least, until the rest can grow. Returns the pages that they need.

        `spare_last` is for when the next pass may find more memory: a request is finishing, or a new victim will join.
        """
        self._dissolve()
        while growth > self.cache.room and len(self.running) > spare_last:
            victim = min(self.running, key=lambda sequence: sequence.generated)
            self.running.remove(victim)
            growth -= self._pages_to_decode(victim)
            if reason := self._outgrown(victim):
                self._refuse(victim, reason, admitted=True)
                refused.append(victim)
                continue
            self._drop(victim)
            victim.state, self._head_tried = State.WAITING, False
            retracted.append(victim)
            if not self.running:
                # Dynamo never retracts the last one, and spins.
                self._starved.add(victim)
                result.unblocked = Unblocked(victim, next((s for s in self.owned if s.blocks), None))
        return growth

    def _emit_each(self, result: Pass, tick: int) -> list[Sequence]:
        finished = []
        for sequence in self.running:
            generated, spare = sequence.generated, self._pages_to_decode(sequence)
            for _ in range(self.speculator.burst(sequence.limit - sequence.length) if self.speculator else 1):
                if sequence.length % self.block_size == 0:
                    sequence.blocks += 1
                    spare -= 1
                sequence.emit(tick)
                sequence.computed += 1
                if sequence.length < sequence.limit:
                    self.memory.publish_decoded(sequence, tick)
            self.cache.give_back(spare)
            result.emitted += sequence.generated - generated
            if self.stepwise:
                result.tokens += [(sequence, index) for index in range(generated, sequence.generated)]
            if sequence.length == sequence.limit:
                finished.append(sequence)
            if sequence.length == sequence.limit or not generated:
                result.outputs.append(sequence)
        return finished

    def _close(self, finished: list[Sequence]) -> None:
        self._stage = CLOSING
        for sequence in finished:
            self._complete(sequence)
        self._stage = SCHEDULING

    def _dissolve(self) -> None:
        self.running[:0] = self.memory.dissolve()

    # Leaps

    def leap_survives_submit(self) -> bool:
        return super().leap_survives_submit() and not (self.lpm and sorts(self.waiting))

    def leap_length(self) -> int:
        batch = self.batch
        if not batch.members or self.running or (self.pending and not self._head_tried):
            return 0
        slots = self._free_slots()
        if self.ready and slots:
            return 0
        passes = batch.passes_within(self.cache.room)
        if self.lpm and sorts(self.waiting):
            # The next pass would begin with this sort, and sorting again changes nothing until something is evicted.
            self._calc_priority()
            passes = min(passes, batch.passes_within(self.cache.free) + 1)
        return self._passes_head_waits(passes) if self.waiting and slots and not self.pending else passes

    def _passes_head_waits(self, passes: int) -> int:
        """Room cannot rise in a leap, and the reserve is least in its last pass."""
        cost = self._cost(self.waiting[0], 0)
        if cost is None or self._rejection(self.waiting[0]):
            return 0
        spare = self.cache.room * self.block_size - cost[1] - cost[2]
        if spare > len(self.batch.members) * self.clip_max_new_tokens * self.new_token_ratio.value:
            return 0
        while passes > 1 and spare > self._reserve_for_running(passes - 1) - 1:
            passes //= 2
        return passes

    def run_decodes(self, passes: int) -> list[Sequence]:
        finished = self.memory.decode(passes)
        if finished:
            for sequence in finished:
                self.memory.catch_up(sequence)
            self._close(finished)
        self.new_token_ratio.decay(passes)
        return finished

    def _length_waiting_to_decode(self, sequence: Sequence) -> int | None:
        return sequence.length if sequence.generated or self.role == "decode" else None

    # The handoff

    def _reserve(self, sequence: Sequence) -> bool:
        self.memory.match(sequence, sequence.prompt_length)
        if -(-sequence.prompt_length // self.block_size) - sequence.blocks > self.cache.room:
            self.memory.drop(sequence)
            return False
        self.memory.grow(sequence, sequence.prompt_length)
        return True

    def _load(self, sequence: Sequence) -> None:
        if self.memory.publish(sequence, self.memory.now()):
            self._head_tried = False
        self.ready.append(sequence)

    def _queue_of(self, sequence: Sequence) -> deque[Sequence]:
        return self.ready if sequence.state == State.LOADED else self.waiting

    def _retire(self, sequence: Sequence) -> None:
        self.memory.publish(sequence, self.memory.now(self._stage))
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        self.memory.drop(sequence)
        self._starved.discard(sequence)
        if sequence is self._favoured:
            self._favoured = None

    # Deadlocks

    def unblock(self) -> Unblocked | None:
        if not self.waiting or self._favoured or any(s.state not in (State.WAITING, State.PENDING) for s in self.owned):
            return None
        blocked = self.pending[0] if self.pending else self.waiting[0]
        holder = next((sequence for sequence in self.waiting if sequence.blocks and sequence is not blocked), None)
        if self.pending and not holder:
            return None
        self._favoured = holder or blocked
        return Unblocked(blocked, holder)

    def _next_token_fits(self, sequence: Sequence) -> bool:
        return self._pages_to_decode(sequence) <= self.cache.room

    def _admit_favoured(self, result: Pass, sequence: Sequence) -> list[tuple[Sequence, int]]:
        """Prefill all that it lacks. Other part-prefilled requests give up their pages if it needs them."""
        self._favoured = None
        self.waiting.remove(sequence)
        for other in reversed(self.waiting):
            if other.blocks and not self._next_token_fits(sequence):
                self._drop(other)
                self._head_tried = False
                result.preempted.append(other)
        return [(sequence, self._allocate(sequence, sequence.length))]
