"""Choosing the classes of an engine type."""

from collections.abc import Callable
from typing import Any

from harness.engine.leaper import Leaper
from harness.engine.scheduler import Detail, Scheduler
from harness.engine.sglang.leaper import SglangLeaper
from harness.engine.sglang.scheduler import SglangScheduler
from harness.engine.timing import Timing
from harness.engine.vllm.leaper import TrtllmLeaper, VllmLeaper
from harness.engine.vllm.scheduler import VllmScheduler
from harness.engine.vllm.trtllm import TrtllmScheduler
from harness.spec.replay import PoolSpec

_SCHEDULERS: dict[str, type[Scheduler]] = {"vllm": VllmScheduler, "sglang": SglangScheduler, "trtllm": TrtllmScheduler}
_LEAPERS: dict[type[Scheduler], Callable[[Any], Leaper]] = {
    VllmScheduler: VllmLeaper,
    SglangScheduler: SglangLeaper,
    TrtllmScheduler: TrtllmLeaper,
}


def make_ranks(pool: PoolSpec, worker_id: int, timing: Timing, detail: Detail) -> list[Scheduler]:
    """The schedulers of one worker."""
    ranks = pool.role.dp_size
    return [_SCHEDULERS[pool.rank.backend](pool, worker_id * ranks + rank, timing, detail) for rank in range(ranks)]


def make_leaper(rank: Scheduler) -> Leaper:
    return _LEAPERS[type(rank)](rank)
