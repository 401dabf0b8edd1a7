"""A benchmark's run as it was recorded: what the readers of results produce, for replay and for calibration."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Annotated, Any

from pydantic import Field

from harness.errors import InputError, Problem
from harness.spec.limits import MAX_TIME_MS
from harness.spec.messages import shown
from harness.workload.formats.base import EMPTY

Seconds = Annotated[float, Field(ge=0, le=MAX_TIME_MS / 1000)]


@dataclass(frozen=True, slots=True)
class RecordedRequest:
    """One completed request. Its latencies count from its arrival, and are None where the recording lacks them."""

    id: str
    arrival_ms: float
    input_length: int
    output_length: int
    e2e_ms: float
    ttft_ms: float | None = None
    queue_ms: float | None = None
    """From arrival to first admission."""
    reused_tokens: int = 0
    blocks: Sequence[int] | None = None
    """The hashes of its prompt's full blocks."""
    session_id: str | None = None
    line: int | None = None

    @property
    def finish_ms(self) -> float:
        return self.arrival_ms + self.e2e_ms


@dataclass(frozen=True, slots=True)
class Load:
    """What a file says of how its client sent requests."""

    limit: int | None = None
    """The client's limit on requests in flight."""
    paced: bool | None = None
    """Whether it kept to a rate or a schedule, and did not just send whenever it might."""
    rate: float | None = None
    """Requests a second."""
    duration_ms: float | None = None

    def __str__(self) -> str:
        if not self.paced:
            return f"{self.limit:,} at a time" if self.limit else "all at once"
        pace = f"{self.rate:,.4g} a second" if self.rate else "on a schedule"
        return pace + (f", at most {self.limit:,} at a time" if self.limit else "")


@dataclass(slots=True)
class Recording:
    """One run of a benchmark."""

    file: str
    format: str
    time_unit: str | None = "s"
    """The unit of the file's start times. None if it has none, and then every request has the arrival 0."""
    load: Load = Load()
    requests: list[RecordedRequest] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """How many requests are not in `requests`, by reason."""
    background: list[RecordedRequest] = field(default_factory=list)
    """Left-out requests with known lengths. They loaded the server, but their latencies are not to be judged."""
    unserved: list[RecordedRequest] = field(default_factory=list)
    """Left-out requests of which only the times are known. Each held one of the client's slots."""
    cluster: dict[str, Any] | None = None
    """A spec without a workload, if the file describes the server."""
    origin_ms: float | None = None
    """When the first request arrived, on a clock that the runs of the file share."""
    is_sample: bool = False
    """The file lists only some of the requests that were served."""

    def add(self, request: RecordedRequest) -> None:
        if request.input_length and request.output_length:
            self.requests.append(request)
        else:
            self.left_out[EMPTY] += 1

    def add_background(self, request: RecordedRequest, reason: str) -> None:
        self.left_out[reason] += 1
        if request.input_length and request.output_length:
            self.background.append(request)

    @property
    def served(self) -> list[RecordedRequest]:
        """All that the server is known to have worked on, in order of arrival."""
        return sorted(self.requests + self.background, key=attrgetter("arrival_ms"))

    def normalized(self, *, shared_clock: bool = False) -> "Recording":
        """Sort the requests by arrival and shift the first to 0. Refuse a repeated id."""
        seen: set[str] = set()
        for request in self.requests + self.background:
            if request.id in seen:
                raise InputError(Problem(f"the request {shown(request.id)} is here twice", self.file, request.line))
            seen.add(request.id)
        first = min((request.arrival_ms for request in self.requests + self.background), default=0.0)
        requests, background, unserved = (
            [replace(r, arrival_ms=r.arrival_ms - first) for r in sorted(part, key=attrgetter("arrival_ms"))]
            for part in (self.requests, self.background, self.unserved)
        )
        origin_ms = first if shared_clock else None
        return replace(self, requests=requests, background=background, unserved=unserved, origin_ms=origin_ms)


def chosen_run(runs: Sequence[Recording], number: int | None) -> Recording:
    """Return the run of that number, counting from 1, or else the only one."""
    if len(runs) == 1 and number is None:
        return runs[0]
    if number is not None and number <= len(runs):
        return runs[number - 1]
    listed = "".join(f"\n  {n}: {len(run.requests):,} completed, sent {run.load}" for n, run in enumerate(runs, 1))
    cause = f"there is no run {number}" if number else "there are several runs here, each under its own load"
    raise InputError(Problem(f"{cause}; choose one with --trace-run (`trace.run` in a spec):{listed}", runs[0].file))
