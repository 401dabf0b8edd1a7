"""Replaying one point, in a pool's process."""

import json
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.process.pool_child import files_folder
from harness.replayer.run import simulate
from harness.report.distributions import position
from harness.report.result import Result
from harness.report.summary import samples_of, summarize
from harness.report.terminal import how_read, how_timed
from harness.spec.hardware import Gpu
from harness.util.formatting import counted
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario

# What is known of a point once it has run, or has failed to.


@dataclass(frozen=True, slots=True)
class Figures:
    """Of one replay. A request is lost unless it got all its tokens."""

    gpus: int
    """The most that were paid for at once, in each pool."""
    gpu_hours: float
    requests: int
    lost_requests: int
    latencies: dict[str, float | None]
    """At the sweep's percentile. None where that falls on a lost request; absent if no request has one."""
    bounds: dict[str, float]
    """The spec's SLA, by the keys of `latencies`."""
    attainment: float | None
    """The share of all requests that kept every bound."""
    summary: dict[str, int | float | None]
    warnings: list[str]
    workload: str = ""
    """How the input was read, in words."""
    stopped_at_ms: float | None = None
    """The time limit, if it ended the run."""
    rules: str = ""
    timing: str = ""
    first_loss: str = ""
    """The first reason that a request was given for its end."""
    by_gpu: dict[str, tuple[int, float]] = field(default_factory=dict)
    """`gpus` and `gpu_hours` for each GPU that is named."""


@dataclass(slots=True)
class Row:
    """One point, with its figures or the reason why it has none."""

    settings: dict[str, Any]
    figures: Figures | None = None
    error: str | None = None
    is_invalid: bool = False
    """Whether the error is in the input."""
    fits: bool = True
    """If not, the error says why these GPUs cannot serve the model. That is an answer, and no failure."""
    warnings: list[str] = field(default_factory=list)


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
    return figures_of(simulate(scenario), job)


def figures_of(result: Result, job: Job) -> Figures:
    scenario, summary = result.scenario, summarize(result)
    served = [r for r in result.records if r.status == "completed" and r.output_length >= r.request.output_length]
    indexes = {record.request.index for record in served}
    lost = [request.output_length for request in scenario.requests if request.index not in indexes]
    ttft, tpot, e2e = samples_of(served)
    # Each with the fewest tokens that a request needs to have it.
    samples = {"ttft_ms": (ttft, 1), "tpot_ms": (tpot, 2), "e2e_ms": (e2e, 1)}
    missing = {name: sum(length >= fewest for length in lost) for name, (_, fewest) in samples.items()}
    good = summary.get("goodput_completed_requests")
    sla = scenario.spec.sla
    # A request for no token cannot break a bound on tokens. Goodput counts it only under an end-to-end bound.
    silent = sum(record.first_token_ms is None for record in served) if sla.e2e_ms is None else 0
    workers = {pool.name: pool.workers.initial_workers for pool in scenario.spec.pools}
    most = workers | {pool: fleet[0] for pool, fleet in result.fleet.items()}
    bounds = {"ttft_ms": sla.ttft_ms, "tpot_ms": sla.itl_ms, "e2e_ms": sla.e2e_ms}
    by_gpu: dict[str, tuple[int, float]] = {}
    for pool in scenario.spec.pools:
        if isinstance(gpu := pool.role.gpu, Gpu):
            count, hours = by_gpu.get(gpu.name, (0, 0.0))
            hours += result.worker_seconds[pool.name] * pool.gpus_per_worker / 3600
            by_gpu[gpu.name] = count + most[pool.name] * pool.gpus_per_worker, hours
    return Figures(
        gpus=sum(most[pool.name] * pool.gpus_per_worker for pool in scenario.spec.pools),
        gpu_hours=summary["gpu_hours"] or 0.0,
        requests=len(scenario.requests),
        lost_requests=len(lost),
        latencies={
            name: _at(job.percentile, values, missing[name])
            for name, (values, _) in samples.items()
            if values or missing[name]
        },
        bounds={name: bound for name, bound in bounds.items() if bound is not None},
        attainment=None if good is None else (good + silent) / max(len(scenario.requests), 1),
        summary={key: value for key, value in summary.items() if key not in _ABOUT_THIS_MACHINE},
        warnings=[*scenario.warnings, *result.warnings],
        workload=_workload(scenario, job),
        stopped_at_ms=scenario.spec.max_sim_time_ms if result.was_cut else None,
        rules=scenario.spec.pools[0].rank.rule_set.name,
        timing=how_timed(scenario),
        first_loss=next((record.reason for record in result.records if record.reason), ""),
        by_gpu=by_gpu,
    )


def _workload(scenario: Scenario, job: Job) -> str:
    """Describe the workload with its pace, by which a reader can tell a wrong unit of time."""
    load = counted(len(scenario.requests), "request")
    if job.max_requests == len(scenario.requests):
        load += " (--max-requests)"
    if in_flight := scenario.spec.max_in_flight:
        load += f", at most {in_flight:,} in flight"
    elif arrivals := [request.arrival_ms for request in scenario.requests]:
        load += f" that {'start' if scenario.is_graph or scenario.has_turns else 'arrive'}"
        load += f" over {(max(arrivals) - min(arrivals)) / 1000:,.3f} s"
    return "; ".join(filter(None, (load, how_read(scenario))))


def _at(percentile: float, samples: list[float], lost: int) -> float | None:
    """Take the nearest sample, as the summary does, with lost requests as the slowest. None if it is a lost one."""
    at = position(len(samples) + lost, percentile)
    return sorted(samples)[at] if at < len(samples) else None
