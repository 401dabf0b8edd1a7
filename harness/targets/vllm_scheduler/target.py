"""Running a scenario on vLLM's own scheduler."""

from functools import partial

from harness.events.log import EventLog
from harness.spec.replay import ReplaySpec
from harness.targets.base import TargetOptions, full_observation, make_header
from harness.targets.environments import interpreter
from harness.targets.vllm_scheduler.child import NAME, child_of
from harness.targets.vllm_scheduler.driver import Driver
from harness.targets.vllm_scheduler.settings import check_request, check_spec, pool_settings
from harness.workload.request import Scenario

_SET_UP_S = 600.0
_ANSWER_S = 120.0
_NOT_IN_VLLM = ("unblocked", "source_canceled", "destination_canceled")


class VllmSchedulerTarget:
    def __init__(self, options: TargetOptions | None = None) -> None:
        self._options = options or TargetOptions()

    def run(self, scenario: Scenario) -> EventLog:
        spec = scenario.spec
        # The driver checks each request again, when an extended prompt has its whole length.
        check_spec(spec)
        for request in scenario.requests:
            check_request(spec, request)
        with child_of(interpreter(NAME, self._options)) as child:
            child.call({"pools": [pool_settings(spec, pool) for pool in spec.pools]}, _SET_UP_S)
            events = Driver(scenario, partial(child.call, timeout_s=self._options.timeout_s or _ANSWER_S)).run()
        return EventLog(make_header(scenario, NAME, "virtual", _observation(spec), child.version), events)


def _observation(spec: ReplaySpec) -> dict[str, list[str]]:
    return {kind: fields for kind, fields in full_observation(spec).items() if kind not in _NOT_IN_VLLM}
