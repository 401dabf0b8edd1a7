"""Least squares over repeated replays. Nothing here is given a held-out request's times."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from harness.errors import InputError
from harness.replayer.run import simulate
from harness.report.result import Result
from harness.spec.engine import Engine, Role, RooflineTiming
from harness.spec.loading.documents import Document
from harness.tools.calibrate.terms import ATTENTION, SHARES, TERMS, USUAL_ATTENTION, Terms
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


def predict(scenario: Scenario, model: RooflineTiming) -> tuple[Result, dict[str, RecordedRequest]]:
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


_PREFILL_FLOOR = 2
"""In mean prefills. Long outputs would otherwise leave the prefill no weight."""
_INDEPENDENT_ERRORS = 30
"""Requests that share passes err together, so more of them are not that much more evidence."""
_FEW_REQUESTS = 50
"""Their errors are rougher, and their trials cheaper, so the search goes on for longer."""
_LEAST_NOISE = 0.005
_NEGLIGIBLE_SHARE = 0.02
_MOST_PACE = 0.02
_MOST_TILT = 0.08
_NO_CHANCE = 1e-4
"""A fit whose typical error is below this is exact, and what is left are freaks."""
_FREAK = 0.1


class Fit(NamedTuple):
    model: RooflineTiming
    unidentified: list[str]


class _Errors:
    """How far a replay is from the requests that the fit may see."""

    def __init__(self, scenario: Scenario, seen: Sequence[RecordedRequest], terms: Terms) -> None:
        self._scenario, self._seen, self._terms = scenario, seen, terms
        self._has_first = np.array([request.ttft_ms is not None for request in seen])
        self._has_admission = self._has_first & [request.queue_ms is not None for request in seen]
        self._decodes = self._has_first & [request.output_length > 1 for request in seen]
        recorded = self._phases(seen)
        # Without a floor, short phases, whose times are mostly chance, would outweigh the rest.
        floors = [float(np.mean(recorded[-1])) + 1e-6] * len(recorded)
        if len(recorded[0]):
            prefill = _PREFILL_FLOOR * float(np.mean(recorded[0])) + 1e-6
            floors[0] = prefill if self._has_admission.any() else min(prefill, floors[0])
        self._floors = np.repeat(floors, [len(phase) for phase in recorded])
        self._recorded = np.log(np.concatenate(recorded) + self._floors)
        self._known: dict[RooflineTiming, Floats] = {}

    def _phases(self, requests: Iterable[RecordedRequest]) -> list["Floats"]:
        """The first is the prefill, with the queueing if the recording cannot part them."""
        queue, ttft, e2e = np.array([(r.queue_ms or 0.0, r.ttft_ms or 0.0, r.e2e_ms) for r in requests]).T
        prefill = [np.maximum(ttft - queue, 0)[self._has_admission]] if self._has_admission.any() else []
        # A preemption moves time from one phase to another, and leaves their sum nearly as it was.
        return [*prefill, ttft[self._has_first], (e2e - ttft)[self._decodes], e2e]

    def __call__(self, point: "Floats") -> "Floats":
        model = self._terms.model(point)
        if model not in self._known:
            _, predicted = predict(self._scenario, model)
            phases = self._phases(predicted[request.id] for request in self._seen)
            self._known[model] = np.log(np.concatenate(phases) + self._floors) - self._recorded
        return self._known[model]

    def end_to_end(self, point: "Floats") -> "Floats":
        return self(point)[-len(self._seen) :]

    def prefill(self, point: "Floats") -> "Floats":
        """As shares of the mean prefill. Empty without admission times."""
        return self(point)[: self._has_admission.sum()] * (_PREFILL_FLOOR + 1)


def fit(scenario: Scenario, seen: Sequence[RecordedRequest], source: str) -> Fit:
    """`scenario` has all the requests that loaded the server while those `seen` were in it."""
    try:
        from harness.tools.calibrate.search import search
    except ImportError:
        raise InputError('calibrating needs SciPy: pip install "replay-harness[calibrate]"') from None
    terms = Terms(scenario.spec.pools[-1], seen, source)
    errors = _Errors(scenario, seen, terms)
    point, slopes = search(errors, terms.start, terms.pull, terms.unfitted, effort=1 + (len(seen) <= _FEW_REQUESTS))
    return Fit(terms.model(_unbiased(point, errors)), list(_unidentified(point, errors(point), slopes)))


def _unbiased(point: "Floats", errors: _Errors) -> "Floats":
    """Tilt the time of a prompt token so that the prefill errors cancel, then pace all so that the end-to-end ones do.

    The search discounts outliers, but those from preemptions lean one way, and a queue adds up any error of pace.
    """

    def moved(pace: float, tilt: float) -> "Floats":
        factors = np.ones(len(point))
        factors[:SHARES] += pace
        factors[TERMS["prefill_token_ms"]] *= 1 + tilt
        return point * factors

    def plane(part: Callable[["Floats"], "Floats"], freak: float) -> list[float]:
        biases = [np.mean(np.clip(part(moved(*trial)), -freak, freak)) for trial in trials]
        return list(np.linalg.lstsq(np.array([(1, *trial) for trial in trials]), np.array(biases), rcond=None)[0])

    if np.median(np.abs(errors.end_to_end(point))) < _NO_CHANCE:
        return point
    # A close fit must not be spoilt by the curvature between distant trials.
    most_pace = min(_MOST_PACE, 5 * float(np.mean(np.abs(errors.end_to_end(point)))))
    most_tilt = min(_MOST_TILT, float(np.mean(np.abs(prefill)))) if len(prefill := errors.prefill(point)) else 0.0
    trials = list(product(np.linspace(-most_pace, most_pace, 4), (-most_tilt, 0.0, most_tilt)))
    if not most_tilt:
        trials = [(pace, 0.0) for pace in np.linspace(-most_pace, most_pace, 9)]
    level, by_pace, by_tilt = plane(errors.end_to_end, _FREAK)
    if by_pace <= 0:
        return point
    tilt, making_up = 0.0, by_tilt / by_pace
    if most_tilt:
        own, own_by_pace, own_by_tilt = plane(errors.prefill, 1.0)
        # Where prefill is most of the work, the pace that makes up for a tilt undoes it.
        if making_up < 0.5 and (slope := own_by_tilt - own_by_pace * making_up) > 0:
            tilt = np.clip((own_by_pace * level / by_pace - own) / slope, -most_tilt, most_tilt)
    return moved(np.clip(-level / by_pace, -most_pace, most_pace) - making_up * tilt, tilt)


def _unidentified(point: "Floats", errors: "Floats", slopes: "Floats") -> Iterator[str]:
    """Find the terms that could change by half, and by enough to matter, with the others making up for it."""
    noise = max(float(np.mean(np.abs(errors))) * max(len(errors) / _INDEPENDENT_ERRORS, 1) ** 0.5, _LEAST_NOISE)
    for term, n in TERMS.items():
        if n >= len(point):
            yield term
            continue
        # What attention could make up for is in the warning about attention.
        own, others = slopes[:, n], slopes[:, [other for other in range(ATTENTION) if other != n]]
        effect = np.linalg.norm(own - others @ np.linalg.lstsq(others, own, rcond=1e-6)[0])
        if effect * max(point[n] / 2, _NEGLIGIBLE_SHARE if n < SHARES else USUAL_ATTENTION / 2) < 2 * noise:
            yield term
