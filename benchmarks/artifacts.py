"""Worker artifacts of seeded random workloads, against those of the engine inside Dynamo.

    pip install --no-deps aisimulate==0.12.0.dev2
    python benchmarks/artifacts.py [--workloads N] [--first-seed N]

Dynamo's own package does not expose artifacts; this release of `aisimulate` has the same engine, and does. Workloads on
which it would abort or hang are left out. The exit status is 1 if anything differs.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from itertools import count, product, zip_longest
from pathlib import Path
from random import Random
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import harness
from harness.replayer.run import simulate
from harness.rule_sets import EngineType
from harness.testing.strategies import seeded_spec
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.oracles.parity.support import without_time_limit

Json = dict[str, Any]
Inputs = tuple[Json, Json]
"""Ours, and the peer's."""

REJECTED_BY_DYNAMO = re.compile("the prompt needs|prompt and output need|leave no room")
ENGINES: tuple[EngineType, ...] = ("vllm", "sglang", "trtllm")


def one_worker(seed: int, engine: EngineType) -> Json:
    spec = seeded_spec(seed, engine, "aggregated", rules=DYNAMO)
    spec["topology"]["workers"]["initial_workers"] = spec["engine"]["dp_size"] = 1
    rank = spec["engine"]["rank"]
    rank["emit_kv_token_ids"] = engine != "sglang" and seed % 3 == 0
    if rank.get("timing_model", {}).get("type") == "profile":
        del rank["timing_model"]
    if "max_sim_time_ms" in spec:
        spec["max_sim_time_ms"] = round(spec["max_sim_time_ms"], 3)
    spec.pop("arrival_speedup_ratio", None)
    for request in spec["requests"]:
        request.pop("dp_rank", None)
        # The peer can misread a number of 16 digits.
        request["arrival_time_ms"] = round(request["arrival_time_ms"], 3)
    return spec


def as_document(spec: Json, random: Random, _folder: Path) -> Inputs:
    """Outputs are written out, or the peer's would be random."""
    size = spec.pop("trace_block_size")
    for request in spec["requests"]:
        if ids := request.pop("hash_ids", None):
            request["input_token_ids"] = [ids[position // size] for position in range(request["input_tokens"])]
        request.setdefault("output_token_ids", [random.getrandbits(32) for _ in range(request["output_tokens"])])
    return spec, spec


def as_trace(spec: Json, _random: Random, folder: Path) -> Inputs:
    """Both sides must make up the same tokens."""
    return with_trace(spec, trace_rows(spec), "mooncake", folder)


def as_sessions(spec: Json, random: Random, folder: Path) -> Inputs:
    """Interleaved sessions, whose turns stand alone or add to the prompt."""
    rows, trace_format = trace_rows(spec), random.choice(["mooncake", "mooncake-delta"])
    for row in rows:
        row["session_id"] = f"s{random.randrange(len(rows) // 2 + 1)}"
    if trace_format == "mooncake-delta":
        spec["engine"]["rank"]["num_gpu_blocks"] *= 3
    return with_trace(spec, rows, trace_format, folder)


def trace_rows(spec: Json) -> list[Json]:
    requests = sorted(spec["requests"], key=lambda request: request["arrival_time_ms"])
    return [
        {
            "timestamp": round(request["arrival_time_ms"]),
            "input_length": request["input_tokens"],
            "output_length": request["output_tokens"],
            "hash_ids": request.get("hash_ids")
            or [10**6 + n] * -(-request["input_tokens"] // spec["trace_block_size"]),
        }
        for n, request in enumerate(requests)
    ]


def with_trace(spec: Json, rows: list[Json], trace_format: str, folder: Path) -> Inputs:
    path = folder / "trace.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    traffic = {
        "source_type": "trace",
        "trace_path": str(path),
        "trace_paths": [str(path)],
        "trace_format": trace_format,
    }
    traffic |= {"trace_block_size": spec["trace_block_size"], "load_type": "trace_timestamps"}
    if "max_in_flight" in spec:
        traffic |= {"load_type": "concurrency", "replay_concurrency": spec["max_in_flight"]}
    ours = spec | {"requests": None, "trace": {"path": str(path), "format": trace_format}}
    return ours, {"spec": spec | {"requests": []}, "traffic": traffic}


def is_dead_end(spec: Json) -> bool:
    """Whether we had to leave Dynamo's rules, at a point where the peer would abort or hang."""
    result = simulate(load_scenario(without_time_limit(spec)))
    reasons = (record.reason or "" for record in result.records if record.status != "completed")
    return bool(result.warnings) or not all(map(REJECTED_BY_DYNAMO.search, reasons))


def numbered(lists: Json) -> Json:
    """With each request named by its place in the order of release."""
    places = {entry["request_id"]: place for place, entry in enumerate(lists["requests"])}
    for entry in (*lists["requests"], *lists["outputs"]):
        entry["request_id"] = places[entry["request_id"]]
    return lists


def first_difference(ours: Json, theirs: Json) -> str | None:
    for name, entries in numbered(theirs).items():
        for place, (our, their) in enumerate(zip_longest(ours[name], entries)):
            if our != their:
                return f"{name}[{place}]\n  ours   {our}\n  theirs {their}"
    return None


def run_cell(engine: EngineType, form: Any, options: argparse.Namespace, peer: Callable[[str], str]) -> bool:
    seen: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed in count(options.first_seed):
            ours, theirs = form(one_worker(seed, engine), Random(seed), folder)
            if is_dead_end(ours):
                continue
            harness.worker_artifacts(ours).write(folder / "ours.json")
            lists = numbered(json.loads((folder / "ours.json").read_text()))
            if difference := first_difference(lists, json.loads(peer(json.dumps(theirs)))["artifacts"]):
                print(f"{engine}, {form.__name__}, seed {seed}: {difference}", file=sys.stderr)
            seen.update(runs=1, different=bool(difference), outputs=len(lists["outputs"]), kv=len(lists["kv_events"]))
            if seen["runs"] == options.workloads:
                break
    figures = " | ".join(f"{seen[key]:,}" for key in ("runs", "outputs", "kv", "different"))
    print(f"| {engine} | {form.__name__.removeprefix('as_')} | {figures} |", flush=True)
    return not seen["different"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", type=int, default=500, help="compared in each cell (default: 500)")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if options.workloads < 1:
        parser.error("--workloads must be at least 1")
    try:
        from aisimulate._runtime import run_replay_with_artifacts_json as peer
    except ImportError:
        parser.exit(3, "this needs `pip install --no-deps aisimulate==0.12.0.dev2`\n")
    print("| engine | input | runs | outputs | KV events | runs that differ |\n|---|---|---|---|---|---|", flush=True)
    cells = product(ENGINES, (as_document, as_trace, as_sessions))
    agreed = [run_cell(engine, form, options, peer) for engine, form in cells]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
