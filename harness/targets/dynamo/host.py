"""The process inside the namespace. It answers each pickled scenario on standard input with a log or an error."""

import asyncio
import pickle
import sys
import tempfile
from pathlib import Path

from harness.errors import TargetError
from harness.events.log import EventLog
from harness.targets.dynamo.isolation import raise_loopback
from harness.targets.dynamo.processes import Launcher
from harness.targets.dynamo.run import run


async def serve(python: str, folder: Path) -> None:
    launcher: Launcher | None = None
    while True:
        try:
            scenario, timeout_s = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer: EventLog | TargetError
        try:
            launcher = launcher or await Launcher.start(python, folder)
            with tempfile.TemporaryDirectory(dir=folder) as own:
                answer = await run(scenario, launcher, Path(own), timeout_s)
        except TargetError as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    if sys.argv[3] == "isolated":
        raise_loopback()
    asyncio.run(serve(sys.argv[1], Path(sys.argv[2])))
