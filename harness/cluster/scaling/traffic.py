"""What a policy is told about the requests since the last tick."""

from collections.abc import Sequence
from typing import Any


def _mean(values: Sequence[float]) -> float:
    total = 0.0
    for value in values:  # `sum` rounds differently from Python 3.12 on.
        total += value
    return total / len(values) if values else 0.0


class Traffic:
    """One window."""

    def __init__(self, since_ms: float) -> None:
        self.arrivals = 0
        self.hit_rates: list[float] = []
        self._since_ms = since_ms
        self._prompts: list[int] = []
        self._outputs: list[int] = []
        self._ttfts: list[float] = []
        self._itls: list[float] = []
        self._emitted = self._decoding = 0

    def completed(self, prompt: int, output: int, arrival: float, first: float | None, last: float | None) -> None:
        self._prompts.append(prompt)
        self._outputs.append(output)
        if first is not None and last is not None:
            self._ttfts.append(first - arrival)
            if output > 1:
                self._itls.append((last - first) / (output - 1))

    def decoded(self, emitted: int, decoding: int) -> None:
        if emitted and decoding:
            self._emitted += emitted
            self._decoding += decoding

    def read(self, now: float) -> dict[str, Any]:
        return {
            "duration_s": (now - self._since_ms) / 1000,
            "num_req": self.arrivals,
            "shape_count": len(self._prompts),
            "avg_isl": _mean(self._prompts),
            "avg_osl": _mean(self._outputs),
            "ttft_count": len(self._ttfts),
            "avg_ttft_ms": _mean(self._ttfts),
            "itl_count": len(self._itls),
            "avg_itl_ms": _mean(self._itls),
            "hit_rate_count": len(self.hit_rates),
            "avg_kv_hit_rate": _mean(self.hit_rates),
            "accept_length_forward_count": self._decoding,
            "avg_accept_length": self._emitted / self._decoding if self._decoding else None,
        }
