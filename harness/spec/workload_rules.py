"""Rules and cautions for the options of a synthetic workload, and for shared prefixes."""

from harness.spec.limits import MAX_GENERATED_HASH_IDS, MAX_GENERATED_REQUESTS
from harness.spec.replay import ReplaySpec
from harness.spec.wording import Faults, as_flag
from harness.spec.workload import Synthetic, Trace


def broken_generator_rules(spec: ReplaySpec) -> Faults:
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


def idle_workload_options(spec: ReplaySpec) -> Faults:
    if options := spec.synthetic:
        if options.request_rate is None and options.arrival_seed != Synthetic.model_fields["arrival_seed"].default:
            yield ("synthetic", "arrival_seed"), "has no effect without a request rate"
        if options.turns_per_session == 1 and options.inter_turn_delay_ms:
            yield ("synthetic", "inter_turn_delay_ms"), "has no effect with one turn to a session"
        if "trace_block_size" in spec.model_fields_set:
            yield ("trace_block_size",), "has no effect: a synthetic workload shares the engine's blocks"
        yield from idle_sharing("synthetic", options)


def half_given_sharing(at: str, section: Synthetic | Trace) -> Faults:
    """One asks for shared prefixes, and without the other there would be none. A 0 that is written out means that."""
    keys = ("shared_prefix_ratio", "num_prefix_groups")
    for key, other in (keys, keys[::-1]):
        if getattr(section, key) and other not in section.model_fields_set:
            flag = as_flag(other if at == "synthetic" else f"{at}_{other}")
            yield (at, key), f"shares nothing on its own; give {flag} too (`{at}.{other}` in a spec)"


def idle_sharing(at: str, section: Synthetic | Trace) -> Faults:
    if section.shared_prefix_ratio and not section.num_prefix_groups:
        yield (at, "shared_prefix_ratio"), "has no effect without a number of prefix groups"
    if section.num_prefix_groups and not section.shared_prefix_ratio:
        yield (at, "num_prefix_groups"), "has no effect without a shared prefix ratio"
