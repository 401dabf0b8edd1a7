"""What a trace reader is given (`TraceFile`), what it returns (`Workload`), and helpers that readers share."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.util.integers import cdiv
from harness.util.text import StrPath, display_name, read_lines, read_text
from harness.workload.request import Request

if TYPE_CHECKING:
    from harness.workload.formats.measured import Recording


HEAD_LINES = 50
CUT_SHORT = "the file may have been cut short; if so, remove this last line"

# Reasons for leaving a row out, as the summary gives them.
EMPTY = "without a prompt or an output"
OUTSIDE = "outside the time window"
PAST_THE_LIMIT = "past --max-requests"


class TraceFile:
    """A trace's file, read no further than its reader asks, since some hold gigabytes."""

    def __init__(self, name: str, text: str | None = None) -> None:
        """Without `text`, `name` is the path."""
        self.name = name
        self._text = text

    @classmethod
    def at(cls, path: StrPath) -> "TraceFile":
        # A pipe can be read only once.
        is_plain = os.fspath(path) != "-" and os.path.isfile(path)
        return cls(display_name(path), None if is_plain else read_text(path))

    @property
    def text(self) -> str:
        if self._text is None:
            self._text = read_text(self.name)
        return self._text

    @cached_property
    def head(self) -> list[str]:
        """The first lines that are not blank, stripped: enough to tell the format by."""
        return list(islice(filter(None, map(str.strip, self.lines())), HEAD_LINES))

    def lines(self) -> Iterator[str]:
        return read_lines(self.name) if self._text is None else iter(self._text.split("\n"))

    def ends_at(self, line: int) -> bool:
        return not any(map(str.strip, islice(self.lines(), line, None)))

    def empty(self) -> InputError:
        return InputError(Problem("the trace has no rows", self.name))


@dataclass(slots=True)
class Workload:
    """Requests, and how they were read. The first arrival is at 0, and times are divided by `speedup_of(spec)`."""

    requests: list[Request]
    warnings: list[Problem] = field(default_factory=list)
    block_size: int | None = None
    """Tokens for each hash id, if the workload sets that itself."""
    times: str | None = None
    """How times were read, such as "in s", if not by `Trace.time_unit`."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many rows gave no request, by reason."""
    last_line: int | None = None
    """Where reading stopped, if before the end."""
    max_in_flight: int | None = None
    """The size of the closed loop that a recording was made in, if it is to be replayed so."""
    sharing: str | None = None
    """For the summary: where shared prefixes come from, if not from the trace's own hash ids."""
    notes: list[str] = field(default_factory=list)
    """What else the summary must say of how the trace was read."""


@dataclass(frozen=True, slots=True)
class Reader:
    """The code of one trace format. Its row in `harness.spec.trace_formats` has the name, the keys and the options."""

    read: Callable[[Sequence[TraceFile], Trace, ReplaySpec], Workload]
    """Gets one file, unless the format has the option `more_paths`. The caller applies `max_requests` afterwards."""
    recognises: Callable[[Mapping[str, Any], TraceFile], bool] = lambda _row, _file: True
    """Confirms the format, given a first row that has one of its keys."""
    applies_window: bool = False
    """Whether `read` applies the time window itself. Otherwise the caller cuts it out of the whole trace."""
    runs: "Callable[[TraceFile], list[Recording]] | None" = None
    """For a format with measured latencies: reads the runs of a file, for `harness calibrate`."""


class NoStartTimesError(UnsupportedError):
    """The trace may be sound, but the run needs a concurrency limit for it."""


def require_concurrency(
    what: str, file: TraceFile, trace: Trace, spec: ReplaySpec, lack: str = "has no start times"
) -> None:
    """Refuse a trace without start times, unless the run is a closed loop and has no time window."""
    if trace.has_window:
        raise UnsupportedError(Problem(f"{what} {lack}, so it has no time window", file.name))
    if not spec.max_in_flight:
        message = f"{what} {lack}, so it needs --replay-concurrency (`max_in_flight` in a spec)"
        raise NoStartTimesError(Problem(message, file.name))


def speedup_of(spec: ReplaySpec) -> float:
    """Return the divisor of arrival times and waits. A closed loop ignores the speed-up."""
    return 1.0 if spec.max_in_flight else spec.arrival_speedup_ratio


def shared_blocks(tokens: int, block_size: int, ratio: float) -> int:
    """Count the blocks of a prompt that its group has in common. Halves round up."""
    whole, fraction = divmod(cdiv(tokens, block_size) * ratio, 1)
    return int(whole) + (fraction >= 0.5)
