"""The second stage of validation: rules that span fields, which a JSON Schema cannot state."""

from collections.abc import Collection, Sequence
from itertools import chain, pairwise

from harness.spec.engine import ExternalTiming, ProfileTiming, Rank
from harness.spec.limits import MAX_POOL_BLOCK_TOKENS, MAX_POOL_RANKS, MAX_TIME_MS, MIN_DIVISOR
from harness.spec.lost_settings import lost_settings
from harness.spec.replay import ReplaySpec
from harness.spec.replay import role_path as role_path
from harness.spec.scaling_rules import broken_scaling_rules, unsupported_scaling
from harness.spec.stray_keys import mistaken_keys
from harness.spec.wording import Faults, did_you_mean, shown
from harness.spec.workload import RequestSpec

_MOST_GUESSES = 1000
_METADATA_RANGES = {"priority": (-(2**31), 2**31 - 1), "strict_priority": (0, 2**32 - 1)}


def unsupported(spec: ReplaySpec, objects: Collection[str] = ()) -> Faults:
    """Settings that are valid for Dynamo, and that we do not model."""
    if spec.faults and (spec.adapters.scaling.provider != "none" or "scaling_policy" in objects):
        yield ("faults",), "cannot be combined with scaling"
    yield from unsupported_scaling(spec)
    for pool in spec.pools:
        at = (*role_path(spec, pool), "rank")
        if isinstance(pool.rank.timing_model, ExternalTiming):
            yield (*at, "timing_model"), "external timing (such as aic) is not supported; use a profile"
        if pool.rank.native_host_offload:
            yield (*at, "native_host_offload"), "KV offload to host memory is not supported"


def broken_rules(spec: ReplaySpec) -> Faults:
    """Everything but the requests, which `broken_request_rules` checks."""
    yield from mistaken_keys(spec)
    yield from lost_settings(spec)
    if spec.requests is None and spec.trace is None and spec.synthetic is None:
        yield ("requests",), "required, but missing; give `requests`, `trace` or `synthetic`"
    if spec.synthetic and (spec.requests is not None or spec.trace):
        yield ("synthetic",), "cannot be combined with `requests` or a trace"
    if spec.requests is not None and spec.trace is not None:
        yield ("trace",), "cannot be combined with `requests`"
    if spec.sla.e2e_ms and (spec.sla.ttft_ms or spec.sla.itl_ms):
        yield ("sla", "e2e_ms"), "an end-to-end bound cannot be combined with a TTFT or ITL bound"
    for pool in spec.pools:
        at = (*role_path(spec, pool), "rank")
        for path, message in (*_engine_type(pool.rank), *_speculation(pool.rank), *_other_settings(pool.rank)):
            yield (*at, *path), message
        if (ranks := pool.workers.initial_workers * pool.role.dp_size) > MAX_POOL_RANKS:
            yield (
                (*role_path(spec, pool), "dp_size"),
                f"gives the pool {ranks:,} ranks; the limit is {MAX_POOL_RANKS:,}",
            )
        elif (tokens := ranks * pool.rank.block_tokens) > MAX_POOL_BLOCK_TOKENS:
            yield (*at, "block_size"), f"times {ranks:,} ranks is {tokens:,}; the limit is {MAX_POOL_BLOCK_TOKENS:,}"
    yield from broken_scaling_rules(spec)
    if len(spec.pools) > 1:
        yield from _disaggregation(spec)
    elif spec.faults:
        yield ("faults",), "strike handoffs, so they need a disaggregated topology"


def _engine_type(rank: Rank) -> Faults:
    if rank.max_model_len and rank.backend != "vllm":
        yield ("max_model_len",), f"only vllm has this limit, not {rank.backend}"
    if rank.backend != "sglang":
        if rank.block_tokens < 2:
            yield ("block_size",), f"must be at least 2 for {rank.backend}"
        return
    if not rank.enable_chunked_prefill:
        yield ("enable_chunked_prefill",), "cannot be false for sglang"
    for name, least in (("max_prefill_tokens", 1), ("chunked_prefill_size", 1), ("schedule_conservativeness", 0)):
        if getattr(rank.sglang, name) < least:
            yield ("sglang", name), f"must be at least {least}"


def _speculation(rank: Rank) -> Faults:
    if rank.aic_nextn and rank.decode_speedup_ratio != 1:
        yield ("decode_speedup_ratio",), "must be 1 with `aic_nextn`"
    if rank.aic_nextn_accept_rates is not None and not rank.aic_nextn:
        yield ("aic_nextn_accept_rates",), "needs `aic_nextn`"
    try:
        valid = all(0 <= rate <= 1 for rate in rank.accept_rates)
    except ValueError:
        valid = False
    if not valid:
        yield ("aic_nextn_accept_rates",), 'must be comma-separated numbers from 0 to 1, such as "0.85,0.3"'


