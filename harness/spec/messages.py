"""Phrases that messages about input share."""

import json
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches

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


def closest(word: object, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    matches = get_close_matches(str(word)[:_LONGEST_VALUE].lower().replace("-", "_"), list(choices), 1, cutoff)
    return matches[0] if matches else None


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A clause to append to a message, or nothing if no choice is near."""
    match = closest(word, choices)
    return f"; did you mean `{match}`?" if match else ""
