"""The CPU kernels that vLLM's ordinary wheel lacks, for a plain attention model that samples greedily.

They only index and attend, through vLLM's own block tables and cache. Each has the name and the arguments of the
operator that it stands for. `slots` gives, for each request of the batch, its row in the runner's tables.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

Tensor = Any


def _spans(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, slice]]:
    """Pair each request's row with the place of its tokens in the batch."""
    return zip(slots.tolist(), (slice(*ends) for ends in pairwise(starts.tolist())), strict=False)


def _by_token(keys: Tensor) -> Tensor:
    """View a cache as block, head, token, key or value, and channel, which is how the NIXL connector reads it."""
    blocks, heads, tokens, channels = keys.shape
    return keys.as_strided((blocks, heads, tokens, 2, channels), (*keys.stride()[:2], 2 * channels, channels, 1))


def init_cpu_memory_env(*_: Any) -> None:
    pass


def gather_block_table_cpu(tables: Tensor, out: Tensor, slots: Tensor, lengths: Tensor, *_: Any) -> None:
    for row, slot in enumerate(slots.tolist()):
        out[row, : lengths[slot]] = tables[slot, : lengths[slot]]


def compute_slot_mapping_cpu(
    tables: Tensor, out: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, size: int, enabled: bool, pad: int
) -> None:
    out.fill_(pad)
    for slot, span in _spans(slots, starts) if enabled else ():
        out[span] = tables[slot, positions[span] // size] * size + positions[span] % size


def prepare_prefill_inputs_cpu(
    out: Tensor, _next: Tensor, slots: Tensor, starts: Tensor, tokens: Tensor, _prompts: Tensor, computed: Tensor
) -> None:
    for slot, span in _spans(slots, starts):
        out[span] = tokens[slot, computed[slot] :][: span.stop - span.start]


def prepare_pos_seq_lens_cpu(slots: Tensor, starts: Tensor, computed: Tensor, out: Tensor, lengths: Tensor) -> None:
    lengths.zero_()
    for row, (slot, span) in enumerate(_spans(slots, starts)):
        lengths[row] = computed[slot] + span.stop - span.start
        out[span] = torch.arange(computed[slot], lengths[row])


def combine_sampled_and_draft_tokens_cpu(ids: Tensor, slots: Tensor, last: Tensor, *rest: Any) -> Tensor:
    starts, lengths, prompts = rest[:3]
    ends = starts[1 : len(slots) + 1].long() - 1
    decodes = lengths[: len(slots)] > prompts[slots]
    ids[ends[decodes]] = last[slots[decodes]].flatten().to(ids.dtype)
    return ends


def apply_logit_bias_cpu(logits: Tensor, slots: Tensor, *tables: Any) -> None:
    counts, tokens, biases = tables[3:6]
    for row, slot in enumerate(slots.tolist()):
        logits[row, tokens[slot, : counts[slot]].long()] += biases[slot, : counts[slot]]


def gumbel_sample_cpu(logits: Tensor, *_: Any) -> Tensor:
    return logits.argmax(dim=-1)


def post_update_cpu(slots: Tensor, computed: Tensor, last: Tensor, _counts: Tensor, *rest: Tensor) -> None:
    sampled, emitted, _rejected, starts, tokens, totals = rest
    for row, (slot, span) in enumerate(_spans(slots, starts)):
        computed[slot] += span.stop - span.start
        if emitted[row]:
            last[slot] = tokens[slot, totals[slot]] = sampled[row, 0]
            totals[slot] += 1


def cpu_attn_reshape_and_cache(key: Tensor, value: Tensor, keys: Tensor, _: Tensor, places: Tensor, *__: Any) -> None:
    size, kept = keys.shape[2], (places >= 0).nonzero().flatten()
    _by_token(keys)[places[kept] // size, :, places[kept] % size] = torch.stack((key[kept], value[kept]), dim=2)


def cpu_attention_with_kv_cache(query: Tensor, keys: Tensor, _: Tensor, out: Tensor, *rest: Any) -> None:
    starts, lengths, scale, tables = *rest[:3], rest[6]
    cache, size = _by_token(keys), keys.shape[2]
    for row, (start, end) in enumerate(pairwise(starts.tolist()[: len(lengths) + 1])):
        length = int(lengths[row])
        context = cache[tables[row, : -(-length // size)].long()].transpose(0, 1).flatten(1, 2)[:, :length]
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), *context.unbind(2), visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
