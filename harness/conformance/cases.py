"""Loading a case, expanding it over its axes into cells, and checking what its schema cannot state.

A cell runs under the rule set that the case names, on its `rules` axis or in its spec. If the case names none, the cell
runs under the one that its golden records, so a stored case keeps passing when the default moves. Only a cell with no
golden takes the default.

Most of the checks refuse an expectation that could never fail.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from pathlib import Path
from typing import NamedTuple

from harness.conformance import layout
from harness.conformance.expectations import REQUEST_CLAIMS, wanted_values
from harness.conformance.golden import recorded_rules
from harness.conformance.known import BUILT_IN
from harness.errors import InputError, Problem
from harness.events.log import FIELDS, WITHOUT_REQUEST
from harness.rule_sets import RULE_SETS, EngineType, Rules, has_engine_type, rows_of
from harness.spec.case import (
    AxisName,
    Case,
    EventExpectation,
    Expectation,
    OrderExpectation,
    Pattern,
    RequestExpectation,
    RunningExpectation,
)
from harness.spec.engine import TimingMode
from harness.spec.features import Feature
from harness.spec.loading.documents import Document, locate, read_document, validate
from harness.spec.messages import FieldErrors, FieldPath
from harness.spec.replay import Disaggregated
from harness.util.spelling import did_you_mean
from harness.workload.request import Scenario
from harness.workload.scenario import in_every_pool, load_with_flags


class Coordinates(NamedTuple):
    """The axis values that name a cell."""

    engine_type: EngineType
    timing_mode: TimingMode | None
    """None if the spec has no handoff."""
    rules: str | None
    """None for an engine type's first rule set, so that adding the axis to a case renames none of its cells."""

    @property
    def values(self) -> tuple[str, ...]:
        return tuple(value for value in self if value)


@dataclass(frozen=True, slots=True)
class Cell:
    """One case, with one value on each axis."""

    id: str
    """The case's name and the axis values, such as `handoff/lifecycle.vllm.full_prompt`."""
    coordinates: Coordinates
    scenario: Scenario
    expectations: Mapping[str, Expectation]
    """Those that apply to this cell, by the file and line where they stand."""
    only_for_rules: Sequence[str]
    """The places of those that a system with other rules need not meet."""
    needs: Sequence[Feature]
    description: str
    needs_virtual_clock: str | None
    golden: Path
    same_events_as: Mapping[str, Scenario]
    """The earlier cells, by id, whose events this one must repeat."""
    names_rules: bool
    """Whether the case itself chose the rule set, rather than its golden or the default."""
    document: Document

    @property
    def engine_type(self) -> EngineType:
        return self.coordinates.engine_type

    @property
    def timing_mode(self) -> TimingMode | None:
        return self.coordinates.timing_mode

    @property
    def rules(self) -> str:
        return _rule_set(self.scenario).name

    def under(self, rules: str) -> "Cell":
        """Return this cell under another rule set. Raises InputError if its spec is not valid there."""
        document, acts_as = self.document, _rule_set(self.scenario).acts_as
        if acts_as and self.timing_mode and all(acts_as != row.acts_as for row in RULE_SETS if row.name == rules):
            spec = in_every_pool(document.data["spec"], {self.engine_type: dict(acts_as)}, has_handoff=True)
            document = replace(document, data={**document.data, "spec": spec})
        return replace(self, scenario=_scenario(document, self.coordinates, rules, None))


