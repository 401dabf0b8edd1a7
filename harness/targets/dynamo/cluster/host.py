"""The process inside the namespace. It answers each spec with a log or an error, as `process/rpc.py` describes."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from harness.errors import TargetError
from harness.process.rpc import send
from harness.targets.dynamo.cluster.processes import Launcher
from harness.targets.dynamo.cluster.run import run
from harness.targets.dynamo.cluster.target import raise_loopback
from harness.workload.scenario import load_scenario


async def serve(python: str, folder: Path) -> None:
    try:
        launcher = Launcher(python)
    except TargetError as error:
        send({"missing": str(error)})
        return
    send({"version": launcher.version})
    for question in map(json.loads, sys.stdin):
        try:
            with tempfile.TemporaryDirectory(dir=folder) as own:
                log = await run(load_scenario(question["spec"]), launcher, Path(own), question["timeout_s"])
            send({"header": log.header, "events": log.events})
        except TargetError as error:
            send({"error": str(error)})


if __name__ == "__main__":
    if sys.argv[2] == "isolated":
        raise_loopback()
    asyncio.run(serve(sys.argv[1], Path(os.environ["TMPDIR"])))
