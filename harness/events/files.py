"""Reading and writing event logs."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

import msgspec

from harness.errors import InputError, Problem
from harness.events.log import FIELDS, Event, EventLog, Header
from harness.events.normalize import Normalizer
from harness.events.schema import FieldError, decode_event, decode_struct, read_event, read_header
from harness.util.files import write_atomically
from harness.util.text import display_name, read_lines

_KEY_ORDER = {kind: ("t_ms", "kind", "request", *fields) for kind, fields in FIELDS.items()}
_QUOTED = 60
_HEADER_START = ("format", "version", "target", "target_version", "clock")
_EVENTS_A_WRITE = 2048

# The standard library writes floats as `repr` does, which no upgrade of a dependency can change.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_decode = msgspec.json.Decoder().decode


def read_log(path: str | os.PathLike[str]) -> EventLog:
    """Read and validate a log. `-` is standard input. Raises InputError."""
    return parse_log(read_lines(path), display_name(path))


def parse_log(lines: Iterable[str], file: str) -> EventLog:
    """Validate the lines of a log; `file` names them in errors. Only shape is checked: order is for the judges."""
    numbered = enumerate(lines, start=1)
    return EventLog(parse_header(numbered, file)[1], list(parse_events(numbered, file)))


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
            decode_struct(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if line and not line.isspace():
                yield _parse(read_event, line, file, number)
        else:
            yield decode_event(line)


def _parse(read: Callable[[Any], dict[str, Any]], line: str, file: str, number: int) -> dict[str, Any]:
    try:
        return read(_decode(line))
    except FieldError as error:
        raise InputError(Problem(str(error), file, number, error.field or None)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(Problem(f"not a line of JSON ({error}): {line.strip()[:_QUOTED]!r}", file, number)) from None


def validated(log: EventLog) -> EventLog:
    """Hold a log that a user's code made to the shape that a file must have. Raises InputError."""
    events: list[Event] = []
    header = None
    try:
        header = read_header(log.header)
        events.extend(map(read_event, log.events))
    except FieldError as error:
        place = "header" if header is None else f"events[{len(events)}]"
        raise InputError(Problem(str(error), field=f"{place}.{error.field}".rstrip("."))) from None
    return EventLog(header, events)


def log_lines(log: EventLog) -> Iterator[str]:
    """The lines of a log, each with its newline. Equal logs give equal bytes, however their keys were ordered."""
    yield _header_line(log.header)
    for event in log.events:
        yield _encode(_in_order(event)) + "\n"


def write_log(log: EventLog, path: str | os.PathLike[str]) -> None:
    """Write a log atomically. `-` is standard output."""
    with write_atomically(path) as stream:
        stream.write(_header_line(log.header))
        for start in range(0, len(log.events), _EVENTS_A_WRITE):
            stream.write(_event_lines(log.events[start : start + _EVENTS_A_WRITE]))


class LogWriter:
    """Normalizes and writes a log while it is being made."""

    def __init__(self, stream: TextIO, header: Header) -> None:
        self._stream = stream
        self._normalizer = Normalizer()
        stream.write(_header_line(header))

    def write(self, instants: Iterable[Event]) -> None:
        """An instant may not be split between two calls."""
        self._stream.write(_event_lines(self._normalizer.of(instants)))


def _header_line(header: Header) -> str:
    start = {key: header[key] for key in _HEADER_START if key in header}
    return _encode(start | json.loads(json.dumps(header, sort_keys=True))) + "\n"


def _event_lines(events: list[Event]) -> str:
    """Setting the encoder up costs more than an event does. The seam cannot occur in a string, which escapes `"`."""
    text = _encode([_in_order(event) for event in events])
    return text[1:-1].replace('},{"t_ms":', '}\n{"t_ms":') + "\n" if events else ""


def _in_order(event: Event) -> Event:
    keys = _KEY_ORDER[event["kind"]]
    if tuple(event) == keys[: len(event)] and type(event["t_ms"]) is float and "duration_ms" not in event:
        return event
    ordered = {key: event[key] for key in keys if key in event}
    ordered["t_ms"] = float(ordered["t_ms"])
    if "duration_ms" in ordered:
        ordered["duration_ms"] = float(ordered["duration_ms"])
    # A field outside the vocabulary is kept, so that the reader refuses it instead of its being lost here.
    return ordered if len(ordered) == len(event) else ordered | event | ordered
