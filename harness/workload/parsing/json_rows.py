"""JSON traces as people save them.

A trace may have one row to a line, indented rows, or one array, bare or under `data`, `rows` or `records` (the keys
beside it are ignored). It may have a title, a Markdown code fence, comment and blank lines, a comma after the last
item, keys such as `Input_Length` or `inputLength`, numbers in quotes, `500.0` for 500, and ids without quotes. `null`
is the same as absent. Ids are compared as written, so `main` and `Main` are two sessions.

A number past 2^53 written with a point, or an id such as `1.23457E+11`, is an error, since it may have lost digits. So
is a last line that was cut off.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from harness.errors import InputError, Problem
from harness.spec.loading.documents import Document
from harness.spec.loading.json_text import as_strict_json, parse_json
from harness.spec.trace_formats import BY_KEY
from harness.util.text import narrowed
from harness.workload.formats.base import CUT_SHORT, TraceFile

JSON_START = re.compile(r'^[ \t]*(\{\s*("|$)|\[\s*(\{|\]?[ \t]*$))', re.MULTILINE)
WRAPPED_ROWS = re.compile(r'"(?:data|rows|records)"\s*:\s*(?=\[\s*[{\]])', re.IGNORECASE)

_MEMBER = re.compile(r'[\s,]*("((?:[^"\\]|\\.)*+)")\s*:\s*')
_NO_ROW = re.compile(r"\s*(```|//|#|$)")
_BETWEEN_ROWS = re.compile(r"(?:[\s,]+|(?:```|//|#).*)*")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[ -]+")
_NUMBER = re.compile(r"-?\d{1,30}((?:\.\d{1,30})?(?:[eE][-+]?\d{1,2})?)")
_ROUNDED_ID = re.compile(
    r'"(\w*hash\w*|\w*_id)"\s*:\s*(?:\[[^\]]*?[ ,]|\[)?"?(\d(?:\.\d+)?(?-i:E)\+\d\d)(?=["\s,\]}])', re.IGNORECASE
)
_TEXT_KEYS = ("model", "policy_class", "format", "digest", "errors", "benchmark_phase")
"""Besides ids, the keys whose values are text even if they look like numbers."""
_DEEPEST = 5
"""No format has a key further down. What lies there, such as a request's payload, is the user's own."""
_DECODER = json.JSONDecoder(object_pairs_hook=len)
"""Only finds where a value ends, so it keeps no object."""


def is_json(file: TraceFile) -> bool:
    return any(line.startswith("{") or JSON_START.match(line) for line in file.head)


def is_json_lines(file: TraceFile) -> bool:
    """Check whether the file starts with a whole row on one line. Only such a file can be streamed."""
    first = file.head[0] if file.head else ""
    try:
        return first.startswith("{") and first.endswith("}") and not _wrapped_list(first, 0, len(first))
    except (ValueError, RecursionError):
        return False


def row_texts(file: TraceFile, *, whole: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each row's first line and text. A reader that keeps all passes `whole`, so the size limit applies."""
    if not is_json_lines(file) and any(map(JSON_START.match, file.head)):
        return _values(file.text, file.name)
    lines = enumerate(file.text.split("\n") if whole else file.lines(), 1)
    return (row for row in lines if row[1].startswith("{") or not _NO_ROW.match(row[1]))


def parse_row(file: TraceFile, line: int, text: str, *, allow_nan: bool = False) -> Any:
    if "+" in text and (rounded := _ROUNDED_ID.search(text)):
        cause = "a spreadsheet may have rounded it, so use the original file"
        message = f"{rounded[2]} has lost digits, so different ids may look the same; {cause}"
        raise InputError(Problem(message, file.name, line, rounded[1]))
    try:
        data = parse_json(text, file.name, line)
    except InputError:
        data = _parse_leniently(file, line, as_strict_json(text).rstrip().removesuffix(","), allow_nan)
    try:
        return _normalize(data, "", 0)
    except KeyError as error:
        raise InputError(Problem("this key is given twice", file.name, line, error.args[0])) from None


def document(file: TraceFile, line: int, text: str, *, allow_nan: bool = False) -> Document:
    return Document(parse_row(file, line, text, allow_nan=allow_nan), file.name, lambda: {(): line})


