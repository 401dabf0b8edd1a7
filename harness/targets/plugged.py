"""Targets that are Python code: an adapter in a file or a module, and a function that an entry point names.

Each runs as a program does, in a process of its own, so that a crash or a hang in it has the same clear end.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import EntryPoint
from operator import itemgetter
from pathlib import Path
from typing import Any

from harness.adapter import CLIENTS_EVENTS
from harness.errors import InputError, MissingTargetError, UnsupportedError
from harness.events.log import FIELDS, Event, EventLog, carried
from harness.process.group import describe_exit, stderr_tail
from harness.process.rpc import START_S
from harness.spec.capabilities import Capabilities, declare
from harness.targets.base import TargetOptions
from harness.targets.command import CommandTarget
from harness.targets.program import KeptProgram, Limits, kept_alive
from harness.util.files import current_inputs
from harness.util.target_names import PYTHON
from harness.workload.request import Scenario

_CRASHED = 3
_GREETING = Limits(START_S, START_S, 1 << 20)

# Another interpreter gets this package, and none of the others that are installed beside it.
_HOST = """\
import importlib.util, sys
if sys.version_info < (3, 10): sys.exit("An adapter needs Python 3.10 or later.")
package, reference = sys.argv[1:]
del sys.argv[1:]
spec = importlib.util.spec_from_file_location("harness", package)
sys.modules["harness"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["harness"])
importlib.import_module("harness.targets.adapter_host").serve(reference)
"""


class AdapterTarget(CommandTarget):
    """`python:FILE` or `python:MODULE`, whose `main` is given a `Run`."""

    def __init__(self, reference: str, options: TargetOptions) -> None:
        if reference.endswith(".py"):
            if not os.path.isfile(reference):
                raise InputError(f"{PYTHON}{reference}: no such file; `harness init --adapter` writes an adapter")
            current_inputs().add(reference)
        elif not all(map(str.isidentifier, reference.split("."))):
            raise InputError(f"{PYTHON} needs a file or a module, as in {PYTHON}adapter.py or {PYTHON}package.adapter")
        package = str(Path(__file__).parents[1] / "__init__.py")
        command = [options.python or sys.executable, "-c", _HOST, package, reference]
        super().__init__(shlex.join(command), options, keep_alive=True)
        self._name, self._target = reference, PYTHON + reference
        self._declared: list[Capabilities | None] = []

    def capabilities(self) -> Capabilities | None:
        """Return the adapter's `CAPABILITIES`. The process that imports it for this stays for the runs."""
        if not self._declared:
            with self._program() as program:
                given = program.greeting["capabilities"]
            self._declared.append(None if given is None else declare(given, f"{self._name}: CAPABILITIES"))
        return self._declared[0]

    def _run(self, scenario: Scenario, capabilities: Capabilities | None) -> EventLog:
        """An adapter may report events in any order of time, and need not name its only worker."""
        log, (pool, *others) = super()._run(scenario, capabilities), scenario.spec.pools
        where: dict[str, Any] = {} if others else {"pool": pool.name}
        if where and pool.workers.initial_workers * pool.role.dp_size == 1:
            where["worker"] = 0
        implied = {kind: {name: where[name] for name in where if name in fields} for kind, fields in FIELDS.items()}
        events = list(_placed(log.events)) if "worker" in where else log.events
        events = sorted((_in_order(implied[event["kind"]] | event) for event in events), key=itemgetter("t_ms"))
        header = {**log.header, "clock": log.header.get("clock", "virtual")}
        if "observes" in header:
            own = {kind: fields for kind, fields in carried(events).items() if kind in (*CLIENTS_EVENTS, "placed")}
            header["observes"] = {
                kind: sorted({*header["observes"].get(kind, ()), *own.get(kind, ()), *implied[kind]})
                for kind in (*header["observes"], *own)
            }
        return EventLog(header, events)

    def _program(self) -> AbstractContextManager[KeptProgram]:
        return kept_alive(self._command, self._greeting)

    def _greeting(self, program: KeptProgram) -> Any:
        output = program.exchange(b"", _GREETING)
        if not program.is_ready:
            what = f"took over {START_S:g} s" if output.status is None else describe_exit(output.status)
            raise MissingTargetError(
                f"cannot load {self._name}: {self._command[0]} {what}. If another interpreter has its system, name "
                f"that with --target-python (in pytest, --conformance-target-python).{stderr_tail(output.errors)}"
            )
        return json.loads(output.log)


def _in_order(event: Event) -> Event:
    """A finding prints the fields in their order, beside those of the other log."""
    return {key: event[key] for key in ("t_ms", "kind", "request", *FIELDS[event["kind"]]) if key in event}


def _placed(events: Sequence[Event]) -> Iterator[Event]:
    """Place each request as it arrives, unless the adapter does. Some invariants need to know the worker."""
    is_done = any(event["kind"] == "placed" for event in events)
    for event in events:
        yield event
        if event["kind"] == "arrived" and not is_done:
            yield {"t_ms": event["t_ms"], "kind": "placed", "request": event["request"]}


class PluggedTarget(CommandTarget):
    """A function from a spec to the header and events of a log."""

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
