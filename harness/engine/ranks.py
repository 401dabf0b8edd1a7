"""Making the engines of one worker, under its pool's rule set."""

from pkgutil import resolve_name

from harness.engine.core import EngineCore
from harness.engine.polling import PollingCore, PollingScheduler
from harness.engine.scheduler import ReportOptions
from harness.engine.timing import Timing
from harness.spec.replay import PoolSpec


def make_ranks(pool: PoolSpec, worker_id: int, timing: Timing, report: ReportOptions) -> list[EngineCore]:
    ranks: list[EngineCore] = []
    for number in range(worker_id * pool.role.dp_size, (worker_id + 1) * pool.role.dp_size):
        scheduler = resolve_name(pool.rank.rule_set.scheduler)(pool, number, report)
        if isinstance(scheduler, PollingScheduler):
            ranks.append(PollingCore(scheduler, pool, number, timing))
        else:
            ranks.append(EngineCore(scheduler, pool, number, timing))
    return ranks
