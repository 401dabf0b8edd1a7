"""What a KV router on a real clock knew of one rank, rebuilt from its log.

A worker's events reach the router late, and `router_heard` says when. Where even that leaves open whether a request
still counted as load, it counts towards the upper bound of the load and not towards the lower.
"""

from collections import Counter, deque
from dataclasses import dataclass, replace
from itertools import takewhile
from math import inf

from harness.checks.history import RequestHistory
from harness.events.log import Event


@dataclass(frozen=True, slots=True)
class RequestLoad:
    tokens: int = 0
    """To prefill."""
    blocks: frozenset[object] = frozenset()
    requests: int = 0


class RankState:
    def __init__(self) -> None:
        self.unheard: deque[Event] = deque()
        """What the rank did, and the router has yet to hear of."""
        self.heard_ms = -inf
        self.index: set[int] = set()
        self.certain: dict[str, RequestLoad] = {}
        self.uncertain: dict[str, RequestLoad] = {}
        self.just_dropped: list[RequestLoad] = []
        """By the latest report. A request may leave the queue when only part of that has been read."""
        self._blocks: Counter[object] = Counter()

    def overlap(self, prompt: list[int]) -> int:
        return sum(1 for _ in takewhile(self.index.__contains__, prompt))

    def add(self, request: str, load: RequestLoad) -> None:
        self.certain[request] = load
        self._blocks.update(load.blocks)

    def mark_uncertain(self, request: str) -> None:
        if request in self.certain:
            self.uncertain[request] = self._take(request)

    def hear(self, until_ms: float) -> None:
        self.heard_ms = until_ms
        while self.unheard and self.unheard[0]["t_ms"] <= until_ms:
            event = self.unheard.popleft()
            kind, request = event["kind"], event.get("request")
            if kind == "kv_stored":
                self.index.update(event["blocks"])
            elif kind == "kv_removed":
                self.index.difference_update(event["blocks"])
            elif request not in self.certain:
                continue
            elif kind in ("first_token", "source_held"):
                self.just_dropped.append(RequestLoad(self.certain[request].tokens))
                self.certain[request] = replace(self.certain[request], tokens=0)
            else:
                self.just_dropped.append(self._take(request))

    def _take(self, request: str) -> RequestLoad:
        load = self.certain.pop(request)
        for block in load.blocks:
            self._blocks[block] -= 1
            if not self._blocks[block]:
                del self._blocks[block]
        return load

    def bounds(self, blocks: frozenset[object], *, mid_report: bool) -> tuple["Load", "Load"]:
        """The least and the most that the rank's load can be, with a prompt's `blocks` among the active ones."""
        maybe = [*self.uncertain.values(), *(self.just_dropped if mid_report else ())]
        tokens, active = sum(load.tokens for load in self.certain.values()), self._blocks.keys()
        most_blocks = blocks.union(*(load.blocks for load in maybe))
        return Load(tokens, len(active) + len(blocks.difference(active)), len(self.certain)), Load(
            tokens + sum(load.tokens for load in maybe),
            len(active) + len(most_blocks.difference(active)),
            len(self.certain) + sum(load.requests for load in maybe),
        )


@dataclass(frozen=True, slots=True)
class Load:
    tokens: int
    blocks: int
    requests: int


def last_step(req: RequestHistory, pool: str) -> Event | None:
    """Return the event on which the router frees a request's load, or None if a cleanup frees it instead."""
    if pool == "prefill":
        return req.first("source_released")
    undisturbed = req.value("handoff_completed", "outcome") == "success" and "fault" not in req.positions
    return req.first("terminal") if pool == "agg" or req.completed or undisturbed else None
