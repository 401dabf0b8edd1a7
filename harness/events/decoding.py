"""Typed decoders, which do for many lines what `schema.read_event` does for one, but cannot say what is wrong."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any, TypedDict

from msgspec import UNSET, Struct, defstruct
from msgspec.json import Decoder

from harness.events.log import FIELDS, Event
from harness.events.schema import fields_of
from harness.events.shapes import one_of


def _row_type(kind: str) -> type[Struct]:
    always, own = fields_of(kind)
    required = [(name, shape.annotation) for name, shape in always.items() if name != "kind"]
    return defstruct(
        kind,
        [*required, *((name, shape.annotation, UNSET) for name, shape in own.items())],
        namespace={} if "request" in always else {"request": None},
        tag_field="kind",
        tag=kind,
        forbid_unknown_fields=True,
        gc=False,
    )


def _event_type() -> Any:
    shapes = {name: shape for kind in FIELDS for fields in fields_of(kind) for name, shape in fields.items()}
    shapes["kind"] = one_of(*FIELDS)
    make: Any = TypedDict
    return make("Event", {name: shape.annotation for name, shape in shapes.items()}, total=False)


ROW_TYPES = {kind: _row_type(kind) for kind in FIELDS}

decode_row: Callable[[str], Any] = Decoder(reduce(or_, ROW_TYPES.values())).decode
"""Validates a line. Its fields become attributes, UNSET if absent. Raises msgspec.DecodeError."""

decode_events: Callable[[bytes], list[Event]] = Decoder(_event_type()).decode_lines
"""The events of lines that `decode_row` has accepted."""
