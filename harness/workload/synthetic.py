"""Dynamo's synthetic workload: sessions of constant lengths, with its random draws."""

from collections.abc import Iterator
from itertools import accumulate, repeat
from math import log

from harness.engine.chacha import StdRng
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Synthetic
from harness.workload.formats.base import Workload, shared_blocks, speedup_of
from harness.workload.request import Follows, Request

_GROUP_SEED = 42


def generate(options: Synthetic, spec: ReplaySpec) -> Workload:
    speedup, groups, turns = speedup_of(spec), options.num_prefix_groups, options.turns_per_session
    engine_block = spec.pools[0].rank.block_tokens
    # One hash id stands for the whole shared prefix.
    prefix = engine_block * shared_blocks(options.input_tokens, engine_block, options.shared_prefix_ratio)
    shares = bool(prefix and groups)
    labelled = (
        spec.session_metadata or turns > 1 or groups or options.shared_prefix_ratio or options.inter_turn_delay_ms
    )
    rng = StdRng(_GROUP_SEED)
    requests: list[Request] = []
    for session, start in enumerate(accumulate(_gaps(options), initial=0.0)):
        group = _below(rng, groups) if shares else 0
        for turn in range(turns):
            index = len(requests)
            arrival = 0.0 if turn else start / speedup
            request = Request(index, f"request_{index + 1}", arrival, options.input_tokens, options.output_tokens)
            if shares:
                request.hash_ids = [group, *repeat(groups + index, (options.input_tokens - 1) // prefix)]
            if labelled:
                request.session_id, request.turn_index = f"session_{session}", turn
            if turn:
                request.follows = Follows(index - 1, options.inter_turn_delay_ms / speedup)
            requests.append(request)
    return Workload(requests, block_size=prefix if shares else None)


def _gaps(options: Synthetic) -> Iterator[float]:
    """Yield the gaps between the starts of sessions."""
    count = options.request_count - 1
    if rate := options.request_rate:
        rng = StdRng(options.arrival_seed)
        return (-(1000 / rate) * log(1 - (rng.u64() >> 11) * 2.0**-53) for _ in range(count))
    # Dynamo goes by way of a rate, which can change the last bit.
    return repeat(1000 / (1000 / options.arrival_interval_ms) if options.arrival_interval_ms else 0.0, count)


def _below(rng: StdRng, bound: int) -> int:
    """Draw from a range as Rust's `rand` does: a second word only where the first leaves the result open."""
    high, low = divmod(rng.word() * bound, 2**32)
    if low > 2**32 - bound:
        high += (low + (rng.word() * bound >> 32)) >> 32
    return high
