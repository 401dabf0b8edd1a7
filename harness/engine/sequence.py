"""A request as one scheduler sees it, and the names of its blocks."""

from typing import Any, Final, Literal

Status = Literal["completed", "rejected", "failed", "canceled"]

Path = list[tuple[int, int]]
"""A sequence's blocks as (chain, end block) stretches. A block's identity is its chain and its position."""

ENDLESS: Final = 1 << 60
"""The end of a path's last stretch, which is the request's own chain and takes whatever it generates."""

_POSITION_BITS: Final = 25


def block_name(chain: int, position: int) -> int:
    """The integer that stands for a block in an event log."""
    return (chain << _POSITION_BITS) + position


def block_names(chain: int, first: int, end: int) -> range:
    return range(block_name(chain, first), block_name(chain, end))


def stretches(path: Path, first: int, end: int) -> list[tuple[int, int, int]]:
    """Blocks `first` to `end` of a path, as (chain, first, end)."""
    found = []
    for chain, stop in path:
        if first >= end:
            break
        if stop > first:
            found.append((chain, first, stop if stop < end else end))
            first = stop
    return found


class State:
    """Where a sequence is on its worker. Not an enum, whose members take four times as long to look up."""

    ABSENT: Final = 0
    WAITING: Final = 1
    RUNNING: Final = 2
    HELD: Final = 3
    """Prefilled, and keeping its KV for a decode worker."""
    PENDING: Final = 4
    """Queued for memory on a decode worker."""
    RESERVED: Final = 5
    LOADED: Final = 6
    """Its KV has arrived, and it has not been admitted yet."""


class Sequence:
    """One request on one scheduler. A handoff has two: the source's and the destination's."""

    __slots__ = (
        "_breaks", "announced", "blocks", "end_tick", "first_tick", "id", "ignore_eos", "last_node", "lease_ms",
        "limit", "max_length", "missing_tokens", "num_computed_tokens", "num_tokens", "offset", "output_is_shared",
        "owner", "path", "pins", "preempted", "priority", "prompt_length", "published", "reason", "route", "serial",
        "state", "status",
    )  # fmt: skip

    def __init__(
        self,
        request_id: str,
        prompt_length: int,
        output_length: int,
        path: Path,
        output_is_shared: bool = False,
        owner: Any = None,
    ) -> None:
        self.id = request_id
        self.prompt_length = prompt_length
        self.num_tokens = prompt_length
        """Prompt plus the tokens generated so far. Stale while the sequence is steady in a `RunningQueue`."""
        self.limit = prompt_length + output_length
        """The `num_tokens` at which it completes."""
        self.max_length = self.limit
        """The limit that the client set. If it is larger, a stop token that no scheduler foresees ends the sequence."""
        self.ignore_eos = False
        self.priority = 0
        """Higher goes first."""
        self.lease_ms = 0.0
        """vLLM: until when the source holds the KV, as far as this side knows. The proxy passes it on."""
        self.path = path
        self.route = path
        """Under the real engines' rules: its path in tokens, for comparisons that do not stop at a block."""
        self.output_is_shared = output_is_shared
        """Others can hit its generated blocks while it runs, so they must be published as they fill."""
        self.owner = owner
        """The driver's own record of the request."""
        self.state: int = State.ABSENT
        self.status: Status | None = None
        self.reason: str | None = None
        self.preempted = False
        self.num_computed_tokens = 0
        """Tokens that have KV."""
        self.blocks = 0
        """Blocks that it holds, of which the first `published` are findable and the rest private."""
        self.published = 0
        self.pins: list[Any] = []
        """vLLM: the pool's handles on the published blocks."""
        self.last_node: Any = None
        """SGLang: the locked node that ends the published blocks."""
        self.announced = 0
        """SGLang: the blocks that KV events know of, which can be more than are published."""
        self.serial = 0
        """Rises in the order of arrival (vLLM), or of joining the running list (SGLang)."""
        self.missing_tokens = 0
        """What a reservation found missing, in whole blocks."""
        self.offset = 0
        """While it is steady: its `num_tokens` minus the number of the coming pass."""
        self.first_tick = -1
        self.end_tick = -1
        """The pass that gave its first token, and the one after that of its latest. Negative until it has any."""
        self._breaks: list[int] | None = None

    @property
    def spans(self) -> list[int]:
        """The passes that gave its tokens: first, end, first, end, ..."""
        if self._breaks is not None:
            return [self.first_tick, *self._breaks, self.end_tick]
        return [] if self.first_tick < 0 else [self.first_tick, self.end_tick]

    @property
    def generated(self) -> int:
        return self.num_tokens - self.prompt_length

    def emit(self, tick: int) -> None:
        """Gain one token in pass number `tick`."""
        self.num_tokens += 1
        if self.first_tick < 0:
            self.first_tick = tick
        elif self.end_tick != tick:
            if self._breaks is None:
                self._breaks = []
            self._breaks.append(self.end_tick)
            self._breaks.append(tick)
        self.end_tick = tick + 1


class KvEvent:
    """Blocks became findable, or their last copies were evicted."""

    __slots__ = ("runs", "stored_by", "tail_first")

    def __init__(self, stored_by: Sequence | None, runs: list[tuple[int, int, int]], tail_first: bool = False) -> None:
        self.stored_by = stored_by
        """None for a removal."""
        self.runs = runs
        """(chain, first block, end block). Stored runs are consecutive."""
        self.tail_first = tail_first
        """Each run was evicted from its end backwards."""
