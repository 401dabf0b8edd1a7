"""Reading and writing event logs."""

import json
import os
from collections.abc import Iterable, Iterator

import msgspec

from harness.errors import InputError, Problem
from harness.events.kinds import FIELDS
from harness.events.log import Event, EventLog, Header
from harness.events.schema import read_event, read_header
from harness.events.shapes import ShapeError
from harness.files import write_atomically
from harness.text import display_name, read_lines

_KEY_ORDER = {kind: ("t_ms", "kind", "request", *fields) for kind, fields in FIELDS.items()}
_HEADER_START = ("format", "version", "target", "target_version", "clock")

# The standard library writes floats as `repr` does, which no upgrade of a dependency can change.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def read_log(path: str | os.PathLike[str]) -> EventLog:
    """Read and validate a log. `-` is standard input. Raises InputError."""
    return parse_log(read_lines(path), display_name(path))


def parse_log(lines: Iterable[str], file: str) -> EventLog:
    """Validate the lines of a log; `file` names them in errors. Only shape is checked: order is for the judges."""
    decode = msgspec.json.Decoder().decode
    header: Header | None = None
    events: list[Event] = []
    for number, line in enumerate(lines, start=1):
        if not line or line.isspace():
            continue
        try:
            if header is None:
                header = read_header(decode(line))
            else:
                events.append(read_event(decode(line)))
        except ShapeError as error:
            raise InputError(Problem(str(error), file, number, ".".join(error.path) or None)) from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InputError(Problem(f"not a line of JSON ({error})", file, number)) from None
    if header is None:
        raise InputError(Problem("empty: an event log begins with a header line", file))
    return EventLog(header, events)


def log_lines(log: EventLog) -> Iterator[str]:
    """The lines of a log, each with its newline. Equal logs give equal bytes, however their keys were ordered."""
    start = {key: log.header[key] for key in _HEADER_START if key in log.header}
    yield _encode(start | json.loads(json.dumps(log.header, sort_keys=True))) + "\n"
    for event in log.events:
        ordered = {key: event[key] for key in _KEY_ORDER[event["kind"]] if key in event}
        ordered["t_ms"] = float(ordered["t_ms"])
        if "duration_ms" in ordered:
            ordered["duration_ms"] = float(ordered["duration_ms"])
        # A field outside the vocabulary is kept, so that the reader refuses it instead of its being lost here.
        yield _encode(ordered if len(ordered) == len(event) else event | ordered) + "\n"


def write_log(log: EventLog, path: str | os.PathLike[str]) -> None:
    """Write a log atomically. `-` is standard output."""
    with write_atomically(path) as stream:
        stream.writelines(log_lines(log))
