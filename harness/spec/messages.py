"""Phrases that messages about input share."""

import json
from collections.abc import Iterator, Sequence

FieldPath = tuple[str | int, ...]
FieldErrors = Iterator[tuple[FieldPath, str]]
"""Fields, each with what is wrong with it."""

MOST_PROBLEMS = 20
"""How many faults of one document are shown."""

_LONGEST_VALUE = 60


def dotted(path: Sequence[str | int]) -> str:
    """`("requests", 2, "id")` as `requests[2].id`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown(value: object) -> str:
    """A value as its author would have written it, cut to fit a line."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list"
    text = json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
