"""Hypothesis strategies for valid specs in which eviction, preemption, shared prefixes and ties are common.

Each spec has a leaning of its own (tight memory, few prompts, times on a grid), since a feature that is always mixed
with all others rarely gets far enough to matter. All shrink towards one short request on one worker.

A spec is built from one string of bytes. Given many small draws instead, Hypothesis favours tiny examples and spends
most of a run on near copies of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Final, Literal, TypeVar, get_args

from hypothesis import strategies as st

from harness.rule_sets import EngineType
from harness.spec.engine import TimingMode
from harness.spec.faults import FaultState, MessageName

Json = dict[str, Any]
Topology = Literal["aggregated", "disaggregated"]
T = TypeVar("T")

_SPEC_THROWS = 112
_REQUEST_THROWS = 20


def specs(
    engine_type: EngineType = "vllm",
    topology: Topology = "aggregated",
    timing_mode: TimingMode | None = None,
    *,
    fits_alone: bool = False,
    max_requests: int = 24,
) -> st.SearchStrategy[Json]:
    """Spec documents with their requests written out.

    `timing_mode` is drawn if None. With `fits_alone`, every request could be served by an otherwise idle cluster;
    without it, some specs hold one that is too large.
    """
    if topology not in ("aggregated", "disaggregated") or (topology, engine_type) == ("disaggregated", "trtllm"):
        raise ValueError(f"there is no {topology!r} topology for the engine type {engine_type!r}")
    size = _SPEC_THROWS + _REQUEST_THROWS * max_requests
    return st.binary(min_size=size, max_size=size).map(
        lambda throws: _spec(throws, engine_type, topology, timing_mode, fits_alone)
    )


def seeded_spec(
    seed: int, engine_type: EngineType, topology: Topology, max_requests: int = 24, *, fits_alone: bool = False
) -> Json:
    """One of `specs`, drawn without Hypothesis: much faster, but it does not shrink."""
    throws = Random(seed).randbytes(_SPEC_THROWS + _REQUEST_THROWS * max_requests)
    return _spec(throws, engine_type, topology, None, fits_alone)


class _ByteSource:
    """Even choices, each made by one byte. A zero makes the first and simplest."""

    def __init__(self, throws: bytes) -> None:
        self._throws = iter(throws)

    def between(self, low: int, high: int) -> int:
        return low + next(self._throws) * (max(high - low, 0) + 1) // 256

    def pick(self, *choices: T) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def chance(self, percent: int) -> bool:
        return self.between(1, 100) > 100 - percent


def _spec(
    throws: bytes, engine_type: EngineType, topology: Topology, timing_mode: TimingMode | None, fits_alone: bool
) -> Json:
    dice = _ByteSource(throws[:_SPEC_THROWS])
    # Each request has dice of its own, so that shrinking one leaves the others as they are.
    cups = [_ByteSource(throws[at : at + _REQUEST_THROWS]) for at in range(_SPEC_THROWS, len(throws), _REQUEST_THROWS)]
    share = dice.pick(15, 40, 70, 90, 90)
    cups = [cup for cup in cups if cup.chance(share)] or cups[:1]
    block_size = dice.pick(4, 2, 3, 5, 8, 16, *([1] if engine_type == "sglang" else []))
    trace_block_size = dice.pick(block_size, 1, 3, 4, 7, 16, 32)
    on_grid = dice.chance(40)
    # Dynamo cannot start this one kind of cluster late, and these specs are meant to run there too.
    late = dice.chance(10) and (engine_type, topology) != ("sglang", "aggregated")
    # An SGLang decode worker retracts, and does not hang, where outputs fill it and reserved prompts do not.
    talkative = (engine_type, topology) == ("sglang", "disaggregated") and dice.chance(60)
    requests = _requests(dice, cups, block_size, trace_block_size, on_grid, 37.0 if late else 0.0, talkative)
    if dice.chance(15):
        requests = _with_token_ids(cups, requests)
    if dice.chance(15):
        places = {request["id"]: cup.between(0, 255) for request, cup in zip(requests, cups, strict=True)}
        requests.sort(key=lambda request: places[request["id"]])
    shape = _Shape(engine_type, block_size, on_grid, requests, roomy=not dice.chance(20) or fits_alone)
    cluster = _aggregated(dice, shape) if topology == "aggregated" else _disaggregated(dice, shape, timing_mode)
    options = _options(dice, first_arrival_ms=min(request["arrival_time_ms"] for request in requests))
    return {"version": 1, **cluster, **options, "trace_block_size": trace_block_size, "requests": requests}


@dataclass(frozen=True)
class _Shape:
    """What the pools of one spec must agree on."""

    engine_type: EngineType
    block_size: int
    on_grid: bool
    """Whole, even times, so that arrivals, pass ends and transfer ends tie."""
    requests: list[Json]
    roomy: bool
    """Each request fits alone."""

    @property
    def longest_prompt(self) -> int:
        return int(max(request["input_tokens"] for request in self.requests))

    def enough_blocks(self, generates: bool) -> int:
        """For any one request. A pool that does not generate needs room for a prompt and one token."""
        longest: int = max(r["input_tokens"] + (r["output_tokens"] if generates else 1) for r in self.requests)
        return longest // self.block_size + (2 if self.engine_type == "sglang" else 1)


def _requests(
    dice: _ByteSource,
    cups: list[_ByteSource],
    block_size: int,
    trace_block_size: int,
    on_grid: bool,
    start_ms: float,
    talkative: bool,
) -> list[Json]:
    longest_prompt, longest_output = dice.pick(12, 24, 48, 100), dice.pick(6, 12, 24, 24, 40)
    if talkative:
        longest_prompt, longest_output = longest_prompt // 3, longest_output + 24
    distinct_prompts = dice.pick(*[len(cups)] * 4, 1, 2, 3)
    longest_gap = dice.pick(0, 2, 4, 16, 60)
    requests: list[Json] = []
    clock = start_ms
    for number, cup in enumerate(cups):
        output = cup.between(1, longest_output) * (not cup.chance(5))
        request = {"id": f"r{number}", "arrival_time_ms": clock, "output_tokens": output}
        clock += 2 * cup.between(0, longest_gap // 2) if on_grid else cup.between(0, 7 * longest_gap) / 7
        if number < distinct_prompts:
            length = cup.between(1, longest_prompt)
            if cup.chance(35):
                length = max(length - length % block_size, block_size)
            requests.append(request | _prompt(cup, requests, length, trace_block_size))
        else:
            requests.append(cup.pick(*requests) | request)
    return requests


def _prompt(dice: _ByteSource, earlier: list[Json], length: int, trace_block_size: int) -> Json:
    if dice.chance(5):
        return {"input_tokens": length}
    count = -(-length // trace_block_size)
    shared: list[int] = []
    if earlier and dice.chance(65):
        parent = dice.pick(*earlier).get("hash_ids", [])
        shared = parent[: count if dice.chance(40) else dice.between(1, count)]
    first_new = 1000 * (len(earlier) + 1)
    return {"input_tokens": length, "hash_ids": shared + list(range(first_new, first_new + count - len(shared)))}


def _with_token_ids(cups: list[_ByteSource], requests: list[Json]) -> list[Json]:
    """Most prompts and outputs written out. A prompt may go on from an earlier one and from its output."""
    texts: list[list[int]] = [[]]
    written = []
    for request, dice in zip(requests, cups, strict=True):
        if dice.chance(20):
            written.append(request)
            continue
        length, total = request["input_tokens"], request["input_tokens"] + request["output_tokens"]
        text = dice.pick(*texts)[: total if dice.chance(60) else dice.between(0, total)]
        first, step = dice.between(0, 3), dice.between(0, 1)
        text += [first + step * n for n in range(total - len(text))]
        texts.append(text)
        tokens = {"input_token_ids": text[:length]} | ({"output_token_ids": text[length:]} if dice.chance(70) else {})
        written.append({key: value for key, value in request.items() if key != "hash_ids"} | tokens)
    return written


def _options(dice: _ByteSource, first_arrival_ms: float) -> Json:
    options: Json = {}
    if dice.chance(20):
        options["max_in_flight"] = dice.between(1, 12)
    if dice.chance(15):
        options["arrival_speedup_ratio"] = dice.pick(2.0, 0.5, 3.0, 0.7)
    if dice.chance(10):
        start_ms = first_arrival_ms / options.get("arrival_speedup_ratio", 1)
        options["max_sim_time_ms"] = start_ms + 2.0 * dice.between(0, 200)
    if dice.chance(20):
        options["sla"] = dict(dice.pick({"ttft_ms": 60.0}, {"ttft_ms": 120.0, "itl_ms": 12.0}, {"e2e_ms": 300.0}))
    return options


def _aggregated(dice: _ByteSource, shape: _Shape) -> Json:
    return {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": dice.pick(1, 1, 1, 2, 3)}},
        "engine": {"dp_size": dice.pick(1, 1, 1, 1, 1, 2, 3), "rank": _rank(dice, shape, generates=True)},
    }


def _disaggregated(dice: _ByteSource, shape: _Shape, timing_mode: TimingMode | None) -> Json:
    source = _rank(dice, shape, generates=False)
    source["kv_transfer_timing_mode"] = timing_mode or dice.pick("full_prompt", "destination_missing")
    if not dice.chance(15):
        source["kv_transfer_bytes_per_token"] = dice.pick(1_000_000, 2_000_000, 250_000 if shape.on_grid else 131_072)
        source["kv_transfer_bandwidth"] = dice.pick(1.0, 2.0) if shape.on_grid else dice.pick(1.0, 0.7, 64.0)
    pools = {name: {"initial_workers": dice.pick(1, 1, 2, 3)} for name in ("prefill", "decode")}
    destination = _rank(dice, shape, generates=True)
    if shape.engine_type == "sglang" and shape.roomy and dice.chance(90):
        destination["num_gpu_blocks"] = _blocks_beside_reservations(dice, shape, pools["decode"]["initial_workers"])
    return {
        "topology": {"kind": "disaggregated", **pools},
        "engine": {"prefill": {"rank": source}, "decode": {"rank": destination}},
    }


def _blocks_beside_reservations(dice: _ByteSource, shape: _Shape, workers: int) -> int:
    """Room for one request to finish while most of a worker's prompts are reserved."""
    prompts = sum(-(-request["input_tokens"] // shape.block_size) for request in shape.requests) // workers
    return shape.enough_blocks(generates=True) + dice.between(2 * prompts // 3, prompts)


def _rank(dice: _ByteSource, shape: _Shape, generates: bool) -> Json:
    """One pool's engine."""
    enough = shape.enough_blocks(generates)
    if shape.roomy:
        blocks = dice.between(enough, enough * dice.pick(2, 1, 3, 6))
    else:
        blocks = dice.between(max(enough // 2, 1), enough + 1)
    rank: Json = {
        "backend": shape.engine_type,
        "block_size": shape.block_size,
        "num_gpu_blocks": blocks,
        "max_num_seqs": dice.pick(256, 256, 256, 8, 4, 2, 1),
        "enable_prefix_caching": not dice.chance(15),
        **_timing(dice, shape.on_grid),
    }
    if dice.chance(15):
        rank |= {"aic_nextn": dice.between(1, 5), "aic_nextn_accept_rates": dice.pick(None, "1,0.5,0.5", "0")}
        rank.pop("decode_speedup_ratio", None)
    return rank | (_sglang_scheduling if shape.engine_type == "sglang" else _vllm_scheduling)(dice, shape)


def _vllm_scheduling(dice: _ByteSource, shape: _Shape) -> Json:
    longest_prompt = shape.longest_prompt
    budget = dice.pick(8192, 64, 32, 17, 8, 5, 3)
    chunked = not dice.chance(20)
    if shape.roomy and not chunked:
        budget = max(budget, longest_prompt)
    settings = {
        "max_num_batched_tokens": budget,
        "enable_chunked_prefill": chunked,
        "preemption_mode": dice.pick("lifo", "fifo"),
    }
    if shape.engine_type == "vllm" and dice.chance(15 if shape.roomy else 40):
        shortest = longest_prompt + 1 if shape.roomy else max(longest_prompt // 2, 1)
        settings["max_model_len"] = dice.between(shortest, longest_prompt + 12)
    return settings


def _sglang_scheduling(dice: _ByteSource, shape: _Shape) -> Json:
    chunk, budget = shape.block_size * dice.pick(512, 8, 3, 1), dice.pick(16384, 64, 16)
    if shape.roomy:
        # The budget never shortens a chunk, and after a retraction a chunk includes output.
        budget = max(budget, min(chunk, shape.block_size * shape.enough_blocks(generates=True)))
    options = {
        "schedule_policy": dice.pick("fifo", "lpm"),
        "chunked_prefill_size": chunk,
        "max_prefill_tokens": budget,
        "clip_max_new_tokens": dice.pick(4096, 4, 1, 0),
        "schedule_conservativeness": dice.pick(1.0, 0.3, 0.0),
    }
    return {"sglang": options}


def _timing(dice: _ByteSource, on_grid: bool) -> Json:
    if on_grid:
        prefill_ms, decode_ms = dice.pick((10.0, 2.0), (2.0, 2.0), (4.0, 1.0), (0.0, 2.0))
        return {"timing_model": {"type": "fixed", "prefill_ms": prefill_ms, "decode_ms": decode_ms}}
    timing: Json = {}
    if dice.chance(20):
        timing["timing_model"] = _profile(dice) if dice.chance(70) else _uneven_fixed_timing(dice)
    for ratio in ("speedup_ratio", "decode_speedup_ratio"):
        if dice.chance(20):
            timing[ratio] = dice.pick(2.0, 3.0, 0.7, 1000.0, 0.0)
    return timing


def _uneven_fixed_timing(dice: _ByteSource) -> Json:
    return {"type": "fixed", "prefill_ms": dice.between(1, 99) / 7, "decode_ms": dice.between(7, 49) / 7}


def _profile(dice: _ByteSource) -> Json:
    def times(count: int) -> list[float]:
        return [dice.between(3, 60) / 3 for _ in range(count)]

    return {
        "type": "profile",
        "prefill_isl": [4.0, 16.0, 64.0],
        "prefill_ttft_ms": times(3),
        "decode_active_kv_tokens": [8.0, 50.0, 200.0],
        "decode_context_length": [10.0, 90.0],
        "decode_itl": [times(2) for _ in range(3)],
    }


# A Hypothesis strategy for disaggregated specs with faults.


_STATES: Final = get_args(FaultState)
_MESSAGES: Final = get_args(MessageName)
_STARTS_CLEANUP: Final = ("cancel", "fail")
_MOST_FAULTS: Final = 6

_VARIANTS: Final[dict[str, list[Json]]] = {
    **{kind: [{"state": state} for state in _STATES] for kind in (*_STARTS_CLEANUP, "timeout", "disconnect")},
    "kill": [{"state": state, "pool": pool} for state in _STATES for pool in ("prefill", "decode")],
    **{kind: [{"message": message} for message in _MESSAGES] for kind in ("duplicate", "drop")},
    "delay": [{"message": message, "delay_ms": ms} for message in _MESSAGES for ms in (None, 0.0, 2.0, 45.0)],
    "full_destination": [{}],
}


def specs_with_faults(
    engine_type: EngineType = "vllm", timing_mode: TimingMode | None = None, *, max_requests: int = 8
) -> st.SearchStrategy[Json]:
    """Disaggregated spec documents with at least one fault, no time limit, and requests that each fit alone."""
    plain = specs(engine_type, "disaggregated", timing_mode, fits_alone=True, max_requests=max_requests)
    # Bytes, for the reason that `strategies` gives.
    throws = st.lists(st.binary(min_size=4, max_size=4), min_size=1, max_size=_MOST_FAULTS)
    return st.builds(_with_faults, plain, throws)


def seeded_faults(seed: int, spec: Json) -> Json:
    """The disaggregated spec with faults like those of `specs_with_faults`, drawn without Hypothesis."""
    random = Random(seed)
    return _with_faults(spec, [random.randbytes(4) for _ in range(random.randint(1, _MOST_FAULTS))])


def _with_faults(spec: Json, throws: list[bytes]) -> Json:
    ids = [request["id"] for request in spec["requests"]]
    drawn = (fault for four in throws for fault in _faults(ids, *four))
    # A spec allows one fault at each point of a request.
    faults = list({(fault["request"], fault.get("state"), fault.get("message")): fault for fault in drawn}.values())
    return {key: value for key, value in spec.items() if key != "max_sim_time_ms"} | {"faults": faults}


def _faults(ids: list[str], request_throw: int, kind_throw: int, variant_throw: int, stop_throw: int) -> Iterator[Json]:
    """One fault and, if it can strike only during cleanup, the stop that leads there."""
    request, kind = ids[request_throw % len(ids)], list(_VARIANTS)[kind_throw % len(_VARIANTS)]
    variant = _VARIANTS[kind][variant_throw % len(_VARIANTS[kind])]
    if variant.get("state") == "cleaning_up" or variant.get("message") in ("cancel", "canceled"):
        states = [state for state in _STATES if state not in ("new", "cleaning_up")]
        turn, state = divmod(stop_throw, len(states))
        yield {"kind": _STARTS_CLEANUP[turn % 2], "request": request, "state": states[state]}
    yield {"kind": kind, "request": request, **variant}
