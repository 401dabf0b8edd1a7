"""Targets that other packages register by entry point.

Such a target is a function from a spec to the header and events of a log. It runs as a `command:` target does, in a
process of its own, so that a crash or a hang in it has the same clear end.
"""

import json
import os
import shlex
import sys
from importlib.metadata import EntryPoint

from harness.errors import UnsupportedError
from harness.targets.base import TargetOptions
from harness.targets.command import CommandTarget

_CRASHED = 3


class PluggedTarget(CommandTarget):
    def __init__(self, entry_point: EntryPoint, options: TargetOptions) -> None:
        super().__init__(shlex.join([sys.executable, "-P", "-m", __name__, entry_point.value]), options)
        self._name = entry_point.name


def _serve(reference: str) -> int:
    # Whatever else the function prints, even from C, goes to the error output and not into the log.
    log = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        for line in EntryPoint("target", reference, "targets").load()(json.load(sys.stdin)):
            print(json.dumps(line), file=log, flush=True)
    except UnsupportedError as refusal:
        print(json.dumps({"unsupported": str(refusal)}), file=log, flush=True)
        return refusal.exit_status
    except (Exception, SystemExit) as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return _CRASHED
    return 0


if __name__ == "__main__":
    sys.exit(_serve(sys.argv[1]))
