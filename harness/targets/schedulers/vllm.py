"""The `vllm-scheduler` target: our end of `vllm_runner.py`, which holds vLLM's own schedulers."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.errors import TargetError, UnsupportedError
from harness.events.log import EventLog
from harness.process.rpc import START_S, Json, Stall
from harness.replayer.header import full_observation
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.targets.base import ListedTarget
from harness.targets.schedulers.driver import Driver
from harness.targets.schedulers.remote import Chunk, Output, Outputs, Scheduled
from harness.targets.schedulers.vllm_settings import check_request, pool_settings
from harness.targets.system_process import SystemProcess, cached_process, interpreter
from harness.workload.request import Request, Scenario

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


class VllmSchedulerTarget(ListedTarget):
    name = "vllm-scheduler"

    def _run(self, scenario: Scenario) -> EventLog:
        spec = scenario.spec
        for request in scenario.requests:
            check_request(spec, request)
        with cached_process(self.info, interpreter(self.info, self.options.python), self._start) as runner:
            _call(runner, START_S, {"pools": [pool_settings(spec, pool) for pool in spec.pools]})
            call = partial(_call, runner, self.options.timeout_s or _ANSWER_S)
            events = Driver(scenario, "vLLM", partial(_VllmScheduler, call, spec)).run()
        observes = {kind: fields for kind, fields in full_observation(spec).items() if kind not in _NOT_IN_VLLM}
        return EventLog(self.header(scenario, observes, runner.version), events)

    def _start(self, python: str) -> SystemProcess:
        return SystemProcess(self.info, python, [python, str(_RUNNER)], _ENVIRONMENT)


def _call(runner: SystemProcess, timeout_s: float, message: Json) -> Any:
    answer = runner.ask(message, timeout_s)
    if "refused" in answer:
        raise UnsupportedError(f"vLLM does not accept these settings: {answer['refused']}")
    if "adapter_error" in answer:
        raise TargetError(f"the harness cannot drive vLLM {runner.version}: {answer['adapter_error']}")
    if "error" in answer:
        raise Stall(f"vLLM {runner.version} raised {answer['error']}")
    return answer["result"]


class _VllmScheduler:
    """A `RemoteScheduler`."""

    def __init__(self, call: Callable[[Json], Any], spec: ReplaySpec, pool: PoolSpec, number: int) -> None:
        self._call, self._spec, self._pool, self._number = call, spec, pool, number
        self._copies: Counter[int] = Counter()
        self._changes_in_flight: deque[list[Json]] = deque()
        """vLLM changes its cache as it schedules. A log dates that at the end of the pass, unless a handoff did it."""

    def add(self, request: Request, prompt: list[int], output: list[int], handoff: Json | None) -> list[int]:
        check_request(self._spec, request)  # Only now does a prompt that grows have its whole length.
        transfer = {"do_remote_decode": True} if self._pool.name == "prefill" else handoff
        return list(self._ask("add", request.id, prompt, output, transfer))

    def schedule(self) -> Scheduled:
        plan = self._ask("schedule")
        self._changes_in_flight.append([change for change in plan["changes"] if not change["by_handoff"]])
        return Scheduled(
            [Chunk(*chunk) for chunk in plan["chunks"]],
            plan["admitted"],
            plan["preempted"],
            [(request_id, blocks * self._pool.rank.block_tokens) for request_id, blocks in plan["reserved"]],
            list(self._kv_events(change for change in plan["changes"] if change["by_handoff"])),
        )

    def update_from_output(self) -> Outputs:
        result = self._ask("update_from_output")
        changes = self._changes_in_flight.popleft() + result["changes"]
        return Outputs([_output(output) for output in result["outputs"]], list(self._kv_events(changes)))

    def kv_received(self, request_id: str) -> bool:
        return bool(self._ask("kv_received", request_id))

    def kv_sent(self, request_id: str) -> bool:
        return bool(self._ask("kv_sent", request_id))

    def holdings(self) -> Json:
        return dict(self._ask("holdings"))

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._call({"pool": self._pool.name, "rank": self._number, "method": method, "arguments": arguments})

    def _kv_events(self, changes: Iterable[Json]) -> Iterator[Json]:
        """Keep only the first copy of a block to come and the last to go. vLLM announces every one."""
        copies = self._copies
        for change in changes:
            gone = []
            for block in change["removed"]:
                copies[block] -= 1
                if copies[block] <= 0:
                    del copies[block]
                    gone.append(block)
            if gone:
                yield {"kind": "kv_removed", "blocks": gone}
            runs = [list(run) for known, run in groupby(change["stored"], lambda at: at[1] in copies) if not known]
            copies.update(block for _, block in change["stored"])
            for run in runs:
                blocks = {"first_block": run[0][0], "blocks": [block for _, block in run]}
                yield {"kind": "kv_stored", "request": change["request"], **blocks}


def _output(output: Json) -> Output:
    finish = output["finish"]
    failure = None if finish in (None, "length") else f"vLLM ended it with {finish!r}"
    return Output(output["request"], output["tokens"], finish is not None, failure, output["transfer"])
