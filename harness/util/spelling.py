"""Suggesting what a misspelt key, value or name was meant to be."""

from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_WORD = 60


def closest(word: object, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """Find the choice most like `word`, ignoring letter case and `-` for `_`. `cutoff` is difflib's least ratio."""
    by_folded: dict[str, str] = {}
    for choice in choices:
        by_folded.setdefault(_folded(choice), choice)
    matches = get_close_matches(_folded(word), by_folded, 1, cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """Return a clause to append to a message, or "" if no choice is near."""
    match = closest(word, choices)
    return f"; did you mean `{match}`?" if match else ""


def _folded(word: object) -> str:
    return str(word)[:_LONGEST_WORD].lower().replace("-", "_")
