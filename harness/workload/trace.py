"""Reading a spec's trace, whatever its format, and saying how it was read."""

import os

from harness.errors import InputError, Problem
from harness.spec.base import changed
from harness.spec.flags import Overlay
from harness.spec.loading.documents import locate
from harness.spec.messages import FieldPath
from harness.spec.replay import ReplaySpec
from harness.spec.trace_formats import BY_SPELLING, FORMATS, TraceFormat, formats_with
from harness.spec.validation.rules import unused_sharing
from harness.spec.workload import Trace
from harness.util.formatting import counted, tally
from harness.workload.formats.base import PAST_THE_LIMIT, Reader, TraceFile, Workload
from harness.workload.formats.detection import format_of, reader_of
from harness.workload.graph import first_requests
from harness.workload.window import read_window

_FORMAT_OPTIONS = [key for key in Trace.model_fields if any(key in known.options for known in FORMATS.values())]


def read_trace(spec: ReplaySpec, overlay: Overlay, files: list[TraceFile] | None) -> tuple[Workload, str]:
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
    workload = _read(reader_of(known), files, trace, spec)
    workload.warnings += locate(_unused_options(known, workload, trace, spec), overlay)
    return workload, _origin(known, workload, trace, spec)


def _trace_file(overlay: Overlay, field: FieldPath, written: str) -> TraceFile:
    path = overlay.resolve_field(field, written)
    if not os.path.exists(path):
        raise InputError(overlay.problem(field, f"there is no file {path}"))
    return TraceFile.at(path)


def _read(reader: Reader, files: list[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    if trace.has_window and not reader.applies_window:
        workload = read_window(reader, files, trace, spec)
    else:
        workload = reader.read(files, trace, spec)
    if not workload.requests:
        raise files[0].empty()
    kept = first_requests(workload.requests, trace.max_requests)
    if dropped := len(workload.requests) - len(kept):
        workload.requests, workload.left_out[PAST_THE_LIMIT] = kept, dropped
    return workload


def _unused_options(
    known: TraceFormat, workload: Workload, trace: Trace, spec: ReplaySpec
) -> list[tuple[FieldPath, str]]:
    unused = [key for key in changed(trace, *_FORMAT_OPTIONS) if key not in known.options]
    warnings: list[tuple[FieldPath, str]] = [
        (("trace", key), f"has no effect on a {known.name} trace") for key in unused
    ]
    if workload.times == "as dates" and "time_unit" in trace.model_fields_set:
        warnings.append((("trace", "time_unit"), "has no effect: the trace's times are dates"))
    if "num_prefix_groups" in known.options:
        warnings += unused_sharing("trace", trace)
    if "trace_block_size" in spec.model_fields_set:
        if workload.sharing or workload.requests[0].hash_ids is None:
            warnings.append((("trace_block_size",), "has no effect: the trace has no hash ids"))
        elif workload.block_size not in (None, spec.trace_block_size):
            warnings.append((("trace_block_size",), f"has no effect: the trace gives its own, {workload.block_size}"))
    return warnings


def _origin(known: TraceFormat, workload: Workload, trace: Trace, spec: ReplaySpec) -> str:
    parts = [f"{known.name} trace"]
    if not (spec.max_in_flight or workload.max_in_flight) or trace.has_window:
        parts.append("times " + (workload.times or f"in {trace.time_unit if 'time_unit' in known.options else 'ms'}"))
    if workload.sharing:
        parts.append(workload.sharing)
    elif workload.requests[0].hash_ids is None:
        parts.append("no hash ids, so no prefix reuse")
    else:
        parts.append(f"blocks of {workload.block_size or spec.trace_block_size:,} tokens")
    parts += workload.notes
    if total := workload.left_out.total():
        parts.append(f"{counted(total, 'row')} left out ({tally(workload.left_out)})")
    if workload.last_line and len(workload.requests) == trace.max_requests:
        parts.append(f"cut at {trace.max_requests:,} by --max-requests")
    elif workload.last_line:
        parts.append(f"the lines after {workload.last_line:,} were not used")
    return "; ".join(parts)
