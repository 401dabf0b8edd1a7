"""Starts Dynamo's programs for the harness. A standalone script: its interpreter has Dynamo, but maybe not us.

Importing them takes seconds, so it imports them once and forks for each process. It speaks as `process/rpc.py`
describes.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import traceback
from importlib import import_module, metadata
from typing import Any, NoReturn

_PROGRAMS = ("dynamo.frontend", "dynamo.mocker")


def run_program(call: dict[str, Any]) -> NoReturn:
    """Do what `python -m PROGRAM ARGUMENTS` does."""
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(call["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        os.chdir(call["folder"])
        os.environ.update(call["env"])
        sys.argv = [call["program"], *call["arguments"]]
        import_module(f"{call['program']}.main").main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def handle(call: dict[str, Any], running: set[int]) -> dict[str, Any]:
    if "program" in call:
        pid = os.fork()
        if pid == 0:
            run_program(call)
        running.add(pid)
        return {"pid": pid}
    # Only here are they reaped, so no id in `running` can have passed to another process.
    for pid in running.intersection(call["kill"]):
        os.kill(pid, signal.SIGKILL)
    running -= {pid for pid in running if os.waitpid(pid, 0 if pid in call["kill"] else os.WNOHANG)[0]}
    return {"running": sorted(running)}


def send(message: dict[str, Any]) -> None:
    # The line starts afresh in case an import has printed something.
    print("\n" + json.dumps({"harness": message}), flush=True)


def main() -> None:
    try:
        for program in _PROGRAMS:
            import_module(f"{program}.main")
        send({"version": metadata.version("ai-dynamo")})
    except ImportError as error:
        send({"missing": str(error)})
        return
    running: set[int] = set()
    try:
        for line in sys.stdin:
            send(handle(json.loads(line), running))
    finally:
        handle({"kill": list(running)}, running)


if __name__ == "__main__":
    del sys.path[0]  # This folder's modules must not shadow the interpreter's own.
    main()
