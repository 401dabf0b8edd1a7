"""What the prompts of a log share, and what each request says that it found in the cache of the first pool.

Prompts form a tree. The stretch of tokens that a request is the first to have is its *chain*, and a prompt runs along
the chains of other requests before its own. The tree comes from the spec if the header has that, and otherwise from
the blocks that the arrivals name.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from operator import attrgetter, itemgetter

from harness.checks.history import History
from harness.checks.requests import grouped
from harness.events.log import Event

Segment = tuple[str, int, int]
"""A chain, by the id of its request, and the positions from and until which a sequence runs along it."""


@dataclass(slots=True)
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
    admitted_ms: float | None
    """The time of its first admission."""
    reused: int
    worker: int | None
    """None if the log does not tell the pool's workers apart."""
    whole: bool
    """Whether `reused` is all that it found. A broken stream has no count, and a first chunk may hide hits."""


class Prefixes:
    def __init__(self, history: History) -> None:
        self._parents: dict[str, tuple[str, int]] = {}
        self.may_repeat_output: set[str] = set()
        """Requests that may share more than the tree shows."""
        self.lookups: list[Lookup] = sorted(history.gathered(lookups), key=attrgetter("arrived_ms"))
        if history.specified:
            self._read_spec(history)
        else:
            self._read_blocks(history)
        self.shared_chains = {chain for chain, _ in self._parents.values()}
        """Those that more than one request runs along."""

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
            shared = len(list(takewhile(owners.__contains__, blocks)))
            if shared:
                self._parents[name] = owners[blocks[shared - 1]], shared * size
            # Arrivals name no generated block, and a prompt that goes on from a whole one may have its output.
            if not last_blocks.isdisjoint([None, *blocks[:-1]]):
                self.may_repeat_output.add(name)
            owners.update(dict.fromkeys(blocks[shared:], name))
            last_blocks.add(blocks[-1] if blocks else None)


def admission_of(history: History, lookup: Lookup) -> Event | None:
    return next(iter(_admissions(history.requests[lookup.request].events, history.first_pool)), None)


def _admissions(events: Iterable[Event], pool: str) -> list[Event]:
    return [event for event in events if event["kind"] == "admitted" and event.get("pool", pool) == pool]


def lookups(history: History) -> Iterator[Lookup]:
    pool = history.first_pool
    quirks, names_workers = history.quirks(pool), history.sees("admitted.worker")
    stores_on_release = pool == "prefill" and quirks.source_stores_on_release and history.sees("source_released")
    admissions = grouped(_admissions(history.of("admitted"), pool), itemgetter("request"))
    for req in history.requests.values():
        arrival, end, (prompt, output) = req.first("arrived"), req.first("terminal"), history.lengths(req)
        if arrival is None or prompt is None or output is None:
            continue
        own = admissions.get(req.id, ())
        first = own[0] if own else None
        on_worker = first
        if history.server and not first:
            # A server's client hears of no admission of a request that it stopped.
            on_worker = next((e for e in req.events if e["kind"] == "placed" and e.get("pool") == pool), None)
        latest = first if history.virtual and first else req.first("first_token") or end
        left_ms = end["t_ms"] if end and req.completed and output else inf
        if stores_on_release:
            left_ms = max(left_ms, release["t_ms"]) if (release := req.first("source_released")) else inf
        yield Lookup(
            req.id,
            prompt,
            output,
            arrival["t_ms"],
            latest["t_ms"] if latest else inf,
            left_ms,
            prompt + (max(0, end.get("output_length", 0) - 1) if end and pool != "prefill" else 0),
            first["t_ms"] if first else None,
            first.get("reused_input_tokens", 0) if first else 0,
            on_worker.get("worker") if on_worker and names_workers else None,
            req.completed and not (len(own) > 1 and quirks.matches_first_chunk_only),
        )
