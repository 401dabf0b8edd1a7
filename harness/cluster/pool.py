"""The workers of one pool, and the choice among them."""

from harness.cluster.placement import RoundRobin
from harness.cluster.worker import Worker
from harness.engine.factory import make_ranks
from harness.engine.scheduler import Detail, Scheduler
from harness.engine.timing import make_timing
from harness.spec.replay import PoolSpec
from harness.workload.request import Request

_POOL_STRIDE = 1 << 32


class Pool:
    def __init__(self, spec: PoolSpec, position: int, detail: Detail) -> None:
        """Within an instant, pools start their passes in order of `position`."""
        self.name = spec.name
        self.block_size = spec.rank.block_tokens
        self._spec, self._position, self._detail = spec, position, detail
        self._timing = make_timing(spec.rank)
        self._dp_size = spec.role.dp_size
        self.workers = [self._new_worker(number) for number in range(spec.workers.initial_workers)]
        self._placement = RoundRobin(len(self.workers), self._dp_size)

    def _new_worker(self, number: int) -> Worker:
        ranks = make_ranks(self._spec, number, self._timing, self._detail)
        return Worker(number, self._position * _POOL_STRIDE + number, ranks)

    def place(self, request: Request) -> tuple[Worker, Scheduler]:
        number, rank = divmod(self._placement.place(request), self._dp_size)
        worker = self.workers[number]
        return worker, worker.ranks[rank]

    def next_in_turn(self) -> Worker:
        return self.workers[self._placement.next_worker]

    def replace(self, worker: Worker) -> Worker:
        """Put an empty worker in the place of one that has died."""
        self.workers[worker.id] = self._new_worker(worker.id)
        return self.workers[worker.id]
