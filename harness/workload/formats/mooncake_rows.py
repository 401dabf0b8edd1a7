"""Mooncake rows as columns. Decoding is done in bulk; a row is looked at closely only when something is amiss."""

import re
from array import array
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse, islice, repeat
from operator import attrgetter, countOf
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.limits import MAX_TOKENS
from harness.spec.messages import shown
from harness.spec.trace_formats import BY_KEY
from harness.util.spelling import closest, did_you_mean
from harness.workload.formats.base import TraceFile
from harness.workload.parsing.json_rows import parse_row

_Input = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
_Output = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Delay = Annotated[float, Meta(ge=0)]
_UInt32 = Annotated[int, Meta(ge=0, lt=2**32)]
# Whole timestamps stay integers, since a float cannot hold the nanoseconds since 1970.
_Time = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | Annotated[float, Meta(ge=-1e300, le=1e300)]


class MooncakeRow(msgspec.Struct, gc=False):
    timestamp: _Time | None = None
    created_time: _Time | None = None
    input_length: _Input | None = None
    input_tokens: _Input | None = None
    output_length: _Output | None = None
    output_tokens: _Output | None = None
    hash_ids: list[Annotated[int, Meta(ge=0)]] | None = None
    session_id: str | None = None
    delay: Delay | None = None
    delay_ms: Delay | None = None
    output_token_ids: list[_UInt32] | None = None
    request_id: str | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    strict_priority: _UInt32 | None = None
    policy_class: str | None = None


_ALIAS_OF = {
    "timestamp": "created_time",
    "input_length": "input_tokens",
    "output_length": "output_tokens",
    "delay": "delay_ms",
}
_CANONICAL = {other: first for first, other in _ALIAS_OF.items()}
EXPECTED = {
    "timestamp": "a number",
    "input_length": f"a whole number from 1 to {MAX_TOKENS:,}",
    "output_length": f"a whole number from 0 to {MAX_TOKENS:,}",
    "hash_ids": "a list of whole numbers from 0 to 2^64 - 1",
    **dict.fromkeys(("delay", "not_before_ms", "tool_wait_ms", "recorded_api_time_ms"), "a number, at least 0"),
    "wait_for": "a list of request ids",
    "dependencies": "a list",
    "source_play_ordinal": "a whole number, at least 0",
    "output_token_ids": "a list of whole numbers from 0 to 2^32 - 1",
    "priority": "a whole number that fits 32 bits",
    "strict_priority": "a whole number from 0 to 2^32 - 1",
}
_UNUSED_KEYS = ("request_id", "model", "source_play_ordinal", "recorded_api_time_ms")
"""The keys that no result depends on."""
_MOST_UNKNOWN_KEYS = 10
_WITH_UNIT = re.compile(r"_([mun]?s|secs?|(milli|micro|nano)?seconds)$")
_ROWS_A_BATCH = 256


def _pack_hash_ids(rows: Sequence[Any]) -> None:
    """Store hash ids as arrays, in a fifth of a list's memory. A list stays where an id exceeds 64 bits."""
    with suppress(OverflowError):
        for row in rows:
            if row.hash_ids is not None:
                row.hash_ids = array("Q", row.hash_ids)


def _columns(rows: Sequence[MooncakeRow], keys: Sequence[str]) -> dict[str, list[Any]]:
    columns = {key: list(map(attrgetter(key), rows)) for key in keys}
    return {key: column for key, column in columns.items() if any(value is not None for value in column)}


def _count_values(column: list[Any]) -> int:
    # Few values are false, and only those need the slow comparison with None.
    return len(column) - countOf(filterfalse(None, column), None)


def _values_in(columns: dict[str, list[Any]]) -> int:
    return sum(map(_count_values, columns.values()))


