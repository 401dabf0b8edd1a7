"""What a scaling policy is told at each tick, about passes and about requests."""

from collections.abc import Iterable, Sequence
from typing import Any

from harness.engine.batch import Load

_IDLE_MS = 1000.0
_NO_LOAD = Load()


def _variance(values: Sequence[int]) -> float:
    count = len(values)
    return (count * sum([value * value for value in values]) - sum(values) ** 2) / count**2 if count else 0.0


def _entry(worker: int, rank: int, load: Load, seconds: float) -> dict[str, Any]:
    return {
        "worker_id": worker,
        "dp_rank": rank,
        "wall_time": seconds,
        "num_prefill_requests": len(load.prefilling),
        "sum_prefill_tokens": load.prefill_tokens,
        "sum_prefill_kv_tokens": load.prefill_kv_tokens,
        "var_prefill_length": _variance(load.prefilling),
        "num_decode_requests": len(load.decoding),
        "sum_decode_kv_tokens": sum(load.decoding) + load.passes_since * len(load.decoding),
        "var_decode_kv_tokens": _variance(load.decoding),
        "num_queued_prefill": len(load.queued_prefill),
        "sum_queued_prefill_tokens": sum(load.queued_prefill),
        "var_queued_prefill_length": _variance(load.queued_prefill),
        "num_queued_decode": len(load.queued_decode),
        "sum_queued_decode_kv_tokens": sum(load.queued_decode),
        "var_queued_decode_kv_tokens": _variance(load.queued_decode),
    }


class PassMetrics:
    """What a policy is told about one pool's passes: each rank's latest, as in Dynamo's forward-pass metrics."""

    def __init__(self, dp_size: int) -> None:
        self._dp_size = dp_size
        self._unread: dict[int, tuple[Load, float]] = {}
        self._stamps: dict[int, float] = {}
        """When each rank last reported, or became active."""

    def _ranks(self, worker: int) -> range:
        return range(worker * self._dp_size, (worker + 1) * self._dp_size)

    def activated(self, worker: int, now: float) -> None:
        self._stamps.update(dict.fromkeys(self._ranks(worker), now))

    def pass_ended(self, worker: int, loads: dict[int, Load], start: float, end: float, admits: bool) -> None:
        """`loads` is by scheduler id. Idle ranks report the pass too, if it took time or admitted a request."""
        for number in self._ranks(worker) if end > start or admits else loads:
            self._unread[number] = (loads.get(number, _NO_LOAD), (end - start) / 1000)
            self._stamps[number] = end

    def read(self, active: Iterable[int], now: float) -> list[dict[str, Any]]:
        entries = []
        for worker in active:
            for rank, number in enumerate(self._ranks(worker)):
                if silent := (now - self._stamps[number]) // _IDLE_MS:
                    self._stamps[number] += silent * _IDLE_MS
                    entries.append(_entry(worker, rank, _NO_LOAD, 0.0))
                elif number in self._unread:
                    entries.append(_entry(worker, rank, *self._unread[number]))
        self._unread.clear()
        return entries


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
