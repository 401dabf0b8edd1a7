"""A scenario as a job for Dynamo: a trace, and the way back from Dynamo's rows to our requests.

Dynamo's trace replay lacks two things, and extra rows supply them without touching the result:

- It shifts the first arrival to 0. *Anchor* rows at 0, too large to be taken and one for each turn of the round robin,
  keep a later start where it is.
- In an open loop its rows name no request unless some session has two turns. So such a session is added, never due.
"""

import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from harness.errors import UnsupportedError
from harness.spec.replay import KvRouterPlacement, ReplaySpec
from harness.targets.dynamo.arguments import cluster_arguments
from harness.targets.dynamo.quirks import Quirks
from harness.targets.dynamo.replay.client import Job, Outcome, Row
from harness.targets.dynamo.replay.timestamps import encode_times
from harness.util.integers import cdiv
from harness.workload.request import Request, Scenario


def places_in_sessions(scenario: Scenario) -> list[tuple[Request, int]]:
    """Return, for each request, the first turn of its session and its own number there."""
    places: list[tuple[Request, int]] = []
    for request in scenario.requests:
        first, number = places[request.follows.turn] if request.follows else (request, -1)
        places.append((first, number + 1))
        if request.arrival_ms > first.arrival_ms and not scenario.spec.max_in_flight:
            raise UnsupportedError(
                f"the turn {request.id!r} has an arrival time of its own, which Dynamo's turns cannot"
            )
    return places


def trace_format(scenario: Scenario) -> str:
    name = _format_of(scenario)
    if name != "mooncake" and scenario.spec.adapters.scaling.provider != "none":
        raise UnsupportedError(f"Dynamo cannot scale a workload of the kind {name}")
    return name


def _format_of(scenario: Scenario) -> str:
    if scenario.is_graph:
        if min(request.arrival_ms for request in scenario.requests):
            raise UnsupportedError("Dynamo would move the graph to time 0; give some request an arrival time of 0")
        return "agentic_mooncake"
    extends = {request.follows.extends_prompt for request in scenario.requests if request.follows}
    if len(extends) > 1:
        raise UnsupportedError("in Dynamo either every later turn extends the prompt, or none does")
    return "mooncake-delta" if True in extends else "mooncake"


def graph_header(block_size: int) -> str:
    header = {"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": block_size, "hash_id_scope": "local"}
    return json.dumps(header | {"source": {"format": "replay-harness", "digest": "none"}}) + "\n"


def graph_keys(request: Request, requests: Sequence[Request], stamps: dict[float, str]) -> str:
    """Write the keys that place a row in its graph. Times are spliced in as text, to keep their digits."""
    dependencies = []
    for other, delay_ms, trigger in request.dependencies:
        named = {"request_id": requests[other].id, "trigger": trigger, "relation": "spawn"}
        dependencies.append(f'{{"delay_ms":{stamps[delay_ms]},{members(named)}}}')
    names = members({"request_id": request.id, "play_id": request.play_id, "model": "model"})
    return f'{names},"not_before_ms":{stamps[request.arrival_ms]},"dependencies":[{",".join(dependencies)}]'


def members(row: dict[str, Any]) -> str:
    """Write a JSON object without its braces."""
    return json.dumps(row, separators=(",", ":"))[1:-1]


_TRACE = "trace.jsonl"
_END_OF_TIME_MS = 1e200
_NEVER_DUE = '{"timestamp":1e300,"session_id":"never","input_length":1,"output_length":0,"hash_ids":[0]}\n'
_MAX_ANCHOR_TOKENS = 2**26
_LENGTH_ONLY_STRIDE = 1_000_003
_ROUTER_KEYS = ("priority", "strict_priority", "policy_class")


