"""How a batch is put to the timing model. Each `price_` function sets the batch's two durations."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from harness.engine.batch import Batch
from harness.engine.roofline import Roofline, WholePassTiming, attention_pairs
from harness.engine.table import Table
from harness.engine.timing import Fixed, Linear, PhaseTiming, Polynomial, Profile, Timing
from harness.rule_sets import Rules
from harness.spec.engine import (
    FixedTiming,
    LinearTiming,
    PolynomialTiming,
    ProfileTiming,
    RankConfig,
    RooflineTiming,
    TableTiming,
)

Pricing = Callable[[Batch, Any, str], None]
"""It is given the timing model and the pool's role."""


def make_timing(rank: RankConfig) -> Timing:
    model = rank.timing
    if isinstance(model, RooflineTiming):
        return Roofline(rank, model)
    if isinstance(model, TableTiming):
        return Table(rank, model)
    if isinstance(model, PolynomialTiming):
        return Polynomial(rank)
    if isinstance(model, FixedTiming):
        return Fixed(rank, model)
    if isinstance(model, ProfileTiming):
        return Profile(rank, model)
    if isinstance(model, LinearTiming):
        return Linear(rank, model)
    raise ValueError(f"a loaded scenario cannot have the timing model {model.type!r}")


def pricing_for(rules: Rules, timing: Timing) -> Pricing:
    if timing.prices_whole_passes:
        return price_whole_pass
    pricing: Pricing = resolve_name(rules.pricing)
    return pricing


def price_whole_pass(batch: Batch, timing: WholePassTiming, role: str) -> None:
    """All work is paid for, under any rules and on any worker. To compute one token is a decode step."""
    decodes, context = batch.num_decodes, batch.context
    prefills = tokens = earlier = pairs = 0
    if batch.scheduled:
        for sequence in batch.sampled:
            if sequence in batch.scheduled:
                decodes -= 1
                context -= batch.scheduled[sequence][1]
        for first, end in batch.scheduled.values():
            if end - first <= 1:
                decodes += 1
                context += end
            else:
                prefills += 1
                tokens += end - first
                earlier += first
                pairs += attention_pairs(first, end)
    if prefills:
        batch.prefill_ms = timing.mixed(prefills, tokens, earlier, pairs, decodes, context)
    elif decodes:
        batch.decode_ms = timing.decode(context, decodes)


def price_as_vllm(batch: Batch, timing: PhaseTiming, role: str) -> None:
    """Prefills and decodes share a pass. A prefill worker's one token comes with its prefill."""
    if batch.scheduled:
        batch.prefill_ms = timing.prefill(_new_tokens(batch))
    if batch.num_decodes and role != "prefill":
        batch.decode_ms = timing.decode(batch.context, batch.num_decodes, batch.prefill_ms)


def price_as_sglang(batch: Batch, timing: PhaseTiming, role: str) -> None:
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


def price_as_dynamo_vllm(batch: Batch, timing: PhaseTiming, role: str) -> None:
    """A decode worker prefills for free, and a prefill worker decodes for free."""
    if batch.scheduled and role != "decode":
        _price_prompts(batch, timing)
    if batch.num_decodes and role != "prefill":
        batch.decode_ms = timing.decode(batch.context, batch.num_decodes, batch.prefill_ms)


def price_as_dynamo_1_6_vllm(batch: Batch, timing: PhaseTiming, role: str) -> None:
    """The same, but a first token comes with its prefill, unless the worker speculates."""
    if role != "agg" or timing.speculates or not batch.scheduled:
        price_as_dynamo_vllm(batch, timing, role)
        return
    _price_prompts(batch, timing)
    decodes, context = batch.num_decodes, batch.context
    for sequence in batch.sampled:
        if not sequence.generated and (span := batch.scheduled.get(sequence)) and span[0] < span[1]:
            decodes -= 1
            context -= sequence.num_tokens
    if decodes:
        batch.decode_ms = timing.decode(context, decodes, batch.prefill_ms)


def _price_prompts(batch: Batch, timing: PhaseTiming) -> None:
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


def price_as_dynamo_sglang(batch: Batch, timing: PhaseTiming, role: str) -> None:
    """A decode worker prefills for free. A prefill worker pays a decode step for its one token."""
    if batch.scheduled and role != "decode":
        _price_extends(batch, timing)
    if batch.num_decodes:
        batch.decode_ms = timing.decode(batch.context, batch.num_decodes, batch.prefill_ms)


def price_as_dynamo_1_6_sglang(batch: Batch, timing: PhaseTiming, role: str) -> None:
    """A pass prefills or decodes. A decode worker still prefills for free."""
    if not batch.scheduled:
        price_as_dynamo_sglang(batch, timing, role)
    elif role != "decode":
        _price_extends(batch, timing)


def _price_extends(batch: Batch, timing: PhaseTiming) -> None:
    before = after = 0
    for first, end in batch.scheduled.values():
        before += first
        after += end
    if tokens := _rounded_tokens(len(batch.scheduled), before, after):
        batch.prefill_ms = timing.prefill(tokens)


def _rounded_tokens(prefills: int, before: int, after: int) -> int:
    """Dynamo rounds both mean lengths down, so this is not quite the number of new tokens."""
    return prefills * (after // prefills - before // prefills)
