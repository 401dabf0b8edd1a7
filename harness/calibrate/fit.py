"""Least squares over repeated replays. Nothing here is given a held-out request's times."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from harness.calibrate.replaying import predict
from harness.errors import InputError
from harness.spec.engine import LinearTiming
from harness.workload.measured import Measured
from harness.workload.request import Scenario

if TYPE_CHECKING:
    from harness.engine.timing import Floats

TERMS = ("pass_ms", "prefill_token_ms", "decode_request_ms", "context_token_ms")

# The search is in shares: at 1, a term alone makes a typical pass as long as a recorded token took.
_START = (0.5, 0.5, 0.1, 0.2)
_PULL = (0.7, 0.0, 0.7, 0.7)
"""A cache that is always full holds the context constant, and chance would then decide how three terms share a pass."""
_INDEPENDENT_ERRORS = 30
"""Requests that share passes err together, so more of them are not that much more evidence."""
_LEAST_NOISE = 0.005
_NEGLIGIBLE_SHARE = 0.02


class Fit(NamedTuple):
    model: LinearTiming
    unidentified: list[str]


class _Errors:
    """How far a replay is from the requests that the fit may see."""

    def __init__(self, scenario: Scenario, seen: Sequence[Measured]) -> None:
        self._scenario, self._seen = scenario, seen
        self._has_first = np.array([request.ttft_ms is not None for request in seen])
        self._decodes = np.array([request.ttft_ms is not None and request.output_length > 1 for request in seen])
        recorded = self._phases([(request.ttft_ms or 0.0, request.e2e_ms) for request in seen])
        # Without this, short phases, whose times are mostly chance, would outweigh the rest.
        self._floor = float(np.mean([request.e2e_ms for request in seen])) + 1e-6
        self._recorded = np.log(np.concatenate(recorded) + self._floor)
        self._units = _units(scenario, seen)
        self._known: dict[LinearTiming, Floats] = {}

    def _phases(self, latencies: Sequence[tuple[float, float]]) -> list["Floats"]:
        ttft, e2e = np.array(latencies).T
        # A preemption moves time from one phase to the other, and leaves their sum nearly as it was.
        return [ttft[self._has_first], (e2e - ttft)[self._decodes], e2e]

    def model(self, shares: "Floats") -> LinearTiming:
        terms = {term: float(f"{value:.6g}") for term, value in zip(TERMS, shares * self._units, strict=True)}
        return LinearTiming.model_validate({"type": "linear", **terms})

    def __call__(self, shares: "Floats") -> "Floats":
        model = self.model(shares)
        if model not in self._known:
            _, predicted = predict(self._scenario, model)
            twins = (predicted[request.id] for request in self._seen)
            phases = self._phases([(twin.ttft_ms or 0.0, twin.e2e_ms) for twin in twins])
            self._known[model] = np.log(np.concatenate(phases) + self._floor) - self._recorded
        return self._known[model]


def _units(scenario: Scenario, seen: Sequence[Measured]) -> "Floats":
    """For each term, the value that has a share of 1."""
    gaps = [(r.e2e_ms - (r.ttft_ms or 0)) / (r.output_length - 1) for r in seen if r.output_length > 1]
    token_ms = max(float(np.median(gaps or [r.e2e_ms for r in seen])), 1e-3)
    pool = scenario.spec.pools[-1]
    span_ms = max(max(r.finish_ms for r in seen), token_ms) * pool.workers.initial_workers * pool.role.dp_size
    batch = max(sum(r.output_length for r in seen) * token_ms / span_ms, 1.0)
    prompt = float(np.mean([r.input_length for r in seen]))
    context = batch * float(np.mean([r.input_length + r.output_length / 2 for r in seen]))
    units: Floats = token_ms / np.array([1.0, prompt, batch, context])
    return units


def fit(scenario: Scenario, seen: Sequence[Measured]) -> Fit:
    """`scenario` has all the requests that loaded the server while those `seen` were in it."""
    try:
        from harness.calibrate.search import search
    except ImportError:
        raise InputError('calibrating needs SciPy: pip install "replay-harness[calibrate]"') from None
    errors = _Errors(scenario, seen)
    shares, slopes = search(errors, np.array(_START), np.array(_PULL))
    return Fit(errors.model(shares), _unidentified(shares, errors(shares), slopes))


def _unidentified(shares: "Floats", errors: "Floats", slopes: "Floats") -> list[str]:
    """The terms that could change by half, and by enough to matter, with the others making up for it."""
    noise = max(float(np.mean(np.abs(errors))) * max(len(errors) / _INDEPENDENT_ERRORS, 1) ** 0.5, _LEAST_NOISE)
    loose = []
    for n, term in enumerate(TERMS):
        own, others = slopes[:, n], np.delete(slopes, n, axis=1)
        effect = np.linalg.norm(own - others @ np.linalg.lstsq(others, own, rcond=1e-6)[0])
        if effect * max(shares[n] / 2, _NEGLIGIBLE_SHARE) < 2 * noise:
            loose.append(term)
    return loose
