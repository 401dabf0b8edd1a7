"""Goldens: the normalized offline log of each cell, kept as a syrupy snapshot."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from syrupy.data import SnapshotCollection, SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from harness.checks import compare_logs
from harness.checks.verdict import shown
from harness.conformance import layout
from harness.conformance.cases import load_cells
from harness.errors import InputError, Problem
from harness.events.files import log_lines, parse_log, read_log
from harness.events.log import EventLog
from harness.events.normalize import normalize
from harness.rule_sets import UNRECORDED_RULES
from harness.util.files import write_atomically
from harness.util.text import read_text

# Holding a fresh log to a golden, which an earlier release may have written with less in it.


# Every release has these, so a golden without them is damaged, not old.
_ALWAYS_OBSERVED = ("arrived", "terminal")
_ABSENT = object()
_MOST_KEYS = 8


def narrow(golden: EventLog, text: str) -> tuple[EventLog, list[str]]:
    """The log in `text` without the header keys, kinds and fields that `golden` does not record, and their names."""
    header, *events = map(json.loads, text.splitlines())
    known = golden.header.get("observes", {})
    if not all(kind in known for kind in _ALWAYS_OBSERVED):
        return EventLog(header, events), []
    seen = header["observes"]
    kinds = [kind for kind in seen if kind not in known]
    fields = [(kind, field) for kind in seen if kind in known for field in seen[kind] if field not in known[kind]]
    left_out = [*kinds, *map(".".join, fields)]
    header["observes"] = {k: [f for f in seen[k] if (k, f) not in fields] for k in seen if k in known}
    events = [event for event in events if event["kind"] not in kinds]
    events = [{f: value for f, value in event.items() if (event["kind"], f) not in fields} for event in events]
    log = EventLog(_keys_of(golden.header, header, "header", left_out), events)
    # What was left out may have decided the order of an instant, or the number of a block.
    return normalize(log) if left_out else log, list(dict.fromkeys(left_out))


def _keys_of(old: Any, new: Any, path: str, left_out: list[str]) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        left_out += [f"{path}.{key}" for key in new if key not in old]
        return {key: _keys_of(old[key], new[key], f"{path}.{key}", left_out) for key in new if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [_keys_of(a, b, path, left_out) for a, b in zip(old, new, strict=True)]
    return new


def difference(file: str, golden: EventLog, fresh: EventLog) -> str | None:
    """Where two logs part, or None if they are the same. The first line sums it up."""
    keys = list(_differing(golden.header, fresh.header, ""))
    in_header = [f"{file}:1: the header differs in {', '.join(key for key, _, _ in keys[:_MOST_KEYS])}"] if keys else []
    in_header += [f"  {key}: golden {_value(old)}, offline {_value(new)}" for key, old, new in keys[:_MOST_KEYS]]
    if len(keys) > _MOST_KEYS:
        in_header.append(f"  and {len(keys) - _MOST_KEYS:,} more")
    if golden.events == fresh.events:
        return "\n".join(in_header) or None
    verdict = compare_logs(golden, parse_log(log_lines(fresh), "offline"), "exact", names=("golden", "offline"))
    if verdict.findings:
        return "\n".join([f"{file}: {verdict.findings[0].message}", replace(verdict, targets=[]).render(), *in_header])
    # A comparison passes over the last digits of a time, and over whatever one log does not observe.
    lines = enumerate(zip_longest(*(list(log_lines(log))[1:] for log in (golden, fresh)), fillvalue="(nothing)"), 2)
    number, old, new = next((number, old, new) for number, (old, new) in lines if old != new)
    in_events = [f"{file}:{number}: the line differs", f"  golden:  {old.rstrip()}", f"  offline: {new.rstrip()}"]
    return "\n".join([*in_events, *in_header])


def _differing(old: Any, new: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            name = f"{path}.{shown(key)}".removeprefix(".")
            yield from _differing(old.get(key, _ABSENT), new.get(key, _ABSENT), name)
    elif isinstance(old, list) and isinstance(new, list) and any(isinstance(item, dict) for item in old + new):
        for index, pair in enumerate(zip_longest(old, new, fillvalue=_ABSENT)):
            yield from _differing(*pair, f"{path}[{index}]")
    elif old != new:
        yield path, old, new


def _value(value: object) -> str:
    return "(absent)" if value is _ABSENT else shown(value)


def golden_text(log: EventLog) -> str:
    """The log without what may change while behaviour stays the same: the version, and the wording of reasons."""
    log = normalize(log)
    header = _without(log.header, "target_version")
    header["observes"] = {kind: [f for f in fields if f != "reason"] for kind, fields in header["observes"].items()}
    # A golden leaves out the one rule set that its absence means, so that older goldens keep their text.
    if all(pool.get("rules") == UNRECORDED_RULES for pool in header["pools"].values()):
        header["pools"] = {name: _without(pool, "rules") for name, pool in header["pools"].items()}
        if "transfer" in header:
            header["transfer"] = _without(header["transfer"], "order")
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
