"""A log too long for memory. Its validated lines wait in a temporary file, and only a few numbers a request stay here.

The lines are stored in *segments*. Within one, each request's lines lie together in an *extent*, so that a few reads
fetch some whole requests. A table after the text gives back the order of the log.
"""

import json
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, compress, count, islice
from typing import Any, NamedTuple, overload

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from harness.events.log import FIELDS, Event, Observation, carried
from harness.events.schema import decode_events, parse_events, row_decoder
from harness.util.scratch import Place, Scratch

_AT_A_TIME = 512
"""Lines. Few enough for the processor's cache, and for memory even if each names thousands of blocks."""
_SEGMENT_CHARACTERS = 1_000_000

_KINDS = tuple(FIELDS)
_ROW = np.dtype([("start", np.int64), ("end", np.int64), ("t_ms", np.float64), ("kind", np.uint8)])
_EXTENT = np.dtype([("hash", np.int64), ("start", np.int64), ("size", np.int64)])


class _Segment(NamedTuple):
    digest: bytes
    """Of the lines as they came."""
    carried: Observation
    """By the log up to its end."""
    counts: dict[str, int]
    text: Place
    rows: Place
    requests: Place
    extents: Place


class Spooler:
    """Takes the lines after a header. While they are those of `like`, it keeps no second copy. Raises InputError."""

    def __init__(self, file: str, first_number: int, like: "Spool | None" = None) -> None:
        self._file, self._number = file, first_number
        self._scratch: Scratch = like.scratch if like else Scratch(file)
        self._like = like
        self._segments: list[_Segment] = []
        self._carried: Observation = {}
        self._lines: list[str] = []
        self._characters = 0

    def extend(self, lines: Iterable[str]) -> None:
        lines = iter(lines)
        # However the lines come, equal ones must give equal segments.
        while batch := list(islice(lines, _AT_A_TIME - len(self._lines) % _AT_A_TIME)):
            self._lines += batch
            self._characters += sum(map(len, batch))
            if self._characters >= _SEGMENT_CHARACTERS and not len(self._lines) % _AT_A_TIME:
                self._end_segment()

    def finish(self) -> "Spool":
        self._end_segment()
        if self._like and self._like.segments == self._segments:
            return self._like
        return Spool(self._scratch, self._segments)

    def _end_segment(self) -> None:
        lines, number, at = self._lines, self._number, len(self._segments)
        self._lines, self._number, self._characters = [], number + len(lines), 0
        digest = xxh3_128_digest("\n".join(lines).encode(errors="surrogatepass"))
        for segment in self._like.segments[at : at + 1] if self._like else ():
            if segment.digest == digest:
                self._segments.append(segment)
                self._carried = segment.carried
                return
        if lines:
            self._like = None
        columns = _Columns()
        for start in range(0, len(lines), _AT_A_TIME):
            batch = lines[start : start + _AT_A_TIME]
            columns.add(self._validated(batch, number + start), batch)
        if columns.lines:
            self._segments.append(self._stored(columns, digest))

    def _validated(self, lines: list[str], first_number: int) -> list[Any]:
        """Return a row for each event, and leave in `lines` what the quick decoders take."""
        if len(self._carried) > 1:  # A decoder of one kind would not ask for `kind`.
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                return list(map(row_decoder(tuple(self._carried.items())), lines))
        # This reader names the error, or accepts the line: a new kind, fewer fields, a blank line, `4.0` as a count.
        events = list(parse_events(enumerate(lines, first_number), self._file))
        before = self._carried
        self._carried = before | {kind: fields & before.get(kind, fields) for kind, fields in carried(events).items()}
        lines[:] = map(json.dumps, events)
        return list(map(row_decoder(tuple(self._carried.items())), lines)) if lines else []

    def _stored(self, columns: "_Columns", digest: bytes) -> _Segment:
        owners = np.frombuffer(columns.owners, np.int64)
        order = np.argsort(owners, kind="stable")
        text = ("\n".join(map(columns.lines.__getitem__, order.tolist())) + "\n").encode()
        edges = np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1)
        place = self._scratch.put(text)

        table = np.empty(len(order), _ROW)
        table["start"][order], table["end"][order] = edges[:-1], edges[1:]
        table["t_ms"], table["kind"] = columns.times, columns.kinds

        requests, starts = list(columns.numbers)[1:], edges[np.cumsum(np.bincount(owners))]
        extents = np.empty(len(requests), _EXTENT)
        extents["hash"], extents["size"] = _hashes(requests), np.diff(starts)
        extents["start"] = starts[:-1] + place[0]

        counts = dict(zip(_KINDS, np.bincount(table["kind"], minlength=len(_KINDS)).tolist(), strict=True))
        others = map(self._scratch.put, (table.tobytes(), msgspec.msgpack.encode(requests), extents.tobytes()))
        return _Segment(digest, self._carried, counts, place, *others)


class _Columns:
    """The lines of a segment, with what its tables need of each."""

    def __init__(self) -> None:
        self.numbers: dict[str | None, int] = defaultdict(count(1).__next__, {None: 0})
        """Of the requests, in order of appearance."""
        self.lines: list[str] = []
        self.owners, self.times, self.kinds = array("q"), array("d"), array("B")

    def add(self, rows: list[Any], lines: list[str]) -> None:
        numbers = self.numbers
        self.lines += lines
        self.owners.fromlist([numbers[row.request] for row in rows])
        self.times.fromlist([row.t_ms for row in rows])
        self.kinds.frombytes(bytes([row.code for row in rows]))


