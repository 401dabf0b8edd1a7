"""Goldens: the normalized offline log of each cell, and how a fresh log is matched against one.

An earlier release may have written a golden with less in it. A fresh log is first narrowed to the header keys, kinds
and fields that the golden records, and must then equal it. The rule set is never narrowed away: a golden that names
none was made under `UNRECORDED_RULES`.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from syrupy.data import SnapshotCollection, SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from harness.checks import compare_logs
from harness.checks.verdict import shown
from harness.errors import InputError, Problem
from harness.events.files import log_lines, parse_log
from harness.events.log import VERSION, Event, EventLog
from harness.events.normalize import normalize
from harness.rule_sets import UNRECORDED_RULES, rule_set_names
from harness.spec.base import UPGRADE
from harness.util.files import write_atomically
from harness.util.text import read_text

# Every release has these, so a golden without them is damaged, not old.
_ALWAYS_OBSERVED = ("arrived", "terminal")
_MOST_KEYS = 8
_NAMES = ("golden", "offline")


def narrow(golden: EventLog, fresh: EventLog) -> tuple[EventLog, list[str]]:
    """Return `fresh` without the header keys, kinds and fields that `golden` does not record, and their names."""
    header, events = dict(fresh.header), fresh.events
    known = golden.header.get("observes", {})
    if not all(kind in known for kind in _ALWAYS_OBSERVED):
        return fresh, []
    seen = header["observes"]
    kinds = [kind for kind in seen if kind not in known]
    fields = [(kind, field) for kind in seen if kind in known for field in seen[kind] if field not in known[kind]]
    left_out = [*kinds, *map(".".join, fields)]
    header["observes"] = {k: [f for f in seen[k] if (k, f) not in fields] for k in seen if k in known}
    events = [event for event in events if event["kind"] not in kinds]
    events = [{f: value for f, value in event.items() if (event["kind"], f) not in fields} for event in events]
    log = EventLog(keys_of(golden.header, header, "header", left_out), events)
    # What was left out may have decided the order of an instant, or the number of a block.
    return normalize(log) if left_out else log, list(dict.fromkeys(left_out))


def keys_of(old: Any, new: Any, path: str, left_out: list[str]) -> Any:
    """Return `new` with only the keys that `old` has, and add the paths of the others to `left_out`."""
    if isinstance(old, dict) and isinstance(new, dict):
        left_out += [f"{path}.{key}" for key in new if key not in old]
        return {key: keys_of(old[key], new[key], f"{path}.{key}", left_out) for key in new if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [keys_of(a, b, path, left_out) for a, b in zip(old, new, strict=True)]
    return new


def difference(file: str, golden: EventLog, fresh: EventLog, names: tuple[str, str] = _NAMES) -> str | None:
    """Say where two logs differ, or return None if they are equal. The first line sums it up."""
    in_header = []
    if golden.header != fresh.header:
        keys, details = changes(golden.header, fresh.header, names)
        in_header = [f"{file}:1: the header differs in {keys}", *details]
    if golden.events == fresh.events:
        return "\n".join(in_header) or None
    verdict = compare_logs(golden, parse_log(log_lines(fresh), names[1]), "exact", names=names)
    if verdict.findings:
        return "\n".join(
            [f"{file}: {verdict.findings[0].message}", replace(verdict, targets=[], rule_sets=[]).render(), *in_header]
        )
    # A comparison passes over the last digits of a time, and over whatever one log does not observe.
    no_event: Event = {}
    pairs = enumerate(zip_longest(golden.events, fresh.events, fillvalue=no_event), 2)
    number, old, new = next((number, old, new) for number, (old, new) in pairs if old != new)
    keys, details = changes(old, new, names)
    return "\n".join([f"{file}:{number}: the line differs in {keys}", *details, *in_header])


def changes(old: Mapping[str, Any], new: Mapping[str, Any], names: tuple[str, str]) -> tuple[str, list[str]]:
    """Name the keys in which two JSON objects differ, and give a line with both values for each."""
    # Slow to import, and needed only where logs differ.
    from deepdiff import DeepDiff
    from deepdiff.helper import notpresent

    tree = DeepDiff(
        old, new, view="tree", threshold_to_diff_deeper=0, ignore_numeric_type_changes=True, significant_digits=30
    )
    found = {}
    for level in chain.from_iterable(tree.values()):
        # A list of numbers or words reads better whole.
        if isinstance(level.up.t1, list) and not any(isinstance(item, dict) for item in level.up.t1 + level.up.t2):
            level = level.up
        steps = (
            f"[{step}]" if isinstance(step, int) else f".{shown(step)}" for step in level.path(output_format="list")
        )
        values = ("(absent)" if value is notpresent else shown(value) for value in (level.t1, level.t2))
        found["".join(steps).removeprefix(".")] = ", ".join(map(" ".join, zip(names, values, strict=True)))
    keys = sorted(found)[:_MOST_KEYS]
    rest = [f"  and {len(found) - _MOST_KEYS:,} more"] if len(found) > _MOST_KEYS else []
    return ", ".join(keys), [*(f"  {key}: {found[key]}" for key in keys), *rest]


def golden_text(log: EventLog) -> str:
    """Write a log without what may change while behaviour stays the same: the version, and the wording of reasons."""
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


def stored_header(golden: str | Path) -> dict[str, Any]:
    """Return a golden's first line, unchecked. Empty if there is no golden, or it cannot be read."""
    try:
        _refuse_special(os.fspath(golden))
        with open(golden, "rb") as stream:
            return dict(json.loads(stream.readline()))
    except (InputError, OSError, ValueError, TypeError, RecursionError):
        return {}  # `match_golden` says what is wrong, and `--snapshot-update` must be able to replace it.


