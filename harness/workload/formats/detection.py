"""Telling a spec from a trace, and one trace format from another, by the first lines of a file.

A CSV trace is known by its header. A JSON trace is known by the keys of its first row: `harness.spec.trace_formats`
says which formats those keys suggest, and only their readers are imported and asked.
"""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.trace_formats import BY_KEY, FORMATS, TraceFormat
from harness.util.spelling import closest
from harness.util.text import suffix_of
from harness.workload.formats.base import Reader, TraceFile
from harness.workload.parsing.json_rows import JSON_START, WRAPPED_ROWS, first_row, is_json, row_texts

_SPEC_KEYS = "topology|engine|requests|trace|synthetic|spec"
_SPEC_KEY = re.compile(rf'"({_SPEC_KEYS})"\s*:', re.IGNORECASE)
_YAML_SPEC_KEY = re.compile(rf"""(\{{\s*)?['"]?({_SPEC_KEYS})['"]?\s*:""")
_ROW_KEY = re.compile(r'"(timestamp|created_time|(in|out)put_?(length|tokens)|hash_?ids)"\s*:', re.IGNORECASE)
_PYTHON_ROW = re.compile(r"\[?\{(?=')(?:[^{}]*?[ ,])?" + _ROW_KEY.pattern.replace('"', "'"), re.IGNORECASE)
_KEY = re.compile(r'"(\w+)"\s*:')
_TABLE_HEADER = re.compile(r"[^:{\[#-][^:{\[]*")
_MOONCAKE = FORMATS["mooncake"]


def is_trace(file: TraceFile) -> bool:
    """Tell a trace from a spec: a trace begins with rows or a table's header, and a spec with its sections."""
    lines = [line for line in file.head if not line.startswith(("#", "//", "```"))]
    suffix = suffix_of(file.name)
    if not file.head:
        raise InputError(Problem("the file is empty", file.name))
    first = lines[0] if lines else ""
    head = "\n".join(lines)
    if _PYTHON_ROW.match(first):
        message = "these rows are in Python's quotes, which JSON does not have; write them with `json.dumps`"
        raise InputError(Problem(message, file.name))
    if (
        first.startswith("{")
        and '"topology"' not in head
        and _SPEC_KEY.search(head)
        and _is_trace_with_spec_keys(file, head)
    ):
        return True
    if first.startswith("{") and first.endswith("}"):
        if re.match(r'\{\s*"format"\s*:\s*"[^"]*events"', first):
            message = "this is an event log, not a spec or a trace; `harness check` reads it"
            raise InputError(Problem(message, file.name))
        if _SPEC_KEY.search(first):
            return bool(_ROW_KEY.search(first)) and lines[1:] != [] and lines[1].startswith("{")
        return first.startswith('{"') or bool(_ROW_KEY.search(first))
    if first.startswith("[") and JSON_START.match(first):
        return True
    if _SPEC_KEY.search(head) or any(map(_YAML_SPEC_KEY.match, lines)):
        return False
    if _ROW_KEY.search(head) or not BY_KEY.keys().isdisjoint(_KEY.findall(head.lower())):
        return True
    if first.startswith("{"):
        return _has_json_format(file, head)
    if suffix in ("yaml", "yml", "json"):
        return False
    return suffix in ("jsonl", "ndjson", "csv", "tsv") or any(map(_is_table_header, lines))


def format_of(file: TraceFile) -> TraceFormat:
    """Detect the format of a file that `is_trace`."""
    if file.head and not is_json(file):
        return _csv_format(file)
    row = first_row(file)
    if known := json_format(row, file):
        return known
    # Mooncake's reader can say what is wrong with a row that is nearly one of its own.
    is_list = bool(file.head) and file.head[0].startswith("[") and any(row_texts(file))
    if (row or is_list) and not any(closest(key, _MOONCAKE.keys, cutoff=0.8) for key in row):
        raise unknown_content(file.name)
    return _MOONCAKE


def json_format(row: Mapping[str, Any], file: TraceFile) -> TraceFormat | None:
    """Find the format other than Mooncake that claims a file with this first row."""
    for known in FORMATS.values():
        if known is _MOONCAKE or ("hash_ids" in row and not known.has_hash_ids):
            continue
        if not row.keys().isdisjoint(known.keys + known.shared_keys) and reader_of(known).recognises(row, file):
            return known
    return None


def reader_of(known: TraceFormat) -> Reader:
    """Import a format's reader."""
    reader: Reader = getattr(import_module(known.module), known.reader.partition(":")[2])
    return reader


def unknown_content(file: str) -> InputError:
    message = "this is neither a spec, which has `topology` and a workload, nor a trace in a known format"
    return InputError(Problem(f"{message}: {', '.join(FORMATS)}", file))


def _csv_format(file: TraceFile) -> TraceFormat:
    from harness.workload.parsing.csv_table import find_table

    tables = [known for known in FORMATS.values() if known.columns]
    for known in tables:
        if find_table(file, known.columns):
            return known
    headers = "; ".join(f"{', '.join(known.columns)} ({known.name})" for known in tables)
    message = "neither JSON nor a table with a known header; a CSV trace needs one of these sets of columns"
    raise UnsupportedError(Problem(f"{message}: {headers}", file.name))


def _is_trace_with_spec_keys(file: TraceFile, head: str) -> bool:
    """Check for a trace that has a spec's key, such as `requests`, itself or in rows under a key such as `data`."""
    if (rows := WRAPPED_ROWS.search(head)) and not _SPEC_KEY.search(head, 0, rows.start()):
        return True
    return _has_json_format(file, head)


def _has_json_format(file: TraceFile, head: str) -> bool:
    is_yaml = suffix_of(file.name) in ("yaml", "yml") or not JSON_START.match(head)
    return not is_yaml and json_format(first_row(file), file) is not None


def _is_table_header(line: str) -> bool:
    return bool(_TABLE_HEADER.fullmatch(line)) and any(mark in line for mark in ",;\t|")
