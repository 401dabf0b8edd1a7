"""Recorded benchmark runs as traces: the requests that completed, under the load that they were sent with."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload.measured import Recording, chosen_run
from harness.workload.reading import OUTSIDE, Format, Reading, require_concurrency
from harness.workload.recorded_loop import closed_loop_of, turns_of
from harness.workload.recorded_reuse import reuse_in_words, share_prefixes
from harness.workload.streaming import Row, select
from harness.workload.trace_file import TraceFile

Runs = Callable[[TraceFile], list[Recording]]


def recorded_format(name: str, runs: Runs, recognises: Callable[[Mapping[str, Any]], bool], *keys: str) -> Format:
    return Format(name, partial(_read, runs), lambda row, _file: recognises(row), ("run",), True, keys=keys, runs=runs)


def _read(read: Runs, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    file = files[0]
    runs = read(file)
    recording = chosen_run(runs, trace.run)
    # Whoever gives a speed-up, even of 1, asks for the recorded times.
    load_is_given = spec.max_in_flight or "arrival_speedup_ratio" in spec.model_fields_set
    if closed_loop := None if load_is_given else closed_loop_of(recording):
        spec = spec.model_copy(update={"max_in_flight": closed_loop})
    if recording.is_sample or not recording.time_unit:
        lack = "lists only a sample of its requests" if recording.is_sample else "has no start times"
        require_concurrency(f"this run, sent {recording.load},", file, trace, spec, lack)
    rows = [
        Row(n, r.id, round(r.arrival_ms * 1e6), r.input_length, r.output_length, session_id=r.session_id)
        for n, r in enumerate(recording.requests)
    ]
    # All of it has been read, so `max_requests` is left to the caller, which counts what it drops.
    selection = select(lambda: rows, file, trace.model_copy(update={"max_requests": len(rows)}))
    if selection.last_line is not None:
        selection.left_out[OUTSIDE], selection.last_line = len(rows) - len(selection.rows), None
    selection.left_out = recording.left_out + selection.left_out
    reading = selection.reading(file, spec, f"in {recording.time_unit}")
    kept = [recording.requests[row.line] for row in selection.rows]
    for request, turn in zip(reading.requests, turns_of(kept), strict=True):
        # In an open loop its own time holds a turn back, in place of the recorded wait.
        request.follows = turn._replace(delay_ms=0.0) if turn and not spec.max_in_flight else turn
    if any(request.reused_tokens for request in kept):
        reading.block_size, unexplained = share_prefixes(reading.requests, kept)
        reading.sharing = reuse_in_words(unexplained)
    if len(runs) > 1:
        reading.notes.append(f"run {trace.run} of {len(runs)}")
    if closed_loop:
        reading.max_in_flight = closed_loop
        reading.notes.append(f"a closed loop of {closed_loop:,}, as recorded")
    elif recording.load.paced and not spec.max_in_flight:
        reading.notes.append(f"sent {recording.load}")
    return reading
