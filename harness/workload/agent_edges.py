"""The dependencies that a recorded agent run implies: next turns, spawned sessions and their joins."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Literal, NoReturn

from harness.errors import InputError, Problem
from harness.spec.base import Name, OpenModel
from harness.spec.documents import Document
from harness.spec.wording import FieldPath, shown
from harness.spec.workload import Trigger
from harness.words import counted
from harness.workload.graph import Edge
from harness.workload.request import Request

_START = attrgetter("start_ms")


class AgentContext(OpenModel):
    session_id: Name
    parent_session_id: Name | None = None


class ToolLink(OpenModel):
    """A tool call that says which requests spawn and join a child session."""

    source_request_id: Name
    child_session_id: Name | None = None
    consumer_request_id: Name | None = None
    execution_mode: Literal["blocking", "background"]


@dataclass(slots=True)
class Call:
    """A recorded request, and where it is written."""

    request: Request
    start_ms: int
    end_ms: int
    context: AgentContext | None
    document: Document
    at: FieldPath

    @property
    def place(self) -> str:
        return f"{self.document.file}:{self.document.line_of(())}"

    def problem(self, path: FieldPath, message: str) -> Problem:
        return self.document.problem((*self.at, *path), message)

    def fail(self, path: FieldPath, message: str) -> NoReturn:
        raise InputError(self.problem(path, message))


Tools = Sequence[tuple[ToolLink, Document, FieldPath]]
Sessions = dict[str, list[Call]]
_Arrow = tuple[Call, Call, Trigger]


def agent_edges(calls: Sequence[Call], tools: Tools, notes: list[str]) -> list[list[Edge]]:
    """What each call waits for. `calls` are in order of start, and all have a context."""
    sessions: Sessions = defaultdict(list)
    for call in calls:
        assert call.context is not None
        sessions[call.context.session_id].append(call)
    arrows: list[_Arrow] = [(a, b, "completion") for turns in sessions.values() for a, b in pairwise(turns)]
    arrows += _spawns_and_joins(sessions, _named_ends(calls, tools), notes)
    edges: list[list[Edge]] = [[] for _ in calls]
    overlaps = 0
    for cause, call, trigger in arrows:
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


def _named_ends(calls: Sequence[Call], tools: Tools) -> dict[str, tuple[Call, Call | None]]:
    """By child session: the request that spawns it, and the one that joins it."""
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
    sessions: Sessions, named: dict[str, tuple[Call, Call | None]], notes: list[str]
) -> Iterator[_Arrow]:
    orphans = 0
    for name, turns in sessions.items():
        parent = _parent_of(turns)
        if parent is None:
            continue
        if parent not in sessions:
            orphans += 1
            continue
        first, last = turns[0], max(reversed(turns), key=attrgetter("end_ms"))
        spawner: Call | None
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


def _parent_of(turns: Sequence[Call]) -> str | None:
    parent = None
    for call in turns:
        if call.context and (given := call.context.parent_session_id):
            if parent not in (None, given):
                call.fail(("agent_context", "parent_session_id"), f"is {shown(given)}, but was {shown(parent)} before")
            parent = given
    return parent
