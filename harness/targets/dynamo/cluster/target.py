"""The `dynamo` target. `host.py` does the work, in a network namespace that has nothing but loopback.

Some of Dynamo's sockets listen on every interface, which is why they need the namespace.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

from harness.errors import MissingTargetError, TargetError
from harness.events.log import EventLog
from harness.targets.base import ListedTarget
from harness.targets.dynamo.cluster.settings import settings_of
from harness.targets.dynamo.quirks import quirks_for
from harness.targets.system_process import SystemProcess, cached_process, interpreter
from harness.workload.request import Scenario
from harness.workload.scenario import self_contained

OPT_IN = "HARNESS_DYNAMO_OPEN_PORTS"

# The second is for root where user namespaces are switched off.
_UNSHARE_COMMANDS = (["unshare", "--map-root-user", "--net"], ["unshare", "--net"])
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _namespace_prefix() -> list[str]:
    """Return the words before a command. It is empty only if there can be no namespace, and the user accepts that."""
    causes = []
    for command in _UNSHARE_COMMANDS:
        try:
            trial = subprocess.run([*command, sys.executable, "-I", "-S", "-c", ""], capture_output=True, check=False)
        except OSError as error:
            causes.append(f"unshare: {error.strerror}")
            continue
        if trial.returncode == 0:
            return command
        causes.append(trial.stderr.decode(errors="replace").strip())
    if os.environ.get(OPT_IN) == "1":
        return []
    raise MissingTargetError(
        f"the dynamo target needs a network namespace, and none can be made here ({causes[0]}).\n"
        "Some of Dynamo's sockets listen on every interface, with no authentication. Use Linux with user namespaces\n"
        f"allowed, or, if nobody else can reach this machine, accept the open ports with {OPT_IN}=1."
    )


def raise_loopback() -> None:
    """Bring up the loopback interface, which is down in a new namespace."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


class DynamoTarget(ListedTarget):
    """Every run has a frontend and workers of its own, so caches start cold."""

    name = "dynamo"

    def _run(self, scenario: Scenario) -> EventLog:
        settings_of(scenario, quirks_for(self.info, scenario.spec))  # A refusal should cost no start.
        with cached_process(self.info, interpreter(self.info, self.options.python), self._start_host) as host:
            # The host has a deadline for all that it waits for.
            answer = host.ask({"spec": self_contained(scenario), "timeout_s": self.options.timeout_s})
            if "error" in answer:
                host.close()
                raise TargetError(answer["error"])
        return EventLog(answer["header"], answer["events"])

    def _start_host(self, python: str) -> SystemProcess:
        prefix = _namespace_prefix()
        # -P: a folder named `harness` where the user stands must not shadow us.
        host = [sys.executable, "-P", "-m", "harness.targets.dynamo.cluster.host"]
        return SystemProcess(self.info, python, [*prefix, *host, python, "isolated" if prefix else "open"])
