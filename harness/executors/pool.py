"""What the local pool and the cluster have in common."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import cache
from pathlib import Path

from harness.errors import TargetError
from harness.version import __version__

Files = Mapping[str, Path | bytes]
"""By name: a file to copy, or its content."""


class Pool(Executor):
    """An executor whose `shutdown` stops the calls that are running, in place of waiting for them."""

    slots: int
    """How many calls it runs at once."""


class CallFailedError(TargetError):
    """One call killed its process, or raised what no call should. The pool goes on."""


@cache
def build() -> str:
    """Our version with a digest of the source, since a clone changes without its version changing."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"
