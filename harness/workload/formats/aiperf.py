"""`aiperf`: AIPerf's per-request export, `profile_export.jsonl`.

A request is named by `x_request_id` and starts at `request_start_ns`; `x_correlation_id` is its session. Its lengths
are the server's `usage_prompt_tokens` and `usage_completion_tokens`, or else the client's sequence lengths.
`usage_prompt_cache_read_tokens` is its cached prefix. The start and end times, also of requests that are left out, show
whether the run was a closed loop.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import JsonValue

from harness.errors import InputError, Problem
from harness.spec.base import Duration, Name, OpenModel, Tokens, UInt64
from harness.spec.loading.documents import validate
from harness.workload.formats.base import TraceFile
from harness.workload.formats.measured import RecordedRequest, Recording
from harness.workload.formats.recorded import recorded_reader
from harness.workload.parsing.json_rows import documents, first_row

_MS_IN = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}


class _Length(OpenModel):
    value: Tokens


class _Latency(OpenModel):
    value: Duration
    unit: Literal["ns", "us", "ms", "s", "sec"]

    @property
    def ms(self) -> float:
        return self.value * _MS_IN[self.unit]


class _Metrics(OpenModel):
    input_sequence_length: _Length | None = None
    output_sequence_length: _Length | None = None
    usage_prompt_tokens: _Length | None = None
    usage_completion_tokens: _Length | None = None
    request_latency: _Latency | None = None
    time_to_first_token: _Latency | None = None
    ttft: _Latency | None = None
    """The name in early versions."""
    usage_prompt_cache_read_tokens: _Length | None = None


class _Metadata(OpenModel):
    request_start_ns: UInt64
    request_end_ns: UInt64 | None = None
    x_request_id: Name | None = None
    x_correlation_id: Name | None = None
    benchmark_phase: str | None = None
    was_cancelled: bool | None = None


class _Record(OpenModel):
    metadata: _Metadata
    error: JsonValue = None


def _recognises(row: Mapping[str, Any]) -> bool:
    return _is_summary(row) or ("metadata" in row and ("metrics" in row or "error" in row))


def _is_summary(row: Mapping[str, Any]) -> bool:
    return "request_latency" in row and row.keys().isdisjoint(("metadata", "hash_ids"))


def _runs(file: TraceFile) -> list[Recording]:
    if _is_summary(first_row(file)):
        raise InputError(Problem("this is AIPerf's summary; give profile_export.jsonl, from beside it", file.name))
    recording = Recording(file.name, "AIPerf export", "ns")
    origin_ns = None
    for number, (line, document) in enumerate(documents(file), 1):
        row = validate(_Record, document)
        metadata = row.metadata
        if metadata.benchmark_phase == "warmup":
            recording.left_out["warm-up"] += 1
            continue
        # Epoch nanoseconds are too large for a float.
        origin_ns = metadata.request_start_ns if origin_ns is None else origin_ns
        name, start_ms = metadata.x_request_id or f"request_{number}", (metadata.request_start_ns - origin_ns) / 1e6
        if metadata.was_cancelled or row.error is not None:
            _leave_out(recording, "canceled" if metadata.was_cancelled else "failed", metadata, name, start_ms)
            continue
        metrics = validate(_Metrics, document, ("metrics",))
        # The client's own counts miss the chat template, and tokens that have no text.
        prompt = _count(metrics.usage_prompt_tokens, metrics.input_sequence_length)
        output = _count(metrics.usage_completion_tokens, metrics.output_sequence_length)
        if prompt is None or output is None or metrics.request_latency is None:
            reason = "without a latency" if prompt and output else "without token counts"
            _leave_out(recording, reason, metadata, name, start_ms)
            continue
        first, cached = metrics.time_to_first_token or metrics.ttft, metrics.usage_prompt_cache_read_tokens
        if first and first.ms > metrics.request_latency.ms:
            raise InputError(document.problem(("metrics", "request_latency"), "is less than the time to first token"))
        recording.add(
            RecordedRequest(
                name,
                start_ms,
                prompt,
                output,
                metrics.request_latency.ms,
                first.ms if first else None,
                reused_tokens=cached.value if cached else 0,
                session_id=metadata.x_correlation_id,
                line=line,
            )
        )
    return [recording.normalized()]


def _leave_out(recording: Recording, reason: str, metadata: _Metadata, name: str, start_ms: float) -> None:
    recording.left_out[reason] += 1
    if (held_ns := (metadata.request_end_ns or 0) - metadata.request_start_ns) > 0:
        recording.unserved.append(
            RecordedRequest(name, start_ms, 0, 0, held_ns / 1e6, session_id=metadata.x_correlation_id)
        )


def _count(servers: _Length | None, clients: _Length | None) -> int | None:
    length = servers if servers and servers.value else clients or servers
    return length.value if length else None


READER = recorded_reader(_runs, _recognises)
