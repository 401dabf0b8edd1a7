"""SGLang 1.0's scheduler. A `Sequence` is its `Req`.

A pass is a prefill batch if anything can be admitted, and otherwise one decode step for all running requests. If that
step does not fit, the requests that have made least are retracted. With overlap a batch is chosen before the one ahead
of it is delivered, so a request's `num_computed_tokens` can reach its `num_tokens` while its next token is under way.

`prefill_adder.py` has the budgets of admission, and `prefill_queues.py` and `decode_queues.py` the two sides of a
handoff. Where SGLang would wait for ever on an empty worker, we end the request and name the limit.
"""

from math import inf
from typing import Final

from harness.engine.batch import Batch, Pass
from harness.engine.polling import PollingScheduler
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import Sequence, State, Status
from harness.engine.sglang.decode_queues import DecodeQueues
from harness.engine.sglang.new_token_ratio import NewTokenRatio
from harness.engine.sglang.planner import SchedulePlanner
from harness.engine.sglang.prefill_adder import PrefillAdder, tokens_left
from harness.engine.sglang.prefill_queues import PrefillQueues
from harness.engine.sglang.tree_cache import PLACEHOLDER_PATH, RunningBatch, TreeCache
from harness.spec.replay import PoolSpec
from harness.util.integers import cdiv

_PROMPT_MARGIN: Final = 6
"""By how many tokens a prompt must be shorter than the context and the cache."""
_RETRACT_DECODE_STEPS: Final = 20


