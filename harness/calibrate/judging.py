"""How far predicted latencies are from recorded ones."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from harness.workload.measured import Measured

Measure = Callable[[Measured], float | None]


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else end - start


def _tpot(request: Measured) -> float | None:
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


class Judgement(NamedTuple):
    requests: int
    latencies: dict[str, Error]
    phases: dict[str, Error]
    """The finest split of the end-to-end time that the recording allows."""


def judge(recorded: Sequence[Measured], predicted: Mapping[str, Measured]) -> Judgement:
    def errors(measures: Mapping[str, Measure], requests: Sequence[Measured]) -> dict[str, Error]:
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
    return Judgement(len(recorded), errors(_LATENCIES, recorded), phases)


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
