"""Every kind of event, defined once. The reader, the JSON Schema and the reference all come from these structs.

A kind is its class's name in snake case, and its fields are written in the order of their definition. Each field of
a kind's own is optional, because a target may be unable to observe it. An unknown field is refused, since a misspelt
one would go unchecked. The structs only validate: in memory, an event is a plain dict.
"""

import re
from typing import Annotated, Final, Literal

from msgspec import UNSET, Struct, UnsetType

from harness.events.values import Amount, Count, FaultKind, PoolName, Status, doc

_Pool = Annotated[PoolName | UnsetType, doc("The pool of workers.")]
_Worker = Annotated[Count | UnsetType, doc("The rank's number in its pool: `worker * dp_size + rank`.")]
_Blocks = Annotated[list[int] | UnsetType, doc("The names of the blocks.")]
_UsedBlocks = Annotated[Count | UnsetType, doc("The number of blocks that the worker still holds.")]
_HeldRequests = Annotated[list[str] | UnsetType, doc("The ids of the requests that the worker still holds.")]
_Reason = Annotated[str | UnsetType, doc("The cause, in free text. It is never compared.")]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


class BaseEvent(Struct, tag_field="kind", tag=_snake_case, forbid_unknown_fields=True, gc=False):
    t_ms: Annotated[Amount, doc("The time since the start of the run.")]


class _RequestEvent(BaseEvent):
    request: Annotated[str, doc("The request's id, from the spec or the trace.")]


class _WorkerEvent(BaseEvent):
    pool: _Pool = UNSET
    worker: _Worker = UNSET


class _RequestOnWorker(_RequestEvent):
    pool: _Pool = UNSET
    worker: _Worker = UNSET


class Arrived(_RequestEvent):
    """The request enters the system."""

    input_length: Annotated[Count | UnsetType, doc("The tokens of the prompt.")] = UNSET
    requested_output_length: Annotated[Count | UnsetType, doc("The output tokens asked for.")] = UNSET
    blocks: Annotated[
        list[int] | UnsetType, doc("The names of the prompt's full blocks, in the first pool's block size.")
    ] = UNSET


class Queued(_RequestEvent):
    """The placement policy holds the request back."""

    pool: _Pool = UNSET


class Placed(_RequestOnWorker):
    """A worker is chosen for the request, even one that then refuses it."""

    overlap_blocks: Annotated[
        Count | UnsetType, doc("The blocks that a cache-aware policy expects the chosen rank to reuse.")
    ] = UNSET
    best_overlap_blocks: Annotated[Count | UnsetType, doc("The largest such overlap of any rank.")] = UNSET


class RouterHeard(_WorkerEvent):
    """On a real clock, the router receives a rank's report."""

    until_ms: Annotated[Amount | UnsetType, doc("The router now knows what the rank did up to this time.")] = UNSET


class Admitted(_RequestOnWorker):
    """The request joins a batch: at first, after each preemption, and on Dynamo's SGLang for each chunk."""

    reused_input_tokens: Annotated[Count | UnsetType, doc("The tokens found in the cache.")] = UNSET


class Preempted(_RequestOnWorker):
    """The request loses its memory and waits again."""


class FirstToken(_RequestOnWorker):
    """The client gets its first token. A prefill worker's token is discarded and has no event."""


class Token(_RequestOnWorker):
    """The client gets a token. The one with index 0 follows `first_token`."""

    index: Annotated[Count | UnsetType, doc("The token's position in the output, from 0.")] = UNSET


class Terminal(_RequestEvent):
    """The request ends. It does so exactly once."""

    status: Annotated[Status | UnsetType, doc("How the request ended.")] = UNSET
    output_length: Annotated[Count | UnsetType, doc("The tokens that the client got.")] = UNSET
    reason: Annotated[str | UnsetType, doc("Why it did not complete, in free text. It is never compared.")] = UNSET


class SourceHeld(_RequestOnWorker):
    """The prefill is done, and the source keeps the KV."""

    output_length: Annotated[Count | UnsetType, doc("The tokens that the source made: 1, or 0 if none is due.")] = UNSET


class DestinationAccepted(_RequestOnWorker):
    """The decode worker has queued the request for memory."""


class DestinationReserved(_RequestOnWorker):
    """The decode worker has the memory for the prompt."""

    missing_tokens: Annotated[Count | UnsetType, doc("The newly allocated blocks, times the block size.")] = UNSET


class TransferStarted(_RequestEvent):
    """The KV begins to move from the source to the destination."""

    tokens: Annotated[Count | UnsetType, doc("The tokens that the timing mode charges.")] = UNSET
    duration_ms: Annotated[Amount | UnsetType, doc("The planned duration, if it has its links to itself.")] = UNSET


