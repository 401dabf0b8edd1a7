"""From a recording to a fitted model and its errors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from harness.errors import InputError, Problem
from harness.report.result import Result
from harness.spec.hardware import Gpu, ModelShape
from harness.spec.replay import ReplaySpec
from harness.spec.sizing import deployment_of
from harness.tools.calibrate.fit import Fit, fit, predict, scenario_of
from harness.tools.calibrate.recording import loaded, read_runs
from harness.util.text import StrPath
from harness.workload.formats.measured import RecordedRequest, Recording
from harness.workload.formats.recorded import peak_overlap

# How far predicted latencies are from recorded ones.


Measure = Callable[[RecordedRequest], float | None]


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else end - start


def _tpot(request: RecordedRequest) -> float | None:
    if request.ttft_ms is None or request.output_length < 2:
        return None
    return (request.e2e_ms - request.ttft_ms) / (request.output_length - 1)


_LATENCIES: dict[str, Measure] = {"ttft": lambda r: r.ttft_ms, "tpot": _tpot, "e2e": lambda r: r.e2e_ms}
_DECODE: dict[str, Measure] = {"decode": lambda r: _between(r.ttft_ms, r.e2e_ms)}
_SPLITS: tuple[dict[str, Measure], ...] = (
    {"queueing": lambda r: r.queue_ms, "prefill": lambda r: _between(r.queue_ms, r.ttft_ms), **_DECODE},
    {"queueing_and_prefill": lambda r: r.ttft_ms, **_DECODE},
)


class Error(NamedTuple):
    """Means over the requests that have the measure. A ratio is None where nothing recorded is above zero."""

    recorded_ms: float
    predicted_ms: float
    error_of_mean: float | None
    per_request_ms: float
    per_request: float | None


class Accuracy(NamedTuple):
    requests: int
    latencies: dict[str, Error]
    phases: dict[str, Error]
    """The finest split of the end-to-end time that the recording allows."""


def accuracy_of(recorded: Sequence[RecordedRequest], predicted: Mapping[str, RecordedRequest]) -> Accuracy:
    def errors(measures: Mapping[str, Measure], requests: Sequence[RecordedRequest]) -> dict[str, Error]:
        found = {}
        for name, measure in measures.items():
            both = ((measure(request), measure(predicted[request.id])) for request in requests)
            if pairs := [(real, ours) for real, ours in both if real is not None and ours is not None]:
                found[name] = _error(pairs)
        return found

    phases: dict[str, Error] = {}
    for split in _SPLITS:
        whole = [request for request in recorded if all(measure(request) is not None for measure in split.values())]
        phases = phases or errors(split, whole)
    return Accuracy(len(recorded), errors(_LATENCIES, recorded), phases)


def _error(pairs: Sequence[tuple[float, float]]) -> Error:
    recorded, predicted = (fmean(column) for column in zip(*pairs, strict=True))
    shares = [abs(ours - real) / real for real, ours in pairs if real > 0]
    return Error(
        recorded,
        predicted,
        predicted / recorded - 1 if recorded > 0 else None,
        fmean(abs(ours - real) for real, ours in pairs),
        fmean(shares) if shares else None,
    )


# Reasons not to trust a fit.


_POOR_FIT = 0.05
_SHORT_PREFILL = 0.1
_OTHER_PEAK = 1.2

_TO_IDENTIFY = {
    "pass_ms": "both small and large batches",
    "prefill_token_ms": "long and short prompts",
    "decode_request_ms": "batches of several sizes, of both short and long requests",
    "context_token_ms": "both short and long contexts",
    "attention_pair_ms": "prompts as long as those that you will replay",
}


def about_terms(unidentified: Iterable[str]) -> Iterator[str]:
    for term in unidentified:
        yield f"this run cannot identify {term}, so the value holds only for similar loads; record {_TO_IDENTIFY[term]}"


def about_settings(
    spec: ReplaySpec, recording: Recording, predicted: Mapping[str, RecordedRequest], halves: Sequence[Accuracy]
) -> Iterator[str]:
    """Raises InputError if the recording shows that the settings are not the server's."""
    pool = spec.pools[-1]
    streamed = [request for request in recording.served if request.ttft_ms is not None]
    real, ours = _most_decoding(streamed), _most_decoding(predicted[request.id] for request in streamed)
    seen, held_out = (half.latencies["e2e"].per_request or 0.0 for half in halves)
    if max(real, ours) > min(real, ours) * _OTHER_PEAK + 2:
        message = (
            f"the recording has up to {real:,} requests decoding at once, and the replay {ours:,}: max_num_seqs, "
            f"num_gpu_blocks or the number of workers looks too {'low' if real > ours else 'high'}"
        )
        if seen > _POOR_FIT:
            advice = "Give the server's own with --extra-engine-args and --num-workers"
            raise InputError(Problem(f"{message}. {advice}", recording.file))
        yield message
    if seen > _POOR_FIT:
        yield (
            f"the model is off by {seen:.1%} even on the requests that it was fitted to. Check the engine settings, "
            f"such as max_num_batched_tokens ({pool.rank.max_num_batched_tokens:,}); or no roofline fits the server"
        )
    elif held_out > _POOR_FIT:
        yield (
            f"the error grows from {seen:.1%} on the fitted requests to {held_out:.1%} on the later half: "
            "the server changed, or the load reached a limit that the engine settings have wrong"
        )