class SglangScheduler(PollingScheduler):
    def __init__(self, pool: PoolSpec, scheduler_id: int, report: ReportOptions) -> None:
        super().__init__(pool, scheduler_id, report)
        config, options = pool.rank, pool.rank.sglang
        self.capacity = self.num_blocks * self.block_size
        self.max_req_len = min(config.max_model_len or self.capacity, self.capacity)
        self.slots = min(self.max_num_seqs, self.capacity // 2)
        self.chunked_prefill_size = options.chunked_prefill_size
        self.clip_max_new_tokens = options.clip_max_new_tokens
        self.tree_cache = TreeCache(self.num_blocks, self.block_size, _caches(pool), self.kv_events)
        self.running = RunningBatch(self.tree_cache, self.async_scheduling, self.slots)
        self.planner = SchedulePlanner(options.schedule_policy == "lpm", self.tree_cache)
        self.new_token_ratio = NewTokenRatio(options.schedule_conservativeness, most=1.0)
        self.prefill: PrefillQueues | None = PrefillQueues(self) if self.role == "prefill" else None
        self.decode: DecodeQueues | None = DecodeQueues(self, config) if self.role == "decode" else None

        self.chunked_req: Sequence | None = None
        """The one request that is part-prefilled."""
        self.batch_is_full = False
        """No admission is tried until a request leaves."""
        self.to_finish: dict[Sequence, Status] = {}
        """Requests that end with their next token."""
        self.holders = 0
        """How many requests have memory. Each takes a slot."""
        self._has_new_chunk = False
        self.in_flight = False
        """With overlap: whether the batch ahead of the one being chosen computes anything."""

    def has_waiting(self) -> bool:
        return len(self.requests) > len(self.running) or (self.decode is not None and bool(self.decode.departed))

    def is_idle(self) -> bool:
        return self.role == "agg" and not (self.requests or self.inbox) and self.new_token_ratio.is_reset

    def next_timer_ms(self) -> float:
        if self.prefill is not None:
            return self.prefill.next_timer_ms()
        return inf if self.decode is None else self.decode.next_timer_ms()

    def sends_kv_of(self, sequence: Sequence) -> bool:
        return self.prefill is not None and self.prefill.is_sending(sequence)

    # Arrivals and ends

    def add_request(self, sequence: Sequence) -> None:
        if self.prefill is not None:
            self.prefill.add(sequence)
            return
        self._cut_output(sequence)
        if reason := self.length_error(sequence):
            # SGLang swaps the prompt for one token, and answers with the error once that has been prefilled.
            sequence.max_length = sequence.limit = 1 + tokens_left(sequence)
            sequence.path, sequence.prompt_length, sequence.num_tokens = PLACEHOLDER_PATH, 1, 1
            sequence.reason, self.to_finish[sequence] = reason, "rejected"
        super().add_request(sequence)

    def add_handoff(self, sequence: Sequence) -> bool:
        assert self.decode is not None
        self._cut_output(sequence)
        self.decode.add(sequence)
        return True

    def _cut_output(self, sequence: Sequence) -> None:
        """The client is not told."""
        prompt, size = sequence.prompt_length, self.block_size
        most = min(self.max_req_len - prompt, self.capacity - cdiv(prompt, size) * size - size - 1)
        sequence.max_length = min(sequence.max_length, prompt + max(most, 0))
        sequence.limit = min(sequence.limit, sequence.max_length)

    def length_error(self, sequence: Sequence) -> str | None:
        if not sequence.prompt_length:
            return "the prompt is empty, and SGLang needs at least one token"
        if sequence.prompt_length <= self.max_req_len - _PROMPT_MARGIN:
            return None
        limit = "the cache's size" if self.max_req_len == self.capacity else "max_model_len"
        return (
            f"the prompt has {sequence.prompt_length} tokens, and SGLang takes at most "
            f"{max(self.max_req_len - _PROMPT_MARGIN, 0)}: {limit} less {_PROMPT_MARGIN}"
        )

    def lock_prefix(self, sequence: Sequence, tokens: int) -> int:
        self.holders += 1
        return self.tree_cache.lock_prefix(sequence, tokens)

    def free(self, sequence: Sequence) -> None:
        if sequence.last_node is not None:
            self.holders -= 1
            self.tree_cache.release(sequence)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self.to_finish.pop(sequence, None)
        if self.prefill is not None:
            self.prefill.forget(sequence)
        elif self.decode is not None:
            self.decode.forget(sequence)

    def retire(self, sequence: Sequence, status: Status, *, checkpoint: bool = False) -> None:
        """End a sequence that is in no queue."""
        if checkpoint:
            self.tree_cache.checkpoint(sequence, sequence.num_computed_tokens)
        sequence.status = status
        self.release(sequence)

    def give_up(self, sequence: Sequence, reason: str, batch: Batch) -> None:
        """End a sequence that is in no queue, and that this worker cannot serve."""
        self.refuse(sequence, reason, batch, admitted=sequence.preempted or sequence.state == State.RUNNING)

    def abort(self, sequence: Sequence) -> None:
        """Abort a request that waits or runs. One that runs is not taken out of its batch."""
        if sequence.state == State.RUNNING:
            self.to_finish[sequence] = "canceled"
        elif sequence.state != State.ABSENT:
            self.waiting.remove(sequence)
            self.retire(sequence, "canceled", checkpoint=sequence.state == State.LOADED)

    # Choosing a batch

    def schedule(self) -> Batch:
        batch = self.new_batch()
        if self.decode is not None:
            self.decode.process_queues(batch)
        elif self.prefill is not None:
            self.prefill.process_queues(batch)
            self._get_new_batch_prefill(batch)
        else:
            for _, sequence in self.inbox:
                self.abort(sequence)
            self.inbox.clear()
            self.drop_aborted_chunk()
            self._get_new_batch_prefill(batch)
        if not batch.scheduled:
            self._update_running_batch(batch)
        if not (self.requests or self.in_flight or batch.refused):
            self.new_token_ratio.reset()
        self.in_flight = self.async_scheduling and bool(batch.scheduled or batch.sampled)
        return batch

    def drop_aborted_chunk(self) -> None:
        """Its latest chunk is not published."""
        sequence = self.chunked_req
        if sequence is not None and sequence in self.to_finish:
            self.chunked_req, self._has_new_chunk = None, False
            self.retire(sequence, "canceled")

    def _get_new_batch_prefill(self, batch: Batch) -> None:
        chunked, running, tree_cache = self.chunked_req, self.running.rest, self.tree_cache
        if chunked is not None and self._has_new_chunk:
            tree_cache.checkpoint(chunked, chunked.num_computed_tokens)
            self._has_new_chunk = False
        if not running:
            self.batch_is_full = False
        if chunked is None and (self.batch_is_full or not self.waiting):
            return
        if chunked is None and self.holders >= self.slots:
            self.batch_is_full = True
            while self.waiting and not self.slots:
                self.give_up(self.waiting.popleft(), "a cache of one token leaves SGLang no request slot", batch)
            return
        self.planner.calc_priority(self.waiting, () if self.prefill is None else self.prefill.bootstrap_queue)
        ratio, chunk, clip = self.new_token_ratio.value, self.chunked_prefill_size, self.clip_max_new_tokens
        adder = PrefillAdder(tree_cache, running, ratio, chunk, clip)
        if chunked is not None:
            if not adder.add_chunked_req(chunked):
                return
            if adder.members[chunked][1] == chunked.num_tokens:
                self.chunked_req = None
        self._admit(adder, batch)
        if adder.members:
            self._prepare_for_extend(adder.members, batch)

    def _admit(self, adder: PrefillAdder, batch: Batch) -> None:
        """Take from the head of the queue, and never skip."""
        waiting = self.waiting
        # Out of memory too, SGLang still tries the head, and finds that the batch is full.
        while waiting and not (adder.members and adder.rem_chunk_tokens <= 0 and adder.rem_total_tokens > 0):
            if self.batch_is_full or self.holders >= self.slots:
                self.batch_is_full = True
                return
            sequence, is_alone = waiting[0], not self.holders
            reused = self.lock_prefix(sequence, sequence.num_tokens - 1)
            fits = adder.fits(sequence)
            if not (fits and adder.add_one_req(sequence, may_cut=self.chunked_req is None)):
                self.free(sequence)
                if is_alone:
                    self.give_up(waiting.popleft(), self._why_never_admitted(sequence), batch)
                    continue
                self.batch_is_full = not fits
                return
            waiting.popleft().state = State.RUNNING
            if sequence.path is not PLACEHOLDER_PATH:
                batch.admitted.append((sequence, reused))
            if adder.members[sequence][1] < sequence.num_tokens:
                self.chunked_req = sequence
            if adder.rem_total_tokens <= 0:
                self.batch_is_full = True
                return

    def _why_never_admitted(self, sequence: Sequence) -> str:
        size = self.block_size
        if sequence.reason:
            return sequence.reason
        if sequence.ignore_eos:
            parts = (
                f"{sequence.num_tokens} tokens in whole pages, {tokens_left(sequence)} more with ignore_eos, 1 spare"
            )
        else:
            parts = f"{sequence.num_tokens} tokens, {min(tokens_left(sequence), self.clip_max_new_tokens)} more"
        return (
            f"SGLang would never admit it: {parts} and a page of {size} must come to less than the cache's "
            f"{self.capacity}"
        )

    def _prepare_for_extend(self, members: dict[Sequence, tuple[int, int]], batch: Batch) -> None:
        size, running = self.block_size, self.running.rest
        new_pages = cdiv(sum(end - first for first, end in members.values()), size)
        self.tree_cache.evict_until_free(new_pages + (len(members) if size > 1 else 0))
        self._has_new_chunk = self.chunked_req is not None
        if self._has_new_chunk or not running:
            self.batch_is_full = False
        batch.scheduled = members
        for sequence, (_, end) in members.items():
            self.tree_cache.allocate(sequence, end)
            if sequence is not self.chunked_req:
                batch.sampled.append(sequence)
        if self.prefill is None:
            running += batch.sampled

    def _update_running_batch(self, batch: Batch) -> None:
        running, tree_cache = self.running.rest, self.tree_cache
        finishing = False
        if self.in_flight and self.decode is None:
            # Those whose last token is under way need no more steps. A decode worker gives them one all the same.
            going_on = [s for s in running if s.num_computed_tokens < s.num_tokens or tokens_left(s) > 1]
            if len(going_on) < len(running):
                running[:], finishing, self.batch_is_full = going_on, True, False
        if not running:
            return
        if self._check_decode_mem():
            self.new_token_ratio.decay(1)
        elif finishing:
            return  # Their memory is about to come back.
        else:
            self._retract_decode(batch)
        tree_cache.evict_until_free(len(running))
        for sequence in running:
            tree_cache.allocate(sequence, sequence.num_computed_tokens + 1)
        batch.sampled += running

    def _check_decode_mem(self) -> bool:
        pages = 0
        for sequence in self.running.rest:
            if sequence.num_computed_tokens % self.block_size == 0:
                pages += 1
        return self.tree_cache.evict_until_free(pages)

    def _retract_decode(self, batch: Batch) -> None:
        """Only running requests are victims. If a chunk or a reservation holds the memory, the last of them fails."""
        running = self.running.rest
        running.sort(key=_retraction_order)
        fits = False
        while len(running) > 1 and not fits:
            victim = running.pop()
            self.free(victim)
            victim.state, victim.preempted = State.WAITING, True
            (self.waiting if self.decode is None else self.decode.retracted_queue).append(victim)
            if victim.path is not PLACEHOLDER_PATH:
                batch.preempted.append(victim)
            self.tree_cache.evict_until_free(cdiv(_RETRACT_DECODE_STEPS * len(running), self.block_size))
            fits = self._check_decode_mem()
        if not fits:
            holder = "a part-prefilled request" if self.decode is None else "requests that are not running"
            reason = f"out of memory with all other running requests retracted: the rest is held by {holder}"
            self.give_up(running.pop(), reason, batch)
        made = sum([sequence.generated + _RETRACT_DECODE_STEPS for sequence in running])
        allowed = sum([sequence.max_length - sequence.prompt_length for sequence in running])
        self.new_token_ratio.value = min(1.0, made / (allowed + 1))
        self.batch_is_full = False

    # Delivering a batch

    def update_from_output(self, batch: Batch) -> Pass:
        result, any_ended = self.result_of(batch), False
        result.emitted = 0
        for sequence in batch.sampled:
            if sequence.state != State.RUNNING:
                continue  # With overlap, it has ended or been retracted since the batch was chosen.
            if self.prefill is not None:
                self.prefill.on_prefilled(sequence, result)
                continue
            is_first, status = sequence.first_tick < 0, self.to_finish.get(sequence)
            if status is None and sequence.num_tokens < sequence.limit:
                self._emit(sequence, result)
            elif status is not None:
                sequence.num_tokens += 1
            if status is not None or sequence.num_tokens == sequence.limit:
                self.retire(sequence, status or "completed", checkpoint=True)
                any_ended = True
            elif batch.scheduled:
                self.tree_cache.checkpoint(sequence, batch.scheduled[sequence][1])
            if is_first or sequence.status is not None:
                result.outputs.append(sequence)
        if any_ended:
            self._filter_running()
        return result

    def _emit(self, sequence: Sequence, result: Pass) -> None:
        first = sequence.generated
        if first and sequence.first_tick < 0:
            # A decode worker streams the source's token together with its own first.
            first = 0
            sequence.num_tokens -= 1
            sequence.emit(self.running.tick)
        sequence.emit(self.running.tick)
        result.emitted += sequence.generated - first
        if self.report.per_token:
            result.tokens += [(sequence, index) for index in range(first, sequence.generated)]

    def _filter_running(self) -> None:
        ended = [sequence for sequence in self.running.rest if sequence.status is not None]
        if ended:
            self.running.remove_ended()
            self.batch_is_full = False
            if self.decode is not None:
                self.decode.departed += ended

    def poll(self) -> list[Sequence]:
        return [] if self.prefill is None else self.prefill.poll_transfers()


def _caches(pool: PoolSpec) -> bool:
    config = pool.rank
    return config.enable_prefix_caching and (
        pool.name != "decode" or config.sglang.disaggregation_decode_enable_radix_cache
    )


def _retraction_order(sequence: Sequence) -> tuple[int, int]:
    return -sequence.generated, sequence.prompt_length
