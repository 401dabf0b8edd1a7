"""The `offline` target: the replayer."""

from harness.events.log import EventLog
from harness.replayer.run import spooled_log
from harness.targets.base import ListedTarget
from harness.workload.request import Scenario


class OfflineTarget(ListedTarget):
    """There is no outside program to find or to wait for, so the options do not apply."""

    name = "offline"

    def _run(self, scenario: Scenario) -> EventLog:
        return spooled_log(scenario)
