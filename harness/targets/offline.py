"""The `offline` target: the replayer."""

from harness.events.log import EventLog
from harness.replayer.run import offline_log
from harness.targets.base import TargetOptions
from harness.workload.request import Scenario


class OfflineTarget:
    def __init__(self, options: TargetOptions) -> None:
        """There is no outside program to find or to wait for, so the options do not apply."""

    def run(self, scenario: Scenario) -> EventLog:
        return offline_log(scenario)
