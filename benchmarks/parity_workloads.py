"""Seeded random workloads of each kind, read and replayed by us and by Dynamo.

    python benchmarks/parity_workloads.py [--workloads N] [--kind NAME]... [--first-seed N]

Each kind runs, over the engines and topologies that it allows, until N runs have been compared request by request.
Dead ends, where Dynamo aborts or hangs, come on top. The exit status is 1 if anything differs.
"""

import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from seeded import parser_for, tabulate

from harness.targets.dynamo.replay.offline import DynamoOfflineTarget
from tests.oracles.parity.workload_support import KINDS, compare, native_replay


def main() -> int:
    parser = parser_for(__doc__, 500, target_python=False)
    parser.add_argument("--kind", action="append", choices=KINDS, help="run only this kind; may be repeated")
    options = parser.parse_args()
    with DynamoOfflineTarget() as dynamo, native_replay() as replay, tempfile.TemporaryDirectory() as folder:

        def trial(kind: str, seed: int) -> Counter[str]:
            return Counter([compare(kind, seed, Path(folder), dynamo, replay)])

        return tabulate({kind: partial(trial, kind) for kind in options.kind or KINDS}, ("equal", "dead end"), options)


if __name__ == "__main__":
    sys.exit(main())
