"""What `specs` and `harness hunt` can add to a generated spec: a router, scaling, sessions or a graph."""

from collections.abc import Callable, Collection
from random import Random
from typing import Any, Final

from harness.testing.editing import DROP, Json, changed, fields
from harness.testing.faults import rules_of
from harness.testing.real_engines import tokens_to_fit

NEEDS_TOPOLOGY: Final = {
    "handoff latency": "disaggregated",
    "growing prompts": "aggregated",
    "graph workloads": "aggregated",
}
EXCLUDES: Final = {"growing prompts": {"sessions"}, "graph workloads": {"sessions", "growing prompts"}}

_TRANSFER_RATE: Final = ("kv_transfer_bytes_per_token", "kv_transfer_bandwidth")


def with_features(spec: Json, features: Collection[str], seed: int) -> Json:
    random = Random(seed)
    if "graph workloads" in features:
        # Its dependencies release a graph, so a concurrency limit cannot.
        spec = changed(spec, [(("max_in_flight",), DROP)])
    for feature, add in ADDERS.items():
        if feature in features:
            spec = add(random, spec)
    return spec


def _handoff_latency(random: Random, spec: Json) -> Json:
    """Give each transfer a fixed time, in place of a bandwidth."""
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
    rules, block_size = rules_of(spec), spec["engine"]["rank"]["block_size"]
    if rules.polls:
        whole = {"input_tokens": tokens, "output_tokens": max(row.get("max_tokens", 0) for row in spec["requests"])}
        tokens = tokens_to_fit(whole, rules, block_size, generates=True)
    blocks = tokens // block_size + 2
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


ADDERS: Final[dict[str, Callable[[Random, Json], Json]]] = {
    "handoff latency": _handoff_latency,
    "KV router": _router,
    "scaling": _scaling,
    "sessions": _sessions,
    "growing prompts": _growing_prompts,
    "graph workloads": _graph,
}
