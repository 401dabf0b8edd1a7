"""The workload sections of a spec: requests written out, a trace to read them from, or a generator."""

from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Literal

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
from harness.spec.trace_formats import BY_SPELLING, formats_with

SomeTokens = Annotated[int, Field(ge=1, le=MAX_TOKENS), Whole]
# One mistake, such as quotes, is usually made in every id, and an error for each could fill the memory.
_HashIds = Annotated[list[UInt64], Field(fail_fast=True)]
_TokenIds = Annotated[list[UInt32], Field(fail_fast=True)]
Trigger = Literal["completion", "dispatch"]


if TYPE_CHECKING:
    _FormatName = str
else:
    _FormatName = Literal[*BY_SPELLING]


_TimeUnit = Literal["s", "ms", "us", "ns"]


class FollowsSpec(Model):
    """Makes a request the next turn of a session."""

    request_id: Name = Field(description="The previous turn: an earlier request in the list that no other follows.")
    delay_ms: Duration = Field(default=0.0, description="The wait after that turn ends.")
    extends_prompt: bool = Field(
        default=False,
        description="The prompt is that turn's prompt, then its output, then this request's tokens, as in "
        "`mooncake-delta`. Aggregated runs only.",
    )


class DependencySpec(Model):
    """Something that a request of a graph waits for."""

    request_id: Name = Field(description="Another request of the same play. A cycle is an error.")
    trigger: Trigger = Field(
        default="completion", description="Wait for that request's end (`completion`) or its arrival (`dispatch`)."
    )
    delay_ms: Duration = Field(default=0.0, description="A further wait after the trigger.")


class RequestSpec(OpenModel):
    """One request. Without `hash_ids` or `input_token_ids`, its prompt shares no prefix with any other."""

    id: Name = Field(description="Unique among the requests.")
    arrival_time_ms: NonNegative = Field(
        description="When it arrives or, if it waits for others, the earliest that it may. Times are not shifted to "
        "start at 0, and equal times keep the order of the list."
    )
    input_tokens: Tokens = Field(description="The prompt's length.")
    output_tokens: Tokens = Field(description="How many tokens to generate.")
    max_tokens: Tokens | None = Field(
        default=None,
        description="The limit that the client sets. If it is above `output_tokens`, the last token is a stop token. "
        "Default: `output_tokens`.",
    )
    ignore_eos: bool | None = Field(default=None, description="Default: the spec's.")
    hash_ids: _HashIds | None = Field(
        default=None,
        description="One id for each `trace_block_size` tokens of the prompt. Prompts share the prefix that their ids "
        "share. Not with `input_token_ids`.",
    )
    input_token_ids: _TokenIds | None = Field(default=None, description="Every token of the prompt, for prefix reuse.")
    output_token_ids: _TokenIds | None = Field(
        default=None, description="The tokens to generate. Their number replaces `output_tokens`."
    )
    dp_rank: Count | None = Field(default=None, description="The data-parallel rank to run on; below `dp_size`.")
    session_id: str | None = Field(
        default=None, description="A label for rows and placement policies. To make a turn wait, use `follows`."
    )
    turn_index: Count | None = Field(default=None, description="A label: the request's position in its session.")
    metadata: dict[str, JsonValue] | None = Field(
        default=None,
        description="Any object. The router's queue reads `priority` and `strict_priority`, which are 32-bit "
        "integers, and `policy_class`, which is text.",
    )
    follows: FollowsSpec | None = Field(default=None, description="The previous turn of its session. Not in a graph.")
    play_id: Name | None = Field(
        default=None,
        description="The play, or task, that it belongs to. This makes the workload a graph, in which every request "
        "needs one. A graph runs only on aggregated workers, and without `max_in_flight`.",
    )
    dependencies: list[DependencySpec] | None = Field(
        default=None, description="In a graph: all that must happen before it arrives."
    )

    def model_post_init(self, context: object, /) -> None:
        # pydantic gives each object a set of the keys that it was given, which is a third of a long spec's memory.
        object.__setattr__(self, "__pydantic_fields_set__", _one_copy(frozenset(self.__pydantic_fields_set__)))


@lru_cache(maxsize=64)
def _one_copy(keys: frozenset[str]) -> set[str]:
    return set(keys)


class Trace(Model):
    """A trace file to read the requests from."""

    path: Name = Field(description="The file, relative to the spec. It may be gzipped.")
    more_paths: list[Name] = Field(
        default_factory=list, description=f"Further files of the same trace. Formats: {formats_with('more_paths')}."
    )
    format: _FormatName | None = Field(default=None, description="Default: detected from the content.")
    time_unit: _TimeUnit = Field(
        default="ms",
        description="The unit of the timestamps. If left out, Unix times show their own, and other numbers are in the "
        f"format's unit, or are refused if they look like another. Formats: {formats_with('time_unit')}.",
    )
    delay_unit: _TimeUnit = Field(
        default="ms",
        description="The unit of the waits between turns. If left out, `delay` is in ms and `tool_call_latency` in s. "
        f"`delay_ms` is always in ms. Formats: {formats_with('delay_unit')}.",
    )
    start_seconds: Duration = Field(
        default=0.0,
        description="Where the time window starts, counted from the trace's earliest time and before any speed-up. "
        "A session or a play is kept whole if it starts in the window. The first request kept arrives at 0.",
    )
    duration_seconds: Annotated[Duration, Field(gt=0)] | None = Field(
        default=None, description="The length of the time window. Default: to the end of the trace."
    )
    max_requests: Positive | None = Field(
        default=None,
        description="Use only the first so many requests of the window. Dependencies on later ones are dropped.",
    )
    run: Positive | None = Field(
        default=None,
        description=f"Which run of a file that holds several, counting from 1. Formats: {formats_with('run')}.",
    )
    shared_prefix_ratio: Share = Field(
        default=0.0,
        description="The share of a session's first prompt that its group has in common. Needs `num_prefix_groups`. "
        f"Formats: {formats_with('shared_prefix_ratio')}.",
    )
    num_prefix_groups: UInt32 = Field(default=0, description="How many such groups. Sessions join them in turn.")

    @property
    def has_window(self) -> bool:
        return bool(self.start_seconds or self.duration_seconds)


class Synthetic(Model):
    """Sessions of constant lengths. Give exactly one of `arrival_interval_ms`, `request_rate` and `max_in_flight`."""

    input_tokens: SomeTokens = Field(description="The length of every prompt.")
    output_tokens: SomeTokens = Field(description="The length of every output.")
    request_count: Positive = Field(description="The number of sessions, each of `turns_per_session` requests.")
    arrival_interval_ms: Duration | None = Field(default=None, description="A fixed interval between sessions' starts.")
    request_rate: AboveZero | None = Field(default=None, description="Poisson arrivals, in sessions a second.")
    arrival_seed: UInt64 = Field(default=42, description="Seeds the Poisson arrivals, which are the same as Dynamo's.")
    turns_per_session: Positive = Field(default=1, description="Each turn is a new prompt; turns do not accumulate.")
    inter_turn_delay_ms: Duration = Field(default=0.0, description="The wait between a turn's end and the next turn.")
    shared_prefix_ratio: Share = Field(
        default=0.0,
        description="The share of a prompt's blocks, of the engine's `block_size`, that its group has in common. "
        "Needs `num_prefix_groups`.",
    )
    num_prefix_groups: UInt32 = Field(default=0, description="How many such groups. Each session joins one at random.")