class MooncakeRows:
    """Rows of a trace. `rows[key]` is a column, under either name, with None for an absent value."""

    def __init__(
        self, file: TraceFile, texts: Iterable[tuple[int, str]], shape: type[MooncakeRow] = MooncakeRow
    ) -> None:
        self.file = file
        self._shape, self._keys = shape, shape.__struct_fields__
        self.warnings: list[Problem] = []
        self.line_numbers: list[int] = []
        self._lines: list[str] = []
        for number, text in texts:
            self.line_numbers.append(number)
            self._lines.append(text)
        if not self._lines:
            raise file.empty()
        rows = self._decode()
        # Each value that is read accounts for one colon, so a count shows whether any key was passed over.
        colons = sum(map(str.count, self._lines, repeat(":")))
        self._columns = _columns(rows, [key for key in self._keys if getattr(rows[0], key) is not None])
        if _values_in(self._columns) != colons:
            self._columns = _columns(rows, self._keys)
            if _values_in(self._columns) != colons:
                self._inspect_keys(rows)
                self._columns = _columns(rows, self._keys)
        self.bare_delays = dict(self.given("delay"))
        """By row, the values of `delay`, which unlike `delay_ms` does not name its unit."""
        self._join_spellings()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, key: str) -> Sequence[Any]:
        return self._columns.get(key) or [None] * len(self)

    def __contains__(self, key: str) -> bool:
        """False if no row has the key."""
        return key in self._columns

    def is_full(self, key: str) -> bool:
        return key in self._columns and _count_values(self._columns[key]) == len(self)

    def given(self, key: str) -> Iterator[tuple[int, Any]]:
        """Yield the index and value of each row that has the key."""
        return ((index, value) for index, value in enumerate(self._columns.get(key, ())) if value is not None)

    def problem(self, index: int, key: str | None, message: str) -> Problem:
        return Problem(message, self.file.name, self.line_numbers[index], key)

    def fail(self, index: int, key: str | None, message: str) -> NoReturn:
        raise InputError(self.problem(index, key, message)) from None

    def required(self, key: str, unless: Container[int] = ()) -> Sequence[Any]:
        column = self[key]
        missing = (index for index, value in enumerate(column) if value is None and index not in unless)
        if not self.is_full(key) and (first := next(missing, None)) is not None:
            other = f" (or `{_ALIAS_OF[key]}`)" if key in _ALIAS_OF else ""
            self.fail(first, key, f"required{other}, but missing")
        return column

    def _decode(self) -> list[MooncakeRow]:
        rows: list[MooncakeRow] = []
        decoded = map(msgspec.json.Decoder(self._shape).decode, self._lines)
        while len(rows) < len(self._lines):
            done = len(rows)
            try:
                rows.extend(islice(decoded, _ROWS_A_BATCH))
            except (msgspec.MsgspecError, RecursionError):
                rows.append(self._convert(len(rows), self._parse(len(rows))))
            _pack_hash_ids(rows[done:])
        return rows

    def _convert(self, index: int, row: dict[str, Any]) -> MooncakeRow:
        try:
            return msgspec.convert(row, self._shape)
        except msgspec.ValidationError as error:
            self._diagnose(index, row, str(error))

    def _parse(self, index: int) -> dict[str, Any]:
        row = parse_row(self.file, self.line_numbers[index], self._lines[index])
        if not isinstance(row, dict):
            self.fail(index, None, f"a row must be a JSON object, not {shown(row)}")
        return row

    def _diagnose(self, index: int, row: dict[str, Any], error_text: str) -> NoReturn:
        _refuse_foreign_keys(row, self._keys, self.file.name, self.line_numbers[index])
        place = re.search(r"at `\$\.(\w+)(?:\[(\d+)\])?`", error_text)
        if place is None:
            self.fail(index, None, f"not valid JSON: {error_text}")
        key, item = place.groups()
        found = f"not {shown(row[key])}" if item is None else f"but has {shown(row[key][int(item)])}"
        self.fail(index, key, f"must be {EXPECTED.get(_CANONICAL.get(key, key), 'text in quotes')}, {found}")

    def _inspect_keys(self, rows: list[MooncakeRow]) -> None:
        """Decode again each row that spells a key in another way, and report the keys that are unknown."""
        known, seen = set(self._keys), set(self._keys)
        for index in range(len(self)):
            row = self._parse(index)
            if not seen.issuperset(row):
                _refuse_foreign_keys(row, self._keys, self.file.name, self.line_numbers[index])
                for key in row:
                    if key not in seen:
                        self._unknown_key(index, key, row)
                seen.update(row)
            if any(getattr(rows[index], key) is None for key in known.intersection(row)):
                rows[index] = self._convert(index, row)
                _pack_hash_ids([rows[index]])

    def _unknown_key(self, index: int, key: str, row: dict[str, Any]) -> None:
        # Such as `delay_seconds`.
        stem = _WITH_UNIT.sub("", key)
        near = stem if stem in self._keys else closest(key, self._keys, cutoff=0.8)
        meant = _CANONICAL.get(near or "", near)
        is_absent = meant and row.get(meant) is None and row.get(_ALIAS_OF.get(meant, meant)) is None
        if is_absent and meant not in _UNUSED_KEYS and key != "input_token_ids":
            self.fail(index, key, f"unknown key; did you mean `{near}`?")
        if len(self.warnings) < _MOST_UNKNOWN_KEYS:
            absent = [name for name in self._keys if name not in row]
            self.warnings.append(self.problem(index, key, "unknown key, ignored" + did_you_mean(key, absent)))

    def _join_spellings(self) -> None:
        for first, other in _ALIAS_OF.items():
            if other not in self:
                continue
            joined = self._columns.pop(other)
            for index, value in self.given(first):
                if joined[index] is not None:
                    self.fail(index, other, f"is another name of `{first}`; give only one")
                joined[index] = value
            self._columns[first] = joined


def _refuse_foreign_keys(keys: Collection[str], own: Collection[str], file: str, line: int) -> None:
    """Refuse a key that identifies another format: to ignore it as unknown would be to misread the file."""
    for key, other in BY_KEY.items():
        # On a row with `hash_ids`, the key of a format without them is only a namesake.
        if key in keys and key not in own and ("hash_ids" not in keys or other.has_hash_ids):
            name = other.name
            if key in ("dependencies", "not_before_ms"):
                message = f"belongs to version 2 of {name}, which needs its header line and --trace-format {name}"
            elif "dependencies" in own and name == "agentic_mooncake":
                message = "belongs to the older form of agentic_mooncake, or to its header; one file has one form"
            else:
                message = f"belongs to another format; pass --trace-format {name}"
            raise UnsupportedError(Problem(message, file, line, key))
