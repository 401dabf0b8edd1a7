"""What a trace format is: how it is recognised, and how its files become requests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.errors import InputError, Problem
from harness.spec.documents import Document
from harness.spec.json_text import parse_json
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload.request import Request


class TraceFile(NamedTuple):
    name: str
    text: str

    def documents(self) -> Iterator[tuple[int, Document]]:
        """Each line that is not blank, parsed, with its number."""
        for number, line in enumerate(self.text.split("\n"), 1):
            if line and not line.isspace():
                yield number, Document(parse_json(line, self.name, number), self.name, {(): number}.copy)  # type: ignore[arg-type]

    def empty(self) -> InputError:
        return InputError(Problem("the trace has no rows", self.name))


@dataclass(slots=True)
class Reading:
    """Requests with their times shifted and sped up."""

    requests: list[Request]
    warnings: list[Problem] = field(default_factory=list)
    block_size: int | None = None
    """Tokens for each hash id, if the workload sets that itself."""


@dataclass(frozen=True, slots=True)
class Format:
    """A new format is a module that makes one of these, an entry in `formats.formats` and a name in `TraceFormat`."""

    name: str
    recognises: Callable[[Mapping[str, Any], str], bool]
    """Given the first row (empty if that is not a JSON object) and the whole text."""
    read: Callable[[Sequence[TraceFile], Trace, ReplaySpec], Reading]
    options: tuple[str, ...] = ()
    """Those keys of `trace` that only some formats use, and that this one does."""


def speedup_of(spec: ReplaySpec) -> float:
    """What divides arrival times and waits. A closed loop ignores the ratio."""
    return 1.0 if spec.max_in_flight else spec.arrival_speedup_ratio


def shared_blocks(tokens: int, block_size: int, ratio: float) -> int:
    """How many of a prompt's blocks its group has in common. Halves round up."""
    whole, fraction = divmod(-(-tokens // block_size) * ratio, 1)
    return int(whole) + (fraction >= 0.5)
