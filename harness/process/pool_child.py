"""The program of a pool's process: it reads calls from standard input, and answers each in turn."""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

from harness.errors import HarnessError
from harness.process.pool import CallFailedError, pack, unpack
from harness.process.rpc import send


def files_folder() -> Path:
    """Return where the pool's files are, on the machine that runs this call."""
    return Path(sys.argv[1])


def serve() -> None:
    # Unwinding lets a target remove its own files and processes.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    # What a call reads or prints must stay out of the calls and answers.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in calls:
        send({"outcome": _outcome(json.loads(line)["call"])}, answers)


def _outcome(call: str) -> str:
    try:
        function, args, kwargs = unpack(call)
        return pack((function(*args, **kwargs), None))
    except HarnessError as error:
        return pack((None, error))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{error!r} at {Path(place.filename).name}:{place.lineno}"
        return pack((None, CallFailedError(message)))
