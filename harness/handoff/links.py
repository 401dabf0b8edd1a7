"""Transfers that share links. Each worker has one link out and one in, and their bandwidth is shared max-min fairly.

Work is counted in the milliseconds that a transfer would take alone, so a link's rate is 1. All transfers between the
same two workers get the same rate. Each such route therefore keeps one count of the work that it has done for each of
them, and a start or an end costs time by the number of routes, however many transfers are under way.
"""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from math import inf

Step = Callable[[], None]
Alarm = Callable[[float, Step, Hashable], None]
"""Takes a step at a time, in place of an earlier one with the same key."""


class _Route:
    __slots__ = ("done", "end_ms", "ends", "links", "rate", "since_ms", "size")

    def __init__(self, source: int, destination: int, now: float) -> None:
        self.links = (2 * source, 2 * destination + 1)
        self.size = 0
        self.rate = 0.0
        self.done, self.since_ms = 0.0, now
        self.ends: list[tuple[float, int, Hashable]] = []
        """A heap of the values of `done` at which transfers end. Those that were stopped leave it late."""
        self.end_ms = inf

    def advance(self, now: float) -> None:
        self.done += (now - self.since_ms) * self.rate
        self.since_ms = now


class Links:
    def __init__(self, set_alarm: Alarm, clear_alarm: Callable[[Hashable], None]) -> None:
        self._set_alarm, self._clear_alarm = set_alarm, clear_alarm
        self._routes: dict[tuple[int, int], _Route] = {}
        self._transfers: dict[Hashable, tuple[_Route, Step]] = {}
        self._serial = 0
        self._next_ms = inf

    def start(self, key: Hashable, source: int, destination: int, work_ms: float, now: float, on_end: Step) -> None:
        """Start a transfer between two workers, given by their numbers in their pools."""
        route = self._routes.get((source, destination))
        if route is None:
            route = self._routes[source, destination] = _Route(source, destination, now)
        route.advance(now)
        route.size += 1
        self._serial += 1
        heappush(route.ends, (route.done + work_ms, self._serial, key))
        self._transfers[key] = route, on_end
        self._share(now)

    def stop(self, key: Hashable, now: float) -> None:
        """Give up a transfer, if it is under way."""
        if found := self._transfers.pop(key, None):
            found[0].size -= 1
            self._share(now)

    def _end_due(self) -> None:
        now, ended = self._next_ms, []
        for route in self._routes.values():
            if route.end_ms <= now:
                route.done, route.since_ms = route.ends[0][0], now
                while route.ends and route.ends[0][0] <= route.done:
                    _, serial, key = heappop(route.ends)
                    if found := self._transfers.pop(key, None):
                        route.size -= 1
                        ended.append((serial, found[1]))
        self._share(now)
        for _, on_end in sorted(ended) if len(ended) > 1 else ended:
            on_end()

    def _share(self, now: float) -> None:
        if not all(route.size for route in self._routes.values()):
            self._routes = {ends: route for ends, route in self._routes.items() if route.size}
        self._next_ms = inf
        for route, rate in _fair_rates(list(self._routes.values())):
            while route.ends[0][2] not in self._transfers:
                heappop(route.ends)
            # A route that keeps its rate keeps its times to the last bit.
            if rate != route.rate:
                route.advance(now)
                route.rate = rate
            route.end_ms = max(route.since_ms + (route.ends[0][0] - route.done) / rate, now)
            self._next_ms = min(self._next_ms, route.end_ms)
        if self._routes:
            self._set_alarm(self._next_ms, self._end_due, self)
        else:
            self._clear_alarm(self)


def _fair_rates(routes: list[_Route]) -> list[tuple[_Route, float]]:
    """Fix the transfers on the link that has the least for each, and share out what is left among the others."""
    if len(routes) < 2:
        return [(route, 1.0 / route.size) for route in routes]
    users: dict[int, int] = {}
    for route in routes:
        for link in route.links:
            users[link] = users.get(link, 0) + route.size
    spare = dict.fromkeys(users, 1.0)
    rates = []
    while routes:
        rate = inf
        for link, count in users.items():
            if count:
                rate = min(rate, spare[link] / count)
        full = {link for link, count in users.items() if count and spare[link] / count == rate}
        others = []
        for route in routes:
            if route.links[0] in full or route.links[1] in full:
                rates.append((route, rate))
                for link in route.links:
                    spare[link] -= rate * route.size
                    users[link] -= route.size
            else:
                others.append(route)
        routes = others
    return rates
