"""Applying known divergences to the failures of a cell."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from harness.conformance.places import COMPARISONS, Place
from harness.spec.known import NO_EVIDENCE, Described, Divergence, matches
from harness.util.package_data import built_in
from harness.util.target_names import target_label

BUILT_IN = "builtin"
"""In place of a file's name: the files that come with the package."""

Known = Mapping[str, Divergence]
"""Entries by the place where they are written."""

_CACHE = (
    "admitted",
    "preempted",
    "kv_stored",
    "kv_removed",
    "destination_reserved",
    "transfer_started",
    "worker_final",
)
_OUTPUT = ("first_token", "token", "terminal")


@dataclass(frozen=True, slots=True)
class KnownMatch:
    """What the entries make of one cell's failures."""

    accepted: Known
    """The entries that accept one."""
    unaccepted: Sequence[Place]
    outdated: Known
    """The entries that list the cell and accept none."""


def built_in_files() -> list[Path]:
    return sorted((built_in("fixtures") / "known").glob("*.yaml"))


def apply_known(places: Sequence[Place], known: Known, target: str, cell: str, digest: str | None = None) -> KnownMatch:
    """Match a cell's failures against the entries. `target` is as it was given, and `digest` that of its log."""
    entries = {at: e for at, e in known.items() if e.is_about(target) and (e.cells is None or e.lists(cell))}
    taken = {
        at: accepted_by(e, places) for at, e in entries.items() if e.logs is None or e.logs.get(cell, "") == digest
    }
    accepted = {at: entries[at] for at in taken if taken[at]}
    # The very log that was accepted differs from the replayer's in no new way.
    pinned = any(entry.logs for entry in accepted.values())
    explained = set[int]().union(*taken.values())
    return KnownMatch(
        accepted,
        [place for n, place in enumerate(places) if n not in explained and not (pinned and place.rule in COMPARISONS)],
        {at: e for at, e in entries.items() if e.cells and at not in accepted},
    )


def accepted_by(entry: Divergence, places: Sequence[Place]) -> set[int]:
    """Return the indexes of the places that an entry describes. Causes come before their consequences."""
    fitting = {n: place for n, place in enumerate(places) if (entry.message_contains or "") in place.message}
    if entry.findings is None:
        fitting = {n: place for n, place in fitting.items() if place.rule in (entry.rules or ())}
        first = next((place for place in fitting.values() if place.rule in COMPARISONS), None)
        return {n for n, p in fitting.items() if first is None or p.rule not in COMPARISONS or _may_follow(first, p)}
    causes = {n for n, place in fitting.items() if any(_describes(d, place) for d in entry.findings)}
    later = range(min(causes, default=len(places)), len(places))
    return causes | {n for n in later if any(_describes(d, places[n]) for d in entry.consequences)}


def _describes(described: Described, place: Place) -> bool:
    return (
        described.rule == place.rule
        and described.request in (None, place.request)
        and described.pool in (None, place.pool)
        and described.value in (None, place.value)
        and fnmatchcase(place.field or "", described.field or "*")
        and (described.message_contains or "") in place.message
    )


def _may_follow(first: Place, later: Place) -> bool:
    """Whether one fault can make both differences. An entry that names only rules stands for one fault."""
    (kind, _, name), (later_kind, _, later_name) = (str(place.field).partition(".") for place in (first, later))
    if first.field == later.field or (first.value == "terminal" and first.request == later.request):
        return True
    if name == "t_ms":
        return later.after_parting and later_kind in _CACHE
    if name == "worker":
        return later_name in ("worker", "t_ms") or later_kind in _CACHE
    if kind in _OUTPUT:
        return later_name == "t_ms" or later_kind in _OUTPUT + _CACHE
    return later_kind == kind or (kind in _CACHE and (later_name == "t_ms" or later_kind in _CACHE))


def unused_patterns(known: Known, targets: Collection[str], cells: Collection[str]) -> Iterator[str]:
    for place, entry in known.items():
        if any(map(entry.is_about, targets)):
            for pattern in entry.cells or ():
                if not any(matches(cell, pattern) for cell in cells):
                    yield f"{place}: no cell matches {pattern!r}"


# Writing the known-divergences entry that describes a failure, and nothing else.


_PLAIN = re.compile(r"(?!(null|true|false)$)[a-z][\w./-]*")
# A message may hold times, ports and paths, which change from run to run.
_STEADY_WORDS = re.compile(r"[^\d/\n]+")


def entry_for(places: Sequence[Place], target: str, cell: str, digest: str | None) -> str | None:
    """Write an item for the list under `divergences`. None if this kind of failure cannot be accepted."""
    if any(place.rule in NO_EVIDENCE for place in places):
        return None
    first = next((place.field for place in places if place.rule in COMPARISONS), None)
    causes = [p for p in places if p.rule != "expect" and (p.rule not in COMPARISONS or p.field == first)] or places
    consequences = [place for place in places if place not in causes]
    if digest:
        # The digest pins the rest, so a line for each place would only make the entry long.
        consequences = [Place(p.rule, "", field=p.field) for p in consequences if not p.after_parting]
        consequences = [Place(p.rule, "") if p.rule == "expect" else p for p in consequences]
    lines = [f"  - target: {_scalar(target_label(target))}", f"    cells: [{_scalar(cell)}]"]
    for key, listed in (("findings", causes), ("consequences", consequences)):
        lines += [f"    {key}:", *dict.fromkeys(f"      - {_described(place)}" for place in listed)] if listed else []
    if digest:
        lines.append(f"    logs: {{{_scalar(cell)}: {digest}}}")
    return "\n".join([*lines, "    reason: WHAT IS WRONG, AND WHY IT IS ACCEPTED"])


def _described(place: Place) -> str:
    keys = {key: getattr(place, key) for key in ("rule", "request", "field", "pool", "value")}
    if not (place.field or place.request):
        last_line = place.message.strip().rpartition("\n")[2]
        keys["message_contains"] = max(_STEADY_WORDS.findall(last_line), key=len, default="").strip() or None
    return "{" + ", ".join(f"{key}: {_scalar(value)}" for key, value in keys.items() if value is not None) + "}"


def _scalar(value: object) -> str:
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value)
