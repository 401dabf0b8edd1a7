"""The program of a pool's process: it reads calls from standard input, and answers each in turn."""

import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

from harness.errors import HarnessError
from harness.process.pool import CallFailedError


def files_folder() -> Path:
    """Where the pool's files are, on the machine that runs this call."""
    return Path(sys.argv[1])


def serve() -> None:
    # Unwinding lets a target remove its own files and processes.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What a call reads or prints must stay out of the conversation.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    while calls.peek(1):
        answers.write(_answer(pickle.load(calls)))
        answers.flush()


def _answer(call: bytes) -> bytes:
    try:
        function, args, kwargs = pickle.loads(call)
        return pickle.dumps((function(*args, **kwargs), None))
    except HarnessError as error:
        return pickle.dumps((None, error))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{error!r} at {Path(place.filename).name}:{place.lineno}"
        return pickle.dumps((None, CallFailedError(message)))
