"""What the KV router knows of one rank: the blocks that it holds, and the load that was sent to it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from math import floor

from harness.engine.sequence import KvEvent, block_name
from harness.routing.placement import KvChange

Prompt = list[tuple[int, int]]
"""The names of a prompt's full blocks, as runs: first and end."""


class BlockIndex:
    """A set of block names, kept as the edges of its runs: first, end, first, end, ..."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def apply(self, changes: Sequence[KvChange]) -> None:
        for stored, blocks in changes:
            self._change(stored, blocks.start, blocks.stop)

    def apply_events(self, events: list[KvEvent]) -> None:
        for event in events:
            for chain, first, end in event.runs:
                start = block_name(chain, first)
                self._change(event.stored_by is not None, start, start + end - first)

    def _change(self, stored: bool, start: int, stop: int) -> None:
        edges = self._edges
        low: int = bisect_left(edges, start)
        high = low
        while high < len(edges) and edges[high] <= stop:
            high += 1
        # An odd position lies inside a run. A new edge is due only where the set's state differs from before.
        kept = [start] if low % 2 != stored else []
        if high % 2 != stored:
            kept.append(stop)
        edges[low:high] = kept

    def overlap(self, prompt: Prompt) -> int:
        """How many of a prompt's leading blocks are in the set."""
        edges, found = self._edges, 0
        for start, stop in prompt:
            position: int = bisect_right(edges, start)
            if not position % 2:
                break
            if edges[position] < stop:
                return found + edges[position] - start
            found += stop - start
        return found


PrefillLoadEstimator = Callable[[int, int], float]
"""From the tokens to prefill and the cached tokens of one request to its prefill time in milliseconds."""


def _nanoseconds(ms: float) -> int:
    return round(ms * 1e6)


class PrefillLoad:
    """Booked prefill tokens. With durations they count down, at the rate of the oldest request."""

    __slots__ = ("_bookings", "_since", "_tokens")

    def __init__(self) -> None:
        self._tokens = 0
        self._bookings: dict[str, tuple[int, int | None]] = {}
        """Tokens and nanoseconds, oldest first."""
        self._since: int | None = None
        """When the oldest began to count as running. None without durations."""

    def at(self, now_ms: float) -> int:
        if self._since is None:
            return self._tokens
        tokens, duration = next(iter(self._bookings.values()))
        done = floor(tokens * (_nanoseconds(now_ms) - self._since) / duration) if duration else tokens
        return max(self._tokens - done, 0)

    def book(self, request_id: str, tokens: int, duration_ms: float | None, now_ms: float) -> None:
        if duration_ms is not None and not self._bookings:
            self._since = _nanoseconds(now_ms)
        self._bookings[request_id] = (tokens, None if duration_ms is None else _nanoseconds(duration_ms))
        self._tokens += tokens

    def drop(self, request_id: str, now_ms: float) -> None:
        if request_id not in self._bookings:
            return
        was_oldest = next(iter(self._bookings)) == request_id
        tokens, duration = self._bookings.pop(request_id)
        self._tokens -= tokens
        if self._since is None or duration is None or not self._bookings:
            self._since = None
        else:
            now = _nanoseconds(now_ms)
            self._since = now if was_oldest else min(self._since + duration, now)


class ActiveBlocks:
    """The union of the prompts of the booked requests.

    Runs that share any block share their first, so the union has one run for each first block: the longest.
    """

    __slots__ = ("_longest", "_stops", "count")

    def __init__(self) -> None:
        self.count = 0
        self._stops: dict[int, list[int]] = {}
        self._longest: dict[int, int] = {}

    def count_with(self, prompt: Prompt) -> int:
        count, longest = self.count, self._longest
        for start, stop in prompt:
            covered = longest.get(start, start)
            if covered < stop:
                count += stop - covered
        return count

    def add(self, prompt: Prompt) -> None:
        for start, stop in prompt:
            covered = self._longest.get(start, start)
            if covered == start:
                self._stops[start] = [stop]
            else:
                self._stops[start].append(stop)
            if covered < stop:
                self._longest[start] = stop
                self.count += stop - covered

    def remove(self, prompt: Prompt) -> None:
        for start, stop in prompt:
            stops = self._stops[start]
            stops.remove(stop)
            if not stops:
                del self._stops[start], self._longest[start]
                self.count -= stop - start
            elif stop == self._longest[start]:
                longest = self._longest[start] = max(stops)
                self.count -= stop - longest
