"""`python -m tests.external.real.dynamo_frontend SPEC COMMAND...` runs the command with a fresh Dynamo's URL."""

import asyncio
import sys
import tempfile
from pathlib import Path

from harness.targets.dynamo.cluster.processes import Launcher
from harness.targets.dynamo.cluster.relay import Relay
from harness.targets.dynamo.cluster.settings import settings_of
from harness.targets.dynamo.cluster.stack import Stack
from harness.targets.dynamo.quirks import QUIRKS
from harness.targets.environments import built_python
from harness.workload.scenario import load_scenario


async def main(spec, *command):
    assert not Path("/proc/self/net/route").read_text().splitlines()[1:], "run this in a network namespace"
    with tempfile.TemporaryDirectory() as folder:
        launcher = Launcher(built_python("dynamo"))
        async with Stack(
            settings_of(load_scenario(spec, rules="dynamo-1.6"), QUIRKS["dynamo-1.6", "vllm"]),
            launcher,
            Path(folder),
            Relay(None),
        ) as stack:
            return await (await asyncio.create_subprocess_exec(*command, stack.endpoint.base)).wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
