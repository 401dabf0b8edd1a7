"""Known divergences, applied to generated specs. An entry that lists cells stands for the specs that are like them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, get_args

from harness.checks.compare import LEVELS
from harness.checks.verdict import Finding
from harness.data import built_in
from harness.errors import InputError
from harness.hunt.documents import document_of
from harness.hunt.judging import troubles
from harness.spec.case import is_case
from harness.spec.engine import EngineType, TimingMode
from harness.spec.known import Divergence, load_known
from harness.spec.router_rules import draws_lots
from harness.testing import layout
from harness.testing.accepting import BUILT_IN, built_in_files
from harness.testing.cells import load_cells
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario

_NOT_SEARCHED = (".*", "node_modules", "venv", "build", "dist", "__pycache__")
_DRAWS = 32
_MODES = ("", *(f".{mode}" for mode in get_args(TimingMode)))
_CELL_ENDINGS = [f".{engine_type}{mode}" for engine_type in get_args(EngineType) for mode in _MODES]


class Situation(NamedTuple):
    engine_type: str
    topology: str
    troubles: frozenset[str]

    @classmethod
    def of(cls, scenario: Scenario) -> "Situation":
        return cls(scenario.spec.pools[0].rank.backend, scenario.spec.topology.kind, troubles(scenario))

    def is_like(self, cell: "Situation") -> bool:
        if cell.troubles:
            return self.engine_type == cell.engine_type and cell.troubles <= self.troubles
        return (self.engine_type, self.topology) == (cell.engine_type, cell.topology)


@dataclass(frozen=True, slots=True)
class Skip:
    """One entry of a known-divergences file."""

    place: str
    entry: Divergence
    situations: frozenset[Situation] | None
    """Those of its cells, if it lists any."""


def load_skips(files: Sequence[str], target: str) -> tuple[Skip, ...]:
    paths = [path for name in files for path in (built_in_files() if name == BUILT_IN else [Path(name)])]
    entries = {at: entry for path in paths for at, entry in load_known(path).items() if entry.is_about(target)}
    cases = list(_cases()) if any(entry.cells for entry in entries.values()) else []
    return tuple(
        Skip(place, entry, frozenset(_situations(entry, cases)) if entry.cells else None)
        for place, entry in entries.items()
    )


def sift(findings: Sequence[Finding], scenario: Scenario, skips: Sequence[Skip]) -> tuple[list[Finding], set[str]]:
    """The findings that no entry accepts, and the places of the entries that accept one."""
    if not (findings and skips):
        return list(findings), set()
    possible = {Situation.of(drawn) for run in _and_uncut(scenario) for drawn in _with_other_lots(run)}
    apt = {
        skip.place: skip.entry
        for skip in skips
        if skip.situations is None or any(here.is_like(cell) for here in possible for cell in skip.situations)
    }
    accepting = [_accepting(finding, apt) for finding in findings]
    left = [finding for finding, places in zip(findings, accepting, strict=True) if not places]
    if any(finding.rule == "no-stall" and finding not in left for finding in findings):
        # A run that stalls may lose events from before the stall, so its differences are no news.
        left = [finding for finding in left if finding.rule not in LEVELS]
    return left, set().union(*accepting)


def _and_uncut(scenario: Scenario) -> Iterator[Scenario]:
    """A target may run on past the time limit, as `dynamo-offline` must, and meet a trouble there."""
    yield scenario
    if scenario.spec.max_sim_time_ms is not None:
        yield replace(scenario, spec=scenario.spec.model_copy(update={"max_sim_time_ms": None}))


def _with_other_lots(scenario: Scenario) -> Iterator[Scenario]:
    """The target's router may have drawn its way into a trouble that ours, with the spec's seed, misses."""
    yield scenario
    if draws_lots(scenario.spec):
        spec = document_of(scenario)
        placement = spec["adapters"]["placement"]
        for seed in range(1, _DRAWS):
            placement["config"] = placement.get("config", {}) | {"seed": seed}
            yield load_scenario(spec)


def _accepting(finding: Finding, entries: Mapping[str, Divergence]) -> set[str]:
    report = "\n".join([finding.message, *finding.context])
    return {place for place, entry in entries.items() if entry.accepts(finding.rule, report)}


def _cases() -> Iterator[Path]:
    for root in (built_in("fixtures"), Path.cwd()):
        for folder, inner, names in os.walk(root):
            inner[:] = [name for name in inner if not any(fnmatchcase(name, pattern) for pattern in _NOT_SEARCHED)]
            yield from (Path(folder, name) for name in names if is_case(name))


def _situations(entry: Divergence, cases: Sequence[Path]) -> Iterator[Situation]:
    for case in dict.fromkeys(cases):
        name = layout.locate(case)[1]
        if any(entry.lists(name + ending) for ending in _CELL_ENDINGS):
            # A malformed case is for pytest to report.
            with suppress(InputError):
                yield from (Situation.of(cell.scenario) for cell in load_cells(case) if entry.lists(cell.id))
