"""The workload sections of a spec: requests written out, a trace to read them from, or a generator."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from harness.spec.base import (
    AboveZero,
    Count,
    Duration,
    Model,
    Name,
    NonNegative,
    OpenModel,
    Positive,
    Share,
    Tokens,
    UInt32,
    UInt64,
    Whole,
)
from harness.spec.limits import MAX_TOKENS

SomeTokens = Annotated[int, Field(ge=1, le=MAX_TOKENS), Whole]
# One mistake, such as quotes, is usually made in every id, and an error for each could fill the memory.
_HashIds = Annotated[list[UInt64], Field(fail_fast=True)]
_TokenIds = Annotated[list[UInt32], Field(fail_fast=True)]
Trigger = Literal["completion", "dispatch"]
TraceFormat = Literal[
    "mooncake",
    "mooncake-delta",
    "mooncake_delta",
    "agentic_mooncake",
    "agentic-mooncake",
    "applied_compute_agentic",
    "dynamo",
    "azure",
    "burstgpt",
    "vidur",
    "qwen-bailian",
    "aiperf",
    "vllm-bench",
    "sglang-bench",
    "guidellm",
    "llmservingsim",
    "weka",
]


class FollowsSpec(Model):
    """Makes a request the next turn of a session."""

    request_id: Name = Field(description="The turn before, which must stand earlier in the list.")
    delay_ms: Duration = Field(default=0.0, description="The wait after that turn ends.")
    extends_prompt: bool = Field(
        default=False, description="The prompt is that turn's prompt, then its output, then this request's tokens."
    )


class DependencySpec(Model):
    """Something that a request of a graph waits for."""

    request_id: Name
    trigger: Trigger = Field(default="completion", description="That request's end, or its arrival.")
    delay_ms: Duration = 0.0


class RequestSpec(OpenModel):
    """One request. Without `hash_ids` or `input_token_ids` its prompt is its own."""

    id: Name
    arrival_time_ms: NonNegative
    input_tokens: Tokens
    output_tokens: Tokens
    hash_ids: _HashIds | None = Field(
        default=None, description="One id for each `trace_block_size` tokens of the prompt."
    )
    input_token_ids: _TokenIds | None = None
    output_token_ids: _TokenIds | None = Field(default=None, description="Its length replaces `output_tokens`.")
    dp_rank: Count | None = None
    session_id: str | None = None
    turn_index: Count | None = None
    metadata: dict[str, JsonValue] | None = None
    follows: FollowsSpec | None = None
    play_id: Name | None = Field(default=None, description="The task of a graph that the request belongs to.")
    dependencies: list[DependencySpec] | None = None


class Trace(Model):
    """A trace file, relative to the spec."""

    path: Name
    more_paths: list[Name] = Field(default_factory=list, description="Further files of a `dynamo` or `weka` trace.")
    format: TraceFormat | None = Field(default=None, description="Default: recognised by the content.")
    time_unit: Literal["s", "ms", "us", "ns"] = Field(
        default="ms", description="Unit of the timestamps. Left out, it is the format's own, or that of Unix times."
    )
    delay_unit: Literal["s", "ms", "us", "ns"] = Field(
        default="ms", description="Unit of `delay` and `tool_call_latency`. Left out, it is the format's own."
    )
    start_seconds: Duration = Field(default=0.0, description="Where the time window starts, after the earliest row.")
    duration_seconds: Annotated[Duration, Field(gt=0)] | None = Field(default=None, description="The window's length.")
    max_requests: Positive | None = Field(default=None, description="Use only this many requests.")
    run: Positive | None = Field(default=None, description="Which run of a result file, counting from 1.")
    shared_prefix_ratio: Share = Field(
        default=0.0, description="`applied_compute_agentic`: the share of a first prompt that its group has in common."
    )
    num_prefix_groups: UInt32 = 0

    @property
    def has_window(self) -> bool:
        return bool(self.start_seconds or self.duration_seconds)


class Synthetic(Model):
    """Sessions of constant lengths. Give one of `arrival_interval_ms`, `request_rate` and `max_in_flight`."""

    input_tokens: SomeTokens
    output_tokens: SomeTokens
    request_count: Positive = Field(description="The number of sessions.")
    arrival_interval_ms: Duration | None = None
    request_rate: AboveZero | None = Field(default=None, description="Poisson arrivals, in sessions a second.")
    arrival_seed: UInt64 = 42
    turns_per_session: Positive = 1
    inter_turn_delay_ms: Duration = 0.0
    shared_prefix_ratio: Share = Field(default=0.0, description="The share of a prompt that its group has in common.")
    num_prefix_groups: UInt32 = 0
