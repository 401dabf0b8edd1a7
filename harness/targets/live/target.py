"""The `live` target."""

import logging
import os
from contextlib import ExitStack, closing

from harness.engine.pricing import make_timing
from harness.engine.ranks import make_ranks
from harness.engine.scheduler import ReportOptions
from harness.errors import TargetError, UnsupportedError
from harness.events.log import FIELDS, EventLog
from harness.replayer.header import full_observation
from harness.spec.replay import ReplaySpec
from harness.targets.base import ListedTarget, TargetOptions
from harness.workload.request import Scenario

MAX_PROCESSES = 256
_LONG_RUN_MS = 120_000

_log = logging.getLogger("harness")


class LiveTarget(ListedTarget):
    name = "live"

    def __init__(self, options: TargetOptions | None = None, *, lockstep: bool = False) -> None:
        super().__init__(options)
        self._lockstep = lockstep

    def in_lockstep(self, scenario: Scenario) -> "LiveTarget | None":
        # A time limit is one of the real clock, so it would still race.
        if scenario.spec.pools[0].rank.rule_set.polls and scenario.spec.max_sim_time_ms is None:
            return LiveTarget(self.options, lockstep=True)
        return None

    def _run(self, scenario: Scenario) -> EventLog:
        _refuse_unsupported(scenario.spec)
        _warn_if_long(scenario)
        # Only now, as these modules need a POSIX system.
        from harness.targets.live.coordinated import CoordinatedFrontend
        from harness.targets.live.fleet import Fleet
        from harness.targets.live.io_loop import IoLoop
        from harness.targets.live.proxy import Proxy

        spec = scenario.spec
        has_coordinator = len(spec.pools) > 1 and not spec.pools[0].rank.rule_set.polls
        lockstep = not has_coordinator and (self._lockstep or bool(spec.faults))
        try:
            with closing(IoLoop()) as loop, ExitStack() as cleanup:
                fleet = Fleet(loop, cleanup, lockstep)
                kind = CoordinatedFrontend if has_coordinator else Proxy
                events = kind(scenario, loop, fleet, self.options.timeout_s).run()
        except OSError as error:
            raise TargetError(f"the live target could not run on this host: {error}") from error
        observes = full_observation(scenario.spec)
        if "queued" in observes and not lockstep:
            observes["router_heard"] = list(FIELDS["router_heard"])
        header = self.header(scenario, observes, None) | {"lateness_ms": fleet.lateness_ms}
        return EventLog(header | {"lockstep": True} if lockstep else header, events)


def _refuse_unsupported(spec: ReplaySpec) -> None:
    if not hasattr(os, "fork"):
        raise TargetError("the live target needs Linux or macOS")
    workers = sum(pool.workers.initial_workers for pool in spec.pools)
    if workers > MAX_PROCESSES:
        raise UnsupportedError(f"each worker is a process, at most {MAX_PROCESSES}, and this spec has {workers}")
    for pool in spec.pools:
        # What the engine refuses is bad input here, but would be a crash inside a worker.
        make_ranks(pool, 0, make_timing(pool.rank), ReportOptions())


def _warn_if_long(scenario: Scenario) -> None:
    spec = scenario.spec
    span_ms = max((request.arrival_ms for request in scenario.requests), default=0.0)
    if spec.max_sim_time_ms is not None:
        span_ms = min(span_ms, spec.max_sim_time_ms)
    if spec.max_in_flight is None and span_ms >= _LONG_RUN_MS:
        _log.warning(
            "The live target runs in real time, and these arrivals span %.0f minutes. "
            "--arrival-speedup-ratio shortens that.",
            span_ms / 60_000,
        )
