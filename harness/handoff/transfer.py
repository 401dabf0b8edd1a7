"""What moving a prompt's KV costs."""

from dataclasses import dataclass

from harness.spec.engine import TimingMode
from harness.spec.replay import Disaggregated, ReplaySpec


@dataclass(frozen=True, slots=True)
class TransferCost:
    """The time of a transfer that has its links to itself. No speed-up ratio applies to it."""

    mode: TimingMode
    bytes_per_token: int | None
    bandwidth_gb_s: float | None
    fallback_ms: float = 0.0

    @classmethod
    def of(cls, spec: ReplaySpec) -> "TransferCost":
        """Only the prefill pool's settings count."""
        rank = spec.pools[0].rank
        fallback = spec.topology.handoff_latency_ms if isinstance(spec.topology, Disaggregated) else 0.0
        return cls(rank.kv_transfer_timing_mode, rank.transfer_bytes_per_token, rank.kv_transfer_bandwidth, fallback)

    def tokens(self, prompt_length: int, missing_tokens: int) -> int:
        return prompt_length if self.mode == "full_prompt" else missing_tokens

    def loads_links(self, tokens: int) -> bool:
        """Whether the transfer's time is for bytes, which others can slow, and not a fixed latency."""
        return bool(tokens and self.bytes_per_token and self.bandwidth_gb_s)

    def duration_ms(self, tokens: int) -> float:
        if not self.bytes_per_token or not self.bandwidth_gb_s:
            return self.fallback_ms
        return ((float(tokens) * self.bytes_per_token) / (self.bandwidth_gb_s * 1e9)) * 1000