class Translation:
    """One scenario in Dynamo's terms."""

    def __init__(self, scenario: Scenario, quirks: Quirks) -> None:
        spec = self._spec = scenario.spec
        self._scenario, self._places = scenario, places_in_sessions(scenario)
        self._closed_loop, self._has_waits = spec.max_in_flight is not None, scenario.is_graph or scenario.has_turns
        self.requests = sorted(scenario.requests, key=self._file_order)
        """In order of release, unless some wait for others."""
        _refuse_what_a_trace_lacks(spec, self.requests)
        format_name = trace_format(scenario)
        starts_late = not self._closed_loop and all(first.arrival_ms for first, _ in self._places)
        self._anchors = _anchors(spec, quirks) if starts_late else []
        rows = self._anchors + self.requests
        prompts, block_size = _prompts(rows, scenario)
        times = [0.0] if self._closed_loop else [row.arrival_ms for row in rows]
        times += [row.follows.delay_ms for row in rows if row.follows]
        times += [dependency.delay_ms for row in rows for dependency in row.dependencies]
        encoded, speedup = encode_times(times, may_scale=not self._closed_loop)
        stamps = dict(zip(times, encoded, strict=True))
        self._lines = [graph_header(block_size)] if scenario.is_graph else []
        self._lines += [self._line(row, stamps, prompt) for row, prompt in zip(rows, prompts, strict=True)]
        self._arguments, self._files = cluster_arguments(spec, quirks)
        self._arguments |= {
            "trace_files": [_TRACE],
            "trace_format": format_name,
            "trace_block_size": block_size,
            "arrival_speedup_ratio": speedup,
            "replay_concurrency": spec.max_in_flight,
        }
        if scenario.is_graph and quirks.graphs_need_model:
            self._arguments["execution_model"] = "model"
        self.tokens = (
            sum(row.input_length for row in rows) + _history_tokens(scenario.requests),
            sum(row.output_length for row in rows),
        )
        """What Dynamo has to work through: prompt tokens and output tokens."""

    def plain_job(self) -> Job:
        """Build the job as a user of Dynamo would run it."""
        return self._job(self._lines, self._spec.max_sim_time_ms)

    def named_job(self, first: int | None = None) -> Job:
        """Build a job with rows that can be told apart. In an open loop, it also survives a dead end.

        With `first`, the spec's time limit is lifted, and only that many requests run if none waits for another.
        """
        if first is None:
            return self.job_until(self._spec.max_sim_time_ms)
        return self._named_job(self._lines[: None if self._has_waits else len(self._anchors) + first], None)

    def job_until(self, limit_ms: float | None) -> Job:
        """Build a named job under another time limit."""
        return self._named_job(self._lines, limit_ms)

    def _named_job(self, lines: list[str], limit: float | None) -> Job:
        if self._closed_loop or self._scenario.is_graph:
            return self._job(lines, limit)
        return self._job(
            [*lines, _NEVER_DUE, _NEVER_DUE], _END_OF_TIME_MS if limit is None else min(limit, _END_OF_TIME_MS)
        )

    def restore(self, outcome: Outcome) -> Outcome:
        """Give a named job's outcome the requests' own ids and labels, and remove the extra rows."""
        if outcome.failure:
            return outcome
        by_session = {(row["session_id"], row["turn_index"] or 0): row for row in outcome.rows}
        rows = [
            {"request_id": request.id} | row | {"session_id": request.session_id, "turn_index": request.turn_index}
            for request in self.requests
            if (row := by_session.get(self._session(request)))
        ]
        summary = outcome.summary | {"num_requests": outcome.summary["num_requests"] - len(self._anchors)}
        return replace(outcome, summary=summary, rows=rows)

    def rows_due(self, rows: Sequence[Row]) -> int:
        """Count the rows of a run that is not cut short, given that a failed turn ends its session."""
        failed = {row["request_id"] for row in rows if row["terminal_status"] == "failed"}
        requests, dropped = self._scenario.requests, set()
        for request in requests:
            if request.follows and (request.follows.turn in dropped or requests[request.follows.turn].id in failed):
                dropped.add(request.index)
        return len(requests) - len(dropped)

    def arrived(self, outcome: Outcome) -> list[Request]:
        """Return the requests that may have arrived before a stall."""
        if not self._has_waits:
            return self.requests[: outcome.summary.get("num_requests")]
        requests, ended = self._scenario.requests, {row["request_id"] for row in outcome.rows}
        return [r for r in self.requests if not r.follows or requests[r.follows.turn].id in ended]

    def _file_order(self, request: Request) -> tuple[float | str, int, int]:
        """Order the rows as our replay breaks ties: Dynamo breaks those of turns with starts by file order."""
        if request.play_id:
            return request.id, 0, 0
        first, number = self._places[request.index]
        return first.arrival_ms if self._closed_loop or not self._has_waits else 0.0, first.index, number

    def _session(self, request: Request) -> tuple[str, int]:
        first, number = self._places[request.index] if request.index >= 0 else (request, 0)
        return str(first.index), number

    def _line(self, request: Request, stamps: dict[float, str], tokens: dict[str, Any]) -> str:
        if request.play_id:
            when = graph_keys(request, self._scenario.requests, stamps)
        elif request.follows:
            when = f'"delay":{stamps[request.follows.delay_ms]}'
        else:
            when = f'"timestamp":{stamps[0.0 if self._closed_loop else request.arrival_ms]}'
        row = {"session_id": self._session(request)[0], "input_length": request.input_length}
        given = {key: value for key in _ROUTER_KEYS if (value := (request.metadata or {}).get(key)) is not None}
        given = {key: int(value) if isinstance(value, float) else value for key, value in given.items()}
        return f"{{{when},{members(row | {'output_length': request.output_length} | tokens | given)}}}\n"

    def _job(self, lines: Iterable[str], limit_ms: float | None) -> Job:
        return Job(self._arguments | {"max_sim_time_ms": limit_ms}, self._files | {_TRACE: "".join(lines).encode()})


