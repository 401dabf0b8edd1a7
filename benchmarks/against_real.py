"""Seeded workloads on the replayer and on a real engine's own scheduler, compared event by event.

    python benchmarks/against_real.py TARGET [--workloads N] [--first-seed N] [--topology NAME] [--trace FILE]
    python benchmarks/against_real.py TARGET --topology NAME --print-spec SEED > spec.json

Every token and every KV block is compared. Half of the workloads schedule ahead, and a third have faults. One on which
the engine hangs, or would not start, is listed but does not count towards N. The exit status is 1 if any differs.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.checks import check
from harness.errors import TargetError
from harness.events.log import EventLog
from harness.targets.base import Target, TargetOptions
from harness.targets.registry import find_target
from harness.workload.scenario import load_scenario
from tests.external.real.parity import ACCEPTED, EQUAL, HANGS, SCHEDULERS, TOPOLOGIES, compare, workload

TRACE_REQUESTS = 2000
POOLS = {"aggregated": {"workers": 4}, "disaggregated": {"prefill": 2, "decode": 2}}


def tally(log: EventLog) -> Counter[str]:
    kinds = Counter(event["kind"] for event in log.events)
    seen = {
        "requests": kinds["arrived"],
        "workloads that preempt": kinds["preempted"] > 0,
        "that evict": kinds["kv_removed"] > 0,
        "that reuse": any(event.get("reused_input_tokens") for event in log.events),
        "in which a fault fires": kinds["fault"] > 0,
    }
    return Counter(seen) + Counter(f"in which the engine breaks {finding.rule}" for finding in check(log).findings)


def run_seeds(name: str, target: Target, topology: str, first_seed: int, workloads: int) -> bool:
    seeds: defaultdict[str, list[int]] = defaultdict(list)
    totals: Counter[str] = Counter()
    for seed in count(first_seed):
        result, theirs = compare(load_scenario(workload(name, topology, seed)), target)
        seeds[result].append(seed)
        if theirs and result != HANGS:
            totals += tally(theirs) + Counter(workloads=1)
        if totals["workloads"] == workloads:
            break
    for result, found in sorted(seeds.items(), key=lambda item: -len(item[1])):
        print(f"| {topology} | {result} | {len(found):,} | {', '.join(map(str, found[:8]))} |")
    print(f"| {topology} | {'; '.join(f'{what} {number:,}' for what, number in totals.items())} | | |", flush=True)
    return seeds.keys() <= set(ACCEPTED)


def run_trace(name: str, target: Target, topology: str, trace: Path) -> bool:
    rank = {"rules": SCHEDULERS[name], "backend": SCHEDULERS[name].partition("-")[0], "block_size": 64}
    rank |= {"kv_transfer_bytes_per_token": 131072, "kv_transfer_bandwidth": 64.0}
    spec = {
        "topology": {"kind": topology, **{pool: {"initial_workers": n} for pool, n in POOLS[topology].items()}},
        "engine": {"rank": rank},
        "trace": {"path": str(trace), "max_requests": TRACE_REQUESTS},
        "capture": {"tokens": True, "blocks": True},
    }
    scenario = load_scenario(spec)
    result, _ = compare(scenario, target)
    print(f"| {topology} | {result} | {len(scenario.requests):,} requests of {trace.name} | |", flush=True)
    return bool(result == EQUAL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=SCHEDULERS)
    parser.add_argument("--workloads", type=int, default=1000, help="for each topology (default: 1000)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--topology", choices=TOPOLOGIES, help="default: both")
    parser.add_argument("--trace", type=Path, help=f"compare its first {TRACE_REQUESTS} requests instead")
    parser.add_argument("--print-spec", type=int, metavar="SEED", help="print one workload, for `harness compare`")
    parser.add_argument("--target-python", help="an interpreter that has the engine")
    options = parser.parse_args()
    if options.print_spec is not None:
        if not options.topology:
            parser.error("--print-spec needs --topology")
        print(json.dumps(workload(options.target, options.topology, options.print_spec), indent=2))
        return 0
    if options.workloads < 1:
        parser.error("--workloads must be at least 1")
    if options.trace and not options.trace.is_file():
        parser.error(f"no such trace: {options.trace}")
    target = find_target(options.target, TargetOptions(options.target_python))
    print("| topology | outcome | workloads | first seeds |\n|---|---|---|---|")
    try:
        agreed = [
            run_trace(options.target, target, topology, options.trace)
            if options.trace
            else run_seeds(options.target, target, topology, options.first_seed, options.workloads)
            for topology in ([options.topology] if options.topology else TOPOLOGIES)
        ]
    except TargetError as error:
        parser.exit(3, f"{error}\n")
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
