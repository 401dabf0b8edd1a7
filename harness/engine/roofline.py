"""Timing models that price a pass once, as a whole."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Final

from harness.engine.timing import ContextTable, Timing
from harness.spec.engine import RankConfig, RooflineTiming

if TYPE_CHECKING:
    from harness.engine.timing import Floats

_LARGEST_TABLE: Final = 1 << 19
"""Long contexts come with large batches, whose steps lie far apart in a table."""


def attention_pairs(first: int, end: int) -> int:
    """Count the pairs of a new token and an earlier one. Those of the last token are priced as a decode step's."""
    return (end - first - 1) * (first + end) // 2


class WholePassTiming(Timing):
    """`decode_speedup_ratio` applies to the passes that only decode."""

    def __init__(self, rank: RankConfig) -> None:
        self.prices_whole_passes = True
        self.prefill_speedup = rank.speedup_ratio or 1.0
        self.decode_speedup = rank.speedup_ratio * rank.decode_speedup_ratio or 1.0
        self.step_tokens = 1 + (rank.aic_nextn or 0)
        """What a decode step computes for each request."""

    @abstractmethod
    def mixed(self, prefills: int, tokens: int, earlier: int, pairs: int, decodes: int, context: int) -> float:
        """Price `prefills` that compute `tokens` after `earlier` ones, beside `decodes` whose lengths are `context`."""

    def after_chunk(self, now: float, first: int, size: int, context: int, decodes: int) -> float:
        if size == 1:
            return now + self.decode(context + first + 1, decodes + 1)
        return now + self.mixed(1, size, first, attention_pairs(first, first + size), decodes, context)


class Roofline(WholePassTiming):
    def __init__(self, rank: RankConfig, model: RooflineTiming) -> None:
        super().__init__(rank)
        self._pass_ms, self._prefill_token_ms = model.pass_ms, model.prefill_token_ms
        self._request_ms, self._context_ms = model.decode_request_ms, model.context_token_ms
        self._weights_ms, self._token_ms, self._pair_ms = model.weights_ms, model.token_ms, model.attention_pair_ms
        self._expert_weights_ms, self._unused_share = model.expert_weights_ms, 1 - model.expert_share
        self._decode_context_ms = model.context_token_ms / self.decode_speedup
        self._decode_base: list[float] = [0.0]
        """By the number of requests: what a decode step takes apart from their context."""
        self._base_arrays: dict[int, Floats] = {}
        """The same, in the form that numpy adds fastest."""
        self._context_times = ContextTable(self._time_for, _LARGEST_TABLE)
        self.shortest_decode = self.decode(1, 1)

    def _without_attention(self, requests: int, tokens: int) -> float:
        duration = self._pass_ms + self._request_ms * requests + self._prefill_token_ms * (tokens - requests)
        duration += max(self._weights_ms, self._token_ms * tokens)
        if self._expert_weights_ms:
            touched: float = 1 - self._unused_share**tokens
            duration += self._expert_weights_ms * touched
        return duration

    def mixed(self, prefills: int, tokens: int, earlier: int, pairs: int, decodes: int, context: int) -> float:
        duration = self._without_attention(prefills + decodes, tokens + decodes * self.step_tokens)
        duration += self._context_ms * (context + earlier + tokens) + self._pair_ms * pairs
        return duration / self.prefill_speedup

    def _base(self, batch: int) -> float:
        known = self._decode_base
        while len(known) <= batch:
            known.append(self._without_attention(len(known), len(known) * self.step_tokens) / self.decode_speedup)
        return known[batch]

    def decode(self, context: int, batch: int, prefill_ms: float = 0.0) -> float:
        return self._decode_context_ms * context + self._base(batch)

    def decodes(self, context: int, batch: int, passes: int) -> Floats:
        if (base := self._base_arrays.get(batch)) is None:
            import numpy as np

            base = self._base_arrays[batch] = np.array(self._base(batch))
        return self._context_times.every(context, context + batch * passes, batch) + base

    def _time_for(self, contexts: Floats) -> Floats:
        return self._decode_context_ms * contexts
