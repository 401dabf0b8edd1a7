"""Known divergences, applied to generated specs. An entry that lists cells stands for the specs that are like them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from harness.checks.requests import grouped
from harness.checks.verdict import Finding, Verdict
from harness.conformance import layout
from harness.conformance.cases import Cell, load_cells
from harness.conformance.known import BUILT_IN, accepted_by, built_in_files
from harness.conformance.places import COMPARISONS, Place
from harness.conformance.subject import REFERENCE, under_own_rules
from harness.errors import InputError, UnsupportedError
from harness.events.log import Event, EventLog
from harness.replayer.run import offline_log
from harness.spec.case_names import is_case
from harness.spec.known import Described, Divergence, load_known
from harness.spec.validation.router import has_random_routing
from harness.testing.editing import Json
from harness.tools.hunt.documents import document_of
from harness.tools.hunt.oracle import Oracle, findings_in, first_abnormal, places_in
from harness.util.package_data import built_in
from harness.util.target_names import target_label
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario

_NOT_SEARCHED = (".*", "node_modules", "venv", "build", "dist", "__pycache__")
_DRAWS = 32


class Situation(NamedTuple):
    """A kind of input, by what the replayer meets in it."""

    engine_type: str
    topology: str
    abnormal_outcomes: frozenset[str]
    traits: frozenset[str]

    @classmethod
    def of(cls, scenario: Scenario) -> "Situation":
        spec, log = scenario.spec, offline_log(scenario.capturing(tokens=False, blocks=True))
        abnormal_outcomes = frozenset(first_abnormal(log))
        return cls(spec.pools[0].rank.backend, spec.topology.kind, abnormal_outcomes, frozenset(_traits(log)))

    def is_like(self, cell: "Situation") -> bool:
        if cell.abnormal_outcomes:
            return self.engine_type == cell.engine_type and cell.abnormal_outcomes <= self.abnormal_outcomes
        return (self.engine_type, self.topology) == (cell.engine_type, cell.topology) and cell.traits <= self.traits


def _traits(log: EventLog) -> Iterator[str]:
    steps = {"arrived": 1, "terminal": -1}
    if max(accumulate(steps.get(event["kind"], 0) for event in log.events), default=0) > 1:
        yield "overlap"
    if any(event.get("duration_ms") == 0 for event in log.events):
        yield "an instant transfer"
    stores = grouped((event for event in log.events if event["kind"] == "kv_stored"), _when_and_where)
    reservations = (event for event in log.events if event["kind"] == "destination_reserved")
    if any(store["request"] != e["request"] for e in reservations for store in stores.get(_when_and_where(e), ())):
        yield "a reservation in the instant of another request's store"
    destinations = {e["request"]: e["worker"] for e in log.events if e["kind"] == "destination_accepted"}
    releases = {
        (e["t_ms"], e["worker"], destinations.get(e["request"])) for e in log.events if e["kind"] == "source_released"
    }
    if len({release[:2] for release in releases}) < len(releases):
        yield "transfers to two workers that end together"


def _when_and_where(event: Event) -> tuple[float, str, int]:
    return event["t_ms"], event["pool"], event["worker"]


@dataclass(frozen=True, slots=True)
class KnownEntry:
    """One entry of a known-divergences file."""

    place: str
    entry: Divergence
    situations: frozenset[Situation] | None
    """Those of its cells, if it lists any."""
    specs: tuple[Json, ...] = ()
    """Those of its cells, if only a run of them can tell what it is about."""
    fields: frozenset[str | None] | None = None
    """In which the logs of those first differ."""


def load_known_entries(files: Sequence[str], target: str, python: str | None = None) -> tuple[KnownEntry, ...]:
    paths = [path for name in files for path in (built_in_files() if name == BUILT_IN else [Path(name)])]
    entries = {at: entry for path in paths for at, entry in load_known(path).items() if entry.is_about(target)}
    cases = list(_cases()) if any(entry.cells for entry in entries.values()) else []
    return tuple(_known_entry(place, entry, _cells(entry, cases, target, python)) for place, entry in entries.items())


def _known_entry(place: str, entry: Divergence, cells: Iterator[Cell]) -> KnownEntry:
    if not entry.cells:
        return KnownEntry(place, entry, None)
    scenarios = [cell.scenario for cell in cells]
    situations = frozenset(map(Situation.of, scenarios))
    if entry.findings:
        general = {"findings": _in_general(entry.findings), "consequences": _in_general(entry.consequences)}
        return KnownEntry(place, entry.model_copy(update=general), situations)
    # A stall would take all the target's time limit, and has no field.
    runs = "no-stall" not in (entry.rules or ()) and any(rule in COMPARISONS for rule in entry.rules or ())
    return KnownEntry(place, entry, situations, tuple(map(document_of, scenarios)) if runs else ())


def _in_general(described: Sequence[Described]) -> list[Described]:
    """Drop the request ids and numbers, which belong to one cell."""
    return [
        d.model_copy(update={"request": None, "value": d.value if isinstance(d.value, str) else None})
        for d in described
    ]


def narrowed(known: KnownEntry, oracle: Oracle) -> KnownEntry:
    """Restrict an entry that names only rules to the fields in which the target differs in its cells."""
    fields = set()
    for spec in known.specs:
        with suppress(InputError):
            places = _places(oracle.judge(scenario := load_scenario(spec)), scenario, oracle)
            accepted = (places[n] for n in sorted(accepted_by(known.entry, places)))
            fields.add(next((place.field for place in accepted if place.rule in COMPARISONS), None))
    return replace(known, specs=(), fields=frozenset(fields)) if known.specs else known


def filter_known(
    verdict: Verdict, scenario: Scenario, oracle: Oracle, known_entries: Sequence[KnownEntry]
) -> tuple[list[Finding], set[str]]:
    """Return the findings that no entry accepts, and the locations of the entries that accept one."""
    findings = list(findings_in(verdict))
    if not (findings and known_entries):
        return findings, set()
    stalls = any(finding.rule == "no-stall" for finding in findings)
    possible = {Situation.of(drawn) for run in _with_and_without_limit(scenario) for drawn in _with_other_seeds(run)}
    apt = [
        known
        for known in known_entries
        if known.situations is None or any(here.is_like(cell) for here in possible for cell in known.situations)
    ]
    # A request that hangs, where ours ends, stays in the way of others. And a stall may lose the router's choices.
    ended = any(not outcome.endswith("deadlock") for here in possible for outcome in here.abnormal_outcomes)
    places = _places(verdict, scenario, oracle, parted=stalls and (ended or has_random_routing(scenario.spec)))
    taken = {known.place: _accepted(known, places) for known in apt}
    explained = set[int]().union(*taken.values())
    if not explained:
        return findings, set()
    left: dict[str, Finding] = {}
    for position, place in enumerate(places):
        if position not in explained:
            left.setdefault(place.rule, place.finding())
    ours = [finding for finding in findings if finding.log == REFERENCE]
    return [*ours, *left.values()], {at for at in taken if taken[at]}


def _places(verdict: Verdict, scenario: Scenario, oracle: Oracle, *, parted: bool = False) -> list[Place]:
    """List the places that are certainly the target's fault."""
    verdict = replace(verdict, findings=[finding for finding in verdict.findings if finding.log != REFERENCE])
    places = places_in(verdict, scenario, oracle.log, target_label(oracle.comparison.target), parted=parted)
    return [place for place in places if not place.after_parting]