def about_prefill(spec: ReplaySpec, fitted: Accuracy) -> Iterator[str]:
    prefill = fitted.phases.get("prefill")
    if prefill and (short := -(prefill.error_of_mean or 0.0)) > _SHORT_PREFILL and not spec.pools[0].rank.is_async:
        yield (
            f"prefill is {short:.0%} too short, as when a server admits requests while the pass before still runs; "
            "fit under a real engine's rule set, with async_scheduling on"
        )


def _most_decoding(requests: Iterable[RecordedRequest]) -> int:
    return peak_overlap([(request.arrival_ms + (request.ttft_ms or 0.0), request.finish_ms) for request in requests])


_MOST_FITTED = 1000
"""Each trial replays them, and more would hardly sharpen a few terms."""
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
    fitted: Accuracy
    held_out: Accuracy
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
    found = fit(replace(scenario, requests=scenario.requests[:arrived]), seen, _source(recording, scenario.spec, flags))
    result, predicted = predict(scenario, found.model)
    halves = accuracy_of(seen, predicted), accuracy_of(held_out, predicted)

    warnings = [*scenario.warnings, *about_settings(scenario.spec, recording, predicted, halves)]
    warnings += about_prefill(scenario.spec, halves[0])
    warnings += about_terms(found.unidentified)
    if len(seen) < _ENOUGH_FITTED:
        warnings.append(f"the fit saw too few requests to trust: {len(seen)}; record {2 * _ENOUGH_FITTED} or more")
    described = (value for flag, value in flags.items() if flag.endswith("_args") or flag in ("model", "gpu"))
    has_settings = bool(recording.cluster) or any(value is not None for value in described)
    return Calibration(recording, load, has_settings, found, cutoff, *halves, result, warnings)


def _source(recording: Recording, spec: ReplaySpec, flags: Mapping[str, Any]) -> str:
    """The default model and GPU only start the search, so the result is not theirs."""
    role, file = spec.pools[-1].role, Path(recording.file).name
    if flags.get("model") and flags.get("gpu") and isinstance(role.model, ModelShape) and isinstance(role.gpu, Gpu):
        return f"{deployment_of(spec.pools[-1], role.model, role.gpu).label}, fitted to {file}"
    return f"the server recorded in {file}"


def _halves(recording: Recording) -> tuple[list[RecordedRequest], list[RecordedRequest]]:
    """Split the requests into those to fit, in order of finish, and those that finished after the median."""
    ordered = sorted(recording.requests, key=lambda request: request.finish_ms)
    # Requests that end in one pass stay together, though rounding may have parted their times.
    median = ordered[(len(ordered) - 1) // 2].finish_ms + 1e-6 if ordered else 0.0
    later = [request for request in ordered if request.finish_ms > median]
    if not later:
        lost = "".join(f"; {count:,} {reason}" for reason, count in recording.left_out.items())
        message = f"no request finishes after the median, so none can be held out ({len(ordered):,} completed{lost})"
        raise InputError(Problem(message, recording.file))
    return ordered[: min(len(ordered) - len(later), _MOST_FITTED)], later
