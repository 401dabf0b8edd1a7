"""Writing a failure as a conformance case, with its golden."""

import fcntl
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from harness.checks import check
from harness.checks.history import history_of
from harness.conformance import layout
from harness.conformance.cases import load_cells
from harness.conformance.golden import golden_text
from harness.errors import InputError, Problem
from harness.replayer.run import offline_log
from harness.spec.capabilities import OWN_RULES
from harness.spec.case_names import SUFFIX
from harness.testing.editing import Json
from harness.tools.hunt.oracle import Failure
from harness.util.files import write_atomically
from harness.workload.scenario import load_scenario

FOLDER = Path(layout.FIXTURES, "found")
MOST_REQUESTS = 200
"""With more, a case would be unreadable, and its golden many megabytes."""

_MOST_EXPECTATIONS = 20
_ORDER = ("topology", "engine", "adapters")


def case_text(failure: Failure, description: str) -> str:
    case: Json = {"version": 1, "description": description}
    if not failure.real_clock:
        case["needs_virtual_clock"] = "it was found on one, and may be a race on a real clock"
    if failure.log and any(pool.get("rules") == OWN_RULES for pool in failure.log.header.get("pools", {}).values()):
        case["holds_for"] = "rules"  # The expectations are read from the replayer's log.
    spec = failure.spec
    keys = [*_ORDER, *(key for key in spec if key not in ("requests", "faults")), "requests", "faults"]
    case["spec"] = {key: spec[key] for key in keys if key in spec}
    case["expect"] = _expectations(spec, on_server=bool(failure.log and history_of(failure.log).server))
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_styled(case, None), text)
    return text.getvalue()


def _expectations(spec: Json, *, on_server: bool) -> Json:
    if on_server and spec.get("faults"):  # A race decides whom they catch.
        return {"events": [{"kind": "terminal", "count": len(spec["requests"])}]}
    ends = [event for event in offline_log(load_scenario(spec)).events if event["kind"] == "terminal"]
    requests = [{"id": end["request"], "status": end["status"]} for end in ends[:_MOST_EXPECTATIONS]]
    return {"requests": requests} if requests else {"events": [{"kind": "arrived"}]}


def _styled(value: Any, key: str | None) -> Any:
    """Set flow style on each request, and on anything that holds only scalars."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        styled = {name: inner if name == "metadata" else _styled(inner, name) for name, inner in value.items()}
        shown = {name: inner for name, inner in styled.items() if inner != {}}
        mapping = CommentedMap(shown)
        flat = not any(isinstance(inner, dict | list) for inner in shown.values())
        if key in ("requests", "topology") or (flat and key != "rank"):
            mapping.fa.set_flow_style()
        return mapping
    if isinstance(value, list | tuple | range):
        sequence = CommentedSeq(_styled(inner, key) for inner in value)
        if not any(isinstance(inner, dict) for inner in value):
            sequence.fa.set_flow_style()
        return sequence
    return value


def write_case(text: str, name: str) -> Path:
    path = _write_new(text, name, SUFFIX)
    (cell,) = load_cells(path)
    log = offline_log(cell.scenario)
    # As with --snapshot-update, a wrong log never becomes a golden.
    is_replayable = cell.scenario.without_server_faults() is cell.scenario
    if is_replayable and not os.path.lexists(cell.golden) and check(log).ok:
        with write_atomically(cell.golden) as stream:
            stream.write(golden_text(log))
    return path


def write_spec(spec: Json, name: str) -> Path:
    return _write_new(json.dumps(spec) + "\n", name, ".json")


def _write_new(text: str, name: str, suffix: str) -> Path:
    try:
        FOLDER.mkdir(parents=True, exist_ok=True)
        with _locked(FOLDER):
            path = _free_name(text, name, suffix)
            if not path.exists():
                with write_atomically(path) as stream:
                    stream.write(text)
    except OSError as error:
        raise InputError(Problem(f"cannot write: {error.strerror}", os.fspath(FOLDER))) from None
    return path


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps two hunts from choosing one name, where the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _free_name(text: str, name: str, suffix: str) -> Path:
    """Find the first name that neither a file nor a golden has, or whose file already holds this text."""
    goldens = set(layout.goldens_in(layout.locate(FOLDER / name)[0]).values())

    def will_do(path: Path) -> bool:
        if os.path.lexists(path):
            return path.is_file() and path.read_bytes() == text.encode()
        return layout.locate(path)[1] not in goldens

    return next(filter(will_do, (FOLDER / f"{name}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))))