def _accepted(known: KnownEntry, places: Sequence[Place]) -> set[int]:
    accepted = accepted_by(known.entry, places)
    differences = sorted(n for n in accepted if places[n].rule in COMPARISONS)
    if differences and known.fields is not None and places[differences[0]].field not in known.fields:
        return accepted.difference(differences)
    return accepted


def _with_and_without_limit(scenario: Scenario) -> Iterator[Scenario]:
    """Add the run without its time limit: a target may run past it, as `dynamo-offline` must, and stall there."""
    yield scenario
    if scenario.spec.max_sim_time_ms is not None:
        yield replace(scenario, spec=scenario.spec.model_copy(update={"max_sim_time_ms": None}))


def _with_other_seeds(scenario: Scenario) -> Iterator[Scenario]:
    """Add runs with other router seeds: the target's random choices may reach a state that the spec's seed misses."""
    yield scenario
    if has_random_routing(scenario.spec):
        spec = document_of(scenario)
        placement = spec["adapters"]["placement"]
        for seed in range(1, _DRAWS):
            placement["config"] = placement.get("config", {}) | {"seed": seed}
            yield load_scenario(spec)


def _cases() -> Iterator[Path]:
    for root in (built_in("fixtures"), Path.cwd()):
        for folder, inner, names in os.walk(root):
            inner[:] = [name for name in inner if not any(fnmatchcase(name, pattern) for pattern in _NOT_SEARCHED)]
            yield from (Path(folder, name) for name in names if is_case(name))


def _cells(entry: Divergence, cases: Sequence[Path], target: str, python: str | None) -> Iterator[Cell]:
    """Yield the cells that an entry lists, as the suite runs them on this target."""
    for case in dict.fromkeys(cases):
        name = layout.locate(case)[1]
        if any(entry.lists(name + ending) for ending in layout.cell_endings()):
            listed = []
            # A malformed case is for pytest to report.
            with suppress(InputError):
                listed = [cell for cell in load_cells(case) if entry.lists(cell.id)]
            for cell in listed:
                with suppress(UnsupportedError):
                    yield under_own_rules(cell, target, python)[0]
