"""Watching one worker of an offline run. What is kept is compact: tokens and hashes are filled in on reading."""

from array import array
from typing import Any, Final, NamedTuple

from harness.engine.scheduler import Scheduler
from harness.engine.sequence import KvEvent, Pass, Sequence
from harness.spec.replay import Capture
from harness.targets.recorder import Recorder
from harness.workload.request import Request

NO_TOKEN: Final = -1
GOES_ON, COMPLETED, REFUSED = range(3)


class Change(NamedTuple):
    """A KV event. A chain is the index of a request whose tokens spell its blocks."""

    at_ms: float
    stored_by: int | None
    runs: list[tuple[int, int, int]]
    tail_first: bool


class Signals:
    """Output signals, in columns."""

    def __init__(self) -> None:
        self.times = array("d")
        self.requests = array("l")
        self.positions = array("l")
        """Of the token in its request's output, or `NO_TOKEN`."""
        self.ends = bytearray()

    def add(self, now: float, sequence: Sequence, position: int, end: int) -> None:
        self.times.append(now)
        self.requests.append(_index(sequence))
        self.positions.append(position)
        self.ends.append(end)


def _index(sequence: Sequence) -> int:
    """A path ends in its request's own chain."""
    return sequence.path[-1][0]


class Recording(Recorder):
    def __init__(self, *, kv_at_pass_start: bool) -> None:
        super().__init__(Capture())
        self.released: list[tuple[float, Request]] = []
        self.signals = Signals()
        self.changes: list[Change] = []
        self.reused: dict[int, int] = {}
        """By request: the cached tokens that its first admission found."""
        self._kv_at_pass_start = kv_at_pass_start

    def arrived(self, now: float, request: Request, *_: Any, **__: Any) -> None:
        self.released.append((now, request))

    def pass_started(self, now: float, rank: Scheduler, result: Pass) -> None:
        for sequence, reused in result.admitted:
            self.reused.setdefault(_index(sequence), reused)
        if self._kv_at_pass_start:
            self._note(now, result.kv)

    def pass_ended(self, now: float, rank: Scheduler, result: Pass, tick: int) -> None:
        if not self._kv_at_pass_start:
            self._note(now, result.kv)
        for sequence in result.outputs:
            if sequence.status == "completed" and not sequence.generated:
                self.signals.add(now, sequence, NO_TOKEN, COMPLETED)
        for sequence, position in result.tokens:
            last = sequence.status == "completed" and position == sequence.generated - 1
            self.signals.add(now, sequence, position, COMPLETED if last else GOES_ON)
        for sequence in result.outputs:
            if sequence.status not in (None, "completed"):
                self.signals.add(now, sequence, NO_TOKEN, REFUSED)

    def _note(self, now: float, events: list[KvEvent]) -> None:
        for sequence, runs, tail_first in events:
            self.changes.append(Change(now, _index(sequence) if sequence else None, runs, tail_first))
