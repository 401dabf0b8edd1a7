"""The load that the router has sent to one rank and not yet seen finish."""

from collections.abc import Callable
from math import floor

from harness.cluster.router.index import Prompt

PrefillLoadEstimator = Callable[[int, int], float]
"""From the tokens to prefill and the cached tokens of one request to its prefill time in milliseconds."""


def _nanoseconds(ms: float) -> int:
    return round(ms * 1e6)


class PrefillLoad:
    """Booked prefill tokens. With durations they melt away, at the rate of the oldest request."""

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
