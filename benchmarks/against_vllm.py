"""Seeded random workloads on our replay and on vLLM's own scheduler, compared event by event.

    python benchmarks/against_vllm.py [--workloads N] [--first-seed N] [--target-python PATH]
    python benchmarks/against_vllm.py --print-spec SEED > spec.json

Even seeds are aggregated and odd ones disaggregated. A difference is named after the case in fixtures/ that shows its
kind. The exit status is 1 if one is of no known kind, or vLLM's log breaks an invariant.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.checks import check, compare_logs
from harness.errors import TargetError
from harness.events.log import EventLog
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target
from harness.workload.scenario import load_scenario
from tests.external.real.vllm_support import UNEXPLAINED, kind_of_difference, workload

TOPOLOGIES = ("aggregated", "disaggregated")
BROKEN = "breaks an invariant"


def outcome(ours: EventLog, theirs: EventLog) -> str:
    if not check(theirs).ok:
        return BROKEN
    return "equal" if compare_logs(ours, theirs, "exact").ok else kind_of_difference(ours, theirs)


def ends(log: EventLog) -> dict[str, tuple[str, int]]:
    return {e["request"]: (e["status"], e["output_length"]) for e in log.events if e["kind"] == "terminal"}


def tally(ours: EventLog, theirs: EventLog) -> Counter[str]:
    kinds = Counter(event["kind"] for event in theirs.events)
    return Counter(
        {
            "workloads": 1,
            "requests": kinds["arrived"],
            "workloads that preempt": kinds["preempted"] > 0,
            "that evict": kinds["kv_removed"] > 0,
            "that reuse": any(event.get("reused_input_tokens") for event in theirs.events),
            "without a time limit": "max_sim_time_ms" not in ours.header,
            "of those, with equal ends": "max_sim_time_ms" not in ours.header and ends(ours) == ends(theirs),
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", type=int, default=1000, help="default: 1000")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--print-spec", type=int, metavar="SEED", help="print one workload, for `harness compare`")
    parser.add_argument("--target-python", help="an interpreter that has vLLM")
    options = parser.parse_args()
    if options.print_spec is not None:
        print(json.dumps(workload(options.print_spec, TOPOLOGIES[options.print_spec % 2]), indent=2))
        return 0
    if options.workloads < 1:
        parser.error("--workloads must be at least 1")
    targets = [find_target(name, TargetOptions(options.target_python)) for name in ("offline", "vllm-scheduler")]
    seeds: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for seed in range(options.first_seed, options.first_seed + options.workloads):
        topology = TOPOLOGIES[seed % 2]
        scenario = load_scenario(workload(seed, topology))
        try:
            logs = [target.run(scenario) for target in targets]
        except TargetError as error:
            parser.exit(3, f"{error}\n")
        seeds[topology, outcome(*logs)].append(seed)
        totals[topology].update(tally(*logs))
    print("| topology | outcome | workloads | first seeds |\n|---|---|---|---|")
    for (topology, name), found in sorted(seeds.items(), key=lambda item: (item[0][0], -len(item[1]))):
        print(f"| {topology} | {name} | {len(found):,} | {', '.join(map(str, found[:5]))} |")
    for topology, total in totals.items():
        print(f"\n{topology}: {'; '.join(f'{name} {number:,}' for name, number in total.items())}")
    return int(any(name in (UNEXPLAINED, BROKEN) for _, name in seeds))


if __name__ == "__main__":
    sys.exit(main())
