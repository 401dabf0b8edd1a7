"""Requests that wait in the router while every rank is busy with prefill."""

from heapq import heapify, heappop, heappush
from math import inf

from harness.routing.load_tracker import Prompt
from harness.routing.placement import PlacementRefusedError, PlacementRequest
from harness.spec.limits import UNLIMITED
from harness.spec.router import PolicyClass, PolicyConfig, QueuePolicy, RouterConfig

_BUDGET_OF_AN_UNLIMITED_ENGINE = 10_000_000


class Ticket:
    """A request, with what the router saw when it arrived. That is not refreshed while it waits."""

    __slots__ = ("blocks", "cached_tokens", "overlaps", "request")

    def __init__(self, request: PlacementRequest, blocks: Prompt, overlaps: dict[int, int], cached_tokens: int) -> None:
        self.request = request
        self.blocks = blocks
        self.overlaps = overlaps
        """In blocks, by scheduler id."""
        self.cached_tokens = cached_tokens
        """On the best rank."""

    @property
    def price(self) -> int:
        return max(self.request.input_length - self.cached_tokens, 1)


class Queue:
    def __init__(self, settings: PolicyClass, policy: QueuePolicy, token_budget: int) -> None:
        self.settings = settings
        self.balance = 0
        fraction, tokens = settings.prefill_busy_threshold_frac, settings.prefill_busy_threshold
        self.busy_above = min(inf if fraction is None else fraction * token_budget, inf if tokens is None else tokens)
        self._policy = policy
        self._heap: list[tuple[int, float, int, Ticket]] = []
        self._entered = 0

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def price(self) -> int:
        return self._heap[0][3].price

    def tickets(self) -> list[Ticket]:
        """Best first."""
        return [entry[3] for entry in sorted(self._heap)]

    def push(self, ticket: Ticket, now_ms: float, ranks: int) -> None:
        self._refuse_if_full(ranks)
        metadata, seconds = ticket.request.metadata, now_ms / 1000
        jump = max(metadata.get("priority") or 0, 0)
        score = {"fcfs": jump - seconds, "lcfs": jump + seconds, "wspt": (1 + jump) / ticket.price}[self._policy]
        self._entered += 1
        heappush(self._heap, (-int(metadata.get("strict_priority") or 0), -score, self._entered, ticket))

    def pop(self) -> Ticket:
        ticket = heappop(self._heap)[3]
        self.balance = self.balance - ticket.price if self._heap else 0
        return ticket

    def cancel(self, request_id: str) -> bool:
        kept = [entry for entry in self._heap if entry[3].request.id != request_id]
        found, self._heap = len(kept) < len(self._heap), kept
        heapify(kept)
        if not kept:
            self.balance = 0
        return found

    def _refuse_if_full(self, ranks: int) -> None:
        for name, size in (
            ("request_queue_limit_per_worker", lambda ticket: 1),
            ("raw_isl_token_queue_limit_per_worker", lambda ticket: ticket.request.input_length),
            ("cached_token_queue_limit_per_worker", lambda ticket: ticket.cached_tokens),
        ):
            limit = getattr(self.settings, name)
            if limit is not None and sum(size(entry[3]) for entry in self._heap) >= limit * ranks:
                raise PlacementRefusedError(f"the router's queue {self.settings.name} is at its {name} of {limit}")


class Queues:
    """One queue for each class, served by deficit round robin."""

    def __init__(self, config: RouterConfig, policy: QueuePolicy, max_num_batched_tokens: int) -> None:
        budget = _BUDGET_OF_AN_UNLIMITED_ENGINE if max_num_batched_tokens >= UNLIMITED else max_num_batched_tokens
        self._classes = config.router_policy_config if isinstance(config.router_policy_config, PolicyConfig) else None
        if self._classes:
            self.all = [Queue(settings, settings.queue_policy, budget) for settings in self._classes.policy_classes]
        else:
            only = PolicyClass(name="default", quantum=1, prefill_busy_threshold_frac=config.router_queue_threshold)
            self.all = [Queue(only, policy, budget)]
        self._last = -1
        self._privileged = False
        """The queue served last may spend the rest of its balance first."""

    def of(self, ticket: Ticket) -> Queue:
        if self._classes is None:
            return self.all[0]
        wanted = ticket.request.metadata.get("policy_class")
        for queue in self.all:
            if queue.settings.name == wanted and queue.settings.policy_family is None:
                return queue
        if wanted is None or all(queue.settings.policy_family != wanted for queue in self.all):
            wanted = self._classes.default_policy_family
        uncached = ticket.request.input_length - ticket.cached_tokens
        bucket = [entry.bucket for entry in self._classes.uncached_isl_buckets if entry.min_tokens <= uncached][-1]
        return next(q for q in self.all if (q.settings.policy_family, q.settings.cache_bucket) == (wanted, bucket))

    def rest(self) -> None:
        """What `pop` does when every queue is empty."""
        self._privileged = False

    def pop(self, least_load: float) -> Ticket | None:
        """The next request, of the classes for which a rank with this prefill load is not busy."""
        privileged, self._privileged = self._privileged, False
        turn = self.all[self._last + 1 :] + self.all[: self._last + 1]
        ready = [queue for queue in turn if queue and least_load <= queue.busy_above]
        if not ready:
            return None
        if privileged and ready[-1] is turn[-1] and turn[-1].balance >= turn[-1].price:
            return self._serve(turn[-1])
        for queue in ready:
            if queue.balance < queue.price:
                queue.balance += queue.settings.quantum
            if queue.balance >= queue.price:
                return self._serve(queue)
        rounds = min(-((queue.balance - queue.price) // queue.settings.quantum) for queue in ready)
        for queue in ready:
            queue.balance += rounds * queue.settings.quantum
        return self._serve(next(queue for queue in ready if queue.balance >= queue.price))

    def _serve(self, queue: Queue) -> Ticket:
        ticket = queue.pop()
        self._last, self._privileged = self.all.index(queue), queue.balance > 0
        return ticket
