"""What the targets for real schedulers share: a runner that is kept between runs, and the driver."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from harness.events.log import EventLog
from harness.process.group import Environment
from harness.process.rpc import Json
from harness.replayer.header import full_observation
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.targets.base import ListedTarget
from harness.targets.schedulers.driver import Driver
from harness.targets.schedulers.handoffs import HandoffDriver
from harness.targets.schedulers.remote import RemoteScheduler, Runner
from harness.targets.system_process import SystemProcess, cached_process, interpreter
from harness.workload.request import Request, Scenario

_ANSWER_S = 120.0


class SchedulerTarget(ListedTarget):
    engine: ClassVar[str]
    """What messages call it."""
    script: ClassVar[str]
    """The runner, in this folder."""
    environment: ClassVar[Environment]

    @abstractmethod
    def settings(self, spec: ReplaySpec, pool: PoolSpec) -> Json:
        """Return what the runner needs to build one of the pool's schedulers, or raise UnsupportedError."""

    def check_unfinished(self, spec: ReplaySpec, request: Request) -> None:
        """Raise UnsupportedError if a server could not have been given the request, so that its stall is no finding."""

    def _run(self, scenario: Scenario) -> EventLog:
        spec = scenario.spec
        settings: dict[str, Json] = {pool.name: self.settings(spec, pool) for pool in spec.pools}
        with cached_process(self.info, interpreter(self.info, self.options.python), self._start) as process:
            runner = Runner(process, self.engine, self.options.timeout_s or _ANSWER_S)
            runner.reset()

            def connect(pool: str, number: int) -> RemoteScheduler:
                return RemoteScheduler(runner, f"{pool}-{number}", settings[pool] | {"number": number})

            driver = (HandoffDriver if len(spec.pools) > 1 else Driver)(scenario, runner.system, connect)
            events = driver.run()
        if not (runner.has_raised or any(event["kind"] == "wrong_kv" for event in events)):
            for job in driver.jobs.values():
                if job.status is None:
                    self.check_unfinished(spec, job.request)
                elif job.status in ("canceled", "failed"):  # It may have been stuck when a fault ended it.
                    self.check_unfinished(spec, replace(job.request, output_length=job.tokens + 1))
        observes = full_observation(spec) | {"wrong_kv": ["pool", "worker", "reason"]}
        del observes["unblocked"]
        return EventLog(self.header(scenario, observes, process.version), events)

    def _start(self, python: str) -> SystemProcess:
        return SystemProcess(self.info, python, [python, str(Path(__file__).with_name(self.script))], self.environment)
