"""Dynamo's two ways to describe a distribution: exactly, and through a DDSketch."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Floats: TypeAlias = NDArray[np.float64]
else:
    Floats = Any

STATISTICS = ("mean", "min", "max", "median", "p75", "p90", "p95", "p99", "std")
_PERCENTILES = (50, 75, 90, 95, 99)

Statistics = dict[str, float]
"""By the names in `STATISTICS`. Empty without samples."""

_ACCURACY = 0.001
_STEP = (2 * _ACCURACY) / (1 - _ACCURACY)
_BUCKETS_PER_E = 1 / math.log1p(_STEP)
_MOST_WAITING = 1024


def position(count: int, percentile: float) -> int:
    """The nearest sample, halves rounding up; there is no interpolation."""
    return math.floor((count - 1) * percentile / 100 + 0.5)


def _statistics(mean: float, low: float, high: float, percentiles: Iterable[float], deviation: float) -> Statistics:
    """A bucket's middle, and a rounded mean, can lie outside the samples."""
    mean, *percentiles = (min(max(value, low), high) for value in (mean, *percentiles))
    return dict(zip(STATISTICS, map(float, (mean, low, high, *percentiles, deviation)), strict=True))


def exact(samples: Sequence[float]) -> Statistics:
    if not len(samples):
        return {}
    ordered = np.sort(np.fromiter(samples, np.float64, len(samples)))
    percentiles = (ordered[position(len(ordered), p)] for p in _PERCENTILES)
    return _statistics(ordered.mean(), ordered[0], ordered[-1], percentiles, ordered.std())


class Sketch:
    """Weighted samples in logarithmic buckets. Percentiles are right to 0.1%; the rest is exact.

    The order in which arrays are added changes nothing.
    """

    def __init__(self) -> None:
        self._zeros = 0
        self._parts: list[tuple[float, float, float]] = []
        """Of each array: its weight, its mean, and the sum of its squared distances from that."""
        self._min, self._max = math.inf, -math.inf
        self._lowest = 0
        self._counts: Floats = np.zeros(0)

    def add_zeros(self, count: int) -> None:
        if count:
            self._zeros += count
            self._parts.append((count, 0.0, 0.0))
            self._min, self._max = 0.0, max(self._max, 0.0)

    def add(self, values: Floats, weights: Floats, count: float, low: float, high: float) -> None:
        """Values lie from `low`, above zero, to `high`. Weights are whole numbers that add up to `count`."""
        mean = float(np.einsum("i,i", values, weights)) / count
        spread = values - mean
        spread *= spread
        self._parts.append((count, mean, float(np.einsum("i,i", spread, weights))))
        self._min, self._max = min(self._min, low), max(self._max, high)
        scaled = np.log(values, out=spread)
        scaled *= _BUCKETS_PER_E
        np.ceil(scaled, out=scaled)
        # Neighbours mostly share a bucket, so each run of them is counted as one.
        starts = np.concatenate(((0,), np.flatnonzero(scaled[1:] != scaled[:-1]) + 1))
        self._widen(math.floor(math.log(low) * _BUCKETS_PER_E) - 1, math.ceil(math.log(high) * _BUCKETS_PER_E) + 1)
        counts = np.bincount(scaled[starts].astype(np.intp) - self._lowest, np.add.reduceat(weights, starts))
        self._counts[: len(counts)] += counts

    def _widen(self, low: int, high: int) -> None:
        if not len(self._counts):
            self._lowest = low
        below, above = max(self._lowest - low, 0), max(high + 1 - self._lowest - len(self._counts), 0)
        if below or above:
            self._counts = np.concatenate((np.zeros(below), self._counts, np.zeros(above)))
            self._lowest -= below

    def _percentile(self, percentile: int, count: int) -> float:
        above_zero = position(count, percentile) - self._zeros
        if above_zero < 0:
            return self._min
        bucket = self._lowest + int(self._counts.cumsum().searchsorted(above_zero, "right"))
        return math.exp(bucket * (1 / _BUCKETS_PER_E)) * (2 / (2 + _STEP))

    def statistics(self) -> Statistics:
        if not (count := round(sum(weight for weight, _, _ in self._parts))):
            return {}
        mean = math.fsum(weight / count * own_mean for weight, own_mean, _ in self._parts)
        squares = math.fsum(own + weight * (own_mean - mean) ** 2 for weight, own_mean, own in self._parts)
        percentiles = (self._percentile(percentile, count) for percentile in _PERCENTILES)
        return _statistics(mean, self._min, self._max, percentiles, math.sqrt(squares / count))


class TokenGaps:
    """Every gap between two tokens of a request. Requests that decode together share gaps, hence the weights."""

    def __init__(self) -> None:
        self._latency, self._throughput = Sketch(), Sketch()
        self._waiting: list[tuple[Floats, Floats]] = []
        """A short run does not pay for a summary that nobody asks for."""

    def add(self, gaps: Floats, weights: Floats) -> None:
        if len(gaps) > _MOST_WAITING:
            self._count(gaps, weights)
        elif len(gaps):
            self._waiting.append((gaps, weights))

    def add_singly(self, gaps: list[float]) -> None:
        self.add(np.array(gaps, np.float64), np.ones(len(gaps)))

    def statistics(self) -> tuple[Statistics, Statistics]:
        """Of all the gaps, and of the tokens a second that those above zero stand for."""
        while self._waiting:
            self._count(*self._waiting.pop())
        return self._latency.statistics(), self._throughput.statistics()

    def _count(self, gaps: Floats, weights: Floats) -> None:
        counted = (gaps > 0) & (weights > 0)
        if not counted.all():
            self._latency.add_zeros(round(weights[gaps == 0].sum()))
            gaps, weights = gaps[counted], weights[counted]
        if len(gaps):
            count, low, high = float(weights.sum()), float(gaps.min()), float(gaps.max())
            self._latency.add(gaps, weights, count, low, high)
            self._throughput.add(1000 / gaps, weights, count, 1000 / high, 1000 / low)
