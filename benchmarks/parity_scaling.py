"""Seeded random workloads under random scaling scripts, on our replay and on Dynamo's.

    python benchmarks/parity_scaling.py [--workloads N] [--first-seed N] [--target-python PATH]

Rows, summaries, the snapshots that the policy sees, the lifecycle operations and the event logs must be equal.
The KV router follows Dynamo's choices, each of which must be among the cheapest. The exit status is 1
if anything differs; the seeds are then on standard error.
"""

import sys
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from seeded import parser_for, tabulate

from harness.targets.base import TargetOptions
from harness.targets.dynamo.replay.client import ReplayRunner
from harness.targets.dynamo.replay.offline import DynamoOfflineTarget
from tests.oracles.parity.scaling_support import ROUTERS, compare, scaled_spec
from tests.oracles.parity.support import cells_of


def trial(cell: tuple[str, ...], child: ReplayRunner, dynamo: DynamoOfflineTarget, seed: int) -> Counter[str]:
    result = compare(scaled_spec(seed, *cell, dynamo.info.rules), child, dynamo)
    return Counter(equal=1, operations=len(result.lifecycle_operations)) if result else Counter(["dead end"])


def main() -> int:
    options = parser_for(__doc__, 200).parse_args()
    python = options.target_python
    with closing(ReplayRunner(python)) as child, DynamoOfflineTarget(TargetOptions(python)) as dynamo:
        routed = [(*cell, router) for cell, router in product(cells_of(dynamo.info.rules), ROUTERS)]
        cells = {" ".join(cell): partial(trial, cell, child, dynamo) for cell in routed}
        return tabulate(cells, ("equal", "operations", "dead end"), options)


if __name__ == "__main__":
    sys.exit(main())
