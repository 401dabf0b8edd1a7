"""A network namespace with nothing but loopback. Some of Dynamo's sockets listen on every interface."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

from harness.errors import MissingTargetError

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
