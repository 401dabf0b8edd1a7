"""Validating the lines of an event log against the structs of `kinds` and `header`, and their JSON Schema.

msgspec does all the validating. This module only lets `4.0` count as `4`, as JSON Schema does, and words the errors.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, lru_cache, reduce
from operator import or_
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import inspect

from harness.errors import InputError, Problem
from harness.events.header import LogHeader
from harness.events.kinds import EVENT_TYPES, BaseEvent
from harness.events.log import FORMAT, VERSION, WITHOUT_REQUEST, Event, Header
from harness.util.spelling import did_you_mean

_ANY_EVENT: Any = reduce(or_, EVENT_TYPES.values())
_LONGEST_VALUE = 40
_QUOTED = 60


class FieldError(Exception):
    """A line is JSON, but not a valid header or event. `field` is dotted, and empty if the whole line is wrong."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


def _event_dict_type() -> Any:
    """Make a type that decodes a valid event to a dict, with floats as times and one copy of each key and word."""
    fields = {field.name: field.type for struct in EVENT_TYPES.values() for field in msgspec.structs.fields(struct)}
    make: Any = TypedDict
    return make("Event", fields | {"kind": Literal[tuple(EVENT_TYPES)]}, total=False)


_decode = msgspec.json.Decoder().decode
_decode_struct: Callable[[str], Any] = msgspec.json.Decoder(_ANY_EVENT).decode
"""Validates a line. It raises msgspec.DecodeError for some valid ones too, so `read_event` has the last word."""

_dicts = msgspec.json.Decoder(_event_dict_type())
_decode_event: Callable[[str], Event] = _dicts.decode
decode_events: Callable[[bytes], list[Event]] = _dicts.decode_lines
"""These two are for lines that have been validated."""


@lru_cache(maxsize=4)
def row_decoder(carried: tuple[tuple[str, frozenset[str]], ...]) -> Callable[[str], Any]:
    """Return a validator of lines that takes only these kinds, and only with these fields.

    Each struct that it gives has `t_ms`, `request`, and its kind's number as `code`.
    """
    structs = (_requiring(kind, fields) for kind, fields in carried)
    decode: Callable[[str], Any] = msgspec.json.Decoder(reduce(or_, structs)).decode
    return decode


@cache
def _requiring(kind: str, required: frozenset[str]) -> Any:
    fields: list[Any] = [
        (field.name, field.type, msgspec.NODEFAULT if field.name in required else field.default)
        for field in msgspec.structs.fields(EVENT_TYPES[kind])
    ]
    extras = {"code": list(EVENT_TYPES).index(kind)} | ({"request": None} if kind in WITHOUT_REQUEST else {})
    return msgspec.defstruct(kind, fields, bases=(BaseEvent,), namespace=extras, tag=kind, kw_only=True)


def parse_header(numbered: Iterator[tuple[int, str]], file: str) -> tuple[int, Header]:
    """Take the lines up to the first that is not blank. Returns its number too."""
    for number, line in numbered:
        if line.lstrip().startswith("[") or line.strip() == "{":
            why = "an event log is JSON Lines, one object on each line, with no array around them and no indenting"
            raise InputError(Problem(why, file, number))
        if line and not line.isspace():
            return number, _parse(read_header, line, file, number)
    raise InputError(Problem("empty: an event log begins with a header line", file))


