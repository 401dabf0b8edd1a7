"""`dynamo`: the request traces that Dynamo's frontend writes, one event to a line, in one file or several."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from harness.errors import InputError, Problem
from harness.spec.base import Duration, Name, OpenModel, Positive, Tokens, UInt64
from harness.spec.documents import Document, validate
from harness.spec.replay import ReplaySpec
from harness.spec.wording import FieldPath, shown
from harness.spec.workload import SomeTokens, Trace
from harness.workload.agent_edges import AgentContext, Call, ToolLink, Tools, agent_edges
from harness.workload.graph import link, name_plays
from harness.workload.json_rows import documents
from harness.workload.reading import Format, Reading, speedup_of
from harness.workload.request import Request
from harness.workload.trace_file import TraceFile


class _Kind(OpenModel):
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
    claude: ToolLink | None = None


class _Event(OpenModel):
    schema_name: Literal["dynamo.request.trace.v1"] = Field(alias="schema")
    event_time_unix_ms: UInt64
    agent_context: AgentContext | None = None


class _RequestEnd(_Event):
    request: _Request


class _ToolEnd(_Event):
    tool: _Tool | None = None


def _recognises(row: Mapping[str, Any], file: TraceFile) -> bool:
    return "hash_ids" not in row and ("event_type" in row or '"dynamo.request.trace.' in "".join(file.head))


def _read(files: Sequence[TraceFile], _trace: Trace, spec: ReplaySpec) -> Reading:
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
        edges = agent_edges(calls, tools, notes)
        link(requests, edges, speedup, lambda index, message: calls[index].fail(("agent_context",), message))
        for request in requests:
            if request.dependencies:
                request.arrival_ms = 0.0
        name_plays(requests, "dynamo-play:")
    return Reading(requests, block_size=block_size, left_out=left_out, notes=notes)


REQUEST_TRACE = Format("dynamo", _read, _recognises, ("more_paths",), keys=("event_type", "event"))


def _events(files: Sequence[TraceFile], left_out: Counter[str]) -> tuple[list[Call], Tools, int]:
    calls, tools, block_size = [], [], 0
    for document in (document for file in files for _, document in documents(file)):
        is_event = isinstance(document.data, dict)
        at: FieldPath = ("event",) if is_event and "event" in document.data else ()
        kind = validate(_Kind, document, at).event_type if is_event else None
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


def _call(event: _RequestEnd, document: Document, at: FieldPath) -> Call:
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
    call = Call(request, start, end, event.agent_context, Document(None, document.file, document.find_lines), at)
    if (needed := -(-replay.input_length // replay.trace_block_size)) > len(request.hash_ids):
        message = f"{replay.input_length:,} tokens need {needed:,} hashes, but there are {len(request.hash_ids):,}"
        call.fail(("request", "replay", "input_sequence_hashes"), message)
    return call


def _refuse_repeats_and_mixtures(calls: Sequence[Call]) -> None:
    first_use: dict[str, Call] = {}
    for call in calls:
        if (first := first_use.setdefault(call.request.id, call)) is not call:
            call.fail(("request", "request_id"), f"{shown(call.request.id)} is the id at {first.place} too")
        if bool(call.context) != bool(calls[0].context):
            call.fail(("agent_context",), f"every request must have one, or none; {calls[0].place} differs from this")
