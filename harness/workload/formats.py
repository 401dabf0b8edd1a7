"""Telling a spec from a trace, and one trace format from another."""

import re

from harness.errors import InputError, Problem
from harness.text import suffix_of
from harness.workload.json_rows import JSON_START, WRAPPED_ROWS, first_row, is_json
from harness.workload.mooncake import MOONCAKE, MOONCAKE_DELTA
from harness.workload.reading import Format
from harness.workload.trace_file import TraceFile

_SPEC_KEYS = "topology|engine|requests|trace|synthetic|spec"
_SPEC_KEY = re.compile(rf'"({_SPEC_KEYS})"\s*:', re.IGNORECASE)
_YAML_SPEC_KEY = re.compile(rf"""(\{{\s*)?['"]?({_SPEC_KEYS})['"]?\s*:""")
_ROW_KEY = re.compile(r'"(timestamp|created_time|(in|out)put_?(length|tokens)|hash_?ids)"\s*:', re.IGNORECASE)
_PYTHON_ROW = re.compile(r"\[?\{(?=')(?:[^{}]*?[ ,])?" + _ROW_KEY.pattern.replace('"', "'"), re.IGNORECASE)
_OTHER_TRACE_KEY = re.compile(
    r'"(input_lens|request_start_ns|request_latency|event_type|hash_id_scope|num_turns)"\s*:', re.IGNORECASE
)
_TABLE_HEADER = re.compile(r"[^:{\[#-][^:{\[]*")
_NOT_PLAIN_MOONCAKE = ("request_id", "chat_id", "schema", "hash_id_scope")


def is_trace(file: TraceFile) -> bool:
    """Judge by the first lines: a trace's hold rows or a table's header, and a spec's its sections."""
    lines = [line for line in file.head if not line.startswith(("#", "//", "```"))]
    suffix = suffix_of(file.name)
    if not file.head:
        raise InputError(Problem("the file is empty", file.name))
    first = lines[0] if lines else ""
    head = "\n".join(lines)
    if _PYTHON_ROW.match(first):
        message = "these rows are in Python's quotes, which JSON does not have; write them with `json.dumps`"
        raise InputError(Problem(message, file.name))
    if first.startswith("{") and '"topology"' not in head and _may_hold_spec_keys(head):
        return True
    if first.startswith("{") and first.endswith("}"):
        if re.match(r'\{\s*"format"\s*:', first) and '"version"' in first:
            message = "this is an event log, not a spec or a trace; `harness check` reads it"
            raise InputError(Problem(message, file.name))
        if _SPEC_KEY.search(first):
            return bool(_ROW_KEY.search(first)) and lines[1:] != [] and lines[1].startswith("{")
        return first.startswith('{"') or bool(_ROW_KEY.search(first))
    if first.startswith("[") and JSON_START.match(first):
        return True
    if _SPEC_KEY.search(head) or any(map(_YAML_SPEC_KEY.match, lines)):
        return False
    if _ROW_KEY.search(head) or _OTHER_TRACE_KEY.search(head):
        return True
    if suffix in ("yaml", "yml", "json") or first.startswith("{"):
        return False
    return suffix in ("jsonl", "ndjson", "csv", "tsv") or any(map(_is_table_header, lines))


def format_of(name: str | None, file: TraceFile) -> Format:
    """The format of that name or, without one, the one that the file looks like."""
    if name == "mooncake":
        return MOONCAKE
    if name:
        return next(known for known in _formats() if known.name.replace("-", "_") == name.replace("-", "_"))
    if file.head and not is_json(file):
        from harness.workload.table_traces import table_format

        return table_format(file)
    row = first_row(file)
    if "hash_ids" in row and row.keys().isdisjoint(_NOT_PLAIN_MOONCAKE):
        return MOONCAKE
    return next((known for known in _formats() if known.recognises(row, file)), MOONCAKE)


def _formats() -> tuple[Format, ...]:
    """The first that recognises a file reads it. They are imported late, since a plain replay needs none."""
    from harness.workload.agentic import AGENTIC_MOONCAKE
    from harness.workload.applied_compute import APPLIED_COMPUTE
    from harness.workload.bailian import QWEN_BAILIAN
    from harness.workload.recorded import AIPERF, VLLM_BENCH
    from harness.workload.request_trace import REQUEST_TRACE
    from harness.workload.table_traces import TABLES

    from_dynamo = (AGENTIC_MOONCAKE, APPLIED_COMPUTE, REQUEST_TRACE, MOONCAKE_DELTA, MOONCAKE)
    return (*TABLES, QWEN_BAILIAN, AIPERF, VLLM_BENCH, *from_dynamo)


def _may_hold_spec_keys(head: str) -> bool:
    """`vllm bench --metadata` can add any key, a spec's too, and so can the rows under a key such as `data`."""
    if '"num_prompts"' in head:
        return True
    rows = WRAPPED_ROWS.search(head)
    return rows is not None and not _SPEC_KEY.search(head, 0, rows.start())


def _is_table_header(line: str) -> bool:
    return bool(_TABLE_HEADER.fullmatch(line)) and any(mark in line for mark in ",;\t|")