def foreign(golden: str, target: str) -> str | None:
    """Say why a file is not this target's golden to compare or to replace, if another target or release wrote it."""
    header = stored_header(golden)
    if type(version := header.get("version")) is int and version > VERSION:
        return f"{golden}:1: the golden is in version {version} of the format, and this is {VERSION}; {UPGRADE}"
    if (writer := header.get("target", target)) != target:
        return f"{golden}:1: the golden is of another target, {shown(writer)}, and not of {target}. Move or delete it."
    return None


def recorded_rules(golden: Path) -> str | None:
    """Return the rule set that a golden's header records. None if there is no golden, or it cannot say."""
    try:
        (rules,) = {pool.get("rules", UNRECORDED_RULES) for pool in stored_header(golden)["pools"].values()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return rules if rules in rule_set_names() else None


@dataclass(frozen=True, slots=True)
class GoldenMatch:
    """How a fresh log compares with a golden."""

    stored: str | None
    """The golden's text: None if there is no file, and empty if it is unreadable."""
    mismatch: str | None = None
    """Where the log first departs from the golden. The first line sums it up."""
    additions: Sequence[str] = ()
    """What the log has beyond a golden that it matches."""


def match_golden(golden: str, text: str) -> GoldenMatch:
    """Read the file `golden`, and compare the log in `text` with it."""
    if not os.path.exists(golden):
        return GoldenMatch(None, f"{golden} does not exist.")
    stored = ""
    try:
        _refuse_special(golden)
        if (stored := read_text(golden)) == text:
            return GoldenMatch(stored)
        log = parse_log(stored.splitlines(), golden)
        header, *events = map(json.loads, text.splitlines())
        log = _naming_rules(log)
        fresh, additions = narrow(log, _naming_rules(EventLog(header, events)))
        mismatch = difference(golden, log, fresh)
    except InputError as error:
        return GoldenMatch(stored, str(error))
    return GoldenMatch(stored, mismatch, () if mismatch else additions)


def _naming_rules(log: EventLog) -> EventLog:
    pools = {name: {"rules": UNRECORDED_RULES} | pool for name, pool in log.header.get("pools", {}).items()}
    return EventLog(log.header | {"pools": pools}, log.events) if pools else log


class GoldenExtension(SingleFileSnapshotExtension):
    """Stores an item's snapshot at `item.cell.golden`."""

    file_extension = "jsonl"
    _write_mode = WriteMode.TEXT
    stored: str | None = None
    """The golden's text, which the item has read already."""

    @classmethod
    def get_location(cls, *, test_location: Any, index: Any) -> str:
        return str(test_location.item.cell.golden)

    @classmethod
    def matches_test_location(cls, *, test_location: Any, snapshot_location: str) -> bool:
        return True

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        # syrupy deletes what it discovers and the run does not use, such as the goldens of an ignored case.
        return SnapshotCollections()

    def read_snapshot_data_from_location(self, **_: Any) -> str | None:
        return self.stored

    @classmethod
    def write_snapshot_collection(cls, *, snapshot_collection: SnapshotCollection, **_: Any) -> None:
        """The item has called `write_golden`. syrupy writes as the session ends, too late to fail a test."""
