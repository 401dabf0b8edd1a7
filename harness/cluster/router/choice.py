"""From the costs of the ranks to one of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import exp
from operator import countOf
from random import Random

from harness.spec.router import RouterConfig


@dataclass(frozen=True, slots=True)
class Objection:
    """A recorded choice that the router could not have made."""

    request_id: str
    pool: str
    at_ms: float
    recorded: int
    costs: Mapping[int, float]
    """By scheduler id, of the ranks that were usable."""


@dataclass(slots=True)
class Pins:
    """The choices that another run made, for the router to follow, and what it has to say against them."""

    choices: Mapping[tuple[str, str], int]
    """The scheduler id, by pool and request id."""
    objections: list[Objection] = field(default_factory=list)
    followed: int = 0
    ties: int = 0
    """Of those followed: how many were one of several cheapest."""


class Chooser:
    def __init__(self, pool: str, config: RouterConfig, pins: Pins | None) -> None:
        self._pool, self._pins = pool, pins
        self._temperature = config.router_temperature
        self._lowest = config.tie_break == "lowest"
        # Only `random()` is promised to give the same numbers in every version of Python.
        self._draw = Random(config.seed * 2 + (pool == "decode")).random

    def choose(self, request_id: str, costs: Mapping[int, float], now_ms: float) -> int:
        least = min(costs.values())
        if self._pins and (recorded := self._pins.choices.get((self._pool, request_id))) is not None:
            if recorded not in costs or (costs[recorded] > least and not self._temperature):
                self._pins.objections.append(Objection(request_id, self._pool, now_ms, recorded, costs))
            if recorded in costs:
                self._pins.followed += 1
                self._pins.ties += costs[recorded] == least and countOf(costs.values(), least) > 1
                return recorded
        if self._temperature and (spread := (max(costs.values()) - least) * self._temperature):
            return self._weighted({rank: exp((least - cost) / spread) for rank, cost in costs.items()})
        cheapest = [rank for rank, cost in costs.items() if cost == least]
        return cheapest[0 if self._lowest or len(cheapest) == 1 else int(self._draw() * len(cheapest))]

    def _weighted(self, weights: Mapping[int, float]) -> int:
        point = self._draw() * sum(weights.values())
        for rank, weight in weights.items():
            point -= weight
            if point < 0:
                return rank
        return max(weights, key=weights.__getitem__)
