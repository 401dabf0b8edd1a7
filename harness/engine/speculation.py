"""Speculative decoding: how many tokens a sequence gains in one pass."""

from harness.engine.chacha import StdRng
from harness.spec.engine import RankConfig

_CERTAIN = 2**64


class Speculator:
    """Draws the accepted draft tokens of one rank."""

    def __init__(self, rank: RankConfig, scheduler_id: int) -> None:
        drafts = rank.aic_nextn or 0
        self.longest_burst = drafts + 1
        self._thresholds = [int(rate * _CERTAIN) for rate in (rank.accept_rates + [0.0] * drafts)[:drafts]]
        self._random = StdRng((rank.aic_mtp_seed + scheduler_id) % 2**64)

    def burst(self, left: int) -> int:
        """One token, plus the drafts before the first refused one. It draws even when `left` makes that moot."""
        tokens = 1
        for threshold in self._thresholds:
            if threshold < _CERTAIN and self._random.u64() >= threshold:
                break
            tokens += 1
        return min(tokens, left)
