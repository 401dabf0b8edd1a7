"""Least squares over repeated replays. Nothing here is given a held-out request's times."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from harness.errors import InputError
from harness.replayer.run import simulate
from harness.report.result import Result
from harness.spec.engine import Engine, LinearTiming, Role
from harness.spec.loading.documents import Document
from harness.util.integers import cdiv
from harness.workload.formats.measured import RecordedRequest, Recording
from harness.workload.formats.recorded import describe_reuse, share_prefixes
from harness.workload.request import Follows, Scenario
from harness.workload.scenario import load_scenario

if TYPE_CHECKING:
    from harness.engine.timing import Floats


# A recording as a scenario, and that scenario's latencies under a timing model.


_ONE_WORKER: dict[str, Any] = {"topology": {"kind": "aggregated", "workers": {"initial_workers": 1}}}


def scenario_of(recording: Recording, waits: Sequence[Follows | None], flags: Mapping[str, Any]) -> Scenario:
    """Build the scenario of all that the recording served, on its cluster as the flags change it."""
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
            needed = cdiv(request.input_length, size)
            shared = [ids.setdefault(name, next(fresh)) for name in (measured.blocks or ())[:needed]]
            request.hash_ids = [*shared, *islice(fresh, needed - len(shared))]
    elif any(request.reused_tokens for request in served):
        size, unexplained = share_prefixes(scenario.requests, served)
        origin = describe_reuse(unexplained)
    else:
        return scenario
    return replace(scenario, spec=scenario.spec.model_copy(update={"trace_block_size": size}), origin=origin)


def predict(scenario: Scenario, model: LinearTiming) -> tuple[Result, dict[str, RecordedRequest]]:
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
        predicted[request.id] = RecordedRequest(
            request.id, record.arrival_ms, request.input_length, request.output_length, e2e, ttft, queue
        )
    return result, predicted


TERMS = ("pass_ms", "prefill_token_ms", "decode_request_ms", "context_token_ms")

# The search is in shares: at 1, a term alone makes a typical pass as long as a recorded token took.
_START = (0.5, 0.5, 0.1, 0.2)
_PULL = (0.7, 0.0, 0.7, 0.7)
"""A cache that is always full holds the context constant, and chance would then decide how three terms share a pass."""
_INDEPENDENT_ERRORS = 30
"""Requests that share passes err together, so more of them are not that much more evidence."""
_LEAST_NOISE = 0.005
_NEGLIGIBLE_SHARE = 0.02
_SCALES = np.linspace(0.98, 1.02, 9)
_NO_CHANCE = 1e-4
"""A fit whose typical error is below this is exact, and what is left are freaks."""
_FREAK = 0.1


class Fit(NamedTuple):
    model: LinearTiming
    unidentified: list[str]


class _Errors:
    """How far a replay is from the requests that the fit may see."""

    def __init__(self, scenario: Scenario, seen: Sequence[RecordedRequest]) -> None:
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

    def end_to_end(self, shares: "Floats") -> "Floats":
        return self(shares)[-len(self._seen) :]


def _units(scenario: Scenario, seen: Sequence[RecordedRequest]) -> "Floats":
    """Return, for each term, the value that has a share of 1."""
    gaps = [(r.e2e_ms - (r.ttft_ms or 0)) / (r.output_length - 1) for r in seen if r.output_length > 1]
    token_ms = max(float(np.median(gaps or [r.e2e_ms for r in seen])), 1e-3)
    pool = scenario.spec.pools[-1]
    span_ms = max(max(r.finish_ms for r in seen), token_ms) * pool.workers.initial_workers * pool.role.dp_size
    batch = max(sum(r.output_length for r in seen) * token_ms / span_ms, 1.0)
    prompt = float(np.mean([r.input_length for r in seen]))
    context = batch * float(np.mean([r.input_length + r.output_length / 2 for r in seen]))
    units: Floats = token_ms / np.array([1.0, prompt, batch, context])
    return units


def fit(scenario: Scenario, seen: Sequence[RecordedRequest]) -> Fit:
    """`scenario` has all the requests that loaded the server while those `seen` were in it."""
    try:
        from harness.tools.calibrate.search import search
    except ImportError:
        raise InputError('calibrating needs SciPy: pip install "replay-harness[calibrate]"') from None
    errors = _Errors(scenario, seen)
    shares, slopes = search(errors, np.array(_START), np.array(_PULL))
    return Fit(errors.model(_unbiased(shares, errors)), _unidentified(shares, errors(shares), slopes))


def _unbiased(shares: "Floats", errors: _Errors) -> "Floats":
    """Scale all terms alike, so that the end-to-end errors cancel.

    The search discounts outliers, but those from preemptions lean one way, and a queue adds up any error of pace.
    """
    if np.median(np.abs(errors.end_to_end(shares))) < _NO_CHANCE:
        return shares
    biases = [np.mean(np.clip(errors.end_to_end(shares * scale), -_FREAK, _FREAK)) for scale in _SCALES]
    slope, level = np.polyfit(_SCALES, biases, 1)
    return shares * float(np.clip(-level / slope, _SCALES[0], _SCALES[-1])) if slope > 0 else shares


def _unidentified(shares: "Floats", errors: "Floats", slopes: "Floats") -> list[str]:
    """Find the terms that could change by half, and by enough to matter, with the others making up for it."""
    noise = max(float(np.mean(np.abs(errors))) * max(len(errors) / _INDEPENDENT_ERRORS, 1) ** 0.5, _LEAST_NOISE)
    loose = []
    for n, term in enumerate(TERMS):
        own, others = slopes[:, n], np.delete(slopes, n, axis=1)
        effect = np.linalg.norm(own - others @ np.linalg.lstsq(others, own, rcond=1e-6)[0])
        if effect * max(shares[n] / 2, _NEGLIGIBLE_SHARE) < 2 * noise:
            loose.append(term)
    return loose
