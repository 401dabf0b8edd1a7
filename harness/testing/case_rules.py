"""Rules of a case that its schema cannot state. Most refuse an expectation that could never fail."""

from collections.abc import Iterator, Mapping

from harness.events.kinds import FIELDS
from harness.events.schema import WITHOUT_REQUEST
from harness.spec.case import Case, EventExpectation, Expectation, OrderExpectation, Pattern, RequestExpectation
from harness.spec.engine import EngineType, TimingMode
from harness.spec.wording import Faults, FieldPath, did_you_mean
from harness.testing.expectations import REQUEST_CLAIMS, wanted_values
from harness.workload.request import Scenario

Scenarios = Mapping[tuple[EngineType, TimingMode | None], Scenario]


def located_expectations(case: Case) -> Iterator[tuple[FieldPath, Expectation]]:
    for section, expectations in case.expect:
        for position, expectation in enumerate(expectations):
            yield ("expect", section, position), expectation


def applies(expectation: Expectation, engine_type: EngineType, timing_mode: TimingMode | None) -> bool:
    return expectation.only.engine_type in (None, engine_type) and expectation.only.timing_mode in (None, timing_mode)


def mistakes(case: Case, scenarios: Scenarios) -> Faults:
    yield from _in_axes(case)
    # The axes change neither the requests nor the pools.
    scenario = next(iter(scenarios.values()))
    expectations = list(located_expectations(case))
    for at, expectation in expectations:
        yield from _in_expectation(at, expectation, scenario)
        if not any(applies(expectation, *values) for values in scenarios):
            yield (*at, "only"), "matches no combination of the axes"
    if not expectations:
        yield ("expect",), "a case needs at least one expectation"
        return
    for values in scenarios:
        if not any(applies(expectation, *values) for _, expectation in expectations):
            yield ("expect",), f"no expectation applies to {' with '.join(filter(None, values))}"


def _in_axes(case: Case) -> Faults:
    for axis, values in case.axes:
        if values and len(set(values)) < len(values):
            yield ("axes", axis), "has a value twice"
    if case.axes.timing_mode and case.spec.topology.kind != "disaggregated":
        yield ("axes", "timing_mode"), "needs a disaggregated topology"


def _in_expectation(at: FieldPath, expectation: Expectation, scenario: Scenario) -> Faults:
    if isinstance(expectation, RequestExpectation):
        yield from _unknown_request((*at, "id"), expectation.id, scenario)
        if all(getattr(expectation, claim) is None for claim in REQUEST_CLAIMS):
            yield at, f"expects nothing; give one of {', '.join(REQUEST_CLAIMS)}"
    elif isinstance(expectation, EventExpectation):
        yield from _in_pattern(at, expectation, scenario)
        if expectation.at_ms and expectation.count is not None:
            yield (*at, "count"), "give `count` or `at_ms`, not both"
    elif isinstance(expectation, OrderExpectation):
        for position, pattern in enumerate(expectation.sequence):
            yield from _in_pattern((*at, "sequence", position), pattern, scenario)


def _in_pattern(at: FieldPath, pattern: Pattern, scenario: Scenario) -> Faults:
    fields = ("kind", *(() if pattern.kind in WITHOUT_REQUEST else ("request",)), *FIELDS[pattern.kind])
    for key, value in wanted_values(pattern).items():
        if key not in fields:
            yield (*at, key), f"{pattern.kind} events have no such field; they have {', '.join(fields[1:])}"
        elif key in ("request", "holder"):
            yield from _unknown_request((*at, key), value, scenario)
    pools = [pool for pool in scenario.spec.pools if pattern.pool in (None, pool.name)]
    if not pools:
        yield (*at, "pool"), f"the spec has no {pattern.pool} pool"
    elif scenario.spec.adapters.scaling.provider == "none" and (pattern.worker or 0) >= max(
        pool.workers.initial_workers * pool.role.dp_size for pool in pools
    ):
        yield (*at, "worker"), f"the spec has no worker {pattern.worker}"


def _unknown_request(at: FieldPath, request: str, scenario: Scenario) -> Faults:
    known = [r.id for r in scenario.requests]
    if request not in known:
        yield at, f"the spec has no request {request!r}{did_you_mean(request, known)}"
