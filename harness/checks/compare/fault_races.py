"""What a fault leaves to chance when one of two runs has a real clock."""

from collections import defaultdict
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from harness.checks.history import History, RequestHistory, worker_of
from harness.events.log import Event

_STOPS = ("cancel", "fail", "timeout", "disconnect", "kill")


class _Kill(NamedTuple):
    request: str
    struck_ms: float
    loss: Event


class FaultRaces:
    """Each set holds requests, and is empty unless a race was possible."""

    def __init__(self, a: History, b: History) -> None:
        self.by_chance: set[str] = set()
        """Harmed by another request's `kill`, or ahead of their own stop on one side; and all that wait for them."""
        self.unsettled: set[str] = set()
        """Not over by a death among overlapping requests, after which turns and caches may differ."""
        self.from_ms = (inf, inf)
        """The time of the first death on each side, if there was such a race."""
        self.overrunning: set[str] = set()
        """Stopped on both sides after activation, by a fault that a delay or other requests could hold up."""
        self.reserving: set[str] = set()
        """Stopped on both sides before the transfer, when other requests could have held up the reservation."""
        if (a.virtual and b.virtual) or not (a.of("fault") and b.of("fault")):
            return
        self._find_stops(a, b)
        self._find_deaths(a, b)
        self.by_chance = _with_waiters(self.by_chance, (a, b))

    def _find_stops(self, a: History, b: History) -> None:
        ours, theirs = _stops(a), _stops(b)
        for request in ours.keys() & theirs.keys():
            stops = (a, ours[request]), (b, theirs[request])
            steps = [side.stories[request].positions for side in (a, b)]
            if not any("transfer_started" in seen for seen in steps):
                if any(_in_company(*stop, since="arrived") for stop in stops):
                    self.reserving.add(request)
            elif all("destination_activated" in seen for seen in steps) and any(_held_up(*stop) for stop in stops):
                outran = [_outran(*stop) for stop in stops]
                if not all(outran):
                    (self.by_chance if any(outran) else self.overrunning).add(request)

    def _find_deaths(self, a: History, b: History) -> None:
        kills = _kills(a), _kills(b)
        met = [
            (story, kill)
            for side, deaths in zip((a, b), kills, strict=True)
            for kill in deaths
            for story in side.stories.values()
            if story.id != kill.request and _under_way(story, kill.struck_ms, kill.loss["t_ms"])
        ]
        if not met:
            return
        self.by_chance |= {story.id for story, kill in met if _harmed(story, kill)}
        first_a, first_b = (min((kill.struck_ms for kill in deaths), default=inf) for deaths in kills)
        self.from_ms = first_a, first_b
        for side, from_ms in zip((a, b), self.from_ms, strict=True):
            self.unsettled |= {name for name, story in side.stories.items() if story.events[-1]["t_ms"] >= from_ms}


def _kills(history: History) -> list[_Kill]:
    faults = (event for event in history.of("fault") if event.get("fault") == "kill")
    pairs = zip(faults, history.of("worker_lost"), strict=False)
    return [_Kill(fault["request"], fault["t_ms"], loss) for fault, loss in pairs]


def _under_way(story: RequestHistory, from_ms: float, until_ms: float) -> bool:
    return bool(story.events[0]["t_ms"] <= until_ms and story.events[-1]["t_ms"] >= from_ms)


def _harmed(story: RequestHistory, kill: _Kill) -> bool:
    """Whether it came to grief, and the dead worker had it or may have been chosen for it."""
    pool = kill.loss.get("pool")
    if any(event.get("pool") == pool and worker_of(event) != worker_of(kill.loss) for event in _placements(story)):
        return False
    released_ms = story.value("source_released", "t_ms")
    if pool == "prefill" and released_ms is not None and released_ms < kill.struck_ms:
        return False
    return bool(
        story.value("terminal", "status") == "failed" or story.value("handoff_completed", "outcome") == "canceled"
    )


def _placements(story: RequestHistory) -> Iterable[Event]:
    return (event for event in story.events if event["kind"] == "placed")


def _with_waiters(requests: set[str], sides: Iterable[History]) -> set[str]:
    waiters = defaultdict(set)
    for wait in (wait for side in sides for wait in side.header.get("waits", ())):
        for after in wait["after"]:
            waiters[after["request"]].add(wait["request"])
    found, fresh = set[str](), requests
    while fresh:
        found |= fresh
        fresh = {waiter for request in fresh for waiter in waiters[request]} - found
    return found


def _stops(history: History) -> dict[str, Event]:
    """The first fault that stops each request."""
    return {event["request"]: event for event in reversed(history.of("fault")) if event.get("fault") in _STOPS}


def _in_company(history: History, stop: Event, since: str) -> bool:
    """Whether another request was under way between this step and the stop."""
    story = history.stories[stop["request"]]
    from_ms = story.value(since, "t_ms") or 0.0
    return any(other.id != story.id and _under_way(other, from_ms, stop["t_ms"]) for other in history.stories.values())


def _held_up(history: History, stop: Event) -> bool:
    """Whether the decode worker may have had a head start."""
    delayed = any(event.get("fault") == "delay" for event in history.stories[stop["request"]].events)
    return delayed or _in_company(history, stop, since="destination_activated")


def _outran(history: History, stop: Event) -> bool:
    story = history.stories[stop["request"]]
    return bool(story.completed and story.value("terminal", "t_ms") <= stop["t_ms"])
