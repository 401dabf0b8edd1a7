"""One scheduler of the vLLM type, or of the TensorRT-LLM type, which is a variant of it."""

from dataclasses import dataclass, field

from tests.oracles.reference import timing
from tests.oracles.reference.blocks import BlockPool
from tests.oracles.reference.model import Pass, Request, since_1_6
from tests.oracles.reference.speculation import Speculation


@dataclass(eq=False)
class Sequence:
    """A request on one scheduler."""

    request: Request
    wanted: int
    generated: int = 0
    computed: int = 0
    blocks: list = field(default_factory=list)
    ever_admitted: bool = False
    loaded: bool = False  # its prompt came by handoff, and it has not run yet

    @property
    def prompt_length(self):
        return len(self.request.prompt)

    @property
    def length(self):
        return self.prompt_length + self.generated

    @property
    def tokens(self):
        return self.request.prompt + self.request.output[: self.generated]


class VllmScheduler:
    destination_first = False
    aborts_when_stuck = False

    def __init__(self, pool, scheduler_id):
        rank = self.rank = pool.rank
        self.pool_name, self.since_1_6 = pool.name, since_1_6(rank)
        self.size = rank.block_tokens
        self.trtllm = rank.backend == "trtllm"
        self.pool = BlockPool(rank.num_gpu_blocks, rank.enable_prefix_caching)
        self.speculation = Speculation(rank, scheduler_id) if rank.aic_nextn else None
        self.waiting, self.running = [], []
        self.held, self.pending, self.reserved = {}, [], {}
        self.tried = False

    def blocks_for(self, tokens):
        return -(-tokens // self.size)

    def left(self, seq):
        left = seq.wanted - seq.generated
        if self.rank.max_model_len:
            left = min(left, self.rank.max_model_len - seq.length)
        return max(left, 0)

    @property
    def has_work(self):
        return bool(self.waiting or self.running)

    def submit(self, request):
        self.waiting.append(Sequence(request, self.wanted(request)))

    def wanted(self, request):
        wanted = len(request.output)
        if self.pool_name == "prefill":
            wanted = min(wanted, 1)
        for limit in (self.rank.max_model_len or 0, self.rank.num_gpu_blocks * self.size) if self.trtllm else ():
            if limit > len(request.prompt):
                wanted = min(wanted, limit - len(request.prompt))
        return wanted

    # One pass

    def run_pass(self):
        self.now = Pass()
        self.budget = self.rank.max_num_batched_tokens
        self.scheduled = {}  # sequence -> (first position computed, tokens computed)
        self.serve_running()
        self.admit_waiting()
        self.time_prefill()
        self.emit()
        return self.now

    def serve_running(self):
        cursor = 0
        while cursor < len(self.running) and self.budget > 0:
            outcome = self.turn(self.running[cursor], [])
            if outcome == "blocked":
                break
            if outcome == "scheduled":
                cursor += 1

    def admit_waiting(self):
        while self.waiting and len(self.running) < self.rank.max_running and not self.now.preempted:
            seq = next((seq for seq in self.waiting if seq.loaded or not self.pending), None)
            if seq is None:
                break
            if self.must_reject(seq):
                self.waiting.remove(seq)
                self.pool.release(seq.blocks)
                self.now.rejected.append(seq.request)
                self.tried = False
                continue
            hits, active = ([], 0) if seq.loaded else self.look_up(seq)
            if not (seq.loaded or self.passes_gate(seq, active)) or self.turn(seq, hits) == "blocked":
                break
            self.waiting.remove(seq)
            self.running.append(seq)
            seq.ever_admitted, seq.loaded = True, False
            self.now.admitted.append((seq.request, len(hits) * self.size))
            if self.scheduled[seq][1] == 0 and self.budget == 0:
                break

    def must_reject(self, seq):
        if self.rank.max_model_len and seq.prompt_length >= self.rank.max_model_len:
            return True
        return not seq.ever_admitted and not seq.loaded and self.footprint(seq) > self.rank.num_gpu_blocks

    def footprint(self, seq):
        return self.blocks_for(seq.prompt_length + seq.wanted if self.trtllm else seq.length)

    def look_up(self, seq):
        hits = self.pool.find(seq.tokens, self.size)
        active = sum(block.holders > 0 for block in hits)
        if not self.trtllm and seq.wanted > seq.generated:
            hits = hits[: (seq.length - 1) // self.size]
            if self.speculation:
                hits = hits[:-1]
        return hits, min(active, len(hits))

    def passes_gate(self, seq, active):
        promised = sum(max(self.footprint(other) - len(other.blocks), 0) for other in self.running if self.trtllm)
        return self.footprint(seq) - active <= self.pool.available - promised

    def turn(self, seq, hits):
        start = seq.computed + len(hits) * self.size
        if not self.rank.enable_chunked_prefill and seq.prompt_length - start > self.budget:
            return "blocked"
        count = min(seq.length - start, self.budget)
        if count == 0 and seq.length > start:
            return "blocked"
        fresh = max(self.blocks_for(start + count) - len(hits) - len(seq.blocks), 0)
        while not self.pool.fits(fresh, hits):
            if self.trtllm or not self.running:
                return "blocked"
            if self.preempt() is seq:
                return "self-preempted"
        seq.blocks += self.pool.hold(hits)
        seq.blocks += self.pool.take(fresh)
        seq.computed = start + count
        self.publish(seq, seq.computed)
        self.budget -= count
        self.scheduled[seq] = (start, count)
        self.now.computed |= count > 0
        return "scheduled"

    def publish(self, seq, tokens):
        for index, block in enumerate(seq.blocks[: tokens // self.size]):
            if block.identity is None:
                self.pool.publish(block, seq.tokens[: (index + 1) * self.size])

    def preempt(self):
        victim = self.running.pop(-1 if self.rank.preemption_mode == "lifo" else 0)
        self.pool.release(victim.blocks)
        victim.computed = 0
        self.waiting.insert(0, victim)
        self.budget += self.scheduled.pop(victim, (0, 0))[1]
        self.now.preempted, self.tried = True, False
        return victim

    def time_prefill(self):
        spans = [
            (start, min(start + count, seq.prompt_length))
            for seq, (start, count) in self.scheduled.items()
            if count > 0 and start < seq.prompt_length
        ]
        if spans and self.pool_name != "decode":
            k = len(spans)
            before, after = (sum(column) for column in zip(*spans, strict=True))
            self.now.prefill_ms = timing.prefill_ms(self.rank, k * (after // k - before // k))

    def ready(self):
        return [seq for seq in self.running if seq.computed == seq.length]

    def emit(self):
        for seq in self.ready():
            if self.left(seq) == 0:
                self.complete(seq)
        spare = self.reserve_for_drafts() if self.speculation else []
        emitting = self.ready()
        stepping = [seq for seq in emitting if not self.comes_with_prefill(seq)]
        if stepping and self.pool_name != "prefill":
            self.now.decode_ms = timing.decode_ms(self.rank, [seq.length for seq in stepping])
        for seq in emitting:
            if self.speculation:
                self.emit_burst(seq, spare)
            else:
                self.add_token(seq)
            if self.left(seq) == 0:
                self.complete(seq)
        self.pool.release(spare)

    def comes_with_prefill(self, seq):
        just_prefilled = seq.generated == 0 and self.scheduled.get(seq, (0, 0))[1] > 0
        return self.since_1_6 and self.pool_name == "agg" and just_prefilled and not self.speculation

    def reserve_for_drafts(self):
        while True:
            needed = sum(
                self.blocks_for(seq.length + min(self.rank.aic_nextn + 1, self.left(seq))) - self.blocks_for(seq.length)
                for seq in self.ready()
            )
            if needed <= self.pool.available:
                return self.pool.take(needed)
            self.preempt()

    def emit_burst(self, seq, spare):
        for _ in range(min(self.speculation.burst(), self.left(seq))):
            self.publish(seq, seq.length)
            self.add_token(seq)
            if len(seq.blocks) < self.blocks_for(seq.length):
                seq.blocks.append(spare.pop())
        seq.computed = seq.length - 1

    def add_token(self, seq):
        seq.generated += 1
        self.now.tokens.append(seq.request)

    def complete(self, seq):
        self.running.remove(seq)
        self.now.completed.append(seq.request)
        self.tried = False
        if self.pool_name == "prefill":
            self.held[seq.request] = seq
        else:
            self.pool.release(seq.blocks)

    # The two ends of a handoff

    def release(self, request):
        self.pool.release(self.held.pop(request).blocks)

    def accept(self, request):
        if self.footprint(Sequence(request, self.wanted(request))) > self.rank.num_gpu_blocks:
            return False
        if self.since_1_6 and self.rank.max_model_len and len(request.prompt) >= self.rank.max_model_len:
            return False
        self.pending.append(request)
        return True

    def attempt(self):
        """Try to reserve memory for the first pending request. Gives it and its missing tokens, or None."""
        if not self.pending:
            return None
        tried, self.tried = self.tried, True
        if tried or len(self.running) >= self.rank.max_running:
            return None
        request = self.pending[0]
        seq = Sequence(request, self.wanted(request), computed=len(request.prompt), loaded=True)
        hits = [] if self.trtllm else self.pool.find(request.prompt, self.size)
        fresh = self.blocks_for(len(request.prompt)) - len(hits)
        holders = [*self.running, *self.waiting, *self.reserved.values()]
        promised = sum(self.footprint(other) - len(other.blocks) for other in holders)
        if not self.pool.fits(fresh, hits) or (self.trtllm and self.footprint(seq) > self.pool.available - promised):
            return None
        seq.blocks = self.pool.hold(hits) + self.pool.take(fresh)
        self.reserved[request] = seq
        self.pending.pop(0)
        self.tried = False
        return request, fresh * self.size

    def activate(self, request):
        seq = self.reserved.pop(request)
        self.publish(seq, seq.computed)
        later = [at for at, other in enumerate(self.waiting) if other.request.acceptance > request.acceptance]
        self.waiting.insert(later[0] if later and self.since_1_6 else len(self.waiting), seq)
