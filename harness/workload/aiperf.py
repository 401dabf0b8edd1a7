"""AIPerf's per-request export, `profile_export.jsonl`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import JsonValue

from harness.errors import InputError, Problem
from harness.spec.base import Duration, Name, OpenModel, Tokens, UInt64
from harness.spec.documents import validate
from harness.workload.json_rows import documents, first_row
from harness.workload.measured import Measured, Recording
from harness.workload.recorded import recorded_format
from harness.workload.trace_file import TraceFile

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
    x_request_id: Name | None = None
    x_correlation_id: Name | None = None
    benchmark_phase: str | None = None
    was_cancelled: bool | None = None


class _Row(OpenModel):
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
        row = validate(_Row, document)
        about = row.metadata
        if about.benchmark_phase == "warmup":
            recording.left_out["warm-up"] += 1
            continue
        if about.was_cancelled or row.error is not None:
            recording.left_out["canceled" if about.was_cancelled else "failed"] += 1
            continue
        metrics = validate(_Metrics, document, ("metrics",))
        # The client's own counts miss the chat template, and tokens that have no text.
        prompt = _count(metrics.usage_prompt_tokens, metrics.input_sequence_length)
        output = _count(metrics.usage_completion_tokens, metrics.output_sequence_length)
        if prompt is None or output is None or metrics.request_latency is None:
            recording.left_out["without a latency" if prompt and output else "without token counts"] += 1
            continue
        first, cached = metrics.time_to_first_token or metrics.ttft, metrics.usage_prompt_cache_read_tokens
        if first and first.ms > metrics.request_latency.ms:
            raise InputError(document.problem(("metrics", "request_latency"), "is less than the time to first token"))
        # Epoch nanoseconds are too large for a float.
        origin_ns = about.request_start_ns if origin_ns is None else origin_ns
        recording.add(
            Measured(
                about.x_request_id or f"request_{number}",
                (about.request_start_ns - origin_ns) / 1e6,
                prompt,
                output,
                metrics.request_latency.ms,
                first.ms if first else None,
                reused_tokens=cached.value if cached else 0,
                session_id=about.x_correlation_id,
                line=line,
            )
        )
    return [recording.settled()]


def _count(servers: _Length | None, clients: _Length | None) -> int | None:
    length = servers if servers and servers.value else clients or servers
    return length.value if length else None


AIPERF = recorded_format("aiperf", _runs, _recognises, "metrics", "request_start_ns", "request_latency")
