"""`llmservingsim`: the workloads and recorded runs of [LLMServingSim](https://github.com/casys-kaist/LLMServingSim).

A workload's line has `arrival_time_ns`, and either `input_toks` and `output_toks`, or a list of such `sub_requests`: a
session, whose turns wait for the `tool_duration_ns` of the one before. Prompts share what their `input_tok_ids` share,
with earlier `output_tok_ids` too.

A recorded run is the `requests.jsonl` of its `bench`. A line has `request_id`, `input_toks`, `output_toks` and the
times that vLLM kept, in seconds on one clock: `queued_ts`, `scheduled_ts`, `first_token_ts` and `last_token_ts`.
"""

from collections.abc import Sequence
from itertools import compress, pairwise
from typing import Annotated

from pydantic import Field

from harness.errors import InputError, Problem
from harness.spec.base import Name, OpenModel, Tokens, UInt32
from harness.spec.loading.documents import Document, validate
from harness.spec.replay import ReplaySpec
from harness.spec.workload import SomeTokens, Trace
from harness.workload.formats.base import OUTSIDE, Reader, TraceFile, Workload, speedup_of
from harness.workload.formats.measured import RecordedRequest, Recording, Seconds
from harness.workload.formats.recorded import read_recorded
from harness.workload.parsing.json_rows import documents, first_row
from harness.workload.request import Follows, Request
from harness.workload.window import inside_window

_TokenIds = Annotated[list[UInt32], Field(fail_fast=True)]


class _Call(OpenModel):
    input_toks: SomeTokens
    output_toks: Tokens
    input_tok_ids: _TokenIds | None = None
    output_tok_ids: _TokenIds | None = None
    tool_duration_ns: Annotated[float, Field(ge=0)] | None = None
    """The wait after this call."""


class _Line(OpenModel):
    arrival_time_ns: Annotated[float, Field(ge=0)]
    session_id: Name | None = None
    sub_requests: Annotated[list[_Call], Field(min_length=1)] | None = None


def _read_workload(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    file, speedup = files[0], speedup_of(spec)
    sessions = [_session(number, document) for number, (_, document) in enumerate(documents(file), 1)]
    if not sessions:
        raise file.empty()
    workload = Workload([], times="in ns")
    if trace.has_window:
        inside = inside_window([start for start, _ in sessions], "ns", trace, file)
        if outside := inside.count(False):
            workload.left_out[OUTSIDE] = outside
        sessions = list(compress(sessions, inside))
    first = min(start for start, _ in sessions)
    for start, turns in sessions:
        for request in turns:
            request.index = len(workload.requests)
            if request.follows:
                request.follows = Follows(request.index - 1, request.follows.delay_ms / speedup)
            else:
                request.arrival_ms = (start - first) / 1e6 / speedup
            workload.requests.append(request)
    has_ids = any(request.input_token_ids for request in workload.requests)
    workload.sharing = "prefixes shared by token ids" if has_ids else "no token ids, so no prefix reuse"
    return workload


def _session(number: int, document: Document) -> tuple[float, list[Request]]:
    """Return a line's start time and its turns, which the caller still has to index."""
    line = validate(_Line, document)
    if line.sub_requests is None:
        return line.arrival_time_ns, [_request(f"request_{number}", validate(_Call, document), document, ())]
    turns = []
    for turn, call in enumerate(line.sub_requests):
        request = _request(f"request_{number}_{turn}", call, document, ("sub_requests", turn))
        request.session_id, request.turn_index = line.session_id or f"session_{number}", turn
        if turn:
            request.follows = Follows(turn - 1, (line.sub_requests[turn - 1].tool_duration_ns or 0) / 1e6)
        turns.append(request)
    return line.arrival_time_ns, turns


def _request(name: str, call: _Call, document: Document, at: tuple[str | int, ...]) -> Request:
    for side in ("input", "output"):
        ids, length = getattr(call, f"{side}_tok_ids"), getattr(call, f"{side}_toks")
        if ids and len(ids) != length:
            message = f"has {len(ids):,} ids, but `{side}_toks` is {length:,}"
            raise InputError(document.problem((*at, f"{side}_tok_ids"), message))
    request = Request(0, name, 0.0, call.input_toks, call.output_toks)
    if call.input_tok_ids:
        request.input_token_ids, request.output_token_ids = call.input_tok_ids, call.output_tok_ids or None
    return request


_IN_ORDER = ("queued_ts", "scheduled_ts", "first_token_ts", "last_token_ts")


class _RequestStats(OpenModel):
    request_id: Name
    input_toks: Tokens
    output_toks: Tokens
    queued_ts: Seconds
    scheduled_ts: Seconds | None = None
    first_token_ts: Seconds | None
    last_token_ts: Seconds | None


def _runs(file: TraceFile) -> list[Recording]:
    """Read a recorded run, if the file is one. Requests arrive at `queued_ts`: `arrival_time` is on another clock."""
    if not _is_recording(file):
        return []
    recording = Recording(file.name, "LLMServingSim request statistics")
    for line, document in documents(file):
        row = validate(_RequestStats, document)
        # vLLM leaves a time at zero until it comes.
        if not row.last_token_ts or row.first_token_ts is None or not row.output_toks:
            recording.left_out["unfinished"] += 1
            continue
        times = [(key, time) for key in _IN_ORDER if (time := getattr(row, key)) is not None]
        for (earlier, start), (later, end) in pairwise(times):
            if end < start:
                raise InputError(document.problem((later,), f"is before `{earlier}`; all must be on one clock"))
        since = {key: (time - row.queued_ts) * 1000 for key, time in times}
        recording.add(
            RecordedRequest(
                row.request_id,
                row.queued_ts * 1000,
                row.input_toks,
                row.output_toks,
                since["last_token_ts"],
                since["first_token_ts"],
                since.get("scheduled_ts"),
                line=line,
            )
        )
    return [recording.normalized()]


def _is_recording(file: TraceFile) -> bool:
    return not first_row(file).keys().isdisjoint(_IN_ORDER)


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    if _is_recording(files[0]):
        return read_recorded(_runs, files, trace, spec)
    workload = _read_workload(files, trace, spec)
    if trace.run:
        workload.warnings.append(Problem("has no effect: this is no recorded run", files[0].name, field="trace.run"))
    return workload


READER = Reader(_read, applies_window=True, runs=_runs)
