"""Dynamo's two ways to describe a distribution: exactly, and through a DDSketch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from harness.report.result import Record

if TYPE_CHECKING:
    from harness.engine.timing import Floats

STATISTICS = ("mean", "min", "max", "median", "p75", "p90", "p95", "p99", "std")
_PERCENTILES = (50, 75, 90, 95, 99)

Statistics = dict[str, float]
"""By the names in `STATISTICS`. Empty without samples."""

_ACCURACY = 0.001
_STEP = (2 * _ACCURACY) / (1 - _ACCURACY)
_BUCKETS_PER_E = 1 / math.log1p(_STEP)
_SLICE = 16_384
"""Gaps handled at a time, few enough to stay in the processor's cache."""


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
    ordered = np.sort(np.asarray(samples))
    percentiles = (ordered[position(len(ordered), p)] for p in _PERCENTILES)
    return _statistics(ordered.mean(), ordered[0], ordered[-1], percentiles, ordered.std())


class Sketch:
    """Weighted samples in logarithmic buckets. Percentiles are right to 0.1%; the rest is exact."""

    def __init__(self) -> None:
        self._count = self._zeros = 0
        self._mean = self._squares = 0.0
        self._min, self._max = math.inf, -math.inf
        self._lowest = 0
        self._counts: Floats = np.zeros(0)

    def add_zeros(self, count: int) -> None:
        if count:
            self._zeros += count
            self._merge(count, 0.0, 0.0, 0.0, 0.0)

    def add(self, values: Floats, weights: Floats) -> None:
        """Values must be above zero, and weights whole numbers above zero."""
        count = float(weights.sum())
        mean = float(np.einsum("i,i", values, weights)) / count
        spread = values - mean
        squares = float(np.einsum("i,i,i", spread, spread, weights))
        low, high = float(values.min()), float(values.max())
        self._merge(round(count), mean, squares, low, high)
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

    def _merge(self, count: int, mean: float, squares: float, low: float, high: float) -> None:
        total, shift = self._count + count, mean - self._mean
        self._squares += squares + shift * shift * self._count * count / total
        self._mean += shift * (count / total)
        self._count, self._min, self._max = total, min(self._min, low), max(self._max, high)

    def _percentile(self, percentile: int) -> float:
        above_zero = position(self._count, percentile) - self._zeros
        if above_zero < 0:
            return self._min
        bucket = self._lowest + int(self._counts.cumsum().searchsorted(above_zero, "right"))
        return math.exp(bucket * (1 / _BUCKETS_PER_E)) * (2 / (2 + _STEP))

    def statistics(self) -> Statistics:
        if not self._count:
            return {}
        percentiles = map(self._percentile, _PERCENTILES)
        return _statistics(self._mean, self._min, self._max, percentiles, math.sqrt(self._squares / self._count))


def _weighted_gaps(records: Iterable[Record]) -> Iterator[tuple[Floats, Floats]]:
    """Every gap between two tokens of a request. Requests that decode together share gaps, hence the weights."""
    by_timeline: dict[int, tuple[Sequence[float], list[int]]] = {}
    between_spans: list[float] = []
    for record in records:
        timeline, spans = record.timeline, record.spans
        if record.output_length > 1:
            if (key := id(timeline)) not in by_timeline:
                by_timeline[key] = timeline, []
            by_timeline[key][1].extend(spans)
            if len(spans) > 2:
                between_spans += [timeline[spans[at]] - timeline[spans[at - 1] - 1] for at in range(2, len(spans), 2)]
    yield np.array(between_spans), np.ones(len(between_spans))
    for timeline, edges in by_timeline.values():
        # The number of requests that span a gap changes only at a first or a last token.
        changes = np.array(edges) - np.tile((0, 1), len(edges) // 2)
        order = changes.argsort()
        changes, spanning = changes[order], np.tile((1.0, -1.0), len(edges) // 2)[order].cumsum()
        times = np.asarray(timeline)
        for first in range(changes[0], changes[-1], _SLICE):
            end = min(first + _SLICE, changes[-1])
            low, high = changes.searchsorted(first, "right") - 1, changes.searchsorted(end)
            bounds = changes[low : high + 1].copy()
            bounds[0], bounds[-1] = first, end
            yield times[first + 1 : end + 1] - times[first:end], spanning[low:high].repeat(bounds[1:] - bounds[:-1])


def token_gaps(records: Iterable[Record]) -> tuple[Statistics, Statistics]:
    """The statistics of all inter-token gaps, and of the tokens a second that those above zero stand for."""
    latency, throughput = Sketch(), Sketch()
    for gaps, weights in _weighted_gaps(records):
        counted = (gaps > 0) & (weights > 0)
        if not counted.all():
            latency.add_zeros(round(weights[gaps == 0].sum()))
            gaps, weights = gaps[counted], weights[counted]
        if len(gaps):
            latency.add(gaps, weights)
            throughput.add(1000 / gaps, weights)
    return latency.statistics(), throughput.statistics()
