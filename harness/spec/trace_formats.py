"""The table of trace formats.

The spec's model, the JSON Schema, `--help`, detection, error messages and the docs all read this table. It imports no
reader, so a run loads only the one that its file needs. To add a format, write a module in `harness.workload.formats`
that defines a `Reader`, and add a row here.
"""

from typing import NamedTuple


class TraceFormat(NamedTuple):
    name: str
    reader: str
    """`module:NAME` of its `Reader` in `harness.workload.formats`. That module's docstring documents the format."""
    description: str
    keys: tuple[str, ...] = ()
    """Keys that identify a JSON row as this format's. No other format may list them."""
    shared_keys: tuple[str, ...] = ()
    """Keys that other JSON has too. For a first row with one of them, `Reader.recognises` decides."""
    has_hash_ids: bool = False
    """Its rows have `hash_ids`, as Mooncake's do. Only such a format is considered for a row with that key."""
    columns: tuple[str, ...] = ()
    """For a CSV format: the columns that identify its header."""
    options: tuple[str, ...] = ()
    """The keys of a spec's `trace` that this format reads and some others do not."""
    recording: str | None = None
    """If it holds measured latencies, the file that `harness calibrate` takes."""
    aliases: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return f"harness.workload.formats.{self.reader.partition(':')[0]}"

    @property
    def recognised_by(self) -> str:
        """What detection looks for, in Markdown."""
        return ", ".join(f"`{name}`" for name in self.columns or self.keys) or "only `--trace-format`"


_UNITS = ("time_unit", "delay_unit")

# Detection tries the rows in order. Mooncake is the exception: it takes the JSON that no other format claims.
_ROWS = (
    TraceFormat(
        "mooncake",
        "mooncake:WHOLE_PROMPTS",
        "Requests and sessions, with a hash id for each block of a prompt",
        keys=("input_length", "output_length", "input_tokens", "output_tokens", "hash_ids"),
        has_hash_ids=True,
        options=_UNITS,
    ),
    TraceFormat(
        "mooncake-delta",
        "mooncake:DELTAS",
        "Mooncake sessions in which each row adds to the prompt; aggregated runs only",
        has_hash_ids=True,
        options=_UNITS,
        aliases=("mooncake_delta",),
    ),
    TraceFormat(
        "azure",
        "tables:AZURE",
        "Azure's LLM inference traces, as CSV",
        columns=("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
        options=("time_unit",),
    ),
    TraceFormat(
        "burstgpt",
        "tables:BURSTGPT",
        "The BurstGPT traces, as CSV",
        columns=("Timestamp", "Request tokens", "Response tokens"),
        options=("time_unit",),
    ),
    TraceFormat(
        "vidur",
        "tables:VIDUR",
        "The traces of the Vidur simulator, as CSV",
        columns=("arrived_at", "num_prefill_tokens", "num_decode_tokens"),
        options=("time_unit",),
    ),
    TraceFormat(
        "qwen-bailian",
        "bailian:READER",
        "Qwen-Bailian's chat requests, with hash ids",
        keys=("parent_chat_id",),
        has_hash_ids=True,
        options=("time_unit",),
    ),
    TraceFormat(
        "weka",
        "weka:READER",
        "Coding agents from kv-cache-tester: sessions or, with sub-agents, a graph",
        keys=("tool_tokens", "system_tokens"),
        shared_keys=("requests",),
        options=("more_paths",),
    ),
    TraceFormat(
        "guidellm",
        "guidellm:READER",
        "Runs recorded by GuideLLM",
        keys=("benchmarks",),
        options=("run",),
        recording="GuideLLM's benchmarks.json",
    ),
    TraceFormat(
        "llmservingsim",
        "llmservingsim:READER",
        "LLMServingSim's requests and sessions, or a run recorded by its `bench`",
        keys=("input_toks", "sub_requests", "queued_ts"),
        shared_keys=("scheduled_ts", "first_token_ts", "last_token_ts"),
        options=("run",),
        recording="LLMServingSim's requests.jsonl",
    ),
    TraceFormat(
        "aiperf",
        "aiperf:READER",
        "A run recorded by AIPerf",
        keys=("metrics", "request_start_ns", "request_latency"),
        shared_keys=("metadata",),
        options=("run",),
        recording="AIPerf's profile_export.jsonl",
    ),
    TraceFormat(
        "sglang-bench",
        "serving_bench:SGLANG",
        "Runs recorded by SGLang's `bench_serving --output-details`",
        keys=("total_output_tokens_retokenized",),
        shared_keys=("completed", "input_lens"),
        options=("run",),
        recording="the detailed result of SGLang's `bench_serving`",
    ),
    TraceFormat(
        "vllm-bench",
        "serving_bench:VLLM",
        "Runs recorded by `vllm bench serve --save-result --save-detailed`",
        keys=("input_lens", "num_prompts"),
        shared_keys=("ttfts",),
        options=("run",),
        recording="the detailed result of `vllm bench serve`",
    ),
    TraceFormat(
        "agentic_mooncake",
        "agentic:READER",
        "Dynamo's graphs of Mooncake rows that depend on each other",
        keys=("wait_for", "tool_wait_ms", "dependencies", "not_before_ms", "hash_id_scope"),
        shared_keys=("schema", "request_id"),
        has_hash_ids=True,
        options=_UNITS,
        aliases=("agentic-mooncake",),
    ),
    TraceFormat(
        "applied_compute_agentic",
        "applied_compute:READER",
        "Sessions with tool calls and no start times; needs `--replay-concurrency`",
        keys=("num_turns", "input_prompt_length"),
        options=("shared_prefix_ratio", "num_prefix_groups", "delay_unit"),
    ),
    TraceFormat(
        "dynamo",
        "request_trace:READER",
        "The request traces of Dynamo's frontend: requests or, with agent contexts, a graph",
        keys=("event_type", "event"),
        shared_keys=("schema",),
        options=("more_paths",),
    ),
)

FORMATS = {row.name: row for row in _ROWS}
BY_SPELLING = {name: row for row in _ROWS for name in (row.name, *row.aliases)}
BY_KEY = {key: row for row in _ROWS for key in row.keys}
RECORDINGS = ", ".join(row.recording for row in _ROWS if row.recording)
"""The files with measured latencies, as a message lists them."""


def formats_with(option: str) -> str:
    """List the formats that read this key of `trace`, for a message or a help text."""
    return ", ".join(row.name for row in _ROWS if option in row.options)
