"""Holding a fresh log to a golden, which an earlier release may have written with less in it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from harness.checks import compare_logs
from harness.checks.verdict import shown
from harness.events.files import log_lines, parse_log
from harness.events.log import EventLog
from harness.events.normalize import normalize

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
