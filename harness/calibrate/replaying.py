"""A recording as a scenario, and that scenario's latencies under a timing model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

from harness.errors import InputError
from harness.report.result import Result
from harness.spec.documents import Document
from harness.spec.engine import Engine, LinearTiming, Role
from harness.targets.offline import simulate
from harness.workload.measured import Measured, Recording
from harness.workload.recorded_reuse import reuse_in_words, share_prefixes
from harness.workload.request import Follows, Scenario
from harness.workload.scenario import load_scenario

_ONE_WORKER: dict[str, Any] = {"topology": {"kind": "aggregated", "workers": {"initial_workers": 1}}}


def scenario_of(recording: Recording, waits: Sequence[Follows | None], flags: Mapping[str, Any]) -> Scenario:
    """All that the recording served, on its own cluster as the flags change it. The origin says what is shared."""
    served, cluster = recording.served, dict(recording.cluster or _ONE_WORKER)
    size = cluster.pop("trace_block_size", None)
    rows = [
        {"id": r.id, "arrival_time_ms": r.arrival_ms, "input_tokens": r.input_length, "output_tokens": r.output_length}
        for r in served
    ]
    scenario = load_scenario(Document({**cluster, "requests": rows}, recording.file), **flags)
    for request, wait in zip(scenario.requests, waits, strict=True):
        if wait:
            request.follows, request.arrival_ms = wait, 0.0
    if size and all(request.blocks is not None for request in served):
        fresh, ids, origin = count(), dict[int, int](), None
        for request, measured in zip(scenario.requests, served, strict=True):
            needed = -(-request.input_length // size)
            shared = [ids.setdefault(name, next(fresh)) for name in (measured.blocks or ())[:needed]]
            request.hash_ids = [*shared, *islice(fresh, needed - len(shared))]
    elif any(request.reused_tokens for request in served):
        size, unexplained = share_prefixes(scenario.requests, served)
        origin = reuse_in_words(unexplained)
    else:
        return scenario
    return replace(scenario, spec=scenario.spec.model_copy(update={"trace_block_size": size}), origin=origin)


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
