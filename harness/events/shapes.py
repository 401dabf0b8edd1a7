"""Shapes of JSON values. Each is stated once, and gives a JSON Schema, a reader and a type for fast decoding."""

import json
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from types import GenericAlias
from typing import Annotated, Any, Literal

from msgspec import Meta

_LARGEST_COUNT = 2**63 - 1


class ShapeError(Exception):
    """A value has the wrong shape. `path` leads to it from the outermost object."""

    def __init__(self, message: str, *path: str) -> None:
        super().__init__(message)
        self.path = list(path)


@dataclass(frozen=True, slots=True)
class Shape:
    schema: dict[str, Any]
    read: Callable[[Any], Any]
    """Returns the value in its canonical type (`4.0` as a count is `4`), or raises ShapeError."""
    annotation: Any = None
    """For msgspec. It may refuse what `read` accepts, but never the reverse. Objects have none."""


def _expected(what: str, value: Any) -> ShapeError:
    shown = json.dumps(value)
    return ShapeError(f"expected {what}, got {shown if len(shown) <= 40 else shown[:37] + '...'}")


def _guess(word: Any, known: Collection[str]) -> str:
    matches = get_close_matches(word, known, n=1) if isinstance(word, str) else []
    return "".join(f" (did you mean {match!r}?)" for match in matches)


def integer(minimum: int | None = None) -> Shape:
    """With a minimum it is a count, which judges turn into floats; without one, a hash of any size."""
    maximum = None if minimum is None else _LARGEST_COUNT

    def read(value: Any) -> int:
        whole = int(value) if type(value) is float and value.is_integer() else value
        if maximum and type(whole) is int and whole > maximum:
            raise _expected(f"at most {maximum:,}", value)
        if type(whole) is int and (minimum is None or whole >= minimum):
            return whole
        raise _expected("a whole number" if minimum is None else f"a whole number of at least {minimum}", value)

    schema = {"type": "integer"} | ({} if minimum is None else {"minimum": minimum, "maximum": maximum})
    return Shape(schema, read, Annotated[int, Meta(ge=minimum, le=maximum)])


def non_negative_number() -> Shape:
    largest = sys.float_info.max

    def read(value: Any) -> float:
        if type(value) in (float, int) and 0 <= value <= largest:
            return float(value)
        raise _expected("a number of at least 0", value)

    return Shape({"type": "number", "minimum": 0, "maximum": largest}, read, Annotated[float, Meta(ge=0)])


def _of_type(python_type: type, json_type: str, what: str) -> Shape:
    def read(value: Any) -> Any:
        if type(value) is python_type:
            return value
        raise _expected(what, value)

    return Shape({"type": json_type}, read, python_type)


TEXT = _of_type(str, "string", "a string")
BOOLEAN = _of_type(bool, "boolean", "true or false")


def one_of(*words: str) -> Shape:
    # Handing out the one stored string keeps a million events from each holding a copy.
    known = {word: word for word in words}

    def read(value: Any) -> str:
        if type(value) is str and value in known:
            return known[value]
        raise ShapeError(f"{_expected('one of ' + ', '.join(words), value)}{_guess(value, words)}")

    return Shape({"enum": list(words)}, read, Literal[words])


def nullable(shape: Shape) -> Shape:
    schema = {"anyOf": [shape.schema, {"type": "null"}]}
    return Shape(schema, lambda value: None if value is None else shape.read(value), shape.annotation | None)


def list_of(shape: Shape) -> Shape:
    def read(value: Any) -> list[Any]:
        if type(value) is list:
            return list(map(shape.read, value))
        raise _expected("a list", value)

    return Shape({"type": "array", "items": shape.schema}, read, GenericAlias(list, shape.annotation))


def record(fields: Mapping[str, Shape], required: Collection[str] = (), *, closed: bool = True) -> Shape:
    """An object, read in place. A closed one refuses other keys, since a misspelt field would go unchecked."""
    readers = {name: shape.read for name, shape in fields.items()}

    def read(value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise _expected("an object", value)
        for name, item in value.items():
            if name in readers:
                try:
                    value[name] = readers[name](item)
                except ShapeError as error:
                    error.path.insert(0, name)
                    raise
            elif closed:
                raise ShapeError(f"unknown field{_guess(name, fields)}", name)
        for name in required:
            if name not in value:
                raise ShapeError("missing", name)
        return value

    schema: dict[str, Any] = {"type": "object", "properties": {name: shape.schema for name, shape in fields.items()}}
    if required:
        schema["required"] = list(required)
    if closed:
        schema["additionalProperties"] = False
    return Shape(schema, read)
