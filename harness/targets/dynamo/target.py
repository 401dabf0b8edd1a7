"""Our end of `host.py`, the process inside the namespace that does the work."""

import sys
from math import inf

from harness.errors import TargetError
from harness.events.log import EventLog
from harness.targets.base import TargetOptions
from harness.targets.conversation import Conversation, kept
from harness.targets.dynamo.isolation import namespace_prefix
from harness.targets.dynamo.settings import settings_of
from harness.targets.environments import interpreter
from harness.workload.request import Scenario
from harness.workload.scenario import self_contained


class DynamoTarget:
    """Every run has a frontend and workers of its own, so caches start cold."""

    def __init__(self, options: TargetOptions | None = None) -> None:
        self._options = options or TargetOptions()

    def run(self, scenario: Scenario) -> EventLog:
        settings_of(scenario)  # A refusal should cost no start.
        with kept("dynamo", interpreter("dynamo", self._options), _start_host) as host:
            # The host has a deadline for all that it waits for.
            answer = host.ask({"spec": self_contained(scenario), "timeout_s": self._options.timeout_s}, inf)
            if "error" in answer:
                host.close()
                raise TargetError(answer["error"])
        return EventLog(answer["header"], answer["events"])


def _start_host(python: str) -> Conversation:
    prefix = namespace_prefix()
    # -P: a folder named `harness` where the user stands must not shadow us.
    host = [sys.executable, "-P", "-m", "harness.targets.dynamo.host", python, "isolated" if prefix else "open"]
    return Conversation("dynamo", python, [*prefix, *host])
