"""The artifacts file. Its lists and their keys are Dynamo's."""

from typing import Annotated, Any, Final, Literal, NotRequired, TypedDict

from msgspec import Meta, json

from harness.rule_sets import UNRECORDED_RULES, EngineType

FORMAT: Final = "harness.artifacts"
VERSION: Final = 1

Visibility = Literal["native", "pass-start", "pass-end"]

Count = Annotated[int, Meta(ge=0)]
Hash = Annotated[int, Meta(ge=0, extra_json_schema={"maximum": 2**64 - 1})]
Token = Annotated[int, Meta(ge=0, lt=2**32)]
Time = Annotated[float, Meta(ge=0)]


class ReplayHashes(TypedDict):
    """The `tokens_hash` and the `block_hash` of each full block of a prompt."""

    local_block_hashes: list[Hash]
    sequence_hashes: list[Hash]


class RequestEntry(TypedDict):
    """A request was released."""

    request_id: str
    observed_at_ms: Time
    scheduled_ready_at_ms: Time
    input_length: Count
    output_length: Count
    replay_hashes: ReplayHashes | None


class OutputEntry(TypedDict):
    """A token, or an end that came without one."""

    request_id: str
    observed_at_ms: Time
    token_id: Token | None
    completed: bool
    rejected: bool
    cached_tokens: Count | None


class Block(TypedDict):
    block_hash: Hash
    tokens_hash: Hash
    token_ids: NotRequired[list[Token]]


class Stored(TypedDict):
    parent_hash: Hash | None
    blocks: list[Block]


class Removed(TypedDict):
    block_hashes: list[Hash]


class KvData(TypedDict, total=False):
    stored: Stored
    removed: Removed


class KvEventBody(TypedDict):
    event_id: Count
    dp_rank: Count
    data: Annotated[KvData, Meta(extra_json_schema={"minProperties": 1, "maxProperties": 1})]


class KvEntry(TypedDict):
    """Blocks became findable, or were evicted."""

    observed_at_ms: Time
    event: KvEventBody


class Header(TypedDict):
    format: Literal["harness.artifacts"]
    version: Literal[1]
    engine_type: EngineType
    rules: NotRequired[Annotated[str, Meta(description=f"The rule set. Absent under {UNRECORDED_RULES}.")]]
    block_size: Annotated[int, Meta(ge=1)]
    kv_event_visibility: Visibility


class Artifacts(Header):
    """What one worker saw and emitted. Each list is in order of occurrence."""

    requests: list[RequestEntry]
    outputs: list[OutputEntry]
    kv_events: list[KvEntry]
    host_offload_events: Annotated[list[Any], Meta(max_length=0)]


def artifacts_schema() -> dict[str, Any]:
    return json.schema(Artifacts)
