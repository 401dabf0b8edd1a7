"""A recording as a scenario, and that scenario's latencies under a timing model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from math import gcd
from typing import Any

from harness.errors import InputError
from harness.report.result import Result
from harness.spec.documents import Document
from harness.spec.engine import Engine, LinearTiming, Role
from harness.targets.offline import simulate
from harness.workload.measured import Measured, Recording
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario

_SMALLEST_SHARED_RUN = 16


def scenario_of(recording: Recording, cluster: Mapping[str, Any], flags: Mapping[str, Any]) -> Scenario:
    """The recorded arrivals and lengths on `cluster`, a spec without a workload, as the flags change it."""
    requests = recording.requests
    rows: list[dict[str, Any]] = [
        {"id": r.id, "arrival_time_ms": r.arrival_ms, "input_tokens": r.input_length, "output_tokens": r.output_length}
        for r in requests
    ]
    spec = {**cluster, "requests": rows}
    if names_blocks(requests) and "trace_block_size" in cluster:
        size = cluster["trace_block_size"]
        prefixes: Iterator[Sequence[int]] | None = (r.blocks or () for r in requests)
    else:
        spec.pop("trace_block_size", None)
        size = max(gcd(*(r.reused_tokens for r in requests)), _SMALLEST_SHARED_RUN)
        prefixes = _one_prefix(requests, size) if any(r.reused_tokens for r in requests) else None
    scenario = load_scenario(Document(spec, recording.file), **flags)
    if prefixes is None:
        return scenario
    fresh, ids = count(), dict[int, int]()
    for request, prefix in zip(scenario.requests, prefixes, strict=True):
        needed = -(-request.input_length // size)
        shared = [ids.setdefault(name, next(fresh)) for name in prefix[:needed]]
        request.hash_ids = [*shared, *islice(fresh, needed - len(shared))]
    return replace(scenario, spec=scenario.spec.model_copy(update={"trace_block_size": size}))


def names_blocks(requests: Sequence[Measured]) -> bool:
    return all(request.blocks is not None for request in requests)


def _one_prefix(requests: Sequence[Measured], size: int) -> Iterator[Sequence[int]]:
    """Where only the amount of reuse is known, all take it from one prefix, which the first request begins."""
    yield range(requests[0].input_length // size)
    yield from (range(request.reused_tokens // size) for request in requests[1:])


def predict(scenario: Scenario, model: LinearTiming) -> tuple[Result, dict[str, Measured]]:
    """Replay with the model in every pool."""

    def timed(role: Role) -> Any:
        return role.model_copy(update={"rank": role.rank.model_copy(update={"timing_model": model})})

    engine = scenario.spec.engine or Engine()
    sides = {side: timed(role) for side in ("prefill", "decode") if (role := getattr(engine, side))}
    spec = scenario.spec.model_copy(update={"engine": timed(engine).model_copy(update=sides)})
    result = simulate(replace(scenario, spec=spec))
    predicted = {}
    for record in result.records:
        request, first, last = record.request, record.first_token_ms, record.last_token_ms
        if first is None or last is None or record.output_length < request.output_length:
            why = record.reason or f"it ends after {record.output_length:,} of {request.output_length:,} tokens"
            raise InputError(
                f"the recording completed request {request.id!r}, but these engine settings cannot: {why}. "
                "Give the server's own with --extra-engine-args"
            )
        e2e, ttft, queue = (time - record.arrival_ms for time in (last, first, record.admissions[0][1]))
        predicted[request.id] = Measured(
            request.id, record.arrival_ms, request.input_length, request.output_length, e2e, ttft, queue
        )
    return result, predicted
