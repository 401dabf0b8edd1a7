"""The vLLM-type scheduler: one token budget a pass, running requests first, and preemption by recompute.

It follows Dynamo's model of vLLM, including the quirks that `docs/dynamo.md` lists.

`step` is vLLM's `schedule` and `update_from_output` in one. A sequence's `length` is `num_tokens`, and its `computed`
is `num_computed_tokens`. vLLM has no `batch`: that is the front of the running list, which only decodes, moved as one.
"""

from typing import ClassVar

from harness.engine.block_pool import BlockPool, Hit
from harness.engine.scheduler import Detail, Scheduler
from harness.engine.sequence import Pass, Sequence, State, Unblocked
from harness.engine.speculation import Speculator
from harness.engine.timing import Timing
from harness.spec.replay import PoolSpec

_FRUITLESS_PASSES = 16
"""Passes that preempt everyone who could emit, beyond two for each waiting request, before it counts as a livelock."""


def _blocks_among(hits: list[Hit], *, active: bool) -> int:
    blocks = 0
    for extent, first, end in hits:
        if (extent.holders > 0) == active:
            blocks += end - first
    return blocks


class VllmScheduler(Scheduler):
    token_lag: ClassVar[int] = 1

    # With more than 30 attributes in an object's dict, CPython looks up all of them, and its methods, the slow way.
    __slots__ = (
        "_fruitless", "_head_blocked", "_may_chunk", "_one_at_a_time", "_pass", "_preempted", "_refused", "_req_index",
        "_scheduled", "_token_budget", "_too_long_unchunked", "chunked_prefill", "max_model_len",
        "max_num_batched_tokens", "pool", "preempt_first",
    )  # fmt: skip

    def __init__(self, pool: PoolSpec, scheduler_id: int, timing: Timing, detail: Detail) -> None:
        super().__init__(pool, scheduler_id, timing, detail)
        rank = pool.rank
        self.max_num_batched_tokens = rank.max_num_batched_tokens
        self.max_model_len = rank.max_model_len
        self.chunked_prefill = rank.enable_chunked_prefill
        self.preempt_first = rank.preemption_mode == "fifo"
        self.pool = BlockPool(self.num_blocks, self._kv_events)

        self._head_blocked = False
        """The waiting head was just refused, and only decoding, which frees nothing, has happened since."""
        self._too_long_unchunked: Sequence | None = None
        self._may_chunk: Sequence | None = None
        """May be chunked although chunked prefill is off, to end a deadlock."""
        self._fruitless = 0
        self._one_at_a_time = False

        # The pass under construction.
        self._pass = Pass()
        self._token_budget = 0
        self._req_index = 0
        self._scheduled: dict[Sequence, tuple[int, int]] = {}
        """For each scheduled sequence outside the batch: the tokens it computes, first and end."""
        self._refused: list[Sequence] = []
        self._preempted = False

    @property
    def used_blocks(self) -> int:
        return self.num_blocks - self.pool.available

    def submit(self, sequence: Sequence) -> None:
        if not self.waiting:
            self._head_blocked = False
        self._limit_output(sequence)
        super().submit(sequence)

    def _limit_output(self, sequence: Sequence) -> None:
        if self.max_model_len is not None:
            sequence.limit = min(sequence.limit, max(self.max_model_len, sequence.prompt_length))

    # One pass

    def step(self, tick: int) -> Pass:
        result = self._pass = Pass()
        self.batch.tick = tick
        self._token_budget = self.max_num_batched_tokens
        self._preempted = False
        self._head_blocked = True
        self._schedule_running()
        if self.waiting and (self._token_budget or self._needs_no_budget()):
            self._schedule_waiting()
        if self._measures:
            scheduled = self._scheduled.items()
            result.load = self._measure(
                ((s, first, end) for s, (first, end) in scheduled if first < s.prompt_length),
                (s for s, (first, _) in scheduled if first >= s.prompt_length),
            )
        if self._scheduled:
            self._time_prefill()
        self._update_from_output(tick)
        if result.load:
            result.load = self._with_queues(result.load)
        if self._refused:
            result.outputs += self._refused
            self._refused.clear()
        if result.outputs or result.admitted or self._preempted:
            result.worked = True
            self._head_blocked = False
        if self._kv_events:
            result.kv = self.take_kv_events()
        return result

    def _schedule_running(self) -> None:
        batch, running = self.batch, self.running
        if batch.members:
            needed = batch.blocks_needed(1)
            if len(batch.members) > self._token_budget or needed > self.pool.available:
                self._dissolve()
            else:
                self._token_budget -= len(batch.members)
                if needed:
                    self.pool.take(needed)
        if running:
            self._head_blocked = False
        # As in Dynamo, the index is not moved back for a victim in front of it, so someone misses this pass.
        self._req_index = 0
        while self._req_index < len(running) and self._token_budget > 0:
            sequence = running[self._req_index]
            if self._allocate_slots(sequence, []):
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
            if reason is None and not self._allocate_slots(sequence, hits):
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

    def _needs_no_budget(self) -> bool:
        """Whether the queue might move all the same: by a rejection, or by one whose tokens all have their KV."""
        head = self.waiting[0]
        return (
            self.role == "decode"
            or not self.chunked_prefill
            or head.length % self.block_size == 0
            or self._rejection(head) is not None
        )

    def _first_loaded(self) -> Sequence | None:
        return next((sequence for sequence in self.waiting if sequence.state == State.LOADED), None)

    def _rejection(self, sequence: Sequence) -> str | None:
        if self.max_model_len is not None and sequence.prompt_length >= self.max_model_len:
            return f"its {sequence.prompt_length} prompt tokens leave no room under max_model_len {self.max_model_len}"
        needed = -(-sequence.length // self.block_size)
        if needed > self.num_blocks:
            return f"the prompt needs {needed} blocks, and the worker has {self.num_blocks}"
        return None

    def _hits_if_it_fits(self, sequence: Sequence) -> list[Hit] | None:
        """vLLM's `get_computed_blocks` for a waiting sequence, or None if all its known tokens would not fit."""
        size = self.block_size
        hits = self.pool.lookup(sequence, sequence.length // size)
        active = 0
        if hits:
            active = _blocks_among(hits, active=True)
            keep = hits[-1][2]
            if sequence.length < sequence.limit:
                # The last token must be computed to get the next one, and a draft model needs one block more.
                keep = max(min(keep, (sequence.length - 1) // size) - (self.speculator is not None), 0)
            if keep < hits[-1][2]:
                hits = [(extent, first, min(end, keep)) for extent, first, end in hits if first < keep]
                active = min(active, keep)
        tokens = sequence.length
        if self._one_at_a_time:
            if self.running:
                return None
            tokens = self._tokens_to_go_on(sequence)
        return hits if -(-tokens // size) - active <= self.pool.available else None

    def _allocate_slots(self, sequence: Sequence, hits: list[Hit]) -> bool:
        """Schedule as many of its tokens as the budget allows. False if it is blocked, or preempts itself."""
        pool, size = self.pool, self.block_size
        cached = hits[-1][2] if hits else 0
        first = sequence.computed + cached * size
        if not self.chunked_prefill:
            too_long = sequence.prompt_length - first > self._token_budget and sequence is not self._may_chunk
            self._too_long_unchunked = sequence if too_long else None
            if too_long:
                return False
        end = first + self._token_budget
        if end > sequence.length:
            end = sequence.length
        if end == first < sequence.length:
            return False
        needed = -(-end // size) - cached - sequence.blocks
        while needed > pool.available - (_blocks_among(hits, active=False) if hits else 0):
            if self._preempt() in (None, sequence):
                return False
        if hits:
            pool.hold(sequence, hits)
        if needed > 0:
            pool.take(needed)
            sequence.blocks += needed
        sequence.computed = end
        self._cache_blocks(sequence)
        self._token_budget -= end - first
        self._scheduled[sequence] = (first, end)
        return True

    def _cache_blocks(self, sequence: Sequence) -> None:
        """Publish its complete blocks. Generated ones can wait for its release, unless someone might see them."""
        tokens = sequence.computed
        if tokens > sequence.prompt_length and not (self.stepwise or sequence.output_is_shared):
            tokens = sequence.prompt_length
        blocks = tokens // self.block_size
        if blocks > sequence.published and self.prefix_caching:
            self.pool.publish(sequence, blocks)

    def _preempt(self) -> Sequence | None:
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
        self._drop(victim)
        self._head_tried = False
        victim.computed = 0
        victim.state, victim.preempted = State.WAITING, True
        self.waiting.appendleft(victim)
        self._pass.preempted.append(victim)
        return victim

    def _dissolve_scheduled(self) -> None:
        """Dissolve the batch in mid-pass, when its members have been scheduled."""
        members = self.batch.dissolve()
        for sequence in members:
            sequence.computed = sequence.length
            sequence.blocks = -(-sequence.length // self.block_size)
            self._scheduled[sequence] = (sequence.length - 1, sequence.length)
        self.running[:0] = members
        self._req_index += len(members)

    def _time_prefill(self) -> None:
        prefills = before = after = 0
        for sequence, (first, end) in self._scheduled.items():
            charged = sequence.prompt_length
            if sequence.preempted and self.timing.charges_generated:
                charged = max(charged, sequence.length - 1)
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
        result, batch = self._pass, self.batch
        ready = []
        for sequence in self.running:
            if sequence.computed == sequence.length:
                if sequence.length < sequence.limit:
                    ready.append(sequence)
                else:
                    self._complete(sequence)
                    result.outputs.append(sequence)
        if result.outputs:
            self._remove_finished()
        spare = self._reserve_bursts(ready) if self.speculator and ready else 0
        emitting = result.emitted = len(batch.members) + len(ready)
        if not emitting:
            batch.tick = tick + 1
            return
        result.worked = True
        if self.role != "prefill":
            context = batch.context()
            for sequence in ready:
                context += sequence.length
            result.decode_ms = self.timing.decode(context, emitting, result.prefill_ms)
        for sequence in batch.advance(1):
            self._complete(sequence)
            result.outputs.append(sequence)
        if ready:
            self._emit_each(ready, tick, spare)

    def _emit_each(self, ready: list[Sequence], tick: int, spare: int) -> None:
        result, completed = self._pass, False
        for sequence in ready:
            generated = sequence.length - sequence.prompt_length
            if self.speculator:
                spare -= self._burst(sequence, self.speculator, tick)
                result.emitted += sequence.generated - generated - 1
            else:
                sequence.emit(tick)
            if self.stepwise:
                result.tokens += [(sequence, index) for index in range(generated, sequence.generated)]
            if sequence.length == sequence.limit:
                self._complete(sequence)
                result.outputs.append(sequence)
                completed = True
            elif not generated:
                result.outputs.append(sequence)
        if spare:
            self.pool.give_back(spare)
        if completed:
            self._remove_finished()
        if self.running:
            self._batch_up(tick)

    def _remove_finished(self) -> None:
        self.running[:] = [sequence for sequence in self.running if sequence.status is None]

    # Speculative decoding

    def _reserve_bursts(self, ready: list[Sequence]) -> int:
        """Take blocks for the longest burst of every ready sequence, dropping from `ready` whoever is preempted."""
        size = self.block_size
        while ready:
            needed = sum(-(-self._tokens_to_go_on(s) // size) + -s.length // size for s in ready)
            if needed <= self.pool.available:
                self.pool.take(needed)
                self._fruitless, self._one_at_a_time = 0, False
                return needed
            blocked = ready[0]
            self._preempt()
            ready[:] = [sequence for sequence in ready if sequence.state == State.RUNNING]
        self._watch_for_livelock(blocked)
        return 0

    def _watch_for_livelock(self, blocked: Sequence) -> None:
        """Admission ignores the burst, so Dynamo can admit and preempt the same requests for ever."""
        holders = [sequence for sequence in self.owned if sequence.blocks]
        if self._pass.prefill_ms and any(sequence.state == State.HELD for sequence in holders):
            return  # Time passes, so the release will come.
        self._fruitless += 1
        if self._fruitless > _FRUITLESS_PASSES + 2 * len(self.waiting) and not self._one_at_a_time:
            self._one_at_a_time = True
            self._pass.unblocked = Unblocked(blocked, holders[0] if holders else None)

    def _burst(self, sequence: Sequence, speculator: Speculator, tick: int) -> int:
        """Emit a burst, and return how many of the reserved blocks it used."""
        for _ in range(speculator.burst(sequence.limit - sequence.length)):
            if self.stepwise:
                # Each block that a burst fills is a KV event of its own.
                sequence.computed = sequence.length
                self._cache_blocks(sequence)
            sequence.emit(tick)
        used = -(-sequence.length // self.block_size) - sequence.blocks
        sequence.blocks += used
        sequence.computed = sequence.length - 1
        self._cache_blocks(sequence)
        return used

    # Leaps

    def leap_length(self) -> int:
        members = len(self.batch.members)
        if not 0 < members <= self.max_num_batched_tokens or self.running or (self.pending and not self._head_tried):
            return 0
        if not self.waiting or members >= self.max_num_seqs:
            return self.batch.passes_within(self.pool.available)
        return self.batch.passes_within(self._blocks_behind_blocked_head()) if self._head_blocked else 0

    def _blocks_behind_blocked_head(self) -> int:
        """How many blocks a leap can take with the waiting head sure to stay blocked."""
        return self.pool.available

    def run_decodes(self, passes: int) -> list[Sequence]:
        self.pool.take(self.batch.blocks_needed(passes))
        finished = self.batch.advance(passes)
        for sequence in finished:
            self._complete(sequence)
        return finished

    def chunk_leap_length(self) -> int:
        batch, chunk = self.batch, self._chunk()
        if len(self.running) != 1 or chunk <= 0 or not self.chunked_prefill:
            return 0
        sequence = self.running[0]
        passes = (sequence.prompt_length - sequence.computed - 1) // chunk
        if passes < 1 or (self.waiting and self._needs_no_budget()):
            return 0
        if batch.members:
            passes = min(passes, batch.passes_to_next_finish())
        blocks = -(-(sequence.computed + passes * chunk) // self.block_size) - sequence.blocks
        return passes if blocks + batch.blocks_needed(passes) <= self.pool.available else 0

    def _chunk(self) -> int:
        return self.max_num_batched_tokens - len(self.batch.members)

    def chunk_ms(self) -> float:
        return self.timing.prefill(self._chunk())

    def run_chunks(self, passes: int) -> list[Sequence]:
        sequence = self.running[0]
        sequence.computed += passes * self._chunk()
        blocks = -(-sequence.computed // self.block_size)
        self.pool.take(blocks - sequence.blocks)
        sequence.blocks = blocks
        self._cache_blocks(sequence)
        self._head_blocked = False
        return self.run_decodes(passes)

    def _length_waiting_to_decode(self, sequence: Sequence) -> int | None:
        if self.role == "decode":
            return sequence.prompt_length
        return sequence.length if sequence.preempted else None

    # The handoff

    def request_memory(self, sequence: Sequence) -> bool:
        # While a handoff is pending, loaded requests may pass a blocked head.
        self._head_blocked = False
        return super().request_memory(sequence)

    def attempt(self) -> Sequence | None:
        if not self.pending:
            return None
        if len(self.batch.members) + len(self.running) >= self.max_num_seqs:
            self._head_tried = True
        return super().attempt()

    def _reserve(self, sequence: Sequence) -> bool:
        hits = self.pool.lookup(sequence, sequence.prompt_length // self.block_size)
        fresh = -(-sequence.prompt_length // self.block_size) - (hits[-1][2] if hits else 0)
        if fresh > self.pool.available - _blocks_among(hits, active=False):
            return False
        if hits:
            self.pool.hold(sequence, hits)
        self.pool.take(fresh)
        sequence.blocks += fresh
        self._head_blocked = False
        return True

    def _load(self, sequence: Sequence) -> None:
        self._limit_output(sequence)
        self._cache_blocks(sequence)
        self.waiting.append(sequence)
        self._head_blocked = False

    def _retire(self, sequence: Sequence) -> None:
        blocks = sequence.computed // self.block_size
        if blocks > sequence.published and self.prefix_caching:
            self.pool.publish(sequence, blocks)
        self.pool.release(sequence)
        self._head_blocked = False

    def _drop(self, sequence: Sequence) -> None:
        self._retire(sequence)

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
