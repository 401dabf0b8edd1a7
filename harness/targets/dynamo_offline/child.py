"""Our end of `runner.py`: starts it, hands it jobs and reads what Dynamo made of them."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import msgspec

from harness.children import NO_TELEMETRY, describe_exit, last_words_in
from harness.errors import MissingTargetError, TargetError
from harness.targets.environments import built_python, missing

Row = dict[str, Any]

_RUNNER = Path(__file__).with_name("runner.py")
_ROWS = "rows.jsonl"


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


class Child:
    """A running `runner.py`. It ends when closed, or when this process does."""

    def __init__(self, python: str | None) -> None:
        self._python = python or _interpreter()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - lives until `close`
        try:
            self._process = subprocess.Popen(
                [self._python, os.fspath(_RUNNER)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=os.environ | NO_TELEMETRY,
                # Signals for our group pass it by, so it is always there to clean up after us.
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise MissingTargetError(f"cannot run {self._python}: {error.strerror}. Check --target-python.") from None
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._jobs, self._answers = self._process.stdin, self._process.stdout
        try:
            greeting = self._receive()
            if "missing" in greeting:
                raise missing("dynamo-offline", self._python, f"it has no Dynamo ({greeting['missing']})")
        except BaseException:
            self.close()
            raise
        self.version: str = greeting["version"]
        self._folder = Path(greeting["folder"])

    def replay(self, job: Job, limits: Limits) -> Outcome:
        arguments = {**job.arguments, "report_jsonl_path": _ROWS}
        try:
            for name, content in job.files.items():
                (self._folder / name).write_bytes(content)
            self._jobs.write(json.dumps({"arguments": arguments, **asdict(limits)}).encode() + b"\n")
            self._jobs.flush()
        except OSError as error:
            raise TargetError(f"cannot hand the workload to Dynamo: {error.strerror}") from None
        answer = self._receive()
        if "exceeded" in answer:
            return Outcome({}, [], f"Dynamo gave no result within {limits.describe(answer['exceeded'])}")
        if "error" in answer:
            return Outcome({}, [], f"Dynamo aborted: {answer['error']}")
        rows = msgspec.json.Decoder().decode_lines((self._folder / _ROWS).read_bytes())
        return Outcome(answer["summary"], rows, None, answer.get("operations", ()), answer.get("snapshots", ()))

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._jobs.close()
        try:
            self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._answers.close()
        self._stderr.close()

    def _receive(self) -> dict[str, Any]:
        for line in self._answers:
            if line.startswith(b'{"harness": '):
                return dict(json.loads(line)["harness"])
        status = self._process.wait()
        said = last_words_in(self._stderr)
        raise TargetError(f"{self._python} {describe_exit(status)} instead of running Dynamo.{said}")


def _interpreter() -> str:
    ours_has_it = any(distributions(name="ai-dynamo-runtime"))
    return sys.executable if ours_has_it else built_python("dynamo") or sys.executable
