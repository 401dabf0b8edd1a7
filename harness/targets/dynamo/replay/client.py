"""Our end of `runner.py`: starts it, hands it jobs and reads what Dynamo made of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from harness.errors import MissingTargetError, TargetError
from harness.process.rpc import START_S
from harness.targets.system_process import SystemProcess, interpreter
from harness.targets.table import TARGETS

Row = dict[str, Any]

_RUNNER = Path(__file__).with_name("runner.py")
_ROWS = "rows.jsonl"
_PROBE_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Job:
    """The arguments of `run_mocker_trace_replay`, and the files that they name."""

    arguments: Mapping[str, Any]
    files: Mapping[str, bytes]


@dataclass(frozen=True, slots=True)
class Limits:
    cpu_s: float
    wall_s: float
    memory_bytes: int

    def describe(self, name: str) -> str:
        return {
            "cpu_s": f"{self.cpu_s:.3g} s of processor time",
            "wall_s": f"{self.wall_s:.3g} s",
            "memory_bytes": f"{self.memory_bytes / 2**30:.1f} GiB of memory",
        }[name]


@dataclass(frozen=True, slots=True)
class Outcome:
    """What one replay gave. After an abort or a hang, `failure` says which."""

    summary: dict[str, Any]
    rows: list[Row]
    failure: str | None = None
    operations: Sequence[Row] = ()
    snapshots: Sequence[Row] = ()
    """Both of a run with scaling: its lifecycle operations, and what the policy was shown."""


@contextmanager
def reads_results() -> Iterator[None]:
    """Another version may leave out a key that we read. That is no finding, and no traceback."""
    try:
        yield
    except KeyError as error:
        raise TargetError(f"the harness cannot read the results of this Dynamo, which lack {error}") from error


class ReplayRunner(SystemProcess):
    """A running `runner.py`."""

    def __init__(self, python: str | None, target: str = "dynamo-offline") -> None:
        python = interpreter(TARGETS[target], python)
        super().__init__(TARGETS[target], python, [python, str(_RUNNER)])

    def replay(self, job: Job, limits: Limits) -> Outcome:
        for name, content in job.files.items():
            self._put_file(name, content)
        arguments = {**job.arguments, "report_jsonl_path": _ROWS}
        # The runner enforces the limits. Our own deadline is only for a runner that has frozen.
        answer = self.ask({"arguments": arguments, **asdict(limits)}, limits.wall_s + START_S)
        if "exceeded" in answer:
            return Outcome({}, [], f"Dynamo gave no result within {limits.describe(answer['exceeded'])}")
        if "summary" not in answer:
            # A full disk makes Dynamo abort too, and is no fault of its own.
            self._put_file(_ROWS, bytes(_PROBE_BYTES), "ab")
        if "adapter_error" in answer:
            raise TargetError(f"the harness cannot drive Dynamo {self.version}: {answer['adapter_error']}")
        if "error" in answer:
            return Outcome({}, [], f"Dynamo aborted: {answer['error']}")
        rows = msgspec.json.Decoder().decode_lines((self.folder / _ROWS).read_bytes())
        return Outcome(answer["summary"], rows, None, answer.get("operations", ()), answer.get("snapshots", ()))

    def _put_file(self, name: str, content: bytes, mode: str = "wb") -> None:
        try:
            with (self.folder / name).open(mode) as file:
                file.write(content)
        except OSError as error:
            raise MissingTargetError(f"cannot write Dynamo's files in {self.folder}: {error.strerror}") from None