def _other_settings(rank: Rank) -> Faults:
    if rank.kv_bytes_per_token and rank.kv_transfer_bytes_per_token:
        yield ("kv_bytes_per_token",), "is another name of `kv_transfer_bytes_per_token`; give only one"
    for name in ("speedup_ratio", "decode_speedup_ratio", "kv_transfer_bandwidth"):
        if 0 < (getattr(rank, name) or 0) < MIN_DIVISOR:
            yield (name,), f"must be 0 or at least {MIN_DIVISOR}"
    if rank.emit_kv_token_ids and rank.backend == "sglang":
        yield ("emit_kv_token_ids",), "must be false for sglang, whose KV events carry no tokens"
    if isinstance(rank.timing_model, ProfileTiming):
        for path, message in broken_profile_rules(rank.timing_model):
            yield ("timing_model", *path), message


def broken_profile_rules(profile: ProfileTiming) -> Faults:
    for name in ("prefill_isl", "decode_active_kv_tokens", "decode_context_length"):
        if any(low >= high for low, high in pairwise(getattr(profile, name))):
            yield (name,), "must increase from each point to the next"
    if len(profile.prefill_ttft_ms) != len(profile.prefill_isl):
        yield ("prefill_ttft_ms",), f"must have {len(profile.prefill_isl)} values, like `prefill_isl`"
    rows, columns = len(profile.decode_active_kv_tokens), len(profile.decode_context_length)
    if [len(row) for row in profile.decode_itl] != [columns] * rows:
        yield ("decode_itl",), f"must have {rows} rows of {columns} values, like its two axes"
    # Times are extrapolated along the slope between two points, which must stay finite.
    for name in ("prefill_isl", "decode_active_kv_tokens", "decode_context_length"):
        if any(0 < high - low < MIN_DIVISOR for low, high in pairwise(getattr(profile, name))):
            yield (name,), f"has points less than {MIN_DIVISOR:g} apart"
    for name, values in (("prefill_ttft_ms", profile.prefill_ttft_ms), ("decode_itl", chain(*profile.decode_itl))):
        if any(abs(value) > MAX_TIME_MS for value in values):
            yield (name,), f"has a time past the limit of {MAX_TIME_MS:.3g} ms"


def _disaggregation(spec: ReplaySpec) -> Faults:
    prefill, decode = spec.pools
    for pool in spec.pools:
        if pool.role.dp_size > 1:
            yield (*role_path(spec, pool), "dp_size"), "must be 1: disaggregation does not support attention DP"
        if pool.rank.backend == "trtllm":
            yield (*role_path(spec, pool), "rank", "backend"), "disaggregation does not support TRT-LLM"
    types = prefill.rank.backend, decode.rank.backend
    if types[0] != types[1] and "trtllm" not in types:
        message = f"prefill and decode need the same engine type, not {types[0]} and {types[1]}"
        yield (*role_path(spec, decode), "rank", "backend"), message


def broken_request_rules(spec: ReplaySpec, requests: Sequence[RequestSpec]) -> Faults:
    yield from mistaken_keys(None, requests)
    first_use: dict[str, int] = {}
    ranks = spec.pools[0].role.dp_size
    for index, request in enumerate(requests):
        if first_use.setdefault(request.id, index) != index:
            yield ("requests", index, "id"), f"{shown(request.id)} is the id of requests[{first_use[request.id]}] too"
        for path, message in _request(request, ranks):
            yield ("requests", index, *path), message


def broken_fault_rules(spec: ReplaySpec, request_ids: Collection[str]) -> Faults:
    first_use: dict[object, int] = {}
    for index, fault in enumerate(spec.faults):
        if fault.request not in request_ids:
            hint = did_you_mean(fault.request, list(request_ids)[:_MOST_GUESSES])
            yield ("faults", index, "request"), f"no request has the id {shown(fault.request)}{hint}"
        place = fault.request, getattr(fault, "state", None), getattr(fault, "message", None)
        if first_use.setdefault(place, index) != index:
            yield ("faults", index), f"strikes the same request at the same point as faults[{first_use[place]}]"


def _request(request: RequestSpec, ranks: int) -> Faults:
    if request.input_token_ids is not None:
        if request.hash_ids is not None:
            yield ("hash_ids",), "cannot be combined with `input_token_ids`"
        if len(request.input_token_ids) != request.input_tokens:
            message = f"has {len(request.input_token_ids)} tokens, but `input_tokens` is {request.input_tokens}"
            yield ("input_token_ids",), message
    if request.dp_rank is not None and request.dp_rank >= ranks:
        yield ("dp_rank",), f"must be below `dp_size`, which is {ranks}"
    for key, value in (request.metadata or {}).items():
        if key in _METADATA_RANGES and value is not None:
            low, high = _METADATA_RANGES[key]
            if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or not low <= value <= high:
                yield ("metadata", key), f"must be a whole number from {low} to {high}, not {shown(value)}"
        if key == "policy_class" and not isinstance(value, str | None):
            yield ("metadata", key), f"must be text, not {shown(value)}"
