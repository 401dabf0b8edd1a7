"""What the engines and the loops around them have in common."""

from dataclasses import dataclass, field


class DeadEnd(Exception):
    """Requests are in flight, and nothing more will happen. Dynamo aborts here."""


class Endless(DeadEnd):
    """Passes follow each other for ever, and no request gets anywhere. Dynamo hangs here."""


def since_1_6(rank):
    return {"dynamo-1.5": False, "dynamo-1.6": True}[rank.rule_set.name]


@dataclass(eq=False)
class Request:
    """One request, and all that happens to it."""

    id: str
    arrival: float
    prompt: tuple
    output: tuple
    workers: dict = field(default_factory=dict)
    admissions: list = field(default_factory=list)
    token_times: list = field(default_factory=list)
    handoff: dict = field(default_factory=dict)
    status: str | None = None
    end: float | None = None
    acceptance: int = 0  # its place among those that the decode pool took

    def row(self):
        """The keys of Dynamo's row that do not follow from others."""
        times = self.token_times
        return {
            "arrival_time_ms": self.arrival,
            "terminal_time_ms": self.end,
            "terminal_status": self.status,
            "first_token_ms": times[0] if times else None,
            "last_token_ms": times[-1] if times else None,
            "ttst_ms": times[1] - times[0] if len(times) > 1 else None,
            "output_length": len(times),
            "prefill_worker_idx": self.workers.get("prefill"),
            "decode_worker_idx": self.workers.get("agg", self.workers.get("decode")),
            "admission_history": self.admissions,
        } | {
            f"{step}_ms": self.handoff.get(step)
            for step in ("source_held", "destination_reserved", "destination_activated", "source_released")
        }


@dataclass
class Pass:
    """What one pass of one scheduler did."""

    prefill_ms: float = 0.0
    decode_ms: float = 0.0
    admitted: list = field(default_factory=list)  # (request, reused tokens)
    tokens: list = field(default_factory=list)  # a request for each token
    completed: list = field(default_factory=list)
    rejected: list = field(default_factory=list)
    computed: bool = False
    ratio_fell: bool = False  # An empty pass is repeated until SGLang's ratio has settled.
    preempted: bool = False
    starved: bool = False  # a lone running request could not get its memory

    @property
    def did_something(self):
        ended = self.completed or self.rejected
        return any((self.admitted, self.tokens, ended, self.computed, self.preempted, self.starved))
