"""The header of an event log, defined once. It has as much of the set-up as the checks need to judge the log alone.

The structs only validate: in memory, a header is a plain dict.
"""

from types import GenericAlias
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType, defstruct

from harness.events.log import FIELDS
from harness.events.values import Amount, Count, FaultKind, HandoffOrder, PoolName, Positive, doc
from harness.rule_sets import EngineType

_Id = Annotated[str, doc("The request's id.")]


class _Closed(Struct, forbid_unknown_fields=True, gc=False):
    pass


class Pool(_Closed):
    """The set-up of one pool of workers."""

    engine_type: Annotated[EngineType | UnsetType, doc("The engine that the workers run or model.")] = UNSET
    rules: Annotated[str | UnsetType, doc("The rule set. Without this key, it is `dynamo-1.5`.")] = UNSET
    workers: Annotated[Positive | UnsetType, doc("The workers at the start.")] = UNSET
    dp_size: Annotated[Positive | UnsetType, doc("The ranks of a worker, each with its own scheduler.")] = UNSET
    gpus_per_worker: Annotated[Positive | UnsetType, doc("The GPUs of a worker.")] = UNSET
    block_size: Annotated[Positive | UnsetType, doc("The tokens of a KV block.")] = UNSET
    num_blocks: Annotated[Positive | UnsetType, doc("The KV blocks of a rank.")] = UNSET
    max_num_seqs: Annotated[Positive | UnsetType | None, doc("The most requests that a rank runs at once.")] = UNSET
    max_model_len: Annotated[Positive | UnsetType | None, doc("The most tokens of a prompt and its output.")] = UNSET
    prefix_caching: Annotated[bool | UnsetType, doc("Whether prefix caching is on.")] = UNSET
    speculative: Annotated[bool | UnsetType, doc("Whether speculative decoding is on.")] = UNSET
    async_scheduling: Annotated[bool | UnsetType, doc("Whether a batch is chosen while the last one runs.")] = UNSET
    max_unchunked_tokens: Annotated[
        Positive | UnsetType, doc("The token budget of a pass, if chunked prefill is off.")
    ] = UNSET
    lease_ms: Annotated[Amount | UnsetType, doc("How long a source holds KV that nobody asks it to keep.")] = UNSET
    kv_load_failure_policy: Annotated[
        Literal["fail", "recompute"] | UnsetType, doc("What a destination does after a failed transfer.")
    ] = UNSET
    reserved_decode_tokens: Annotated[
        Count | UnsetType, doc("The tokens that a destination keeps free for each of its requests.")
    ] = UNSET


class Pools(_Closed):
    """The pools of a run: `agg`, or `prefill` and `decode`."""

    agg: Annotated[Pool | UnsetType, doc("The workers of an aggregated run.")] = UNSET
    prefill: Annotated[Pool | UnsetType, doc("The sources of handoffs.")] = UNSET
    decode: Annotated[Pool | UnsetType, doc("The destinations of handoffs.")] = UNSET


class Transfer(_Closed):
    """The set-up of the handoff and its KV transfer."""

    order: Annotated[
        HandoffOrder | UnsetType,
        doc("Whether the prefill or the reservation comes first. Under `dynamo-1.5` the engine type implies it."),
    ] = UNSET
    timing_mode: Annotated[
        Literal["full_prompt", "destination_missing"] | UnsetType, doc("The tokens that a transfer is charged.")
    ] = UNSET
    bytes_per_token: Annotated[Positive | UnsetType | None, doc("The size of one token's KV.")] = UNSET
    bandwidth_gb_s: Annotated[Amount | UnsetType | None, doc("The link's bandwidth, in GB/s.")] = UNSET
    fallback_ms: Annotated[Amount | UnsetType, doc("A transfer's time if its size or the bandwidth is unset.")] = UNSET
    shared_links: Annotated[
        bool | UnsetType, doc("Whether transfers share each worker's link out and its link in. Default: false.")
    ] = UNSET


class Dependency(_Closed):
    """One request that another waits for."""

    request: _Id
    trigger: Annotated[Literal["completion", "dispatch"], doc("Whether its end or its arrival is awaited.")]
    delay_ms: Annotated[Amount, doc("The further wait after the trigger.")]


class Wait(_Closed):
    """When a later turn of a session, or a request of a graph, is due."""

    request: _Id
    not_before_ms: Annotated[Amount, doc("The earliest time at which it may arrive.")]
    after: Annotated[list[Dependency], doc("The requests that it waits for.")]
    play: Annotated[str | UnsetType, doc("In a graph, the play that it belongs to.")] = UNSET
    added_tokens: Annotated[
        Count | UnsetType, doc("The tokens that it adds, if it extends the prompt and output of the turn before.")
    ] = UNSET


class SpecifiedRequest(_Closed):
    """One request, as the spec has it."""

    request: _Id
    input_length: Annotated[Count, doc("The tokens of the prompt.")]
    output_length: Annotated[Count, doc("The output tokens asked for.")]
    arrival_ms: Annotated[Amount | UnsetType, doc("The time of arrival, if the spec fixes it.")] = UNSET
    prefix_of: Annotated[str | UnsetType, doc("The earlier request with which it shares a prefix.")] = UNSET
    prefix_length: Annotated[Count | UnsetType, doc("The tokens of that prefix.")] = UNSET
    faults: Annotated[list[FaultKind] | UnsetType, doc("The kinds of the faults injected into it.")] = UNSET


