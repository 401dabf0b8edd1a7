"""Requests as a recorded run served them: what the readers of benchmark results produce."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Annotated

from pydantic import Field

from harness.errors import InputError, Problem
from harness.spec.limits import MAX_TIME_MS
from harness.spec.wording import shown
from harness.workload.reading import EMPTY

Seconds = Annotated[float, Field(ge=0, le=MAX_TIME_MS / 1000)]


@dataclass(frozen=True, slots=True)
class Measured:
    """One completed request. Its latencies count from its arrival, and are None where the recording lacks them."""

    id: str
    arrival_ms: float
    input_length: int
    output_length: int
    e2e_ms: float
    ttft_ms: float | None = None
    queue_ms: float | None = None
    """Until the scheduler first took it."""
    reused_tokens: int = 0
    blocks: Sequence[int] | None = None
    """Names of the full blocks of its prompt."""
    session_id: str | None = None
    turn_index: int | None = None
    line: int | None = None

    @property
    def finish_ms(self) -> float:
        return self.arrival_ms + self.e2e_ms


@dataclass(slots=True)
class Recording:
    file: str
    format: str
    requests: list[Measured] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """How many requests are not in `requests`, by reason."""

    def add(self, request: Measured) -> None:
        if request.input_length and request.output_length:
            self.requests.append(request)
        else:
            self.left_out[EMPTY] += 1

    def settled(self) -> "Recording":
        """In order of arrival, the first at zero, and with no id twice."""
        seen: set[str] = set()
        for request in self.requests:
            if request.id in seen:
                raise InputError(Problem(f"the request {shown(request.id)} is here twice", self.file, request.line))
            seen.add(request.id)
        ordered = sorted(self.requests, key=attrgetter("arrival_ms"))
        return replace(self, requests=[replace(r, arrival_ms=r.arrival_ms - ordered[0].arrival_ms) for r in ordered])
