"""Runs Dynamo's replays for the harness. A standalone script: its interpreter has Dynamo, but maybe not us.

It speaks as `process/rpc.py` describes. Every job runs in a fork, which the kernel ends at its limits, so a replay
that spins or aborts costs no restart.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import tempfile
from importlib import metadata
from typing import Any, NoReturn

_ANSWER = "answer.json"
_ABORTS = ("replay invariant violated", "replay reached quiescence", "engine error", "placement policy error")
"""How Dynamo words a replay that has begun and cannot go on. With any other words it refuses what we gave it."""
_OUR_STATUS = 70


class Scripted:
    """A scaling policy that follows steps, and keeps the snapshots that it is shown."""

    def __init__(self, steps: list[dict[str, Any]]) -> None:
        self.steps = steps
        self.snapshots: list[dict[str, Any]] = []

    def initial_tick_ms(self) -> Any:
        return self.steps[0]["at_ms"]

    def on_tick(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        self.snapshots.append(snapshot)
        step, *later = self.steps[len(self.snapshots) - 1 :][:2]
        return {**step, "next_tick_ms": later[0]["at_ms"] if later else None}


def replay(core: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Run one replay. Only an abort is Dynamo's `error`; anything else that goes wrong is ours."""
    for name in arguments:
        if name.endswith("_engine_args") and "engine" not in arguments[name]:
            arguments[name] = core.MockEngineArgs.from_json(json.dumps(arguments[name]))
    if "router_config" in arguments:
        arguments["router_config"] = core.KvRouterConfig.from_json(json.dumps(arguments["router_config"]))
    policy = arguments["scaling_policy"] = arguments.get("scaling_policy") and Scripted(arguments["scaling_policy"])
    try:
        result = core.run_mocker_trace_replay(**arguments)
    except BaseException as error:  # A Rust panic is not an Exception.
        if isinstance(error, Exception) and not any(words in str(error) for words in _ABORTS):
            raise
        return {"error": str(error) or type(error).__name__}
    if isinstance(result, dict):  # An online replay gives only its summary.
        return {"summary": result}
    scaling = {"operations": result.lifecycle_operations, "snapshots": policy.snapshots} if policy else {}
    return {"summary": result.summary, **scaling}


def work(core: Any, job: dict[str, Any], output: int) -> NoReturn:
    """Run one job under its limits, in the fork."""
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        lower_limit(resource.RLIMIT_CORE, 0)
        lower_limit(resource.RLIMIT_DATA, job["memory_bytes"])
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, job["cpu_s"])
        signal.setitimer(signal.ITIMER_REAL, job["wall_s"])
        answer = replay(core, job["arguments"])
        with open(_ANSWER, "w", encoding="utf-8") as file:
            json.dump(answer, file)
        os._exit(0)
    except Exception as error:
        print(repr(error), flush=True)
    finally:
        os._exit(_OUR_STATUS)


def lower_limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or value < soft:
        resource.setrlimit(kind, (value, hard))


def supervise(core: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Run one job in a fork, and say how it ended."""
    with tempfile.TemporaryFile() as output:
        pid = os.fork()
        if pid == 0:
            work(core, job, output.fileno())
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        stderr_tail = output.read()[-2000:].decode(errors="replace").strip()
    if status == 0:
        with open(_ANSWER, encoding="utf-8") as file:
            return dict(json.load(file))
    if status == -signal.SIGALRM:
        return {"exceeded": "wall_s"}
    if status == -signal.SIGPROF:
        return {"exceeded": "cpu_s"}
    if "memory allocation of" in stderr_tail:
        return {"exceeded": "memory_bytes"}
    # Dynamo does not kill itself: that is the host, out of memory.
    if status == -signal.SIGKILL:
        return {"adapter_error": "its process was killed from outside"}
    if status == _OUR_STATUS:
        return {"adapter_error": stderr_tail.rpartition("\n")[2]}
    return {"error": f"the process ended with status {status}. {stderr_tail}".strip()}


def send(message: dict[str, Any]) -> None:
    # The line starts afresh in case the interpreter's start-up has printed something.
    print("\n" + json.dumps({"harness": message}), flush=True)


def main() -> None:
    try:
        import dynamo._core as core

        version = metadata.version("ai-dynamo-runtime")
    except ImportError as error:
        send({"missing": str(error)})
        return
    os.chdir(os.environ["TMPDIR"])
    send({"version": version})
    for line in sys.stdin:
        send(supervise(core, json.loads(line)))


if __name__ == "__main__":
    del sys.path[0]  # This folder's modules must not shadow the interpreter's own.
    main()
