"""Requests and the scenario that holds them: what every reader produces and every target consumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Final, NamedTuple

from mypy_extensions import mypyc_attr

from harness.spec.faults import needs_server
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trigger

_UUID_FILL: Final = 1 << 48
"""Keeps the leading zeros of twelve digits, faster than a format does."""


class Follows(NamedTuple):
    """The turn before, by its index, and the wait after its end."""

    turn: int
    delay_ms: float
    extends_prompt: bool = False


class Dependency(NamedTuple):
    """Another request of the same play, by its index."""

    request: int
    delay_ms: float
    trigger: Trigger = "completion"


@mypyc_attr(serializable=True, acyclic=True)
@dataclass(slots=True, eq=False, init=False)
class Request:
    """One request. Its prompt is `hash_ids`, or `input_token_ids`, or with neither a prompt of its own."""

    index: int
    """Position in the workload. It breaks ties between equal arrival times."""
    id: str
    arrival_ms: float
    """Shifted and sped up already. Under `max_in_flight` it gives only the order. One that waits for others
    arrives no earlier."""
    input_length: int
    """If it extends a prompt: only what it adds, until it is released as a copy with the whole length."""
    output_length: int
    hash_ids: Sequence[int] | None
    input_token_ids: Sequence[int] | None
    output_token_ids: Sequence[int] | None
    dp_rank: int | None
    session_id: str | None
    turn_index: int | None
    metadata: Mapping[str, Any] | None
    follows: Follows | None
    play_id: str | None
    """Set on every request of a graph, and on no other."""
    dependencies: Sequence[Dependency]
    max_tokens: int | None
    """Above `output_length` if a stop token ends it."""
    ignore_eos: bool | None

    # Written out, since the one that a dataclass makes cannot be compiled.
    def __init__(
        self,
        index: int,
        id: str,
        arrival_ms: float,
        input_length: int,
        output_length: int,
        hash_ids: Sequence[int] | None = None,
        input_token_ids: Sequence[int] | None = None,
        output_token_ids: Sequence[int] | None = None,
        dp_rank: int | None = None,
        session_id: str | None = None,
        turn_index: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        follows: Follows | None = None,
        play_id: str | None = None,
        dependencies: Sequence[Dependency] = (),
        max_tokens: int | None = None,
        ignore_eos: bool | None = None,
    ) -> None:
        self.index, self.id, self.arrival_ms = index, id, arrival_ms
        self.input_length, self.output_length = input_length, output_length
        self.hash_ids, self.input_token_ids, self.output_token_ids = hash_ids, input_token_ids, output_token_ids
        self.dp_rank, self.session_id, self.turn_index, self.metadata = dp_rank, session_id, turn_index, metadata
        self.follows, self.play_id, self.dependencies = follows, play_id, dependencies
        self.max_tokens, self.ignore_eos = max_tokens, ignore_eos

    @property
    def ends_on_stop_token(self) -> bool:
        return (self.max_tokens or 0) > self.output_length

    @property
    def priority(self) -> int:
        """Higher goes first."""
        return int(self.metadata.get("priority") or 0) if self.metadata else 0

    @property
    def uuid(self) -> str:
        """The row's `uuid`. Dynamo's is random; a counter keeps reports the same from run to run."""
        return "00000000-0000-0000-0000-" + hex(_UUID_FILL + self.index + 1)[3:]


@mypyc_attr(native_class=False)
@dataclass(frozen=True)
class Scenario:
    """A checked spec with its files read. Targets take the workload from `requests`, never from the spec."""

    spec: ReplaySpec
    requests: Sequence[Request]
    warnings: Sequence[str] = field(default=())
    origin: str | None = field(default=None, compare=False)
    """The format or generator that the requests came from, in words."""

    @property
    def is_graph(self) -> bool:
        return bool(self.requests) and self.requests[0].play_id is not None

    def capturing(self, **detail: bool) -> "Scenario":
        """Return the same run with these `capture` settings changed."""
        capture = self.spec.capture.model_copy(update=detail)
        return replace(self, spec=self.spec.model_copy(update={"capture": capture}))

    def ignoring_eos(self) -> "Scenario":
        """Return the run as a server is always asked for it."""
        return replace(self, spec=self.spec.model_copy(update={"ignore_eos": True}))

    def without_server_faults(self) -> "Scenario":
        """Return what the replayer can run of this: itself, unless it has faults that only a server can be given."""
        faults = [fault for fault in self.spec.faults if not needs_server(fault, self.spec.pools[0].rank.rule_set)]
        if len(faults) == len(self.spec.faults):
            return self
        return replace(self, spec=self.spec.model_copy(update={"faults": faults}))

    def hash_id_tokens(self) -> dict[int, int]:
        """Map each hash id to its token. Dynamo numbers them in file order, but in a graph by request id."""
        requests = sorted(self.requests, key=attrgetter("id")) if self.is_graph else self.requests
        ids = dict.fromkeys(hash_id for request in requests for hash_id in request.hash_ids or ())
        return {hash_id: token for token, hash_id in enumerate(ids)}

    @property
    def has_turns(self) -> bool:
        return any(request.follows for request in self.requests)
