"""Recorded benchmark runs as traces: the requests that completed, each at the time that it was sent."""

from collections.abc import Callable, Sequence
from functools import partial

from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload import aiperf, vllm_bench
from harness.workload.measured import Recording
from harness.workload.reading import OUTSIDE, Format, Reading
from harness.workload.streaming import Row, select
from harness.workload.trace_file import TraceFile


def _read(
    read: Callable[[TraceFile], Recording], unit: str, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec
) -> Reading:
    recording = read(files[0])
    rows = [
        Row(0, r.id, round(r.arrival_ms * 1e6), r.input_length, r.output_length, session_id=r.session_id)
        for r in recording.requests
    ]
    # All of it has been read, so `max_requests` is left to the caller, which counts what it drops.
    selection = select(lambda: rows, files[0], trace.model_copy(update={"max_requests": len(rows)}))
    if selection.last_line is not None:
        selection.left_out[OUTSIDE], selection.last_line = len(rows) - len(selection.rows), None
    selection.left_out = recording.left_out + selection.left_out
    return selection.reading(files[0], spec, f"in {unit}")


AIPERF = Format("aiperf", partial(_read, aiperf.read, "ns"), lambda row, _file: aiperf.recognises(row), windows=True)
VLLM_BENCH = Format(
    "vllm-bench", partial(_read, vllm_bench.read, "s"), lambda row, _file: vllm_bench.recognises(row), windows=True
)
