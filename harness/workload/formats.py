"""Telling a spec from a trace, and one trace format from another."""

import json
import re

from harness.errors import InputError, Problem, UnsupportedError
from harness.workload.mooncake import MOONCAKE, MOONCAKE_DELTA
from harness.workload.reading import Format, TraceFile

_PLAIN_MOONCAKE_KEYS = {"timestamp", "input_length", "output_length", "hash_ids"}
_FIRST_LINE = re.compile(r"^[ \t]*([^\s#].*)", re.MULTILINE)
_SPEC_KEY = re.compile(r'"(topology|engine|requests|trace|synthetic|spec)"\s*:')
_ROW_KEY = re.compile(r'"(timestamp|created_time|(in|out)put_(length|tokens)|hash_ids)"\s*:')
_TABLE_HEADER = re.compile(r"[^:{\[]+([,;\t][^:]+){2,}")


def formats() -> tuple[Format, ...]:
    """The first that recognises a file reads it. Mooncake takes whatever is left."""
    from harness.workload.agentic import AGENTIC_MOONCAKE
    from harness.workload.applied_compute import APPLIED_COMPUTE
    from harness.workload.request_trace import REQUEST_TRACE

    return AGENTIC_MOONCAKE, APPLIED_COMPUTE, REQUEST_TRACE, MOONCAKE_DELTA, MOONCAKE


def is_trace(text: str, file: str) -> bool:
    """Judge by the first line: a trace's is a whole row, and a spec's is YAML, an open brace or the whole spec."""
    first = _FIRST_LINE.search(text)
    if first is None:
        raise InputError(Problem("the file is empty", file))
    line = first[1].rstrip()
    if line.startswith("{"):
        if re.match(r'\{\s*"format"\s*:', line) and '"version"' in line:
            raise InputError(Problem("this is an event log, not a spec or a trace; `harness check` reads it", file))
        if _SPEC_KEY.search(line) and not (_ROW_KEY.search(line) and text[first.end() :].lstrip().startswith("{")):
            return False
        return bool(_ROW_KEY.search(line)) or (line.startswith('{"') and line.endswith("}"))
    if _TABLE_HEADER.fullmatch(line) and not file.endswith((".yaml", ".yml")):
        return True
    if line.startswith("[") and _ROW_KEY.search(text):
        raise InputError(Problem("a trace has one JSON object to a line, not a list; `jq -c '.[]'` converts it", file))
    return file.removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def format_of(name: str | None, file: TraceFile) -> Format:
    """The format of that name or, without one, the one that the file looks like."""
    if name:
        return next(known for known in formats() if known.name.replace("-", "_") == name.replace("-", "_"))
    first = _FIRST_LINE.search(file.text)
    line = first[1].rstrip() if first else ""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if isinstance(row, dict) and row.keys() == _PLAIN_MOONCAKE_KEYS:
        # The commonest trace does not wait for the other readers to be imported.
        return MOONCAKE
    found = next(known for known in formats() if known.recognises(row if isinstance(row, dict) else {}, file.text))
    if found is MOONCAKE and _TABLE_HEADER.fullmatch(line):
        raise UnsupportedError(Problem("the CSV trace format is not supported", file.name))
    return found
