"""For traces in which each row arrives at its own time: keeping the rows of the window as they stream past.

A reader yields `TimedRow`s to `select`, and calls `workload` on the result. That applies the window, the request limit
and the speed-up, leaves out empty rows, and labels sessions.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.errors import InputError, Problem
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.util.formatting import tally
from harness.workload.formats.base import EMPTY, OUTSIDE, PAST_THE_LIMIT, TraceFile, Workload
from harness.workload.parsing.time_unit import NS_IN, SAMPLE_ROWS, infer_unit, truncated_times_error
from harness.workload.request import Request
from harness.workload.window import bounds_ns, empty_window

MOST_ROWS = 3_000_000
"""Kept from one file, unless `max_requests` asks for more."""
LOOK_AHEAD = 100_000
"""Rows past the window that must be in order of time too, before the rest is taken to be."""


class TimedRow(NamedTuple):
    line: int
    id: str | int
    """A number stands for `request_<number>`."""
    time_ns: int
    input_length: int
    output_length: int
    hash_ids: Sequence[int] | None = None
    session_id: str | None = None


@dataclass(slots=True)
class Selection:
    """The rows that `select` kept, and what it saw of the others."""

    rows: list[TimedRow] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    last_line: int | None = None
    earliest_ns: int = 0
    latest_ns: int = 0
    sample: list[TimedRow] = field(default_factory=list)
    """The first rows, inside the window or not."""

    @property
    def _evidence(self) -> list[TimedRow]:
        return max(self.sample, self.rows, key=len)

    def truncated_times_error(self) -> str | None:
        return truncated_times_error([row.time_ns for row in self._evidence], "ns")

    def infer_unit(self, usual: str, file: TraceFile, *, has_long_gaps: bool = False) -> str:
        """Infer the unit of the times, which were read in the `usual` unit of their format."""
        rows = self._evidence
        tokens = sum(row.input_length + row.output_length for row in rows)
        return infer_unit(
            [row.time_ns / NS_IN[usual] for row in rows], tokens, usual, file.name, has_long_gaps=has_long_gaps
        )

    def workload(self, file: TraceFile, spec: ReplaySpec, times: str) -> Workload:
        if not self.rows:
            if self.left_out[OUTSIDE]:
                raise empty_window(file, self.latest_ns - self.earliest_ns, whole=self.last_line is None)
            if reasons := tally(self.left_out):
                raise InputError(Problem(f"every row is left out: {reasons}", file.name))
            raise file.empty()
        start, speedup = min(row.time_ns for row in self.rows), spec.arrival_speedup_ratio
        requests = [
            Request(
                index,
                f"request_{row.id}" if isinstance(row.id, int) else row.id,
                0.0 if spec.max_in_flight else (row.time_ns - start) / 10**6 / speedup,
                row.input_length,
                row.output_length,
                row.hash_ids,
            )
            for index, row in enumerate(self.rows)
        ]
        if spec.session_metadata or spec.max_in_flight or any(row.session_id for row in self.rows):
            turns: Counter[str] = Counter()
            for request, row in sorted(zip(requests, self.rows, strict=True), key=lambda pair: pair[1].time_ns):
                session = request.session_id = row.session_id or request.id
                request.turn_index = turns[session]
                turns[session] += 1
        return Workload(requests, times=times, left_out=self.left_out, last_line=self.last_line)


def select(
    rows: Callable[[], Iterable[TimedRow | str]], file: TraceFile, trace: Trace, empty: str = EMPTY
) -> Selection:
    """Keep the rows of the window. `rows` yields a row or a reason to omit one; `empty` is that for a length of 0."""
    selection, origin = _scan(rows(), file, trace, empty, None)
    if trace.has_window and origin is not None and selection.earliest_ns < origin:
        # The window counts from the earliest row, which was not the first.
        selection, _ = _scan(rows(), file, trace, empty, selection.earliest_ns)
    return selection


def _scan(
    rows: Iterable[TimedRow | str], file: TraceFile, trace: Trace, empty: str, origin: int | None
) -> tuple[Selection, int | None]:
    found = Selection()
    kept, left_out, sample = found.rows, found.left_out, found.sample
    start, end = bounds_ns(trace)
    has_window, most = trace.has_window, trace.max_requests or MOST_ROWS
    in_order, outside, past = origin is None, 0, 0
    earliest = latest = origin or 0
    for row in rows:
        if isinstance(row, str):
            left_out[row] += 1
            continue
        if len(sample) < SAMPLE_ROWS:
            sample.append(row)
        time = row.time_ns
        if origin is None:
            origin = earliest = latest = time
        if time >= latest:
            latest = time
        else:
            in_order, earliest = False, min(earliest, time)
        if has_window and not start <= time - origin < end:
            outside += 1
            past += time - origin >= end
            if in_order and past > LOOK_AHEAD:
                found.last_line = row.line
                break
        elif not (row.input_length and row.output_length):
            left_out[empty] += 1
        elif len(kept) < most:
            kept.append(row)
        elif not trace.max_requests:
            advice = "choose a part with --trace-duration-seconds, or say how many to take with --max-requests"
            raise InputError(Problem(f"there are over {most:,} requests; {advice}", file.name))
        elif in_order or not has_window:
            found.last_line = kept[-1].line
            break
        else:
            left_out[PAST_THE_LIMIT] += 1
    if outside:
        left_out[OUTSIDE] = outside
    found.earliest_ns, found.latest_ns = earliest, latest
    return found, origin
