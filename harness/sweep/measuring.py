"""Replaying one point, in a pool's process."""

import json
import math
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.executors.child import files_folder
from harness.report.result import Record, Result
from harness.report.summary import Summary, summarize
from harness.sweep.figures import Figures
from harness.targets.offline import simulate
from harness.workload.scenario import load_scenario

_ABOUT_THIS_MACHINE = ("wall_time_ms", "processed_tokens_per_s", "processed_output_tokens_per_s")


@dataclass(frozen=True, slots=True)
class Job:
    """All that decides a point's figures. It names files by their content."""

    spec: dict[str, Any]
    requests: str | None
    """The file with the requests that the spec listed."""
    max_requests: int | None
    percentile: float


def measure(job: Job) -> Figures:
    with chdir(files_folder()):
        listed = {"requests": json.loads(Path(job.requests).read_bytes())} if job.requests else {}
        scenario = load_scenario(job.spec | listed, max_requests=job.max_requests)
    return figures_of(simulate(scenario), job.percentile)


def figures_of(result: Result, percentile: float) -> Figures:
    scenario, summary = result.scenario, summarize(result)
    served = [r for r in result.records if r.status == "completed" and r.output_length >= r.request.output_length]
    requests = len(scenario.requests)
    lost = requests - len(served)
    # A request that was cut short is quick, and the summary's goodput counts it.
    whole: Summary = summarize(replace(result, records=served)) if summary["cut_short_requests"] else summary
    good = whole.get("goodput_completed_requests")
    sla = scenario.spec.sla
    # A request for no token cannot break a bound on tokens. Goodput counts it only under an end-to-end bound.
    silent = sum(record.first_token_ms is None for record in served) if sla.e2e_ms is None else 0
    workers = {pool.name: pool.workers.initial_workers for pool in scenario.spec.pools}
    most = workers | {pool: fleet[0] for pool, fleet in result.fleet.items()}
    bounds = {"ttft_ms": sla.ttft_ms, "tpot_ms": sla.itl_ms, "e2e_ms": sla.e2e_ms}
    return Figures(
        gpus=sum(most[pool.name] * pool.gpus_per_worker for pool in scenario.spec.pools),
        gpu_hours=summary["gpu_hours"] or 0.0,
        requests=requests,
        lost_requests=lost,
        latencies={name: _at(percentile, samples, lost) for name, samples in _latencies(served).items()},
        bounds={name: bound for name, bound in bounds.items() if bound is not None},
        attainment=None if good is None else (good + silent) / max(requests, 1),
        summary={key: value for key, value in summary.items() if key not in _ABOUT_THIS_MACHINE},
        warnings=[*scenario.warnings, *result.warnings],
    )


def _latencies(served: Sequence[Record]) -> dict[str, list[float]]:
    times = [
        (record.arrival_ms, record.first_token_ms, record.last_token_ms, record.output_length - 1)
        for record in served
        if record.first_token_ms is not None and record.last_token_ms is not None
    ]
    return {
        "ttft_ms": [first - arrival for arrival, first, _, _ in times],
        "tpot_ms": [(last - first) / gaps for _, first, last, gaps in times if gaps],
        "e2e_ms": [last - arrival for arrival, _, last, _ in times],
    }


def _at(percentile: float, samples: list[float], lost: int) -> float | None:
    """The nearest sample, as in the summary, but with the lost requests as the slowest. None if it is one of them."""
    if not (samples or lost):
        return 0.0
    position = math.floor((len(samples) + lost - 1) * percentile / 100 + 0.5)
    return sorted(samples)[position] if position < len(samples) else None
