"""The second stage of validation: rules that span fields, which a JSON Schema cannot state."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, pairwise, product

from pydantic import BaseModel

from harness.rule_sets import RULE_SETS, Rules, find_rules, or_use
from harness.spec.base import changed
from harness.spec.engine import ExternalTiming, ProfileTiming, RankConfig, Role, TableTiming
from harness.spec.limits import (
    MAX_GENERATED_HASH_IDS,
    MAX_GENERATED_REQUESTS,
    MAX_POOL_BLOCK_TOKENS,
    MAX_POOL_RANKS,
    MAX_TIME_MS,
    MIN_DIVISOR,
)
from harness.spec.messages import FieldErrors, FieldPath, as_flag, shown
from harness.spec.replay import Disaggregated, ReplaySpec, role_path
from harness.spec.validation.faults import impossible_faults
from harness.spec.validation.scaling import broken_scaling_rules, unsupported_scaling
from harness.spec.validation.stray_keys import mistaken_keys
from harness.spec.workload import RequestSpec, Synthetic, Trace

_METADATA_RANGES = {"priority": (-(2**31), 2**31 - 1), "strict_priority": (0, 2**32 - 1)}


def unknown_rule_sets(spec: ReplaySpec) -> FieldErrors:
    """Find the pools whose rule set does not exist, or lacks their engine type."""
    for pool in spec.pools:
        try:
            find_rules(pool.rank.backend, pool.rank.rules)
        except LookupError as error:
            yield (*role_path(spec, pool), "rank", "rules"), str(error)


def unsupported(spec: ReplaySpec, objects: Collection[str] = ()) -> FieldErrors:
    """Settings that are valid for Dynamo, and that we do not model."""
    if spec.faults and (spec.adapters.scaling.provider != "none" or "scaling_policy" in objects):
        yield ("faults",), "cannot be combined with scaling"
    yield from unsupported_scaling(spec)
    for pool in spec.pools:
        at = (*role_path(spec, pool), "rank")
        if isinstance(pool.rank.timing_model, ExternalTiming):
            advice = "name a model and a GPU, or write a table with `harness aiconfigurator`"
            yield (*at, "timing_model"), f"external timing (such as aic) is not supported; {advice}"
        if pool.rank.native_host_offload:
            yield (*at, "native_host_offload"), "KV offload to host memory is not supported"


def broken_rules(spec: ReplaySpec) -> FieldErrors:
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
        for path, message in (*_refused_by_rule_set(pool.rank), *_speculation(pool.rank), *_other_settings(pool.rank)):
            yield (*at, *path), message
        chunk, page = pool.rank.sglang.chunked_prefill_size, pool.rank.block_tokens
        if pool.rank.rule_set.chunks_whole_blocks and pool.name != "decode" and 0 < chunk < page:
            yield (*at, "sglang", "chunked_prefill_size"), f"must be at least the page size, {page}, and is {chunk}"
        if pool.rank.rule_set.ranks_share_chunk and 0 < chunk < pool.role.dp_size:
            yield (*at, "sglang", "chunked_prefill_size"), f"is shared by {pool.role.dp_size} ranks, and leaves each 0"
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
    yield from impossible_faults(spec)


def refused_settings(rank: RankConfig, rules: Rules) -> Iterator[tuple[str, object]]:
    """Yield the keys of `rank` that ask for what these rules cannot do, with their values."""
    for key in rules.refuses:
        section, _, name = key.rpartition(".")
        owner = getattr(rank, section) if section else rank
        if changed(owner, name) and (name != "async_scheduling" or rank.async_scheduling):
            yield key, getattr(owner, name)


def _refused_by_rule_set(rank: RankConfig) -> FieldErrors:
    rules = rank.rule_set
    for key, value in refused_settings(rank, rules):
        others = or_use(rules, (other for other in RULE_SETS if key not in other.refuses))
        problem = f"cannot be {shown(value)} for {rank.backend} under {rules.name}"
        yield tuple(key.split(".")), f"{problem}; leave it out{others}"
    if rank.block_tokens < rules.min_block_size:
        yield ("block_size",), f"must be at least {rules.min_block_size} for {rank.backend}"
    if not rules.reads("sglang"):
        return
    for name, least in (("max_prefill_tokens", 1), ("chunked_prefill_size", 1), ("schedule_conservativeness", 0)):
        if getattr(rank.sglang, name) < least:
            yield ("sglang", name), f"must be at least {least}"


def _speculation(rank: RankConfig) -> FieldErrors:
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


def _other_settings(rank: RankConfig) -> FieldErrors:
    if rank.kv_bytes_per_token and rank.kv_transfer_bytes_per_token:
        yield ("kv_bytes_per_token",), "is another name of `kv_transfer_bytes_per_token`; give only one"
    for name in ("speedup_ratio", "decode_speedup_ratio", "kv_transfer_bandwidth"):
        if 0 < (getattr(rank, name) or 0) < MIN_DIVISOR:
            yield (name,), f"must be 0 or at least {MIN_DIVISOR}"
    if isinstance(rank.timing_model, ProfileTiming):
        for path, message in broken_profile_rules(rank.timing_model):
            yield ("timing_model", *path), message
    if isinstance(rank.timing_model, TableTiming):
        for path, message in broken_table_rules(rank.timing_model):
            yield ("timing_model", *path), message


def broken_table_rules(table: TableTiming) -> FieldErrors:
    for name, *axes in (
        ("prefill_ms", "prefill_tokens", "prefill_context"),
        ("decode_ms", "decode_requests", "decode_context"),
    ):
        for axis in axes:
            if any(low >= high for low, high in pairwise(getattr(table, axis))):
                yield (axis,), "must increase from each point to the next"
        grid, (rows, columns) = getattr(table, name), (len(getattr(table, axis)) for axis in axes)
        if [len(row) for row in grid] != [columns] * rows:
            yield (name,), f"must have {rows} rows of {columns} values, like `{axes[0]}` and `{axes[1]}`"
            continue
        for i, j in product(range(rows), range(columns)):
            if grid[i][j] < (least := max(grid[max(i - 1, 0)][j], grid[i][max(j - 1, 0)])):
                yield (name, i, j), f"must be at least {least}, the time of a pass with less work"


def broken_profile_rules(profile: ProfileTiming) -> FieldErrors:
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


def _disaggregation(spec: ReplaySpec) -> FieldErrors:
    prefill, decode = spec.pools
    for pool in spec.pools:
        at, rules = role_path(spec, pool), pool.rank.rule_set
        if pool.role.dp_size > 1 and not rules.ranks_hand_off:
            others = or_use(rules, (other for other in RULE_SETS if other.ranks_hand_off))
            yield (*at, "dp_size"), f"must be 1 in a disaggregated pool under {rules.name}; leave it out{others}"
        elif pool.role.dp_size > 1 and spec.faults:
            yield (*at, "dp_size"), "must be 1 in a disaggregated pool with `faults`"
        if rules.handoff is None:
            others = or_use(rules, (other for other in RULE_SETS if other.handoff))
            message = f"{pool.rank.backend} has no handoff under {rules.name}; run it aggregated{others}"
            yield (*at, "rank", "backend"), message
    source, destination = prefill.rank.rule_set, decode.rank.rule_set
    for key in changed(spec.topology, "handoff_session_timeout_ms", "rendezvous_first") if source.polls else ():
        others = or_use(source, (other for other in RULE_SETS if not other.polls))
        yield ("topology", key), f"cannot be set under {source.name}, which has no coordinator; leave it out{others}"
    if source == destination or not (source.handoff and destination.handoff):
        return
    at = (*role_path(spec, decode), "rank")
    if source.engine_type != destination.engine_type:
        types = f"{source.engine_type} and {destination.engine_type}"
        yield (*at, "backend"), f"prefill and decode need the same engine type, not {types}"
    else:
        yield (*at, "rules"), f"prefill and decode need the same rules, not {source.name} and {destination.name}"


def broken_request_rules(spec: ReplaySpec, requests: Sequence[RequestSpec]) -> FieldErrors:
    yield from mistaken_keys(None, requests)
    first_use: dict[str, int] = {}
    ranks = spec.pools[0].role.dp_size
    for index, request in enumerate(requests):
        if first_use.setdefault(request.id, index) != index:
            yield ("requests", index, "id"), f"{shown(request.id)} is the id of requests[{first_use[request.id]}] too"
        if request.dp_rank is not None and len(spec.pools) > 1 and any(pool.role.dp_size > 1 for pool in spec.pools):
            yield ("requests", index, "dp_rank"), "cannot choose among the ranks of a disaggregated run"
        for path, message in (*_request(request, ranks), *_output_limit(request, spec)):
            yield ("requests", index, *path), message


def _output_limit(request: RequestSpec, spec: ReplaySpec) -> FieldErrors:
    length = request.output_tokens if request.output_token_ids is None else len(request.output_token_ids)
    if request.max_tokens is None or request.max_tokens == length:
        return
    rules = spec.pools[0].rank.rule_set
    if request.max_tokens < length:
        yield ("max_tokens",), f"must be at least the output's length, which is {length}"
    elif not length:
        yield ("max_tokens",), "must be 0 with no output, which has no stop token"
    elif spec.ignore_eos if request.ignore_eos is None else request.ignore_eos:
        yield (
            ("max_tokens",),
            f"must be the output's length, {length}, since no token stops a request with `ignore_eos`",
        )
    elif (planned := request.output_token_ids) and planned[-1] in planned[:-1]:
        yield ("output_token_ids",), f"would stop at the first {planned[-1]}, which `max_tokens` makes a stop token"
    elif not rules.polls:
        others = or_use(rules, (other for other in RULE_SETS if other.polls))
        yield (
            ("max_tokens",),
            f"cannot exceed the output under {rules.name}, which has no stop tokens; leave it out{others}",
        )


def _request(request: RequestSpec, ranks: int) -> FieldErrors:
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


# Settings that a run would pass over, though they are there to change its result.
#
# One that is unused because of another choice that the spec spells out is only a warning: a case or a sweep may vary
# that.


def lost_settings(spec: ReplaySpec) -> FieldErrors:
    if isinstance(spec.topology, Disaggregated):
        if (engine := spec.engine) and engine.prefill and engine.decode:
            for path in _unrepeated(engine, [engine.prefill, engine.decode], tuple(Role.model_fields)):
                yield ("engine", *path), "is lost, as `prefill` and `decode` are not merged with it; put it in each"
        if not spec.topology.handoff_latency_ms:
            yield from _untimed_transfers(spec)
    for pool in spec.pools:
        if "backend" not in pool.rank.model_fields_set and changed(pool.rank, "sglang"):
            yield (*role_path(spec, pool), "rank", "sglang"), "needs `backend: sglang`; the default is vllm"


def _unrepeated(shared: BaseModel, own: list[BaseModel], names: tuple[str, ...]) -> list[FieldPath]:
    """What `shared` sets, and none of `own` does."""
    paths: list[FieldPath] = []
    for name in changed(shared, *names):
        if name == "rank":
            rank, ranks = getattr(shared, name), [getattr(role, name) for role in own]
            paths += [(name, *path) for path in _unrepeated(rank, ranks, tuple(type(rank).model_fields))]
        elif not any(name in role.model_fields_set for role in own):
            paths.append((name,))
    return paths


def _untimed_transfers(spec: ReplaySpec) -> FieldErrors:
    """A bandwidth is given, and yet transfers would take no time. One of 0 on the prefill engine asks for that."""
    source = spec.pools[0].rank
    if source.kv_transfer_bandwidth == 0 or (source.transfer_bytes_per_token and source.kv_transfer_bandwidth):
        return
    message = "times no transfer unless the prefill engine has both it and `kv_bytes_per_token`"
    for pool in spec.pools:
        if pool.rank.kv_transfer_bandwidth:
            yield (*role_path(spec, pool), "rank", "kv_transfer_bandwidth"), message


# Rules and warnings for the options of a synthetic workload, and for shared prefixes.


def broken_generator_rules(spec: ReplaySpec) -> FieldErrors:
    if not (options := spec.synthetic):
        return
    yield from half_given_sharing("synthetic", options)
    given = [name for name in ("arrival_interval_ms", "request_rate") if getattr(options, name) is not None]
    if len(given) + bool(spec.max_in_flight) != 1:
        message = (
            "a synthetic workload needs exactly one of --arrival-interval-ms, --request-rate and --replay-concurrency"
        )
        yield ("synthetic", *given[-1:]), message
    if (count := options.request_count * options.turns_per_session) > MAX_GENERATED_REQUESTS:
        yield ("synthetic", "request_count"), f"gives {count:,} requests; the limit is {MAX_GENERATED_REQUESTS:,}"
    elif options.num_prefix_groups and options.shared_prefix_ratio:
        # A hash id stands for as many tokens as are shared, and the rest of a prompt needs ids too.
        shared = max(options.input_tokens * options.shared_prefix_ratio, spec.pools[0].rank.block_tokens)
        if (ids := int(count * options.input_tokens / shared)) > MAX_GENERATED_HASH_IDS:
            message = f"so small a share needs about {ids:,} hash ids; the limit is {MAX_GENERATED_HASH_IDS:,}"
            yield ("synthetic", "shared_prefix_ratio"), message


def unused_workload_options(spec: ReplaySpec) -> FieldErrors:
    if options := spec.synthetic:
        if options.request_rate is None and options.arrival_seed != Synthetic.model_fields["arrival_seed"].default:
            yield ("synthetic", "arrival_seed"), "has no effect without a request rate"
        if options.turns_per_session == 1 and options.inter_turn_delay_ms:
            yield ("synthetic", "inter_turn_delay_ms"), "has no effect with one turn to a session"
        if "trace_block_size" in spec.model_fields_set:
            yield ("trace_block_size",), "has no effect: a synthetic workload shares the engine's blocks"
        yield from unused_sharing("synthetic", options)


def half_given_sharing(at: str, section: Synthetic | Trace) -> FieldErrors:
    """One asks for shared prefixes, and without the other there would be none. A 0 that is written out means that."""
    keys = ("shared_prefix_ratio", "num_prefix_groups")
    for key, other in (keys, keys[::-1]):
        if getattr(section, key) and other not in section.model_fields_set:
            flag = as_flag(other if at == "synthetic" else f"{at}_{other}")
            yield (at, key), f"shares nothing on its own; give {flag} too (`{at}.{other}` in a spec)"


def unused_sharing(at: str, section: Synthetic | Trace) -> FieldErrors:
    if section.shared_prefix_ratio and not section.num_prefix_groups:
        yield (at, "shared_prefix_ratio"), "has no effect without a number of prefix groups"
    if section.num_prefix_groups and not section.shared_prefix_ratio:
        yield (at, "num_prefix_groups"), "has no effect without a shared prefix ratio"
