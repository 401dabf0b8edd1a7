"""Goldens: the normalized offline log of each cell, kept as a syrupy snapshot."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from syrupy.data import SnapshotCollection, SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from harness.errors import InputError, Problem
from harness.events.files import log_lines, parse_log, read_log
from harness.events.log import EventLog
from harness.events.normalize import normalize
from harness.files import write_atomically
from harness.testing import layout
from harness.testing.cells import load_cells
from harness.testing.golden_match import difference, narrow
from harness.text import read_text


def golden_text(log: EventLog) -> str:
    """The log without what may change while behaviour stays the same: the version, and the wording of reasons."""
    log = normalize(log)
    header = _without(log.header, "target_version")
    header["observes"] = {kind: [f for f in fields if f != "reason"] for kind, fields in header["observes"].items()}
    events = [_without(event, "reason") for event in log.events]
    return "".join(log_lines(EventLog(header, events)))


def _without(entries: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name != key}


def write_golden(golden: str, text: str) -> None:
    _refuse_special(golden)
    with write_atomically(golden) as stream:
        stream.write(text)


def _refuse_special(golden: str) -> None:
    if os.path.exists(golden) and not os.path.isfile(golden):
        raise InputError(Problem("a golden must be a file, not a folder, a device or a pipe", golden))


def explain_mismatch(golden: str, text: str) -> str | None:
    """Where `text` first departs from what the file `golden` records, or None. The first line sums it up."""
    try:
        _refuse_special(golden)
        if (stored := read_text(golden)) == text:
            return None
        log = parse_log(stored.splitlines(), golden)
        return difference(golden, log, narrow(log, text)[0])
    except InputError as error:
        return str(error)


def additions(golden: str, text: str) -> list[str] | None:
    """What `text` has beyond a golden that it matches. None if the file is that very text."""
    if Path(golden).read_text(encoding="utf-8", errors="replace") == text:
        return None
    return narrow(read_log(golden), text)[1]


def orphans(golden_folder: Path) -> list[Path]:
    """The goldens that no case on disk implies, whichever cases this run selected."""
    goldens_of: defaultdict[str, list[Path]] = defaultdict(list)
    for path, name in layout.goldens_in(golden_folder).items():
        goldens_of[name].append(path)
    return sorted(path for name, goldens in goldens_of.items() for path in _unwanted(goldens, golden_folder, name))


def _unwanted(goldens: list[Path], golden_folder: Path, name: str) -> set[Path]:
    try:
        cases = layout.cases_named(golden_folder, name)
        return set(goldens) - {cell.golden for case in cases for cell in load_cells(case)}
    except InputError:
        # A malformed case fails by itself, and will want its goldens once it is mended.
        return set()


class GoldenExtension(SingleFileSnapshotExtension):
    """Stores an item's snapshot at `item.cell.golden`."""

    file_extension = "jsonl"
    _write_mode = WriteMode.TEXT

    @classmethod
    def get_location(cls, *, test_location: Any, index: Any) -> str:
        return str(test_location.item.cell.golden)

    @classmethod
    def matches_test_location(cls, *, test_location: Any, snapshot_location: str) -> bool:
        return True

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        # syrupy deletes what it discovers and the run does not use, such as the goldens of an ignored case.
        return SnapshotCollections()

    def read_snapshot_data_from_location(self, *, snapshot_location: str, **_: Any) -> str | None:
        # A golden that is not even text must still be one that `--snapshot-update` can replace.
        path = Path(snapshot_location)
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None

    @classmethod
    def write_snapshot_collection(cls, *, snapshot_collection: SnapshotCollection, **_: Any) -> None:
        """The item has called `write_golden`. syrupy writes as the session ends, too late to fail a test."""
