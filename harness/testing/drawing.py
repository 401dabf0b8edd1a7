"""Drawing a valid spec in which eviction, preemption, shared prefixes and ties are common.

Each spec has a leaning of its own (tight memory, few prompts, times on a grid), since a feature that is always mixed
with all others rarely gets far enough to matter.
"""

from dataclasses import dataclass
from random import Random

from harness.rule_sets import Rules
from harness.spec.capabilities import Limits
from harness.spec.engine import TimingMode
from harness.spec.features import Topology
from harness.testing import real_engines
from harness.testing.editing import Json, changed, ranks
from harness.testing.entropy import ByteSource

_SPEC_BYTES = 112
_REQUEST_BYTES = 20
_LARGEST_BLOCK = 16


def naming(rules: str | None, spec: Json) -> Json:
    return changed(spec, [((*path, "rules"), rules) for path, _ in ranks(spec)]) if rules else spec


def draw_spec(
    seed: int,
    rules: Rules,
    topology: Topology,
    max_requests: int,
    *,
    fits_alone: bool,
    timing_mode: TimingMode | None = None,
    limits: Limits | None = None,
) -> Json:
    """Of the `limits`, only the block size counts here: with larger blocks, all lengths grow in proportion."""
    spec_bytes = _SPEC_BYTES + rules.polls * real_engines.SPEC_BYTES
    request_bytes = _REQUEST_BYTES + rules.polls * real_engines.REQUEST_BYTES
    entropy = Random(seed).randbytes(spec_bytes + request_bytes * max_requests)
    draw = ByteSource(entropy[:spec_bytes])
    per_request = [
        ByteSource(entropy[at : at + request_bytes]) for at in range(spec_bytes, len(entropy), request_bytes)
    ]
    share = draw.pick(15, 40, 70, 90, 90)
    per_request = [own for own in per_request if own.chance(share)] or per_request[:1]
    block_size = draw.pick(4, 2, 3, 5, 8, 16, *([1] if rules.min_block_size == 1 else []))
    block_size = limits.nearest("block_size", block_size) if limits else block_size
    trace_block_size = draw.pick(block_size, *(_scale(block_size) * size for size in (1, 3, 4, 7, 16, 32)))
    on_grid = draw.chance(40)
    # These specs are meant to run on the system that the rules describe, too.
    late = draw.chance(10) and (rules.starts_late or topology != "aggregated")
    # A decode worker that reserves first retracts only where outputs fill it; where reserved prompts do, it hangs.
    long_outputs = (rules.handoff, topology) == ("destination_first", "disaggregated") and draw.chance(60)
    requests = _requests(draw, per_request, block_size, trace_block_size, on_grid, 37.0 if late else 0.0, long_outputs)
    if draw.chance(15):
        requests = _with_token_ids(per_request, requests)
    if draw.chance(15):
        places = {request["id"]: own.between(0, 255) for request, own in zip(requests, per_request, strict=True)}
        requests.sort(key=lambda request: places[request["id"]])
    shared: Json = {}
    if rules.polls:
        requests = real_engines.with_client_options(draw, per_request, requests)
        shared = real_engines.engine_options(draw, rules, block_size, requests, topology == "disaggregated")
    shape = _Shape(rules, block_size, on_grid, requests, not draw.chance(20) or fits_alone, shared)
    cluster = _aggregated(draw, shape) if topology == "aggregated" else _disaggregated(draw, shape, timing_mode)
    options = _options(draw, first_arrival_ms=min(request["arrival_time_ms"] for request in requests))
    spec = {"version": 1, **cluster, **options, "trace_block_size": trace_block_size, "requests": requests}
    if rules.polls and not fits_alone and draw.chance(25):
        spec = real_engines.with_a_request_at_a_limit(draw, spec, rules)
    if rules.polls and topology == "disaggregated" and draw.chance(20):
        spec = real_engines.slowed(spec)
    if rules.polls and rules.reads("vllm") and not fits_alone and draw.chance(85):
        spec = real_engines.with_servable_context(spec)
    return spec


