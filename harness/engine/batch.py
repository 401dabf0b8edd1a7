"""What goes in and out of a forward pass: the `Batch` that a scheduler chooses, and the `Pass` that comes of it."""

from dataclasses import dataclass
from typing import Final, NamedTuple

from harness.engine.sequence import KvEvent, Sequence

_NO_EVENTS: Final[list[KvEvent]] = []


@dataclass(frozen=True, slots=True)
class Unblocked:
    """A scheduler left its rules to break a deadlock, by letting `holder` go before `blocked`."""

    blocked: Sequence
    holder: Sequence | None
    is_news: bool = True
    """False for a further step out of a deadlock that was already reported."""


class Load(NamedTuple):
    """A rank's work at the start of a pass, as lengths in tokens. Scaling policies read it."""

    prefilling: tuple[int, ...] = ()
    prefill_tokens: int = 0
    prefill_kv_tokens: int = 0
    decoding: tuple[int, ...] = ()
    queued_prefill: tuple[int, ...] = ()
    queued_decode: tuple[int, ...] = ()
    passes_since: int = 0
    """In a fast-forward: how much longer than `decoding` says each sequence has become."""
    passes: int = 1
    """How many passes it stands for, of which it describes the last."""


class Batch:
    """What `Scheduler.schedule` decided. It takes effect then, even if its pass starts later."""

    __slots__ = (
        "admitted", "context", "decode_ms", "finished", "load", "num_decodes", "preempted", "prefill_ms", "refused",
        "sampled", "scheduled", "unblocked",
    )  # fmt: skip

    def __init__(self) -> None:
        self.scheduled: dict[Sequence, tuple[int, int]] = {}
        """The first and the end position of the tokens that each sequence computes. Plain decodes may be left out."""
        self.sampled: list[Sequence] = []
        """The sequences that get a token, apart from the running queue's steady ones."""
        self.admitted: list[tuple[Sequence, int]] = []
        """With the tokens that each found in the cache."""
        self.preempted: list[Sequence] = []
        self.finished: list[Sequence] = []
        """Those that complete without a pass: they ask for no token, or only for the one that their source made."""
        self.refused: list[Sequence] = []
        """Those that were rejected or failed."""
        self.unblocked: Unblocked | None = None
        self.load: Load | None = None

        # `EngineCore` fills in the rest.
        self.num_decodes = 0
        self.context = 0
        """How many sequences get a token, and the sum of their lengths."""
        self.prefill_ms = 0.0
        self.decode_ms = 0.0
        """The pass ends at `(start + prefill_ms) + decode_ms`. Another order of additions changes the last bits."""

    def clear(self) -> None:
        if self.scheduled:
            self.scheduled.clear()
        if self.sampled:
            self.sampled.clear()
        if self.admitted:
            self.admitted.clear()
        if self.preempted or self.finished or self.refused:
            self.preempted, self.finished, self.refused = [], [], []
        self.unblocked = self.load = None
        self.num_decodes = self.context = 0
        self.prefill_ms = self.decode_ms = 0.0

    @property
    def computes(self) -> bool:
        return bool(self.num_decodes or self.scheduled)

    @property
    def is_empty(self) -> bool:
        """If so, nothing changed, and to schedule again is pointless until something else happens."""
        return not (
            self.num_decodes or self.scheduled or self.admitted or self.preempted or self.finished or self.refused
        )


class Pass:
    """What `Scheduler.update_from_output` made of a batch. All of it happens at the end of the pass."""

    __slots__ = ("batch", "chosen", "emitted", "kv", "load", "outputs", "tokens")

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.chosen = batch
        """What was decided when the pass started. Under asynchronous scheduling, that is the next pass's batch."""
        self.outputs: list[Sequence] = []
        """In order of delivery: those that ended, which have a `status`, and those that got their first token."""
        self.tokens: list[tuple[Sequence, int]] = []
        """Every token's sequence and index, if `ReportOptions.per_token` asks for them."""
        self.emitted = batch.num_decodes
        """The number of tokens."""
        self.load: Load | None = None
        self.kv = _NO_EVENTS
        """It is replaced, and never added to."""

    def clear(self, batch: Batch) -> None:
        """Start afresh, for this batch."""
        self.batch = self.chosen = batch
        self.emitted, self.load, self.kv = batch.num_decodes, None, _NO_EVENTS
        if self.outputs:
            self.outputs = []
        if self.tokens:
            self.tokens = []
