"""Loading a case, and expanding it over its axes."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from harness.conformance import layout
from harness.conformance.expectations import REQUEST_CLAIMS, wanted_values
from harness.errors import InputError, Problem
from harness.events.log import FIELDS, WITHOUT_REQUEST
from harness.rule_sets import EngineType
from harness.spec.case import Case, EventExpectation, Expectation, OrderExpectation, Pattern, RequestExpectation
from harness.spec.engine import TimingMode
from harness.spec.loading.documents import Document, locate, read_document, validate
from harness.spec.messages import FieldErrors, FieldPath
from harness.spec.replay import Disaggregated
from harness.util.spelling import did_you_mean
from harness.workload.request import Scenario
from harness.workload.scenario import in_every_pool, load_with_flags

# Rules of a case that its schema cannot state. Most refuse an expectation that could never fail.


Scenarios = Mapping[tuple[EngineType, TimingMode | None], Scenario]


def located_expectations(case: Case) -> Iterator[tuple[FieldPath, Expectation]]:
    for section, expectations in case.expect:
        for position, expectation in enumerate(expectations):
            yield ("expect", section, position), expectation


def applies(expectation: Expectation, engine_type: EngineType, timing_mode: TimingMode | None) -> bool:
    return expectation.only.engine_type in (None, engine_type) and expectation.only.timing_mode in (None, timing_mode)


def mistakes(case: Case, scenarios: Scenarios) -> FieldErrors:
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


def _in_axes(case: Case) -> FieldErrors:
    for axis, values in case.axes:
        if values and len(set(values)) < len(values):
            yield ("axes", axis), "has a value twice"
    if case.axes.timing_mode and case.spec.topology.kind != "disaggregated":
        yield ("axes", "timing_mode"), "needs a disaggregated topology"


def _in_expectation(at: FieldPath, expectation: Expectation, scenario: Scenario) -> FieldErrors:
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


def _in_pattern(at: FieldPath, pattern: Pattern, scenario: Scenario) -> FieldErrors:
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


def _unknown_request(at: FieldPath, request: str, scenario: Scenario) -> FieldErrors:
    known = [r.id for r in scenario.requests]
    if request not in known:
        yield at, f"the spec has no request {request!r}{did_you_mean(request, known)}"


@dataclass(frozen=True, slots=True)
class Cell:
    """One case, with one value on each axis."""

    id: str
    """The case's name and the axis values, such as `handoff/lifecycle.vllm.full_prompt`."""
    engine_type: EngineType
    timing_mode: TimingMode | None
    """None if the spec has no handoff."""
    scenario: Scenario
    expectations: Mapping[str, Expectation]
    """Those that apply to this cell, by the file and line where they stand."""
    needs_virtual_clock: str | None
    golden: Path

    @property
    def axis_values(self) -> tuple[str, ...]:
        return _present(self.engine_type, self.timing_mode)


def load_cells(path: str | os.PathLike[str]) -> list[Cell]:
    """Raises InputError, with file, line and field, if the case is wrong in any of its cells."""
    document = read_document(path, Case)
    case = validate(Case, document)
    golden_folder, name = layout.locate(Path(path))
    if len(twins := layout.cases_named(golden_folder, name)) > 1:
        raise InputError(Problem(f"{twins[0]} and {twins[1]} would share their goldens; rename one", os.fspath(path)))

    scenarios = {values: _scenario(document, *values) for values in _combinations(case)}
    if found := list(mistakes(case, scenarios)):
        raise InputError(*locate(found, document))

    placed = {str(document.problem(at, "")): expectation for at, expectation in located_expectations(case)}
    cells = []
    for values, scenario in scenarios.items():
        cell_id = ".".join([name, *_present(*values)])
        expectations = {place: e for place, e in placed.items() if applies(e, *values)}
        golden = golden_folder / f"{cell_id}.jsonl"
        cells.append(Cell(cell_id, *values, scenario, expectations, case.needs_virtual_clock, golden))
    return cells


def common_warnings(cells: list[Cell]) -> list[str]:
    """A setting that is idle in one cell may be there for another, so only what every cell warns of counts."""
    return [warning for warning in cells[0].scenario.warnings if all(warning in c.scenario.warnings for c in cells)]


def _combinations(case: Case) -> list[tuple[EngineType, TimingMode | None]]:
    source = case.spec.pools[0].rank
    engine_types = dict.fromkeys(case.axes.engine_type or [source.backend])
    if not isinstance(case.spec.topology, Disaggregated):
        return [(engine_type, None) for engine_type in engine_types]
    return list(product(engine_types, dict.fromkeys(case.axes.timing_mode or [source.kv_transfer_timing_mode])))


def _scenario(document: Document, engine_type: EngineType, timing_mode: TimingMode | None) -> Scenario:
    """The axes are set in the document, so that the spec's rules see them and still name the right lines."""
    axes = document.data.get("axes", {})
    settings: dict[str, str] = {"backend": engine_type} if axes.get("engine_type") else {}
    if timing_mode and axes.get("timing_mode"):
        settings["kv_transfer_timing_mode"] = timing_mode
    spec = in_every_pool(document.data["spec"], settings, bool(timing_mode))
    data = {**document.data, "spec": spec | {"capture": {"tokens": True, "blocks": True}}}
    return load_with_flags(replace(document, data=data), {}, at=("spec",))


def _present(*values: str | None) -> tuple[str, ...]:
    return tuple(value for value in values if value)
