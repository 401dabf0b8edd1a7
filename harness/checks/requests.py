"""The events of a log, by request."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Final, TypeVar

from harness.events.log import Event

Key = TypeVar("Key", bound=Hashable)

_STEPS_ON_POOLS: Final = {
    kind: {pool: f"{kind} on {pool}" for pool in ("agg", "prefill", "decode")} for kind in ("admitted", "kv_stored")
}


class RequestHistory:
    """The events of one request, in the log's order."""

    __slots__ = ("completed", "events", "id", "positions")

    def __init__(self, request: str) -> None:
        self.id = request
        self.events: list[Event] = []
        self.positions: dict[str, int] = {}
        """Where each step first occurs. A step is a kind or, for admissions and stores, also `kind on pool`."""
        self.completed = False

    def first(self, step: str) -> Event | None:
        return self.events[self.positions[step]] if step in self.positions else None

    def value(self, step: str, name: str) -> Any:
        """A field of the step's first event, or None."""
        return self.events[self.positions[step]].get(name) if step in self.positions else None


def by_request(events: Iterable[Event]) -> dict[str, RequestHistory]:
    reqs: dict[str, RequestHistory] = {}
    req: RequestHistory | None = None
    for event in events:
        request: str | None = event.get("request")
        if request is None:
            continue
        if req is None or req.id != request:
            req = reqs.get(request)
            if req is None:
                req = reqs[request] = RequestHistory(request)
        kind: str = event["kind"]
        if kind not in req.positions:
            req.positions[kind] = len(req.events)
            if kind == "terminal":
                req.completed = event.get("status") == "completed"
        if kind in _STEPS_ON_POOLS and "pool" in event:
            req.positions.setdefault(_STEPS_ON_POOLS[kind][event["pool"]], len(req.events))
        req.events.append(event)
    return reqs


def by_kind(events: Iterable[Event], kinds: Iterable[str]) -> dict[str, list[Event]]:
    groups: dict[str, list[Event]] = {kind: [] for kind in kinds}
    for event in events:
        groups[event["kind"]].append(event)
    return groups


def places(events: Iterable[Event]) -> set[tuple[Any, ...]]:
    """Return each kind, pool and worker that occur together, of the events that name a pool."""
    found: set[tuple[Any, ...]] = set()
    for event in events:
        if (pool := event.get("pool")) is not None:
            found.add((event["kind"], pool, event.get("worker")))
    return found


def grouped(events: Iterable[Event], key: Callable[[Event], Key]) -> dict[Key, list[Event]]:
    groups: dict[Key, list[Event]] = {}
    for event in events:
        groups.setdefault(key(event), []).append(event)
    return groups


def shape_of(req: RequestHistory) -> Hashable:
    """Its steps without their times and amounts, with one token for all, and whether each store is of the prompt."""
    steps: list[Hashable] = []
    prompt = set(req.value("arrived", "blocks") or ()) if "kv_stored" in req.positions else set()
    first_token = req.first("token")
    for event in req.events:
        kind: str = event["kind"]
        if kind != "token" or event is first_token:
            steps += [kind, event.get("pool"), len(event)]
        if kind == "kv_stored":
            steps.append(prompt.issuperset(event.get("blocks", ())))
    return tuple(steps)
