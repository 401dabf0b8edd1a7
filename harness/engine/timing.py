"""How long a pass takes, to the last bit as in Dynamo.

Each formula is written once and serves a number or a numpy array alike, so fast-forward cannot drift from stepping.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from harness.spec.engine import FixedTiming, LinearTiming, ProfileTiming, RankConfig

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats: TypeAlias = NDArray[np.float64]

_SHORTEST_RAW_DECODE_MS = 1.0
_LARGEST_TABLE = 1 << 22
_SLICE = 1 << 13
"""Entries computed at a time, few enough to stay in the processor's cache."""


def _nanoseconds(seconds: float) -> int:
    product = seconds * 1e9
    nearest = round(product)
    if abs(product - nearest) == 0.5:
        # The product was rounded onto a half; only the exact value knows on which side it lies.
        from fractions import Fraction

        return round(Fraction(seconds) * 10**9)
    return nearest


def _snap(seconds: float) -> float:
    """To whole nanoseconds and back, as through Rust's `Duration`."""
    nanos = _nanoseconds(seconds)
    return nanos // 10**9 + nanos % 10**9 / 1e9


def _snap_all(seconds: Floats) -> Floats:
    import numpy as np

    product = seconds * 1e9
    nanos = np.rint(product)
    snapped = nanos / 1e9
    for index in ((abs(product - nanos) == 0.5) | (nanos >= 1e9)).nonzero()[0].tolist():
        snapped[index] = _snap(float(seconds[index]))
    return snapped


def _duration(raw_ms: Any, speedup: float, snap: Any = _snap) -> Any:
    seconds = snap(raw_ms / 1000)
    if speedup not in (0, 1):
        seconds = snap(seconds / speedup)
    return seconds * 1000


class ContextTable:
    """A function of the context, worked out once as far as it is needed, up to `most` entries."""

    def __init__(self, function: Callable[[Floats], Floats], most: int) -> None:
        self._function, self._most = function, most
        self._table: Floats | None = None
        self.known = 0
        self.entries: Sequence[float] = ()
        """The part that is filled, in a form that gives single entries faster."""

    def every(self, first: int, end: int, step: int) -> Floats:
        """The values over this range, which must not be changed."""
        if end > self._most:
            return self._compute(first, end, step)
        table = self._table if self._table is not None and end <= self.known else self._extend(end)
        return table[first:end:step]

    def _extend(self, end: int) -> Floats:
        import numpy as np

        table, end = self._table, min(end + min(end, _SLICE), self._most)
        if table is None or end > len(table):
            # Memory costs nothing until it is filled.
            table = self._table = np.empty(min(4 * end, self._most))
            table[: self.known] = self.entries
        for first in range(self.known, end, _SLICE):
            stop = min(first + _SLICE, end)
            table[first:stop] = self._compute(first, stop, 1)
        self.known, self.entries = end, table[:end].data
        return table

    def _compute(self, first: int, end: int, step: int) -> Floats:
        import numpy as np

        return self._function(np.arange(first, end, step, dtype=np.float64))


class Timing(ABC):
    """Pass durations in milliseconds. One object serves all ranks of a pool, so that they share its tables."""

    prices_whole_passes = False
    shortest_decode: float

    @abstractmethod
    def decode(self, context: int, batch: int, prefill_ms: float = 0.0) -> float:
        """One step of `batch` sequences whose lengths add up to `context`, after `prefill_ms` in the same pass."""

    @abstractmethod
    def decodes(self, context: int, batch: int, passes: int) -> Floats:
        """That step and the following ones, as a new array."""

    @abstractmethod
    def after_chunk(self, now: float, first: int, size: int, context: int, decodes: int) -> float:
        """When a pass from `now` ends that prefills `size` tokens of one prompt from `first`, beside decode steps."""


class PhaseTiming(Timing):
    """A model that prices the prefills and the decode steps of a pass apart."""

    charges_generated = False
    """Whether vLLM pays to recompute generated tokens after a preemption. In Dynamo's models it does not."""

    def __init__(self, rank: RankConfig) -> None:
        self._prefill_speedup = rank.speedup_ratio
        self._decode_speedup = rank.speedup_ratio * rank.decode_speedup_ratio
        self._prefills: dict[int, float] = {}
        self.speculates = bool(rank.aic_nextn)
        self.shortest_decode = _duration(_SHORTEST_RAW_DECODE_MS, self._decode_speedup)

    def prefill(self, tokens: int) -> float:
        duration = self._prefills.get(tokens)
        if duration is None:
            duration = self._prefills[tokens] = _duration(self._raw_prefill(tokens), self._prefill_speedup)
        return duration

    @abstractmethod
    def _raw_prefill(self, tokens: int) -> float: ...

    def after_chunk(self, now: float, first: int, size: int, context: int, decodes: int) -> float:
        prefill_ms = self.prefill(size)
        now += prefill_ms
        return now + self.decode(context, decodes, prefill_ms) if decodes else now


