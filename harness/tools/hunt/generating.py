"""The specs of a hunt: those of the Hypothesis strategies, from seeded bytes, each with its own few features."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any, Final, NamedTuple

from harness.rule_sets import EngineType
from harness.testing.strategies import Topology, seeded_faults, seeded_spec
from harness.tools.hunt.documents import DROP, Json, changed, fields


class Cluster(NamedTuple):
    engine_type: EngineType
    topology: Topology

    def __str__(self) -> str:
        return f"{self.engine_type} {self.topology}"


CLUSTERS: Final = (
    Cluster("vllm", "aggregated"),
    Cluster("vllm", "disaggregated"),
    Cluster("sglang", "aggregated"),
    Cluster("sglang", "disaggregated"),
    Cluster("trtllm", "aggregated"),
)

OVERSIZE: Final = "oversized requests"
SOUND_SPECS: Final = 96
"""So many specs come before any with a request that cannot be served: a failure on sound input matters more."""

# What the strategies bring by themselves: the keys and values that show it, and what stands in their place without it.
_DRAWN: Final[dict[str, tuple[tuple[str, ...], Callable[[Any], object], object]]] = {
    "several workers": (("initial_workers",), lambda workers: workers > 1, 1),
    "ranks": (("dp_size",), lambda ranks: ranks > 1, DROP),
    "speculation": (("aic_nextn", "aic_nextn_accept_rates"), lambda _: True, DROP),
    "fifo preemption": (("preemption_mode",), lambda mode: mode == "fifo", DROP),
    "timing profile": (("timing_model",), lambda model: model["type"] == "profile", DROP),
    "empty outputs": (("output_tokens",), lambda tokens: not tokens, 1),
    "token ids": (("input_token_ids", "output_token_ids"), lambda _: True, DROP),
    "closed loop": (("max_in_flight",), lambda _: True, DROP),
    "time limit": (("max_sim_time_ms",), lambda _: True, DROP),
}
# What is added here, and to which share of the specs that can have it.
_ADDED: Final = {
    "faults": 0.45,
    "router": 0.2,
    "scaling": 0.2,
    "sessions": 0.2,
    "growing prompts": 0.12,
    "graph": 0.15,
    "handoff latency": 0.15,
}
_EXCLUDES: Final = {"scaling": {"faults"}, "growing prompts": {"sessions"}, "graph": {"sessions", "growing prompts"}}
_NEEDS: Final = {
    **dict.fromkeys(("faults", "handoff latency"), "disaggregated"),
    **dict.fromkeys(("ranks", "growing prompts", "graph"), "aggregated"),
}
_SESSION_TIMEOUT: Final = ("topology", "handoff_session_timeout_ms")
_TRANSFER_RATE: Final = ("kv_transfer_bytes_per_token", "kv_transfer_bandwidth")

FEATURES: Final = (*_DRAWN, *_ADDED)
RACY: Final = ("closed loop", "time limit", "scaling", "graph")
"""On a real clock, these would let a race decide what happens."""


@dataclass(frozen=True, slots=True)
class SearchSpace:
    """What may be generated."""

    clusters: tuple[Cluster, ...] = ()
    features: tuple[str, ...] = ()
    real_clock: bool = False
    fixed_set_up: bool = False
    """The target is a server that runs as it was started, whatever the spec says."""


class Draw(NamedTuple):
    spec: Json
    features: tuple[str, ...]
    """Its cluster first."""


def can_have(cluster: Cluster, feature: str) -> bool:
    if feature == "fifo preemption":
        return cluster.engine_type != "sglang"
    return _NEEDS.get(feature, cluster.topology) == cluster.topology


def plainest(cluster: Cluster) -> Draw:
    """One short request."""
    workers = {"initial_workers": 1}
    pools = ("workers",) if cluster.topology == "aggregated" else ("prefill", "decode")
    spec = {
        "topology": {"kind": cluster.topology, **dict.fromkeys(pools, workers)},
        "engine": {"rank": {"backend": cluster.engine_type, "block_size": 16, "num_gpu_blocks": 64}},
        "requests": [{"id": "r0", "arrival_time_ms": 0, "input_tokens": 20, "output_tokens": 2}],
    }
    return Draw(spec, (str(cluster),))


def samples(seed: int, cluster: Cluster, feature: str, scope: SearchSpace) -> Iterator[Draw]:
    """Small specs with this feature and no other."""
    for number in count():
        drawn = _draw(Random(f"{seed} {feature} {number}"), cluster, {feature}, scope, most_requests=3)
        if feature in drawn.features:
            yield drawn


def draw(seed: int, number: int, scope: SearchSpace) -> Draw:
    """A function of its arguments alone."""
    random = Random(f"{seed} {number}")
    cluster = random.choices(scope.clusters, [1 + (c.topology == "disaggregated") for c in scope.clusters])[0]
    chosen: set[str] = set()
    for feature in scope.features:
        wanted = random.random() < _ADDED.get(feature, 0.8)
        if wanted and can_have(cluster, feature) and not chosen & _EXCLUDES.get(feature, set()):
            chosen.add(feature)
    if number >= SOUND_SPECS and random.random() < 0.25 and not scope.fixed_set_up:
        chosen.add(OVERSIZE)
    return _draw(random, cluster, chosen, scope, 6 if scope.real_clock else random.choice((4, 8, 12, 24)))


def _draw(random: Random, cluster: Cluster, chosen: Collection[str], scope: SearchSpace, most_requests: int) -> Draw:
    spec = seeded_spec(random.getrandbits(64), *cluster, most_requests, fits_alone=OVERSIZE not in chosen)
    if scope.fixed_set_up:
        # With prompts of their own, no result depends on the server's block size.
        rows = [{key: row[key] for key in row if not key.endswith("_ids")} for row in spec["requests"]]
        spec = plainest(cluster).spec | {"requests": rows}
    if OVERSIZE in chosen and random.random() < 0.5:
        spec = _with_a_tight_limit(random, spec)
    barred = {"time limit"} if "faults" in chosen else {"time limit", "closed loop"} if "graph" in chosen else set()
    present = [str(cluster)]
    for feature, (keys, shows, plain) in _DRAWN.items():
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
    return Draw(spec, (*present, *([OVERSIZE] if OVERSIZE in chosen else [])))


def _with_a_tight_limit(random: Random, spec: Json) -> Json:
    """One pool's limit falls on a request's very length, or beside it."""
    path, rank = random.choice([(path, value) for path, value in fields(spec) if path[-1] == "rank"])
    row = random.choice(spec["requests"])
    tokens = row["input_tokens"] + random.choice((0, 0, -1, 1, row["output_tokens"]))
    if rank["backend"] == "vllm" and random.random() < 0.5:
        return changed(spec, [((*path, "max_model_len"), max(tokens, 1))])
    return changed(spec, [((*path, "num_gpu_blocks"), max(tokens // rank["block_size"], 1))])


def _faults(random: Random, spec: Json) -> Json:
    """A mixture, or one fault on many requests, so that it meets them in every situation."""
    style = random.choice(("mixed", "mixed", "late stops", "kills", "deadlines"))
    if style == "mixed":
        return seeded_faults(random.getrandbits(64), spec)
    fault = {
        "late stops": {"kind": random.choice(("cancel", "fail", "timeout")), "state": "releasing"},
        "kills": {"kind": "kill", "state": "transferring", "pool": random.choice(("prefill", "decode", "decode"))},
        # Harmless, but offline only a handoff that a fault names has a deadline.
        "deadlines": {"kind": "duplicate", "message": "reserved"},
    }[style]
    ids = [row["id"] for row in spec["requests"]]
    struck = random.sample(ids, 1 + len(ids) // (6 if style == "kills" else 2))
    if style == "deadlines":
        spec = changed(spec, [(_SESSION_TIMEOUT, random.choice((5, 15, 40, 100)))])
    return spec | {"faults": [fault | {"request": request} for request in struck]}


def _handoff_latency(random: Random, spec: Json) -> Json:
    """A fixed time for each transfer, in place of a bandwidth."""
    rates = [(path, DROP) for path, _ in fields(spec) if path[-1] in _TRANSFER_RATE]
    return changed(spec, [*rates, (("topology", "handoff_latency_ms"), random.choice((2, 7, 30)))])


def _router(random: Random, spec: Json) -> Json:
    choices: dict[str, tuple[Any, ...]] = {
        "overlap_score_credit": (0.0, 0.5),
        "prefill_load_scale": (0.5, 4.0),
        "router_temperature": (0.5,),
        "router_queue_threshold": (0.0, 0.5),
        "router_queue_policy": ("lcfs", "wspt"),
    }
    config = {key: random.choice(values) for key, values in choices.items() if random.random() < 0.25}
    if "router_queue_threshold" not in config:
        config.pop("router_queue_policy", None)
    # A router needs a choice.
    spec = changed(spec, [(path, max(workers, 2)) for path, workers in fields(spec) if path[-1] == "initial_workers"])
    return spec | {"adapters": {"placement": {"provider": "kv_router", "config": config}}}


def _scaling(random: Random, spec: Json) -> Json:
    pools = [name for name in spec["topology"] if name in ("workers", "prefill", "decode")]
    keys = ["target_prefill" if name == "prefill" else "target_decode" for name in pools]
    times = sorted(random.sample(range(1, random.choice((20, 60, 200))), random.randint(1, 4)))
    steps = [{"at_ms": at_ms, **{key: random.randint(1, 3) for key in keys}} for at_ms in times]
    spec = changed(spec, [(("topology", name, "startup_delay_ms"), random.choice((0, 4, 20))) for name in pools])
    return spec | {
        "adapters": spec.get("adapters", {}) | {"scaling": {"provider": "scripted", "config": {"steps": steps}}}
    }


def _sessions(random: Random, spec: Json, **more: bool) -> Json:
    rows: list[Json] = []
    for row in spec["requests"]:
        if rows and random.random() < 0.6:
            follows = {"request_id": rows[-1]["id"], "delay_ms": random.choice((0, 2, 15)), **more}
            row = row | {"arrival_time_ms": rows[-1]["arrival_time_ms"], "follows": follows}
        rows.append(row)
    return spec | {"requests": rows}


def _growing_prompts(random: Random, spec: Json) -> Json:
    grown = _sessions(random, spec, extends_prompt=True)
    if grown == spec:
        return spec
    # Room for a prompt made of all the requests.
    tokens = sum(row["input_tokens"] + row["output_tokens"] for row in spec["requests"])
    rank = ("engine", "rank")
    blocks = tokens // spec["engine"]["rank"]["block_size"] + 2
    limits = ("max_model_len",), ("enable_chunked_prefill",), ("sglang", "max_prefill_tokens")
    return changed(grown, [((*rank, "num_gpu_blocks"), blocks), *(((*rank, *limit), DROP) for limit in limits)])


def _graph(random: Random, spec: Json) -> Json:
    plays: dict[str, list[str]] = {}
    rows = []
    for row in spec["requests"]:
        play = random.choice(("a", "a", "b"))
        earlier = plays.setdefault(play, [])
        triggers = ("completion", "completion", "dispatch")
        edges = [
            {"request_id": other, "trigger": random.choice(triggers), "delay_ms": random.choice((0, 2, 15))}
            for other in random.sample(earlier, min(len(earlier), random.randint(0, 2)))
        ]
        rows.append(row | {"play_id": play} | ({"dependencies": edges} if edges else {}))
        earlier.append(row["id"])
    return spec | {"requests": rows}


_ADDERS: Final[dict[str, Callable[[Random, Json], Json]]] = {
    "faults": _faults,
    "handoff latency": _handoff_latency,
    "router": _router,
    "scaling": _scaling,
    "sessions": _sessions,
    "growing prompts": _growing_prompts,
    "graph": _graph,
}
