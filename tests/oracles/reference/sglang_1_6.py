"""The SGLang type since Dynamo 1.6: a pass prefills or decodes, and hits cost nothing."""

from math import inf

from tests.oracles.reference.model import Pass
from tests.oracles.reference.sglang import SglangScheduler


class LaterSglangScheduler(SglangScheduler):
    def __init__(self, pool, scheduler_id):
        super().__init__(pool, scheduler_id)
        self.chunk = self.options.chunked_prefill_size // pool.role.dp_size
        self.longest = self.rank.max_model_len or inf
        if pool.role.dp_size > 1:
            self.ratio = self.first_ratio = 0.7 * (self.options.schedule_conservativeness * 0.3)

    def wanted(self, request):
        return min(super().wanted(request), self.longest - len(request.prompt))

    def accept(self, request):
        return len(request.prompt) < self.longest and super().accept(request)

    def run_pass(self):
        self.now = Pass(rejected=[seq.request for seq in self.waiting if len(seq.request.prompt) >= self.longest])
        self.waiting = [seq for seq in self.waiting if seq.request not in self.now.rejected]
        if batch := self.next_batch():
            self.prefill(batch)
            self.now.computed = True
            self.first_tokens([seq for seq in batch if seq.held == seq.length])
        else:
            self.step()
        return self.now

    def admit(self):
        options, batch, reserve = self.options, {}, 0.0
        for seq in self.running:
            reserve += min(seq.left, options.clip_max_new_tokens) * self.ratio
        memory = self.room * self.size - reserve
        input_budget, chunk_budget = options.max_prefill_tokens, self.chunk
        while self.waiting and len(self.running) + len(batch) < self.rank.max_running and chunk_budget > 0:
            seq = self.waiting[0]
            is_new, matchable = seq.held == 0, seq.length - (seq.left > 0)
            start = self.tree.walk(self.pages(seq, matchable)) * self.size if is_new else seq.held
            take = todo = seq.length - start
            if self.pages_for(todo) * self.size > chunk_budget:
                take = chunk_budget // self.size * self.size
            charge = self.pages_for(take) * self.size
            extra = min(seq.left, options.clip_max_new_tokens) if take == todo else 0
            if take == 0 < todo or charge + extra >= memory or charge > input_budget:
                break
            if is_new:
                self.match(seq, matchable)
            if self.pages_for(take) > self.room:
                if is_new:
                    self.tree.unlock(seq.anchor)
                    seq.anchor, seq.shared = self.tree.root, 0
                break
            self.take(self.pages_for(take))
            batch[self.waiting.pop(0)], seq.held = start, start + take
            self.now.admitted += [(seq.request, start)] * is_new
            memory -= charge + extra
            input_budget -= charge
            chunk_budget -= charge
        return batch

    def first_tokens(self, prefilled):
        going_on = [seq for seq in prefilled if seq.left > 1]
        pages = sum(seq.length % self.size == 0 for seq in going_on)
        self.make_free(pages)
        fits = self.free >= pages
        finished = [seq for seq in prefilled if seq.left == 0] + [seq for seq in prefilled if seq.left == 1]
        for seq in [seq for seq in finished if seq.left] + going_on * fits:
            if seq.left > 1:
                self.free -= seq.length % self.size == 0
                seq.held += 1
            seq.generated, seq.left = seq.generated + 1, seq.left - 1
            self.now.tokens.append(seq.request)
            if seq.left:
                self.publish(seq)
        self.running = [seq for seq in self.running if seq not in finished]
        self.close(finished)

    def settle(self, retracted):
        if not retracted:
            super().settle([])
            return
        self.waiting += retracted
        made, left = sum(seq.generated for seq in self.running), sum(seq.left for seq in self.running)
        self.ratio = min(1, (made + 20 * len(self.running)) / (made + left + 1))
