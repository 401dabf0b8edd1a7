"""The operating systems that the harness, and the outside systems that it installs, run on."""

import platform
import sys

_MACHINES = ("x86_64", "aarch64")
# vLLM refuses a later one, and Dynamo pins a pydantic that has no wheel for it. The `dynamo` extra says the same.
_LAST_PYTHON = (3, 14)


def unsupported() -> str | None:
    """Why nothing can run here. Targets need process groups, signals and Unix sockets."""
    if sys.platform.startswith("win"):
        return "replay-harness runs on Linux and macOS; on Windows, use it inside WSL"
    return None


def without_wheels(name: str) -> str | None:
    """Why Dynamo or vLLM cannot be installed for this interpreter."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return f"{name} needs Linux on {' or '.join(_MACHINES)}, and this is {sys.platform} on {platform.machine()}"
    if sys.version_info[:2] > _LAST_PYTHON:
        last, ours = ("{}.{}".format(*version) for version in (_LAST_PYTHON, sys.version_info))
        return f"{name} needs Python {last} or earlier, and this is {ours}; --target-python can name another"
    return None
