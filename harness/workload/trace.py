"""Reading a spec's trace, whatever its format, and saying how it was read."""

import os

from harness.errors import InputError, Problem
from harness.spec.base import changed
from harness.spec.flags import Overlay
from harness.spec.loading.documents import locate
from harness.spec.messages import FieldPath
from harness.spec.replay import ReplaySpec
from harness.spec.trace_formats import BY_SPELLING, FORMATS, TraceFormat, formats_with
from harness.spec.validation.rules import idle_sharing
from harness.spec.workload import Trace
from harness.util.formatting import counted, tally
from harness.workload.formats.base import PAST_THE_LIMIT, Reader, Reading, TraceFile
from harness.workload.formats.detection import format_of, reader_of
from harness.workload.graph import first_requests
from harness.workload.window import read_window

_FORMAT_OPTIONS = [key for key in Trace.model_fields if any(key in known.options for known in FORMATS.values())]


def read_trace(spec: ReplaySpec, overlay: Overlay, files: list[TraceFile] | None) -> tuple[Reading, str]:
    """Return the trace's requests, and a line on how they were read. Pass `files` if they are open already."""
    trace = spec.trace
    assert trace is not None
    if files is None:
        files = [_trace_file(overlay, ("trace", "path"), trace.path)]
        files += [_trace_file(overlay, ("trace", "more_paths", n), path) for n, path in enumerate(trace.more_paths)]
    # Of the files of a rotated trace, the first may be empty.
    known = BY_SPELLING[trace.format] if trace.format else format_of(next((f for f in files if f.head), files[0]))
    if trace.more_paths and "more_paths" not in known.options:
        message = (
            f"a {known.name} trace must be one file; the formats that may be several: {formats_with('more_paths')}"
        )
        raise InputError(Problem(message, files[1].name))
    reading = _read(reader_of(known), files, trace, spec)
    reading.warnings += locate(_unused_options(known, reading, trace, spec), overlay)
    return reading, _origin(known, reading, trace, spec)


def _trace_file(overlay: Overlay, field: FieldPath, written: str) -> TraceFile:
    path = overlay.resolve_field(field, written)
    if not os.path.exists(path):
        raise InputError(overlay.problem(field, f"there is no file {path}"))
    return TraceFile.at(path)


def _read(reader: Reader, files: list[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    if trace.has_window and not reader.applies_window:
        reading = read_window(reader, files, trace, spec)
    else:
        reading = reader.read(files, trace, spec)
    if not reading.requests:
        raise files[0].empty()
    kept = first_requests(reading.requests, trace.max_requests)
    if dropped := len(reading.requests) - len(kept):
        reading.requests, reading.left_out[PAST_THE_LIMIT] = kept, dropped
    return reading


def _unused_options(
    known: TraceFormat, reading: Reading, trace: Trace, spec: ReplaySpec
) -> list[tuple[FieldPath, str]]:
    unused = [key for key in changed(trace, *_FORMAT_OPTIONS) if key not in known.options]
    warnings: list[tuple[FieldPath, str]] = [
        (("trace", key), f"has no effect on a {known.name} trace") for key in unused
    ]
    if reading.times == "as dates" and "time_unit" in trace.model_fields_set:
        warnings.append((("trace", "time_unit"), "has no effect: the trace's times are dates"))
    if "num_prefix_groups" in known.options:
        warnings += idle_sharing("trace", trace)
    if "trace_block_size" in spec.model_fields_set:
        if reading.sharing or reading.requests[0].hash_ids is None:
            warnings.append((("trace_block_size",), "has no effect: the trace has no hash ids"))
        elif reading.block_size not in (None, spec.trace_block_size):
            warnings.append((("trace_block_size",), f"has no effect: the trace gives its own, {reading.block_size}"))
    return warnings


def _origin(known: TraceFormat, reading: Reading, trace: Trace, spec: ReplaySpec) -> str:
    parts = [f"{known.name} trace"]
    if not (spec.max_in_flight or reading.max_in_flight) or trace.has_window:
        parts.append("times " + (reading.times or f"in {trace.time_unit if 'time_unit' in known.options else 'ms'}"))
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
