"""`agentic_mooncake`: Mooncake rows that form a graph. Version 2 has a header; the older form has none."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta
from pydantic import Field

from harness.errors import Problem
from harness.spec.base import Duration, Name, OpenModel, Positive
from harness.spec.loading.documents import Document, validate
from harness.spec.messages import shown
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace, Trigger
from harness.workload.formats.base import Reader, Reading, TraceFile
from harness.workload.formats.mooncake import delays_ms, read_prompts, settled_unit
from harness.workload.formats.mooncake_rows import Delay, Row, Rows
from harness.workload.graph import Edge, link, name_plays
from harness.workload.parsing.block_size import given_size
from harness.workload.parsing.json_rows import document, parse_row, row_texts
from harness.workload.parsing.time_unit import epoch_unit, in_ms, in_words, unit_of

_OLDER_KEYS = {"wait_for", "tool_wait_ms"}


class _Source(OpenModel):
    format: Name
    digest: Name


class _Header(OpenModel):
    schema_name: Literal["dynamo.agentic_mooncake"] = Field(alias="schema")
    version: Literal[2]
    block_size: Positive
    hash_id_scope: Literal["local"]
    source: _Source


class _Dependency(OpenModel):
    request_id: Name
    trigger: Trigger
    delay_ms: Duration
    relation: Literal["sequence", "spawn", "join", "replay_barrier"]


class _Dependencies(OpenModel):
    dependencies: list[_Dependency]


class _NewerRow(Row):
    play_id: str | None = None
    model: str | None = None
    not_before_ms: Delay | None = None
    dependencies: list[Any] | None = None
    source_play_ordinal: Annotated[int, Meta(ge=0)] | None = None
    recorded_api_time_ms: Delay | None = None


class _OlderRow(Row):
    wait_for: list[str] | None = None
    tool_wait_ms: Delay | None = None


def _is_header(row: Any) -> bool:
    return isinstance(row, dict) and "hash_ids" not in row and ("schema" in row or "hash_id_scope" in row)


def _recognises(row: Mapping[str, Any], file: TraceFile) -> bool:
    if row.get("schema") == "dynamo.agentic_mooncake" or "hash_id_scope" in row:
        return True
    # Scanning a large plain trace is slow, and every row of the older form has an id.
    if "request_id" not in row:
        return False
    suspects = (parse_row(file, line, text) for line, text in row_texts(file) if "wait" in text.lower())
    return any(isinstance(other, dict) and _OLDER_KEYS & other.keys() for other in suspects)


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    file = files[0]
    texts = list(row_texts(file, whole=True))
    if texts and _is_header((first := document(file, *texts[0])).data):
        return _read_newer(Rows(file, texts[1:], _NewerRow), validate(_Header, first), trace, spec)
    return _read_older(Rows(file, texts, _OlderRow), trace, spec)


READER = Reader(_read, _recognises)


def _read_newer(rows: Rows, header: _Header, trace: Trace, spec: ReplaySpec) -> Reading:
    speedup, times = spec.arrival_speedup_ratio, rows.required("not_before_ms")
    start = min(times)
    reading = _prompts(rows, header.block_size, header.block_size)
    requests = reading.requests
    for request, time, play in zip(requests, times, _names(rows, "play_id"), strict=True):
        request.arrival_ms, request.play_id = (time - start) / speedup, play
    edges = [_edges(rows, index, written) if written else [] for index, written in enumerate(rows["dependencies"])]
    link(requests, edges, speedup, lambda index, message: rows.fail(index, "dependencies", message))
    for index, delay in rows.given("delay"):
        if delay:
            rows.fail(index, "delay", "would be lost: in version 2, a wait is the `delay_ms` of a dependency")
    for index, _ in [*rows.given("timestamp")][:1]:
        rows.warnings.append(rows.problem(index, "timestamp", "has no effect in version 2, which has `not_before_ms`"))
    if (trace.time_unit, trace.delay_unit) != ("ms", "ms"):
        rows.warnings.append(Problem("the unit has no effect: version 2 names its own, ms", rows.file.name))
    reading.times = "in ms"
    return reading


def _edges(rows: Rows, index: int, written: list[Any]) -> list[Edge]:
    listed = Document({"dependencies": written}, rows.file.name, lambda: {(): rows.line_numbers[index]})
    dependencies = validate(_Dependencies, listed).dependencies
    for position, dependency in enumerate(dependencies):
        if dependency.trigger == "dispatch" and dependency.relation != "spawn":
            rows.fail(index, f"dependencies[{position}].trigger", "only the relation `spawn` may use `dispatch`")
    return [(dependency.request_id, dependency.delay_ms, dependency.trigger) for dependency in dependencies]


def _read_older(rows: Rows, trace: Trace, spec: ReplaySpec) -> Reading:
    speedup, unit, waits = spec.arrival_speedup_ratio, unit_of(trace) or settled_unit(rows), rows["wait_for"]
    times = [0 if names else time or 0 for names, time in zip(waits, rows["timestamp"], strict=True)]
    start = min(times)
    if start < 0:
        rows.fail(times.index(start), "timestamp", f"must be at least 0 in a graph, not {shown(start)}")
    # As in Dynamo, a row that waits counts as stamped 0, so such a file is not shifted. But no run began in 1970.
    if epoch_unit(earliest := min(filter(None, times), default=0)):
        start = earliest
    reading = _prompts(rows, given_size(spec), spec.trace_block_size)
    requests, reading.times = reading.requests, in_words(unit, trace.time_unit)
    for request, time in zip(requests, times, strict=True):
        request.arrival_ms = in_ms(max(time - start, 0), unit) / speedup
    edges: list[list[Edge]] = [
        [(name, (delay or 0.0) + (tool_wait or 0.0), "completion") for name in names or ()]
        for names, delay, tool_wait in zip(
            waits, delays_ms(rows, reading, trace, unit), rows["tool_wait_ms"], strict=True
        )
    ]
    link(requests, edges, speedup, lambda index, message: rows.fail(index, "wait_for", message))
    name_plays(requests, "legacy-play:")
    return reading


def _prompts(rows: Rows, given_size: int | None, usual_size: int) -> Reading:
    ids = _names(rows, "request_id")
    first_use: dict[str, int] = {}
    for index, name in enumerate(ids):
        if first_use.setdefault(name, index) != index:
            rows.fail(index, "request_id", f"{shown(name)} is the id on line {rows.line_numbers[first_use[name]]} too")
    rows.required("input_length")
    reading = read_prompts(rows, ids, given_size, usual_size)
    for request, session in zip(reading.requests, rows["session_id"], strict=True):
        request.session_id, request.turn_index = session or "agentic-session", 0
    return reading


def _names(rows: Rows, key: str) -> Sequence[str]:
    names = rows.required(key)
    if "" in names:
        rows.fail(names.index(""), key, "must not be empty")
    return names
