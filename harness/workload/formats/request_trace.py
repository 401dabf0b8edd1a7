"""`dynamo`: the request traces of Dynamo's frontend, in one file or several (`harness replay trace.*.jsonl.gz`).

Each `request_end` event is a request, and needs `output_tokens` and `replay`, which also gives the block size. Requests
are sorted by start. If they have `agent_context`, they form a graph, with the recorded gaps as delays:

- A later request of a session waits for the end of the one before.
- A child session's first request waits for the arrival of the parent's latest request that started no later.
- The parent's first request to start after a child session has ended waits for the end of that child's last request.

If a tool event has `tool.claude`, that names the parent's two requests instead. Tool durations are not used. A request
that started before the end that it would wait for waits for that request's arrival instead. A session whose parent is
not in the trace starts at its recorded time.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any, Literal, NoReturn

from pydantic import Field

from harness.errors import InputError, Problem
from harness.spec.base import Duration, Name, OpenModel, Positive, Tokens, UInt64
from harness.spec.loading.documents import Document, validate
from harness.spec.messages import FieldPath, shown
from harness.spec.replay import ReplaySpec
from harness.spec.workload import SomeTokens, Trace, Trigger
from harness.util.formatting import counted
from harness.util.integers import cdiv
from harness.workload.formats.base import Reader, TraceFile, Workload, speedup_of
from harness.workload.graph import Edge, link, name_plays
from harness.workload.parsing.json_rows import documents
from harness.workload.request import Request

_START = attrgetter("start_ms")


class _AgentContext(OpenModel):
    session_id: Name
    parent_session_id: Name | None = None


class _ToolLink(OpenModel):
    """A tool call that says which requests spawn and join a child session."""

    source_request_id: Name
    child_session_id: Name | None = None
    consumer_request_id: Name | None = None
    execution_mode: Literal["blocking", "background"]


@dataclass(slots=True)
class _Call:
    """A recorded request, and where it is written."""

    request: Request
    start_ms: int
    end_ms: int
    context: _AgentContext | None
    document: Document
    at: FieldPath

    @property
    def place(self) -> str:
        return f"{self.document.file}:{self.document.line_of(())}"

    def problem(self, path: FieldPath, message: str) -> Problem:
        return self.document.problem((*self.at, *path), message)

    def fail(self, path: FieldPath, message: str) -> NoReturn:
        raise InputError(self.problem(path, message))


_Tools = Sequence[tuple[_ToolLink, Document, FieldPath]]
_Sessions = dict[str, list[_Call]]
_Wait = tuple[_Call, _Call, Trigger]


class _EventType(OpenModel):
    event_type: Literal["request_end", "tool_end", "tool_error", "request_payload", "tool_start"]


class _Replay(OpenModel):
    trace_block_size: Positive
    input_length: SomeTokens
    input_sequence_hashes: list[UInt64]


class _Request(OpenModel):
    request_id: Name
    output_tokens: Tokens
    request_received_ms: UInt64 | None = None
    total_time_ms: Duration | None = None
    replay: _Replay


class _Tool(OpenModel):
    claude: _ToolLink | None = None


class _Event(OpenModel):
    schema_name: Literal["dynamo.request.trace.v1"] = Field(alias="schema")
    event_time_unix_ms: UInt64
    agent_context: _AgentContext | None = None


class _RequestEnd(_Event):
    request: _Request


class _ToolEnd(_Event):
    tool: _Tool | None = None


def _recognises(row: Mapping[str, Any], file: TraceFile) -> bool:
    return "event_type" in row or '"dynamo.request.trace.' in "".join(file.head)


def _read(files: Sequence[TraceFile], _trace: Trace, spec: ReplaySpec) -> Workload:
    left_out = Counter[str]()
    calls, tools, block_size = _events(files, left_out)
    if "trace_block_size" in spec.model_fields_set and spec.trace_block_size != block_size:
        message = f"the trace's block size is {block_size}, not {spec.trace_block_size}; leave --trace-block-size out"
        raise InputError(Problem(message, files[0].name))
    _refuse_repeats_and_mixtures(calls)
    calls.sort(key=lambda call: (call.start_ms, call.end_ms, call.request.id))
    speedup, notes = speedup_of(spec), list[str]()
    requests = [call.request for call in calls]
    for index, call in enumerate(calls):
        call.request.index, call.request.arrival_ms = index, (call.start_ms - calls[0].start_ms) / speedup
        if call.context or spec.max_in_flight or spec.session_metadata:
            call.request.session_id = call.context.session_id if call.context else f"request_{index + 1}"
            call.request.turn_index = 0
    if calls[0].context:
        edges = _agent_edges(calls, tools, notes)
        link(requests, edges, speedup, lambda index, message: calls[index].fail(("agent_context",), message))
        for request in requests:
            if request.dependencies:
                request.arrival_ms = 0.0
        name_plays(requests, "dynamo-play:")
    return Workload(requests, block_size=block_size, left_out=left_out, notes=notes)


def _events(files: Sequence[TraceFile], left_out: Counter[str]) -> tuple[list[_Call], _Tools, int]:
    calls, tools, block_size = [], [], 0
    for document in (document for file in files for _, document in documents(file)):
        is_event = isinstance(document.data, dict)
        at: FieldPath = ("event",) if is_event and "event" in document.data else ()
        kind = validate(_EventType, document, at).event_type if is_event else None
        if kind == "request_end":
            event = validate(_RequestEnd, document, at)
            calls.append(_call(event, document, at))
            size = event.request.replay.trace_block_size
            if block_size not in (0, size):
                calls[-1].fail(("request", "replay", "trace_block_size"), f"is {size}, but was {block_size} before")
            block_size = size
        elif kind in ("tool_end", "tool_error") and (tool := validate(_ToolEnd, document, at).tool) and tool.claude:
            tools.append((tool.claude, document, (*at, "tool", "claude")))
        else:
            left_out["of another kind than `request_end`"] += 1
    if not calls:
        raise InputError(Problem("the trace has no `request_end` event", files[0].name))
    return calls, tools, block_size


def _call(event: _RequestEnd, document: Document, at: FieldPath) -> _Call:
    written, replay = event.request, event.request.replay
    duration = int((written.total_time_ms or 0) + 0.5)
    start, end = written.request_received_ms, event.event_time_unix_ms
    if start is None:
        start = max(end - duration, 0)
    elif written.total_time_ms is not None:
        end = start + duration
    request = Request(0, written.request_id, 0.0, replay.input_length, written.output_tokens)
    request.hash_ids = replay.input_sequence_hashes
    # Only the place is kept, for messages.
    call = _Call(request, start, end, event.agent_context, Document(None, document.file, document.find_lines), at)
    if (needed := cdiv(replay.input_length, replay.trace_block_size)) > len(request.hash_ids):
        message = f"{replay.input_length:,} tokens need {needed:,} hashes, but there are {len(request.hash_ids):,}"
        call.fail(("request", "replay", "input_sequence_hashes"), message)
    return call


def _refuse_repeats_and_mixtures(calls: Sequence[_Call]) -> None:
    first_use: dict[str, _Call] = {}
    for call in calls:
        if (first := first_use.setdefault(call.request.id, call)) is not call:
            call.fail(("request", "request_id"), f"{shown(call.request.id)} is the id at {first.place} too")
        if bool(call.context) != bool(calls[0].context):
            call.fail(("agent_context",), f"every request must have one, or none; {calls[0].place} differs from this")


def _agent_edges(calls: Sequence[_Call], tools: _Tools, notes: list[str]) -> list[list[Edge]]:
    """Work out what each call waits for. `calls` are in order of start, and all have a context."""
    sessions: _Sessions = defaultdict(list)
    for call in calls:
        assert call.context is not None
        sessions[call.context.session_id].append(call)
    waits: list[_Wait] = [(a, b, "completion") for turns in sessions.values() for a, b in pairwise(turns)]
    waits += _spawns_and_joins(sessions, _tool_links(calls, tools), notes)
    edges: list[list[Edge]] = [[] for _ in calls]
    overlaps = 0
    for cause, call, trigger in waits:
        # Times are in whole ms, so one ms of overlap may be rounding.
        ended = trigger == "completion" and call.start_ms >= cause.end_ms - 1
        overlaps += trigger == "completion" and not ended
        if ended:
            edges[call.request.index].append((cause.request.id, float(max(call.start_ms - cause.end_ms, 0)), trigger))
        elif call.start_ms >= cause.start_ms:
            edges[call.request.index].append((cause.request.id, float(call.start_ms - cause.start_ms), "dispatch"))
    if overlaps:
        notes.append(f"{counted(overlaps, 'request')} overlapped an earlier one, and will not wait for its end")
    return edges


def _tool_links(calls: Sequence[_Call], tools: _Tools) -> dict[str, tuple[_Call, _Call | None]]:
    """Map each child session to the request that spawns it and the one that joins it."""
    by_id = {call.request.id: call for call in calls}
    ends = {}
    for tool, document, at in tools:
        for key in ("source_request_id", "consumer_request_id"):
            if (name := getattr(tool, key)) and name not in by_id:
                raise InputError(document.problem((*at, key), f"no request has the id {shown(name)}"))
        if tool.child_session_id:
            ends[tool.child_session_id] = by_id[tool.source_request_id], by_id.get(tool.consumer_request_id or "")
    return ends


def _spawns_and_joins(
    sessions: _Sessions, named: dict[str, tuple[_Call, _Call | None]], notes: list[str]
) -> Iterator[_Wait]:
    orphans = 0
    for name, turns in sessions.items():
        parent = _parent_of(turns)
        if parent is None:
            continue
        if parent not in sessions:
            orphans += 1
            continue
        first, last = turns[0], max(reversed(turns), key=attrgetter("end_ms"))
        spawner: _Call | None
        if name in named:
            spawner, joiner = named[name]
        else:
            parents = sessions[parent]
            before = bisect_right(parents, first.start_ms, key=_START)
            after = bisect_left(parents, last.end_ms, key=_START)
            spawner, joiner = parents[before - 1] if before else None, parents[after] if after < len(parents) else None
        if spawner:
            yield spawner, first, "dispatch"
        if joiner:
            yield last, joiner, "completion"
    if orphans:
        notes.append(f"{counted(orphans, 'session')} whose parent is not in the trace, started as recorded")


def _parent_of(turns: Sequence[_Call]) -> str | None:
    parent = None
    for call in turns:
        if call.context and (given := call.context.parent_session_id):
            if parent not in (None, given):
                call.fail(("agent_context", "parent_session_id"), f"is {shown(given)}, but was {shown(parent)} before")
            parent = given
    return parent


READER = Reader(_read, _recognises)
