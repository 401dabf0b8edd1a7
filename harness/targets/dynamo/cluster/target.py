"""Our end of `host.py`, the process inside the namespace that does the work."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from math import inf

from harness.errors import MissingTargetError, TargetError
from harness.events.log import EventLog
from harness.process.environments import interpreter
from harness.process.rpc import RpcProcess, kept
from harness.targets.base import TargetOptions
from harness.targets.dynamo.cluster.stack import settings_of
from harness.workload.request import Scenario
from harness.workload.scenario import self_contained

# A network namespace with nothing but loopback. Some of Dynamo's sockets listen on every interface.


OPT_IN = "HARNESS_DYNAMO_OPEN_PORTS"

# The second is for root where user namespaces are switched off.
_WAYS = (["unshare", "--map-root-user", "--net"], ["unshare", "--net"])
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def namespace_prefix() -> list[str]:
    """What to put before a command. It is empty only if there can be no namespace, and the user accepts that."""
    causes = []
    for way in _WAYS:
        try:
            trial = subprocess.run([*way, sys.executable, "-I", "-S", "-c", ""], capture_output=True, check=False)
        except OSError as error:
            causes.append(f"unshare: {error.strerror}")
            continue
        if trial.returncode == 0:
            return way
        causes.append(trial.stderr.decode(errors="replace").strip())
    if os.environ.get(OPT_IN) == "1":
        return []
    raise MissingTargetError(
        f"the dynamo target needs a network namespace, and none can be made here ({causes[0]}).\n"
        "Some of Dynamo's sockets listen on every interface, with no authentication. Use Linux with user namespaces\n"
        f"allowed, or, if nobody else can reach this machine, accept the open ports with {OPT_IN}=1."
    )


def raise_loopback() -> None:
    """In a new namespace it is down."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


class DynamoTarget:
    """Every run has a frontend and workers of its own, so caches start cold."""

    def __init__(self, options: TargetOptions | None = None) -> None:
        self._options = options or TargetOptions()

    def run(self, scenario: Scenario) -> EventLog:
        settings_of(scenario)  # A refusal should cost no start.
        with kept("dynamo", interpreter("dynamo", self._options.python), _start_host) as host:
            # The host has a deadline for all that it waits for.
            answer = host.ask({"spec": self_contained(scenario), "timeout_s": self._options.timeout_s}, inf)
            if "error" in answer:
                host.close()
                raise TargetError(answer["error"])
        return EventLog(answer["header"], answer["events"])


def _start_host(python: str) -> RpcProcess:
    prefix = namespace_prefix()
    # -P: a folder named `harness` where the user stands must not shadow us.
    host = [sys.executable, "-P", "-m", "harness.targets.dynamo.cluster.host", python, "isolated" if prefix else "open"]
    return RpcProcess("dynamo", python, [*prefix, *host])
