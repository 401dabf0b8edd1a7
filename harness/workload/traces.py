"""Reading a spec's trace, whatever its format, and saying how it was read."""

import os

from harness.errors import InputError, Problem
from harness.spec.documents import locate
from harness.spec.flags import Overlay
from harness.spec.replay import ReplaySpec
from harness.spec.wording import FieldPath
from harness.spec.workload import Trace
from harness.spec.workload_rules import idle_sharing
from harness.words import counted, tally
from harness.workload.formats import format_of
from harness.workload.graph import first_requests
from harness.workload.reading import PAST_THE_LIMIT, Format, Reading
from harness.workload.trace_file import TraceFile

_FORMAT_OPTIONS = ("more_paths", "time_unit", "delay_unit", "run", "shared_prefix_ratio", "num_prefix_groups")


def read_trace(spec: ReplaySpec, overlay: Overlay, files: list[TraceFile] | None) -> tuple[Reading, str]:
    """The requests, and their origin in words. `files` are the trace's, if they are open already."""
    trace = spec.trace
    assert trace is not None
    if files is None:
        files = [_trace_file(overlay, ("trace", "path"), trace.path)]
        files += [_trace_file(overlay, ("trace", "more_paths", n), path) for n, path in enumerate(trace.more_paths)]
    # Of the files of a rotated trace, the first may be empty.
    form = format_of(trace.format, next((file for file in files if file.head), files[0]))
    if trace.more_paths and "more_paths" not in form.options:
        message = f"only a dynamo request trace may be in several files, or a weka trace; not {form.name}"
        raise InputError(Problem(message, files[1].name))
    reading = _read(form, files, trace, spec)
    reading.warnings += locate(_idle_options(form, reading, trace, spec), overlay)
    return reading, _origin(form, reading, trace, spec)


def _trace_file(overlay: Overlay, field: FieldPath, written: str) -> TraceFile:
    path = overlay.resolve_field(field, written)
    if not os.path.exists(path):
        raise InputError(overlay.problem(field, f"there is no file {path}"))
    return TraceFile.at(path)


def _read(form: Format, files: list[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    if trace.has_window and not form.windows:
        from harness.workload.window import read_window

        reading = read_window(form, files, trace, spec)
    else:
        reading = form.read(files, trace, spec)
    kept = first_requests(reading.requests, trace.max_requests)
    if dropped := len(reading.requests) - len(kept):
        reading.requests, reading.left_out[PAST_THE_LIMIT] = kept, dropped
    return reading


def _idle_options(form: Format, reading: Reading, trace: Trace, spec: ReplaySpec) -> list[tuple[FieldPath, str]]:
    idle = [
        key for key in _FORMAT_OPTIONS if key not in form.options and getattr(trace, key) not in ([], "ms", 0, None)
    ]
    faults: list[tuple[FieldPath, str]] = [(("trace", key), f"has no effect on a {form.name} trace") for key in idle]
    if reading.times == "as dates" and "time_unit" in trace.model_fields_set:
        faults.append((("trace", "time_unit"), "has no effect: the trace's times are dates"))
    if "num_prefix_groups" in form.options:
        faults += idle_sharing("trace", trace)
    if "trace_block_size" in spec.model_fields_set:
        if reading.sharing or reading.requests[0].hash_ids is None:
            faults.append((("trace_block_size",), "has no effect: the trace has no hash ids"))
        elif reading.block_size not in (None, spec.trace_block_size):
            faults.append((("trace_block_size",), f"has no effect: the trace gives its own, {reading.block_size}"))
    return faults


def _origin(form: Format, reading: Reading, trace: Trace, spec: ReplaySpec) -> str:
    parts = [f"{form.name} trace"]
    if not (spec.max_in_flight or reading.max_in_flight) or trace.has_window:
        parts.append("times " + (reading.times or f"in {trace.time_unit if 'time_unit' in form.options else 'ms'}"))
    if reading.sharing:
        parts.append(reading.sharing)
    elif reading.requests[0].hash_ids is None:
        parts.append("no hash ids, so no prefix reuse")
    else:
        parts.append(f"blocks of {reading.block_size or spec.trace_block_size:,} tokens")
    parts += reading.notes
    if total := reading.left_out.total():
        parts.append(f"{counted(total, 'row')} left out ({tally(reading.left_out)})")
    if reading.last_line and len(reading.requests) == trace.max_requests:
        parts.append(f"cut at {trace.max_requests:,} by --max-requests")
    elif reading.last_line:
        parts.append(f"the lines after {reading.last_line:,} were not used")
    return "; ".join(parts)
