"""The history of a log file. A long one stays on disk, and is judged a part at a time."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from itertools import chain, islice
from typing import TYPE_CHECKING

from harness.checks.history import History, RequestHistory, by_request, in_batches
from harness.events.files import parse_events, parse_header
from harness.events.log import Event, EventLog, Header
from harness.util.text import display_name, read_lines

if TYPE_CHECKING:
    from harness.events.spool import Spool

LONG = 10_000
"""Lines from which a log is not held in memory."""


def read_history(path: str | os.PathLike[str], like: History | None = None) -> History:
    """Read and validate a log. If it has the event lines of `like`, the two share one copy. Raises InputError."""
    file = display_name(path)
    lines = read_lines(path)
    number, header = parse_header(enumerate(lines, start=1), file)
    start = list(islice(lines, LONG))
    if len(start) < LONG:
        return History(EventLog(header, list(parse_events(enumerate(start, number + 1), file))))
    from harness.events.spool import spooled  # It needs numpy, which takes longer to import than a short log to judge.

    known = like.spool if isinstance(like, LongHistory) else None
    return LongHistory(header, spooled(chain(start, lines), file, number + 1, known))


class LongHistory(History):
    """It answers as any history does, but decodes events anew for each use: work on its `parts` where that will do."""

    in_memory = False

    def __init__(self, header: Header, spool: "Spool") -> None:
        self._describe(header, spool.carried)
        self.spool = spool
        self.events = spool.select(range(len(spool.times)))
        self.requests = _StoredRequests(spool)

    def parts(self) -> Iterator[History]:
        yield from map(self.part, in_batches(self.requests, self.size_of))
        for positions in self.spool.without_request():
            yield self._part_with(self.spool.events_at(positions))

    def part(self, requests: Sequence[str]) -> History:
        return self._part_with(self.spool.events_of(requests))

    def of(self, *kinds: str) -> Sequence[Event]:
        return self.spool.select(self.spool.of_kinds(kinds))

    def times(self) -> Iterable[float]:
        return self.spool.times

    def size_of(self, request: str) -> int:
        return len(self.spool.of_request(request))

    def count_requests(self, *kinds: str) -> int:
        return self.spool.count_requests(kinds)

    def has_events_of(self, other: History) -> bool:
        return isinstance(other, LongHistory) and other.spool is self.spool


class _StoredRequests(Mapping[str, RequestHistory]):
    def __init__(self, spool: "Spool") -> None:
        self._spool = spool

    def __len__(self) -> int:
        return len(self._spool.requests) - 1

    def __iter__(self) -> Iterator[str]:
        return (request for request in self._spool.requests if request is not None)

    def __contains__(self, request: object) -> bool:
        return request is not None and request in self._spool.requests

    def __getitem__(self, request: str) -> RequestHistory:
        return by_request(self._spool.events_of([request]))[request]

    def values(self) -> ValuesView[RequestHistory]:
        return _InBatches(self)

    def read_all(self) -> Iterator[RequestHistory]:
        for requests in in_batches(self, lambda request: len(self._spool.of_request(request))):
            yield from by_request(self._spool.events_of(requests)).values()


class _InBatches(ValuesView[RequestHistory]):
    _mapping: _StoredRequests

    def __iter__(self) -> Iterator[RequestHistory]:
        return self._mapping.read_all()
