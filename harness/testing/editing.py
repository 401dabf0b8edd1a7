"""Reading and changing spec documents as plain data, by field path."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Final

from harness.spec.messages import FieldPath
from harness.spec.replay import ReplaySpec

Json = dict[str, Any]

DROP: Final = object()
"""In place of a value: remove the key."""

_DEFAULT_TRACE_BLOCK = ReplaySpec.model_fields["trace_block_size"].default


def fields(value: Any, at: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield every key at any depth, with its value. A key comes before those inside it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (*at, key), inner
            yield from fields(inner, (*at, key))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, inner in enumerate(value):
            yield from fields(inner, (*at, index))


def ranks(spec: Json) -> list[tuple[FieldPath, Json]]:
    """List each pool's `rank`, with its path."""
    return [(path, rank) for path, rank in fields(spec["engine"], ("engine",)) if path[-1] == "rank"]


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


def with_requests(spec: Json, kept: Iterable[str]) -> Json:
    """Drop the other requests and their faults. A turn then follows the last one before it that is left."""
    ids = set(kept)
    stand_ins: dict[str, str | None] = {}
    rows = []
    for row in spec["requests"]:
        before = stand_ins[row["follows"]["request_id"]] if "follows" in row else None
        stand_ins[row["id"]] = row["id"] if row["id"] in ids else before
        if row["id"] not in ids:
            continue
        waits = {
            "follows": before and row["follows"] | {"request_id": before},
            "dependencies": [edge for edge in row.get("dependencies", ()) if edge["request_id"] in ids],
        }
        rows.append({key: waits.get(key, value) for key, value in row.items() if waits.get(key, True)})
    faults = [fault for fault in spec.get("faults", ()) if fault["request"] in ids]
    return changed(spec, [(("requests",), rows), (("faults",), faults or DROP)])


def trimmed(spec: Json) -> Json:
    """Cut hash ids and token ids to what the lengths need."""
    block = spec.get("trace_block_size", _DEFAULT_TRACE_BLOCK)

    def cuts() -> Iterator[tuple[FieldPath, Any]]:
        for index, row in enumerate(spec["requests"]):
            prompt = row["input_tokens"]
            needed = {"hash_ids": -(-prompt // block), "input_token_ids": prompt}
            for key, count in (*needed.items(), ("output_token_ids", row["output_tokens"])):
                if len(row.get(key, ())) > count:
                    yield ("requests", index, key), row[key][:count]

    return changed(spec, cuts())