def _hashes(requests: Iterable[str | None]) -> NDArray[np.int64]:
    return np.fromiter(map(hash, requests), np.int64)


class Selection(Sequence[Event]):
    """The events of some kinds, in the log's order. Each use decodes them afresh, so they are never identical."""

    def __init__(self, scratch: Scratch, segments: Sequence[_Segment], kinds: Collection[str]) -> None:
        self.scratch = scratch
        self.segments = [segment for segment in segments if any(segment.counts[kind] for kind in kinds)]
        self._is_wanted = np.array([kind in kinds for kind in _KINDS])
        self._firsts = [0, *accumulate(sum(segment.counts[kind] for kind in set(kinds)) for segment in self.segments)]
        self._latest: tuple[int, NDArray[Any]] | None = None
        """The segment that was last indexed into, with its rows."""

    def __len__(self) -> int:
        return self._firsts[-1]

    @overload
    def __getitem__(self, index: int) -> Event: ...

    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...

    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        at = bisect_right(self._firsts, position) - 1
        if self._latest is None or self._latest[0] != at:
            self._latest = at, self._rows(self.segments[at])
        start, end, _, _ = self._latest[1][position - self._firsts[at]].item()
        return decode_events(self.scratch.get((self.segments[at].text[0] + start, end - start)))[0]

    def __iter__(self) -> Iterator[Event]:
        return chain.from_iterable(self.pieces())

    def __reversed__(self) -> Iterator[Event]:
        return chain.from_iterable(self.pieces(step=-1))

    def pieces(self, step: int = 1) -> Iterator[list[Event]]:
        for segment in self.segments[::step]:
            rows, text = self._rows(segment)[::step], self.scratch.get(segment.text)
            for at in range(0, len(rows), _AT_A_TIME):
                starts, ends = (rows[edge][at : at + _AT_A_TIME].tolist() for edge in ("start", "end"))
                yield decode_events(b"".join([text[start:end] for start, end in zip(starts, ends, strict=True)]))

    def times(self) -> Iterator[float]:
        return chain.from_iterable(self._rows(segment)["t_ms"].tolist() for segment in self.segments)

    def _rows(self, segment: _Segment) -> NDArray[Any]:
        rows = np.frombuffer(self.scratch.get(segment.rows), _ROW)
        wanted: NDArray[Any] = rows[self._is_wanted[rows["kind"]]]
        return wanted


class Spool(Selection):
    """All the events of one log. A request is found by the 64-bit hash of its id, which is smaller than the id."""

    def __init__(self, scratch: Scratch, segments: Sequence[_Segment]) -> None:
        super().__init__(scratch, segments, _KINDS)
        self.carried = segments[-1].carried if segments else {}
        extents = np.frombuffer(b"".join(scratch.get(segment.extents) for segment in segments), _EXTENT)
        order = np.argsort(extents["hash"], kind="stable")
        hashes = extents["hash"][order]
        begins = np.ones(len(order), np.bool_)
        begins[1:] = hashes[1:] != hashes[:-1]
        self.request_count = int(np.count_nonzero(begins))
        # One more request, without extents, ends each search.
        self._hashes = np.append(hashes[begins], np.iinfo(np.int64).max)
        self._first_extents = np.append(np.flatnonzero(begins), [len(order)] * 2).astype(np.uint32)
        self._starts, self._sums = extents["start"][order], np.append(0, np.cumsum(extents["size"][order]))
        self._is_first = np.empty(len(order), np.bool_)
        """For each extent in the order of the file, whether its request has no earlier one."""
        self._is_first[order] = begins

    def has_requests_of(self, other: "Spool") -> bool:
        return np.array_equal(self._hashes, other._hashes)

    def of_kinds(self, kinds: Collection[str]) -> Selection:
        return Selection(self.scratch, self.segments, kinds)

    def requests(self) -> Iterator[str]:
        """Yield the ids in order of appearance."""
        segments = (msgspec.msgpack.decode(self.scratch.get(segment.requests)) for segment in self.segments)
        return compress(chain.from_iterable(segments), self._is_first.data)

    def sizes(self, requests: Sequence[str]) -> list[int]:
        """Return the bytes of each request's lines."""
        first, end = self._extents_of(requests)
        sizes: list[int] = (self._sums[end] - self._sums[first]).tolist()
        return sizes

    def events_of(self, requests: Sequence[str]) -> list[Event]:
        """Only each request's own order is that of the log."""
        first, end = self._extents_of(requests)
        counts = end - first
        extents = np.repeat(end - np.cumsum(counts), counts) + np.arange(counts.sum())
        if not len(extents):
            return []
        extents = extents[np.argsort(self._starts[extents])]
        starts = self._starts[extents]
        ends = starts + self._sums[extents + 1] - self._sums[extents]
        gaps = starts[1:] != ends[:-1]
        starts, ends = starts[np.append(True, gaps)], ends[np.append(gaps, True)]
        places = zip(starts.tolist(), (ends - starts).tolist(), strict=True)
        return decode_events(b"".join(map(self.scratch.get, places)))

    def _extents_of(self, requests: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        hashes = _hashes(requests)
        at = self._hashes.searchsorted(hashes)
        ends = self._first_extents[at + (self._hashes[at] == hashes)]
        return self._first_extents[at].astype(np.int64), ends.astype(np.int64)
