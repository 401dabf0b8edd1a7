"""`requests.jsonl` of LLMServingSim's `bench`: the times that vLLM kept for each request, in seconds of one clock."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from harness.errors import InputError
from harness.spec.base import Name, OpenModel, Tokens
from harness.spec.documents import validate
from harness.workload.json_rows import documents
from harness.workload.measured import Measured, Recording, Seconds
from harness.workload.recorded import recorded_format
from harness.workload.trace_file import TraceFile

_IN_ORDER = ("queued_ts", "scheduled_ts", "first_token_ts", "last_token_ts")


class _Row(OpenModel):
    request_id: Name
    input_toks: Tokens
    output_toks: Tokens
    queued_ts: Seconds
    scheduled_ts: Seconds | None = None
    first_token_ts: Seconds | None
    last_token_ts: Seconds | None


def _recognises(row: Mapping[str, Any]) -> bool:
    return any(key in row for key in _IN_ORDER)


def _runs(file: TraceFile) -> list[Recording]:
    """A request arrives when it is queued: `arrival_time` is on another clock."""
    recording = Recording(file.name, "LLMServingSim request statistics")
    for line, document in documents(file):
        row = validate(_Row, document)
        # vLLM leaves a time at zero until it comes.
        if not row.last_token_ts or row.first_token_ts is None or not row.output_toks:
            recording.left_out["unfinished"] += 1
            continue
        times = [(key, time) for key in _IN_ORDER if (time := getattr(row, key)) is not None]
        for (earlier, start), (later, end) in pairwise(times):
            if end < start:
                raise InputError(document.problem((later,), f"is before `{earlier}`; all must be on one clock"))
        since = {key: (time - row.queued_ts) * 1000 for key, time in times}
        recording.add(
            Measured(
                row.request_id,
                row.queued_ts * 1000,
                row.input_toks,
                row.output_toks,
                since["last_token_ts"],
                since["first_token_ts"],
                since.get("scheduled_ts"),
                line=line,
            )
        )
    return [recording.settled()]


LLMSERVINGSIM_STATS = recorded_format("llmservingsim", _runs, _recognises, "queued_ts")
