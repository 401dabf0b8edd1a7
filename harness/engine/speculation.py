"""Speculative decoding: how many tokens a sequence gains in one pass."""

from collections import deque

from harness.engine.chacha import StdRng
from harness.spec.engine import RankConfig

_CERTAIN = 2**64
_MOST_IN_A_PASS = 2**20


class Speculator:
    """Draws the accepted draft tokens of one rank."""

    def __init__(self, rank: RankConfig, scheduler_id: int) -> None:
        drafts = rank.aic_nextn or 0
        self.longest_burst = drafts + 1
        self._thresholds = [int(rate * _CERTAIN) for rate in (rank.accept_rates + [0.0] * drafts)[:drafts]]
        self._latest: deque[int] = deque(maxlen=min(rank.max_running, _MOST_IN_A_PASS))
        self._random = StdRng((rank.aic_mtp_seed + scheduler_id) % 2**64)

    def burst(self, left: int) -> int:
        """One token, plus the drafts before the first refused one. It draws even when `left` makes that moot."""
        tokens = 1
        for threshold in self._thresholds:
            if threshold < _CERTAIN and self._random.u64() >= threshold:
                break
            tokens += 1
        self._latest.append(tokens)
        return min(tokens, left)

    def latest(self, count: int) -> list[int]:
        """The last bursts of one pass as they were drawn, even if fewer tokens were wanted."""
        return [self._latest[place - count] for place in range(count)]
