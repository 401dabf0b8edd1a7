"""Reading and writing event logs."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import msgspec

from harness.errors import InputError, Problem
from harness.events.log import FIELDS, Event, EventLog, Header
from harness.events.schema import FieldError, parse_events, parse_header, read_event, read_header
from harness.util.files import write_atomically
from harness.util.text import display_name, read_lines

if TYPE_CHECKING:
    from harness.events.spool import Spooler

LONG = 20_000
"""Events from which a log is not held in memory."""

_KEY_ORDER = {kind: ("t_ms", "kind", "request", *fields) for kind, fields in FIELDS.items()}
_OTHER_TIMES = {name for fields in FIELDS.values() for name in fields if name.endswith("_ms")}
_HEADER_START = ("format", "version", "target", "target_version", "clock")
_EVENTS_A_WRITE = 2048

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_encode_quickly = msgspec.json.Encoder().encode_lines


def read_log(path: str | os.PathLike[str]) -> EventLog:
    """Read and validate a log. `-` is standard input. Raises InputError."""
    return parse_log(read_lines(path), display_name(path))


def parse_log(lines: Iterable[str], file: str) -> EventLog:
    """Validate the lines of a log; `file` names them in errors. Only shape is checked: order is for the judges."""
    numbered = enumerate(lines, start=1)
    return EventLog(parse_header(numbered, file)[1], list(parse_events(numbered, file)))


def open_log(path: str | os.PathLike[str], like: EventLog | None = None) -> EventLog:
    """As `read_log`, but a long log stays on disk. As far as it has the lines of `like`, the two share one copy."""
    return spool_log(read_lines(path), display_name(path), like)


def spool_log(lines: Iterable[str], file: str, like: EventLog | None = None) -> EventLog:
    """As `open_log`, for lines without their ends."""
    lines = iter(lines)
    number, header = parse_header(enumerate(lines, start=1), file)
    start = list(islice(lines, LONG))
    if len(start) < LONG:
        return EventLog(header, list(parse_events(enumerate(start, number + 1), file)))
    spool = spooler(file, number + 1, like)
    spool.extend(chain(start, lines))
    return EventLog(header, spool.finish())


def spool_events(events: Iterable[Event], file: str) -> Sequence[Event]:
    """Keep valid events: in a list or, if they are many, on disk."""
    events = iter(events)
    batch = list(islice(events, LONG))
    if len(batch) < LONG:
        return batch
    spool = spooler(file, 2, None)
    while batch:
        spool.extend(event_lines(batch).split("\n")[:-1])
        batch = list(islice(events, _EVENTS_A_WRITE))
    return spool.finish()


def spooler(file: str, first_number: int, like: EventLog | None) -> "Spooler":
    # It needs numpy, which takes longer to import than a short log to judge.
    from harness.events.spool import Spool, Spooler

    return Spooler(file, first_number, like.events if like and isinstance(like.events, Spool) else None)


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
    yield header_line(log.header)
    for event in log.events:
        yield _encode(_in_order(event)) + "\n"


def write_log(log: EventLog, path: str | os.PathLike[str]) -> None:
    """Write a log atomically. `-` is standard output."""
    with write_atomically(path) as stream:
        stream.write(header_line(log.header))
        events = map(_in_order, log.events)
        while batch := list(islice(events, _EVENTS_A_WRITE)):
            stream.write(event_lines(batch))


def header_line(header: Header) -> str:
    start = {key: header[key] for key in _HEADER_START if key in header}
    return _encode(start | json.loads(json.dumps(header, sort_keys=True))) + "\n"


def event_lines(events: Sequence[Event]) -> str:
    """The lines of events whose keys are in order. The bytes are the standard library's, which goldens hold."""
    with suppress(TypeError, UnicodeError):
        text = _encode_quickly(events).decode()
        times: list[Any] = [event["t_ms"] for event in events]
        times += [event[name] for name in _OTHER_TIMES if name in text for event in events if name in event]
        # msgspec is ten times as fast, but spells exponents, NaN and unprintable characters in its own way.
        plain = set(map(type, times)) <= {float} and min(filter(None, times), default=1) >= 1e-4 and sum(times) < 1e16
        if plain and text.isascii() and "\x7f" not in text:
            return text
    return "".join([_encode(_in_order(event)) + "\n" for event in events])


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
