"""`weka`: the coding agents' traces of [kv-cache-tester](https://github.com/callanjfox/kv-cache-tester).

A file or a line holds a conversation (`harness replay traces/*.json`). All start at 0, so there is no time window.

- A request waits for its agent's previous one, and then for its `think_time`, or else for the recorded gap that
  `api_time` gives. With neither it arrives no earlier than its `t`. Unlike the tester, we cap no wait and add no warm
  prefix.
- A sub-agent starts after its parent's preceding request, and the parent's next waits for it, unless it is
  `async_launched`. With sub-agents the workload is a graph; without, it is sessions.
- `hash_ids` cover whole blocks, and the rest of a prompt is its own. They are compared within an agent, within a
  conversation if `hash_id_scope` is `local`, and across all if it is `global`.
- Requests are named `<id>/<n>` and `<id>/sub_<k>/<n>`.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.base import Name, OpenModel, Positive, Tokens
from harness.spec.loading.documents import Document, validate
from harness.spec.messages import FieldPath, shown
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.util.formatting import counted
from harness.util.integers import cdiv
from harness.workload.formats.base import EMPTY, Reader, TraceFile, Workload, speedup_of
from harness.workload.formats.measured import Seconds
from harness.workload.parsing.json_rows import documents
from harness.workload.request import Dependency, Follows, Request


class _Call(OpenModel):
    t: Seconds
    input_length: Tokens = Field(alias="in")
    output_length: Tokens = Field(alias="out")
    hash_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    """One for each full block."""
    api_time: float | None = None
    think_time: float | None = None
    """The wait before this call."""


class _SubAgent(OpenModel):
    t: Seconds
    status: str | None = None
    requests: list[dict[str, Any]]


class _Conversation(OpenModel):
    id: Name
    block_size: Positive = 64
    hash_id_scope: Literal["per_context", "local", "global"] = "per_context"
    """Whose ids can be compared: one agent's, one conversation's, or all."""
    requests: list[dict[str, Any]]


class _Sent(NamedTuple):
    """A request, and its recorded start and end in the conversation's seconds."""

    request: int
    start: float
    end: float | None


class _Graph:
    """The requests of all conversations so far."""

    def __init__(self, speedup: float) -> None:
        self.workload = Workload([], times="in s, each conversation from 0")
        self.sub_agents = 0
        self._ms = 1000 / speedup
        self._fresh = count()
        self._shared_ids = self._id_space()
        self._names: set[str] = set()

    def _id_space(self) -> Mapping[int, int]:
        return defaultdict(self._fresh.__next__)

    def add(self, document: Document) -> None:
        self._document = document
        conversation = self._conversation = validate(_Conversation, document)
        if conversation.id in self._names:
            raise InputError(document.problem(("id",), f"another conversation is {shown(conversation.id)} too"))
        if self.workload.block_size not in (None, conversation.block_size):
            raise InputError(document.problem(("block_size",), f"must be {self.workload.block_size}, as in the others"))
        self._names.add(conversation.id)
        self.workload.block_size = conversation.block_size
        ids = self._shared_ids if conversation.hash_id_scope == "global" else self._id_space()
        self._agent(conversation.id, conversation.requests, (), ids, None, 0.0)

    def _agent(
        self,
        name: str,
        entries: Sequence[Mapping[str, Any]],
        at: FieldPath,
        ids: Mapping[int, int],
        before: _Sent | None,
        spawned: float,
    ) -> list[int]:
        """Add an agent's requests, and return those that must end for it to be done."""
        turns, children = count(), count(1)
        awaited: list[int] = []
        last, offset = None, None
        for position, entry in enumerate(entries):
            place = (*at, "requests", position)
            step = validate(_SubAgent if entry.get("type") == "subagent" else _Call, self._document, place)
            assert isinstance(step, _SubAgent | _Call)
            if offset is None:
                # A sub-agent's times count from its spawn, but in later captures from the conversation's start.
                offset = spawned if step.t < spawned else 0.0
            start = offset + step.t
            if isinstance(step, _SubAgent):
                self.sub_agents += 1
                own_ids = self._id_space() if self._conversation.hash_id_scope == "per_context" else ids
                ends = self._agent(f"{name}/sub_{next(children)}", step.requests, place, own_ids, last or before, start)
                awaited += [] if step.status == "async_launched" else ends
            elif step.input_length:
                request = self._request(step, name, next(turns), ids)
                # A sub-agent's first call has no call of its own to have thought after.
                self._wait(request, last or before, start, step.think_time if last else None, awaited)
                last = _Sent(request.index, start, None if step.api_time is None else start + step.api_time)
                awaited = []
            else:
                self.workload.left_out[EMPTY] += 1
        return [last.request, *awaited] if last else awaited

    def _request(self, call: _Call, agent: str, turn: int, ids: Mapping[int, int]) -> Request:
        requests, size = self.workload.requests, self._conversation.block_size
        needed = cdiv(call.input_length, size)
        own = array("Q", map(ids.__getitem__, (call.hash_ids or ())[:needed]))
        own.extend(islice(self._fresh, needed - len(own)))
        # The tester asks for at least one token.
        request = Request(len(requests), f"{agent}/{turn}", 0.0, call.input_length, max(call.output_length, 1), own)
        request.session_id, request.turn_index, request.play_id = agent, turn, self._conversation.id
        requests.append(request)
        return request

    def _wait(self, request: Request, before: _Sent | None, start: float, think: float | None, ends: list[int]) -> None:
        if think is None and before and before.end is not None:
            think = start - before.end
        if think is None:
            request.arrival_ms = start * self._ms
        own = [Dependency(before.request, max(think or 0.0, 0.0) * self._ms)] if before else []
        request.dependencies = (*own, *(Dependency(end, 0.0) for end in ends))


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    if trace.has_window:
        raise UnsupportedError(Problem("every conversation starts at 0, so there is no time window", files[0].name))
    graph = _Graph(speedup_of(spec))
    workload = graph.workload
    for document in _conversations(files):
        if trace.max_requests and len(workload.requests) >= trace.max_requests:
            workload.notes.append("later conversations not read")
            break
        graph.add(document)
    if not workload.requests:
        raise files[0].empty()
    first = min(request.arrival_ms for request in workload.requests if not request.dependencies)
    for request in workload.requests:
        request.arrival_ms = max(request.arrival_ms - first, 0.0)
    if graph.sub_agents:
        workload.notes.append(counted(graph.sub_agents, "sub-agent"))
    else:
        _as_sessions(workload.requests)
    return workload


def _conversations(files: Sequence[TraceFile]) -> Iterator[Document]:
    return (document for file in files for _, document in documents(file))


def _as_sessions(requests: Sequence[Request]) -> None:
    """Turn a graph of chains into sessions, which also run in a closed loop and on disaggregated workers."""
    for request in requests:
        request.follows = next((Follows(turn, delay_ms) for turn, delay_ms, _ in request.dependencies), None)
        request.play_id, request.dependencies = None, ()


def _recognises(row: Mapping[str, Any], _file: TraceFile) -> bool:
    calls = row.get("requests")
    return isinstance(calls, list) and any(isinstance(call, dict) and "t" in call for call in calls)


READER = Reader(_read, _recognises, applies_window=True)
