"""The contract between a driver and a placement policy. `docs/routing.md` says when each hook is called."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.engine.sequence import Path, block_names, stretches
from harness.errors import HarnessError
from harness.workload.request import Request


@dataclass(frozen=True, slots=True)
class PoolInfo:
    """What a policy knows about the pool that it serves."""

    name: str
    """`agg`, `prefill` or `decode`."""
    block_size: int
    dp_size: int
    max_num_batched_tokens: int


class PlacementRequest:
    """A request that needs a worker."""

    __slots__ = ("_block_size", "_path", "_request", "id")

    def __init__(self, request: Request, path: Path, block_size: int) -> None:
        self.id = request.id
        self._request, self._path, self._block_size = request, path, block_size

    @property
    def input_length(self) -> int:
        return self._request.input_length

    @property
    def blocks(self) -> list[range]:
        """The names of the prompt's full blocks, in order. Two blocks have one name if they hold the same prefix."""
        return [block_names(*run) for run in stretches(self._path, 0, self.input_length // self._block_size)]

    @property
    def dp_rank(self) -> int | None:
        """The rank that the request asks for."""
        return self._request.dp_rank

    @property
    def session_id(self) -> str | None:
        return self._request.session_id

    @property
    def metadata(self) -> dict[str, Any]:
        """Among other keys, `priority`, `strict_priority` and `policy_class`."""
        return dict(self._request.metadata or ())


class Placement(NamedTuple):
    """A decision. A policy that knows the caches adds the blocks that it expects to be reused, there and at best."""

    request_id: str
    scheduler_id: int
    """`worker * dp_size + rank`."""
    overlap_blocks: int | None = None
    best_overlap_blocks: int | None = None


class KvChange(NamedTuple):
    """Blocks became findable on a rank, or ceased to be."""

    stored: bool
    blocks: range


class PlacementRefusedError(HarnessError):
    """Raised by `place` to turn a request away. It ends as `rejected`, with this reason."""


class PlacementPolicy(ABC):
    """Chooses a rank for each request of one pool. It has no clock, and hears of everything through these hooks.

    A hook that returns placements releases requests which `place` held back.
    """

    observes_kv = False
    """Whether to call `observe`. KV events slow a replay, so a policy must ask for them."""

    holds_without_workers = False
    """Whether to call `place` even while no worker is usable. If not, requests wait outside the policy."""

    def __init__(self, pool: PoolInfo) -> None:
        self.pool = pool
        self.workers: list[int] = []
        """The usable workers, ascending."""

    def __str__(self) -> str:
        return type(self).__name__

    @property
    def scheduler_ids(self) -> list[int]:
        """Every rank of the usable workers, ascending."""
        ranks = self.pool.dp_size
        return [worker * ranks + rank for worker in self.workers for rank in range(ranks)]

    @abstractmethod
    def place(self, request: PlacementRequest, now_ms: float) -> Sequence[Placement]:
        """Place the request, or hold it back by leaving it out."""

    def observe(self, scheduler_id: int, changes: Sequence[KvChange], now_ms: float) -> None:  # noqa: B027
        """A rank's cache has changed, in this order."""

    def prefill_completed(self, request_id: str, now_ms: float) -> Sequence[Placement]:
        """A placed request has its first token, and goes on."""
        return ()

    def request_terminal(self, request_id: str, now_ms: float) -> Sequence[Placement]:
        """A placed request has left the pool, in whatever way."""
        return ()

    def cancel_pending(self, request_id: str) -> bool:
        """Forget a request that is held back. False if it is not."""
        return False

    def pending_count(self) -> int:
        """How many requests are held back."""
        return 0

    def worker_ready(self, worker: int) -> None:
        """A worker with an empty cache has become usable."""
        self.workers = sorted({*self.workers, worker})

    def worker_draining(self, worker: int) -> None:
        """A worker must get no more requests. It finishes those that it has."""
        self.workers = [usable for usable in self.workers if usable != worker]

    def worker_removed(self, worker: int) -> None:
        """A worker is gone, with its cache."""
        self.workers = [usable for usable in self.workers if usable != worker]

    def topology_settled(self, now_ms: float) -> Sequence[Placement]:
        """A batch of changes to the workers is complete."""
        return ()

    def snapshot(self, now_ms: float) -> dict[str, Any]:
        """The policy's state, as JSON-ready data for debugging."""
        return {"workers": list(self.workers), "pending": self.pending_count()}


PolicyFactory = Callable[[PoolInfo], PlacementPolicy]
"""Called once for each pool. A subclass of `PlacementPolicy` is one."""