class PlannedFault(_Closed):
    """One fault of the spec. A `fault` event shows that it fired."""

    request: _Id
    kind: Annotated[FaultKind, doc("The kind of fault.")]
    after: Annotated[str | UnsetType, doc("The kind of event that sets it off.")] = UNSET
    delay_ms: Annotated[Amount | UnsetType, doc("The wait after that event, or the delay of the message.")] = UNSET
    pool: Annotated[PoolName | UnsetType, doc("The pool that loses a worker, or that alone hears a cancel.")] = UNSET
    message: Annotated[str | UnsetType, doc("The message that is dropped, delayed or repeated.")] = UNSET


class Contradiction(_Closed):
    """A setting in a program's own header that differs from the spec."""

    key: Annotated[str, doc("The setting's dotted name.")]
    spec: Annotated[str, doc("Its value in the spec.")]
    log: Annotated[str, doc("Its value in the program's header.")]


class Server(_Closed):
    """The allowances for a running server, which is seen only from outside."""

    chance_tokens: Annotated[Count | None, doc("The tokens that a prompt may find from other runs; null if any.")]
    reserved_tokens: Annotated[Count | UnsetType, doc("The tokens of its context that the server may keep.")] = UNSET
    patience_ms: Annotated[Amount | UnsetType, doc("After how long it may give a handoff up.")] = UNSET
    has_hits: Annotated[bool | UnsetType, doc("Whether its metrics show cache hits that its replies do not.")] = UNSET
    unseen: Annotated[list[str] | UnsetType, doc("What it does not show, and what would make it.")] = UNSET


class Specified(_Closed):
    """What the spec asked of the target."""

    requests: Annotated[list[SpecifiedRequest], doc("Every request of the workload.")]
    scaling: Annotated[bool, doc("Whether the spec has scaling.")]
    contradicted: Annotated[list[Contradiction] | UnsetType, doc("Where the target's header differs.")] = UNSET
    server: Annotated[Server | UnsetType, doc("Present if the target is a running server.")] = UNSET


class LateSpell(_Closed):
    """One delay of the writer's own sends and timers."""

    t_ms: Annotated[Amount, doc("When the action was due.")]
    late_ms: Annotated[Amount, doc("How late it came.")]


def _observed_fields(kind: str) -> Any:
    names: Any = GenericAlias(list, Literal[FIELDS[kind]]) if FIELDS[kind] else tuple[()]
    return Annotated[names | UnsetType, doc(f"The fields of `{kind}` that the target can see.")]


Observes: Any = defstruct(
    "Observes",
    [(kind, _observed_fields(kind), UNSET) for kind in FIELDS],
    bases=(_Closed,),
    namespace={"__doc__": "Each kind of event that the target can see, with the fields of it that it can see."},
)


class LogHeader(Struct, gc=False):
    """The first line of a log. It may have further keys. A rule that needs a missing one is not observable."""

    format: Annotated[Literal["harness.events"], doc("Marks the file as an event log.")]
    version: Annotated[Literal[1], doc("The version of the format.")]
    target: Annotated[str | UnsetType, doc("What wrote the log.")] = UNSET
    target_version: Annotated[str | UnsetType, doc("The target's version.")] = UNSET
    clock: Annotated[Literal["virtual", "real"] | UnsetType, doc("Whether times are exact or measured.")] = UNSET
    lockstep: Annotated[
        bool | UnsetType,
        doc("On a real clock: every step waited for those that the model puts before it, so nothing raced."),
    ] = UNSET
    lateness_ms: Annotated[
        Amount | UnsetType,
        doc("On a real clock, the longest delay of the writer's own sends and timers. It shows a busy host."),
    ] = UNSET
    late_spells: Annotated[list[LateSpell] | UnsetType, doc("The longest such delays.")] = UNSET
    request_count: Annotated[Count | UnsetType, doc("The requests in the workload, arrived or not.")] = UNSET
    max_sim_time_ms: Annotated[Amount | UnsetType, doc("The spec's time limit, if it has one.")] = UNSET
    max_in_flight: Annotated[Positive | UnsetType, doc("The spec's limit on sessions at once, if it has one.")] = UNSET
    placement: Annotated[
        Literal["round_robin", "kv_router", "custom"] | UnsetType,
        doc("The placement policy; `custom` is a user's own. Without this key, it is `round_robin`."),
    ] = UNSET
    waits: Annotated[list[Wait] | UnsetType, doc("An entry for each later turn and each request of a graph.")] = UNSET
    max_tokens: Annotated[
        dict[str, Count] | UnsetType, doc("The `max_tokens` of each request that a stop token ends before that.")
    ] = UNSET
    faults: Annotated[list[PlannedFault] | UnsetType, doc("The spec's faults, under a real engine's rules.")] = UNSET
    pools: Annotated[Pools | UnsetType, doc("The set-up of each pool of workers.")] = UNSET
    transfer: Annotated[Transfer | UnsetType, doc("In a disaggregated run, the set-up of the handoff.")] = UNSET
    specified: Annotated[
        Specified | UnsetType, doc("What the spec asked. The harness writes it for every target but `offline`.")
    ] = UNSET
    observes: Annotated[
        Observes | UnsetType, doc("The kinds and fields that the target can see. Without it, those that occur.")
    ] = UNSET
