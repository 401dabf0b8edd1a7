"""The workload sections of a spec: requests written out, or a trace to read them from."""

from typing import Literal

from pydantic import Field, JsonValue

from harness.spec.base import Count, Model, Name, NonNegative, OpenModel, Positive, Tokens, UInt32, UInt64


class RequestSpec(OpenModel):
    """One request. Without `hash_ids` or `input_token_ids` its prompt is its own."""

    id: Name
    arrival_time_ms: NonNegative
    input_tokens: Tokens
    output_tokens: Tokens
    hash_ids: list[UInt64] | None = Field(
        default=None, description="One id for each `trace_block_size` tokens of the prompt."
    )
    input_token_ids: list[UInt32] | None = None
    output_token_ids: list[UInt32] | None = Field(default=None, description="Its length replaces `output_tokens`.")
    dp_rank: Count | None = None
    session_id: str | None = None
    turn_index: Count | None = None
    metadata: dict[str, JsonValue] | None = None


class Trace(Model):
    """A trace file, relative to the spec."""

    path: Name
    format: Literal["mooncake"] = "mooncake"
    time_unit: Literal["s", "ms", "us", "ns"] = Field(default="ms", description="Unit of the timestamps.")
    max_requests: Positive | None = Field(default=None, description="Read only this many rows.")
