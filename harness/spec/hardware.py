"""A model and a GPU as plain figures, and those that are built in."""

from typing import Annotated, Final

from pydantic import Field

from harness.spec.base import Model, Name, Whole

Size = Annotated[int, Field(ge=1, le=10**15), Whole]
SizeOrZero = Annotated[int, Field(ge=0, le=10**15), Whole]
Figure = Annotated[float, Field(ge=0.001, le=10**9)]

DEFAULT_MODEL: Final = "llama-3.1-8b"
DEFAULT_GPU: Final = "h100"


class Gpu(Model):
    """One GPU, by its data sheet."""

    name: Name = Field(default="custom GPU", description="For reports, and for prices in a sweep.")
    memory_gb: Figure = Field(description="Its memory. Data sheets mean GiB by this.")
    bandwidth_gb_s: Figure = Field(description="Its memory bandwidth.")
    tflops: Figure = Field(description="Its 16-bit tensor throughput, without sparsity.")
    tflops_8bit: Figure | None = Field(default=None, description="The same in FP8. Default: no faster.")
    link_gb_s: Figure = Field(
        default=32.0, description="To the other GPUs of a worker, in one direction. Default: PCIe 4.0."
    )
    network_gb_s: Figure = Field(
        default=12.5, description="To other workers, in one direction, for KV transfers. Default: 100 Gb/s."
    )


class ModelShape(Model):
    """A decoder with full attention in every layer. A `config.json` is read into these figures."""

    name: Name = Field(default="custom model", description="For reports.")
    layers: Size
    hidden_size: Size
    attention_heads: Size
    kv_heads: Size = Field(description="Key and value heads. 1 for latent attention.")
    head_size: Size = Field(description="The mean of a head's key and value sizes.")
    latent_size: SizeOrZero = Field(default=0, description="Latent attention: what a layer caches for a token.")
    vocab_size: Size
    tied_embeddings: bool = Field(default=False, description="Whether the output head is the embedding.")
    dense_weights: Size = Field(description="The weights of all layers that every token uses.")
    expert_weights: SizeOrZero = Field(default=0, description="The weights of all routed experts.")
    experts: Size = Field(default=1, description="Routed experts in a layer.")
    experts_per_token: Size = 1
    weight_bytes: Annotated[float, Field(ge=0.125, le=4)] = Field(
        default=2.0, description="The size of a layer's weight. Embeddings always take 2."
    )
    computes_in_8bit: bool = Field(default=False, description="Whether activations are quantized to FP8 too.")
    kv_in_8bit: bool = Field(default=False, description="Whether the checkpoint itself asks for 8-bit KV.")
    context_length: Size = Field(description="The longest prompt plus output.")


# Memory, bandwidth, 16-bit and FP8 TFLOPS, link, network. The first four are the SXM forms, with the network adapter
# that a DGX system has for each GPU.
_DATA_SHEETS: Final[dict[str, tuple[float, ...]]] = {
    "h100": (80, 3350, 989, 1979, 450, 50),
    "h200": (141, 4800, 989, 1979, 450, 50),
    "b200": (180, 7700, 2250, 4500, 900, 50),
    "a100": (80, 2039, 312, 312, 300, 25),
    "l40s": (45, 864, 362, 733, 32, 12.5),  # Error correction takes 3 of its 48 GB.
    "l4": (22.5, 300, 121, 242, 32, 12.5),  # Likewise, of 24.
    "rtx-4090": (24, 1008, 165, 330, 32, 12.5),
    "rtx-pro-6000": (96, 1597, 468, 936, 64, 12.5),  # The server edition.
}
GPU_NAMES: Final = tuple(_DATA_SHEETS)


def folded_name(gpu: str) -> str:
    """Reduce a GPU's name, so that `NVIDIA RTX 4090` equals `rtx-4090`."""
    return "".join(filter(str.isalnum, gpu.lower())).removeprefix("nvidia")


def built_in_gpu(name: str) -> Gpu:
    figures = (name, *map(float, _DATA_SHEETS[name]))
    return Gpu.model_construct(None, **dict(zip(Gpu.model_fields, figures, strict=True)))
