"""Seeded random runs with the KV router on Dynamo's replay, and on ours pinned to Dynamo's choices.

    python benchmarks/parity_router.py [--workloads N] [--first-seed N] [--target-python PATH]

Each cell runs until N workloads have been compared: every row, the summary, and that each choice was a cheapest one.
Workloads in which some draws lead to a deadlock, where Dynamo aborts or hangs, come on top. The exit status is 1 if
anything differs; the seeds are then on standard error.
"""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from seeded import parser_for, tabulate

from harness.errors import TargetError
from harness.targets.base import TargetOptions
from harness.targets.dynamo.replay.offline import DynamoOfflineTarget
from harness.workload.scenario import load_scenario
from tests.oracles.parity.routed import compare_pinned, routed_spec
from tests.oracles.parity.support import cells_of


def trial(cell: tuple[str, str], dynamo: DynamoOfflineTarget, seed: int) -> Counter[str]:
    return compare_pinned(routed_spec(seed, *cell, rules=dynamo.info.rules), dynamo) or Counter(["dead end"])


def main() -> int:
    parser = parser_for(__doc__, 500)
    options = parser.parse_args()
    with DynamoOfflineTarget(TargetOptions(options.target_python)) as dynamo:
        try:
            dynamo.report(load_scenario(routed_spec(0, "vllm", "aggregated", 1, dynamo.info.rules)))
        except TargetError as error:
            parser.exit(3, f"{error}\n")
        cells = {"-".join(cell): partial(trial, cell, dynamo) for cell in cells_of(dynamo.info.rules)}
        return tabulate(cells, ("equal", "placements", "ties", "queued", "dead end"), options)


if __name__ == "__main__":
    sys.exit(main())
