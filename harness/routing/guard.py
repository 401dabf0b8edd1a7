"""Holding a user's placement policy to the contract, so that its mistakes are named where they are made."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from harness.errors import InputError
from harness.routing.placement import (
    KvChange,
    Placement,
    PlacementPolicy,
    PlacementRefusedError,
    PlacementRequest,
    PolicyFactory,
    PoolInfo,
)


class Guard(PlacementPolicy):
    """Passes every hook on to the policy that `factory` makes, and checks the answers."""

    def __init__(self, pool: PoolInfo, factory: PolicyFactory) -> None:
        super().__init__(pool)
        self.policy = _make(pool, factory)
        self.observes_kv = self.policy.observes_kv
        self.holds_without_workers = self.policy.holds_without_workers
        self.waiting: dict[str, int] = {}
        """The number of full blocks of each request that has no rank yet."""
        self._canceled: set[str] = set()
        self._now_ms = 0.0

    def __str__(self) -> str:
        return str(self.policy)

    @property
    def needs_every_pass(self) -> bool:
        """Whether the policy reads the caches between arrivals, when fast-forwarding workers are not up to date."""
        if isinstance(self.policy, Guard):
            return self.policy.needs_every_pass
        may_hold = type(self.policy).pending_count is not PlacementPolicy.pending_count
        return self.observes_kv and (may_hold or self.pool.name == "decode")

    def place(self, request: PlacementRequest, now_ms: float) -> Sequence[Placement]:
        self.waiting[request.id] = request.input_length // self.pool.block_size
        try:
            return self._release("place", request, now_ms)
        except PlacementRefusedError:
            del self.waiting[request.id]
            raise

    def observe(self, scheduler_id: int, changes: Sequence[KvChange], now_ms: float) -> None:
        self._now_ms = now_ms
        self._tell("observe", scheduler_id, changes, now_ms)

    def prefill_completed(self, request_id: str, now_ms: float) -> Sequence[Placement]:
        return self._release("prefill_completed", request_id, now_ms)

    def request_terminal(self, request_id: str, now_ms: float) -> Sequence[Placement]:
        return self._release("request_terminal", request_id, now_ms)

    def cancel_pending(self, request_id: str) -> bool:
        if self.waiting.pop(request_id, None) is not None:
            self._canceled.add(request_id)
        return bool(self.call("cancel_pending", request_id))

    def pending_count(self) -> int:
        return len(self.waiting)

    def worker_ready(self, worker: int) -> None:
        super().worker_ready(worker)
        self._tell("worker_ready", worker)

    def worker_draining(self, worker: int) -> None:
        super().worker_draining(worker)
        self._tell("worker_draining", worker)

    def worker_removed(self, worker: int) -> None:
        super().worker_removed(worker)
        self._tell("worker_removed", worker)

    def topology_settled(self, now_ms: float) -> Sequence[Placement]:
        return self._release("topology_settled", now_ms)

    def snapshot(self, now_ms: float) -> dict[str, Any]:
        state = self.call("snapshot", now_ms)
        if not isinstance(state, dict):
            raise self.mistake("snapshot", f"must return a dict, not {state!r:.80}")
        return state

    def call(self, hook: str, *arguments: Any) -> Any:
        try:
            return getattr(self.policy, hook)(*arguments)
        except Exception as error:
            if isinstance(error, InputError) or (hook == "place" and isinstance(error, PlacementRefusedError)):
                raise
            raise self.mistake(hook, f"raised {type(error).__name__}: {error}") from error

    def mistake(self, hook: str, what: str) -> InputError:
        return InputError(f"placement policy {self} ({self.pool.name} pool, at {self._now_ms:g} ms): {hook}() {what}")

    def _tell(self, hook: str, *arguments: Any) -> None:
        if self.call(hook, *arguments):
            raise self.mistake(hook, "cannot release requests, so it must return None")

    def _release(self, hook: str, *arguments: Any) -> list[Placement]:
        self._now_ms = arguments[-1]
        answer = self.call(hook, *arguments)
        if not isinstance(answer, list | tuple) or not all(isinstance(item, Placement) for item in answer):
            advice = "; write `return`, not `yield`" if isinstance(answer, Iterable) and iter(answer) is answer else ""
            raise self.mistake(hook, f"must return a list of Placement, even if empty, not {answer!r:.80}{advice}")
        return [self._checked(hook, placement) for placement in answer]

    def _checked(self, hook: str, placement: Placement) -> Placement:
        request_id, target, overlap, best = placement
        if not isinstance(request_id, str) or request_id not in self.waiting:
            canceled = isinstance(request_id, str) and request_id in self._canceled
            why = "cancel_pending() took back" if canceled else "is not the id of a request that is waiting"
            raise self.mistake(hook, f"placed {request_id!r:.80}, which {why}")
        blocks, usable = self.waiting.pop(request_id), self.scheduler_ids
        if not isinstance(target, Integral) or target not in usable:
            raise self.mistake(hook, f"placed {request_id} on {target!r:.80}; the usable scheduler ids are {usable}")
        counts = [count for count in (0, overlap, best, blocks) if count is not None]
        if not all(isinstance(count, Integral) for count in counts) or counts != sorted(counts):
            rule = f"whole numbers with 0 <= overlap_blocks <= best_overlap_blocks <= {blocks}, its full blocks"
            raise self.mistake(hook, f"gave {request_id} overlaps of {overlap!r} and {best!r}; they must be {rule}")
        # numpy's integers would not survive as JSON.
        return Placement(request_id, int(target), *(None if count is None else int(count) for count in (overlap, best)))


def _make(pool: PoolInfo, factory: PolicyFactory) -> PlacementPolicy:
    wanted = "`placement` must be a subclass of PlacementPolicy, or a function that makes one for the pool it is given"
    if not callable(factory):
        raise InputError(f"{wanted}, not {factory!r:.80}")
    try:
        policy: object = factory(pool)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"`placement` raised {type(error).__name__} for the {pool.name} pool: {error}") from error
    if not isinstance(policy, PlacementPolicy):
        raise InputError(f"{wanted}; it gave {policy!r:.80}")
    if getattr(policy, "pool", None) is not pool:
        raise InputError(
            f"placement policy {type(policy).__name__}: each pool of each run needs a new one, "
            "whose __init__ calls super().__init__(pool)"
        )
    return policy
