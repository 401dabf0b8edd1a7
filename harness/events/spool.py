"""A log too long for memory: its validated lines wait in a temporary file, and a few numbers about each stay here."""

import json
import tempfile
import weakref
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, repeat
from operator import attrgetter, is_
from sys import intern
from typing import Any, overload

import msgspec
import numpy as np

from harness.errors import InputError, Problem
from harness.events.files import parse_events
from harness.events.kinds import EVENT_TYPES
from harness.events.log import FIELDS, Event, Observation
from harness.events.schema import decode_events, decode_struct

_AT_A_TIME = 512
"""Lines. Few enough for the processor's cache, and for memory even if each names thousands of blocks."""
_NEARBY = 256
"""Lines within this distance are fetched with one read."""


def spooled(lines: Iterator[str], file: str, first_number: int, like: "Spool | None") -> "Spool":
    """Spool the lines after the header. If they are just those of `like`, return that instead. Raises InputError."""
    if like:
        matched, rest = like.match(lines)
        if matched == len(like.times) and not rest:
            return like
        # A pipe cannot be read again, so the lines that did match come back from `like`.
        lines = chain(like.lines(matched), rest, lines)
    return Spool(lines, file, first_number)


class Spool:
    """The event lines of one log, indexed by kind and by request. A position is an event's number, from 0."""

    def __init__(self, lines: Iterator[str], file: str, first_number: int) -> None:
        self.times = array("d")
        self.carried: Observation = {}
        self.requests: dict[str | None, int] = defaultdict(count().__next__)
        """The number of each request, in order of appearance. 0 is for the events that have none."""
        self.requests[None]
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._owners = array("I")
        self._of_kind = {kind: array("I") for kind in FIELDS}
        self._fill(lines, file, first_number)
        self.requests = {request and intern(request): number for request, number in self.requests.items()}
        owners = np.asarray(self._owners)
        self._by_request: Sequence[int] = np.argsort(owners, kind="stable").astype(np.uint32).data
        self._request_starts: Sequence[int] = np.cumsum(np.bincount(owners + 1, minlength=len(self.requests) + 1)).data

    def match(self, lines: Iterator[str]) -> tuple[int, list[str]]:
        """Take batches of lines while they equal this spool's. Return their number, and the other lines taken."""
        for positions in _in_pieces(range(len(self.times))):
            batch = list(islice(lines, len(positions)))
            if _joined(batch) != self.text(positions):
                return positions[0], batch
        return len(self.times), list(islice(lines, 1))

    def lines(self, count: int) -> Iterator[str]:
        """Yield the first `count` lines."""
        for positions in _in_pieces(range(count)):
            yield from self.text(positions).decode().split("\n")[:-1]

    def _fill(self, lines: Iterator[str], file: str, first_number: int) -> None:
        while batch := list(islice(lines, _AT_A_TIME)):
            number, first_number = first_number, first_number + len(batch)
            try:
                rows = list(map(decode_struct, batch))
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                # The line-by-line reader names the error, or accepts the line: a blank line, or `4.0` as a count.
                batch = list(map(json.dumps, parse_events(enumerate(batch, number), file)))
                rows = list(map(decode_struct, batch))
            if batch:
                self._index(rows)
                self._store(batch, file)

    def _index(self, rows: list[Any]) -> None:
        start, places = len(self.times), defaultdict(list)
        for position, row_type in enumerate(map(type, rows), start):
            places[row_type].append(position)
        for row_type, positions in places.items():
            kind, alike = _KINDS[row_type], [rows[position - start] for position in positions]
            self._of_kind[kind].extend(positions)
            self.carried[kind] = frozenset(
                name
                for name in self.carried.get(kind, FIELDS[kind])
                if name != "reason" and not any(map(is_, map(attrgetter(name), alike), repeat(msgspec.UNSET)))
            )
        self.times.fromlist([row.t_ms for row in rows])
        self._owners.fromlist([self.requests[getattr(row, "request", None)] for row in rows])

    def _store(self, lines: list[str], file: str) -> None:
        text = _joined(lines)
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + (self._offsets[-1] + 1)
        self._offsets.frombytes(ends.astype(np.int64).tobytes())
        self._write(text, file)

    def _write(self, text: bytes, file: str) -> None:
        try:
            while text:
                text = text[self._file.write(text) :]
        except OSError as error:
            why = f"cannot keep a working copy in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            raise InputError(Problem(why, file)) from None

    def of_kinds(self, kinds: Iterable[str]) -> Sequence[int]:
        """Return the positions of the events of these kinds, in order."""
        columns = [np.asarray(self._of_kind[kind]) for kind in kinds]
        return np.sort(np.concatenate(columns), kind="stable").data if columns else ()

    def of_request(self, request: str | None) -> Sequence[int]:
        number = self.requests.get(request)
        if number is None:
            return ()
        return self._by_request[self._request_starts[number] : self._request_starts[number + 1]]

    def of_requests(self, requests: Iterable[str]) -> Sequence[int]:
        return sorted(chain.from_iterable(map(self.of_request, requests)))

    def events_at(self, positions: Sequence[int]) -> list[Event]:
        return decode_events(self.text(positions))

    def events_of(self, requests: Iterable[str]) -> list[Event]:
        return self.events_at(self.of_requests(requests))

    def without_request(self) -> Iterator[Sequence[int]]:
        """Yield the positions of the events that have no request, a few at a time."""
        return _in_pieces(self.of_request(None))

    def select(self, positions: Sequence[int]) -> "Selection":
        return Selection(self, positions)

    def count_requests(self, kinds: Iterable[str]) -> int:
        """Count the requests that have an event of these kinds."""
        owners = np.asarray(self._owners)[np.asarray(self.of_kinds(kinds), np.uint32)]
        return int(np.count_nonzero(np.bincount(owners)[1:]))

    def text(self, positions: Sequence[int]) -> bytes:
        """Read the lines at these positions, which must be in order."""
        offsets, lines, done = self._offsets, [], 0
        while done < len(positions):
            near = positions[done : bisect_left(positions, positions[done] + _NEARBY, done)]
            start = self._file.seek(offsets[near[0]])
            text = self._file.read(offsets[near[-1] + 1] - start)
            if near[-1] - near[0] < len(near):
                lines.append(text)
            else:
                lines += [text[offsets[at] - start : offsets[at + 1] - start] for at in near]
            done += len(near)
        return b"".join(lines)


def _in_pieces(positions: Sequence[int]) -> Iterator[Sequence[int]]:
    return (positions[at : at + _AT_A_TIME] for at in range(0, len(positions), _AT_A_TIME))


def _joined(lines: list[str]) -> bytes:
    return ("\n".join(lines) + "\n").encode()


_KINDS = {row_type: kind for kind, row_type in EVENT_TYPES.items()}


class Selection(Sequence[Event]):
    """Some events of a spool, in order. Each use decodes them afresh, so they are equal but never identical."""

    def __init__(self, spool: Spool, positions: Sequence[int]) -> None:
        self._spool = spool
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Event: ...

    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...

    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        if isinstance(index, slice):
            return decode_events(self._spool.text(self._positions[index]))
        return decode_events(self._spool.text([self._positions[index]]))[0]

    def __iter__(self) -> Iterator[Event]:
        return chain.from_iterable(map(self._spool.events_at, _in_pieces(self._positions)))

    def __reversed__(self) -> Iterator[Event]:
        starts = reversed(range(0, len(self), _AT_A_TIME))
        return chain.from_iterable(reversed(self[at : at + _AT_A_TIME]) for at in starts)
