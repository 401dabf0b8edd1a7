"""Loading a case, and expanding it over its axes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from harness.errors import InputError, Problem
from harness.spec.case import Case, Expectation
from harness.spec.documents import Document, locate, read_document, validate
from harness.spec.engine import EngineType, TimingMode
from harness.spec.replay import Disaggregated
from harness.testing import layout
from harness.testing.case_rules import applies, located_expectations, mistakes
from harness.workload.cases import in_every_pool
from harness.workload.request import Scenario
from harness.workload.scenario import load_with_flags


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
