"""What the driver needs of a real engine's scheduler, which runs in another process.

A pass is two calls, as in the engines themselves, so that one which schedules ahead can have several batches in flight.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from harness.process.rpc import Json
from harness.workload.request import Request


class Chunk(NamedTuple):
    """One request's part of a batch."""

    prompt_length: int
    num_tokens: int
    """The prompt and the output so far."""
    first: int
    end: int
    """The positions that the pass computes."""

    @property
    def emits(self) -> bool:
        return self.end >= self.num_tokens


@dataclass(frozen=True, slots=True)
class Scheduled:
    """What happens at the start of a pass."""

    chunks: list[Chunk]
    admitted: list[tuple[str, int]]
    """With the reused tokens."""
    preempted: list[str]
    reserved: list[tuple[str, int]]
    """Handoffs that got their memory, with the tokens that they lack."""
    kv_events: list[Json]
    """Events of the log, less their time, pool and worker."""


class Output(NamedTuple):
    """What one request got from a pass."""

    request: str
    tokens: int
    finished: bool
    failure: str | None
    handoff: Json | None
    """What the decode worker must be told of a finished prefill. The driver does not look inside."""


@dataclass(frozen=True, slots=True)
class Outputs:
    """What happens at the end of a pass."""

    requests: list[Output]
    kv_events: list[Json]


class RemoteScheduler(Protocol):
    """One rank. Any call raises Stall if the engine fails or hangs, and TargetError if the adapter does."""

    def add(self, request: Request, prompt: list[int], output: list[int], handoff: Json | None) -> list[int]:
        """Queue a request that is to generate `output`, and return the names of its prompt's full blocks."""

    def schedule(self) -> Scheduled:
        """Choose the next batch."""

    def update_from_output(self) -> Outputs:
        """Complete the oldest batch in flight."""

    def kv_received(self, request_id: str) -> bool:
        """Tell a decode worker that the KV has arrived. Return whether it has taken note."""

    def kv_sent(self, request_id: str) -> bool:
        """Tell a prefill worker that the KV has been read. Return whether it has released the request."""

    def holdings(self) -> Json:
        """Return the `used_blocks` and `requests` of a `worker_final` event."""
