"""What the prompts of a log share, and what each request says that it found in the cache of the first pool.

Prompts form a tree. The stretch of tokens that a request is the first to have is its *chain*, and a prompt runs along
the chains of other requests before its own. The tree comes from the spec if the header has that, and otherwise from
the blocks that the arrivals name.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from harness.checks.history import History, RequestHistory
from harness.events.log import Event

Segment = tuple[str, int, int]
"""A chain, by the id of its request, and the positions from and until which a sequence runs along it."""


@dataclass(frozen=True, slots=True)
class Lookup:
    """One request's use of the cache."""

    request: str
    prompt: int
    output: int
    """The tokens asked for."""
    arrived_ms: float
    latest_ms: float
    """By when it had looked its prompt up. A real clock may date an admission at the send."""
    left_ms: float
    """Since when its worker has surely had the whole prompt; infinity if never."""
    held: int
    """The tokens that it had in memory at once, if it completed."""
    admission: Event | None
    """The first."""
    worker: int | None
    """None if the log does not tell the pool's workers apart."""
    whole: bool
    """Whether `reused` is all that it found. A broken stream has no count, and a first chunk may hide hits."""

    @property
    def reused(self) -> int:
        return self.admission.get("reused_input_tokens", 0) if self.admission else 0


class Prefixes:
    def __init__(self, history: History) -> None:
        self._parents: dict[str, tuple[str, int]] = {}
        self.may_repeat_output: set[str] = set()
        """Requests that may share more than the tree shows."""
        self.lookups = [lookup for req in history.requests.values() if (lookup := _lookup(history, req))]
        self.lookups.sort(key=lambda lookup: lookup.arrived_ms)
        if history.specified:
            self._read_spec(history)
        else:
            self._read_blocks(history)

    def route(self, request: str, length: int) -> Iterator[Segment]:
        """Yield the segments of the request's first `length` tokens, the last one first."""
        while length > 0:
            parent, start = self._parents.get(request, ("", 0))
            if start < length:
                yield request, start, length
            request, length = parent, min(start, length)

    def shared(self, one: Lookup, other: Lookup) -> int:
        """How many leading tokens the two have in common, outputs included."""
        ends = {chain: end for chain, _, end in self.route(other.request, other.prompt + other.output)}
        route = self.route(one.request, one.prompt + one.output)
        return next((min(end, ends[chain]) for chain, _, end in route if chain in ends), 0)

    def _read_spec(self, history: History) -> None:
        earlier = set()
        for name, asked in history.asked.items():
            if asked.get("prefix_of") in earlier:
                self._parents[name] = asked["prefix_of"], asked.get("prefix_length", 0)
            earlier.add(name)
        # A turn that was cut short or refused shifts the prompts that extend it, and the tree no longer fits them.
        if any(lookup.prompt != history.asked[lookup.request]["input_length"] for lookup in self.lookups):
            for name in history.asked:
                if name in history.extending or self._parents.get(name, ("",))[0] in self.may_repeat_output:
                    self.may_repeat_output.add(name)
            self._parents = {name: up for name, up in self._parents.items() if name not in history.extending}

    def _read_blocks(self, history: History) -> None:
        size = history.setting(history.first_pool, "block_size") or 0
        owners: dict[int, str] = {}
        last_blocks: set[int | None] = set()
        seen = set()
        for event in history.of("arrived"):
            name, blocks = event["request"], event["blocks"]
            if name in seen:
                continue
            seen.add(name)
            shared = next((at for at, block in enumerate(blocks) if block not in owners), len(blocks))
            if shared:
                self._parents[name] = owners[blocks[shared - 1]], shared * size
            # Arrivals name no generated block, and a prompt that goes on from a whole one may have its output.
            if not last_blocks.isdisjoint([None, *blocks[:-1]]):
                self.may_repeat_output.add(name)
            owners.update(dict.fromkeys(blocks[shared:], name))
            last_blocks.add(blocks[-1] if blocks else None)


def _lookup(history: History, req: RequestHistory) -> Lookup | None:
    arrival, (prompt, output) = req.first("arrived"), history.lengths(req)
    if arrival is None or prompt is None or output is None:
        return None
    pool = history.first_pool
    admissions = [e for e in req.events if e["kind"] == "admitted" and e.get("pool", pool) == pool]
    first = admissions[0] if admissions else None
    latest = first if history.virtual and first else req.first("first_token") or req.first("terminal")
    chunked = len(admissions) > 1 and history.quirks(pool).matches_first_chunk_only
    left_ms = inf
    if req.completed and output:
        last_steps = ["terminal"]
        if pool == "prefill" and history.quirks(pool).source_stores_on_release and history.sees("source_released"):
            last_steps.append("source_released")
        left_ms = max(req.value(step, "t_ms") if step in req.positions else inf for step in last_steps)
    return Lookup(
        req.id,
        prompt,
        output,
        arrival["t_ms"],
        latest["t_ms"] if latest else inf,
        left_ms,
        prompt + (0 if pool == "prefill" else max(0, (req.value("terminal", "output_length") or 0) - 1)),
        first,
        first.get("worker") if first and history.sees("admitted.worker") else None,
        whole=req.completed and not chunked,
    )
