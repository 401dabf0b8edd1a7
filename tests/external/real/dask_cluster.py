"""A real Dask scheduler and its workers on loopback, each in a working folder of its own."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from harness.process.group import ProcessGroup

ROOT = Path(__file__).parents[3]
LOOPBACK = "127.0.0.1"


class Cluster:
    def __init__(self, folder):
        self._folder, self._children = folder, ProcessGroup()
        self.workers = []

    def start(self):
        self.scheduler, self.address = self._start("scheduler")
        self.workers = [self._start(f"worker-{number}", self.address)[0] for number in range(2)]

    def _start(self, name, *scheduler):
        home = self._folder / name
        home.mkdir()
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        env = {"PYTHONPATH": path, "TMPDIR": str(home), "HOME": str(home)}
        command = [sys.executable, "-m", __name__, *scheduler]
        process = self._children.start(command, env, cwd=home, stdout=subprocess.PIPE)
        address = process.stdout.readline().decode().strip()
        assert address.startswith(f"tcp://{LOOPBACK}:")
        return process, address

    def copies(self, worker):
        """The names of the files that have travelled to a worker."""
        return sorted(path.name for path in (self._folder / f"worker-{worker}").glob("harness-*/*"))

    def close(self):
        self._children.close()


def _stay_on_loopback(event, arguments):
    """Some of Dask's defaults bind every interface, or look up a route to a public address."""
    is_addressed = event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if is_addressed and arguments[1][0] != LOOPBACK:
        print(f"refused: {event} {arguments[1]}", file=sys.stderr, flush=True)
        os._exit(1)


async def _serve(scheduler=None):
    from distributed import Scheduler, Worker

    where = {"host": LOOPBACK, "port": 0, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
    async with Worker(scheduler, nthreads=1, memory_limit=0, **where) if scheduler else Scheduler(**where) as server:
        print(server.address, flush=True)
        await server.finished()


if __name__ == "__main__":
    sys.addaudithook(_stay_on_loopback)
    asyncio.run(_serve(*sys.argv[1:]))
