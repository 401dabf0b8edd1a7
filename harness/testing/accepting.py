"""Applying known divergences to the failures of a cell."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.data import built_in
from harness.spec.known import Divergence, matches
from harness.testing.trial import Failure

BUILT_IN = "builtin"
"""In place of a file's name: the files that come with the package."""

Known = Mapping[str, Divergence]
"""Entries by the place where they are written."""


@dataclass(frozen=True, slots=True)
class Ruling:
    """What the entries make of one cell's failures."""

    accepted: Known
    """The entries that accept one."""
    unaccepted: Sequence[Failure]
    outdated: Known
    """The entries that list the cell and accept none."""


def built_in_files() -> list[Path]:
    return sorted((built_in("fixtures") / "known").glob("*.yaml"))


def rule_on(failures: Sequence[Failure], known: Known, target: str, cell: str) -> Ruling:
    entries = {at: e for at, e in known.items() if e.is_about(target) and (e.cells is None or e.lists(cell))}
    accepted = {at: e for at, e in entries.items() if any(e.accepts(*failure) for failure in failures)}
    return Ruling(
        accepted,
        [failure for failure in failures if not any(e.accepts(*failure) for e in accepted.values())],
        {at: e for at, e in entries.items() if e.cells and at not in accepted},
    )


def idle_patterns(known: Known, targets: Collection[str], cells: Collection[str]) -> Iterator[str]:
    for place, entry in known.items():
        if any(map(entry.is_about, targets)):
            for pattern in entry.cells or ():
                if not any(matches(cell, pattern) for cell in cells):
                    yield f"{place}: no cell matches {pattern!r}"
