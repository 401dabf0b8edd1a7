"""A model on the GPUs of one rank: the terms of its roofline, and the memory that is left for KV.

`docs/sizing.md` has the formula, and `docs/evidence.md` the runs that the constants were chosen on.
"""

from dataclasses import dataclass
from typing import Final

from harness.spec.engine import RooflineTiming
from harness.spec.hardware import Gpu, ModelShape

_BANDWIDTH_SHARE: Final = 0.8
_FLOPS_SHARE: Final = 0.7
_LINK_SHARE: Final = 0.5
_LAYER_MS: Final = 0.03
_ALL_REDUCE_MS: Final = 0.02
_ROUTING_MS: Final = 0.03
"""To route, sort and sum takes a layer with experts as many kernels again."""
_ROUTED_COPIES: Final = 6
"""How often a token's activations are read or written on the way through each of its experts, on every GPU."""

_VISIBLE_SHARE: Final = 0.98
"""Of a GPU's memory, what the driver leaves to a program."""
_ACTIVATION_BYTES: Final = 1.2e9
_PLAIN_BYTES: Final = 2
"""Embeddings and activations are never quantized."""


@dataclass(frozen=True, slots=True)
class Deployment:
    model: ModelShape
    gpu: Gpu
    tensor_parallel_size: int = 1
    dp_size: int = 1
    """The ranks of a worker share out the experts, and each has its own copy of the rest."""
    kv_bytes: int = 2
    memory_share: float = 0.9

    @property
    def label(self) -> str:
        return f"{self.model.name} on {self.tensor_parallel_size} x {self.gpu.name}"

    # Memory

    @property
    def kv_bytes_per_token(self) -> int:
        """One copy, as a transfer moves it."""
        model = self.model
        return model.layers * (model.latent_size or 2 * model.kv_heads * model.head_size) * self.kv_bytes

    @property
    def weight_bytes(self) -> float:
        """On each GPU."""
        model = self.model
        embeddings = (1 if model.tied_embeddings else 2) * model.vocab_size * model.hidden_size * _PLAIN_BYTES
        layers = (model.dense_weights + model.expert_weights / self.dp_size) * model.weight_bytes
        return (embeddings + layers) / self.tensor_parallel_size

    @property
    def usable_bytes(self) -> float:
        """What each GPU has for weights and KV."""
        return self.gpu.memory_gb * 2**30 * _VISIBLE_SHARE * self.memory_share - _ACTIVATION_BYTES

    @property
    def cache_tokens(self) -> int:
        return max(int((self.usable_bytes - self.weight_bytes) / self._kv_bytes_on_a_gpu), 0)

    @property
    def _kv_bytes_on_a_gpu(self) -> float:
        # A KV head cannot be split, so further GPUs hold copies.
        return self.kv_bytes_per_token / min(self.tensor_parallel_size, self.model.kv_heads)

    # Time

    def roofline(self) -> RooflineTiming:
        model, gpu, size = self.model, self.gpu, self.tensor_parallel_size
        byte_ms = 1e-6 / (gpu.bandwidth_gb_s * _BANDWIDTH_SHARE)
        flop_ms = 1e-9 / (gpu.tflops * _FLOPS_SHARE * size)
        speedup = (gpu.tflops_8bit or gpu.tflops) / gpu.tflops if model.computes_in_8bit else 1.0
        read_weight_ms, use_weight_ms = model.weight_bytes * byte_ms / size, 2 * flop_ms / speedup
        head = model.vocab_size * model.hidden_size
        pair_ms = 4 * model.layers * model.attention_heads * model.head_size * flop_ms
        # A decode step attends within the latent space, which is wider than a head.
        decode_pair_ms = pair_ms * (model.latent_size or model.head_size) / model.head_size
        share = model.experts_per_token / model.experts
        latency_ms, link_ms = self._all_reduces()
        terms = {
            "pass_ms": model.layers * _LAYER_MS + latency_ms + head * _PLAIN_BYTES * byte_ms / size,
            "prefill_token_ms": link_ms,
            "decode_request_ms": link_ms + 2 * head * flop_ms,
            "context_token_ms": max(self._kv_bytes_on_a_gpu * byte_ms, decode_pair_ms),
            "attention_pair_ms": pair_ms,
            "weights_ms": model.dense_weights * read_weight_ms,
            "token_ms": model.dense_weights * use_weight_ms,
        }
        if model.expert_weights:
            # An expert has too few tokens for its products to hide the reading of its weights, so the two add up.
            copied = _ROUTED_COPIES * model.layers * model.experts_per_token * model.hidden_size * _PLAIN_BYTES
            routed_ms = model.expert_weights * share * use_weight_ms + copied * byte_ms
            terms["prefill_token_ms"] += routed_ms
            terms["decode_request_ms"] += routed_ms
            terms["pass_ms"] += model.layers * _ROUTING_MS
            # The experts serve the tokens of all ranks, which are taken to be equally busy.
            terms["expert_weights_ms"] = model.expert_weights * read_weight_ms / self.dp_size
            terms["expert_share"] = 1 - (1 - share) ** self.dp_size
        rounded = {term: float(f"{value:.6g}") for term, value in terms.items()}
        return RooflineTiming.model_validate({"type": "roofline", "source": self.label, **rounded})

    def _all_reduces(self) -> tuple[float, float]:
        """Return their time for each pass, and for each token. A layer has one after attention and one at its end."""
        model, size = self.model, self.tensor_parallel_size
        latency_ms = token_ms = 0.0
        for ranks in (1, self.dp_size if model.expert_weights else 1):
            if (gpus := size * ranks) > 1:
                sent = 2 * (gpus - 1) / gpus * ranks * model.hidden_size * _PLAIN_BYTES
                latency_ms += _ALL_REDUCE_MS
                token_ms += sent * 1e-6 / (self.gpu.link_gb_s * _LINK_SHARE)
        return model.layers * latency_ms, model.layers * token_ms
