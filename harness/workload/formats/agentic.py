"""`agentic_mooncake`: Mooncake rows that form a graph. It runs only on aggregated workers, and in no closed loop.

Version 2 starts with a header, whose `block_size` replaces `--trace-block-size`. Each object is one line in the file:

```json
{"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": 64, "hash_id_scope": "local",
 "source": {"format": "mine", "digest": "1"}}
{"request_id": "plan", "play_id": "job", "session_id": "main", "model": "m", "not_before_ms": 0,
 "input_length": 100, "output_length": 30, "hash_ids": [1, 2]}
{"request_id": "search", "play_id": "job", "session_id": "sub", "model": "m", "not_before_ms": 0,
 "input_length": 90, "output_length": 20, "hash_ids": [1, 3],
 "dependencies": [{"request_id": "plan", "trigger": "dispatch", "relation": "spawn", "delay_ms": 40}]}
```

The smallest `not_before_ms` becomes 0. A `relation` is `sequence`, `spawn`, `join` or `replay_barrier`, and only
`spawn` may use `dispatch`. A repeated id, an unknown one, a cycle and a dependency on another play are errors.

Without a header, rows are Mooncake rows with a `request_id`. A row with `wait_for` (a list of ids) waits for their ends
plus `delay` and `tool_wait_ms`; any other arrives at its `timestamp`. Each connected group is a play. A file with any
dependency is not shifted to 0, unless it has Unix times.
"""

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
from harness.workload.formats.base import Reader, TraceFile, Workload
from harness.workload.formats.mooncake import delays_ms, read_prompts, timestamp_unit
from harness.workload.formats.mooncake_rows import Delay, MooncakeRow, MooncakeRows
from harness.workload.graph import Edge, link, name_plays
from harness.workload.parsing.block_size import given_size
from harness.workload.parsing.json_rows import document, parse_row, row_texts
from harness.workload.parsing.time_unit import describe_unit, epoch_unit, given_unit, in_ms

_LEGACY_KEYS = {"wait_for", "tool_wait_ms"}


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


class _V2Row(MooncakeRow):
    play_id: str | None = None
    model: str | None = None
    not_before_ms: Delay | None = None
    dependencies: list[Any] | None = None
    source_play_ordinal: Annotated[int, Meta(ge=0)] | None = None
    recorded_api_time_ms: Delay | None = None


class _LegacyRow(MooncakeRow):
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
    return any(isinstance(other, dict) and _LEGACY_KEYS & other.keys() for other in suspects)


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    file = files[0]
    texts = list(row_texts(file, whole=True))
    if texts and _is_header((first := document(file, *texts[0])).data):
        return _read_v2(MooncakeRows(file, texts[1:], _V2Row), validate(_Header, first), trace, spec)
    return _read_legacy(MooncakeRows(file, texts, _LegacyRow), trace, spec)


READER = Reader(_read, _recognises)


def _read_v2(rows: MooncakeRows, header: _Header, trace: Trace, spec: ReplaySpec) -> Workload:
    speedup, times = spec.arrival_speedup_ratio, rows.required("not_before_ms")
    start = min(times)
    workload = _prompts(rows, header.block_size, header.block_size)
    requests = workload.requests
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
    workload.times = "in ms"
    return workload


def _edges(rows: MooncakeRows, index: int, written: list[Any]) -> list[Edge]:
    listed = Document({"dependencies": written}, rows.file.name, lambda: {(): rows.line_numbers[index]})
    dependencies = validate(_Dependencies, listed).dependencies
    for position, dependency in enumerate(dependencies):
        if dependency.trigger == "dispatch" and dependency.relation != "spawn":
            rows.fail(index, f"dependencies[{position}].trigger", "only the relation `spawn` may use `dispatch`")
    return [(dependency.request_id, dependency.delay_ms, dependency.trigger) for dependency in dependencies]


def _read_legacy(rows: MooncakeRows, trace: Trace, spec: ReplaySpec) -> Workload:
    speedup, unit, waits = spec.arrival_speedup_ratio, given_unit(trace) or timestamp_unit(rows), rows["wait_for"]
    times = [0 if names else time or 0 for names, time in zip(waits, rows["timestamp"], strict=True)]
    start = min(times)
    if start < 0:
        rows.fail(times.index(start), "timestamp", f"must be at least 0 in a graph, not {shown(start)}")
    # As in Dynamo, a row that waits counts as stamped 0, so such a file is not shifted. But no run began in 1970.
    if epoch_unit(earliest := min(filter(None, times), default=0)):
        start = earliest
    workload = _prompts(rows, given_size(spec), spec.trace_block_size)
    requests, workload.times = workload.requests, describe_unit(unit, trace.time_unit)
    for request, time in zip(requests, times, strict=True):
        request.arrival_ms = in_ms(max(time - start, 0), unit) / speedup
    edges: list[list[Edge]] = [
        [(name, (delay or 0.0) + (tool_wait or 0.0), "completion") for name in names or ()]
        for names, delay, tool_wait in zip(
            waits, delays_ms(rows, workload, trace, unit), rows["tool_wait_ms"], strict=True
        )
    ]
    link(requests, edges, speedup, lambda index, message: rows.fail(index, "wait_for", message))
    name_plays(requests, "legacy-play:")
    return workload


def _prompts(rows: MooncakeRows, given_size: int | None, usual_size: int) -> Workload:
    ids = _names(rows, "request_id")
    first_use: dict[str, int] = {}
    for index, name in enumerate(ids):
        if first_use.setdefault(name, index) != index:
            rows.fail(index, "request_id", f"{shown(name)} is the id on line {rows.line_numbers[first_use[name]]} too")
    rows.required("input_length")
    workload = read_prompts(rows, ids, given_size, usual_size)
    for request, session in zip(workload.requests, rows["session_id"], strict=True):
        request.session_id, request.turn_index = session or "agentic-session", 0
    return workload


def _names(rows: MooncakeRows, key: str) -> Sequence[str]:
    names = rows.required(key)
    if "" in names:
        rows.fail(names.index(""), key, "must not be empty")
    return names
