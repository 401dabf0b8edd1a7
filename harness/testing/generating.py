"""The specs of a hunt and of the Hypothesis strategies: each from a seed, and with its own few features."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Final, NamedTuple, get_args

from harness.rule_sets import Rules, rows_of
from harness.spec.capabilities import Capabilities
from harness.spec.engine import TimingMode
from harness.spec.features import FEATURES as DECLARABLE
from harness.spec.features import Topology
from harness.testing.drawing import draw_spec, naming
from harness.testing.editing import DROP, Json, changed, fields
from harness.testing.faults import rules_of, seeded_faults
from harness.testing.features import ADDERS, EXCLUDES, NEEDS_TOPOLOGY
from harness.testing.narrowing import within


class Cluster(NamedTuple):
    rules: Rules
    topology: Topology

    def __str__(self) -> str:
        return f"{self.rules.engine_type} {self.topology}"


def clusters_of(rules: str | None) -> tuple[Cluster, ...]:
    """List the clusters that a rule set can run; for None, those of each engine type's default."""
    return tuple(
        Cluster(row, topology)
        for row in rows_of(rules)
        for topology in get_args(Topology)
        if row.handoff or topology == "aggregated"
    )


MOST_TRIES: Final = 500
OVERSIZE: Final = "oversized requests"
SOUND_SPECS: Final = 96
"""So many specs come before any with a request that cannot be served: a failure on sound input matters more."""

# What `draw_spec` brings by itself: the keys and values that show it, and what stands in their place without it.
_Drawn = dict[str, tuple[tuple[str, ...], Callable[[Any], object], object]]
_DRAWN: Final[_Drawn] = {
    "several workers": (("initial_workers",), lambda workers: workers > 1, 1),
    "data parallelism": (("dp_size",), lambda ranks: ranks > 1, DROP),
    "speculative decoding": (("aic_nextn", "aic_nextn_accept_rates"), lambda _: True, DROP),
    "fifo preemption": (("preemption_mode",), lambda mode: mode == "fifo", DROP),
    "timing profile": (("timing_model",), lambda model: model["type"] == "profile", DROP),
    "empty outputs": (("output_tokens",), lambda tokens: not tokens, 1),
    "token ids": (("input_token_ids", "output_token_ids"), lambda _: True, DROP),
    "closed loop": (("max_in_flight",), lambda _: True, DROP),
    "time limit": (("max_sim_time_ms",), lambda _: True, DROP),
}
_DRAWN_FOR_REAL_ENGINES: Final[_Drawn] = {
    "async scheduling": (("async_scheduling",), bool, False),
    "ignore_eos": (("ignore_eos",), bool, DROP),
    "stop tokens": (("max_tokens",), bool, DROP),
    "priorities": (("scheduling_policy", "metadata"), bool, DROP),
    "recomputed transfers": (("kv_load_failure_policy",), bool, DROP),
    "short leases": (("kv_lease_duration",), bool, DROP),
    "reserved decode tokens": (("num_reserved_decode_tokens",), bool, 0),
    "decode radix cache": (("disaggregation_decode_enable_radix_cache",), bool, DROP),
    "lpm": (("schedule_policy",), lambda policy: policy == "lpm", DROP),
}
# What is added here, and to which share of the specs that can have it.
_ADDED: Final = {
    "faults": 0.45,
    "KV router": 0.2,
    "scaling": 0.2,
    "sessions": 0.2,
    "growing prompts": 0.12,
    "graph workloads": 0.15,
    "handoff latency": 0.15,
    "aggregated faults": 0.35,
}
_EXCLUDES: Final = {"scaling": {"faults"}, "aggregated faults": {"scaling"}, **EXCLUDES}
_ONLY_FOR_REAL_ENGINES: Final = (*_DRAWN_FOR_REAL_ENGINES, "aggregated faults")
_OF_A_HANDOFF: Final = (
    "faults",
    "recomputed transfers",
    "short leases",
    "reserved decode tokens",
    "decode radix cache",
)
_NEEDS: Final = {
    **dict.fromkeys(_OF_A_HANDOFF, "disaggregated"),
    **dict.fromkeys(("data parallelism", "aggregated faults"), "aggregated"),
    **NEEDS_TOPOLOGY,
}
_SETTING_OF: Final = {
    "fifo preemption": "preemption_mode",
    "speculative decoding": "aic_nextn",
    "priorities": "vllm.scheduling_policy",
    "recomputed transfers": "vllm.kv_load_failure_policy",
    "short leases": "vllm.kv_lease_duration",
    "reserved decode tokens": "sglang.num_reserved_decode_tokens",
    "decode radix cache": "sglang.disaggregation_decode_enable_radix_cache",
    "lpm": "sglang.schedule_policy",
}
_ALSO_NEEDS: Final = {"KV router": {"several workers"}, "growing prompts": {"sessions"}}
_SESSION_TIMEOUT: Final = ("topology", "handoff_session_timeout_ms")

