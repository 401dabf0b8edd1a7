"""The keys that a model knows, and a document's keys in another letter case."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from harness.spec.messages import FieldPath

_Shape = Mapping[str, Any]
"""Each known key, with the shape of what it holds. A list has the shape of its items."""

_ANY_NAME = "*"
"""In a shape, the keys that the user chooses, such as the names of models."""


def keys_at(model: type[BaseModel], path: FieldPath) -> set[str]:
    """The keys that an object may have there, in any branch of a union."""
    shape = _shape_of(model)
    for part in path:
        if isinstance(part, str):
            shape = shape.get(part) or shape.get(_ANY_NAME, {})
    return shape.keys() - {_ANY_NAME}


def places_of_keys(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    """The path of every key, at any depth and in any branch of a union, without the indexes of lists."""
    return _places(_shape_of(model), ())


def _places(shape: _Shape, at: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for key, inner in shape.items():
        if key != _ANY_NAME:
            yield (*at, key)
            yield from _places(inner, (*at, key))


def respell(data: Any, model: type[BaseModel]) -> dict[FieldPath, str]:
    """Turn `Block_Size` and `blockSize` into `block_size`, in place. Returns each new key by its path as written."""
    return dict(_respelt(data, _shape_of(model), ()))


def _respelt(data: Any, shape: _Shape, at: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _respelt(item, shape, (*at, index))
    elif isinstance(data, dict):
        for written in list(data):
            key = written
            # Without a capital it is a misspelling, as in `max_inflight`.
            if key not in shape and key != key.lower():
                key = next((name for name in shape if name not in data and folded(name) == folded(key)), key)
            if key != written:
                data[key] = data.pop(written)
                yield (*at, written), key
            if inner := shape.get(key) or shape.get(_ANY_NAME):
                yield from _respelt(data[key], inner, (*at, written))


def folded(key: str) -> str:
    return re.sub("[_ -]", "", key.lower())


@cache
def _shape_of(model: type[BaseModel]) -> _Shape:
    return {field.alias or name: _shape_in(field.annotation) for name, field in model.model_fields.items()}


def _shape_in(annotation: Any) -> _Shape:
    if get_origin(annotation) is dict:
        return {_ANY_NAME: _shape_in(get_args(annotation)[1])}
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return _shape_of(annotation)
    shape: _Shape = {}
    for argument in get_args(annotation):
        shape = _joined(shape, _shape_in(argument))
    return shape


def _joined(one: _Shape, other: _Shape) -> _Shape:
    return {key: _joined(one.get(key, {}), other.get(key, {})) for key in (*one, *other)}
