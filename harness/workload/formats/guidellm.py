"""`guidellm`: GuideLLM's report, `benchmarks.json`, in which each benchmark is a run.

A request starts at `request_start_time`, and has `prompt_tokens`, `output_tokens` and perhaps `cached_tokens`;
`conversation_id` is its session. The benchmark's `strategy` gives the load.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, Field, JsonValue

from harness.errors import InputError, Problem
from harness.spec.base import AboveZero, Count, Name, OpenModel, Positive, Tokens
from harness.spec.limits import MAX_TIME_MS
from harness.spec.loading.documents import Document, validate
from harness.workload.formats.base import TraceFile
from harness.workload.formats.measured import Load, RecordedRequest, Recording, Seconds
from harness.workload.formats.recorded import recorded_reader
from harness.workload.parsing.json_rows import document, row_texts

_Time = Annotated[float, Field(ge=-1, le=MAX_TIME_MS / 1000)]
"""In seconds. Before version 0.4, a time that never came is -1."""


def _at(*paths: str) -> Any:
    """Declare a field that moved in version 0.4, by its present and earlier paths."""
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


class _Request(OpenModel):
    request_id: Name | None = None
    prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    cached_tokens: Tokens | None = _at("cached_tokens", "input_metrics.cached_tokens")
    conversation_id: Name | None = _at("info.conversation_id")
    start: _Time | None = _at("request_start_time", "info.timings.request_start", "start_time")
    end: _Time | None = _at("request_end_time", "info.timings.request_end", "end_time")
    last_token: _Time | None = _at("info.timings.last_token_iteration", "last_token_time")
    time_to_first_token_ms: float | None = None


class _Requests(OpenModel):
    successful: list[_Request]
    incomplete: list[_Request] | None = None
    errored: list[JsonValue] | None = None


class _Strategy(OpenModel):
    type_: Name
    streams: Positive | None = None
    max_concurrency: Positive | None = None
    rate: AboveZero | None = None

    @property
    def load(self) -> Load:
        limit = 1 if self.type_ == "synchronous" else self.streams or self.max_concurrency
        return Load(limit, self.type_ not in ("synchronous", "concurrent", "throughput"), self.rate)


class _Benchmark(OpenModel):
    strategy: _Strategy | None = _at("config.strategy", "args.strategy")
    completed: Count | None = _at("metrics.request_totals.successful", "request_totals.successful")
    start_time: Seconds = 0.0
    """Where measuring began."""
    warmup_duration: float | None = None
    requests: _Requests


class _Report(OpenModel):
    benchmarks: list[_Benchmark] = Field(min_length=1)


def _runs(file: TraceFile) -> list[Recording]:
    texts = list(row_texts(file))
    if len(texts) != 1:
        raise InputError(Problem("must be one JSON object", file.name))
    report = document(file, *texts[0], allow_nan=True)
    return [_run(benchmark, n, report) for n, benchmark in enumerate(validate(_Report, report).benchmarks)]


def _run(benchmark: _Benchmark, number: int, report: Document) -> Recording:
    requests = benchmark.requests
    recording = Recording(report.file or "", "GuideLLM report")
    recording.load = benchmark.strategy.load if benchmark.strategy else Load()
    if (unlisted := (benchmark.completed or 0) - len(requests.successful)) > 0:
        recording.is_sample, recording.left_out["not in the report's sample"] = True, unlisted
    for n, request in enumerate(requests.successful):
        if request.start is None or request.end is None or request.end < request.start:
            at = ("benchmarks", number, "requests", "successful", n)
            raise InputError(report.problem(at, "needs a `request_start_time`, and a `request_end_time` not before it"))
        if benchmark.warmup_duration and request.end < benchmark.start_time:
            recording.add_background(_measured(request, str(n)), "warm-up")
        else:
            recording.add(_measured(request, str(n)))
    for n, request in enumerate(requests.incomplete or (), len(requests.successful)):
        if 0 < (request.start or 0) <= (request.last_token or 0):
            recording.add_background(_measured(request, str(n)), "unfinished")
        else:
            recording.left_out["unfinished"] += 1
    if requests.errored:
        recording.left_out["failed"] = len(requests.errored)
    return recording.normalized(shared_clock=True)


def _measured(request: _Request, position: str) -> RecordedRequest:
    start = request.start or 0.0
    e2e_ms = max((request.last_token or request.end or start) - start, 0.0) * 1000
    first_ms = request.time_to_first_token_ms
    return RecordedRequest(
        request.request_id or position,
        start * 1000,
        request.prompt_tokens or 0,
        request.output_tokens or 0,
        e2e_ms,
        min(first_ms, e2e_ms) if first_ms and first_ms > 0 else None,
        reused_tokens=request.cached_tokens or 0,
        session_id=request.conversation_id,
    )


def _recognises(row: Mapping[str, Any]) -> bool:
    # Other tools' reports have `benchmarks` too.
    listed = row.get("benchmarks")
    return isinstance(listed, list) and any(isinstance(each, dict) and "requests" in each for each in listed)


READER = recorded_reader(_runs, _recognises)
