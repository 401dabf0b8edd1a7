"""Choosing the scheduler for an engine type."""

from harness.engine.scheduler import Detail, Scheduler
from harness.engine.sglang import SglangScheduler
from harness.engine.timing import Timing
from harness.engine.trtllm import TrtllmScheduler
from harness.engine.vllm import VllmScheduler
from harness.spec.replay import PoolSpec

_SCHEDULERS: dict[str, type[Scheduler]] = {"vllm": VllmScheduler, "sglang": SglangScheduler, "trtllm": TrtllmScheduler}


def make_ranks(pool: PoolSpec, worker_id: int, timing: Timing, detail: Detail) -> list[Scheduler]:
    """The schedulers of one worker."""
    ranks = pool.role.dp_size
    return [_SCHEDULERS[pool.rank.backend](pool, worker_id * ranks + rank, timing, detail) for rank in range(ranks)]
