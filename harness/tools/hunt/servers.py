"""The specs of a hunt on running servers: overlapping requests and a proxy's faults, on settings that seldom change."""

from dataclasses import dataclass
from random import Random

from harness.events.quirks import surely_fits
from harness.replayer.header import make_header
from harness.spec.capabilities import Capabilities
from harness.targets.base import Serves, Target
from harness.targets.servers.site import ENGINES
from harness.testing.editing import Json
from harness.testing.generating import Cluster, Draw, plainest
from harness.tools.hunt.documents import document_of
from harness.workload.scenario import in_every_pool, load_scenario

LOADS = ("one at a time", "a burst", "overlap")
_SPECS_PER_SET_UP = 16
_MOST_BLOCKS = 12
_ODDS = {"cancel": 12, "delay": 4, "duplicate": 2, "kill": 2, "drop": 1, "freeze": 1, "bundle": 1, "forge": 0.5}
"""Those that wait out a timeout, or cost a new server, are rare."""
_IN_AGGREGATED = ("cancel", "kill", "duplicate", "bundle")


@dataclass(frozen=True, slots=True)
class ServerSpace:
    clusters: tuple[Cluster, ...]
    faults: tuple[str, ...]
    set_up: Json | None
    """A spec with the settings of a server at a URL. Without one, the target starts what it is asked for."""

    @classmethod
    def of(cls, target: Target, capabilities: Capabilities, clusters: tuple[Cluster, ...]) -> "ServerSpace":
        clusters = tuple(
            cluster
            for cluster in clusters
            if cluster.rules.engine_type in capabilities.engine_types and cluster.topology in capabilities.topologies
        )
        set_up = None
        if isinstance(target, Serves) and clusters:
            set_up = document_of(target.as_served(load_scenario(plainest(clusters[0]).spec)))
        return cls(clusters, tuple(capabilities.faults), set_up)

    def draw(self, seed: int, number: int) -> Draw:
        """Draw a hunt's spec of this number. It depends on the arguments alone."""
        shared, random = Random(f"{seed} set-up {number // _SPECS_PER_SET_UP}"), Random(f"{seed} {number}")
        cluster = shared.choices(self.clusters, [1 + 2 * (c.topology == "disaggregated") for c in self.clusters])[0]
        spec, hands_off = self.set_up, cluster.topology == "disaggregated"
        if spec is None:
            pace = {"type": "fixed", "prefill_ms": random.choice((0, 5, 40)), "decode_ms": random.choice((0, 2, 15))}
            spec = in_every_pool(plainest(cluster).spec, _settings(shared, cluster) | {"timing_model": pace}, hands_off)
        load = random.choice(LOADS)
        spec = spec | _workload(random, spec, load) | ({"max_in_flight": 1} if load == LOADS[0] else {})
        names = [row["id"] for row in spec["requests"]]
        kinds = [kind for kind in self.faults if kind in (_ODDS if hands_off else _IN_AGGREGATED)]
        count = min(random.choice((0, 1, 1, 2, 4)), len(names)) if kinds else 0
        faults = [_fault(random, name, kinds, cluster) for name in random.sample(names, count)]
        return Draw(spec | ({"faults": faults} if faults else {}), (str(cluster), load, *["faults"] * bool(faults)))


def _settings(random: Random, cluster: Cluster) -> Json:
    size, rules = random.choice((2, 4, 16)), cluster.rules
    budget = size * random.choice((2, 6, 64))
    common = {
        "block_size": size,
        "num_gpu_blocks": random.choice((24, 40, 128)),
        "max_num_seqs": min(random.choice((2, 4, 8)), budget),
        "async_scheduling": random.random() < 0.7,
        "enable_prefix_caching": random.random() < 0.85,
    }
    options = {
        "max_num_batched_tokens": budget,
        "vllm.kv_lease_duration": 6,
        "vllm.kv_load_failure_policy": random.choice(("fail", "recompute")),
        "sglang.chunked_prefill_size": budget,
        "sglang.schedule_policy": random.choice(("fifo", "lpm")),
        "sglang.num_reserved_decode_tokens": size,
        "sglang.disaggregation_decode_enable_radix_cache": random.random() < 0.4,
    }
    settings: Json = dict(common)
    for key, value in options.items():
        section, _, name = key.rpartition(".")
        if rules.reads(key):
            (settings.setdefault(section, {}) if section else settings)[name] = value
    return settings


def _workload(random: Random, spec: Json, load: str) -> Json:
    """Make requests that share prefixes, each of which fits alone."""
    pools = make_header(load_scenario(spec), "offline", "real", {})["pools"].values()
    unit = max(4, *(pool["block_size"] for pool in pools))
    prompts: list[list[int]] = [[]]
    rows = []
    for number in range(random.randint(2, 8)):
        prompt, output = max(1, unit * random.randint(0, 7) + random.choice((-1, 0, 1, 2))), random.randint(1, 40)
        while prompt + output > 2 and not all(surely_fits(pool, prompt, output + 1, preempted=True) for pool in pools):
            prompt, output = -(-prompt // 2), -(-output // 2)
        known = random.choice(prompts)[: random.randint(0, _MOST_BLOCKS)]
        prompts.append([*known, *(_MOST_BLOCKS * number + n for n in range(_MOST_BLOCKS))][: -(-prompt // unit)])
        arrival_ms = random.randint(0, 200) if load == "overlap" else 0
        lengths = {"input_tokens": prompt, "output_tokens": output}
        rows.append({"id": f"r{number}", "arrival_time_ms": arrival_ms, **lengths, "hash_ids": prompts[-1]})
    return {"trace_block_size": unit, "requests": rows}


def _fault(random: Random, request: str, kinds: list[str], cluster: Cluster) -> Json:
    kind, hands_off = random.choices(kinds, [_ODDS[kind] for kind in kinds])[0], cluster.topology == "disaggregated"
    fault: Json = {"kind": kind, "request": request}
    steps = ("prefill", "reserve") if hands_off else ()
    if kind in ("cancel", "kill", "freeze"):
        milestones = ENGINES[cluster.rules.engine_type].milestones if hands_off else ("arrived", "first_token")
        fault |= {"after": random.choice(milestones), "delay_ms": random.choice((0, 0, random.randint(1, 30), 100))}
        fault |= {"pool": random.choice(("prefill", "decode"))} if hands_off and kind != "cancel" else {}
    elif kind in ("delay", "drop", "duplicate"):
        fault["message"] = random.choice((*steps, *["request"] * (kind == "duplicate")))
        fault |= {"delay_ms": random.choice((5, 50, 500))} if kind == "delay" else {}
    return fault
