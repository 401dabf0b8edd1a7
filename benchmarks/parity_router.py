"""Seeded random runs with the KV router on Dynamo's replay, and on ours pinned to Dynamo's choices.

    python benchmarks/parity_router.py [--workloads N] [--first-seed N] [--target-python PATH]

Each cell runs until N workloads have been compared: every row, the summary, and that each choice was a cheapest one.
Workloads in which some draws lead to a deadlock, where Dynamo aborts or hangs, come on top. The exit status is 1 if
anything differs; the seeds are then on standard error.
"""

import argparse
import sys
from collections import Counter
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.errors import TargetError
from harness.targets.base import TargetOptions
from harness.targets.dynamo_offline import DynamoOfflineTarget
from harness.workload.scenario import load_scenario
from tests.parity.routed import CELLS, compare_pinned, routed_spec

COLUMNS = ("equal", "placements", "ties", "queued", "dead end", "different")


def run_cell(cell: tuple[str, str], options: argparse.Namespace, dynamo: DynamoOfflineTarget) -> bool:
    """Print one line of the table. True if nothing differs."""
    name, seen = "-".join(cell), Counter[str]()
    for seed in count(options.first_seed):
        try:
            seen += compare_pinned(routed_spec(seed, *cell), dynamo) or Counter(["dead end"])
        except (AssertionError, TargetError) as error:
            seen["different"] += 1
            print(f"{name}, seed {seed}: {error}", file=sys.stderr)
        if seen["equal"] + seen["different"] == options.workloads:
            break
    print(f"| {name} |", *(f"{seen[column]:,} |" for column in COLUMNS), flush=True)
    return not seen["different"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", type=int, default=500, help="compared in each cell (default: 500)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--target-python", help="an interpreter that has Dynamo")
    options = parser.parse_args()
    if options.workloads < 1:
        parser.error("--workloads must be at least 1")
    if not __debug__:
        parser.error("the comparisons are assertions, which -O turns off")
    with DynamoOfflineTarget(TargetOptions(options.target_python)) as dynamo:
        try:
            dynamo.report(load_scenario(routed_spec(0, *CELLS[0], max_requests=1)))
        except TargetError as error:
            parser.exit(3, f"{error}\n")
        print(f"| cell | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}", flush=True)
        agreed = [run_cell(cell, options, dynamo) for cell in CELLS]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
