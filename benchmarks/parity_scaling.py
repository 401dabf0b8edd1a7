"""Seeded random workloads under random scaling scripts, on our replay and on Dynamo's.

    python benchmarks/parity_scaling.py [--workloads N] [--first-seed N] [--target-python PATH]

Rows, summaries, the snapshots that the policy sees, the lifecycle operations and the event logs must be equal.
The KV router follows Dynamo's choices, each of which must be among the cheapest. The exit status is 1
if anything differs; the seeds are then on standard error.
"""

import argparse
import sys
from collections import Counter
from contextlib import closing
from itertools import count, product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.targets.base import TargetOptions
from harness.targets.dynamo_offline import DynamoOfflineTarget
from harness.targets.dynamo_offline.child import Child
from tests.parity.scaling_support import CELLS, ROUTERS, compare, scaled_spec

COLUMNS = ("equal", "operations", "dead end in Dynamo", "different")


def run_cell(cell: tuple[str, ...], options: argparse.Namespace, child: Child, dynamo: DynamoOfflineTarget) -> bool:
    """Print one line of the table. True if nothing differs."""
    seen: Counter[str] = Counter()
    for seed in count(options.first_seed):
        try:
            result = compare(scaled_spec(seed, *cell), child, dynamo)
        except AssertionError as error:
            seen["different"] += 1
            print(f"{' '.join(cell)}, seed {seed}: {error}", file=sys.stderr)
        else:
            seen["equal" if result else "dead end in Dynamo"] += 1
            seen["operations"] += len(result.lifecycle_operations) if result else 0
        if seen["equal"] + seen["different"] == options.workloads:
            break
    print(f"| {' '.join(cell)} | {' | '.join(f'{seen[column]:,}' for column in COLUMNS)} |", flush=True)
    return not seen["different"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", type=int, default=200, help="compared in each of ten cells (default: 200)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--target-python", help="an interpreter that has Dynamo")
    options = parser.parse_args()
    if options.workloads < 1:
        parser.error("--workloads must be at least 1")
    if not __debug__:
        parser.error("the comparisons are assertions, which -O turns off")
    python = options.target_python
    with closing(Child(python)) as child, DynamoOfflineTarget(TargetOptions(python)) as dynamo:
        print(f"| cell | {' | '.join(COLUMNS)} |\n|---|---|---|---|---|", flush=True)
        agreed = [run_cell((*cell, router), options, child, dynamo) for cell, router in product(CELLS, ROUTERS)]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