def _refuse_what_a_trace_lacks(spec: ReplaySpec, requests: Sequence[Request]) -> None:
    if not requests:
        raise UnsupportedError("Dynamo refuses a trace with no requests")
    several_ranks = any(pool.role.dp_size > 1 for pool in spec.pools)
    for request in requests:
        if request.dp_rank is not None and several_ranks:
            raise UnsupportedError(f"request {request.id!r} pins a `dp_rank`, which Dynamo's traces cannot hold")


def _anchors(spec: ReplaySpec, quirks: Quirks) -> list[Request]:
    # They go to the pool that a request meets first.
    pool = spec.pools[-1 if spec.pools[0].rank.rule_set.handoff == "destination_first" else 0]
    rank, count = pool.rank, pool.workers.initial_workers * pool.role.dp_size
    if isinstance(spec.adapters.placement, KvRouterPlacement):
        count = 1  # A router has no turns, and a second anchor could enter its queue.
    length = rank.num_gpu_blocks * rank.block_tokens + 1
    length = min(length, rank.max_model_len or length)
    # Anchors leave the round robin where it began only while the number of workers stays the same.
    scales = spec.adapters.scaling.provider != "none"
    never_rejected = pool.name == "agg" and quirks.queues_oversized_prompts and length != rank.max_model_len
    if scales or never_rejected or length * count > _MAX_ANCHOR_TOKENS:
        raise UnsupportedError("Dynamo would move the first arrival to time 0; let the first request arrive at 0")
    hash_ids = [0] * cdiv(length, spec.trace_block_size)
    return [Request(-1 - n, "anchor", 0.0, length, 0, hash_ids) for n in range(count)]


def _history_tokens(requests: Sequence[Request]) -> int:
    """Count the tokens that the prompts of extending turns repeat."""
    history: dict[int, int] = {}
    for request in requests:
        if request.follows and request.follows.extends_prompt:
            before = requests[request.follows.turn]
            history[request.index] = history.get(before.index, 0) + before.input_length + before.output_length
    return sum(history.values())


def _prompts(requests: Sequence[Request], scenario: Scenario) -> tuple[list[dict[str, Any]], int]:
    """Return each request's `hash_ids` and `output_token_ids`, and the number of tokens that one id stands for."""
    by_token = any(request.input_token_ids is not None for request in requests)
    trace_block_size, hashes = scenario.spec.trace_block_size, _Numbering()
    hashes.of(scenario.hash_id_tokens())

    def symbols(request: Request) -> Iterable[Hashable]:
        if request.input_token_ids is not None:
            return request.input_token_ids
        length = request.input_length if by_token else cdiv(request.input_length, trace_block_size)
        if request.hash_ids is None and by_token:
            # The tokens that a spec gives to a prompt of which it knows only the length.
            return [(_LENGTH_ONLY_STRIDE * request.index + p) % 2**32 for p in range(length)]
        if request.hash_ids is None:
            return [("own", request.index)] * length
        numbers = hashes.of(request.hash_ids)
        return [numbers[p // trace_block_size] for p in range(length)] if by_token else numbers[:length]

    # Dynamo renumbers prompts, but not outputs. Numbered beforehand in its way, both keep their meaning.
    tokens = _Numbering()
    prompts: list[dict[str, Any]] = [{"hash_ids": tokens.of(symbols(request))} for request in requests]
    for request, prompt in zip(requests, prompts, strict=True):
        if request.output_token_ids is not None:
            prompt["output_token_ids"] = tokens.of(request.output_token_ids)
    return prompts, 1 if by_token else trace_block_size


class _Numbering:
    """Numbers things 0, 1, 2, ... in order of first appearance."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, things: Iterable[Hashable]) -> list[int]:
        numbers = self._numbers
        return [numbers.setdefault(thing, len(numbers)) for thing in things]
