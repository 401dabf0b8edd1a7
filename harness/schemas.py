"""The JSON Schemas of the stored formats, and validating a file that the harness wrote against its own."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from harness.errors import InputError, Problem
from harness.events.schema import parse_events, parse_header
from harness.spec.base import UPGRADE
from harness.spec.loading.documents import Document, parse_document
from harness.spec.loading.json_text import parse_json
from harness.spec.loading.linked_files import timing_in
from harness.spec.messages import MOST_PROBLEMS, FieldPath, dotted, shown
from harness.util.formatting import counted
from harness.workload.formats.base import TraceFile

if TYPE_CHECKING:
    from jsonschema import ValidationError


# The JSON Schemas of the stored formats, generated from the code that reads or writes each.


_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def _spec() -> dict[str, Any]:
    from harness.spec.replay import ReplaySpec

    return ReplaySpec.model_json_schema()


def _case() -> dict[str, Any]:
    from harness.spec.case import Case

    return Case.model_json_schema()


def _known() -> dict[str, Any]:
    from harness.spec.known import KnownDivergences

    return KnownDivergences.model_json_schema()


def _capabilities() -> dict[str, Any]:
    from harness.spec.capabilities import Capabilities

    return Capabilities.model_json_schema()


def _conformance_report() -> dict[str, Any]:
    from harness.conformance.report.model import Report

    return Report.model_json_schema()


def _event_log() -> dict[str, Any]:
    from harness.events.schema import line_schema

    return line_schema()


def _report() -> dict[str, Any]:
    from harness.report.schema import report_schema

    return report_schema()


def _artifacts() -> dict[str, Any]:
    from harness.tools.artifacts.format import artifacts_schema

    return artifacts_schema()


def _sweep() -> dict[str, Any]:
    from harness.tools.sweep.reporting import sweep_schema

    return sweep_schema()


_SOURCES: dict[str, Callable[[], dict[str, Any]]] = {
    "spec": _spec,
    "case": _case,
    "known-divergences": _known,
    "capabilities": _capabilities,
    "conformance-report": _conformance_report,
    "event-log": _event_log,
    "report": _report,
    "artifacts": _artifacts,
    "sweep": _sweep,
}

NAMES = tuple(_SOURCES)


def file_name(name: str) -> str:
    return f"{name}.schema.json"


def schema(name: str) -> dict[str, Any]:
    header = {"$schema": _DIALECT, "$id": f"urn:replay-harness:schema:{name}:1"}
    return header | _SOURCES[name]() | header


@cache
def schema_text(name: str) -> str:
    return json.dumps(schema(name), indent=2) + "\n"


# Recognising the files that the harness writes by their content, and validating each against its schema.


_Schema = dict[str, Any]

_LOG, _ROWS, _SUMMARY, _TIMING = "an event log", "rows", "a summary", "a timing model"
_CALIBRATION, _LIFECYCLE, _PLACEMENT = "a calibration report", "lifecycle operations", "a placement state"
_BY_FORMAT = {
    "harness.events": _LOG,
    "harness.artifacts": "worker artifacts",
    "harness.sweep": "sweep results",
    "harness.calibration": _CALIBRATION,
    "harness.conformance": "a conformance report",
}
# Any one key will do, so that a damaged file is still known for what it is.
_BY_KEY = {
    _ROWS: ("terminal_status", "admission_history", "first_admit_ms"),
    _SUMMARY: ("report_version", "completed_requests", "request_throughput_rps"),
    _TIMING: ("pass_ms", "prefill_token_ms", "prefill_context", "decode_requests"),
    _LIFECYCLE: ("lifecycle_operations",),
    _PLACEMENT: ("pools",),
}
_SIGN = re.compile("|".join(f'"{word}"' for word in (*_BY_FORMAT, *(k for keys in _BY_KEY.values() for k in keys))))
_NO_DATA = ("#", "//", "```")
_SWEEP_COLUMN = "sweep_version"


def check_written(file: TraceFile) -> str | None:
    """Validate a file that the harness wrote, and say what it holds. Return None for any other. Raises InputError."""
    head = "\n".join(line for line in file.head if not line.startswith(_NO_DATA))
    first = head.partition("\n")[0]
    if _SWEEP_COLUMN in first.split(","):
        return _check_table(file)
    if not head.startswith(("{", "[")) or '"topology"' in head or not _SIGN.search(head):
        return None
    is_lines = first.endswith("}")
    data = parse_document(first if is_lines else file.text, file.name).data
    kind = _kind_of(data[0] if isinstance(data, list) and data else data)
    if kind is None:
        return None
    if kind == _LOG:
        numbered = enumerate(file.lines(), start=1)
        parse_header(numbered, file.name)
        return f"{kind} of {counted(sum(1 for _ in parse_events(numbered, file.name)), 'event')}"
    if kind == _ROWS and is_lines:
        _check_against(_schema_of(kind), _rows(file))
        return f"{counted(sum(1 for _ in _data_lines(file)), 'row')} of a report"
    document = parse_document(file.text, file.name)
    if kind == _TIMING:
        timing_in(document)
    else:
        _check_against(_schema_of(kind), [document])
    if kind == _CALIBRATION:
        timing_in(document, ("timing_model",))
    return kind


def _kind_of(data: Any) -> str | None:
    if not isinstance(data, dict):
        return None
    by_key = (kind for kind, keys in _BY_KEY.items() if not data.keys().isdisjoint(keys))
    return _BY_FORMAT.get(str(data.get("format"))) or next(by_key, None)


def _rows(file: TraceFile) -> Iterator[Document]:
    for number, line in _data_lines(file):
        lines: dict[FieldPath, int] = {(): number}
        yield Document(parse_json(line, file.name, number), file.name, lines.copy)


def _data_lines(file: TraceFile) -> Iterator[tuple[int, str]]:
    numbered = enumerate(map(str.strip, file.lines()), start=1)
    return ((number, line) for number, line in numbered if line and not line.startswith(_NO_DATA))


def _schema_of(kind: str) -> _Schema:
    if kind in (_SUMMARY, _ROWS):
        return {"$ref": "#/$defs/Summary" if kind == _SUMMARY else "#/$defs/Row", "$defs": schema("report")["$defs"]}
    an_object = {"type": "object"}
    # These have no published schema, and are checked in outline.
    outlines: dict[str, _Schema] = {
        _CALIBRATION: {"timing_model": an_object, "fitted": an_object, "held_out": an_object},
        _LIFECYCLE: {"lifecycle_operations": {"type": "array", "items": an_object}},
        _PLACEMENT: {"pools": an_object | {"additionalProperties": an_object}},
    }
    if kind in outlines:
        return {"properties": outlines[kind] | {"version": {"const": 1}}, "required": ["version", *outlines[kind]]}
    published = {
        "harness.sweep": "sweep",
        "harness.artifacts": "artifacts",
        "harness.conformance": "conformance-report",
    }
    return next(schema(name) for mark, name in published.items() if _BY_FORMAT[mark] == kind)


def _check_against(rules: _Schema, documents: Iterable[Document]) -> None:
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator(rules)
    found = (
        document.problem(list(error.absolute_path), _message(error))
        for document in documents
        for error in _causes(validator.iter_errors(document.data))
    )
    if problems := list(islice(found, MOST_PROBLEMS)):
        raise InputError(*([problem for problem in problems if problem.message.endswith(UPGRADE)][:1] or problems))


def _causes(errors: Iterable["ValidationError"]) -> Iterator["ValidationError"]:
    """Replace the error of a nullable field, which says only that no alternative fits, with those of its value."""
    for error in errors:
        causes = [cause for cause in error.context or () if cause.schema != {"type": "null"}]
        if len({cause.relative_schema_path[0] for cause in causes}) == 1:
            yield from _causes(causes)
        else:
            yield error


def _message(error: "ValidationError") -> str:
    value = error.instance
    if dotted(list(error.absolute_path)) in ("version", "report_version") and type(value) is int and value > 1:
        return f"this release reads version 1, not version {value}; {UPGRADE}"
    # The library begins with the whole value, in Python's spelling.
    return error.message.replace(repr(value), shown(value), 1)


def _check_table(file: TraceFile) -> str:
    rows, count = csv.DictReader(file.lines()), 0
    try:
        for row in rows:
            if None in row or None in row.values():
                raise csv.Error("this row does not have one cell for each column")
            if row.get(_SWEEP_COLUMN) != "1":
                raise csv.Error(f"this release reads a `{_SWEEP_COLUMN}` of 1, not {shown(row.get(_SWEEP_COLUMN))}")
            count += 1
    except csv.Error as error:
        raise InputError(Problem(str(error), file.name, rows.line_num)) from None
    return f"sweep results of {counted(count, 'point')}"
