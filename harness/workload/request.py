"""What every reader produces and every target consumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.spec.replay import ReplaySpec


@dataclass(slots=True, eq=False)
class Request:
    """One request. Its prompt is `hash_ids`, or `input_token_ids`, or with neither a prompt of its own."""

    index: int
    """Position in the workload. It breaks ties between equal arrival times."""
    id: str
    arrival_ms: float
    """Shifted and sped up already. Under `max_in_flight` it gives only the order."""
    input_length: int
    output_length: int
    hash_ids: Sequence[int] | None = None
    input_token_ids: Sequence[int] | None = None
    output_token_ids: Sequence[int] | None = None
    dp_rank: int | None = None
    session_id: str | None = None
    turn_index: int | None = None
    metadata: Mapping[str, Any] | None = None

    @property
    def uuid(self) -> str:
        """Dynamo's is random. Counting keeps reports the same from run to run."""
        return f"00000000-0000-0000-0000-{self.index + 1:012x}"


@dataclass(frozen=True, slots=True)
class Scenario:
    """A checked spec with its files read. Targets take the workload from `requests`, never from the spec."""

    spec: ReplaySpec
    requests: Sequence[Request]
    warnings: Sequence[str] = field(default=())
