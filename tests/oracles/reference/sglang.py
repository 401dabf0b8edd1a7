"""One scheduler of the SGLang type."""

from dataclasses import dataclass

from tests.oracles.reference import timing
from tests.oracles.reference.model import Pass, Request
from tests.oracles.reference.speculation import Speculation
from tests.oracles.reference.tree import Node, Tree

LONGEST_SORTED_QUEUE = 128
SHORT_PREFIX = 32


@dataclass(eq=False)
class Sequence:
    """A request on one scheduler."""

    request: Request
    left: int
    anchor: Node
    generated: int = 0
    held: int = 0  # tokens that have memory
    shared: int = 0  # pages that belong to the tree

    @property
    def length(self):
        return len(self.request.prompt) + self.generated

    @property
    def tokens(self):
        return self.request.prompt + self.request.output[: self.generated]


class SglangScheduler:
    destination_first = True
    aborts_when_stuck = True

    def __init__(self, pool, scheduler_id):
        rank = self.rank = pool.rank
        self.options, self.pool_name = rank.sglang, pool.name
        self.size, self.caching = rank.block_tokens, rank.enable_prefix_caching
        self.tree, self.free = Tree(), rank.num_gpu_blocks
        self.speculation = Speculation(rank, scheduler_id) if rank.aic_nextn else None
        self.ratio = self.first_ratio = 0.7 * self.options.schedule_conservativeness
        self.waiting, self.ready, self.running = [], [], []
        self.held, self.pending, self.reserved = {}, [], {}
        self.tried = False

    @property
    def has_work(self):
        return bool(self.waiting or self.ready or self.running)

    def submit(self, request):
        self.waiting.append(Sequence(request, self.wanted(request), self.tree.root))

    def wanted(self, request):
        return min(len(request.output), 1) if self.pool_name == "prefill" else len(request.output)

    # Memory

    @property
    def room(self):
        return self.free + self.tree.evictable

    def pages_for(self, tokens):
        return -(-tokens // self.size)

    def pages(self, seq, end):
        """The complete pages among the first `end` tokens."""
        tokens = seq.tokens
        return [tokens[at : at + self.size] for at in range(0, end - self.size + 1, self.size)]

    def make_free(self, pages):
        while self.free < pages and self.tree.evict_page():
            self.free += 1

    def take(self, pages):
        self.make_free(pages)
        self.free -= pages
        assert self.free >= 0

    def match(self, seq, end):
        seq.anchor, seq.shared = self.tree.match_and_lock(self.pages(seq, end))

    def publish(self, seq):
        """Gives the number of its pages that were duplicates."""
        if not self.caching or seq.held // self.size == seq.shared:
            return 0
        end, duplicates = self.tree.insert(seq.anchor, self.pages(seq, seq.held)[seq.shared :])
        self.free += duplicates
        self.tree.lock(end)
        self.tree.unlock(seq.anchor)
        seq.anchor, seq.shared = end, seq.held // self.size
        return duplicates

    def let_go(self, seq):
        self.free += self.pages_for(seq.held) - seq.shared
        self.tree.unlock(seq.anchor)
        seq.anchor, seq.held, seq.shared = self.tree.root, 0, 0

    def finish(self, seq):
        self.publish(seq)
        self.let_go(seq)

    # One pass

    def run_pass(self):
        self.now = Pass()
        self.prefill(self.next_batch())
        self.step()
        return self.now

    def next_batch(self):
        while self.ready and len(self.running) < self.rank.max_running:
            self.running.append(self.ready.pop(0))
            self.now.admitted.append((self.running[-1].request, 0))
        if self.options.schedule_policy == "lpm" and self.caching and len(self.waiting) <= LONGEST_SORTED_QUEUE:
            self.sort()
        return {} if self.pending or self.ready else self.admit()

    def step(self):
        finished = [seq for seq in self.running if seq.left == 0]
        self.running = [seq for seq in self.running if seq.left > 0]
        retracted = self.retract()
        self.settle(retracted)
        self.close(finished + self.decode())

    def sort(self):
        scores = {seq: self.tree.walk(self.pages(seq, seq.length)) * self.size for seq in self.waiting}
        span = self.pages_for(SHORT_PREFIX) * self.size
        starts, demoted = set(), set()
        for seq in self.waiting:
            if scores[seq] <= SHORT_PREFIX and seq.length >= span:
                if seq.tokens[:span] in starts:
                    demoted.add(seq)
                starts.add(seq.tokens[:span])
        self.waiting.sort(key=lambda seq: (seq in demoted, -scores[seq]))

    def admit(self):
        """The batch, and the tokens that each in it reuses."""
        options, batch, reserve = self.options, {}, 0.0
        for seq in self.running:
            reserve += min(seq.left, options.clip_max_new_tokens) * self.ratio
        memory = self.room * self.size - reserve
        input_budget, chunk_budget = options.max_prefill_tokens, options.chunked_prefill_size
        while self.waiting and len(self.running) + len(batch) < self.rank.max_running:
            seq = self.waiting[0]
            todo = seq.length - seq.held
            take = todo if todo <= options.chunked_prefill_size else chunk_budget // self.size * self.size
            charge = self.pages_for(take) * self.size
            extra = min(seq.left, options.clip_max_new_tokens) if take == todo else 0
            if take == 0 or charge + extra >= memory or charge > input_budget or charge > chunk_budget:
                break
            batch[seq] = self.extend(self.waiting.pop(0), seq.held + take)
            self.now.admitted.append((seq.request, batch[seq]))
            memory -= charge + extra
            input_budget -= charge
            chunk_budget -= charge
        return batch

    def extend(self, seq, end):
        """Give it memory for `end` tokens. Returns those that count as reused."""
        reused = seq.held
        if reused == 0:
            self.match(seq, end)
            reused = seq.shared * self.size
        self.take(self.pages_for(end) - self.pages_for(reused))
        seq.held = end
        return reused

    def prefill(self, batch):
        b = len(batch)
        tokens = b and b * (sum(seq.held for seq in batch) // b - sum(batch.values()) // b)
        if tokens and self.pool_name != "decode":
            self.now.prefill_ms = timing.prefill_ms(self.rank, tokens)
        for seq in batch:
            if seq.held < seq.length:
                self.publish(seq)
                self.waiting.insert(0, seq)
            else:
                self.running.append(seq)

    @property
    def growth(self):
        most = 1 + (self.rank.aic_nextn or 0)
        return sum(
            self.pages_for(seq.length + min(most, seq.left)) - self.pages_for(seq.length) for seq in self.running
        )

    def retract(self):
        victims = []
        while self.room < self.growth and len(self.running) > 1:
            victims.append(min(self.running, key=lambda seq: seq.generated))
            self.running.remove(victims[-1])
            self.let_go(victims[-1])
            self.now.preempted, self.tried = True, False
        return victims

    def decode(self):
        """Gives those that finished."""
        self.make_free(self.growth)
        self.now.starved = self.free < self.growth
        if self.now.starved or not self.running:
            return []
        self.now.decode_ms = timing.decode_ms(self.rank, [seq.length for seq in self.running])
        for seq in self.running:
            for _ in range(min(self.speculation.burst() if self.speculation else 1, seq.left)):
                self.free -= seq.length % self.size == 0
                seq.generated, seq.held, seq.left = seq.generated + 1, seq.held + 1, seq.left - 1
                self.now.tokens.append(seq.request)
                if seq.left:
                    self.publish(seq)
        finished = [seq for seq in self.running if seq.left == 0]
        self.running = [seq for seq in self.running if seq.left > 0]
        return finished

    def close(self, finished):
        for seq in finished:
            self.tried = False
            self.now.completed.append(seq.request)
            if self.pool_name == "prefill":
                self.held[seq.request] = seq
            else:
                self.finish(seq)

    def settle(self, retracted):
        self.waiting[:0] = retracted
        before, lowest = self.first_ratio if retracted else self.ratio, self.first_ratio * 0.14
        self.ratio = max(before - (self.first_ratio - lowest) / 600, lowest)
        self.now.ratio_fell = self.ratio != before

    # The two ends of a handoff

    def release(self, request):
        self.finish(self.held.pop(request))

    def accept(self, request):
        if self.pages_for(len(request.prompt)) > self.rank.num_gpu_blocks:
            return False
        self.pending.append(request)
        return True

    def attempt(self):
        """Try to reserve memory for the first pending request. Gives it and its missing tokens, or None."""
        if not self.pending or self.tried:
            return None
        request = self.pending[0]
        seq = Sequence(request, self.wanted(request), self.tree.root, held=len(request.prompt))
        self.match(seq, seq.held)
        fresh = self.pages_for(seq.held) - seq.shared
        if fresh > self.room:
            self.tree.unlock(seq.anchor)
            self.tried = True
            return None
        self.take(fresh)
        self.reserved[self.pending.pop(0)] = seq
        return request, fresh * self.size

    def cancel(self, request):
        self.let_go(self.reserved.pop(request))
        self.tried = False

    def activate(self, request):
        self.ready.append(self.reserved.pop(request))
        if self.publish(self.ready[-1]):
            self.tried = False
