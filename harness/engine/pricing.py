"""How a batch is put to the timing model. Each function sets the batch's two durations, given the pool's role."""

from collections.abc import Callable

from harness.engine.batch import Batch
from harness.engine.timing import Timing

Pricing = Callable[[Batch, Timing, str], None]


def price_as_vllm(batch: Batch, timing: Timing, role: str) -> None:
    """Prefills and decodes share a pass. A prefill worker's one token comes with its prefill."""
    if batch.scheduled:
        batch.prefill_ms = timing.prefill(_new_tokens(batch))
    if batch.num_decodes and role != "prefill":
        batch.decode_ms = timing.decode(batch.context, batch.num_decodes, batch.prefill_ms)


def price_as_sglang(batch: Batch, timing: Timing, role: str) -> None:
    """A pass prefills or decodes, and a first token comes with its prefill."""
    if batch.scheduled:
        batch.prefill_ms = timing.prefill(_new_tokens(batch))
    elif batch.num_decodes:
        batch.decode_ms = timing.decode(batch.context, batch.num_decodes, 0.0)


def _new_tokens(batch: Batch) -> int:
    tokens = 0
    for first, end in batch.scheduled.values():
        tokens += end - first
    return tokens


def price_as_dynamo_vllm(batch: Batch, timing: Timing, role: str) -> None:
    """A decode worker prefills for free, and a prefill worker decodes for free."""
    if batch.scheduled and role != "decode":
        prefills = before = after = 0
        for sequence, (first, end) in batch.scheduled.items():
            charged = sequence.prompt_length
            if timing.charges_generated:
                charged = max(charged, sequence.num_tokens - 1)
            if first < charged:
                prefills += 1
                before += first
                after += min(end, charged)
        if prefills:
            batch.prefill_ms = timing.prefill(_rounded_tokens(prefills, before, after))
    if batch.num_decodes and role != "prefill":
        batch.decode_ms = timing.decode(batch.context, batch.num_decodes, batch.prefill_ms)


def price_as_dynamo_sglang(batch: Batch, timing: Timing, role: str) -> None:
    """A decode worker prefills for free. A prefill worker pays a decode step for its one token."""
    if batch.scheduled and role != "decode":
        before = after = 0
        for first, end in batch.scheduled.values():
            before += first
            after += end
        if tokens := _rounded_tokens(len(batch.scheduled), before, after):
            batch.prefill_ms = timing.prefill(tokens)
    if batch.num_decodes:
        batch.decode_ms = timing.decode(batch.context, batch.num_decodes, batch.prefill_ms)


def _rounded_tokens(prefills: int, before: int, after: int) -> int:
    """Dynamo rounds both mean lengths down, so this is not quite the number of new tokens."""
    return prefills * (after // prefills - before // prefills)