class Polynomial(PhaseTiming):
    """Dynamo's built-in curves. Decode time depends only on the share of the cache in use."""

    def __init__(self, rank: RankConfig) -> None:
        super().__init__(rank)
        self._capacity = rank.num_gpu_blocks * rank.block_tokens
        self._table = ContextTable(self._decodes_at, _LARGEST_TABLE)

    def _raw_prefill(self, tokens: int) -> float:
        x = float(tokens)
        return (4.209989e-07 * (x * x) + 1.518344e-02 * x) + 16.50142

    @staticmethod
    def _raw_decode(use: Any) -> Any:
        return (-25.74 * (use * use) + 54.01 * use) + 5.74

    def decode(self, context: int, batch: int, prefill_ms: float = 0.0) -> float:
        if context < self._table.known:
            return self._table.entries[context]
        if self._table.known and context < _LARGEST_TABLE:
            return float(self.decodes(context, 1, 1)[0])
        duration: float = _duration(self._raw_decode(min(context / self._capacity, 1.0)), self._decode_speedup)
        return duration

    def decodes(self, context: int, batch: int, passes: int) -> Floats:
        return self._table.every(context, context + batch * passes, batch).copy()

    def _decodes_at(self, contexts: Floats) -> Floats:
        import numpy as np

        use = np.minimum(contexts / self._capacity, 1.0)
        durations: Floats = _duration(self._raw_decode(use), self._decode_speedup, _snap_all)
        return durations


class Fixed(PhaseTiming):
    """The same times whatever the batch."""

    def __init__(self, rank: RankConfig, model: FixedTiming) -> None:
        super().__init__(rank)
        self._raw_prefill_ms = model.prefill_ms
        self.shortest_decode = _duration(model.decode_ms, self._decode_speedup)

    def _raw_prefill(self, tokens: int) -> float:
        return self._raw_prefill_ms

    def decode(self, context: int, batch: int, prefill_ms: float = 0.0) -> float:
        return self.shortest_decode

    def decodes(self, context: int, batch: int, passes: int) -> Floats:
        import numpy as np

        return np.full(passes, self.shortest_decode)


class Linear(PhaseTiming):
    """A pass that both prefills and decodes pays the constant once, with its prefill."""

    charges_generated = True

    def __init__(self, rank: RankConfig, model: LinearTiming) -> None:
        super().__init__(rank)
        self._model = model
        self.shortest_decode = self.decode(1, 1)

    def _raw_prefill(self, tokens: int) -> float:
        return self._model.pass_ms + self._model.prefill_token_ms * tokens

    def _raw_decode(self, context: Any, batch: int, constant: float) -> Any:
        return (constant + self._model.decode_request_ms * batch) + self._model.context_token_ms * context

    def decode(self, context: int, batch: int, prefill_ms: float = 0.0) -> float:
        raw = self._raw_decode(context, batch, 0.0 if prefill_ms else self._model.pass_ms)
        duration: float = _duration(raw, self._decode_speedup)
        return duration

    def decodes(self, context: int, batch: int, passes: int) -> Floats:
        import numpy as np

        raw = self._raw_decode(np.arange(context, context + batch * passes, batch), batch, self._model.pass_ms)
        durations: Floats = _duration(raw, self._decode_speedup, _snap_all)
        return durations


def _interpolate(x1: Any, x2: Any, y1: Any, y2: Any, x: Any) -> Any:
    return (y2 - y1) / (x2 - x1) * (x - x1) + y1


def _interval(axis: list[float], value: float) -> int:
    """The interval that holds the value. The first and the last reach outwards without end."""
    return bisect_right(axis, value, 1, len(axis) - 1) - 1


def _intervals(axis: Floats, values: Floats) -> Any:
    """Those of rising values; a single number, which is much less work to use, if they share it."""
    found = axis[1:-1].searchsorted(values, "right")
    return found.item(0) if found.item(0) == found.item(-1) else found


class Profile(PhaseTiming):
    """Measured times: a prefill curve, and a decode grid over total and mean context."""

    def __init__(self, rank: RankConfig, model: ProfileTiming) -> None:
        super().__init__(rank)
        self._model = model
        self._arrays: tuple[Floats, Floats, Floats] | None = None

    def _raw_prefill(self, tokens: int) -> float:
        xs, ys = self._model.prefill_isl, self._model.prefill_ttft_ms
        i = _interval(xs, tokens)
        return max(float(_interpolate(xs[i], xs[i + 1], ys[i], ys[i + 1], tokens)), 0.0)

    def decode(self, context: int, batch: int, prefill_ms: float = 0.0) -> float:
        model, mean = self._model, context // batch
        totals, means, grid = model.decode_active_kv_tokens, model.decode_context_length, model.decode_itl
        i, j = _interval(totals, context), _interval(means, mean)
        low, high = (_interpolate(totals[i], totals[i + 1], grid[i][k], grid[i + 1][k], context) for k in (j, j + 1))
        raw = _interpolate(means[j], means[j + 1], low, high, mean)
        duration: float = _duration(max(raw, _SHORTEST_RAW_DECODE_MS), self._decode_speedup)
        return duration

    def decodes(self, context: int, batch: int, passes: int) -> Floats:
        import numpy as np

        if self._arrays is None:
            model = self._model
            self._arrays = (
                np.array(model.decode_active_kv_tokens),
                np.array(model.decode_context_length),
                np.array(model.decode_itl),
            )
        totals, means, grid = self._arrays
        total = np.arange(context, context + batch * passes, batch, dtype=np.float64)
        mean = np.arange(context // batch, context // batch + passes, dtype=np.float64)
        i, j = _intervals(totals, total), _intervals(means, mean)
        low, high = (_interpolate(totals[i], totals[i + 1], grid[i, k], grid[i + 1, k], total) for k in (j, j + 1))
        raw = _interpolate(means[j], means[j + 1], low, high, mean)
        durations: Floats = _duration(np.maximum(raw, _SHORTEST_RAW_DECODE_MS), self._decode_speedup, _snap_all)
        return durations
