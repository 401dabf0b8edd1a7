"""Leaps: many passes of a rank at once, where it is certain what each of them would do.

They are only a short cut. `Scheduler.step`, called pass by pass, gives the same results, and a live worker does that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Load, Pass, Sequence

if TYPE_CHECKING:
    from harness.engine.timing import Floats


class Leaper(ABC):
    """Leaps for one rank. In each pass of a leap the rank's batch decodes, and nothing else happens."""

    def __init__(self, rank: Scheduler) -> None:
        self.rank = rank
        self.batch = rank.batch
        self._load: Load | None = None

    @abstractmethod
    def length(self) -> int:
        """How many passes can be leapt from here; the last may complete sequences."""

    def durations(self, passes: int) -> Floats:
        return self.rank.timing.decodes(self.batch.context(), len(self.batch.members), passes)

    def begin(self) -> None:
        rank = self.rank
        if rank.measures:
            self._load = rank.with_queues(rank.measure((), ()))._replace(passes_since=-1)

    def survives_submit(self) -> bool:
        """Whether the sequence just submitted has no chance of admission during the leap under way."""
        rank = self.rank
        # A measured leap needs the same queue in all its passes.
        return not rank.measures and (len(rank.waiting) > 1 or len(self.batch.members) >= rank.max_num_seqs)

    def leap(self, passes: int) -> Pass:
        """Apply up to `length` passes. A leap may be applied in parts."""
        result = Pass()
        if load := self._load:
            result.load = self._load = load._replace(passes_since=load.passes_since + passes, passes=passes)
            result.emitted = len(load.decoding) * passes
        result.outputs = self.run_decodes(passes)
        if self.rank.kv_events:
            result.kv = self.rank.take_kv_events()
        return result

    @abstractmethod
    def run_decodes(self, passes: int) -> list[Sequence]:
        """`leap`, for a driver that asked for no detail. Returns those that completed."""

    # Chunk leaps, for the same driver: in each pass the batch decodes, and one prompt takes the rest of the budget.

    def chunk_length(self) -> int:
        return 0

    def chunk_ms(self) -> float:
        """The prefill time of each pass."""
        raise NotImplementedError

    def run_chunks(self, passes: int) -> list[Sequence]:
        """Apply up to `chunk_length` passes. Returns those that completed."""
        raise NotImplementedError
