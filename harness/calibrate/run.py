"""From a recording to a fitted model and its errors."""

from dataclasses import dataclass, replace
from typing import Any

from harness.calibrate.doubts import about_settings, about_terms
from harness.calibrate.fit import Fit, fit
from harness.calibrate.judging import Judgement, judge
from harness.calibrate.loading import loaded
from harness.calibrate.replaying import predict, scenario_of
from harness.calibrate.sources import read_runs
from harness.errors import InputError, Problem
from harness.report.result import Result
from harness.text import StrPath
from harness.workload.measured import Measured, Recording

_MOST_FITTED = 1000
"""Each trial replays them, and more would hardly sharpen four terms."""
_ENOUGH_FITTED = 20


@dataclass(frozen=True, slots=True)
class Calibration:
    recording: Recording
    load: str
    """How its requests were sent, in words."""
    has_settings: bool
    """The file or the flags describe the engine."""
    fit: Fit
    cutoff_ms: float
    """The fit saw nothing later."""
    fitted: Judgement
    held_out: Judgement
    result: Result
    """The whole recording, replayed with the fitted model."""
    warnings: list[str]


def calibrate(
    path: StrPath, *, trace_run: int | None = None, replay_concurrency: int | None = None, **flags: Any
) -> Calibration:
    """`flags` are the engine flags of `harness replay`, with underscores."""
    recording, waits, load = loaded(read_runs(path), trace_run, replay_concurrency)
    seen, held_out = _halves(recording)
    scenario = scenario_of(recording, waits, flags)
    cutoff = seen[-1].finish_ms
    # Later arrivals are left out as well: in a closed loop they tell when later requests finished.
    arrived = sum(request.arrival_ms <= cutoff for request in recording.served)
    found = fit(replace(scenario, requests=scenario.requests[:arrived]), seen)
    result, predicted = predict(scenario, found.model)
    halves = judge(seen, predicted), judge(held_out, predicted)

    warnings = [*scenario.warnings, *about_settings(scenario.spec, recording, predicted, halves)]
    warnings += about_terms(found.unidentified)
    if len(seen) < _ENOUGH_FITTED:
        warnings.append(f"the fit saw too few requests to trust: {len(seen)}; record {2 * _ENOUGH_FITTED} or more")
    has_settings = bool(recording.cluster) or any(flags[flag] is not None for flag in flags if flag.endswith("_args"))
    return Calibration(recording, load, has_settings, found, cutoff, *halves, result, warnings)


def _halves(recording: Recording) -> tuple[list[Measured], list[Measured]]:
    """The requests to fit, in order of finish, and those that finished after the median."""
    ordered = sorted(recording.requests, key=lambda request: request.finish_ms)
    # Requests that end in one pass stay together, though rounding may have parted their times.
    median = ordered[(len(ordered) - 1) // 2].finish_ms + 1e-6 if ordered else 0.0
    later = [request for request in ordered if request.finish_ms > median]
    if not later:
        lost = "".join(f"; {count:,} {reason}" for reason, count in recording.left_out.items())
        message = f"no request finishes after the median, so none can be held out ({len(ordered):,} completed{lost})"
        raise InputError(Problem(message, recording.file))
    return ordered[: min(len(ordered) - len(later), _MOST_FITTED)], later