def parse_events(numbered: Iterable[tuple[int, str]], file: str) -> Iterator[Event]:
    for number, line in numbered:
        try:
            _decode_struct(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if line and not line.isspace():
                yield _parse(read_event, line, file, number)
        else:
            yield _decode_event(line)


def _parse(read: Callable[[Any], dict[str, Any]], line: str, file: str, number: int) -> dict[str, Any]:
    try:
        return read(_decode(line))
    except FieldError as error:
        raise InputError(Problem(str(error), file, number, error.field or None)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(Problem(f"not a line of JSON ({error}): {line.strip()[:_QUOTED]!r}", file, number)) from None


def read_header(value: Any) -> Header:
    """Validate a header, and give its numbers their declared types in place. Raises FieldError."""
    if not isinstance(value, dict) or "format" not in value:
        raise FieldError(f'not an event log: it must begin with {{"format": "{FORMAT}", "version": {VERSION}}}')
    # Format and version come first: the rest of another version's header means nothing to us.
    version = _with_integers(value.get("version"))
    if value["format"] == FORMAT and type(version) is int and version != VERSION:
        raise FieldError(f"this release reads version {VERSION} of the event log, not version {version}", "version")
    _convert({key: value[key] for key in ("format", "version") if key in value}, LogHeader)
    return _update(value, _convert(value, LogHeader))


def read_event(value: Any) -> Event:
    """Validate an event, and give its numbers their declared types in place. Raises FieldError."""
    if not isinstance(value, dict):
        raise FieldError(f"expected an object, got {_shown(value)}")
    kind = value.get("kind")
    if not isinstance(kind, str) or kind not in EVENT_TYPES:
        raise FieldError(_not_among(EVENT_TYPES, kind) if "kind" in value else "missing", "kind")
    value.update(_convert(value, EVENT_TYPES[kind]))
    return value


def line_schema() -> dict[str, Any]:
    """Return the JSON Schema of one line. Its definitions are `header`, each kind, and the parts of the header."""
    lines = {"header": LogHeader} | EVENT_TYPES
    _, parts = msgspec.json.schema_components(list(lines.values()))
    definitions = {name: parts.pop(struct.__name__) | {"title": name} for name, struct in lines.items()}
    return {
        "title": "Event log line",
        "description": "One line of an event log: the header on the first line, an event on each of the others.",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in lines],
        "$defs": definitions | parts,
    }


def _convert(value: dict[str, Any], struct: type) -> Any:
    try:
        return msgspec.to_builtins(msgspec.convert(value, struct))
    except msgspec.ValidationError:
        lenient = _with_integers(value)
    try:
        return msgspec.to_builtins(msgspec.convert(lenient, struct))
    except msgspec.ValidationError as error:
        raise _explain(str(error), value, struct) from None


def _with_integers(value: Any) -> Any:
    """Turn `4.0` into `4` throughout. msgspec's lax mode would do that, but would take the string `"4"` too."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if type(value) is float and value.is_integer() else value


def _update(value: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """Take the typed values, and keep the order of the keys and any that the struct does not know."""
    for key, item in typed.items():
        value[key] = _update(value[key], item) if isinstance(item, dict) else list(item) if item == () else item
    return value


_ERROR = re.compile(
    r"(?:Object (?:(missing) required|contains (unknown)) field `(.*?)`|.*?)(?: - at (?:`key` in )?`\$([\w.\[\]]*)`)?",
    re.DOTALL,
)


def _explain(error: str, value: Any, struct: type) -> FieldError:
    """Reword msgspec's error: follow its path through the value and the type, and say what is expected there."""
    parts = _ERROR.fullmatch(error)
    assert parts
    missing, unknown, name, path = parts.groups(default="")
    expected: Any = inspect.type_info(struct)
    for step in re.findall(r"\w+", path):
        if isinstance(expected, inspect.ListType):
            value, expected = list(value)[int(step)], expected.item_type
        else:
            value, expected = value[step], next(field.type for field in expected.fields if field.name == step)
        expected = expected.type if isinstance(expected, inspect.Metadata) else expected
    field = f"{path}.{name}".strip(".")
    if missing:
        return FieldError("missing", field)
    if unknown:
        return FieldError(f"unknown field{did_you_mean(name, [known.name for known in expected.fields])}", field)
    if isinstance(expected, inspect.LiteralType):
        return FieldError(_not_among(list(map(str, expected.values)), value), field)
    return FieldError(f"expected {_describe(expected, value)}, got {_shown(value)}", field)


def _describe(expected: inspect.Type, value: Any) -> str:
    match expected:
        case inspect.UnionType(types=options):
            return " or ".join(_describe(option, value) for option in options)
        case inspect.IntType(le=int(most)) if type(value) in (int, float) and value > most:
            return f"at most {most:,}"
        case inspect.IntType(ge=least):
            return "a whole number" if least is None else f"a whole number of at least {least}"
    return _IN_WORDS[type(expected)]


_IN_WORDS: dict[type, str] = {
    inspect.FloatType: "a number of at least 0",
    inspect.StrType: "a string",
    inspect.BoolType: "true or false",
    inspect.NoneType: "null",
    inspect.ListType: "a list",
    inspect.TupleType: "an empty list",
    inspect.StructType: "an object",
}


def _not_among(choices: Collection[str], value: Any) -> str:
    return f"expected one of {', '.join(choices)}, got {_shown(value)}{did_you_mean(value, choices)}"


def _shown(value: Any) -> str:
    text = json.dumps(value, default=repr, skipkeys=True)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
