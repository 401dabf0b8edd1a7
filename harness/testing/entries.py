"""Writing the known-divergences entry that describes a failure, and nothing else."""

import json
import re
from collections.abc import Sequence

from harness.spec.known import NO_EVIDENCE
from harness.target_names import target_label
from harness.testing.places import COMPARISONS, Place

_PLAIN = re.compile(r"(?!(null|true|false)$)[a-z][\w./-]*")
# A message may hold times, ports and paths, which change from run to run.
_STEADY_WORDS = re.compile(r"[^\d/\n]+")


def entry_for(places: Sequence[Place], target: str, cell: str, digest: str | None) -> str | None:
    """An item for the list under `divergences`. None if the failure is of a kind that cannot be accepted."""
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
