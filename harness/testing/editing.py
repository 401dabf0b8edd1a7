"""Reading and changing spec documents as plain data, by field path."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Final

from harness.spec.messages import FieldPath

Json = dict[str, Any]

DROP: Final = object()
"""In place of a value: remove the key."""


def fields(value: Any, at: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield every key at any depth, with its value. A key comes before those inside it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (*at, key), inner
            yield from fields(inner, (*at, key))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, inner in enumerate(value):
            yield from fields(inner, (*at, index))


def value_at(spec: Json, path: FieldPath) -> Any:
    """Return a field's value, or None if there is no such field."""
    value: Any = spec
    for step in path:
        if value is None:
            break
        value = value.get(step) if isinstance(value, dict) else value[step]
    return value


def changed(spec: Json, changes: Iterable[tuple[FieldPath, Any]]) -> Json:
    """Return a copy, which shares what did not change. A field inside one that is gone is passed over."""
    spec = dict(spec)
    own = {id(spec): spec}
    for path, value in changes:
        if value_at(spec, path[:-1]) is None:
            continue
        holder: Any = spec
        for step in path[:-1]:
            if id(holder[step]) not in own:
                holder[step] = copy(holder[step])
                own[id(holder[step])] = holder[step]
            holder = holder[step]
        if value is DROP:
            holder.pop(path[-1], None)
        else:
            holder[path[-1]] = value
    return spec