def load_cells(path: str | os.PathLike[str]) -> list[Cell]:
    """Expand a case. Raises InputError, with file, line and field, if it is wrong in any of its cells."""
    document, case, goldens = _read(path)
    name = layout.locate(Path(path))[1]
    ids = {at: ".".join([name, *at.values]) for at in goldens}
    named = {at: at.rules or next(iter(_listed_rules(case, at.engine_type)), None) for at in goldens}
    names_rules = bool(case.axes.rules or any(pool.rank.rules for pool in case.spec.pools))
    recorded = {} if names_rules else {at: recorded_rules(golden) for at, golden in goldens.items()}
    # A new timing mode joins the rules of the case's other cells.
    of_type = {at.engine_type: rules for at, rules in recorded.items() if rules}
    scenarios = {at: _scenario(document, at, named[at], recorded.get(at) or of_type.get(at.engine_type)) for at in ids}
    if found := list(_expectation_errors(case, scenarios)):
        raise InputError(*locate(found, document))

    placed = {str(document.problem(at, "")): expectation for at, expectation in _expectations(case)}
    for_rules = {place: e for place, e in placed.items() if _is_for_rules(e, case, names_rules)}
    firsts = [_first_along(axis, goldens) for axis in case.axes.same_events]
    return [
        Cell(
            id=ids[at],
            coordinates=at,
            scenario=scenario,
            expectations={place: e for place, e in placed.items() if _applies(e, at, scenario)},
            only_for_rules=[place for place, e in for_rules.items() if _applies(e, at, scenario)],
            needs=case.needs,
            description=case.description,
            needs_virtual_clock=case.needs_virtual_clock,
            golden=goldens[at],
            same_events_as={ids[first[at]]: scenarios[first[at]] for first in firsts if at in first},
            names_rules=names_rules,
            document=document,
        )
        for at, scenario in scenarios.items()
    ]


def golden_rules(path: str | os.PathLike[str]) -> dict[EngineType, str]:
    """Return, by engine type, the rule set that a case's goldens record. Empty if the case has a `rules` axis."""
    if not os.path.isfile(path):
        return {}  # A pipe cannot be read twice, and has no goldens.
    _, case, goldens = _read(path)
    if case.axes.rules:
        return {}
    return {at.engine_type: rules for at, golden in goldens.items() if (rules := recorded_rules(golden))}


def common_warnings(cells: list[Cell]) -> list[str]:
    """Return the warnings that every cell has. A setting that is unused in one cell may be there for another."""
    return [warning for warning in cells[0].scenario.warnings if all(warning in c.scenario.warnings for c in cells)]


def orphans(folder: Path) -> list[Path]:
    """Find the goldens, ours or a target's own, that no case on disk implies, whichever cases this run selected."""
    ours = folder.with_name(layout.GOLDEN)
    goldens_of: defaultdict[str, list[Path]] = defaultdict(list)
    for path, name in layout.goldens_in(folder).items():
        # An upgrade that drops a built-in case must not fail the run.
        if folder == ours or not name.startswith(f"{BUILT_IN}/"):
            goldens_of[name].append(ours / path.relative_to(folder))
    unwanted = (path for name, goldens in goldens_of.items() for path in _unwanted(goldens, ours, name))
    return sorted(folder / path.relative_to(ours) for path in unwanted)


def _unwanted(goldens: list[Path], golden_folder: Path, name: str) -> set[Path]:
    try:
        cases = layout.cases_named(golden_folder, name)
        return set(goldens) - {golden for case in cases for golden in _read(case)[2].values()}
    except InputError:
        # A malformed case fails by itself, and will want its goldens once it is mended.
        return set()


def _read(path: str | os.PathLike[str]) -> tuple[Document, Case, dict[Coordinates, Path]]:
    """Read a case and check its axes. The mapping has the golden of each cell."""
    document = read_document(path, Case)
    case = validate(Case, document)
    golden_folder, name = layout.locate(Path(path))
    if len(twins := layout.cases_named(golden_folder, name)) > 1:
        raise InputError(Problem(f"{twins[0]} and {twins[1]} would share their goldens; rename one", os.fspath(path)))
    if found := list(_axis_errors(case)):
        raise InputError(*locate(found, document))
    return document, case, {at: golden_folder / ".".join([name, *at.values, "jsonl"]) for at in _combinations(case)}


def _engine_types(case: Case) -> list[EngineType]:
    return case.axes.engine_type or [case.spec.pools[0].rank.backend]


def _listed_rules(case: Case, engine_type: EngineType) -> list[str]:
    return [name for name in case.axes.rules or () if has_engine_type(name, engine_type)]


def _combinations(case: Case) -> list[Coordinates]:
    modes: Sequence[TimingMode | None] = [None]
    if isinstance(case.spec.topology, Disaggregated):
        modes = case.axes.timing_mode or [case.spec.pools[0].rank.kv_transfer_timing_mode]
    return [
        Coordinates(engine_type, mode, rules)
        for engine_type, mode in product(_engine_types(case), modes)
        for rules in (None, *_listed_rules(case, engine_type)[1:])
    ]