def _scale(block_size: int) -> int:
    return -(-block_size // _LARGEST_BLOCK)


def blocks_to_fit(requests: list[Json], rules: Rules, block_size: int, options: Json, generates: bool) -> int:
    """Count the blocks for any one request. A pool that does not generate needs room for a prompt and one token."""
    if rules.polls:
        tokens = max(real_engines.tokens_to_fit(request, rules, block_size, generates) for request in requests)
        reserved: int = options.get("num_reserved_decode_tokens", 0) * generates
        return -(-(tokens + reserved) // block_size)
    longest: int = max(r["input_tokens"] + (r["output_tokens"] if generates else 1) for r in requests)
    return longest // block_size + rules.spare_blocks


@dataclass(frozen=True)
class _Shape:
    """What the pools of one spec must agree on."""

    rules: Rules
    block_size: int
    on_grid: bool
    """Whole, even times, so that arrivals, pass ends and transfer ends tie."""
    requests: list[Json]
    roomy: bool
    """Each request fits alone."""
    options: Json
    """Settings that only the real engine has."""

    @property
    def longest_request(self) -> int:
        return int(max(request["input_tokens"] + request["output_tokens"] for request in self.requests))

    @property
    def longest_prompt(self) -> int:
        return int(max(request["input_tokens"] for request in self.requests))

    def enough_blocks(self, generates: bool) -> int:
        return blocks_to_fit(self.requests, self.rules, self.block_size, self.options, generates)


def _requests(
    draw: ByteSource,
    per_request: list[ByteSource],
    block_size: int,
    trace_block_size: int,
    on_grid: bool,
    start_ms: float,
    long_outputs: bool,
) -> list[Json]:
    longest_prompt, longest_output = draw.pick(12, 24, 48, 100), draw.pick(6, 12, 24, 24, 40)
    if long_outputs:
        longest_prompt, longest_output = longest_prompt // 3, longest_output + 24
    longest_prompt, longest_output = longest_prompt * _scale(block_size), longest_output * _scale(block_size)
    distinct_prompts = draw.pick(*[len(per_request)] * 4, 1, 2, 3)
    longest_gap = draw.pick(0, 2, 4, 16, 60)
    requests: list[Json] = []
    clock = start_ms
    for number, own in enumerate(per_request):
        output = own.between(1, longest_output) * (not own.chance(5))
        request = {"id": f"r{number}", "arrival_time_ms": clock, "output_tokens": output}
        clock += 2 * own.between(0, longest_gap // 2) if on_grid else own.between(0, 7 * longest_gap) / 7
        if number < distinct_prompts:
            length = own.between(1, longest_prompt)
            if own.chance(35):
                length = max(length - length % block_size, block_size)
            requests.append(request | _prompt(own, requests, length, trace_block_size))
        else:
            requests.append(own.pick(*requests) | request)
    return requests


def _prompt(draw: ByteSource, earlier: list[Json], length: int, trace_block_size: int) -> Json:
    if draw.chance(5):
        return {"input_tokens": length}
    count = -(-length // trace_block_size)
    shared: list[int] = []
    if earlier and draw.chance(65):
        parent = draw.pick(*earlier).get("hash_ids", [])
        shared = parent[: count if draw.chance(40) else draw.between(1, count)]
    first_new = 1000 * (len(earlier) + 1)
    return {"input_tokens": length, "hash_ids": shared + list(range(first_new, first_new + count - len(shared)))}


def _with_token_ids(per_request: list[ByteSource], requests: list[Json]) -> list[Json]:
    """Write out most prompts and outputs. A prompt may go on from an earlier one and from its output."""
    texts: list[list[int]] = [[]]
    written = []
    for request, draw in zip(requests, per_request, strict=True):
        if draw.chance(20):
            written.append(request)
            continue
        length, total = request["input_tokens"], request["input_tokens"] + request["output_tokens"]
        text = draw.pick(*texts)[: total if draw.chance(60) else draw.between(0, total)]
        first, step = draw.between(0, 3), draw.between(0, 1)
        text += [first + step * n for n in range(total - len(text))]
        texts.append(text)
        tokens = {"input_token_ids": text[:length]} | ({"output_token_ids": text[length:]} if draw.chance(70) else {})
        written.append({key: value for key, value in request.items() if key != "hash_ids"} | tokens)
    return written


def _options(draw: ByteSource, first_arrival_ms: float) -> Json:
    options: Json = {}
    if draw.chance(20):
        options["max_in_flight"] = draw.between(1, 12)
    if draw.chance(15):
        options["arrival_speedup_ratio"] = draw.pick(2.0, 0.5, 3.0, 0.7)
    if draw.chance(10):
        start_ms = first_arrival_ms / options.get("arrival_speedup_ratio", 1)
        options["max_sim_time_ms"] = start_ms + 2.0 * draw.between(0, 200)
    if draw.chance(20):
        options["sla"] = dict(draw.pick({"ttft_ms": 60.0}, {"ttft_ms": 120.0, "itl_ms": 12.0}, {"e2e_ms": 300.0}))
    return options


def _aggregated(draw: ByteSource, shape: _Shape) -> Json:
    return {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": draw.pick(1, 1, 1, 2, 3)}},
        "engine": _ranks(draw.pick(1, 1, 1, 1, 1, 2, 3), _rank(draw, shape, generates=True), shape),
    }


def _disaggregated(draw: ByteSource, shape: _Shape, timing_mode: TimingMode | None) -> Json:
    source = _rank(draw, shape, generates=False)
    source["kv_transfer_timing_mode"] = timing_mode or draw.pick("full_prompt", "destination_missing")
    if not draw.chance(15):
        source["kv_transfer_bytes_per_token"] = draw.pick(1_000_000, 2_000_000, 250_000 if shape.on_grid else 131_072)
        source["kv_transfer_bandwidth"] = draw.pick(1.0, 2.0) if shape.on_grid else draw.pick(1.0, 0.7, 64.0)
    pools = {name: {"initial_workers": draw.pick(1, 1, 2, 3)} for name in ("prefill", "decode")}
    destination = _rank(draw, shape, generates=True)
    if shape.rules.handoff == "destination_first" and shape.roomy and draw.chance(40 if shape.rules.polls else 90):
        destination["num_gpu_blocks"] = _blocks_beside_reservations(draw, shape, pools["decode"]["initial_workers"])
    engine: Json = {"prefill": {"rank": source}, "decode": {"rank": destination}}
    for role in engine.values() if shape.rules.ranks_hand_off and draw.chance(25) else ():
        role |= _ranks(draw.pick(1, 2, 3), role["rank"], shape)
    return {"topology": {"kind": "disaggregated", **pools}, "engine": engine}


def _ranks(count: int, rank: Json, shape: _Shape) -> Json:
    if shape.rules.ranks_share_chunk:
        options = rank["sglang"]
        rank = rank | {"sglang": options | {"chunked_prefill_size": options["chunked_prefill_size"] * count}}
    return {"dp_size": count, "rank": rank}


def _blocks_beside_reservations(draw: ByteSource, shape: _Shape, workers: int) -> int:
    """Count the blocks for one request to finish while most of a worker's prompts are reserved."""
    prompts = sum(-(-request["input_tokens"] // shape.block_size) for request in shape.requests) // workers
    return shape.enough_blocks(generates=True) + draw.between(2 * prompts // 3, prompts)


def _rank(draw: ByteSource, shape: _Shape, generates: bool) -> Json:
    """Draw one pool's engine."""
    enough = shape.enough_blocks(generates)
    if shape.roomy:
        blocks = draw.between(enough, enough * draw.pick(2, 1, 3, 6))
    else:
        blocks = draw.between(max(enough // 2, 1), enough + 1)
    rank: Json = {
        "backend": shape.rules.engine_type,
        "block_size": shape.block_size,
        "num_gpu_blocks": blocks,
        "max_num_seqs": draw.pick(256, 256, 256, 8, 4, 2, 1),
        "enable_prefix_caching": not draw.chance(15),
        **_timing(draw, shape.on_grid),
    }
    if draw.chance(15):
        rank |= {"aic_nextn": draw.between(1, 5), "aic_nextn_accept_rates": draw.pick(None, "1,0.5,0.5", "0")}
        rank.pop("decode_speedup_ratio", None)
    rank |= (_sglang_scheduling if shape.rules.reads("sglang") else _vllm_scheduling)(draw, shape)
    if shape.rules.polls:
        rank["async_scheduling"] = draw.chance(55)
    if shape.options:
        rank[shape.rules.engine_type] = rank.get(shape.rules.engine_type, {}) | shape.options
    if not shape.rules.reads("aic_nextn"):
        rank.pop("aic_nextn_accept_rates", None)
    return {key: value for key, value in rank.items() if shape.rules.reads(key)}


def _vllm_scheduling(draw: ByteSource, shape: _Shape) -> Json:
    budget = draw.pick(8192, 64, 32, 17, 8, 5, 3) * _scale(shape.block_size)
    chunked = not draw.chance(20)
    if shape.roomy and not chunked:
        # Real vLLM counts the output that a preempted request computes again.
        budget = max(budget, shape.longest_request if shape.rules.polls else shape.longest_prompt)
    settings = {
        "max_num_batched_tokens": budget,
        "enable_chunked_prefill": chunked,
        "preemption_mode": draw.pick("lifo", "fifo"),
    }
    return settings | _context_length(draw, shape)


def _context_length(draw: ByteSource, shape: _Shape) -> Json:
    if not (shape.rules.reads("max_model_len") and draw.chance(15 if shape.roomy else 40)):
        return {}
    margin = real_engines.prompt_margin(shape.rules)
    shortest = shape.longest_prompt + margin if shape.roomy else max(shape.longest_prompt // 2, margin)
    return {"max_model_len": draw.between(shortest, shape.longest_prompt + margin + 11)}


def _sglang_scheduling(draw: ByteSource, shape: _Shape) -> Json:
    chunk, budget = shape.block_size * draw.pick(512, 8, 3, 1), draw.pick(16384, 64, 16)
    if shape.roomy:
        # The budget never shortens a chunk, and after a retraction a chunk includes output.
        budget = max(budget, min(chunk, shape.block_size * shape.enough_blocks(generates=True)))
    options = {
        "schedule_policy": draw.pick("fifo", "lpm"),
        "chunked_prefill_size": chunk,
        "max_prefill_tokens": budget,
        "clip_max_new_tokens": draw.pick(4096, 4, 1, 0),
        "schedule_conservativeness": draw.pick(1.0, 0.3, 0.0),
    }
    return {"sglang": options} | _context_length(draw, shape)


def _timing(draw: ByteSource, on_grid: bool) -> Json:
    if on_grid:
        prefill_ms, decode_ms = draw.pick((10.0, 2.0), (2.0, 2.0), (4.0, 1.0), (0.0, 2.0))
        return {"timing_model": {"type": "fixed", "prefill_ms": prefill_ms, "decode_ms": decode_ms}}
    timing: Json = {}
    if draw.chance(20):
        timing["timing_model"] = _profile(draw) if draw.chance(70) else _uneven_fixed_timing(draw)
    for ratio in ("speedup_ratio", "decode_speedup_ratio"):
        if draw.chance(20):
            timing[ratio] = draw.pick(2.0, 3.0, 0.7, 1000.0, 0.0)
    return timing


def _uneven_fixed_timing(draw: ByteSource) -> Json:
    return {"type": "fixed", "prefill_ms": draw.between(1, 99) / 7, "decode_ms": draw.between(7, 49) / 7}


def _profile(draw: ByteSource) -> Json:
    def times(count: int) -> list[float]:
        return [draw.between(3, 60) / 3 for _ in range(count)]

    return {
        "type": "profile",
        "prefill_isl": [4.0, 16.0, 64.0],
        "prefill_ttft_ms": times(3),
        "decode_active_kv_tokens": [8.0, 50.0, 200.0],
        "decode_context_length": [10.0, 90.0],
        "decode_itl": [times(2) for _ in range(3)],
    }