class TransferCompleted(_RequestEvent):
    """The KV has arrived."""


class DestinationActivated(_RequestOnWorker):
    """The decode worker may use the KV. The activation's `kv_stored` follows."""


class SourceReleased(_RequestOnWorker):
    """The source frees the KV after a successful handoff."""


class SourceCanceled(_RequestOnWorker):
    """A stopped handoff takes the request and its memory off the source. There is no event if it had neither."""


class DestinationCanceled(_RequestOnWorker):
    """A stopped handoff takes the request and its memory off the destination. There is no event if it had neither."""


class HandoffCompleted(_RequestEvent):
    """The handoff is over, though the request may not be."""

    outcome: Annotated[Literal["success", "canceled"] | UnsetType, doc("How the handoff ended.")] = UNSET


class KvStored(_RequestOnWorker):
    """Blocks enter the prefix cache."""

    first_block: Annotated[Count | UnsetType, doc("The position of the first block in the request.")] = UNSET
    blocks: _Blocks = UNSET


class KvRemoved(_WorkerEvent):
    """The last copies of some blocks are evicted."""

    blocks: _Blocks = UNSET


class Unblocked(_RequestOnWorker):
    """The worker was deadlocked on this request, and breaks the deadlock."""

    holder: Annotated[str | UnsetType | None, doc("The request that may go first, or null if none does.")] = UNSET


class Fault(_RequestEvent):
    """An injected fault fires on the request."""

    fault: Annotated[FaultKind | UnsetType, doc("The kind of fault.")] = UNSET


class WorkerLost(_WorkerEvent):
    """The worker dies with its requests and its cache, and an empty one takes its place."""


class WorkerStarting(_WorkerEvent):
    """Scaling adds a worker, which is paid for but not yet usable. Each kind of scaling comes once for each rank."""


class StartupCanceled(_WorkerEvent):
    """Scaling gives up a worker that is starting."""


class WorkerReady(_WorkerEvent):
    """An added worker can be given requests. Without a start-up delay, this is its first event."""


class WorkerDraining(_WorkerEvent):
    """The worker gets no more requests, and finishes those that it has."""


class WorkerRemoved(_WorkerEvent):
    """A draining worker is gone. It gives no `worker_final`."""

    used_blocks: _UsedBlocks = UNSET
    requests: _HeldRequests = UNSET


class WorkerFinal(_WorkerEvent):
    """The worker's state when the run is over. It is absent if the time limit cut the run."""

    used_blocks: _UsedBlocks = UNSET
    requests: _HeldRequests = UNSET


class TimeLimit(BaseEvent):
    """`max_sim_time_ms` cuts the run. Every target must write this, or its unfinished requests count as lost."""

    last_active_ms: Annotated[Amount | UnsetType, doc("The last time at which anything happened.")] = UNSET


class Stalled(BaseEvent):
    """The target hung or aborted."""

    requests: Annotated[list[str] | UnsetType, doc("The ids of the unfinished requests.")] = UNSET
    reason: _Reason = UNSET


class WrongKv(_RequestOnWorker):
    """A pass of the request reads or writes a block that is free, or that holds another request's KV."""

    reason: _Reason = UNSET


class WrongToken(_RequestEvent):
    """A server gave the request a token that an aggregated reference would not give."""

    index: Annotated[Count | UnsetType, doc("The token's position in the output, from 0.")] = UNSET
    reason: _Reason = UNSET


class Leak(_WorkerEvent):
    """A server still holds blocks or requests, although no client waits and the engine's own bound has passed."""

    used_blocks: _UsedBlocks = UNSET
    reason: _Reason = UNSET


class Resent(_RequestEvent):
    """A fault has sent the request to a server again, after the workload, and this is the answer."""

    status: Annotated[Status | UnsetType, doc("How the answer ended.")] = UNSET
    output_length: Annotated[Count | UnsetType, doc("The tokens of the answer.")] = UNSET
    reason: _Reason = UNSET


class Preemptions(_WorkerEvent):
    """How often a server preempted in the whole run. It does not say whom."""

    count: Annotated[Count | UnsetType, doc("The number of preemptions.")] = UNSET


EVENT_TYPES: Final[dict[str, type[BaseEvent]]] = {
    _snake_case(name): struct
    for name, struct in globals().items()
    if isinstance(struct, type) and issubclass(struct, BaseEvent) and struct is not BaseEvent and name[0] != "_"
}
"""The struct of each kind, in the order of definition. Normalization breaks ties by this order, so goldens fix it."""
