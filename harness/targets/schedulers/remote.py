"""Our end of the protocol to a runner, which holds a real engine's schedulers in another process.

`runner_protocol.py` is the other end, and says what the calls and their results mean.
"""

from collections.abc import Sequence
from typing import Any

from harness.errors import TargetError, UnsupportedError
from harness.process.rpc import START_S, Json, Stall
from harness.targets.schedulers.runner_protocol import Holdings, Mail, Step
from harness.targets.system_process import SystemProcess


class Runner:
    """A call raises Stall if the engine fails or hangs, and TargetError if the adapter does."""

    def __init__(self, process: SystemProcess, engine: str, timeout_s: float) -> None:
        self.system = f"{engine} {process.version}"
        self._process, self._timeout_s = process, timeout_s
        self.has_raised = False

    def reset(self) -> None:
        """Drop the schedulers of the run before."""
        self.call({"method": "reset"}, START_S)

    def call(self, message: Json, timeout_s: float | None = None) -> Any:
        answer = self._process.ask(message, timeout_s or self._timeout_s)
        if "result" in answer:
            return answer["result"]
        if "refused" in answer:
            raise UnsupportedError(f"{self.system} does not accept these settings: {answer['refused']}")
        if "engine_error" in answer:
            self.has_raised = True
            raise Stall(f"{self.system} raised {answer['engine_error']}")
        raise TargetError(f"the harness does not know the interface of {self.system}: {answer['adapter_error']}")


class RemoteScheduler:
    """One rank. What it is sent travels with the next call, since the engine would look at it no sooner."""

    def __init__(self, runner: Runner, name: str, settings: Json) -> None:
        """It takes the place of an earlier one of the same name."""
        self._runner, self._name = runner, name
        self._mail: list[Mail] = []
        runner.call({"method": "open", "name": name, "settings": settings}, START_S)

    def post(self, message: str, request: str, payload: Any = None) -> None:
        self._mail.append((message, request, payload))

    def choose(self, now_ms: float) -> Step:
        return self._step("choose", now_ms)

    def deliver(self, now_ms: float) -> Step:
        return self._step("deliver", now_ms)

    def read_kv(self, request: str) -> Any:
        return self._call("read_kv", [request])

    def holdings(self) -> Holdings:
        holdings: Holdings = self._call("holdings", [])
        return holdings

    def _step(self, method: str, now_ms: float) -> Step:
        mail, self._mail = self._mail, []
        step: Step = self._call(method, [now_ms, mail])
        return step

    def _call(self, method: str, arguments: Sequence[Any]) -> Any:
        return self._runner.call({"method": method, "name": self._name, "arguments": arguments})
