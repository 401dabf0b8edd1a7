"""Running a scenario on vLLM's own scheduler."""

from functools import partial
from pathlib import Path
from typing import Any

from harness.errors import TargetError, UnsupportedError
from harness.events.log import EventLog
from harness.process.environments import interpreter
from harness.process.rpc import START_S, Json, RpcProcess, Stall, kept
from harness.replayer.header import full_observation, make_header
from harness.spec.replay import ReplaySpec
from harness.targets.base import TargetOptions
from harness.targets.schedulers.driver import Driver
from harness.targets.schedulers.vllm_settings import check_request, check_spec, pool_settings
from harness.workload.request import Scenario

_NAME = "vllm-scheduler"
_RUNNER = Path(__file__).with_name("vllm_runner.py")
_ANSWER_S = 120.0
_NOT_IN_VLLM = ("unblocked", "source_canceled", "destination_canceled")
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": None,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_PLUGINS": "",
    "VLLM_TARGET_DEVICE": "cpu",
}


class VllmSchedulerTarget:
    def __init__(self, options: TargetOptions | None = None) -> None:
        self._options = options or TargetOptions()

    def run(self, scenario: Scenario) -> EventLog:
        spec = scenario.spec
        # The driver checks each request again, when an extended prompt has its whole length.
        check_spec(spec)
        for request in scenario.requests:
            check_request(spec, request)
        with kept(_NAME, interpreter(_NAME, self._options.python), _start) as runner:
            _call(runner, START_S, {"pools": [pool_settings(spec, pool) for pool in spec.pools]})
            events = Driver(scenario, partial(_call, runner, self._options.timeout_s or _ANSWER_S)).run()
        return EventLog(make_header(scenario, _NAME, "virtual", _observation(spec), runner.version), events)


def _start(python: str) -> RpcProcess:
    return RpcProcess(_NAME, python, [python, str(_RUNNER)], _ENVIRONMENT)


def _call(runner: RpcProcess, timeout_s: float, message: Json) -> Any:
    answer = runner.ask(message, timeout_s)
    if "refused" in answer:
        raise UnsupportedError(f"vLLM does not accept these settings: {answer['refused']}")
    if "adapter_error" in answer:
        raise TargetError(f"the harness cannot drive vLLM {runner.version}: {answer['adapter_error']}")
    if "error" in answer:
        raise Stall(f"vLLM {runner.version} raised {answer['error']}")
    return answer["result"]


def _observation(spec: ReplaySpec) -> dict[str, list[str]]:
    return {kind: fields for kind, fields in full_observation(spec).items() if kind not in _NOT_IN_VLLM}
