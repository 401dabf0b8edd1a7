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
from typing import Any, NamedTuple, overload

import msgspec
import numpy as np

from harness.errors import InputError, Problem
from harness.events.decoding import ROW_TYPES, decode_events, decode_row
from harness.events.files import parse_events
from harness.events.log import FIELDS, Event, Observation

_AT_A_TIME = 512
"""Lines. Few enough for the processor's cache, and for memory even if each names thousands of blocks."""
_NEARBY = 256
"""Lines within this distance are fetched with one read."""
_COPIED_BYTES = 1 << 20


class _Mark(NamedTuple):
    """How far a spool had got after a batch of lines."""

    events: int
    requests: int
    carried: Observation


def spooled(lines: Iterator[str], file: str, first_number: int, like: "Spool | None") -> "Spool":
    """The lines after the header. As far as they are those of `like`, they are not parsed again. Raises InputError."""
    spool = Spool()
    if like:
        shared, rest = like.follow(lines)
        if shared == len(like.times) and not rest:
            return like
        if shared:
            spool.begin_as(like, shared, file)
        lines, first_number = chain(rest, lines), first_number + shared
    spool.fill(lines, file, first_number)
    return spool


class Spool:
    """A position is an event's number in the log, from 0."""

    def __init__(self) -> None:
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
        self._by_request: Sequence[int] = ()
        self._request_starts: Sequence[int] = ()
        self._marks: list[_Mark] = []
        self.like: Spool | None = None
        """The spool whose first `_shared` lines this one has too."""
        self._shared = 0

    def follow(self, lines: Iterator[str]) -> tuple[int, list[str]]:
        """Take lines while they are ours, batch by batch. Returns their number, and the others that were taken."""
        shared = 0
        for mark in self._marks:
            batch = list(islice(lines, mark.events - shared))
            if _joined(batch) != self.text(range(shared, mark.events)):
                return shared, batch
            shared = mark.events
        return shared, list(islice(lines, 1))

    def begin_as(self, like: "Spool", shared: int, file: str) -> None:
        """Start with the lines that `like.follow` has counted."""
        self.like, self._shared = like, shared
        self._marks = [mark for mark in like._marks if mark.events <= shared]
        self.times, self._owners, self._offsets = (
            like.times[:shared],
            like._owners[:shared],
            like._offsets[: shared + 1],
        )
        self._of_kind = {kind: at[: bisect_left(at, shared)] for kind, at in like._of_kind.items()}
        self.carried = dict(self._marks[-1].carried)
        for request in islice(like.requests, self._marks[-1].requests):
            self.requests[request]
        like._file.seek(0)
        while (left := self._offsets[-1] - self._file.tell()) > 0:
            self._write(like._file.read(min(left, _COPIED_BYTES)), file)

    def fill(self, lines: Iterator[str], file: str, first_number: int) -> None:
        """Take all the remaining lines. Raises InputError."""
        while batch := list(islice(lines, _AT_A_TIME)):
            number, first_number = first_number, first_number + len(batch)
            try:
                rows = list(map(decode_row, batch))
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                # The slow reader names the fault, or puts up with it: a blank line, or `4.0` as a count.
                batch = list(map(json.dumps, parse_events(enumerate(batch, number), file)))
                rows = list(map(decode_row, batch))
            if batch:
                self._index(rows)
                self._store(batch, file)
                self._mark()
        self.requests = {request and intern(request): number for request, number in self.requests.items()}
        owners = np.asarray(self._owners)
        self._by_request = np.argsort(owners, kind="stable").astype(np.uint32).data
        self._request_starts = np.cumsum(np.bincount(owners + 1, minlength=len(self.requests) + 1)).data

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
        self._owners.fromlist([self.requests[row.request] for row in rows])

    def _mark(self) -> None:
        carried = self._marks[-1].carried if self._marks else {}
        if carried != self.carried:
            carried = dict(self.carried)
        self._marks.append(_Mark(len(self.times), len(self.requests), carried))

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
        """Positions, in order."""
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
        """The positions of the events that have no request, a few at a time."""
        return _in_pieces(self.of_request(None))

    def select(self, positions: Sequence[int]) -> "Selection":
        return Selection(self, positions)

    def count_requests(self, kinds: Iterable[str]) -> int:
        """How many requests have an event of these kinds."""
        owners = np.asarray(self._owners)[np.asarray(self.of_kinds(kinds), np.uint32)]
        return int(np.count_nonzero(np.bincount(owners)[1:]))

    def text(self, positions: Sequence[int]) -> bytes:
        """The lines at these positions, which must be in order."""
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

    def same_lines(self, ours: Sequence[int], other: "Spool", theirs: Sequence[int]) -> bool:
        """Whether our lines at some positions are, byte for byte, the other's at its own."""
        if len(ours) != len(theirs):
            return False
        for a, b in zip(_in_pieces(ours), _in_pieces(theirs), strict=True):
            known = other is self.like and a[-1] < self._shared and a == b
            if not known and self.text(a) != other.text(b):
                return False
        return True


def _in_pieces(positions: Sequence[int]) -> Iterator[Sequence[int]]:
    return (positions[at : at + _AT_A_TIME] for at in range(0, len(positions), _AT_A_TIME))


def _joined(lines: list[str]) -> bytes:
    return ("\n".join(lines) + "\n").encode()


_KINDS = {row_type: kind for kind, row_type in ROW_TYPES.items()}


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