FEATURES: Final = (*_DRAWN, *_DRAWN_FOR_REAL_ENGINES, *_ADDED)
DRAWN: Final = _DRAWN | _DRAWN_FOR_REAL_ENGINES
FAULTS: Final = ("faults", "aggregated faults")
RACY: Final = ("closed loop", "time limit", "scaling", "graph workloads")
"""On a real clock, these would let a race decide what happens."""


@dataclass(frozen=True, slots=True)
class SearchSpace:
    """What may be generated."""

    clusters: tuple[Cluster, ...] = ()
    features: tuple[str, ...] = ()
    real_clock: bool = False
    fixed_set_up: bool = False
    """The target is a server that runs as it was started, whatever the spec says."""
    capabilities: Capabilities | None = None
    """Settings and faults are kept within these."""
    required: frozenset[str] = frozenset()
    """The features that each spec is given, if it can have them."""
    fits_alone: bool = False
    most_requests: int | None = None
    timing_mode: TimingMode | None = None


class Draw(NamedTuple):
    spec: Json
    features: tuple[str, ...]
    """Its cluster first."""


def can_have(cluster: Cluster, feature: str) -> bool:
    if feature in _ONLY_FOR_REAL_ENGINES and not cluster.rules.polls:
        return False
    if feature in _SETTING_OF and not cluster.rules.reads(_SETTING_OF[feature]):
        return False
    return _NEEDS.get(feature, cluster.topology) == cluster.topology


def is_declared(feature: str, capabilities: Capabilities) -> bool:
    """Say whether a system with these capabilities can run specs that have the feature."""
    needs = {feature} if feature in DECLARABLE else {"engine options"} if feature in _SETTING_OF else set()
    needs |= _ALSO_NEEDS.get(feature, set())
    return needs <= set(capabilities.features) and bool(feature not in FAULTS or capabilities.faults)


def clashes(feature: str, others: Collection[str]) -> set[str]:
    """Return those of the other features that a spec cannot have beside this one."""
    return {o for o in others if o in _EXCLUDES.get(feature, ()) or feature in _EXCLUDES.get(o, ())}


def plainest(cluster: Cluster, capabilities: Capabilities | None = None) -> Draw:
    """Make a spec of one short request."""
    workers = {"initial_workers": 1}
    pools = ("workers",) if cluster.topology == "aggregated" else ("prefill", "decode")
    rank = {"backend": cluster.rules.engine_type, "rules": cluster.rules.name, "block_size": 16, "num_gpu_blocks": 64}
    spec = {
        "topology": {"kind": cluster.topology, **dict.fromkeys(pools, workers)},
        "engine": {"rank": rank},
        "requests": [{"id": "r0", "arrival_time_ms": 0, "input_tokens": 20, "output_tokens": 2}],
    }
    return Draw(within(capabilities, spec), (str(cluster),))


def samples(seed: int, cluster: Cluster, feature: str, scope: SearchSpace) -> Iterator[Draw]:
    """Yield small specs with this feature and no other, if the capabilities allow any."""
    for number in range(0 if scope.capabilities and not is_declared(feature, scope.capabilities) else MOST_TRIES):
        drawn = _draw(Random(f"{seed} {feature} {number}"), cluster, {feature}, scope, most_requests=3)
        if feature in drawn.features:
            yield drawn


def draw(seed: int, number: int, scope: SearchSpace) -> Draw:
    """Draw a hunt's spec of this number. It depends on the arguments alone."""
    random = Random(f"{seed} {number}")
    cluster = random.choices(scope.clusters, [1 + (c.topology == "disaggregated") for c in scope.clusters])[0]
    chosen = {feature for feature in scope.required if can_have(cluster, feature)}
    for feature in scope.features:
        if feature in _ONLY_FOR_REAL_ENGINES and not cluster.rules.polls:
            continue
        wanted = random.random() < _ADDED.get(feature, 0.8)
        if wanted and can_have(cluster, feature) and not clashes(feature, chosen):
            chosen.add(feature)
    is_barred = (
        scope.fixed_set_up or scope.fits_alone or (scope.capabilities and not is_declared(OVERSIZE, scope.capabilities))
    )
    if number >= SOUND_SPECS and random.random() < 0.25 and not is_barred:
        chosen.add(OVERSIZE)
    most_requests = scope.most_requests or (6 if scope.real_clock else random.choice((4, 8, 12, 24)))
    return _draw(random, cluster, chosen, scope, most_requests)


