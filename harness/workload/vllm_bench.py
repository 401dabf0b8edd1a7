"""The result of `vllm bench serve --save-result --save-detailed`: one object of parallel lists, in seconds."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from harness.errors import InputError, Problem
from harness.spec.base import OpenModel, Tokens
from harness.spec.documents import Document, validate
from harness.workload import json_rows
from harness.workload.measured import Measured, Recording, Seconds
from harness.workload.trace_file import TraceFile


class _Lists(OpenModel):
    input_lens: list[Tokens]
    output_lens: list[Tokens]
    start_times: list[Seconds]
    ttfts: list[Seconds]
    itls: list[list[Seconds]]
    errors: list[str | None] | None = None


def recognises(row: Mapping[str, Any]) -> bool:
    return "ttfts" in row or "input_lens" in row or {"num_prompts", "completed"} <= row.keys()


def read(file: TraceFile) -> Recording:
    """The file has no ids, so a request's is its position in the lists, from 0."""
    document = _document(file)
    if "ttfts" not in document.data:
        raise InputError(Problem("this is only a summary; run `vllm bench serve` with --save-detailed", file.name))
    if "start_times" not in document.data:
        raise InputError(document.problem(("start_times",), "required, but missing; a newer vLLM records them"))
    lists = validate(_Lists, document)
    count = len(lists.input_lens)
    for key in _Lists.model_fields:
        if (column := getattr(lists, key)) is not None and len(column) != count:
            raise InputError(document.problem((key,), f"has {len(column):,} entries, and `input_lens` has {count:,}"))
    recording = Recording(file.name, "vllm bench serve result")
    for n in range(count):
        if (lists.errors and lists.errors[n]) or not lists.output_lens[n]:
            recording.left_out["failed"] += 1
            continue
        start, ttft, gaps = lists.start_times[n] * 1000, lists.ttfts[n] * 1000, sum(lists.itls[n]) * 1000
        recording.add(Measured(str(n), start, lists.input_lens[n], lists.output_lens[n], ttft + gaps, ttft))
    return recording.settled()


def _document(file: TraceFile) -> Document:
    # vLLM's summary keys may hold NaN or Infinity.
    runs = [json_rows.document(file, *row, allow_nan=True) for row in islice(json_rows.row_texts(file), 2)]
    if len(runs) > 1:
        raise InputError(Problem("there are several runs here, as --append-result writes; give one line", file.name))
    if not (runs and isinstance(runs[0].data, dict)):
        raise InputError(Problem("must be one JSON object", file.name))
    return runs[0]
