"""`vllm-bench` and `sglang-bench`: the detailed results of the two engines' benchmark clients, a run to a line.

Record with `vllm bench serve --save-result --save-detailed`, or with SGLang's `bench_serving --output-details`. A
request is named by its position in `input_lens` and `output_lens`, from 0. `request_rate` and `max_concurrency` give
the load. Only vLLM's may have `start_times`, and only SGLang's `cached_tokens` (with `--cache-report`).
"""

from collections.abc import Mapping
from functools import partial
from math import inf
from typing import Annotated, Any, Literal

from pydantic import Field

from harness.errors import InputError, Problem
from harness.spec.base import Count, OpenModel, Positive, Tokens
from harness.spec.loading.documents import Document, validate
from harness.workload.formats.base import TraceFile
from harness.workload.formats.measured import Load, RecordedRequest, Recording, Seconds
from harness.workload.formats.recorded import recorded_reader
from harness.workload.parsing import json_rows

_ONLY_SGLANGS = ("server_info", "total_output_tokens_retokenized", "dataset_name")


class _Lists(OpenModel):
    input_lens: list[Tokens]
    output_lens: list[Tokens]
    ttfts: list[Seconds]
    itls: list[list[Seconds]]
    start_times: list[Seconds] | None = None
    cached_tokens: list[Tokens | None] | None = None
    errors: list[str | None] | None = None


class _Client(OpenModel):
    request_rate: Annotated[float, Field(gt=0, allow_inf_nan=True)] | Literal["inf", "trace"] | None = None
    max_concurrency: Count | None = None
    duration: Seconds | None = None
    ramp_up_strategy: str | None = None

    @property
    def load(self) -> Load:
        rate = self.request_rate if isinstance(self.request_rate, float) and self.request_rate < inf else None
        paced = bool(rate or self.request_rate == "trace" or self.ramp_up_strategy)
        return Load(self.max_concurrency or None, paced, rate, self.duration and self.duration * 1000)


class _Server(OpenModel):
    """What SGLang's `/server_info` told the client."""

    dp_size: Positive = 1
    page_size: Positive | None = None
    max_total_num_tokens: Positive | None = None
    max_running_requests: Positive | None = None
    max_prefill_tokens: Positive | None = None
    chunked_prefill_size: int | None = None
    disable_radix_cache: bool = False

    @property
    def cluster(self) -> dict[str, Any]:
        page, tokens, chunk = self.page_size or 1, self.max_total_num_tokens, self.chunked_prefill_size
        # A chunk of -1 turns chunking off.
        options = {"max_prefill_tokens": self.max_prefill_tokens, "chunked_prefill_size": chunk}
        limits = {"num_gpu_blocks": tokens and tokens // page, "max_num_seqs": self.max_running_requests}
        rank = {"backend": "sglang", "block_size": page, "enable_prefix_caching": not self.disable_radix_cache}
        rank["sglang"] = {key: value if value > 0 else 2**31 for key, value in options.items() if value}
        return {
            "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
            "engine": {"dp_size": self.dp_size, "rank": rank | {key: n for key, n in limits.items() if n}},
        }


def _runs(kind: str, details: str, file: TraceFile) -> list[Recording]:
    """Read every run: both tools can append one to a file, on a line of its own."""
    # Summary keys may hold NaN or Infinity.
    documents = [json_rows.document(file, *row, allow_nan=True) for row in json_rows.row_texts(file)]
    if not (documents and all(isinstance(document.data, dict) for document in documents)):
        raise InputError(Problem("must be a JSON object for each run", file.name))
    if runs := [_run(document, Recording(file.name, kind)) for document in documents if "ttfts" in document.data]:
        return runs
    raise InputError(Problem(f"this is only a summary; run {details}", file.name))


def _run(document: Document, recording: Recording) -> Recording:
    """Fill `recording` from one run's parallel lists, whose times are in seconds."""
    lists = validate(_Lists, document)
    count = len(lists.input_lens)
    for key in _Lists.model_fields:
        if (column := getattr(lists, key)) is not None and len(column) != count:
            raise InputError(document.problem((key,), f"has {len(column):,} entries, and `input_lens` has {count:,}"))
    recording.load = validate(_Client, document).load
    recording.time_unit = None if lists.start_times is None else "s"
    # Behind a router, the information is about several servers, and has no such key.
    if isinstance(server := document.data.get("server_info"), dict) and "page_size" in server:
        recording.cluster = validate(_Server, document, ("server_info",)).cluster
    for n in range(count):
        if (lists.errors and lists.errors[n]) or not lists.output_lens[n]:
            recording.left_out["failed"] += 1
            continue
        start = lists.start_times[n] * 1000 if lists.start_times else 0.0
        ttft, gaps = lists.ttfts[n] * 1000, sum(lists.itls[n]) * 1000
        cached = (lists.cached_tokens and lists.cached_tokens[n]) or 0
        # Without streaming, the whole reply is the first chunk.
        first = ttft if gaps or lists.output_lens[n] == 1 else None
        lengths = lists.input_lens[n], lists.output_lens[n]
        recording.add(RecordedRequest(str(n), start, *lengths, ttft + gaps, first, reused_tokens=cached))
    return recording.normalized()


def _is_vllms(row: Mapping[str, Any]) -> bool:
    return "ttfts" in row or "input_lens" in row or {"num_prompts", "completed"} <= row.keys()


def _is_sglangs(row: Mapping[str, Any]) -> bool:
    # vLLM's --metadata can add any key.
    is_result = "completed" in row or "input_lens" in row
    return is_result and "num_prompts" not in row and not row.keys().isdisjoint(_ONLY_SGLANGS)


SGLANG = recorded_reader(
    partial(_runs, "SGLang bench_serving result", "SGLang's `bench_serving` with --output-details"),
    _is_sglangs,
)
VLLM = recorded_reader(
    partial(_runs, "vllm bench serve result", "`vllm bench serve` with --save-detailed"),
    _is_vllms,
)
