"""The operating systems that the harness, and the outside systems that it installs, run on."""

import sys


def unsupported() -> str | None:
    """Why nothing can run here. Targets need process groups, signals and Unix sockets."""
    if sys.platform.startswith("win"):
        return "replay-harness runs on Linux and macOS; on Windows, use it inside WSL"
    return None
