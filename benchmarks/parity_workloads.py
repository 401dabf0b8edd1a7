"""Seeded random workloads of each kind, read and replayed by us and by Dynamo.

    python benchmarks/parity_workloads.py [--runs N] [--kind NAME]... [--first-seed N]

Each kind runs, over the engines and topologies that it allows, until N runs have been compared request by request.
Dead ends, where Dynamo aborts or hangs, come on top. The exit status is 1 if anything differs.
"""

import argparse
import sys
import tempfile
from collections import Counter
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.targets.dynamo_offline import DynamoOfflineTarget
from tests.parity.workload_support import KINDS, compare, native_replay


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=500, help="compared for each kind (default: 500)")
    parser.add_argument("--kind", action="append", choices=KINDS, help="run only this kind; may be repeated")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if options.runs < 1 or not __debug__:
        parser.error("--runs must be at least 1, and the comparisons are assertions, which -O turns off")
    different = 0
    print("| kind | equal | dead ends | different |\n|---|---|---|---|", flush=True)
    with DynamoOfflineTarget() as dynamo, native_replay() as replay, tempfile.TemporaryDirectory() as folder:
        for kind in options.kind or KINDS:
            seen: Counter[str] = Counter()
            for seed in count(options.first_seed):
                try:
                    seen[compare(kind, seed, Path(folder), dynamo, replay)] += 1
                except Exception as error:  # Dynamo's own errors have no narrower type.
                    seen["different"] += 1
                    print(f"{kind}, seed {seed}: {error!r}", file=sys.stderr)
                if seen["equal"] + seen["different"] == options.runs:
                    break
            print(f"| {kind} | {seen['equal']:,} | {seen['dead end']:,} | {seen['different']:,} |", flush=True)
            different += seen["different"]
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
