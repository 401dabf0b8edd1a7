"""The program that holds a Python adapter. It greets with what the adapter declares, and then is kept alive.

It runs under the adapter's interpreter, so it needs only the standard library.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from harness.adapter import Json, Run
from harness.errors import UnsupportedError

_STALLED, _CRASHED = 1, 3
_OURS = str(Path(__file__).parents[1])


def serve(reference: str) -> None:
    specs, log = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    # What the adapter reads or prints, even from C, must stay out of the specs and the log.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    send = partial(_send, log)
    try:
        adapter = _load(reference)
    except Exception as error:
        _print(error)
        sys.exit(_CRASHED)
    send({"capabilities": getattr(adapter, "CAPABILITIES", None)})
    send({"exit": 0})
    for line in specs:
        status = _run(adapter, json.loads(line), send)
        sys.stdout.flush()
        send({"exit": status})


def _send(log: TextIO, line: Json) -> None:
    print(json.dumps(line, default=_plain), file=log, flush=True)


def _plain(value: Any) -> Any:
    """Engines count in the numbers and arrays of NumPy and PyTorch."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _load(reference: str) -> ModuleType:
    if not reference.endswith(".py"):
        adapter = import_module(reference)
    else:
        path = Path(reference).resolve()
        sys.path.insert(0, str(path.parent))
        # Not under its own name, which may well be that of the package that it adapts.
        adapter = sys.modules["__adapter__"] = ModuleType("__adapter__")
        adapter.__file__ = str(path)
        # Cached bytecode would hide an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(adapter))
    if not callable(getattr(adapter, "main", None)):
        sys.exit("An adapter needs a function `main(run)`; `harness init --adapter` writes one.")
    return adapter


def _run(adapter: ModuleType, spec: Json, send: Callable[[Json], None]) -> int:
    header: Json = {"format": "harness.events", "version": 1}
    unsent, is_over = [header], False

    def write(line: Json) -> None:
        if "kind" not in line:
            header.update(line)
        elif not is_over:  # A thread that outlives its run must not write into the next.
            if unsent:
                send(unsent.pop())
            send(line)

    try:
        if (result := adapter.main(Run(spec, write))) is not None and hasattr(result, "send"):
            raise TypeError("`main` must be a plain function, which neither yields nor is async")
    except UnsupportedError as refusal:
        send({"unsupported": str(refusal)})
        return refusal.exit_status
    except (Exception, SystemExit) as error:
        _print(error)
        return _STALLED if not unsent and _is_the_systems(error, adapter) else _CRASHED
    finally:
        is_over = True
    if unsent:
        send(header)
    return 0


def _is_the_systems(error: BaseException, adapter: ModuleType) -> bool:
    """An error is a finding only if it arose in the system: neither in the adapter, nor in a call of ours."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)][1:]
    return bool(files) and files[-1] != adapter.__file__ and not any(file.startswith(_OURS + os.sep) for file in files)


def _print(error: BaseException) -> None:
    """Print a traceback from the adapter's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((__file__, "<frozen")):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
