"""From a recording to a fitted model and its errors."""

from dataclasses import dataclass, replace
from typing import Any

from harness.calibrate.doubts import about_settings, about_terms
from harness.calibrate.fit import Fit, fit
from harness.calibrate.judging import Judgement, judge
from harness.calibrate.replaying import names_blocks, predict, scenario_of
from harness.calibrate.sources import read_recording
from harness.errors import InputError, Problem
from harness.report.result import Result
from harness.text import StrPath
from harness.workload.measured import Measured, Recording

_ONE_WORKER = {"topology": {"kind": "aggregated", "workers": {"initial_workers": 1}}}
_MOST_FITTED = 1000
"""Each trial replays them, and more would hardly sharpen four terms."""
_ENOUGH_FITTED = 20


@dataclass(frozen=True, slots=True)
class Calibration:
    recording: Recording
    fit: Fit
    cutoff_ms: float
    """The fit saw nothing later."""
    fitted: Judgement
    held_out: Judgement
    result: Result
    """The whole recording, replayed with the fitted model."""
    warnings: list[str]


def calibrate(path: StrPath, **flags: Any) -> Calibration:
    """`flags` are the engine flags of `harness replay`, with underscores."""
    recording, cluster, not_replayed = read_recording(path)
    seen, held_out = _halves(recording)
    scenario = scenario_of(recording, cluster or _ONE_WORKER, flags)
    cutoff = seen[-1].finish_ms
    # Later arrivals are left out as well: in a closed loop they tell when later requests finished.
    found = fit(replace(scenario, requests=[r for r in scenario.requests if r.arrival_ms <= cutoff]), seen)
    result, predicted = predict(scenario, found.model)
    halves = judge(seen, predicted), judge(held_out, predicted)

    warnings = [*scenario.warnings]
    if cluster is None and all(value is None for flag, value in flags.items() if flag.endswith("engine_args")):
        warnings.append(
            "the recording does not give the engine's settings, so the defaults stand in and the terms may be wrong; "
            "give max_num_seqs, max_num_batched_tokens, block_size and num_gpu_blocks with --extra-engine-args"
        )
    warnings += about_settings(scenario.spec, recording.requests, predicted, halves)
    warnings += about_terms(found.unidentified)
    if len(seen) < _ENOUGH_FITTED:
        warnings.append(f"the fit saw too few requests to trust: {len(seen)}; record {2 * _ENOUGH_FITTED} or more")
    if not_replayed:
        warnings.append(f"the recorded run had {' and '.join(not_replayed)}, which the replay leaves out")
    if any(r.reused_tokens for r in recording.requests) and not names_blocks(recording.requests):
        warnings.append("the recording says how much each prompt reused, but not of what; one prefix stands for all")
    return Calibration(recording, found, cutoff, *halves, result, warnings)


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
