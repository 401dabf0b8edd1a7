"""JSON as people save it, rewritten as the JSON Lines with lower-case keys that every reader expects."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from harness.errors import InputError, Problem
from harness.spec.json_text import parse_json
from harness.workload.trace_file import TraceFile

JSON_START = re.compile(r'^[ \t]*(\{\s*("|$)|\[\s*(\{|\]?[ \t]*$))', re.MULTILINE)

_REMARK = re.compile(r"^[ \t]*(```|//|#).*", re.MULTILINE)
# A string that is never closed matches too, or each quote inside it would start a new search.
_STRING = re.compile(r'"([^"\\\n]*(?:\\.[^"\\\n]*)*)(?:"(\s*:)?)?')
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[ -]+")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


def tidied(file: TraceFile) -> TraceFile:
    """The file itself if its first row is tidy, so that it can still be streamed, or if it is not JSON."""
    if not any(map(JSON_START.match, file.head)):
        return file
    first = file.head[0]
    is_lines = first.startswith("{") and first.endswith("}")
    if is_lines and all(key == _plain(key) for line in file.head[:2] for key in _keys(line)):
        return file
    text = _STRING.sub(_with_plain_key, _REMARK.sub("", file.text))
    if is_lines:
        return TraceFile(file.name, text)
    rows = list(_objects(text, file.name))
    return TraceFile(file.name, "\n".join(row for _, row in rows), [line for line, _ in rows])


def _keys(line: str) -> list[str]:
    """Those of the row, and of the objects directly in it."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return []
    if not isinstance(row, dict):
        return []
    return [*row, *(key for value in row.values() if isinstance(value, dict) for key in value)]


@lru_cache(maxsize=1024)
def _plain(key: str) -> str:
    return key if "\\" in key else _WORD_BREAK.sub("_", key.strip()).lower()


def _with_plain_key(string: re.Match[str]) -> str:
    return f'"{_plain(string[1])}"{string[2]}' if string[2] else string[0]


def _objects(text: str, file: str) -> Iterator[tuple[int, str]]:
    """Each row of a list, or of values that follow each other, on one line, with the line that it starts on."""
    start = JSON_START.search(text)
    at = start.start() if start else 0
    if "{" in text[:at] or "}" in text[:at]:
        # That is a damaged row, not a title.
        at = 0
    line, counted, in_list = 1, 0, False
    while (at := _BETWEEN_ROWS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == ("]" if in_list else "["):
            at, in_list = at + 1, not in_list
            continue
        try:
            end = _DECODER.raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            parse_json(text[at:], file, line)
            raise
        yield line, text[at:end].replace("\n", " ")
        at = end
    if in_list:
        raise InputError(Problem("not valid JSON: the list is never closed; the file may be cut short", file, line))
