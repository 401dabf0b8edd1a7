"""Telling a spec from a trace, and one trace format from another."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from harness.errors import InputError, Problem
from harness.spec.wording import closest
from harness.text import suffix_of
from harness.workload.json_rows import JSON_START, WRAPPED_ROWS, first_row, is_json, row_texts
from harness.workload.mooncake import MOONCAKE, MOONCAKE_DELTA
from harness.workload.reading import Format
from harness.workload.trace_file import TraceFile

_SPEC_KEYS = "topology|engine|requests|trace|synthetic|spec"
_SPEC_KEY = re.compile(rf'"({_SPEC_KEYS})"\s*:', re.IGNORECASE)
_YAML_SPEC_KEY = re.compile(rf"""(\{{\s*)?['"]?({_SPEC_KEYS})['"]?\s*:""")
_ROW_KEY = re.compile(r'"(timestamp|created_time|(in|out)put_?(length|tokens)|hash_?ids)"\s*:', re.IGNORECASE)
_PYTHON_ROW = re.compile(r"\[?\{(?=')(?:[^{}]*?[ ,])?" + _ROW_KEY.pattern.replace('"', "'"), re.IGNORECASE)
_KEY = re.compile(r'"(\w+)"\s*:')
_TABLE_HEADER = re.compile(r"[^:{\[#-][^:{\[]*")
_MOONCAKE_KEYS = ("input_length", "output_length", "input_tokens", "output_tokens", "hash_ids")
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
    if first.startswith("{") and '"topology"' not in head and _SPEC_KEY.search(head) and _holds_spec_keys(file, head):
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
    if _ROW_KEY.search(head) or not row_keys().keys().isdisjoint(_KEY.findall(head.lower())):
        return True
    if first.startswith("{"):
        return _is_known(file, head)
    if suffix in ("yaml", "yml", "json"):
        return False
    return suffix in ("jsonl", "ndjson", "csv", "tsv") or any(map(_is_table_header, lines))


def format_of(name: str | None, file: TraceFile) -> Format:
    """The format of that name or, without one, the one that the file looks like."""
    if name == "mooncake":
        return MOONCAKE
    if name:
        # One maker may have several layouts.
        *others, last = (known for known in _formats() if known.name.replace("-", "_") == name.replace("-", "_"))
        return next((known for known in others if known.recognises(first_row(file), file)), last)
    if file.head and not is_json(file):
        from harness.workload.table_traces import table_format

        return table_format(file)
    row = first_row(file)
    if "hash_ids" in row and row.keys().isdisjoint(_NOT_PLAIN_MOONCAKE):
        return MOONCAKE
    if known := recognised(row, file):
        return known
    # Mooncake's reader can say what is wrong with a row that is nearly one of its own.
    is_list = bool(file.head) and file.head[0].startswith("[") and any(row_texts(file))
    if (row or is_list) and not any(closest(key, _MOONCAKE_KEYS, cutoff=0.8) for key in row):
        raise unknown_content(file.name)
    return MOONCAKE


def recognised(row: Mapping[str, Any], file: TraceFile) -> Format | None:
    return next((known for known in _formats() if known.recognises(row, file)), None)


def unknown_content(file: str) -> InputError:
    names = ", ".join(dict.fromkeys(known.name for known in _formats()))
    message = "this is neither a spec, which has `topology` and a workload, nor a trace in a known format"
    return InputError(Problem(f"{message}: {names}", file))


@cache
def row_keys() -> dict[str, str]:
    """The name of the format that each key gives away."""
    return {key: known.name for known in _formats() for key in known.keys} | dict.fromkeys(_MOONCAKE_KEYS, "mooncake")


@cache
def _formats() -> tuple[Format, ...]:
    """The first that recognises a file reads it. They are imported late, since a plain replay needs none."""
    from harness.workload.agentic import AGENTIC_MOONCAKE
    from harness.workload.aiperf import AIPERF
    from harness.workload.applied_compute import APPLIED_COMPUTE
    from harness.workload.bailian import QWEN_BAILIAN
    from harness.workload.guidellm import GUIDELLM
    from harness.workload.llmservingsim import LLMSERVINGSIM
    from harness.workload.llmservingsim_stats import LLMSERVINGSIM_STATS
    from harness.workload.request_trace import REQUEST_TRACE
    from harness.workload.serving_bench import SGLANG_BENCH, VLLM_BENCH
    from harness.workload.table_traces import TABLES
    from harness.workload.weka import WEKA

    recordings = (GUIDELLM, LLMSERVINGSIM_STATS, AIPERF, SGLANG_BENCH, VLLM_BENCH)
    from_dynamo = (AGENTIC_MOONCAKE, APPLIED_COMPUTE, REQUEST_TRACE, MOONCAKE_DELTA, MOONCAKE)
    return (*TABLES, QWEN_BAILIAN, WEKA, *recordings, LLMSERVINGSIM, *from_dynamo)


def _holds_spec_keys(file: TraceFile, head: str) -> bool:
    """A trace can have a spec's key, such as `requests`, and so can the rows under a key such as `data`."""
    if (rows := WRAPPED_ROWS.search(head)) and not _SPEC_KEY.search(head, 0, rows.start()):
        return True
    return _is_known(file, head)


def _is_known(file: TraceFile, head: str) -> bool:
    is_yaml = suffix_of(file.name) in ("yaml", "yml") or not JSON_START.match(head)
    return not is_yaml and recognised(first_row(file), file) is not None


def _is_table_header(line: str) -> bool:
    return bool(_TABLE_HEADER.fullmatch(line)) and any(mark in line for mark in ",;\t|")
