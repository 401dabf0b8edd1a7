"""Telling a spec from a trace, and one trace format from another."""

import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from harness.errors import InputError, Problem
from harness.spec.flags import Overlay
from harness.spec.loading.documents import locate
from harness.spec.messages import FieldPath
from harness.spec.replay import ReplaySpec
from harness.spec.validation.rules import idle_sharing
from harness.spec.workload import Trace
from harness.util.formatting import counted, tally
from harness.util.spelling import closest
from harness.util.text import suffix_of
from harness.workload.formats.base import PAST_THE_LIMIT, Format, Reading, TraceFile
from harness.workload.formats.mooncake import MOONCAKE, MOONCAKE_DELTA
from harness.workload.graph import first_requests
from harness.workload.parsing.json_rows import JSON_START, WRAPPED_ROWS, first_row, is_json, row_texts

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
        from harness.workload.formats.tables import table_format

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
    from harness.workload.formats.agentic import AGENTIC_MOONCAKE
    from harness.workload.formats.aiperf import AIPERF
    from harness.workload.formats.applied_compute import APPLIED_COMPUTE
    from harness.workload.formats.bailian import QWEN_BAILIAN
    from harness.workload.formats.guidellm import GUIDELLM
    from harness.workload.formats.llmservingsim import LLMSERVINGSIM, LLMSERVINGSIM_STATS
    from harness.workload.formats.request_trace import REQUEST_TRACE
    from harness.workload.formats.serving_bench import SGLANG_BENCH, VLLM_BENCH
    from harness.workload.formats.tables import TABLES
    from harness.workload.formats.weka import WEKA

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


# Reading a spec's trace, whatever its format, and saying how it was read.


_FORMAT_OPTIONS = ("more_paths", "time_unit", "delay_unit", "run", "shared_prefix_ratio", "num_prefix_groups")


def read_trace(spec: ReplaySpec, overlay: Overlay, files: list[TraceFile] | None) -> tuple[Reading, str]:
    """The requests, and their origin in words. `files` are the trace's, if they are open already."""
    trace = spec.trace
    assert trace is not None
    if files is None:
        files = [_trace_file(overlay, ("trace", "path"), trace.path)]
        files += [_trace_file(overlay, ("trace", "more_paths", n), path) for n, path in enumerate(trace.more_paths)]
    # Of the files of a rotated trace, the first may be empty.
    form = format_of(trace.format, next((file for file in files if file.head), files[0]))
    if trace.more_paths and "more_paths" not in form.options:
        message = f"only a dynamo request trace may be in several files, or a weka trace; not {form.name}"
        raise InputError(Problem(message, files[1].name))
    reading = _read(form, files, trace, spec)
    reading.warnings += locate(_idle_options(form, reading, trace, spec), overlay)
    return reading, _origin(form, reading, trace, spec)


def _trace_file(overlay: Overlay, field: FieldPath, written: str) -> TraceFile:
    path = overlay.resolve_field(field, written)
    if not os.path.exists(path):
        raise InputError(overlay.problem(field, f"there is no file {path}"))
    return TraceFile.at(path)


def _read(form: Format, files: list[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    if trace.has_window and not form.windows:
        from harness.workload.graph import read_window

        reading = read_window(form, files, trace, spec)
    else:
        reading = form.read(files, trace, spec)
    kept = first_requests(reading.requests, trace.max_requests)
    if dropped := len(reading.requests) - len(kept):
        reading.requests, reading.left_out[PAST_THE_LIMIT] = kept, dropped
    return reading


def _idle_options(form: Format, reading: Reading, trace: Trace, spec: ReplaySpec) -> list[tuple[FieldPath, str]]:
    idle = [
        key for key in _FORMAT_OPTIONS if key not in form.options and getattr(trace, key) not in ([], "ms", 0, None)
    ]
    faults: list[tuple[FieldPath, str]] = [(("trace", key), f"has no effect on a {form.name} trace") for key in idle]
    if reading.times == "as dates" and "time_unit" in trace.model_fields_set:
        faults.append((("trace", "time_unit"), "has no effect: the trace's times are dates"))
    if "num_prefix_groups" in form.options:
        faults += idle_sharing("trace", trace)
    if "trace_block_size" in spec.model_fields_set:
        if reading.sharing or reading.requests[0].hash_ids is None:
            faults.append((("trace_block_size",), "has no effect: the trace has no hash ids"))
        elif reading.block_size not in (None, spec.trace_block_size):
            faults.append((("trace_block_size",), f"has no effect: the trace gives its own, {reading.block_size}"))
    return faults


def _origin(form: Format, reading: Reading, trace: Trace, spec: ReplaySpec) -> str:
    parts = [f"{form.name} trace"]
    if not (spec.max_in_flight or reading.max_in_flight) or trace.has_window:
        parts.append("times " + (reading.times or f"in {trace.time_unit if 'time_unit' in form.options else 'ms'}"))
    if reading.sharing:
        parts.append(reading.sharing)
    elif reading.requests[0].hash_ids is None:
        parts.append("no hash ids, so no prefix reuse")
    else:
        parts.append(f"blocks of {reading.block_size or spec.trace_block_size:,} tokens")
    parts += reading.notes
    if total := reading.left_out.total():
        parts.append(f"{counted(total, 'row')} left out ({tally(reading.left_out)})")
    if reading.last_line and len(reading.requests) == trace.max_requests:
        parts.append(f"cut at {trace.max_requests:,} by --max-requests")
    elif reading.last_line:
        parts.append(f"the lines after {reading.last_line:,} were not used")
    return "; ".join(parts)