def _draw(random: Random, cluster: Cluster, chosen: Collection[str], scope: SearchSpace, most_requests: int) -> Draw:
    rules, topology = cluster
    seed, fits_alone = random.getrandbits(64), OVERSIZE not in chosen
    limits, mode = scope.capabilities.limits if scope.capabilities else None, scope.timing_mode
    spec = draw_spec(seed, rules, topology, most_requests, fits_alone=fits_alone, timing_mode=mode, limits=limits)
    spec = naming(rules.name, spec)
    if scope.fixed_set_up:
        # With prompts of their own, no result depends on the server's block size.
        rows = [{key: row[key] for key in row if not key.endswith("_ids")} for row in spec["requests"]]
        spec = plainest(cluster).spec | {"requests": rows}
    if OVERSIZE in chosen and random.random() < 0.5:
        spec = _with_a_tight_limit(random, spec, rules)
    barred = {"time limit"} if {"faults", "aggregated faults", "graph workloads"}.intersection(chosen) else set()
    barred |= {"closed loop"} if "graph workloads" in chosen else set()
    present = [str(cluster)]
    for feature, (keys, shows, plain) in (DRAWN if rules.polls else _DRAWN).items():
        places = [path for path, value in fields(spec) if path[-1] in keys and shows(value)]
        if feature not in chosen or feature in barred:
            spec = changed(spec, [(path, plain) for path in places])
        elif places:
            present.append(feature)
    # A request's planned output decides its length, so an empty plan would bring the feature back.
    spec["requests"] = [{key: value for key, value in row.items() if value != []} for row in spec["requests"]]
    for feature, add in _ADDERS.items():
        if feature in chosen and (added := add(random, spec)) != spec:
            spec = added
            present.append(feature)
    if scope.real_clock:
        spec = changed(spec, [(("max_in_flight",), 1), (_SESSION_TIMEOUT, DROP)])
    spec = within(scope.capabilities, spec)
    present = [feature for feature in present if feature not in FAULTS or spec.get("faults")]
    return Draw(spec, (*present, *([OVERSIZE] if OVERSIZE in chosen else [])))


def _with_a_tight_limit(random: Random, spec: Json, rules: Rules) -> Json:
    """Put one pool's limit at a request's exact length, or one token beside it."""
    path, rank = random.choice([(path, value) for path, value in fields(spec) if path[-1] == "rank"])
    row = random.choice(spec["requests"])
    tokens = row["input_tokens"] + random.choice((0, 0, -1, 1, row["output_tokens"]))
    if rules.reads("max_model_len") and random.random() < 0.5:
        return changed(spec, [((*path, "max_model_len"), max(tokens, 1))])
    return changed(spec, [((*path, "num_gpu_blocks"), max(tokens // rank["block_size"], 1))])


def _faults(random: Random, spec: Json) -> Json:
    """Add a mixture of faults, or one fault on many requests, so that it meets them in every situation."""
    style = random.choice(("mixed", "mixed", "late stops", "kills", "deadlines"))
    # The other styles aim at a coordinator's states and deadlines.
    if style == "mixed" or rules_of(spec).polls:
        return seeded_faults(random.getrandbits(64), spec)
    fault = {
        "late stops": {"kind": random.choice(("cancel", "fail", "timeout")), "state": "releasing"},
        "kills": {"kind": "kill", "state": "transferring", "pool": random.choice(("prefill", "decode", "decode"))},
        # Harmless, but offline only a handoff that a fault names has a deadline.
        "deadlines": {"kind": "duplicate", "message": "reserved"},
    }[style]
    ids = [row["id"] for row in spec["requests"]]
    faulty = random.sample(ids, 1 + len(ids) // (6 if style == "kills" else 2))
    if style == "deadlines":
        spec = changed(spec, [(_SESSION_TIMEOUT, random.choice((5, 15, 40, 100)))])
    return spec | {"faults": [fault | {"request": request} for request in faulty]}


_ADDERS: Final = {"faults": _faults, **ADDERS, "aggregated faults": _faults}
