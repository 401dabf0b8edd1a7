"""The default placement."""

from collections import Counter
from collections.abc import Sequence

from harness.routing.placement import Placement, PlacementPolicy, PlacementRequest, PoolInfo


class RoundRobin(PlacementPolicy):
    """Workers in turn, and within each worker its ranks in turn. Load plays no part.

    In a disaggregated pool, all ranks of a worker have their turns before the next worker's.
    """

    def __init__(self, pool: PoolInfo) -> None:
        super().__init__(pool)
        self._cursor = 0
        self._rank_turns: Counter[int] = Counter()

    @property
    def next_worker(self) -> int:
        return self.workers[self._cursor % len(self.workers)]

    def place(self, request: PlacementRequest, now_ms: float) -> Sequence[Placement]:
        return (Placement(request.id, self.take_turn(request.dp_rank)),)

    def take_turn(self, rank: int | None) -> int:
        """The scheduler id for a request that may ask for a rank."""
        workers, ranks = self.workers, self.pool.dp_size
        if rank is None and ranks > 1 and self.pool.name != "agg":
            return self._take_turn_among_ranks()
        position = self._cursor % len(workers)
        # Not a count of requests: the two differ once the number of workers changes.
        self._cursor = position + 1
        worker = workers[position]
        if ranks == 1:
            return worker
        if rank is None:
            rank = self._rank_turns[worker] % ranks
            self._rank_turns[worker] += 1
        return worker * ranks + rank

    def _take_turn_among_ranks(self) -> int:
        ranks = self.pool.dp_size
        position = self._cursor % (len(self.workers) * ranks)
        self._cursor = position + 1
        return self.workers[position // ranks] * ranks + position % ranks
