"""Pricing a whole pass from tables of times."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING

from harness.engine.roofline import WholePassTiming, attention_pairs
from harness.spec.engine import RankConfig, TableTiming

if TYPE_CHECKING:
    from harness.engine.timing import Floats


def _interval(axis: list[float], value: float) -> int:
    """The last reaches upwards without end."""
    return bisect_right(axis, value, 1, len(axis) - 1) - 1


class _Curve:
    """Times over the context, for one number of tokens or requests. It is level below its first point."""

    def __init__(self, contexts: list[float], times: list[float]) -> None:
        self.contexts, self.times = contexts, times
        self._slopes = [(times[n + 1] - times[n]) / (contexts[n + 1] - contexts[n]) for n in range(len(times) - 1)]

    def at(self, context: float) -> float:
        n = _interval(self.contexts, context)
        return max(context - self.contexts[n], 0.0) * self._slopes[n] + self.times[n]

    def at_each(self, rising: Floats) -> Floats:
        """Replace the contexts by what `at` gives, to the last bit."""
        import numpy as np

        start, last = 0, _interval(self.contexts, rising.item(-1))
        for n in range(_interval(self.contexts, rising.item(0)), last + 1):
            end = len(rising) if n == last else start + int(rising[start:].searchsorted(self.contexts[n + 1]))
            part = rising[start:end]
            part -= self.contexts[n]
            if not n:
                np.maximum(part, 0.0, out=part)
            part *= self._slopes[n]
            part += self.times[n]
            start = end
        return rising


class _Grid:
    def __init__(self, counts: list[int], contexts: list[int], times: list[list[float]]) -> None:
        self._counts, self._contexts = [float(n) for n in counts], [float(n) for n in contexts]
        self._times = times
        self._curves: dict[int, _Curve] = {}

    def curve(self, count: int) -> _Curve:
        curve = self._curves.get(count)
        if curve is None:
            counts, n = self._counts, _interval(self._counts, count)
            share = max(count - counts[n], 0.0) / (counts[n + 1] - counts[n])
            times = [low + (high - low) * share for low, high in zip(self._times[n], self._times[n + 1], strict=True)]
            # Past the last row, the columns could cross.
            curve = self._curves[count] = _Curve(self._contexts, list(accumulate(times, max)))
        return curve


class Table(WholePassTiming):
    def __init__(self, rank: RankConfig, model: TableTiming) -> None:
        super().__init__(rank)
        self._prefill = _Grid(model.prefill_tokens, model.prefill_context, model.prefill_ms)
        self._decode = _Grid(model.decode_requests, model.decode_context, model.decode_ms)
        self._steps: dict[int, _Curve] = {}
        self.shortest_decode = self.decode(1, 1)

    def mixed(self, prefills: int, tokens: int, earlier: int, pairs: int, decodes: int, context: int) -> float:
        size = tokens + decodes * self.step_tokens
        chunk = self._prefill.curve(size)
        # The context after which one chunk of this size has as many pairs.
        before = (pairs - attention_pairs(0, size)) / max(size - 1, 1)
        duration = chunk.at(abs(before))
        if before < 0:
            # Several short prompts attend less than one long one, and save what that many more pairs would cost.
            duration = max(2 * chunk.times[0] - duration, self._prefill.curve(tokens // prefills).times[0])
        if decodes:
            step = self._decode.curve(decodes)
            duration = max(duration - step.times[0], 0.0) + step.at(context / decodes)
        return duration / self.prefill_speedup

    def _step(self, batch: int) -> _Curve:
        step = self._steps.get(batch)
        if step is None:
            plain = self._decode.curve(batch)
            drafts_ms = self._decode.curve(batch * self.step_tokens).times[0] - plain.times[0]
            times = [(time + drafts_ms) / self.decode_speedup for time in plain.times]
            step = self._steps[batch] = _Curve(plain.contexts, times)
        return step

    def decode(self, context: int, batch: int, prefill_ms: float = 0.0) -> float:
        return self._step(batch).at(context / batch)

    def decodes(self, context: int, batch: int, passes: int) -> Floats:
        import numpy as np

        means = np.arange(context, context + batch * passes, batch, dtype=np.float64)
        means /= batch
        return self._step(batch).at_each(means)
