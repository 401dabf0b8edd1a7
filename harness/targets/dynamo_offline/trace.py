"""A scenario as a job for Dynamo: a Mooncake trace, and the way back from Dynamo's rows to our requests.

Dynamo's trace replay lacks two things, and extra rows supply them without touching the result:

- It shifts the first arrival to 0. *Anchor* rows at 0, too large to be taken and one for each turn of the round robin,
  keep a later start where it is.
- In an open loop its rows name no request unless some session has two turns. So such a session is added, never due.
"""

import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from harness.spec.replay import ReplaySpec
from harness.targets.dynamo_offline.arguments import cluster_arguments, unsupported
from harness.targets.dynamo_offline.child import Job, Outcome
from harness.targets.dynamo_offline.timestamps import encode_times
from harness.workload.request import Request, Scenario

_TRACE = "trace.jsonl"
_END_OF_TIME_MS = 1e200
_NEVER_DUE = '{"timestamp":1e300,"session_id":"never","input_length":1,"output_length":0,"hash_ids":[0]}\n'
_MAX_ANCHOR_TOKENS = 2**26
_LENGTH_ONLY_STRIDE = 1_000_003


class Translation:
    """One scenario in Dynamo's terms."""

    def __init__(self, scenario: Scenario) -> None:
        spec = self._spec = scenario.spec
        self.requests = sorted(scenario.requests, key=lambda request: (request.arrival_ms, request.index))
        """In order of release."""
        _refuse_what_a_trace_lacks(spec, self.requests)
        self._closed_loop = spec.max_in_flight is not None
        self._anchors = [] if self._closed_loop or self.requests[0].arrival_ms == 0 else _anchors(spec)
        rows = self._anchors + self.requests
        prompts, block_size = _prompts(rows, spec.trace_block_size)
        times = [0.0 if self._closed_loop else row.arrival_ms for row in rows]
        stamps, speedup = encode_times(times)
        self._lines = [_line(*parts) for parts in zip(rows, stamps, prompts, strict=True)]
        self._arguments, self._files = cluster_arguments(spec)
        self._arguments |= {
            "trace_files": [_TRACE],
            "trace_block_size": block_size,
            "arrival_speedup_ratio": speedup,
            "replay_concurrency": spec.max_in_flight,
        }
        self.tokens = sum(row.input_length for row in rows), sum(row.output_length for row in rows)
        """What Dynamo has to work through: prompt tokens and output tokens."""

    def plain_job(self) -> Job:
        """The replay as a user of Dynamo would run it."""
        return self._job(self._lines, self._spec.max_sim_time_ms)

    def named_job(self, first: int | None = None) -> Job:
        """The same replay with rows that can be told apart. In an open loop, it also survives a dead end.

        With `first`, only that many requests run, and the spec's time limit is lifted.
        """
        if first is None:
            return self.job_until(self._spec.max_sim_time_ms)
        return self._named_job(self._lines[: len(self._anchors) + first], None)

    def job_until(self, limit_ms: float | None) -> Job:
        """A named job under another time limit."""
        return self._named_job(self._lines, limit_ms)

    def _named_job(self, lines: list[str], limit: float | None) -> Job:
        if self._closed_loop:
            return self._job(lines, limit)
        return self._job(
            [*lines, _NEVER_DUE, _NEVER_DUE], _END_OF_TIME_MS if limit is None else min(limit, _END_OF_TIME_MS)
        )

    def restore(self, outcome: Outcome) -> Outcome:
        """The outcome of a named job, with the requests' own ids and labels, and no sign of the extra rows."""
        if outcome.failure:
            return outcome
        by_session = {row["session_id"]: row for row in outcome.rows}
        rows = [
            {"request_id": request.id} | row | {"session_id": request.session_id, "turn_index": request.turn_index}
            for request in self.requests
            if (row := by_session.get(_session(request)))
        ]
        summary = outcome.summary | {"num_requests": outcome.summary["num_requests"] - len(self._anchors)}
        return replace(outcome, summary=summary, rows=rows)

    def _job(self, lines: Iterable[str], limit_ms: float | None) -> Job:
        return Job(self._arguments | {"max_sim_time_ms": limit_ms}, self._files | {_TRACE: "".join(lines).encode()})


def _refuse_what_a_trace_lacks(spec: ReplaySpec, requests: Sequence[Request]) -> None:
    if not requests:
        raise unsupported("Dynamo refuses a trace with no requests")
    several_ranks = any(pool.role.dp_size > 1 for pool in spec.pools)
    for request in requests:
        if request.input_length == 0:
            raise unsupported(f"request {request.id!r} has an empty prompt, which Dynamo's traces cannot hold")
        if request.dp_rank is not None and several_ranks:
            raise unsupported(f"request {request.id!r} pins a `dp_rank`, which Dynamo's traces cannot hold")


def _anchors(spec: ReplaySpec) -> list[Request]:
    # They go to the pool that a request meets first, which for SGLang is the last.
    pool = spec.pools[-1 if spec.pools[0].rank.backend == "sglang" else 0]
    rank, count = pool.rank, pool.workers.initial_workers * pool.role.dp_size
    length = rank.num_gpu_blocks * rank.block_tokens + 1
    length = min(length, rank.max_model_len or length)
    # Anchors leave the round robin where it began only while the number of workers stays the same.
    scales = spec.adapters.scaling.provider != "none"
    if scales or (pool.name, rank.backend) == ("agg", "sglang") or length * count > _MAX_ANCHOR_TOKENS:
        raise unsupported("Dynamo would move the first arrival to time 0; let the first request arrive at 0")
    hash_ids = [0] * -(-length // spec.trace_block_size)
    return [Request(-1 - n, "anchor", 0.0, length, 0, hash_ids) for n in range(count)]


def _session(request: Request) -> str:
    return str(request.index)


def _line(request: Request, timestamp: str, tokens: dict[str, Any]) -> str:
    row = {"session_id": _session(request), "input_length": request.input_length}
    rest = json.dumps(row | {"output_length": request.output_length} | tokens, separators=(",", ":"))
    return f'{{"timestamp":{timestamp},{rest[1:]}\n'


def _prompts(requests: Sequence[Request], trace_block_size: int) -> tuple[list[dict[str, Any]], int]:
    """Each request's `hash_ids` and `output_token_ids`, and the number of tokens that one id stands for."""
    by_token = any(request.input_token_ids is not None for request in requests)
    hashes = _Numbering()
    for request in sorted(requests, key=lambda request: (request.index < 0, request.index)):
        hashes.of(request.hash_ids or ())

    def symbols(request: Request) -> Iterable[Hashable]:
        if request.input_token_ids is not None:
            return request.input_token_ids
        length = request.input_length if by_token else -(-request.input_length // trace_block_size)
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