def documents(file: TraceFile) -> Iterator[tuple[int, Document]]:
    return ((line, document(file, line, text)) for line, text in row_texts(file))


def first_row(file: TraceFile) -> dict[str, Any]:
    """Parse the row to detect the format by. It is empty if the file has no row, or the first is no object."""
    first = next(row_texts(file), None) if is_json(file) else None
    row = parse_row(file, *first, allow_nan=True) if first else None
    return row if isinstance(row, dict) else {}


def _parse_leniently(file: TraceFile, line: int, text: str, allow_nan: bool) -> Any:
    try:
        return parse_json(text, file.name, line)
    except InputError as error:
        [problem] = error.problems
    if allow_nan and problem.field:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    if text.startswith("{") and text.count("{") > text.count("}") and file.ends_at(line):
        problem = replace(problem, message=f"{problem.message}; {CUT_SHORT}")
    raise InputError(problem)


def _values(text: str, file: str) -> Iterator[tuple[int, str]]:
    """Yield the items of a list, bare or under a key such as `data`, or consecutive values, below any title."""
    start = JSON_START.search(text)
    at = start.start() if start else 0
    if "{" in text[:at] or "}" in text[:at]:
        # That is a damaged row, not a title.
        at = 0
    line, counted, wrapper_end, in_list, is_strict = 1, 0, 0, False, False
    while (at := _BETWEEN_ROWS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == ("]" if in_list else "["):
            at, in_list = max(at + 1, wrapper_end), not in_list
            continue
        try:
            end = _DECODER.raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            if not is_strict:
                # Stripping comments is slow, so it is done only once parsing has failed.
                text, is_strict = text[:at] + as_strict_json(text[at:]), True
                continue
            if text.count("{", at) > text.count("}", at) and not text.rstrip().endswith(("}", "]", "`")):
                raise InputError(
                    Problem("not valid JSON: this row never ends; the file may be cut short", file, line)
                ) from None
            parse_json(text[at:], file, line)
            raise
        if not in_list and (bracket := _wrapped_list(text, at, end)):
            at, in_list, wrapper_end = bracket + 1, True, end
            continue
        yield line, text[at:end]
        at = end
    if in_list:
        raise InputError(Problem("not valid JSON: the list is never closed; the file may be cut short", file, line))


def _wrapped_list(text: str, start: int, end: int) -> int | None:
    """Find where the one list under a key such as `data` opens, unless the object is itself a row."""
    if text[start] != "{" or not WRAPPED_ROWS.search(text, start, end):
        return None
    at, lists = start + 1, []
    while member := _MEMBER.match(text, at):
        if _snake_case(member[2]) in BY_KEY:
            return None
        if WRAPPED_ROWS.match(text, member.start(1)):
            lists.append(member.end())
        at = _DECODER.raw_decode(text, member.end())[1]
    return lists[0] if len(lists) == 1 else None


def _normalize(value: Any, key: str, depth: int) -> Any:
    """Make keys snake_case, ids text, and quoted numbers numbers. Raise KeyError for a row's repeated key."""
    if key in _TEXT_KEYS or depth > _DEEPEST:
        return value
    if isinstance(value, dict):
        row: dict[str, Any] = {}
        for written, item in value.items():
            if (name := _snake_case(written)) in row and not depth:
                raise KeyError(name)
            # Inner keys may be the user's own, such as HTTP headers. Of two, a reader gets the one that is spelt right.
            if name == written or name not in row:
                row[name] = _normalize(item, name, depth + 1)
        return row
    is_id = key.endswith("_id") or key in ("id", "wait_for")
    if isinstance(value, list):
        is_normal = not is_id and set(map(type, value)) == {int}
        return value if is_normal else [_normalize(item, key, depth + isinstance(item, list)) for item in value]
    if isinstance(value, str) and not is_id and (number := _NUMBER.fullmatch(narrowed(value).strip())):
        value = float(number[0]) if number[1] else int(number[0])
    # Data frames write 8 as 8.0. Past 2^53 a float may have lost digits, so it is not taken for a whole number.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return str(value) if is_id and type(value) is int else value


@lru_cache(maxsize=1024)
def _snake_case(key: str) -> str:
    return _WORD_BREAK.sub("_", key.strip()).lower()
