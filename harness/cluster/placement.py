"""Choosing a worker for each request."""

from collections import Counter

from harness.workload.request import Request


class RoundRobin:
    """Workers in turn, and within each worker its ranks in turn. Load plays no part."""

    def __init__(self, workers: int, dp_size: int) -> None:
        self._workers = workers
        self._dp_size = dp_size
        self._cursor = 0
        self._rank_turns: Counter[int] = Counter()

    @property
    def next_worker(self) -> int:
        return self._cursor % self._workers

    def place(self, request: Request) -> int:
        """The scheduler id: `worker * dp_size + rank`."""
        worker = self._cursor % self._workers
        self._cursor = worker + 1
        if self._dp_size == 1:
            return worker
        rank = request.dp_rank
        if rank is None:
            rank = self._rank_turns[worker] % self._dp_size
            self._rank_turns[worker] += 1
        return worker * self._dp_size + rank