def _first_along(axis: AxisName, cells: Iterable[Coordinates]) -> dict[Coordinates, Coordinates]:
    """Map each cell to the first that differs from it only on this axis. The first ones themselves are left out."""
    firsts: dict[tuple[str | None, ...], Coordinates] = {}
    pairs = ((at, firsts.setdefault(tuple((at._asdict() | {axis: None}).values()), at)) for at in cells)
    return {at: first for at, first in pairs if at != first}


def _scenario(document: Document, at: Coordinates, rules: str | None, default_rules: str | None) -> Scenario:
    """Load one cell. The axes are set in the document, so that validation sees them and names the right lines."""
    axes = document.data.get("axes", {})
    settings: dict[str, str] = {"backend": at.engine_type} if axes.get("engine_type") else {}
    if at.timing_mode and axes.get("timing_mode"):
        settings["kv_transfer_timing_mode"] = at.timing_mode
    if rules:
        settings["rules"] = rules
    spec = in_every_pool(document.data["spec"], settings, bool(at.timing_mode))
    data = {**document.data, "spec": spec | {"capture": {"tokens": True, "blocks": True}}}
    defaults = {at.engine_type: default_rules} if default_rules else None
    return load_with_flags(replace(document, data=data), {}, at=("spec",), default_rules=defaults)


def _rule_set(scenario: Scenario) -> Rules:
    return scenario.spec.pools[0].rank.rule_set


def _expectations(case: Case) -> Iterator[tuple[FieldPath, Expectation]]:
    for section, expectations in case.expect:
        for position, expectation in enumerate(expectations):
            yield ("expect", section, position), expectation


def _applies(expectation: Expectation, at: Coordinates, scenario: Scenario) -> bool:
    values = at._replace(rules=_rule_set(scenario).name)._asdict()
    return all(wanted in (None, values[axis]) for axis, wanted in expectation.only)


def _is_for_rules(expectation: Expectation, case: Case, names_rules: bool) -> bool:
    if stated := expectation.holds_for or case.holds_for:
        return stated == "rules"
    exact = any(getattr(expectation, key, None) for key in ("at_ms", "reason_contains"))
    return names_rules or exact or bool(expectation.only.rules or expectation.only.engine_type)


def _axis_errors(case: Case) -> FieldErrors:
    axes = case.axes
    for axis, values in axes:
        if values and len(set(values)) < len(values):
            yield ("axes", axis), "has a value twice"
    if axes.timing_mode and case.spec.topology.kind != "disaggregated":
        yield ("axes", "timing_mode"), "needs a disaggregated topology"
    for position, name in enumerate(axes.rules or ()):
        try:
            if not any(row.engine_type in _engine_types(case) for row in rows_of(name)):
                yield ("axes", "rules", position), f"{name} has no {' or '.join(_engine_types(case))} engine"
        except LookupError as error:
            yield ("axes", "rules", position), str(error)
    for engine_type in axes.engine_type or ():
        if axes.rules and not _listed_rules(case, engine_type):
            yield ("axes", "rules"), f"none of these has a {engine_type} engine; add one that has"
    for position, axis in enumerate(axes.same_events):
        if not _first_along(axis, _combinations(case)):
            yield ("axes", "same_events", position), f"no two cells differ only in {axis}; give that axis more values"


def _expectation_errors(case: Case, scenarios: Mapping[Coordinates, Scenario]) -> FieldErrors:
    # The axes change neither the requests nor the pools.
    scenario = next(iter(scenarios.values()))
    expectations = list(_expectations(case))
    for at, expectation in expectations:
        yield from _in_expectation(at, expectation, scenario)
        if not any(_applies(expectation, *cell) for cell in scenarios.items()):
            yield (*at, "only"), "matches no combination of the axes"
    if not expectations:
        yield ("expect",), "a case needs at least one expectation"
        return
    for cell, scenario in scenarios.items():
        if not any(_applies(expectation, cell, scenario) for _, expectation in expectations):
            yield ("expect",), f"no expectation applies to {' with '.join(cell.values)}"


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
    elif isinstance(expectation, RunningExpectation):
        can_fail = (expectation.at_least or 0) > 1 or (expectation.at_most or inf) < len(scenario.requests)
        if not (can_fail or expectation.tokens_at_most):
            yield (
                at,
                "expects nothing; give `tokens_at_most`, `at_least` above 1, or `at_most` below the number of requests",
            )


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
