"""Strict JSON. Parsing runs at the speed of the C parser; lines are worked out only for a message."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from harness.errors import InputError, Problem
from harness.spec.limits import MAX_NESTING
from harness.spec.messages import FieldPath, dotted

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\],\n]|[^\s{}\[\],:"]+')
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//.*")
_LAST_COMMA = re.compile(rf"({_STRING}|[\[{{]\s*+,)|,(?=\s*+[\]}}])")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"nested too deeply; the limit is {MAX_NESTING} levels"

HALF_A_CHARACTER = "has an escape from \\ud800 to \\udfff without its pair, which is no character"


class _NotStrictError(Exception):
    """The text has something that Python's parser allows and JSON does not."""


def parse_json(text: str, file: str, first_line: int = 1) -> Any:
    """Like `json.loads`, but a repeated key or NaN is an error, and errors have a place."""
    try:
        data = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        message = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        if text[: error.pos].rstrip().endswith(",") and text.startswith(("}", "]"), error.pos):
            message += "; JSON allows no comma after the last item"
        raise InputError(Problem(message, file, first_line + error.lineno - 1)) from None
    except _NotStrictError:
        raise InputError(_first_lapse(text, file, first_line)) from None
    except RecursionError:
        raise InputError(Problem(_TOO_DEEP, file, first_line)) from None
    except ValueError:
        raise InputError(Problem("a number has too many digits", file, first_line)) from None
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(data):
        raise InputError(Problem(_TOO_DEEP, file, first_line))
    if _SURROGATE_ESCAPE.search(text):
        _refuse_half_characters(text, file, first_line)
    return data


def as_strict_json(text: str) -> str:
    """Without `//` comments and commas after a last item. Everything else keeps its line and its column."""
    return _LAST_COMMA.sub(lambda match: match[1] or " ", _COMMENT.sub(r"\1", text))


def joined_surrogates(text: str) -> str:
    """Raises UnicodeError if half of a pair stands alone: such text could be written to no report."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")


def json_lines(text: str) -> dict[FieldPath, int]:
    """The line of every field."""
    return {path: line for path, line, _ in _places(text, 1)}


def _is_too_deep(data: Any) -> bool:
    level: list[Any] = [[data]]
    for _ in range(MAX_NESTING + 1):
        contents = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [value for values in contents for value in values if type(value) in (dict, list)]
    return bool(level)


def _refuse_half_characters(text: str, file: str, first_line: int) -> None:
    for match in _TOKEN.finditer(text):
        if _SURROGATE_ESCAPE.search(match[0]):
            try:
                joined_surrogates(json.loads(match[0]))
            except UnicodeError:
                line = first_line + text.count("\n", 0, match.start())
                raise InputError(Problem(HALF_A_CHARACTER, file, line)) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise _NotStrictError
    return found


def _refuse(_constant: str) -> NoReturn:
    raise _NotStrictError


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_refuse)


def _first_lapse(text: str, file: str, first_line: int) -> Problem:
    seen: set[FieldPath] = set()
    for path, line, token in _places(text, first_line):
        if path in seen:
            return Problem("this key is given twice", file, line, dotted(path))
        if token.startswith(_NOT_FINITE):
            return Problem(f"must be a finite number, not {token:.20}", file, line, dotted(path))
        seen.add(path)
    raise AssertionError("the parser refused text in which the scanner finds no fault")


def _places(text: str, line: int) -> Iterator[tuple[FieldPath, int, str]]:
    """The path, line and first token of each value."""
    path: list[str | int] = []
    wants_key = False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in "}]":
            path.pop()
            wants_key = False
        elif token == ",":
            if isinstance(path[-1], int):
                path[-1] += 1
            else:
                wants_key = True
        elif wants_key:
            path[-1], wants_key = json.loads(token), False
        else:
            yield tuple(path), line, token
            if token in "{[":
                wants_key = token == "{"
                path.append("" if wants_key else 0)
